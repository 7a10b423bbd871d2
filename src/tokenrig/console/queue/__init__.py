"""Runs that wait, and the processes that carry them out."""
