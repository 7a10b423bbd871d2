"""Web pages for people, and the same as JSON: load tests, models, users."""
