"""What the verbs return."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from unshard.errors import UsageError
from unshard.info import Info


@dataclass(frozen=True)
class RunCheckpoint:
    """One checkpoint of a run, as `checkpoints` lists it. What its files do not say is None."""

    path: str
    step: int | None
    format: str | None
    world_size: int | None
    size: int  # of all its files, in bytes
    complete: bool


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote, or would write in a dry run."""

    dest: str
    format: str
    tensors: int
    nbytes: int
    files: list[str]
    notices: list[str]


@dataclass
class Verification:
    """What `verify` found. It is true when there is no damage."""

    problems: list[str] = field(default_factory=list)
    tensors: int = 0
    nbytes: int = 0
    unchecked: list[str] = field(default_factory=list)  # files whose tensors carry no checksum
    notices: list[str] = field(default_factory=list)
    path: str = ""
    step: int | None = None
    non_finite: str | None = None  # the first tensor, in the model's order, that holds a NaN or an Inf
    # Where several were verified, the result of each, oldest first. `step` and `non_finite` are then of the first such.
    checkpoints: list["Verification"] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


@dataclass
class Difference:
    """How one tensor differs between two checkpoints."""

    a: str  # its dtype and shape
    b: str
    elements: int | None = None  # None where the shapes or dtypes already differ
    largest: float | None = None  # the largest absolute difference
    relative: float | None = None  # |a - b| / |b|, as L2 norms; None where the shapes differ
    is_cast: bool = False  # the dtypes differ, and one side is the other, rounded


@dataclass
class Comparison:
    """What `diff` found. Ask `.equal`: it has no truth value of its own."""

    compared: int = 0
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    different: dict[str, Difference] = field(default_factory=dict)
    in_both: list[str] = field(default_factory=list)
    # Where nothing else differs: "names", "dtypes" or both; and for each name of only a, that of the same values in b.
    differs_only_in: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)

    @property
    def equal(self) -> bool:
        return not (self.only_in_a or self.only_in_b or self.different)

    def __bool__(self) -> NoReturn:
        raise UsageError("The result of diff is neither true nor false, since both readings are natural. Use .equal.")


@dataclass
class LoadReport:
    """What `load` restored, and what it did not."""

    saved_with: Info
    missing: list[str]  # in the model, and not in the checkpoint
    unexpected: list[str]  # in the checkpoint, and not in the model
    extra: dict[Any, Any] = field(default_factory=dict)  # the entries that no object took
    per_rank: dict[Any, Any] = field(default_factory=dict)  # the same, of this rank's own state
    all_ranks: list[dict[Any, Any]] = field(default_factory=list)  # with if_resized="all": every saved rank's
    inexact: list[str] = field(default_factory=list)  # what could not be restored exactly
    notices: list[str] = field(default_factory=list)
