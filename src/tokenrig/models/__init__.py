"""From a model's name to its files and its vocabulary."""
