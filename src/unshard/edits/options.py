"""The options that say how to read a source, checked and in one form."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from unshard.catalog import DType, Tensor
from unshard.catalog.dtypes import dtype_named
from unshard.catalog.names import matches
from unshard.edits.peft import LoraConfig
from unshard.errors import UnshardError

Globs = str | Iterable[str]
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class EditOptions(TypedDict, total=False):
    """Rules are written as on the command line (`"head.weight=last"`), or as a mapping."""

    fused: Globs | Mapping[str, Sequence[int]] | None
    replicas: Globs | Mapping[str, str] | None
    dtype: Any
    keep_dtype: Globs | None
    include: Globs | None
    exclude: Globs | None
    rename: Globs | Mapping[str, str] | None
    keep_names: bool
    merge_lora: bool
    trim_padding: bool


@dataclass(frozen=True)
class Edits:
    fused: Sequence[tuple[str, tuple[int, ...]]] = ()
    replicas: Sequence[tuple[str, str]] = ()
    dtype: DType | None = None
    keep_dtype: Sequence[str] = ()
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    rename: Sequence[tuple[re.Pattern[str], str]] = ()
    keep_names: bool = False
    merge_lora: bool = False
    trim_padding: bool = False
    # These two come from files, so `api.source.Source` supplies them.
    base: Mapping[str, Tensor] | None = None  # the model in `fill_from`
    lora: LoraConfig | None = None

    @staticmethod
    def parse(options: Mapping[str, Any]) -> "Edits":
        """Looks only at the keys of `EditOptions`."""
        return Edits(
            [(glob, _sizes(sizes)) for glob, sizes in _rules("--fused", "GLOB=SIZES", options.get("fused"))],
            [(glob, _choice(which)) for glob, which in _rules("--replicas", "GLOB=first", options.get("replicas"))],
            None if options.get("dtype") is None else _floating(options["dtype"]),
            _texts(options.get("keep_dtype")),
            _texts(options.get("include")),
            _texts(options.get("exclude")),
            [_renaming(old, new) for old, new in _rules("--rename", "REGEX=TO", options.get("rename"))],
            bool(options.get("keep_names")),
            bool(options.get("merge_lora")),
            bool(options.get("trim_padding")),
        )

    def replica_choice(self, *names: str) -> str | None:
        """For a tensor that has these names."""
        return next((choice for glob, choice in self.replicas if any(matches(n, [glob]) for n in names)), None)


def refuse_unknown(options: Mapping[str, Any], known: Iterable[str]) -> None:
    """As Python does for a function without `**options`."""
    for name in options.keys() - set(known):
        raise TypeError(f"got an unexpected keyword argument {name!r}")


def parse_size(option: str, value: int | str | None) -> int | None:
    if value is None:
        return None
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]i?)?b?\s*", str(value).lower())
    if not match or not (size := int(float(match[1]) * _UNITS[match[2] or ""])):
        raise UnshardError(f"{option} takes a size such as 500MB or 5GB, and got {value!r}.")
    return size


def _texts(value: Any) -> list[str]:
    texts = list(value or ()) if isinstance(value, Iterable | None) and not isinstance(value, str) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise UnshardError(f"Expected a pattern or a list of patterns, and got {value!r}.")
    return texts


def _rules(option: str, form: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    rules = [text.rpartition("=") for text in _texts(value)]  # the last one, since a lookahead has an `=` too
    for left, _, right in rules:
        if not left:
            raise UnshardError(f"{option} takes '{form}', and got {right!r}.")
    return [(left, right) for left, _, right in rules]


def _sizes(value: Any) -> tuple[int, ...]:
    words = [str(size).strip() for size in (value.split(",") if isinstance(value, str) else value)]
    if not words or not all(word.isdecimal() and int(word) for word in words):
        raise UnshardError(f"--fused takes the sizes of the parts, as in '*.qkv.*=4096,1024,1024', and got {value!r}.")
    return tuple(map(int, words))


def _choice(value: Any) -> str:
    if value not in ("first", "last", "mean"):
        raise UnshardError(f"--replicas takes first, last or mean, and got {value!r}.")
    return str(value)


def _floating(value: Any) -> DType:
    dtype = dtype_named(value)
    if not dtype.is_floating or dtype.name == "float8_e8m0fnu":
        raise UnshardError(f"--dtype takes a floating-point type such as bfloat16, and got {str(value)!r}.")
    return dtype


def _renaming(old: str, new: str) -> tuple[re.Pattern[str], str]:
    try:
        pattern = re.compile(old)
        pattern.sub(new, "")
    except (re.error, IndexError) as error:
        raise UnshardError(f"--rename cannot use {old!r} to {new!r}: {error}.") from None
    return pattern, new
