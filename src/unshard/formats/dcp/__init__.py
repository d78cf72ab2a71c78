"""The folder of torch.distributed.checkpoint."""
