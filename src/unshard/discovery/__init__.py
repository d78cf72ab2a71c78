"""What is in this folder: which files make up a checkpoint, and which checkpoint of a run is meant."""
