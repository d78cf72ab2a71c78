"""Sharded and background checkpoints for the transformers Trainer, and for those that are built on it."""

from unshard.integrations.transformers.trainer import enable

__all__ = ["enable"]
