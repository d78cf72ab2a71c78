"""A run's folder holds several steps, as files or as subfolders. The newest complete one is read."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from unshard.catalog import Box, Catalog
from unshard.catalog.coverage import Prover
from unshard.catalog.names import natural_order
from unshard.containers.entries import find_step, model_names
from unshard.discovery.families import Member, is_sharded
from unshard.discovery.loose import NoModel, read_member
from unshard.discovery.numbering import numbering
from unshard.errors import DamageError, UnshardError
from unshard.formats.base import Request
from unshard.messages import listed
from unshard.notices import give, held_notices, notice
from unshard.storage import Location

_STEP_FOLDER = re.compile(r"^#$|checkpoint|ckpt|chkpt|snapshot|save|version", re.IGNORECASE)


class Found(NamedTuple):
    parts: list[Catalog]
    folder: Location  # where a config and a tokenizer would be


Reading = Callable[[Request], Found]


def step_folders(names: Sequence[str]) -> list[str]:
    """The one family of folders that counts steps, oldest first. Empty where there is none, or several."""
    numberings = {name: numbering(name) for name in names}
    steps = [n for n, own in numberings.items() if own.steps or (own.others and _STEP_FOLDER.search(own.family))]
    if len({numberings[name].family for name in steps}) != 1:
        return []
    return sorted(steps, key=lambda name: (numberings[name].steps, natural_order(name)))


def by_step(members: Sequence[Member], request: Request) -> dict[str, list[Member]]:
    """The files of each step, oldest first, by the name of one of them. A file without a step is part of each."""
    families: dict[str, list[Member]] = {}
    for member in members:
        families.setdefault(member.numbering.family, []).append(member)
    counting = [member for family in families.values() if _counts_steps(family, request) for member in family]
    steps: dict[tuple[int, ...], list[Member]] = {}
    for member in counting:
        steps.setdefault(member.numbering.steps or member.numbering.others, []).append(member)
    # `optimizer_2.pt` goes with `model_2.pt`, although nothing in it says that it is a step.
    rest = [member for member in members if member not in counting]
    common = [member for member in rest if member.numbering.others not in steps]
    for member in rest:
        steps.get(member.numbering.others, []).append(member)
    return {own[0].name: [*own, *common] for _, own in sorted(steps.items())}


def _counts_steps(family: list[Member], request: Request) -> bool:
    names = [member.numbering for member in family]
    if names[0].steps:
        return True
    if len({name.others for name in names}) == 1 or not names[0].may_count_steps or family[0].location.is_folder():
        return False
    if names[0].places:  # a place that comes again shows another step
        return max(Counter(name.place for name in names).values()) > 1
    return _are_whole_steps(sorted(family, key=lambda member: member.numbering.others), request)


def _are_whole_steps(family: list[Member], request: Request) -> bool:
    """`model_0.pt` and `model_1.pt` may be parts or steps. Steps are whole and alike, and differ in when they are."""
    trees = []
    for member in dict.fromkeys([family[0], *family[-2:]]):
        with suppress(DamageError):  # the newest may still be being written
            trees.append(read_member(member, request).tree)
    if is_sharded(trees) or len(set(map(model_names, trees))) != 1:
        return False
    first, last = family[0].numbering.others[-1], family[-1].numbering.others[-1]
    could_be_ranks = first <= 1 and last - first < 2 * len(family)
    moments = {(find_step(tree), str(tree.get("epoch"))) for tree in trees if isinstance(tree, dict)}
    return not could_be_ranks or len(moments) > 1


def newest_complete(steps: Mapping[str, Reading], folder: Location, request: Request) -> Found:
    """`steps` are oldest first."""
    names = list(steps)
    if len(names) == 1:
        found = steps[names[0]](request)
        notice(f"Reading {names[0]!r} in {folder}.")
        return found
    strict = replace(request, problems=None)
    skipped: dict[str, UnshardError] = {}
    for name, previous in reversed(list(zip(names, [None, *names], strict=False))):
        try:
            with held_notices() as notices:
                found = steps[name](strict)
            _require_coverage(found.parts)
            if previous is not None:
                _require_no_less(found.parts, steps[previous], strict)
        except (DamageError, NoModel) as error:
            skipped[name] = error
            continue
        for other, reason in skipped.items():
            notice(f"Skipping {other!r}, which is not complete: {reason.args[0]}")
        notice(f"Reading {name!r}, the newest complete one of the {len(names)} checkpoints in {folder}.")
        give(notices)
        return found
    raise DamageError(f"No checkpoint in {folder} is complete. {skipped[names[-1]].args[0]}")


def _require_coverage(parts: list[Catalog]) -> None:
    if len(parts) == 1:
        prover = Prover()
        for name, tensor in parts[0].model.items():
            prover.prove(name, tensor)
        return
    # Parts are joined later, and may have replicas, so only a shortfall can be seen here.
    boxes: dict[tuple[str, int], set[Box]] = {}
    for part in parts:
        for name, tensor in part.model.items():
            boxes.setdefault((name, tensor.box.size), set()).update(piece.box for piece in tensor.pieces)
    if short := [name for (name, size), held in boxes.items() if sum(box.size for box in held) < size]:
        raise DamageError(f"It lacks shards of {listed(short, 3)}.")


def _require_no_less(parts: list[Catalog], previous: Reading, request: Request) -> None:
    """Loose files cannot tell that one is missing, but the step before them can."""
    names = {name for part in parts for name in part.model}
    if names and not numbering(parts[0].origin.label).places:
        return
    try:
        with held_notices():
            before = previous(request).parts
    except UnshardError:
        return
    if names < {name for part in before for name in part.model}:
        raise DamageError("It lacks tensors that the step before it has.")
