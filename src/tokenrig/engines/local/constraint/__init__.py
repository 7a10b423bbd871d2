"""Holds replies to their grammars, with llguidance."""
