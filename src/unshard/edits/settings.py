"""All that the edits go by: the user's options, what those point to, and what the result is for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from unshard.catalog import DType, Skeleton, Tensor
from unshard.catalog.dtypes import dtype_named
from unshard.catalog.names import matches
from unshard.edits.comparisons import Comparisons
from unshard.edits.configs import Configs, Evidence
from unshard.errors import UsageError
from unshard.options import Choice, Options, flag


class Purpose(Enum):
    """What the result of the edits is for."""

    PLAIN = auto()  # a file or a dict, for the plain model's `load_state_dict`
    HF = auto()  # a Hugging Face folder, or a stream in its layout. Its config can undo a tie.
    MEGATRON = auto()  # a folder for Megatron's own loader
    AS_TRAINED = auto()  # a checkpoint to resume from, in which each stage keeps its copy of a tied weight
    REFERENCE = auto()  # the `like` or `fill_from` of another source, which needs all names of a tied weight
    MODULE = auto()  # a plain module, which may differ from the source by a prefix
    JOB = auto()  # a running model

    @property
    def is_a_model(self) -> bool:
        """Says whether the caller fits the result to a model, so that the reference only guides the names."""
        return self in (Purpose.MODULE, Purpose.JOB)


@dataclass(frozen=True, eq=False)
class Edits:
    """All that the edits go by: the options, the models and configs that they point to, and the result's purpose."""

    options: Options = field(default_factory=Options)
    reference: Skeleton | None = None  # the plain model in `like`
    base: Mapping[str, Tensor] | None = None  # the model in `fill_from`
    configs: Configs = field(default_factory=Configs)
    purpose: Purpose = Purpose.PLAIN
    evidence: Evidence = field(default_factory=Evidence)
    comparisons: Comparisons = field(default_factory=Comparisons)

    def __post_init__(self) -> None:
        dtype = self.dtype
        if dtype and (not dtype.is_floating or dtype.name == "float8_e8m0fnu"):
            raise UsageError(
                f"{flag('dtype')} takes a floating-point type such as bfloat16, and got {str(self.options.dtype)!r}."
            )

    @property
    def dtype(self) -> DType | None:
        return None if self.options.dtype is None else dtype_named(self.options.dtype)

    def towards(self, purpose: Purpose) -> "Edits":
        """Returns the same edits for another purpose."""
        return replace(self, purpose=purpose)

    def selects(self, *names: str) -> bool:
        """Says whether `include` and `exclude` keep a tensor that has these names."""
        include, exclude = self.options.include, self.options.exclude
        if include and not any(matches(name, include) for name in names):
            return False
        return not any(matches(name, exclude) for name in names)

    def replica_choice(self, *names: str) -> Choice | None:
        """Returns what `replicas` says about a tensor that has these names."""
        return next((choice for glob, choice in self.options.replicas if any(matches(n, [glob]) for n in names)), None)
