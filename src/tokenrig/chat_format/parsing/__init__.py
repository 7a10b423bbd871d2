"""From a model's text to content, reasoning and calls, alike wherever the text is split."""
