"""Which tensors of which ranks and stages are one parameter of the plain model."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from unshard.catalog import Reference
from unshard.catalog.names import matches
from unshard.edits.align import spellings
from unshard.edits.options import Edits
from unshard.errors import UnshardError
from unshard.live.gradients.shares import Entry, StageEntries
from unshard.live.model.inventory import require_all_stages
from unshard.messages import listed
from unshard.notices import held_notices


@dataclass(eq=False)
class Parameter:
    names: list[str] = field(default_factory=list)  # the first is the one that `named_parameters` would give
    # Within a stage, the entries are shards and replicas. Several stages have a tied weight.
    stages: dict[Hashable, list[Entry]] = field(default_factory=dict)

    @property
    def entries(self) -> list[Entry]:
        return [entry for entries in self.stages.values() for entry in entries]


def parameters_of(ranks: list[list[StageEntries]], reference: Reference | None, edits: Edits) -> list[Parameter]:
    """Those that `edits` select, in the order of the plain model."""
    held = sorted(((place, stage) for own in ranks for place, stage in enumerate(own)), key=lambda s: s[1].number or 0)
    stages = [stage for _, stage in held]
    require_all_stages({stage.number for stage in stages}, stages[0].total)
    named = [stage.entries for stage in stages] if reference is None else _named_like(stages, reference)
    # Modules that come without a schedule have no numbers, so their names tell a stage from a replica.
    keys = [
        (place, frozenset(entries)) if stage.number is None else stage.number
        for (place, stage), entries in zip(held, named, strict=True)
    ]
    parameters = _selected(_grouped(list(zip(keys, named, strict=True)), reference or {}), edits)
    for parameter in parameters:
        _require_one_shape(parameter, reference)
    return parameters


def _named_like(stages: list[StageEntries], reference: Reference) -> list[dict[str, Entry]]:
    with held_notices():  # they would come at every step
        found = spellings([(stage.number, stage.entries) for stage in stages], reference, prefixes=True)
    return [{name: s.entries[own] for own, name in names.items()} for s, names in zip(stages, found, strict=True)]


def _grouped(stages: list[tuple[Hashable, dict[str, Entry]]], reference: Reference) -> list[Parameter]:
    """Names are one parameter where they are equal, or are tied on a rank, by the framework or in the reference."""
    leaders: dict[Hashable, Hashable] = {}

    def leader(mark: Hashable) -> Hashable:
        while leaders.setdefault(mark, mark) != mark:
            mark = leaders[mark]
        return mark

    def everything() -> Iterator[tuple[Hashable, str, Entry]]:
        return ((stage, name, entry) for stage, entries in stages for name, entry in entries.items())

    for _, name, entry in everything():
        for mark in (entry.weights, entry.tie, reference.get(name)):
            if mark is not None:
                leaders[leader(mark)] = leader(name)
    present = dict.fromkeys(name for _, name, _ in everything())
    parameters: dict[Hashable, Parameter] = {}
    for name in dict.fromkeys([*(name for name in reference if name in present), *present]):
        parameters.setdefault(leader(name), Parameter()).names.append(name)
    seen = set()
    for stage, name, entry in everything():
        if entry.weights not in seen:  # autograd has already summed the uses of one tensor, also across stages
            seen.add(entry.weights)
            parameters[leader(name)].stages.setdefault(stage, []).append(entry)
    return list(parameters.values())


def _selected(parameters: list[Parameter], edits: Edits) -> list[Parameter]:
    names = [name for parameter in parameters for name in parameter.names]
    for option, globs in (("--include", edits.include), ("--exclude", edits.exclude)):
        for glob in globs:
            if not any(matches(name, [glob]) for name in names):
                raise UnshardError(f"{option} {glob!r} matches no name. The plain names are {listed(names, 3)}.")
    return [
        parameter
        for parameter in parameters
        if (not edits.include or any(matches(name, edits.include) for name in parameter.names))
        and not any(matches(name, edits.exclude) for name in parameter.names)
    ]


def _require_one_shape(parameter: Parameter, reference: Reference | None) -> None:
    if not any(entry.gradient for entry in parameter.entries):
        return
    name = parameter.names[0]
    shapes = {entry.shape for entry in parameter.entries}
    if reference is not None:
        if name not in reference:
            raise UnshardError(f"{name!r} is not in --like. Pass the plain model, or leave it out with --exclude.")
        shapes.add(reference[name].shape)
    if len(shapes) > 1:
        raise UnshardError(
            f"{name!r} has the shapes {listed(map(list, sorted(shapes)))}. If stages number their layers from zero, "
            "pass --like with the plain model. Tensors that were split by hand must be left out with --exclude."
        )
