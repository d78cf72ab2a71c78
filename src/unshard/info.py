"""How a checkpoint was saved. Every catalog has this, and some results do."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Info:
    """How a checkpoint was saved. What its files do not say is None or empty."""

    format: str
    world_size: int | None = None
    step: int | None = None
    nodes: int | None = None
    mesh: Mapping[str, int] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    batches_in_flight: int = 0  # drawn from the loader by a prefetching pipeline, and not yet trained on
