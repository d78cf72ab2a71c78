"""Which tensors of which ranks and stages are one parameter of the plain model."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from unshard.catalog import Skeleton
from unshard.catalog.names import matches
from unshard.edits.fit import spell_stages
from unshard.edits.settings import Edits
from unshard.errors import AmbiguityError, MismatchError, UsageError
from unshard.live.gradients.description import ParameterShard, StageShards
from unshard.live.model.inventory import require_all_stages
from unshard.messages import held_notices, listed
from unshard.options import flag


@dataclass(eq=False)
class Parameter:
    """One parameter of the plain model, and its shards on all ranks and stages."""

    names: list[str] = field(default_factory=list)  # the first is the one that `named_parameters` would give
    # A copy is what one stage has under one name: shards and replicas. A tied weight may have several.
    copies: dict[Hashable, list[ParameterShard]] = field(default_factory=dict)

    @property
    def shards(self) -> list[ParameterShard]:
        return [shard for shards in self.copies.values() for shard in shards]


def parameters_of(ranks: list[list[StageShards]], reference: Skeleton | None, edits: Edits) -> list[Parameter]:
    """Returns the parameters that `edits` select, in the order of the plain model."""
    held = sorted(
        ((place, stage) for of_rank in ranks for place, stage in enumerate(of_rank)), key=lambda s: s[1].number or 0
    )
    stages = [stage for _, stage in held]
    require_all_stages({stage.number for stage in stages}, stages[0].total)
    named = [stage.shards for stage in stages] if reference is None else _name_like(stages, reference)
    # Modules that come without a schedule have no numbers, so their names tell a stage from a replica.
    keys = [
        (place, frozenset(shards)) if stage.number is None else stage.number
        for (place, stage), shards in zip(held, named, strict=True)
    ]
    parameters = _select(_group(list(zip(keys, named, strict=True)), reference or Skeleton({})), edits)
    for parameter in parameters:
        _require_one_shape(parameter, reference)
    if reference is None and edits.options.tied == "sum":
        _require_no_traced_tie(stages, edits)
    return parameters


def _require_no_traced_tie(stages: list[StageShards], edits: Edits) -> None:
    """Refuses to sum a traced model's ties: an unused copy shows that a weight was tied, but not to which."""
    trained = {name for stage in stages for name in stage.shards if name not in stage.unread}
    if tied := sorted({name for stage in stages for name in stage.unread & trained if edits.selects(name)}):
        raise AmbiguityError(
            f"The traced model ties {listed(tied)} to a weight of another stage, and the stages do not say to which. "
            f"Pass {flag('like')} with the plain model, so that their gradients can be summed."
        )


def _name_like(stages: list[StageShards], reference: Skeleton) -> list[dict[str, ParameterShard]]:
    """Returns each stage's shards under the reference's names."""
    with held_notices():  # they would come at every step
        spellings = spell_stages([(stage.number, stage.shards) for stage in stages], reference, adapts_prefix=True)
    return [{name: s.shards[old] for old, name in names.items()} for s, names in zip(stages, spellings, strict=True)]


def _group(stages: list[tuple[Hashable, dict[str, ParameterShard]]], reference: Skeleton) -> list[Parameter]:
    """Groups names into parameters: those that are equal, or tied on a rank, by the framework or in the reference."""
    leaders: dict[Hashable, Hashable] = {}

    def leader(mark: Hashable) -> Hashable:
        while leaders.setdefault(mark, mark) != mark:
            mark = leaders[mark]
        return mark

    def everything() -> Iterator[tuple[Hashable, str, ParameterShard]]:
        return ((stage, name, shard) for stage, shards in stages for name, shard in shards.items())

    for _, name, shard in everything():
        for mark in (shard.weights, shard.tie, reference.first_name(name) if name in reference else None):
            if mark is not None:
                leaders[leader(mark)] = leader(name)
    present = dict.fromkeys(name for _, name, _ in everything())
    parameters: dict[Hashable, Parameter] = {}
    for name in dict.fromkeys([*(name for name in reference if name in present), *present]):
        parameters.setdefault(leader(name), Parameter()).names.append(name)
    seen = set()
    for stage, name, shard in everything():
        if shard.weights not in seen:  # autograd has already summed the uses of one tensor, also across stages
            seen.add(shard.weights)
            parameters[leader(name)].copies.setdefault((stage, name), []).append(shard)
    return list(parameters.values())


def _select(parameters: list[Parameter], edits: Edits) -> list[Parameter]:
    """Returns the parameters that `include` and `exclude` leave, and refuses a pattern that matches no name."""
    names = [name for parameter in parameters for name in parameter.names]
    for option, globs in (("include", edits.options.include), ("exclude", edits.options.exclude)):
        for glob in globs:
            if not any(matches(name, [glob]) for name in names):
                raise UsageError(f"{flag(option, glob)} matches no name. The plain names are {listed(names, 3)}.")
    return [parameter for parameter in parameters if edits.selects(*parameter.names)]


def _require_one_shape(parameter: Parameter, reference: Skeleton | None) -> None:
    if not any(shard.gradient for shard in parameter.shards):
        return
    name = parameter.names[0]
    shapes = {shard.weights.shape for shard in parameter.shards}
    if reference is not None:
        if name not in reference:
            raise MismatchError(f"{name!r} is not in the reference. That must be the model that is being trained.")
        shapes.add(reference.shapes[name])
    if len(shapes) > 1:
        renumbered = f" If stages number their layers from zero, pass {flag('like')} with the plain model."
        raise MismatchError(
            f"{name!r} has the shapes {listed(map(list, sorted(shapes)))}.{renumbered if reference is None else ''} "
            f"Tensors that were split by hand cannot be edited: leave them as they are with {flag('exclude')}."
        )
