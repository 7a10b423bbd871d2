"""Computes metrics from a run's requests, checks SLOs, and compares runs."""
