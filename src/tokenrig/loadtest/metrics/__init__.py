"""From stored requests to figures, and what to make of them."""
