"""A run as a page or as a table."""
