"""One-shot pruning of a model, block by block."""
