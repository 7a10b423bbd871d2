"""Writes the grammar of a reply in the Lark syntax that llguidance reads."""
