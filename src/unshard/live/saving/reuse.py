"""Using the last save's plan again, which spares rank 0 all work that grows with ranks times tensors.

From one save to the next, a job changes its tensors' contents and some plain values: a step, learning rates, a loader's
position. All else that a rank describes is its structure. The plan holds while every rank's structure is the same, and
the same replicas and parameter groups are equal to each other. Then only the plain values are put in anew.
"""

import pickle
from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from unshard.catalog import Catalog, Tensor
from unshard.catalog.values import is_sharded, leaves, map_leaves
from unshard.containers.document import to_document
from unshard.discovery.steps import find_step
from unshard.formats.sharded.writer import Plan, Share
from unshard.live.job.catalog import plain_settings
from unshard.live.job.description import Description
from unshard.live.saving.sharded import new_generation
from unshard.live.transfer.memory import RankMemory
from unshard.messages import emit_notices
from unshard.options import Options


class Assignment(NamedTuple):
    """One rank's work in a sharded save."""

    plan: Plan | None  # on rank 0
    share: Share
    clients: set[int]  # the ranks that read from others


class _Values(NamedTuple):
    """One rank's plain values, with its tensors among them."""

    extra: dict[Any, Any]  # but for the entries that are sharded
    per_rank: list[dict[str, Any]]
    rng: list[dict[str, Any]]
    settings: list[dict[str, Any]]  # of each parameter group


@dataclass
class _Remembered:
    """The last plan, and what must be the same for it to hold again."""

    structure: bytes
    assignment: Assignment
    compared: list[int]  # the keys of this rank's replicas
    mixed_sizes: frozenset[int]
    # On rank 0:
    equalities: object = None
    settings: list[str] | None = None
    notices: Sequence[str] = ()


_last: _Remembered | None = None


class PlanReuse:
    """Keeps the plan of a sharded save for the next one. All ranks call both methods."""

    def __init__(self, memory: RankMemory, options: Options, description: Description) -> None:
        self._memory, self._options, self._description = memory, options, description
        self._structure: bytes | None = None
        self._values: list[_Values] = []  # all ranks', on rank 0
        self._plan: Plan | None = None

    def recall(self) -> Assignment | None:
        """Returns the last plan for the job as it is now, if that still holds."""
        memory, last = self._memory, _last

        def offer() -> tuple[int | None, _Values | None, bytes]:
            if plain_settings(self._options) is None:
                return None, None, b""
            self._structure, values = self._structure_of(self._description), _values_of(self._description)
            if last is None or last.structure != self._structure:
                return None, values, b""
            memory.mixed_sizes = last.mixed_sizes
            return last.assignment.share.generation, values, _packed(memory.checksums(last.compared))

        def decide(offers: list[tuple[int | None, _Values | None, bytes]]) -> list[int | None]:
            generations, values, checksums = zip(*offers, strict=True)
            self._values = [] if None in values else list(values)
            if last is None or last.settings is None or set(generations) != {last.assignment.share.generation}:
                return [None] * len(offers)
            if _equalities(checksums, self._values) != last.equalities:
                return [None] * len(offers)
            assert last.assignment.plan is not None
            catalog = _with_values(last.assignment.plan.catalog, last.settings, self._values)
            self._plan = last.assignment.plan.again(catalog, generation := new_generation())
            emit_notices(list(last.notices))
            return [generation] * len(offers)

        if (generation := memory.team.exchange(offer, decide)) is None:
            return None
        assert last is not None
        return Assignment(self._plan, last.assignment.share._replace(generation=generation), last.assignment.clients)

    def remember(self, assignment: Assignment, notices: Sequence[str]) -> None:
        """Keeps a new plan for the next save, with the `notices` that the planning gave."""
        global _last
        memory = self._memory
        checksums = memory.team.gather(lambda: _packed(memory.last_checksums))
        if self._structure is None:
            return
        _last = _Remembered(self._structure, assignment, list(memory.last_checksums), memory.mixed_sizes)
        if (plan := assignment.plan) and self._values:
            settings = _spelled_settings(self._values)
            if _is_refilled_exactly(plan.catalog, settings, self._values):
                _last.equalities, _last.settings = _equalities(checksums, self._values), settings
                _last.notices = notices

    def _structure_of(self, description: Description) -> bytes:
        """Returns all that a plan depends on in this rank's description and options, pickled."""

        def masked(part: Catalog) -> Catalog:
            extra = {key: value if is_sharded(value) else _tensors(value) for key, value in part.extra.items()}
            optimizers = [
                replace(
                    optimizer,
                    groups=[{"params": group["params"], "tensors": _tensors(group)} for group in optimizer.groups],
                )
                for optimizer in part.optimizers
            ]
            per_rank = [{"tensors": _tensors([part.per_rank, part.rng])}]
            return replace(part, extra=extra, per_rank=per_rank, rng=[], optimizers=optimizers)

        options = plain_settings(self._options)
        on_cpu = bytes(view.is_cpu for view in self._memory.views.values())
        parts = list(map(masked, description.parts))
        return pickle.dumps((description._replace(parts=parts), options, on_cpu, self._memory.team.ranks))


def _tensors(tree: Any) -> list[tuple[str, Tensor]]:
    return list(leaves(tree, Tensor))


def _values_of(description: Description) -> _Values:
    first = description.parts[0]
    groups = (group for part in description.parts for optimizer in part.optimizers for group in optimizer.groups)
    extra = {key: value for key, value in first.extra.items() if not is_sharded(value)}
    return _Values(extra, first.per_rank, first.rng, list(map(_settings_of, groups)))


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _spelled(settings: dict[str, Any]) -> str:
    """Returns a group's settings as text to compare, in which all tensors look alike."""
    return repr(map_leaves(settings, lambda value: Tensor if isinstance(value, Tensor) else value))


def _spelled_settings(values: list[_Values]) -> list[str]:
    return [_spelled(settings) for of_rank in values for settings in of_rank.settings]


def _packed(checksums: dict[int, int]) -> bytes:
    return array("I", checksums.values()).tobytes()


def _equalities(checksums: Sequence[bytes], values: list[_Values]) -> object:
    """Says which checksums are equal to which, and which groups' settings. Ranks with equal checksums count once."""
    distinct = array("I", b"".join(dict.fromkeys(checksums)))
    return _numbered(checksums), _numbered(distinct), _numbered(_spelled_settings(values))


def _numbered(items: Iterable[Hashable]) -> "array[int]":
    """Numbers the items in the order of their first occurrence, so that equal ones get one number."""
    numbers: dict[Hashable, int] = {}
    return array("I", (numbers.setdefault(item, len(numbers)) for item in items))


def _with_values(old: Catalog, old_settings: list[str], values: list[_Values]) -> Catalog:
    """Returns the last save's catalog with the ranks' present plain values in it.

    `old_settings` are all ranks' at the time of `old`, each of whose groups took its own from one of them.
    """
    settings = [group for of_rank in values for group in of_rank.settings]

    def refilled(new: Any, before: Any) -> Any:
        tensors = (tensor for _, tensor in leaves(before, Tensor))
        return map_leaves(new, lambda value: next(tensors, None) if isinstance(value, Tensor) else value)

    def refilled_group(group: dict[str, Any]) -> dict[str, Any]:
        new = settings[old_settings.index(_spelled(_settings_of(group)))]
        return {**refilled(new, group), "params": group["params"]}

    return replace(
        old,
        info=replace(old.info, step=find_step(values[0].extra)),
        optimizers=[replace(state, groups=list(map(refilled_group, state.groups))) for state in old.optimizers],
        extra=old.extra | {key: refilled(value, old.extra.get(key)) for key, value in values[0].extra.items()},
        per_rank=refilled([state for of_rank in values for state in of_rank.per_rank], old.per_rank),
        rng=refilled([state for of_rank in values for state in of_rank.rng], old.rng),
    )


def _is_refilled_exactly(catalog: Catalog, settings: list[str], values: list[_Values]) -> bool:
    """Says whether `_with_values` gives a catalog back from the values that it was made from.

    Only then has no edit changed any of them, and the plan may be kept.
    """
    groups = (group for optimizer in catalog.optimizers for group in optimizer.groups)
    if not {_spelled(_settings_of(group)) for group in groups} <= set(settings):
        return False
    return to_document(_with_values(catalog, settings, values), id) == to_document(catalog, id)
