"""The endpoints that tests may go to."""
