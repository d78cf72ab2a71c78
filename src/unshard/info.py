"""How a checkpoint was saved. Every catalog has this, and some results do."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Info:
    """How a checkpoint was saved, as in `Checkpoint.info` and `LoadReport.saved_with`.

    What its files do not say is None or empty.

    Attributes:
        format: The name of its format, such as `"unshard"`, `"safetensors"` or `"DeepSpeed ZeRO-3"`.
        world_size: The number of ranks that saved it.
        step: The training step at which it was saved.
        nodes: The number of machines that those ranks ran on.
        mesh: The size of each axis of the job's parallelism, such as `{"pp": 2, "dp": 4}`.
        versions: The versions of the packages that wrote it, by package name.
        batches_in_flight: How many batches a prefetching pipeline had drawn from its loader and not yet trained on.
    """

    format: str
    world_size: int | None = None
    step: int | None = None
    nodes: int | None = None
    mesh: Mapping[str, int] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    batches_in_flight: int = 0
