"""The list of runs, a run, its requests, and its exports."""
