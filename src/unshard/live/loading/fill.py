"""Reading tensors of a catalog into live memory: each rank only the regions that it has."""

from collections.abc import Mapping, Sequence

import torch

from unshard.catalog import Box, Tensor
from unshard.catalog.operations.arithmetic import Mean, cast_whole
from unshard.edits.options import Edits
from unshard.engine import Reader, for_each_block
from unshard.errors import UnshardError
from unshard.live.model.local import Local, as_array, as_tensor
from unshard.messages import listed
from unshard.notices import notice

Fill = tuple[str, Tensor, Local]


def fill(fills: Sequence[Fill], reader: Reader) -> None:
    """On the CPU the bytes go straight into the tensors; to any other device they go a block at a time."""
    reader.prove((name, tensor) for name, tensor, _ in fills)
    regions = []
    for name, tensor, local in fills:
        converted = cast_whole(name, tensor, local.dtype)
        regions += [((box, view, as_array(view)), converted, box) for box, view in local.regions]

    def read(target: tuple[Box, torch.Tensor, object], tensor: Tensor, box: Box) -> None:
        region, view, array = target
        index = box.within(region).slices
        if array is None:
            with torch.inference_mode(view.is_inference()):
                view[index].copy_(as_tensor(reader.read(tensor, box), view.dtype))
        else:
            reader.read(tensor, box, array[index])  # type: ignore[index]

    for_each_block(reader, regions, read)


def roundings(fills: Sequence[Fill]) -> list[str]:
    """What to tell the user."""
    names = [name for name, t, local in fills if t.dtype != local.dtype and t.dtype.itemsize >= local.dtype.itemsize]
    return [f"Cast to the model's dtypes, with rounding: {listed(names, 3)}."] * bool(names)


def untangled(targets: Mapping[str, Local], saved: Mapping[str, Tensor], edits: Edits, reader: Reader) -> list[Fill]:
    """One fill per live tensor. Where the model ties names that the source keeps apart, they must be equal."""
    names: dict[Local, list[str]] = {}
    for name, local in targets.items():
        if name in saved:
            names.setdefault(local, []).append(name)
    fills = []
    for local, tied in names.items():
        copies = list(dict.fromkeys(saved[name] for name in tied))
        choice = edits.replica_choice(*tied)
        if len(copies) > 1 and choice:
            notice(f"The model ties {listed(tied)}, so all of them get the {choice} of their values.")
            mean = Tensor.of(local.shape, copies[0].dtype, Mean(tuple(copies)))
            copies = [{"first": copies[0], "last": copies[-1], "mean": mean}[choice]]
        for other in copies[1:]:
            _require_equal(tied, copies[0], other, local, reader)
        fills.append((tied[0], copies[0], local))
    return fills


def _require_equal(names: list[str], first: Tensor, other: Tensor, local: Local, reader: Reader) -> None:
    def compare(_: None, tensor: Tensor, box: Box) -> None:
        if first.dtype != other.dtype or (reader.read(tensor, box) != reader.read(other, box)).any():
            raise UnshardError(
                f"The model ties {listed(names)}, but their values differ: the copies have drifted apart. Untie them "
                f"in the model, or choose with --replicas '{names[-1]}=first' (or last, or mean)."
            )

    reader.prove([(names[0], first), (names[-1], other)])
    for_each_block(reader, [(None, first, box) for box, _ in local.regions], compare)
