"""Saved load tests: what one is, how it is checked, and how it becomes a run."""
