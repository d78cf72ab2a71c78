"""A dict of running models, and which of them each optimizer trains."""

from collections.abc import Mapping
from typing import Any

from unshard.errors import UsageError
from unshard.live.model.inventory import Inventory, optimizers_of, unwrap_optimizers
from unshard.live.model.optimizers import LiveOptimizer


def models_in(model: Any) -> dict[str | None, Any]:
    """Returns the models by their names. A single model's name is None."""
    if not isinstance(model, Mapping):
        return {None: model}
    if not model or not all(isinstance(name, str) and name and not {".", "/"} & set(name) for name in model):
        raise UsageError(
            'Several models go by names without dots or slashes, as in {"policy": policy, "critic": critic}.'
        )
    return {**model}


def optimizers_by_model(optimizer: Any, inventories: list[Inventory]) -> list[list[LiveOptimizer]]:
    """Returns each model's optimizers. An optimizer goes to the first model that has all of its parameters."""
    if len(inventories) == 1:
        return [optimizers_of(optimizer, inventories[0])]
    given: list[list[LiveOptimizer]] = [[] for _ in inventories]
    for live in unwrap_optimizers(optimizer):
        owner = next(
            (assigned for assigned, inventory in zip(given, inventories, strict=True) if _trains(live, inventory)), None
        )
        if owner is None:
            raise UsageError(
                f"No one model has all the parameters of this {type(live.optimizer).__name__}. Put the models that it "
                "trains in an nn.ModuleDict, and pass that as one."
            )
        owner.append(live)
    return [optimizers_of(assigned or None, inventory) for assigned, inventory in zip(given, inventories, strict=True)]


def _trains(optimizer: LiveOptimizer, inventory: Inventory) -> bool:
    try:
        optimizer.members(inventory)
    except UsageError:
        return False
    return True
