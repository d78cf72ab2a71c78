"""Stages that each count their layers from zero, as a sliced `ModuleList` does."""

import re
from collections.abc import Collection, Sequence

from unshard.catalog import Catalog
from unshard.edits.naming import all_names, renamed
from unshard.messages import listed
from unshard.notices import notice

NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")  # a whole word of a name

Containers = dict[str, list[int]]  # for each part of a name before a number, such as `layers.`, the numbers after it


def renumbered(parts: Sequence[Catalog], wanted: Collection[str]) -> list[Catalog]:
    """Where the stages together have as many children as the reference, but not its numbers, they follow in order."""
    parts, stages = list(parts), _stages(parts)
    if len(stages) < 2:
        return parts
    expected = _containers(wanted)
    # Outer containers go first, since their numbers are in the names of the inner ones.
    for depth in sorted({container.count(".") for container in expected}):
        level = {container: numbers for container, numbers in expected.items() if container.count(".") == depth}
        moves = _moves([_containers(all_names(parts[index] for index in stage)) for stage in stages], level)
        if any(moves):
            for stage, own in zip(stages, moves, strict=True):
                for index in stage:
                    parts[index] = _moved(parts[index], own, depth + 1)
            labels = listed([parts[stage[0]].origin.label for stage in stages], 4)
            notice(f"Layers are renumbered to follow each other in the order {labels}.")
    return parts


def _stages(parts: Sequence[Catalog]) -> list[list[int]]:
    """The indexes of each stage's parts. Stage numbers give the order, since a rank may hold stages 0 and 2."""
    numbers = [part.origin.stage for part in parts]
    stages: dict[tuple[bool, int], list[int]] = {}
    for index, number in enumerate(numbers):
        stages.setdefault((True, index) if number is None else (False, number), []).append(index)
    all_numbered = all(part.origin.stage is not None for part in parts if part.model)
    return [stages[key] for key in (sorted(stages) if all_numbered else stages)]


def _containers(names: Collection[str]) -> Containers:
    found: dict[str, set[int]] = {}
    for name in names:
        for match in NUMBER.finditer(name):
            found.setdefault(name[: match.start()], set()).add(int(match[0]))
    return {container: sorted(numbers) for container, numbers in found.items()}


def _moves(stages: list[Containers], expected: Containers) -> list[dict[str, str]]:
    """For each stage, the new name of each child that moves."""
    moves: list[dict[str, str]] = [{} for _ in stages]
    for container, numbers in expected.items():
        held = [stage.get(container, []) for stage in stages]
        if sum(map(len, held)) == len(numbers) and set().union(*held) != set(numbers):
            following = iter(numbers)
            for own, children in zip(moves, held, strict=True):
                own |= {f"{container}{number}": f"{container}{next(following)}" for number in children}
    return moves


def _moved(part: Catalog, moves: dict[str, str], words: int) -> Catalog:
    def naming(name: str) -> str:
        head = ".".join(name.split(".")[:words])
        return moves.get(head, head) + name[len(head) :]

    return renamed(part, naming)
