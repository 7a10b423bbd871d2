"""The transformers engine: our scheduler over PyTorch and Hugging Face's models, in a worker."""
