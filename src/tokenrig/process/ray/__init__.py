"""Runs child processes on Ray nodes. Bytes pass through `bridge`, `driver` and `actor`."""
