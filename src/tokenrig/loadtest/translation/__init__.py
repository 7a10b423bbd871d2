"""Prompts are kept as chat completions have them. These put them in the words of other APIs."""
