"""A run as an HTML report, or as an export of its requests."""
