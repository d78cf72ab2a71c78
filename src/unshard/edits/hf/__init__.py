"""What makes a catalog the contents of a Hugging Face folder: its documents, and the proof that they fit it."""
