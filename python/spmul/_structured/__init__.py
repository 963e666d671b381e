"""2:4 weights and their products."""
