"""Files: checkpoints, matrices, safe writes and the hub."""
