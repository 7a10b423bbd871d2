"""Datasets, traces and images that people send for their tests."""
