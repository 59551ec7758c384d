"""Sources of training pairs, the training loop and its checkpoints."""
