"""Parses a model's text into content, reasoning and tool calls, however the text is split."""
