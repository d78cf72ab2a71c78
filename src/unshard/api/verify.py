"""`verify`: reads everything, and says what is wrong and what could not be checked."""

from dataclasses import replace
from typing import Unpack

import numpy

from unshard.api.listing import examine_all, locations_of
from unshard.api.source import Source
from unshard.catalog import Box, Catalog, Tensor
from unshard.catalog.names import natural_order
from unshard.catalog.values import fully_read
from unshard.engine import Budget, Reader, for_each_block
from unshard.errors import DamageError, Unexpected, UnshardError, UsageError
from unshard.messages import notice, notices_on_success
from unshard.options import Options, Sources, VerifyOptions, flag
from unshard.results import Verification
from unshard.runs.names import read_name
from unshard.runs.run import Run
from unshard.storage import Location, Stat, files_closed
from unshard.storage.base import absent


@files_closed()
def verify(source: Sources, **options: Unpack[VerifyOptions]) -> Verification:
    """Reads a whole checkpoint, checks its coverage, checksums and replicas, and looks for NaN and Inf.

        assert unshard.verify("run/step-1000").ok

    Args:
        source: A source, as `convert` takes it; or a list of whole checkpoints, each of which is verified.
        **options: With `all`, every checkpoint of a run is verified. `memory` and the others are as in `convert`.

    Returns:
        The damage that was found, which is not raised, and the files that have no checksums to check.
    """
    checked = Options(VerifyOptions, options)
    with notices_on_success() as notices:
        origin = replace(Source.of(source, checked), wants_step=True)
        groups = _of_run(origin.locations) if checked.all else _separate(origin.locations)
        if len(groups) == 1 and not checked.all:
            result = _verify_one(origin)
        else:
            results = (_verify_among_others(replace(origin, locations=group)) for group in groups)
            result = _summed(str(origin.locations[0]), [one for one in results if one is not None])
    result.notices = notices
    return result


def _of_run(locations: list[Location]) -> list[list[Location]]:
    if len(locations) > 1:
        raise UsageError(f"With {flag('all')}, give one folder, which holds the run's checkpoints.")
    if (run := locations[0]).stat() is None:
        raise absent(run)
    if not (examined := examine_all(run)):
        raise UsageError(f"{run} holds no checkpoint. Check the path.", path=run)
    for entry in (entry for entry, verdict in examined if verdict.is_killed_save):
        notice(f"Not verified, since its save is still running or was killed: {entry.name!r}.")
    return [locations_of(run, entry) for entry, verdict in examined if not verdict.is_killed_save]


def _separate(locations: list[Location]) -> list[list[Location]]:
    """Tells the steps of a run, as a shell's `run/step-*` gives them, from the parts of one checkpoint."""
    if len(locations) == 1:
        return [locations]
    entries = [(Run(one.parent).entry(one.name, one.stat() or Stat(False, 0, 0)), one) for one in locations]
    by_step: dict[object, list[Location]] = {}
    for entry, location in sorted(entries, key=lambda pair: (pair[0].sequence, pair[0].counts)):
        counts = entry.counts if entry.reading.is_called_step or (entry.step or 0) >= 2 * len(entries) else ()
        counts = counts or read_name(location.parent.name).steps
        is_whole = entry.is_save and not entry.reading.places and (entry.counts or not counts)
        by_step.setdefault((entry.sequence, entry.name, entry.lineage) if is_whole else counts, []).append(location)
    return list(by_step.values())


def _verify_one(origin: Source) -> Verification:
    result = Verification(path=str(origin.locations[0]), step=read_name(origin.locations[0].name).step)
    budget = Budget.of(origin.edits.options.memory, remote=origin.is_remote)
    try:
        found = origin.find()
        catalog = origin.plain(found).map_trees(fully_read)
        if found.is_of_run:
            result.path, result.step = str(found.location), read_name(found.location.name).step
        result.step = result.step if catalog.info.step is None else catalog.info.step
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


def _verify_among_others(origin: Source) -> Verification | None:
    """Verifies one of several checkpoints, whose failure must not stop the others. None means that it was pruned."""
    location = origin.locations[0]
    try:
        return _verify_one(origin)
    except UnshardError as error:
        if isinstance(error, Unexpected) or (location.afresh().stat() is None and not origin.edits.options.all):
            raise
        if location.afresh().stat() is None:
            notice(f"{location} was removed before it was verified.")
            return None
        return Verification([error.message], path=str(location), step=read_name(location.name).step)
    finally:
        origin.storage.close()


def _summed(path: str, results: list[Verification]) -> Verification:
    first = next((result for result in results if result.non_finite), Verification())
    return Verification(
        [f"{result.path}: {problem}" for result in results for problem in result.problems],
        sum(result.tensors for result in results),
        sum(result.nbytes for result in results),
        [file for result in results for file in result.unchecked],
        path=path,
        step=first.step,
        non_finite=first.non_finite,
        checkpoints=results,
    )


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
    # Formats that sort their names put layer 10 before layer 2.
    weights = (
        sorted(catalog.model, key=natural_order) if list(catalog.model) == sorted(catalog.model) else catalog.model
    )
    for name in dict.fromkeys([*filter(totals.__contains__, weights), *sorted(totals, key=natural_order)]):
        nans, infinities = totals[name]
        result.non_finite = result.non_finite or name
        found = [f"{count:,} {kind}" for count, kind in ((nans, "NaN"), (infinities, "Inf")) if count]
        result.problems.append(f"{name!r} holds {' and '.join(found)}.")
    if not damage:
        reader.finish()
