"""What one call of `save` asks for, checked on each rank before any of them writes."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from unshard.errors import UsageError
from unshard.formats.sharded import FORMAT as SHARDED
from unshard.live.job.description import Contents, Description, describe
from unshard.live.model.inventory import Inventory
from unshard.live.model.lineage import descents_of
from unshard.live.model.several import models_in, optimizers_by_model
from unshard.live.model.state import checked_entries
from unshard.live.saving import background
from unshard.live.saving.reservation import Placing, may_replace
from unshard.live.transfer.memory import RankMemory
from unshard.options import Options, Part, PathLike
from unshard.output.destination import Destination
from unshard.runs.retention import Keep, as_policy
from unshard.storage import Storage

State = Mapping[str, Any] | None


class Arguments(NamedTuple):
    """The arguments of `save`, as the caller gave them."""

    path: PathLike
    model: Any
    optimizer: Any
    extra: State
    per_rank: State
    keep: int | Keep | None
    background: bool | Literal["overlap"]
    trainable_only: bool
    options: Options


@dataclass(frozen=True)
class SaveRequest:
    """A checked call. Its dicts go by the model's name, which is None for a single model."""

    options: Options
    background: bool | Literal["overlap"]
    destination: Destination
    placing: Placing
    part: Part
    contents: dict[str | None, Contents]
    descriptions: dict[str | None, Description]


def checked_request(arguments: Arguments, memory: RankMemory, storage: Storage) -> SaveRequest:
    """Checks the arguments and the destination, and describes this rank's tensors. It first awaits an earlier save."""
    background.wait()
    team, mode = memory.team, arguments.background
    if isinstance(mode, str) and mode != "overlap":
        raise UsageError(f"background= takes True, False or 'overlap', and got {mode!r}.")
    policy = as_policy(arguments.keep)
    location = storage.locate(arguments.path)
    if mode and not location.is_remote:  # the working directory may change meanwhile
        location = location.at(os.path.abspath(location.path))

    contents = _contents_by_model(arguments, alone=team.alone)
    first = next(iter(contents.values()))  # which carries the state that belongs to no model
    score = _score(policy.by, first.extra) if policy and policy.by and team.rank == 0 else None
    placing = Placing(policy, score, descents_of(first.inventory.model))
    has_state = any(model.optimizers for model in contents.values()) or first.extra or first.per_rank
    part: Part = "all" if has_state or None not in contents else "model"

    destination = Destination.of(location, arguments.options.check(), "sharded")
    _require_format_holds(destination, part, policy, is_several=None not in contents)
    _require_whole_optimizers(list(contents.values()), alone=team.alone)
    if team.rank == 0:
        destination = _free_destination(destination, placing)

    first.packs_arrays = destination.format is SHARDED
    first.rng = destination.format is SHARDED or part == "all"
    descriptions = {name: describe(model, memory) for name, model in contents.items()}
    return SaveRequest(arguments.options, mode, destination, placing, part, contents, descriptions)


def _contents_by_model(arguments: Arguments, *, alone: bool) -> dict[str | None, Contents]:
    models = models_in(arguments.model)
    inventories = [Inventory(model, alone=alone) for model in models.values()]
    optimizers = optimizers_by_model(arguments.optimizer, inventories)
    contents = [
        Contents(*pair, trainable_only=arguments.trainable_only) for pair in zip(inventories, optimizers, strict=True)
    ]
    contents[0].extra = checked_entries("extra", arguments.extra)
    contents[0].per_rank = checked_entries("per_rank", arguments.per_rank)
    return dict(zip(models, contents, strict=True))


def _score(key: str, extra: Mapping[Any, Any]) -> tuple[str, float | None]:
    """Returns the key and the value that `Keep` ranks this save by. A value that is not finite becomes None."""
    if key not in extra:
        raise UsageError(f"Keep goes by {key!r}, which is not in extra=. Pass None for it in a save that has no value.")
    value = extra[key].detach() if isinstance(extra[key], torch.Tensor) else extra[key]
    try:
        number = math.nan if value is None else float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"Keep goes by extra[{key!r}], which must be one number. It is {value!r:.60}.") from None
    return key, number if math.isfinite(number) else None


def _require_format_holds(destination: Destination, part: Part, policy: Keep | None, *, is_several: bool) -> None:
    name = destination.format.name
    if is_several and name not in ("sharded", "torch"):
        raise UsageError(f"The format {name!r} holds one model. Save several to a folder or a .pt file.")
    if part == "all" and not destination.format.holds_state:
        raise UsageError(
            f"The format {name!r} holds only a model. Save the optimizer and other state to a .pt file or a folder."
        )
    if policy and not destination.format.read_save_record:
        raise UsageError(f"keep= prunes sharded folders and single files, not the format {name!r}.")


def _require_whole_optimizers(contents: list[Contents], *, alone: bool) -> None:
    """Refuses the calls that would save only one rank's share of an optimizer."""
    if alone and any(optimizer.is_sharded for model in contents for optimizer in model.optimizers):
        raise UsageError("alone=True is refused: the optimizer's state is sharded. Call save on all ranks.")
    inventories = [model.inventory for model in contents]
    is_sharded = any(model.stages[0].stage.total > 1 or not all(t.is_whole for _, t in model) for model in inventories)
    if is_sharded and any(isinstance(value, torch.optim.Optimizer) for value in contents[0].extra.values()):
        raise UsageError("extra= would keep only rank 0's part of an optimizer. Pass it after the model.")


def _free_destination(destination: Destination, placing: Placing) -> Destination:
    """Returns the destination, once it is known that nothing there would be lost."""
    if may_replace(destination, placing):
        destination = replace(destination, overwrite=True)
    destination.require_free()
    destination.mention_surprises()
    return destination.as_private_as_before()
