"""`load`: any checkpoint into any layout. All is checked on all ranks first, then each reads its own slices."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Unpack, get_args

import torch
from torch import nn

from unshard.api.source import Source
from unshard.engine import Budget, Reader
from unshard.errors import UsageError
from unshard.live.loading.loader import Choices, IfResized, Loader, Target
from unshard.live.loading.proofs import require_stages_built_alike
from unshard.live.loading.sharing import Replica, Replicas, find_replicas
from unshard.live.model import state
from unshard.live.model.inventory import Inventory
from unshard.live.model.lineage import descents_from, descents_of
from unshard.live.model.reference import reference_from
from unshard.live.model.several import models_in
from unshard.live.ranks.node_files import find_together
from unshard.live.ranks.team import Team, last_name
from unshard.live.saving import background
from unshard.messages import emit_notices, held_notices, listed
from unshard.options import LoadOptions, Options, Sources
from unshard.results import LoadReport
from unshard.storage import files_closed

_Prepared = tuple[set[tuple[int, str]], list[Replica | None]]


@torch.inference_mode(False)  # state that is made here must be able to train
@files_closed()
def load(
    source: Sources,
    model: Any,
    optimizer: Any = None,
    *,
    extra: Mapping[str, Any] | None = None,
    per_rank: Mapping[str, Any] | None = None,
    if_resized: IfResized = "error",
    rng: bool | None = None,
    strict: bool = True,
    trainable_only: bool = False,
    device: Any = None,
    init: Callable[[nn.Module], object] | None = None,
    **options: Unpack[LoadOptions],
) -> LoadReport:
    """Loads any checkpoint that `convert` reads into a running model, in place. All ranks must call it.

        report = unshard.load("run/step-2000", model, optimizer, extra={"scheduler": scheduler})

    Each rank reads only its own slices. Nothing changes until names and shapes have been checked on all ranks.

    Args:
        source: A source, as `convert` takes it. Its layout and world size need not be the model's.
        model: A module in any wrappers, a pipeline stage or a list of them, a schedule, or a DeepSpeed engine.
            Or a dict of several such, by the names that they were saved under.
        optimizer: One optimizer or a list of them.
        extra: Objects to restore through `load_state_dict`, under the keys that they were saved with.
        per_rank: Like `extra`, for each rank's own state.
        if_resized: What to do with `per_rank` state on another topology. `"error"` refuses it, `"skip"` goes on without
            it, and `"all"` also puts every saved rank's state in the report's `all_ranks`.
        rng: Whether to restore the random generators. By default they are, if anything but the model is.
        strict: With False, names that only one side has are reported instead of refused.
        trainable_only: Load only what training changes: the parameters that require gradients, and saved buffers.
        device: Where a model on the meta device gets its memory.
        init: For a model on the meta device, a function that takes it and fills what the checkpoint lacks.
        **options: The options of `convert` for reading; `memory` and `same_config`; and `group`, `timeout` and `alone`.

    Returns:
        A report of how the checkpoint was saved, the entries that no object took, and what was not restored exactly.
    """
    checked = Options(LoadOptions, options)
    background.join()
    several = f" into {listed(model, 100)}" if isinstance(model, Mapping) else ""
    team = Team.assemble("load", checked, about=last_name(source) + several)

    def begin() -> tuple[Source, dict[str | None, Inventory]]:
        background.wait()
        if if_resized not in get_args(IfResized):
            raise UsageError(f"if_resized= takes 'error', 'skip' or 'all', and got {if_resized!r}.")
        if several and checked.key is not None:
            raise UsageError("key= chooses one model of a checkpoint. In a dict of models, their names do that.")
        origin = Source.of(source, checked, reference_from)
        return origin, {name: Inventory(module, alone=team.alone) for name, module in models_in(model).items()}

    with held_notices() as notices:
        begun, some_optimize = team.run_and_reduce(begin, lambda _: optimizer is not None, any)
        origin, inventories = begun
        origin = replace(origin, wants_step=some_optimize or bool(extra or per_rank))
        with find_together(team, origin) as find:
            choices = Choices(strict, trainable_only, device, init)
            targets = [
                Target.of(team, name, inventory, origin, find, choices) for name, inventory in inventories.items()
            ]
            reader = Reader(Budget.of(checked.memory, remote=origin.is_remote, waits=True))
            loader = Loader(team, targets, reader, choices)

            def prepare() -> _Prepared:
                loader.add_models()
                loader.add_optimizers(optimizer, expected=some_optimize)
                loader.add_extra(state.checked_entries("extra", extra))
                resuming = optimizer is not None or bool(extra or per_rank)
                loader.add_ranks(
                    state.checked_entries("per_rank", per_rank), if_resized, resuming if rng is None else rng
                )
                loader.prove()
                return loader.unproven_settings, loader.describe_reads()

            replicas = team.reduce(prepare, _compare_ranks)
            descents = descents_of(targets[0].inventory.model)
            descents.clear()
            inherited = descents_from(targets[0].checkpoint.location) if team.rank == 0 else {}
            loader.run(replicas)
            descents.update(inherited)
    report = loader.report
    notices += report.inexact
    report.notices = emit_notices(notices) if team.rank == 0 else notices
    return report


def _compare_ranks(everyone: list[_Prepared]) -> list[Replicas]:
    """Checks that the stages agree, and finds the ranks that want the same bytes of the models and optimizers."""
    require_stages_built_alike([settings for settings, _ in everyone])
    return [find_replicas(by_rank) for by_rank in zip(*(replicas for _, replicas in everyone), strict=True)]
