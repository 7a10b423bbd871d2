"""Models run by transformers and PyTorch."""
