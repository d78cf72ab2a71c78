"""What is in this folder: which files make up a checkpoint, and which checkpoints make up a run."""
