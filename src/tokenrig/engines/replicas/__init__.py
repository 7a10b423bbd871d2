"""Several workers of one model, which the layers above see as one engine."""
