"""Safetensors to GGUF, with numpy alone."""
