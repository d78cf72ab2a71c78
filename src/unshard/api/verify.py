"""`verify`: reads everything, and says what is wrong and what could not be checked."""

from dataclasses import replace
from typing import Unpack

import numpy

from unshard.api.listing import examine_all, run_within
from unshard.api.source import Source
from unshard.catalog import Catalog, Tensor
from unshard.catalog.names import natural_order
from unshard.catalog.values import fully_read
from unshard.discovery.discover import examiner_of, survey_of
from unshard.discovery.nodes import joined_nodes
from unshard.discovery.survey import ITSELF
from unshard.engine import Budget, Reader, for_each_block
from unshard.engine.plan import Plan
from unshard.errors import DamageError, Unexpected, UnshardError, UsageError
from unshard.messages import listed, notice, notices_on_success
from unshard.options import Options, Sources, VerifyOptions, flag
from unshard.results import Verification
from unshard.runs.choice import State
from unshard.runs.names import read_name
from unshard.runs.run import Run
from unshard.storage import Location, files_closed
from unshard.storage.base import absent


@files_closed()
def verify(source: Sources, **options: Unpack[VerifyOptions]) -> Verification:
    """Reads a whole checkpoint, checks its coverage, checksums and replicas, and looks for NaN and Inf.

        assert unshard.verify("run/step-1000").ok

    Args:
        source: A source, as `convert` takes it; or a list of whole checkpoints, each of which is verified.
        **options: With `all`, every checkpoint of a run is verified. `memory` and the options of reading
            are as in `convert`.

    Returns:
        The damage that was found, which is not raised, and the files that have no checksums to check.
    """
    checked = Options(VerifyOptions, options)
    with notices_on_success() as notices:
        origin = replace(Source.of(source, checked), wants_step=True)
        each = _of_run(origin) if checked.all else _separate(origin)
        if len(each) == 1 and not checked.all:
            result = _verify_one(each[0])
        else:
            result = _summed(
                origin.label, [verified for verified in map(_verify_among_others, each) if verified is not None]
            )
    result.notices = notices
    return result


def _of_run(origin: Source) -> list[Source]:
    """Returns a source for each checkpoint in a run's folder, except saves that are running or were killed."""
    run, *others = origin.locations
    if others:
        raise UsageError(f"With {flag('all')}, give one folder, which holds the run's checkpoints.")
    if run.stat() is None:
        raise absent(run)
    run = run / inner if (inner := run_within(run)) else run
    if not (examined := examine_all(run)):
        raise UsageError(f"{run} holds no checkpoint. Check the path.", path=run)
    for entry in (entry for entry, verdict in examined if verdict.is_killed_save):
        notice(f"Not verified, since its save is still running or was killed: {entry.name!r}.")
    return [origin.at(run, entry) for entry, verdict in examined if not verdict.is_killed_save]


def _separate(origin: Source) -> list[Source]:
    """Returns one source for each whole checkpoint among the paths, as a shell's `run/*` gives them.

    Paths that are the parts of one checkpoint stay together.
    """
    locations, names = origin.locations, {location.name for location in origin.locations}
    are_nodes = all(place.is_folder() for place in locations) and joined_nodes(locations, named=True)
    if len(locations) == 1 or are_nodes or not all(location.stat() for location in locations):
        return [origin]
    if len({location.parent.identity() for location in locations}) > 1:
        by_step: dict[object, list[Location]] = {}
        for location in locations:
            is_save = Run(location.parent).entry(location.name, location.stat() or ITSELF.stat).is_save
            steps = (read_name(location.name).steps, read_name(location.parent.name).steps)
            by_step.setdefault(str(location) if is_save else steps, []).append(location)
        return [replace(origin, locations=group) for group in by_step.values()]
    folder, each = locations[0].parent, []
    contents = survey_of(folder, children={name: stat for name, stat in folder.children().items() if name in names})
    for entry in contents.in_order():
        if not entry.name or (origin.edits.reference and not contents.is_run):
            return [origin]
        if entry.files or examiner_of(folder).examine(entry, None).state is not State.OTHER:
            each.append(origin.at(folder, entry))
    if len(each) < 2 and not contents.is_run:
        return [origin]
    if skipped := names - {name for source in each for name in source.files or [source.locations[0].name]}:
        notice(f"Not verified, since they are links or no checkpoints: {listed(sorted(skipped), 8)}.")
    return each or [origin]


def _verify_one(origin: Source) -> Verification:
    """Verifies one checkpoint, and lists any damage in the result instead of raising it."""
    result = Verification(path=origin.label, step=read_name(origin.label.rpartition("/")[2]).step)
    budget = Budget.of(origin.edits.options.memory, remote=origin.is_remote)
    try:
        checkpoint = origin.find()
        catalog = origin.plain(checkpoint).map_trees(fully_read)
        if checkpoint.run:
            result.path, result.step = str(checkpoint.location), read_name(checkpoint.location.name).step
        result.step = catalog.info.step if catalog.info.step or result.step is None else result.step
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
        return Verification([error.message], path=origin.label, step=read_name(location.name).step)
    finally:
        origin.storage.close()


def _summed(path: str, results: list[Verification]) -> Verification:
    """Combines the results of several checkpoints into one."""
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
    """Reads every tensor, and adds its damage, NaNs and Infs to `result`."""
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

    def check(plan: Plan, tag: tuple[str, Tensor]) -> None:
        name, tensor = tag
        if name in damage:
            return
        try:
            block = reader.run(plan)
        except DamageError as error:
            damage[name] = error.message if repr(name) in error.message else f"{name!r}: {error.message}"
            return
        if tensor in must_be_finite and (tensor.dtype.is_floating or tensor.dtype.name in ("complex64", "complex128")):
            values = block.view(tensor.dtype.numpy)
            with numpy.errstate(invalid="ignore"):
                if not numpy.isfinite(values).all():
                    counts.append((name, int(numpy.isnan(values).sum()), int(numpy.isinf(values).sum())))

    for_each_block(reader, [((name, tensor), tensor, tensor.box) for tensor, name in reversed(names.items())], check)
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
        kinds = [f"{count:,} {kind}" for count, kind in ((nans, "NaN"), (infinities, "Inf")) if count]
        result.problems.append(f"{name!r} holds {' and '.join(kinds)}.")
    if not damage:
        reader.finish()
