"""What the verbs return."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from unshard.errors import UsageError
from unshard.info import Info


@dataclass(frozen=True)
class RunCheckpoint:
    """One checkpoint of a run, as `checkpoints` lists it.

    Attributes:
        path: Its path or URL, which starts with the run's folder as it was given.
        step: The training step that it records, or else that in its name. None if neither has one.
        format: The name of its format, as in `Info`. None if its metadata cannot be read.
        world_size: The number of ranks that saved it, or None if its files do not say.
        size: The size of all its files, in bytes.
        complete: Whether its metadata shows it to be whole. `checkpoints` returns only those that are, and the
            command `unshard list` shows the others too.
    """

    path: str
    step: int | None
    format: str | None
    world_size: int | None
    size: int
    complete: bool


@dataclass(frozen=True)
class Conversion:
    """What `convert` or `average` wrote, or would write in a dry run.

    Attributes:
        dest: The path or URL of the output.
        format: The output's format, as `to=` names it, such as `"safetensors"` or `"hf"`.
        tensors: The number of named tensors in the output. Each of several tied names counts.
        nbytes: The size of the output's files in bytes, without a folder's index or manifest.
        files: The names of the output's files: those within a folder, or the name of the one file.
        notices: What was left out, chosen or not proven. These are also warnings of the `unshard` logger.
    """

    dest: str
    format: str
    tensors: int
    nbytes: int
    files: list[str]
    notices: list[str]


@dataclass
class Verification:
    """What `verify` found. It is true when there is no damage.

    Where several checkpoints were verified, `problems`, `tensors`, `nbytes` and `unchecked` cover them all, and `step`
    and `non_finite` are those of the first that holds a NaN or an Inf.

    Attributes:
        problems: A message for each case of damage, and for each weight or optimizer tensor that holds a NaN or an Inf.
        tensors: The number of tensors that were read. Tied names count once.
        nbytes: The size of those tensors, in bytes.
        unchecked: The files whose tensors carry no checksum, so that a changed value would go unnoticed.
        notices: What was left out, chosen or not proven. These are also warnings of the `unshard` logger.
        path: The path or URL of what was verified. Where one checkpoint was chosen from a run, it is that one's.
        step: The training step that the checkpoint records, or else that in its name. None if neither has one.
        non_finite: The name of the first tensor, in the model's order, that holds a NaN or an Inf, or None.
        checkpoints: With `all=True` or several checkpoints, the result of each, oldest first. Otherwise empty.
    """

    problems: list[str] = field(default_factory=list)
    tensors: int = 0
    nbytes: int = 0
    unchecked: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    path: str = ""
    step: int | None = None
    non_finite: str | None = None
    checkpoints: list["Verification"] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether no problem was found. This is also the result's truth value."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


@dataclass
class Difference:
    """How one tensor differs between the checkpoints `a` and `b` of `diff`.

    Attributes:
        a: Its dtype and shape in `a`, such as `"float32 [4, 8]"`.
        b: Its dtype and shape in `b`.
        elements: How many elements differ, or with a tolerance exceed it. None where the shapes differ, or where the
            dtypes differ and no tolerance was given.
        largest: The largest absolute difference among those elements. None where `elements` is.
        relative: `|a - b| / |b|`, as L2 norms. None where the values cannot be compared, as when the shapes differ.
        is_cast: Whether the dtypes differ, and one side is what a cast makes of the other.
    """

    a: str
    b: str
    elements: int | None = None
    largest: float | None = None
    relative: float | None = None
    is_cast: bool = False


@dataclass
class Comparison:
    """What `diff` found between its checkpoints `a` and `b`.

    Ask `.equal`. Using the result itself as a truth value raises `UsageError`.

    Attributes:
        compared: The number of names that both have.
        only_in_a: The names that only `a` has.
        only_in_b: The names that only `b` has.
        different: How each tensor that both have differs, by name. Equal tensors are not in it.
        in_both: The names that both have, equal or not, in the order of `a`.
        differs_only_in: Holds `"names"`, `"dtypes"` or both, where the values are the same but for the rounding of a
            cast. Empty where the checkpoints are equal, or differ in more than that.
        renamed: Where `differs_only_in` has `"names"`, maps each name in `only_in_a` to that of the same values in `b`.
    """

    compared: int = 0
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    different: dict[str, Difference] = field(default_factory=dict)
    in_both: list[str] = field(default_factory=list)
    differs_only_in: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)

    @property
    def equal(self) -> bool:
        """Whether both checkpoints have the same names, and no tensor differs."""
        return not (self.only_in_a or self.only_in_b or self.different)

    def __bool__(self) -> NoReturn:
        raise UsageError("The result of diff is neither true nor false, since both readings are natural. Use .equal.")


@dataclass
class LoadReport:
    """What `load` restored, and what it did not.

    Attributes:
        saved_with: How the checkpoint was saved: its format, step, world size and so on.
        missing: The names that the model has and the checkpoint lacks, as `strict=False` allows.
        unexpected: The names that the checkpoint has and the model lacks, as `strict=False` allows.
        extra: The saved entries of `extra` that no object passed as `extra=` took, such as a step count.
        per_rank: The same for this rank's saved `per_rank` state. Empty if it was saved on another topology.
        all_ranks: With `if_resized="all"`, the `per_rank` state of every rank that saved, in the order of the ranks.
        inexact: A sentence for each thing that could not be restored exactly, such as the random generators.
        notices: What was left out, chosen or not proven, including `inexact`. Rank 0 also logs these as warnings.
    """

    saved_with: Info
    missing: list[str]
    unexpected: list[str]
    extra: dict[Any, Any] = field(default_factory=dict)
    per_rank: dict[Any, Any] = field(default_factory=dict)
    all_ranks: list[dict[Any, Any]] = field(default_factory=list)
    inexact: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
