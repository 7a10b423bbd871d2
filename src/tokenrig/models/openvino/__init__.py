"""Converts safetensors to OpenVINO's format, and reads models that were exported to it."""
