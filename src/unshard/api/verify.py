"""`verify`: reads everything, and says what is wrong and what could not be checked."""

from dataclasses import dataclass, field, replace
from typing import Unpack

import numpy

from unshard.api.source import ReadOptions, Source, Sources
from unshard.catalog import Box, Catalog, Tensor
from unshard.catalog.values import fully_read
from unshard.edits.options import parse_size
from unshard.engine import Budget, Reader, for_each_block
from unshard.errors import DamageError
from unshard.notices import notice, reported


@dataclass
class Verification:
    """True when no damage was found."""

    problems: list[str] = field(default_factory=list)
    tensors: int = 0
    nbytes: int = 0
    unchecked: list[str] = field(default_factory=list)  # files whose tensors carry no checksum
    notices: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(
    source: Sources,
    *,
    memory: int | str | None = None,
    **options: Unpack[ReadOptions],
) -> Verification:
    """Checks coverage, checksums and replicas, and looks for NaN and Inf in the model and the optimizer state."""
    result = Verification()
    with reported() as result.notices:
        origin = Source.of(source, options)
        budget = Budget.of(parse_size("--memory", memory), remote=origin.is_remote)
        try:
            catalog = origin.plain(origin.find()).map_trees(fully_read)
            if catalog.optimizer_problem:
                damaged = isinstance(catalog.optimizer_problem, DamageError)
                (result.problems.append if damaged else notice)(f"Optimizer state: {catalog.optimizer_problem.args[0]}")
            if catalog.unsealed:
                notice(f"{catalog.unsealed} has no checksum of its own, so a changed name in it may go unnoticed.")
            _read_everything(catalog, Reader(budget), result)
        except DamageError as error:
            result.problems.append(error.args[0])
    return result


def _read_everything(catalog: Catalog, reader: Reader, result: Verification) -> None:
    # Other values may well be infinite, as a best loss is at first.
    must_be_finite = {tensor for _, tensor in replace(catalog, extra={}, per_rank=[], rng=[]).tensors()}
    names = {tensor: name for name, tensor in reversed(list(catalog.tensors()))}
    result.tensors, result.nbytes = len(names), sum(tensor.nbytes for tensor in names)
    names = {tensor: name for name, tensor in catalog.for_others.items()} | names
    damage: dict[str, str] = {}
    counts: list[tuple[str, int, int]] = []
    for tensor, name in names.items():
        try:
            reader.prove([(name, tensor)])
        except DamageError as error:
            damage[name] = error.args[0]

    def check(name: str, tensor: Tensor, box: Box) -> None:
        if name in damage:
            return
        try:
            block = reader.read(tensor, box)
        except DamageError as error:
            damage[name] = error.args[0] if repr(name) in error.args[0] else f"{name!r}: {error.args[0]}"
            return
        if tensor in must_be_finite and (tensor.dtype.is_floating or tensor.dtype.name in ("complex64", "complex128")):
            values = block.view(tensor.dtype.numpy)
            with numpy.errstate(invalid="ignore"):
                if not numpy.isfinite(values).all():
                    counts.append((name, int(numpy.isnan(values).sum()), int(numpy.isinf(values).sum())))

    for_each_block(reader, [(name, tensor, tensor.box) for tensor, name in reversed(names.items())], check)
    result.unchecked = sorted(map(str, reader.ledger.unchecked))
    result.problems += [damage[name] for name in sorted(damage)]
    totals: dict[str, list[int]] = {}
    for name, nans, infinities in counts:
        total = totals.setdefault(name, [0, 0])
        total[0] += nans
        total[1] += infinities
    for name, (nans, infinities) in sorted(totals.items()):
        found = [f"{count:,} {kind}" for count, kind in ((nans, "NaN"), (infinities, "Inf")) if count]
        result.problems.append(f"{name!r} holds {' and '.join(found)}.")
    if not damage:
        reader.finish()
