"""The options that verbs share with each other or with the command. Each is declared here and nowhere else.

A declaration gives the type for Python callers, the check, the default and the flag's help. `Options` holds the checked
values of one call, and `flag` spells an option for a message.
"""

import copy
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self, TypedDict, get_args, is_typeddict

from unshard.errors import UsageError

PathLike = str | os.PathLike[str]
Sources = PathLike | Sequence[PathLike]
Globs = str | Iterable[str]
Part = Literal["model", "optimizer", "all"]
Choice = Literal["first", "last", "mean"]
Tied = Literal["equal", "sum"]
Quantization = Literal["fp8", "mxfp4"]
Size = int | str

# A checkpoint; or for running models a state dict, or what can be called: a module, or a function that builds one.
ModelLike = PathLike | Mapping[str, Any] | Callable[..., Any]


class ConfigObject(Protocol):
    """A config of transformers."""

    def to_json_string(self) -> str: ...


class TorchDType(Protocol):
    """A `torch.dtype`, in terms that need no import of torch."""

    @property
    def is_floating_point(self) -> bool: ...


ConfigLike = PathLike | Mapping[str, Any] | ConfigObject
DTypeLike = str | TorchDType
RecipeLike = PathLike | Callable[[dict[str, Any]], Iterable[Any]]

Parse = Callable[[str, Any], Any]  # takes the option's name and the value that was given
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class Option(NamedTuple):
    """The declaration of one option: its help, its check and its default."""

    help: str
    metavar: str | None = None  # None where the command has no such flag, or it is a switch
    parse: Parse | None = None
    default: Any = None  # True or False makes it a switch, and () one that can be repeated

    @property
    def is_switch(self) -> bool:
        return isinstance(self.default, bool)


def _size(name: str, value: Any) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]i?)?b?\s*", str(value).lower())
    if not match or not (size := int(float(match[1]) * _UNITS[match[2] or ""])):
        raise UsageError(f"{flag(name)} takes a size such as 500MB or 5GB, and got {value!r}.")
    return size


def _one_of(choices: Any, spell: Callable[[str], str] = str) -> Parse:
    """Returns a parser that accepts only the values of the `Literal` type `choices`."""

    def parse(name: str, value: Any) -> Any:
        *others, last = allowed = get_args(choices)
        if value not in allowed:
            raise UsageError(f"{flag(name)} takes {', '.join(map(spell, others))} or {spell(last)}, and got {value!r}.")
        return value

    return parse


def _globs(name: str, value: Any) -> list[str]:
    texts = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{flag(name)} takes a pattern or a list of patterns, and got {value!r}.")
    return texts


def _rules(name: str, value: Any) -> list[tuple[str, Any]]:
    """Parses rules into pairs. They are written as on the command line, `"head.weight=last"`, or as a mapping."""
    if isinstance(value, Mapping):
        return list(value.items())
    rules = [text.rpartition("=") for text in _globs(name, value)]  # the last one, since a lookahead has an `=` too
    for left, _, right in rules:
        if not left:
            raise UsageError(f"{flag(name)} takes '{_OPTIONS[name].metavar}', and got {right!r}.")
    return [(left, right) for left, _, right in rules]


def _fused(name: str, value: Any) -> list[tuple[str, tuple[int, ...]]]:
    rules = []
    for glob, sizes in _rules(name, value):
        words = [str(size).strip() for size in (sizes.split(",") if isinstance(sizes, str) else sizes)]
        if not words or not all(word.isdecimal() and int(word) for word in words):
            raise UsageError(
                f"{flag(name)} takes the sizes of the parts, as in '*.qkv.*=4096,1024,1024', and got {sizes!r}."
            )
        rules.append((glob, tuple(map(int, words))))
    return rules


def _replicas(name: str, value: Any) -> list[tuple[str, Choice]]:
    return [(glob, _one_of(Choice)(name, choice)) for glob, choice in _rules(name, value)]


def _rename(name: str, value: Any) -> list[tuple[re.Pattern[str], str]]:
    rules = []
    for old, new in _rules(name, value):
        try:
            pattern = re.compile(old)
            pattern.sub(new, "")
        except (re.error, IndexError) as error:
            raise UsageError(f"{flag(name)} cannot use {old!r} to {new!r}: {error}.") from None
        rules.append((pattern, new))
    return rules


def _recipe(name: str, value: Any) -> Any:
    if not (callable(value) or isinstance(value, str | os.PathLike)):
        raise UsageError(f"{flag(name)} takes a name, a .py file or a function of the config, and got {value!r:.60}.")
    return value if callable(value) else os.fspath(value)


def _tolerance(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise UsageError(f"{flag(name)} takes a number, and got {value!r}.") from None
    if not number >= 0:
        raise UsageError("A tolerance cannot be negative.")
    return number


def _weights(name: str, value: Any) -> tuple[float, ...]:
    with suppress(TypeError, ValueError):
        numbers = tuple(map(float, value.split(",") if isinstance(value, str) else value))
        if numbers and all(1e-100 < number < 1e100 for number in numbers):
            return numbers
    raise UsageError(
        f"{flag(name)} takes a positive number for each checkpoint, from 1e-99 to 1e99, as in 1,2,2. Got {value!r}."
    )


def _count(name: str, value: Any) -> int:
    if not re.fullmatch("[0-9]{1,9}", str(value)) or not int(value):
        raise UsageError(f"{flag(name)} takes a whole number, 1 or more, and got {value!r}.")
    return int(value)


def _seconds(name: str, value: Any) -> float:
    seconds = value.total_seconds() if hasattr(value, "total_seconds") else value
    if not isinstance(seconds, int | float):
        raise UsageError(f"{flag(name)} takes seconds, and got {value!r}.")
    return seconds


class NameOptions(TypedDict, total=False):
    """The options that select tensors by name, and say which copies are one tensor."""

    like: Annotated[
        ModelLike | None,
        Option("the plain model; settles prefixes, renumbered stages and hand-split tensors", "REFERENCE"),
    ]
    replicas: Annotated[
        Globs | Mapping[str, str] | None,
        Option("where copies of a tensor differ, take the first, last or mean", "GLOB=CHOICE", _replicas, ()),
    ]
    include: Annotated[Globs | None, Option("keep only these names", "GLOB", _globs, ())]
    exclude: Annotated[Globs | None, Option("leave these names out", "GLOB", _globs, ())]


class EditOptions(NameOptions, total=False):
    rename: Annotated[Globs | Mapping[str, str] | None, Option(r"change names: '^model\.='", "REGEX=TO", _rename, ())]
    keep_names: Annotated[bool, Option("strip no wrapper names", default=False)]
    fused: Annotated[
        Globs | Mapping[str, Sequence[int]] | None,
        Option("the parts of a fused tensor: '*.qkv.*=4096,1024,1024'", "GLOB=SIZES", _fused, ()),
    ]
    dtype: Annotated[DTypeLike | None, Option("cast floating-point weights, as to bfloat16", "TYPE")]
    keep_dtype: Annotated[Globs | None, Option("weights that are not cast", "GLOB", _globs, ())]
    merge_lora: Annotated[
        bool, Option("fold in PEFT's LoRA adapters, by the adapter_config.json beside the source", default=False)
    ]
    config: Annotated[
        ConfigLike | None, Option("supplies the Hugging Face config and tokenizer; needs no weights", "FOLDER")
    ]
    same_config: Annotated[
        bool, Option("allow a config that computes something else than the checkpoint's", default=True)
    ]
    recipe: Annotated[
        RecipeLike | None,
        Option("a recipe's name, your own .py file, or none; by default as the result needs", "RECIPE", _recipe),
    ]
    trim_padding: Annotated[bool, Option("cut padded vocabulary rows to the reference's shapes", default=False)]


class StorageOptions(TypedDict, total=False):
    storage_options: Annotated[Mapping[str, Any] | None, Option("goes to the fsspec driver of a URL")]


class ReadOptions(EditOptions, StorageOptions, total=False):
    key: Annotated[str | None, Option("which entry is the model, where there are several: ema, app.model", "PATH")]
    mixed_steps: Annotated[bool, Option("join parts although they are of different steps", default=False)]
    fill_from: Annotated[
        PathLike | None, Option("a checkpoint that supplies the weights that the source left out", "BASE")
    ]


class MemoryOptions(TypedDict, total=False):
    memory: Annotated[Size | None, Option("memory for buffers, such as 256MB", "SIZE", _size)]


class SliceOptions(TypedDict, total=False):
    check_slices: Annotated[bool, Option("read all that a checksum covers, even for a part of that", default=True)]


class PartOptions(TypedDict, total=False):
    part: Annotated[Part, Option("model (the default), optimizer or all", "PART", _one_of(Part), "model")]


class QuantizeOptions(TypedDict, total=False):
    quantize: Annotated[
        Quantization | None, Option("store the layers' weights as fp8 or mxfp4", "FORM", _one_of(Quantization))
    ]


class WriteOptions(QuantizeOptions, MemoryOptions, total=False):
    to: Annotated[str | None, Option("{formats}; by default from DEST's ending, and otherwise an hf folder", "FORMAT")]
    max_shard_size: Annotated[Size | None, Option("the largest file in a folder, such as 5GB", "SIZE", _size)]
    overwrite: Annotated[bool, Option("replace an earlier output", default=False)]
    sync: Annotated[bool, Option("do not wait for the disk", default=True)]


class OutputOptions(WriteOptions, total=False):
    dry_run: Annotated[bool, Option("check and plan, but write nothing", default=False)]


class ConvertOptions(OutputOptions, PartOptions, ReadOptions, total=False):
    pass


class AverageOptions(OutputOptions, ReadOptions, total=False):
    weights: Annotated[
        str | Iterable[float] | None,
        Option("one for each checkpoint, in their order; by default equal", "W,...", _weights),
    ]
    last: Annotated[int | None, Option("average the K checkpoints of a run that were saved last", "K", _count)]


class VerifyOptions(MemoryOptions, ReadOptions, total=False):
    all: Annotated[bool, Option("verify every checkpoint of a run, oldest first", default=False)]


class DiffOptions(PartOptions, MemoryOptions, ReadOptions, total=False):
    atol: Annotated[float | None, Option("absolute tolerance; without any, bits must be equal", "X", _tolerance)]
    rtol: Annotated[float | None, Option("tolerance relative to B", "X", _tolerance)]


class TeamOptions(TypedDict, total=False):
    """The options that say which ranks make a call, and how long they wait for each other."""

    group: Annotated[Any, Option("the process group whose ranks make the call; by default all")]
    # The default is below the 600 s of NCCL's watchdog, which names no rank.
    timeout: Annotated[float, Option("seconds to wait for an absent or silent rank", parse=_seconds, default=480.0)]
    alone: Annotated[bool, Option("only this rank makes the call", default=False)]


class RunOptions(StorageOptions, TeamOptions, total=False):
    pass


class GatherOptions(EditOptions, TeamOptions, total=False):
    pass


class OpenOptions(ReadOptions, SliceOptions, total=False):
    pass


class StreamOptions(OpenOptions, QuantizeOptions, TeamOptions, total=False):
    pass


class SaveOptions(GatherOptions, WriteOptions, StorageOptions, total=False):
    pass


class LoadOptions(OpenOptions, MemoryOptions, TeamOptions, total=False):
    pass


class GradientOptions(NameOptions, TeamOptions, total=False):
    tied: Annotated[
        Tied,
        Option(
            "what the gradients of a weight in several stages must be, or become", None, _one_of(Tied, repr), "equal"
        ),
    ]


def declared(group: type) -> dict[str, Option]:
    """Returns the declaration of each option in a `TypedDict` of options, by name."""
    return {name: hint.__metadata__[0] for name, hint in group.__annotations__.items()}


_OPTIONS = {
    name: option
    for group in list(globals().values())
    if is_typeddict(group)
    for name, option in declared(group).items()
}


class Options:
    """The options of one call, as attributes. One that was not given has its default.

    A value is checked when it is first used, or by `check`, so that a job can do that where all ranks hear of an error.
    """

    like: ModelLike | None
    replicas: Sequence[tuple[str, Choice]]
    include: Sequence[str]
    exclude: Sequence[str]
    rename: Sequence[tuple[re.Pattern[str], str]]
    keep_names: bool
    fused: Sequence[tuple[str, tuple[int, ...]]]
    dtype: DTypeLike | None
    keep_dtype: Sequence[str]
    merge_lora: bool
    config: ConfigLike | None
    same_config: bool
    recipe: str | Callable[[dict[str, Any]], Iterable[Any]] | None
    quantize: Quantization | None
    trim_padding: bool
    storage_options: Mapping[str, Any] | None
    key: str | None
    mixed_steps: bool
    fill_from: PathLike | None
    memory: int | None
    check_slices: bool
    part: Part
    to: str | None
    max_shard_size: int | None
    overwrite: bool
    sync: bool
    dry_run: bool
    weights: tuple[float, ...] | None
    last: int | None
    all: bool
    atol: float | None
    rtol: float | None
    group: object
    timeout: float
    alone: bool
    tied: Tied

    def __init__(self, group: type = TeamOptions, given: Mapping[str, Any] | None = None) -> None:
        self.given = dict(given or {})
        for name in self.given.keys() - group.__annotations__.keys():
            raise TypeError(f"got an unexpected keyword argument {name!r}")

    def __getattr__(self, name: str) -> object:
        if name not in _OPTIONS:
            raise AttributeError(name)
        option, value = _OPTIONS[name], self.given.get(name)
        if name not in self.given or (value is None and not option.default):
            value = option.default
        elif option.parse:
            value = option.parse(name, value)
        setattr(self, name, value)
        return value

    def check(self) -> Self:
        """Checks every given value now, and returns these options."""
        for name in self.given:
            getattr(self, name)
        return self

    def but(self, **values: Any) -> Self:
        """Returns a copy with other values, which are taken as they are."""
        changed = copy.copy(self)
        vars(changed).update(values)
        return changed


# For the whole process, since messages are also made on the engine's threads.
_spell_as_flags = False


@contextmanager
def spelled_as_flags() -> Iterator[None]:
    """Makes `flag` spell options as the command's flags, and not as Python keywords."""
    global _spell_as_flags
    _spell_as_flags = True
    try:
        yield
    finally:
        _spell_as_flags = False


def command_flag(name: str) -> str:
    """Returns an option's flag, such as `--dry-run`, or `--no-sync` for a switch that is on by default."""
    return f"--{'no-' if _OPTIONS[name].default is True else ''}{name.replace('_', '-')}"


def flag(name: str, value: object = None) -> str:
    """Spells an option as the user would type it: `--like` to the command, and `like=` in Python."""
    option = _OPTIONS[name]
    if _spell_as_flags:
        return command_flag(name) if value is None else f"{command_flag(name)} {value!r}"
    if option.is_switch:
        return f"{name}={not option.default}"
    return f"{name}=" if value is None else f"{name}={value!r}"
