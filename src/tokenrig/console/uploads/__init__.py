"""Datasets, traces and images that users upload for their tests."""
