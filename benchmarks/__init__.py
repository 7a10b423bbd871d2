"""Speed, measured against peers. docs/reference/performance.md has the commands and the figures."""
