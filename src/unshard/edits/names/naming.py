"""Changing and choosing names. Optimizer state follows its parameter."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

from unshard.catalog import Catalog, OptimizerState, Origin
from unshard.catalog.names import matches, without_wrappers
from unshard.edits.settings import Edits
from unshard.errors import AmbiguityError, UnsupportedError, UsageError
from unshard.messages import listed
from unshard.options import flag

Naming = Callable[[str], str | None]  # None drops the name
Respelling = Callable[[str], str]


class Names(NamedTuple):
    """The names in one part of a checkpoint, or in one stage of a running model."""

    model: list[str]
    parameters: list[str]  # of its optimizers
    origin: Origin

    @staticmethod
    def of(part: Catalog) -> "Names":
        parameters = [key for optimizer in part.optimizers for key in optimizer.parameters if isinstance(key, str)]
        return Names([*part.model, *part.model_values], parameters, part.origin)


def names_in(parts: Iterable[Names]) -> list[str]:
    """Returns the model's names; or those of the optimizers' parameters, where that is all there is."""
    parts = list(parts)
    names = [name for part in parts for name in part.model] or [name for part in parts for name in part.parameters]
    return list(dict.fromkeys(names))


def all_names(parts: Iterable[Catalog]) -> list[str]:
    return names_in(map(Names.of, parts))


def rename(catalog: Catalog, naming: Naming, parameter_naming: Naming | None = None) -> Catalog:
    """Returns a catalog with `naming` applied to its model's names and its optimizers' parameters.

    A name that becomes None is dropped. `parameter_naming`, if given, applies to the optimizers instead.
    """
    model = rename_keys(catalog.model, naming)
    problem = catalog.optimizer_problem
    if len(model) < len(catalog.model) and any(optimizer.by_position for optimizer in catalog.optimizers):
        problem = problem or UnsupportedError(
            "The optimizer state is keyed by position, so it cannot follow a choice of parameters by name. "
            "Keep all parameters, or convert only the model."
        )
    optimizers = [_rename_optimizer(optimizer, parameter_naming or naming) for optimizer in catalog.optimizers]
    values, buffers = rename_keys(catalog.model_values, naming), frozenset(filter(None, map(naming, catalog.buffers)))
    return replace(
        catalog, model=model, model_values=values, optimizers=optimizers, optimizer_problem=problem, buffers=buffers
    )


def rename_keys(entries: dict[Any, Any], naming: Naming) -> dict[Any, Any]:
    """Returns the entries with `naming` applied to their string keys. It raises if two different ones collide."""
    result: dict[Any, Any] = {}
    before: dict[Any, Any] = {}
    for key, value in entries.items():
        new = naming(key) if isinstance(key, str) else key
        if new is None:
            continue
        if result.setdefault(new, value) is not value:
            raise AmbiguityError(
                f"The names {before[new]!r} and {key!r} collide: both become {new!r}. "
                f"Tell them apart with {flag('rename')}, drop one with {flag('exclude')}, or pass {flag('keep_names')}."
            )
        before[new] = key
    return result


def _rename_optimizer(optimizer: OptimizerState, naming: Naming) -> OptimizerState:
    groups = [
        {**group, "params": list(rename_keys(dict.fromkeys(group["params"]), naming))} for group in optimizer.groups
    ]
    return replace(optimizer, state=rename_keys(optimizer.state, naming), groups=groups)


def strip_wrappers(parts: Sequence[Catalog], edits: Edits) -> list[Catalog]:
    """Removes wrapper names at any depth, and one leading `module.` where every name of every part has it."""
    if edits.options.keep_names or all(part.plain for part in parts):
        return list(parts)
    wrapped_parts = [_is_wrapped(all_names([part])) for part in parts if part.model]
    # One stage without the prefix shows that `module` is a real child in the others.
    wrapped = all(wrapped_parts) and _is_wrapped(all_names(parts))
    known = {_plain(name, wrapped) for name in all_names(parts)}

    def parameter_name(name: str) -> str:
        # The optimizer may have been built before or after the wrapping that the model was saved with.
        choices = (_plain(name, wrapped), _plain(name, not wrapped))
        return next((choice for choice in choices if choice in known), choices[0])

    def strip(part: Catalog) -> Catalog:
        if part.wrappers is not None:
            return rename(part, partial(_outside, part.wrappers))
        return rename(part, lambda name: _plain(name, wrapped), parameter_name)

    return [part if part.plain else strip(part) for part in parts]


def _outside(wrappers: frozenset[str], name: str) -> str:
    """Returns a name without the children that wrappers added, whose paths are `wrappers`."""
    words = name.split(".")
    return without_wrappers(".".join(word for n, word in enumerate(words) if ".".join(words[: n + 1]) not in wrappers))


def _is_wrapped(names: list[str]) -> bool:
    return all(without_wrappers(name).startswith("module.") for name in names)


def _plain(name: str, wrapped: bool) -> str:
    name = without_wrappers(name)
    return name.removeprefix("module.") if wrapped else name


def apply_renames(parts: Sequence[Catalog], edits: Edits) -> list[Catalog]:
    """Applies the user's `rename` rules to each part, in their order."""
    if not edits.options.rename:
        return list(parts)

    def naming(name: str) -> str:
        for pattern, replacement in edits.options.rename:
            name = pattern.sub(replacement, name)
        if not name:
            raise UsageError(
                f"{flag('rename')} leaves a tensor without a name. Match only the part that should change."
            )
        return name

    return [rename(part, naming) for part in parts]


def select(parts: Sequence[Catalog], edits: Edits) -> list[Catalog]:
    """Keeps the names that `include` and `exclude` select. It raises if an `include` matches none, or none is left."""
    if not edits.options.include and not edits.options.exclude:
        return list(parts)
    names = all_names(parts)
    for glob in edits.options.include:
        if not any(matches(name, [glob]) for name in names):
            raise UsageError(f"{flag('include', glob)} matches no name. The plain names are {listed(names, 3)}.")
    if names and not any(edits.selects(name) for name in names):
        raise UsageError(f"{flag('exclude')} leaves no tensor. Use a narrower pattern.")
    return [rename(part, lambda name: name if edits.selects(name) else None) for part in parts]


class Spelling:
    """The names of some parts while one change after another is applied, and the changes so far."""

    def __init__(self, parts: Sequence[Names]) -> None:
        self.parts = list(parts)
        self._changes: list[list[Respelling]] = [[] for _ in parts]

    @property
    def names(self) -> list[str]:
        return names_in(self.parts)

    def apply(self, changes: Sequence[Respelling]) -> None:
        """Applies one change to each part's names, and records it."""
        for index, (part, change) in enumerate(zip(self.parts, changes, strict=True)):
            self.parts[index] = Names(list(map(change, part.model)), list(map(change, part.parameters)), part.origin)
            self._changes[index].append(change)

    def functions(self) -> list[Respelling]:
        """Returns, for each part, one function that makes all of its changes so far."""
        return [partial(reduce, lambda name, change: change(name), changes) for changes in self._changes]
