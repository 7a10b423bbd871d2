"""OpenVINO's own format: writing it from safetensors, and reading what an export says."""
