"""What writers share."""

from collections.abc import Callable, Mapping

from unshard.catalog import Catalog, OptimizerState, Tensor

DEFAULT_SHARD_BYTES = 5_000_000_000


def in_shards(tensors: Mapping[str, Tensor], most: int | None) -> list[dict[str, Tensor]]:
    """Cuts the tensors into shards, in order. A tensor that is larger than a shard gets one of its own."""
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
    """Applies `form` to each optimizer, and returns the only result or else the list of them."""
    states = [form(optimizer) for optimizer in catalog.optimizers]
    return states[0] if len(states) == 1 else states
