"""What all writers share."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from unshard.catalog import Catalog, OptimizerState, Tensor
from unshard.catalog.output import FileChecksums, OutputFile

DEFAULT_SHARD_BYTES = 5_000_000_000


class Layout(NamedTuple):
    files: list[OutputFile]
    # The file that makes a folder a checkpoint, and its bytes. Without one, that is the last of `files`.
    last: tuple[str, Callable[[Mapping[str, FileChecksums]], bytes]] | None = None

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.files] + ([self.last[0]] if self.last else [])


def in_shards(tensors: Mapping[str, Tensor], most: int | None) -> list[dict[str, Tensor]]:
    """In order. A tensor that is larger than a shard gets one of its own."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > (most or DEFAULT_SHARD_BYTES):
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards


def one_or_list(catalog: Catalog, form: Callable[[OptimizerState], object]) -> object:
    states = [form(optimizer) for optimizer in catalog.optimizers]
    return states[0] if len(states) == 1 else states
