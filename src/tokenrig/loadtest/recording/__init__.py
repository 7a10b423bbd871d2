"""Parses and measures finished requests, and moves them from the spool to the store."""
