"""Tensors that a job cut by hand, so that only the shapes of a reference show how the shards join.

No shape shows whether a shard is one run of the whole, or a slice of each of several fused sections. So a tensor
that looks fused is refused until the user says which, and every other join is reported.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

from unshard.catalog import Origin, Shape, Tensor
from unshard.catalog.names import matches
from unshard.catalog.operations.moves import concatenated, window
from unshard.edits.names.renumber import NUMBER
from unshard.edits.settings import Edits
from unshard.errors import AmbiguityError, MismatchError
from unshard.messages import listed, notice
from unshard.options import flag

Copies = Sequence[tuple[Origin, Tensor]]
_CALLED_FUSED = re.compile(
    r"qkv|query_key_value|key_value|c_attn|in_proj|gate_up|gate_and_up|kv_proj|linear_kv|to_kv|w_pack|\bw1[23]\b|fused",
    re.IGNORECASE,
)


class _Split(NamedTuple):
    dim: int
    length: int  # of all shards together, along `dim`
    width: int  # the product of the other dimensions


def split_dim(copies: Copies, shape: Shape | None, edits: Edits) -> int | None:
    """Returns the dimension along which the copies are shards of a tensor of this shape, if there is one."""
    if shape is None or len(copies) < 2:
        return None
    shards = [tensor for _, tensor in copies]
    if any(len(shard.shape) != len(shape) for shard in shards):
        return None
    dims = [dim for dim, length in enumerate(shape) if any(shard.shape[dim] != length for shard in shards)]
    if len(dims) != 1 or any(shard.is_partial for shard in shards):
        return None
    lengths, wanted = [shard.shape[dims[0]] for shard in shards], shape[dims[0]]
    if sum(lengths) == wanted:
        return dims[0]
    if not edits.options.trim_padding or dims != [0] or sum(lengths) < wanted:
        return None
    # Whole shards of padding could also be replicas, unless the files are counted by one number only.
    return 0 if sum(lengths[:-1]) < wanted or (max(lengths) < wanted and _are_in_a_row(copies)) else None


def _are_in_a_row(copies: Copies) -> bool:
    """Says whether the copies' labels differ in only one number, as the files of one parallel dimension do."""
    numbers = zip(*(re.findall("[0-9]+", origin.label) for origin, _ in copies), strict=False)
    return sum(len(set(column)) > 1 for column in numbers) == 1


def review_hand_splits(copies: Mapping[str, Copies], shapes: Mapping[str, Shape], edits: Edits) -> None:
    """Refuses the tensors that look fused and have no rule, and says how the others are joined."""
    splits = {}
    for name, held in copies.items():
        if (dim := split_dim(held, shapes.get(name), edits)) is not None:
            other_lengths = shapes[name][:dim] + shapes[name][dim + 1 :]
            splits[name] = _Split(dim, sum(tensor.shape[dim] for _, tensor in held), prod(other_lengths))
    surplus = _find_surplus(splits)
    plain: dict[int, list[str]] = {}
    in_sections: list[str] = []
    for name, split in splits.items():
        sizes = _rule_for(name, edits)
        count = _count_parts(split, surplus.get(name))
        if sizes is None and (name in surplus or _CALLED_FUSED.search(name)):
            raise _looks_fused(name, split, count)
        (in_sections if sizes and len(sizes) > 1 else plain.setdefault(split.dim, [])).append(name)
    if in_sections:
        notice(f"Hand-split shards are joined part by part, as the given sizes say: {_kinds(in_sections)}.")
    if plain:
        how = "; ".join(f"along dimension {dim}, {_kinds(names)}" for dim, names in sorted(plain.items()))
        way_out = "its sizes must be given too" if edits.options.fused else f"give their sizes with {flag('fused')}"
        notice(
            f"Hand-split shards are joined end to end: {how}. That is wrong for a fused tensor whose shards each hold "
            f"a slice of every part; for such a one, {way_out}."
        )


def _kinds(names: list[str]) -> str:
    """Lists names for a message, with `*` in place of their numbers."""
    return listed(dict.fromkeys(NUMBER.sub("*", name) for name in names), 30)


def _find_surplus(splits: Mapping[str, _Split]) -> dict[str, int]:
    """Finds the matrices that put out more than the next one takes in, and returns what that one takes in.

    Tensor parallelism pairs a matrix that is split by its outputs with one that is split by its inputs, and the two
    have the same length there. A gated MLP and a fused attention lack that partner, in their module or in their layer.
    """
    modules: dict[str, dict[str, _Split]] = {}
    layers: dict[str, dict[str, _Split]] = {}
    for name, split in splits.items():
        if split.width > 1:
            layer = max((number.end() for number in NUMBER.finditer(name)), default=0)
            modules.setdefault(".".join(name.split(".")[:-2]), {})[name] = split
            layers.setdefault(name[:layer], {})[name] = split
    surplus: dict[str, int] = {}
    paired: set[str] = set()
    for members in (*modules.values(), *layers.values()):  # what a module shows, its layer does not overrule
        kinds = set(members.values())
        lone = {cut for cut in kinds if not any(peer.dim != cut.dim and peer[1:] == cut[1:] for peer in kinds)}
        paired.update(name for name, split in members.items() if split not in lone)
        for name, split in ((name, split) for name, split in members.items() if name not in paired):
            lengths = [peer.length for peer in lone if peer.dim != split.dim and peer.width == split.width]
            if shorter := [length for length in lengths if length < split.length]:
                surplus.setdefault(name, max(shorter, key=lambda length: (_count_parts(split, length), length)))
    biases = {f"{name.removesuffix('weight')}bias": name for name in surplus if name.endswith("weight")}
    return surplus | {bias: surplus[name] for bias, name in biases.items() if bias in splits}


def _count_parts(split: _Split, taken_in: int | None) -> int:
    """Returns how many equal sections a fused matrix seems to have: 2 for gate and up, 3 for Q, K and V, or else 0."""
    return next((count for count in (2, 3) if taken_in and split.length == count * taken_in), 0)


def _looks_fused(name: str, split: _Split, count: int) -> AmbiguityError:
    glob = re.sub(r"(?<=[._])(weight|bias)$", "*", NUMBER.sub("*", name))
    sizes = ",".join([str(split.length // count)] * count) if count else "SIZE,SIZE,..."
    return AmbiguityError(
        f"{name!r} looks like a fused tensor, and the files do not say how it was cut. If each shard holds a slice of "
        f"every part, give the sizes of the parts with {flag('fused', f'{glob}={sizes}')}. If it was cut as one, pass "
        f"{flag('fused', f'{glob}={split.length}')}."
    )


def _rule_for(name: str, edits: Edits) -> Sequence[int] | None:
    """Returns the sizes that `fused` gives for a name, or None."""
    return next((sizes for glob, sizes in edits.options.fused if matches(name, [glob])), None)


def join_hand_split(name: str, shards: list[Tensor], dim: int, edits: Edits) -> Tensor:
    """Joins shards along `dim`: end to end, or section by section where `fused` gives the tensor's sizes."""
    total = sum(shard.shape[dim] for shard in shards)
    sizes = _rule_for(name, edits)
    if sizes is None and _CALLED_FUSED.search(name):  # in optimizer state, where there is no model to review
        raise _looks_fused(name, _Split(dim, total, 1), 0)
    if sizes is not None and sum(sizes) != total:
        raise MismatchError(f"The sizes in {flag('fused')} add up to {sum(sizes)}, but {name!r} has {total} to divide.")
    if sizes is None or len(sizes) == 1:
        return concatenated(shards, dim)
    if any(size % len(shards) for size in sizes) or len({shard.shape for shard in shards}) > 1:
        raise MismatchError(f"The parts of {name!r}, {list(sizes)}, do not divide evenly over {len(shards)} shards.")
    lengths = [size // len(shards) for size in sizes]
    sections = zip(accumulate(lengths, initial=0), lengths, strict=False)
    return concatenated([window(s, s.box.along(dim, start, n)) for start, n in sections for s in shards], dim)
