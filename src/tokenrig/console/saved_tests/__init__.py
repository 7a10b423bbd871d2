"""Saved load tests: their document, their validation, and how one becomes a run."""
