"""Which models exist, and which are loaded."""
