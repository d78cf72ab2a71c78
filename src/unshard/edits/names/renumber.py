"""Stages that each count their layers from zero, as a sliced `ModuleList` does."""

import re
from collections.abc import Collection, Sequence
from functools import partial

from unshard.edits.names.naming import Names, Spelling, names_in
from unshard.messages import listed, notice

NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")  # a whole word of a name

Containers = dict[str, list[int]]  # for each start of a name before a number, such as `layers.`, the numbers after it


def renumber(spelling: Spelling, wanted: Collection[str]) -> None:
    """Renumbers the stages' layers to follow each other, so that they get the reference's numbers.

    It does so where the stages together have as many children of a container as the reference, but not its numbers.
    """
    stages = _stages(spelling.parts)
    if len(stages) < 2:
        return
    expected = _containers(wanted)
    # Outer containers go first, since their numbers are in the names of the inner ones.
    for depth in sorted({container.count(".") for container in expected}):
        level = {container: numbers for container, numbers in expected.items() if container.count(".") == depth}
        moves = _moves([_containers(names_in(spelling.parts[index] for index in stage)) for stage in stages], level)
        if any(moves):
            by_part = {index: stage_moves for stage, stage_moves in zip(stages, moves, strict=True) for index in stage}
            spelling.apply([partial(_move, by_part[index], depth + 1) for index in sorted(by_part)])
            labels = listed([spelling.parts[stage[0]].origin.label for stage in stages], 4)
            notice(f"Layers are renumbered to follow each other in the order {labels}.")


def _stages(parts: Sequence[Names]) -> list[list[int]]:
    """Returns the indexes of each stage's parts. Stage numbers give the order, since a rank may hold stages 0 and 2."""
    numbers = [part.origin.stage for part in parts]
    stages: dict[tuple[bool, int], list[int]] = {}
    for index, number in enumerate(numbers):
        stages.setdefault((True, index) if number is None else (False, number), []).append(index)
    all_numbered = all(part.origin.stage is not None for part in parts if part.model)
    return [stages[key] for key in (sorted(stages) if all_numbered else stages)]


def _containers(names: Collection[str]) -> Containers:
    children: dict[str, set[int]] = {}
    for name in names:
        for match in NUMBER.finditer(name):
            children.setdefault(name[: match.start()], set()).add(int(match[0]))
    return {container: sorted(numbers) for container, numbers in children.items()}


def _moves(stages: list[Containers], expected: Containers) -> list[dict[str, str]]:
    """Returns, for each stage, the new name of each child that moves."""
    moves: list[dict[str, str]] = [{} for _ in stages]
    for container, numbers in expected.items():
        held = [stage.get(container, []) for stage in stages]
        if sum(map(len, held)) == len(numbers) and set().union(*held) != set(numbers):
            following = iter(numbers)
            for stage_moves, children in zip(moves, held, strict=True):
                stage_moves |= {f"{container}{number}": f"{container}{next(following)}" for number in children}
    return moves


def _move(moves: dict[str, str], words: int, name: str) -> str:
    """Renames the child that the first `words` words of a name stand for, if it is among `moves`."""
    head = ".".join(name.split(".")[:words])
    return moves.get(head, head) + name[len(head) :]
