"""What must hold, beyond names and shapes, for a load to continue the saved run. It is checked before any change."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from unshard.api.references import documents_of
from unshard.catalog import Catalog, OptimizerState, Tensor, Trait
from unshard.catalog.values import fully_read, is_hollow
from unshard.discovery.found import FoundCheckpoint
from unshard.edits.configs import ADAPTER, CONFIG, MEGATRON, Configs, computed_differences
from unshard.errors import MismatchError, tolerating_errors
from unshard.live.model.inventory import Inventory
from unshard.live.model.local import Local
from unshard.live.model.optimizers import NOT_RESTORED, LiveOptimizer
from unshard.messages import listed
from unshard.options import flag


def require_same_computation(checkpoint: FoundCheckpoint, configs: Configs, *, resumes: bool) -> None:
    """Refuses a running model whose config computes something else than the one that the checkpoint has recorded."""
    for name in (CONFIG, ADAPTER, MEGATRON):
        saved = None
        with tolerating_errors():  # the weights load without it
            saved = (
                (configs.given.get(name) or documents_of(checkpoint).get(name)) if name in configs.reference else None
            )
        if not saved or saved.get("model_type") != configs.reference[name].get("model_type"):
            continue

        if changed := computed_differences(configs.reference[name], saved, in_training=resumes):
            raise MismatchError(
                f"The model's config computes something else than the checkpoint's: {changed}. Build the model with "
                f"the saved settings. If the change is meant, as for a longer context, pass {flag('same_config')}."
            )


def require_same_order(members: Sequence[Sequence[Local]], places: Mapping[Local, tuple[int, int, str]]) -> None:
    """Refuses state that is keyed by position if the file lists the parameters in another order than the model.

    `places` has each parameter's place in the model, its place in the file, and its name.
    """
    for group in members:
        in_model = sorted(places[parameter] for parameter in group if parameter in places)
        for live, saved in zip(in_model, sorted(in_model, key=lambda place: place[1]), strict=True):
            if live != saved:
                raise MismatchError(
                    f"The checkpoint's optimizer state is keyed by position, and the file has {saved[2]!r} where this "
                    f"model has {live[2]!r}. Declare the modules in the order of the run that saved it, load, and save "
                    "with unshard.save, which records names."
                )


def require_same_ties(inventory: Inventory, names: Mapping[Local, list[str]], catalog: Catalog) -> None:
    """Refuses to train as two parameters what was trained as one. Only a pipeline has reason to hold copies."""
    stage = inventory.stages[0].stage
    if stage.total > 1 or stage.traced:
        return
    first: dict[Tensor, str] = {}
    for name in (aliases[0] for local, aliases in names.items() if local.owner.requires_grad and 0 not in local.shape):
        if (twin := first.setdefault(catalog.model[name], name)) != name:
            raise MismatchError(
                f"{twin!r} and {name!r} were trained as one tied weight, and are two in this model. Tie them, or pass "
                "strict=False to train them apart from here on."
            )


def has_lost_groups(optimizer: OptimizerState) -> bool:
    """Says whether a saved optimizer has the groups of only one stage, as DCP leaves them of a pipeline."""
    return bool(optimizer.groups and optimizer.state.keys() - {key for g in optimizer.groups for key in g["params"]})


def built_settings(optimizers: Sequence[LiveOptimizer]) -> set[tuple[int, str]]:
    """Returns the hyperparameters that each group was built with, by the group's number."""

    def spelled(settings: dict[str, Any]) -> str:
        settings["lr"] = settings.get("initial_lr", settings.get("lr"))
        return repr([item for item in sorted(settings.items()) if item[0] not in (*NOT_RESTORED, "step")])

    return {(number, spelled(live.settings(number))) for live in optimizers for number in range(len(live.groups))}


def require_stages_built_alike(by_rank: list[set[tuple[int, str]]]) -> None:
    """Refuses stages that were built with different hyperparameters, given each rank's `built_settings`."""
    groups = [number for number, _ in set[tuple[int, str]]().union(*by_rank)]
    if len(set(groups)) < len(groups):
        raise MismatchError(
            "The checkpoint has the hyperparameters of only one stage, as DCP keeps them, and this job's stages differ "
            "in theirs. Save with unshard.save, or with DCP's flatten_optimizer_state_dict=True."
        )


def require_scheduler_fits(label: str, live: Any, saved: Any, groups: Mapping[int, tuple[int | None, Any]]) -> None:
    """Refuses a scheduler's state that is of another kind, or whose values would go to other groups.

    `groups` has, by the id of each live group's list of parameters, the place and the settings that it was saved with.
    """
    if not isinstance(live, torch.optim.lr_scheduler.LRScheduler) or not isinstance(saved := fully_read(saved), dict):
        return
    # Private attributes and `verbose` come and go with torch's releases, and DCP drops what is hollow.
    live_state = live.state_dict()
    optional = {"verbose", *(key for key, value in live_state.items() if is_hollow(value))}
    if differing := [key for key in (live_state.keys() ^ saved.keys()) - optional if not str(key).startswith("_")]:
        raise MismatchError(
            f"{label} was saved by another kind of scheduler than this {type(live).__name__}: only one of them has "
            f"{listed(sorted(map(str, differing)))}. Use the same kind, or leave it out."
        )
    for inner, state in zip(getattr(live, "_schedulers", ()), saved.get("_schedulers") or (), strict=False):
        require_scheduler_fits(label, inner, state, groups)
    planned = [groups.get(id(group["params"])) for group in live.optimizer.param_groups]
    rates = saved.get("base_lrs", saved.get("min_lrs"))
    if isinstance(rates, list) and len(rates) != len(planned):
        raise MismatchError(
            f"{label} was saved for {len(rates)} parameter groups, and the optimizer has {len(planned)}."
        )
    by_group = [v for v in saved.values() if isinstance(v, list) and len(v) == len(planned) and _is_uneven(v)]
    for number, (place, settings) in ((number, plan) for number, plan in enumerate(planned) if plan):
        first_rate, base = settings.get("initial_lr"), saved.get("base_lrs")
        is_other_stage = place is None and base and isinstance(first_rate, float) and first_rate != base[number]
        if is_other_stage or (by_group and place not in (None, number)):
            raise MismatchError(
                f"{label} keeps its values by the position of each group, and those for group {number} were saved for "
                "other parameters. Build the groups in the order of the run that saved it. If stages have schedules of "
                "their own, save the scheduler in per_rank=."
            )


def _is_uneven(values: list[Any]) -> bool:
    return any(value != values[0] for value in values if not isinstance(value, Tensor))


def places_in_file(
    checkpoint: FoundCheckpoint, catalog: Catalog, names: Mapping[Local, list[str]]
) -> dict[Local, tuple[int, int, str]]:
    """Returns each parameter's place in the model, its place in the file, and its name.

    It is empty where the format, or a tool, has sorted the names.
    """
    model = checkpoint.parts[0].model
    if Trait.IN_MODULE_ORDER not in checkpoint.parts[0].traits or checkpoint.parts[0].plain:
        return {}
    in_file = {tensor: place for place, tensor in reversed(list(enumerate(model.values())))}
    if len(model) > 2 and list(model) == sorted(model):
        return {}
    tensors = {local: catalog.model[aliases[0]] for local, aliases in names.items()}
    return {local: (n, in_file[t], names[local][0]) for n, (local, t) in enumerate(tensors.items()) if t in in_file}
