"""The folder that transformers' `save_pretrained` writes."""
