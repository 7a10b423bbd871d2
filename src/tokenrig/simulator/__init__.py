"""A paced endpoint with no model."""
