"""What makes a catalog the contents of a Hugging Face folder: its config, its head and its one tied copy."""
