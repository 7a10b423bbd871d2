"""What differs between model families, as pure text processing. No I/O."""
