"""Requests, events and errors: the vocabulary that every other layer shares."""
