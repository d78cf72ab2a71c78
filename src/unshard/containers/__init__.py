"""The two kinds of file that hold tensors, safetensors and torch.save, read and written without torch."""
