"""What this rank has of a running model and its optimizers."""
