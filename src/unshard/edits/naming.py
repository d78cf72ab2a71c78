"""Changing and choosing names. Optimizer state follows its parameter."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from unshard.catalog import Catalog, OptimizerState
from unshard.catalog.names import matches, without_wrappers
from unshard.edits.options import Edits
from unshard.errors import UnshardError
from unshard.messages import listed

Naming = Callable[[str], str | None]  # None drops the name


def all_names(parts: Iterable[Catalog]) -> list[str]:
    """Of the model; or of the optimizer's parameters, where that is all there is."""
    parts = list(parts)
    names = [name for part in parts for name in (*part.model, *part.model_values)]
    return list(dict.fromkeys(names or _parameter_names(parts)))


def _parameter_names(parts: Iterable[Catalog]) -> list[str]:
    return [key for part in parts for opt in part.optimizers for key in opt.parameters if isinstance(key, str)]


def renamed(catalog: Catalog, naming: Naming, parameter_naming: Naming | None = None) -> Catalog:
    model = _renamed_keys(catalog.model, naming)
    problem = catalog.optimizer_problem
    if len(model) < len(catalog.model) and any(optimizer.by_position for optimizer in catalog.optimizers):
        problem = problem or UnshardError(
            "The optimizer state is keyed by position, so it cannot follow a choice of parameters by name. "
            "Keep all parameters, or convert only the model."
        )
    optimizers = [_renamed_optimizer(optimizer, parameter_naming or naming) for optimizer in catalog.optimizers]
    values = _renamed_keys(catalog.model_values, naming)
    return replace(catalog, model=model, model_values=values, optimizers=optimizers, optimizer_problem=problem)


def _renamed_keys(entries: dict[Any, Any], naming: Naming) -> dict[Any, Any]:
    result: dict[Any, Any] = {}
    before: dict[Any, Any] = {}
    for key, value in entries.items():
        new = naming(key) if isinstance(key, str) else key
        if new is None:
            continue
        if result.setdefault(new, value) is not value:
            raise UnshardError(
                f"The names {before[new]!r} and {key!r} collide: both become {new!r}. "
                "Tell them apart with --rename, drop one with --exclude, or pass --keep-names."
            )
        before[new] = key
    return result


def _renamed_optimizer(optimizer: OptimizerState, naming: Naming) -> OptimizerState:
    groups = [
        {**group, "params": list(_renamed_keys(dict.fromkeys(group["params"]), naming))} for group in optimizer.groups
    ]
    return OptimizerState(_renamed_keys(optimizer.state, naming), groups, optimizer.ordered)


def stripped(parts: Sequence[Catalog]) -> list[Catalog]:
    """Wrapper names go at any depth, and one leading `module.` goes where every name of a part has it."""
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
            return renamed(part, partial(_outside, part.wrappers))
        return renamed(part, lambda name: _plain(name, wrapped), parameter_name)

    return [part if part.plain else strip(part) for part in parts]


def _outside(wrappers: frozenset[str], name: str) -> str:
    words = name.split(".")
    return without_wrappers(".".join(word for n, word in enumerate(words) if ".".join(words[: n + 1]) not in wrappers))


def _is_wrapped(names: list[str]) -> bool:
    return all(without_wrappers(name).startswith("module.") for name in names)


def _plain(name: str, wrapped: bool) -> str:
    name = without_wrappers(name)
    return name.removeprefix("module.") if wrapped else name


def with_user_names(parts: Sequence[Catalog], edits: Edits) -> list[Catalog]:
    if not edits.rename:
        return list(parts)

    def naming(name: str) -> str:
        for pattern, replacement in edits.rename:
            name = pattern.sub(replacement, name)
        if not name:
            raise UnshardError("--rename leaves a tensor without a name. Match only the part that should change.")
        return name

    return [renamed(part, naming) for part in parts]


def is_selected(name: str, edits: Edits) -> bool:
    return (not edits.include or matches(name, edits.include)) and not matches(name, edits.exclude)


def selected(parts: Sequence[Catalog], edits: Edits) -> list[Catalog]:
    if not edits.include and not edits.exclude:
        return list(parts)
    names = all_names(parts)
    for glob in edits.include:
        if not any(matches(name, [glob]) for name in names):
            raise UnshardError(f"--include {glob!r} matches no name. The plain names are {listed(names, 3)}.")
    if names and not any(is_selected(name, edits) for name in names):
        raise UnshardError("--exclude leaves no tensor. Use a narrower pattern.")
    return [renamed(part, lambda name: name if is_selected(name, edits) else None) for part in parts]
