"""Each command's options, and the call that carries it out."""
