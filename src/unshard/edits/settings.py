"""All that the edits go by: the user's options, and what those point to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from unshard.catalog import DType, Skeleton, Tensor
from unshard.catalog.dtypes import dtype_named
from unshard.catalog.names import matches
from unshard.edits.configs import Configs
from unshard.errors import UsageError
from unshard.options import Choice, Options, flag


@dataclass(frozen=True, eq=False)
class Edits:
    options: Options = field(default_factory=Options)
    reference: Skeleton | None = None  # the plain model in `like`
    base: Mapping[str, Tensor] | None = None  # the model in `fill_from`
    configs: Configs = field(default_factory=Configs)
    are_equal: Callable[[str, Tensor, Tensor], bool] | None = None  # reads two tensors, which an edit cannot do itself
    added_tokens: int = 0  # the size of the source's tokenizer, where that has more tokens than the reference's
    adapts_prefix: bool = True  # a prefix may be added or removed, to match the reference
    must_fit: bool = True  # false where the reference only guides the names, and the caller fits them to a model
    for_hf: bool = False  # the result is a Hugging Face folder, or is to be laid out as one
    is_saved_pretrained: bool = False  # the source is such a folder, and transformers wrote it
    traced: bool = False  # the source is a traced pipeline, which lacks what the tracer found unused
    # What to do where the reference ties two names and their values differ. That depends on what the result is for.
    broken_ties: Literal["refuse", "mention", "keep"] = "refuse"

    def __post_init__(self) -> None:
        dtype = self.dtype
        if dtype and (not dtype.is_floating or dtype.name == "float8_e8m0fnu"):
            raise UsageError(
                f"{flag('dtype')} takes a floating-point type such as bfloat16, and got {str(self.options.dtype)!r}."
            )

    @property
    def dtype(self) -> DType | None:
        return None if self.options.dtype is None else dtype_named(self.options.dtype)

    def for_hf_folder(self) -> "Edits":
        """A broken tie is only mentioned there, since the config can say that the head is not tied."""
        return replace(self, broken_ties="mention", for_hf=True)

    def selects(self, *names: str) -> bool:
        """Says whether `include` and `exclude` keep a tensor that has these names."""
        include, exclude = self.options.include, self.options.exclude
        if include and not any(matches(name, include) for name in names):
            return False
        return not any(matches(name, exclude) for name in names)

    def holds_same(self, name: str, first: Tensor, second: Tensor) -> bool:
        return first is second or bool(self.are_equal and self.are_equal(name, first, second))

    def replica_choice(self, *names: str) -> Choice | None:
        """Returns what `replicas` says about a tensor that has these names."""
        return next((choice for glob, choice in self.options.replicas if any(matches(n, [glob]) for n in names)), None)
