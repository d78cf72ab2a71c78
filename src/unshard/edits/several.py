"""Several models in one checkpoint, such as a policy and its critic.

A model's names, in its weights and its optimizers, start with its own name and a dot. Its configs, and the entries of
`extra` that belong to it, start with its name and a slash. All other entries are shared.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from unshard.catalog import Catalog, OptimizerState
from unshard.errors import AmbiguityError, MismatchError
from unshard.messages import listed
from unshard.options import flag


def combined(catalogs: Mapping[str, Catalog], shared: Collection[Any]) -> Catalog:
    """Joins the catalogs of several models into one.

    The first supplies what they share, and `shared` has the keys of `extra` that belong to no one model.
    """
    first = next(iter(catalogs.values()))
    result = Catalog(
        first.info, per_rank=first.per_rank, rng=first.rng, plain=True, models=tuple(catalogs), traits=first.traits
    )
    for name, catalog in catalogs.items():
        result.model |= _prefixed(catalog.model, f"{name}.")
        result.model_values |= _prefixed(catalog.model_values, f"{name}.")
        result.configs |= _prefixed(catalog.configs, f"{name}/")
        result.extra |= {key if key in shared else f"{name}/{key}": value for key, value in catalog.extra.items()}
        result.devices |= catalog.devices
        result.optimizers += [_renamed(optimizer, "", f"{name}.") for optimizer in catalog.optimizers]
    return result


def one_model(catalog: Catalog, name: str) -> Catalog:
    """Returns one of the models as if it had been saved alone."""
    start, prefixes = f"{name}.", tuple(f"{model_name}/" for model_name in catalog.models)
    optimizers = [
        candidate for candidate in catalog.optimizers if any(str(key).startswith(start) for key in candidate.parameters)
    ]
    shared = {
        key: value for key, value in catalog.extra.items() if not (isinstance(key, str) and key.startswith(prefixes))
    }
    return replace(
        catalog,
        model=_under(catalog.model, start),
        model_values=_under(catalog.model_values, start),
        configs=_under(catalog.configs, f"{name}/"),
        extra=shared | _under(catalog.extra, f"{name}/"),
        optimizers=[_renamed(optimizer, start, "") for optimizer in optimizers],
        models=(),
    )


def require_known(catalog: Catalog, key: str, entries: Collection[Any]) -> None:
    """Refuses a key that leads neither to one of several models nor into one of these other entries."""
    if catalog.models and key.partition(".")[0] not in entries:
        raise MismatchError(f"The checkpoint has no model {key!r}. It has: {listed(catalog.models, 8)}.")


def require_one_model(catalog: Catalog, key: str | None) -> None:
    """Refuses a checkpoint of several models where `key` chooses none."""
    if catalog.models and key is None:
        raise AmbiguityError(
            f"The checkpoint holds several models: {listed(catalog.models, 8)}. Choose one with {flag('key')}."
        )


def _prefixed(entries: Mapping[str, Any], start: str) -> dict[str, Any]:
    return {start + name: value for name, value in entries.items()}


def _under(entries: Mapping[Any, Any], start: str) -> dict[str, Any]:
    """Returns the entries whose keys begin with `start`, without it."""
    return {
        key[len(start) :]: value for key, value in entries.items() if isinstance(key, str) and key.startswith(start)
    }


def _renamed(optimizer: OptimizerState, old: str, new: str) -> OptimizerState:
    """Returns an optimizer with the prefix `new` in place of `old` in its parameters' names."""

    def rename(name: object) -> str:
        return new + str(name).removeprefix(old)

    return replace(
        optimizer,
        state={rename(name): state for name, state in optimizer.state.items()},
        groups=[{**group, "params": list(map(rename, group["params"]))} for group in optimizer.groups],
        orders={rename(path): order for path, order in optimizer.orders.items()},
        holders={rename(name): ranks for name, ranks in optimizer.holders.items()},
    )
