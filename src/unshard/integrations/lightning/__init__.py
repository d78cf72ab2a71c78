"""Lightning: a plugin for strategies that keep the model whole, and a strategy for those that shard it."""

from unshard.integrations.lightning.module import load_from_checkpoint
from unshard.integrations.lightning.plugin import UnshardCheckpointIO
from unshard.integrations.lightning.strategy import UnshardStrategy

__all__ = ["UnshardCheckpointIO", "UnshardStrategy", "load_from_checkpoint"]
