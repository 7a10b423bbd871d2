"""The real model that the tests use."""

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
