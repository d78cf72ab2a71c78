"""The description of a checkpoint, or of one rank's part of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import Any, NamedTuple

from unshard.catalog.skeleton import ties_among
from unshard.catalog.tensor import Tensor
from unshard.catalog.values import leaves, map_tensors
from unshard.errors import UnshardError
from unshard.info import Info

Parameter = str | int  # a name, or a position where the files hold no names


RUNNING_JOB = "running job"  # stands in place of a format's name


class Trait(Flag):
    """What a reader states about the producer of a catalog. Edits go by these, and not by a format's name."""

    NONE = 0
    RUNNING = auto()  # the tensors are the memory of a job
    TRACED = auto()  # by torch's pipeline tracer, which drops what is unused and makes all buffers persistent
    IN_MODULE_ORDER = auto()  # the names are in the order in which they were saved
    SORTED = auto()  # neither the names nor the tensors in the files are in the order in which they were saved
    OMITS_TIES = auto()  # a tied weight may have only one of its names, as `save_pretrained` leaves it
    POOLS_STAGES = auto()  # of the tensors that several stages have under one name, any one was kept


@dataclass(eq=False)
class OptimizerState:
    """One optimizer's state dict: the state of each parameter, the parameter groups, and any other entries."""

    state: dict[Parameter, dict[str, Any]]
    # Hyperparameters, and under "params" the parameters that they apply to. Empty where the files have none.
    groups: list[dict[str, Any]] = field(default_factory=list)
    # Whether `groups` lists all parameters in the order of the plain model's optimizer.
    ordered: bool = False
    # The other entries of its state dict, one dict for each stage: "values" holds them, "at" is the path among them
    # of torch's `state` and `param_groups`, and "params" names the parameters that the optimizer was built on.
    rests: list[dict[str, Any]] = field(default_factory=list)
    # Of a running job: its class, and the ranks that keep each state that not all replicas have.
    kind: str = ""
    holders: dict[str, list[int]] = field(default_factory=dict)
    # For each state tensor that is not row-major, the order of its dimensions in memory.
    orders: dict[str, list[int]] = field(default_factory=dict)
    unchanged: frozenset[str] = frozenset()  # parameters whose state this rank has not stepped since loading it
    path: tuple[Any, ...] | None = None  # where a DCP folder has it
    is_flattened: bool = False  # the DCP folder has one key for each value of each parameter

    @property
    def parameters(self) -> list[Parameter]:
        return list(dict.fromkeys([*(key for group in self.groups for key in group["params"]), *self.state]))

    @property
    def by_position(self) -> bool:
        """Whether parameters are identified by their position rather than by name."""
        return any(isinstance(key, int) for key in self.parameters)


class Origin(NamedTuple):
    """Where a part comes from."""

    label: str = ""  # a file's name or a rank, for messages
    stage: int | None = None  # parts with the same number hold shards or replicas of the same layers


@dataclass(eq=False)
class Catalog:
    """What a checkpoint or a running job holds, and where the bytes are. It has no tensor data."""

    info: Info
    model: dict[str, Tensor] = field(default_factory=dict)
    # Entries of the model's state dict that are not tensors, such as `_extra_state`.
    model_values: dict[str, Any] = field(default_factory=dict)
    optimizers: list[OptimizerState] = field(default_factory=list)
    # Why the optimizer state cannot be trusted. That does not keep the model from coming out.
    optimizer_problem: UnshardError | None = None
    extra: dict[Any, Any] = field(default_factory=dict)
    per_rank: list[dict[str, Any]] = field(default_factory=list)
    rng: list[dict[str, Any]] = field(default_factory=list)  # each rank's random generators
    # The kind of accelerator that state was on, by `extra.PATH`, `per_rank.PATH`, `model.PATH` or `optimizer.KIND`.
    devices: dict[str, str] = field(default_factory=dict)
    configs: dict[str, Any] = field(default_factory=dict)  # what says how the model computes, as in `edits.configs`
    omitted: dict[str, str] = field(default_factory=dict)  # tied names that an `hf` folder lacks, with the one it has
    plain: bool = False  # the names are known to be free of wrappers
    # Where classes are known: the path of each child `module` that a wrapper added, such as `encoder.module`.
    wrappers: frozenset[str] | None = None
    for_others: dict[str, Tensor] = field(default_factory=dict)  # bytes that only other readers use, to be verified
    passed_over: dict[str, frozenset[str]] = field(default_factory=dict)  # unused files, with their tensors' names
    unsealed: str | None = None  # the file that says where the bytes are, if that has no checksum
    path: tuple[Any, ...] | None = None  # where a DCP folder has the model
    models: tuple[str, ...] = ()  # where it holds several, their names, as in `edits.several`
    origin: Origin = field(default_factory=Origin)
    traits: Trait = Trait.NONE
    buffers: frozenset[str] = frozenset()  # the names that are known not to be parameters

    @property
    def ties(self) -> dict[str, str]:
        """For each further name of a tied tensor, its first name."""
        return ties_among(self.model)

    def optimizer_entries(self) -> dict[str, Any]:
        """Returns all optimizer state under flat keys, `<parameter>.<state>`.

        Where several optimizers have the same parameter, each key starts with its optimizer's number.
        """
        keys = [key for optimizer in self.optimizers for key in optimizer.state]
        clash = len(set(keys)) < len(keys)
        return {
            f"{number}.{key}.{kind}" if clash else f"{key}.{kind}": value
            for number, optimizer in enumerate(self.optimizers)
            for key, state in optimizer.state.items()
            for kind, value in state.items()
        }

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields every tensor in the catalog, with a name for messages."""
        yield from self.model.items()
        groups = [[optimizer.groups, optimizer.rests] for optimizer in self.optimizers]
        ranks = {"per_rank": self.per_rank, "rng": self.rng}
        for tree in (self.model_values, self.optimizer_entries(), self.extra, ranks, groups):
            yield from leaves(tree, Tensor)

    def map_trees(self, change: Callable[[Any], Any]) -> "Catalog":
        """Returns a copy whose model, optimizer state and other entries went through `change` together, as one tree."""
        states: Any = [[optimizer.state, optimizer.groups, optimizer.rests] for optimizer in self.optimizers]
        names = ("model", "model_values", "extra", "per_rank", "rng")
        states, trees = change([states, {name: getattr(self, name) for name in names}])
        optimizers = [
            replace(old, state=state, groups=groups, rests=rests)
            for (state, groups, rests), old in zip(states, self.optimizers, strict=True)
        ]
        return replace(self, optimizers=optimizers, **trees)

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "Catalog":
        """Returns a copy with `change` applied once to each tensor, so that ties stay."""
        return self.map_trees(lambda tree: map_tensors(tree, change))
