"""SSE and the API formats, in both directions. No I/O."""
