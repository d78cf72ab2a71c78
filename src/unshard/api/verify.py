"""`verify`: reads everything, and says what is wrong and what could not be checked."""

from dataclasses import replace
from typing import Unpack

import numpy

from unshard.api.source import Source
from unshard.catalog import Box, Catalog, Tensor
from unshard.catalog.values import fully_read
from unshard.engine import Budget, Reader, for_each_block
from unshard.errors import DamageError, Unexpected
from unshard.messages import notice, notices_on_success
from unshard.options import Options, Sources, VerifyOptions
from unshard.results import Verification
from unshard.storage import files_closed


@files_closed()
def verify(source: Sources, **options: Unpack[VerifyOptions]) -> Verification:
    """Reads a whole checkpoint, checks its coverage, checksums and replicas, and looks for NaN and Inf.

        assert unshard.verify("run/step-1000").ok

    Args:
        source: A source, as `convert` takes it.
        **options: `memory` and the options of reading, as in `convert`.

    Returns:
        The damage that was found, which is not raised, and the files that have no checksums to check.
    """
    checked = Options(VerifyOptions, options)
    result = Verification()
    with notices_on_success() as result.notices:
        origin = Source.of(source, checked)
        budget = Budget.of(checked.memory, remote=origin.is_remote)
        try:
            catalog = origin.plain(origin.find()).map_trees(fully_read)
            if isinstance(catalog.optimizer_problem, Unexpected):
                raise catalog.optimizer_problem
            if catalog.optimizer_problem:
                damaged = isinstance(catalog.optimizer_problem, DamageError)
                (result.problems.append if damaged else notice)(f"Optimizer state: {catalog.optimizer_problem.message}")
            if catalog.unsealed:
                notice(f"{catalog.unsealed} has no checksum of its own, so a changed name in it may go unnoticed.")
            _read_everything(catalog, Reader(budget), result)
        except DamageError as error:
            result.problems.append(error.message)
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
            damage[name] = error.message

    def check(name: str, tensor: Tensor, box: Box) -> None:
        if name in damage:
            return
        try:
            block = reader.read(tensor, box)
        except DamageError as error:
            damage[name] = error.message if repr(name) in error.message else f"{name!r}: {error.message}"
            return
        if tensor in must_be_finite and (tensor.dtype.is_floating or tensor.dtype.name in ("complex64", "complex128")):
            values = block.view(tensor.dtype.numpy)
            with numpy.errstate(invalid="ignore"):
                if not numpy.isfinite(values).all():
                    counts.append((name, int(numpy.isnan(values).sum()), int(numpy.isinf(values).sum())))

    for_each_block(reader, [(name, tensor, tensor.box) for tensor, name in reversed(names.items())], check)
    result.unchecked = sorted(map(str, reader.verifier.unchecked))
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
