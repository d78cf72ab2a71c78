"""Taking a model out of its pipeline to evaluate it, putting one in, and moving training to another pipeline."""

from unshard.live.pipelines.verbs import attach, detach, detached, switch

__all__ = ["attach", "detach", "detached", "switch"]
