"""Choosing, for each live tensor, the saved one that fills it."""

from collections.abc import Mapping, Sequence

from unshard.catalog import Region, Tensor
from unshard.catalog.operations.replicas import MakeError
from unshard.edits.joining.replicas import one_of
from unshard.edits.joining.ties import distinct_copies, tie_is_broken
from unshard.edits.settings import Edits
from unshard.engine import Reader, read_through
from unshard.live.model.local import Local
from unshard.live.model.restore_plan import Fill
from unshard.messages import listed, notice


def roundings(fills: Sequence[Fill]) -> list[str]:
    """Returns a notice if any fill loses precision, and otherwise an empty list."""
    copies = {local.working for _, _, local in fills}
    cast = [
        (name, tensor, local) for name, tensor, local in fills if tensor.dtype != local.dtype and local not in copies
    ]
    names = [name for name, tensor, local in cast if tensor.dtype.itemsize >= local.dtype.itemsize]
    return [f"Cast to the model's dtypes, with rounding: {listed(names, 3)}."] if names else []


def plan_fills(
    targets: Mapping[str, Local],
    saved: Mapping[str, Tensor],
    edits: Edits,
    reader: Reader,
    make_error: MakeError = tie_is_broken,
) -> list[Fill]:
    """Returns one fill per live tensor. Names that the model ties and the source keeps apart are compared now."""
    names: dict[Local, list[str]] = {}
    for name, local in targets.items():
        if name in saved:
            names.setdefault(local, []).append(name)
    fills = []
    for local, tied in names.items():
        copies = distinct_copies(tied, saved)
        choice = edits.replica_choice(*tied)
        tensor = one_of(tied[0], list(copies), list(copies.values()), choice, make_error=make_error)
        if len(copies) > 1 and choice:
            notice(f"The model ties {listed(tied)}, so all of them get the {choice} of their values.")
        elif len(copies) > 1:
            reader.prove([(tied[0], tensor)])
            read_through(reader, [Region(tensor, box) for box, _ in local.regions])
            tensor = saved[tied[0]]
        fills += [(tied[0], tensor, target) for target in (local, local.working) if target]
    return fills
