"""Tries engines and settings under load, and keeps the best."""
