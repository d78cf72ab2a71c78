"""Whether an optimizer's parameters are in the plain model's order, on which a stock optimizer relies.

FSDP1 lists its one group by flat parameter: the root's first, and then each wrapped block's. The files do not say that
FSDP1 wrote them, so a single group that departs from the model's order is taken for one of unknown order.
"""

from contextlib import suppress
from dataclasses import replace

from unshard.catalog import Catalog, Deferred, OptimizerState, Tensor
from unshard.errors import DamageError


def with_proven_order(catalog: Catalog) -> Catalog:
    if catalog.plain or "safetensors" in catalog.info.format:  # which sorts its names, so the model's order is lost
        return catalog
    optimizers = [replace(o, ordered=False) if _departs(o, catalog.model) else o for o in catalog.optimizers]
    return replace(catalog, optimizers=optimizers)


def _departs(optimizer: OptimizerState, model: dict[str, Tensor]) -> bool:
    places = {name: place for place, name in enumerate(model)}
    names = [key for key in optimizer.parameters if isinstance(key, str) and key in places]
    if not optimizer.ordered or len(optimizer.groups) != 1 or names == sorted(names, key=places.__getitem__):
        return False
    # DCP deals replicated tensors out among the ranks, so the model's order shows only within each rank's file.
    by_file: dict[object, list[int]] = {}
    for name in names:
        by_file.setdefault(_first_file(model[name]), []).append(places[name])
    return any(order != sorted(order) for order in by_file.values())


def _first_file(tensor: Tensor) -> object:
    source = next(tensor.sources(), None)
    with suppress(DamageError):  # a missing file is reported by its reader
        return source.around.file if isinstance(source, Deferred) else None
    return None
