"""`unshard convert` under torchrun: the ranks meet, agree on one plan, and share the writing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from unshard.api.convert import convert as convert_alone
from unshard.api.convert import plan_conversion
from unshard.errors import RankError
from unshard.live.ranks import c10d
from unshard.live.ranks.team import Team
from unshard.messages import emit_notices, held_notices, numbered
from unshard.options import ConvertOptions, Options, PathLike, Sources
from unshard.output.destination import Destination
from unshard.output.spread import SpreadWriter
from unshard.results import Conversion
from unshard.storage import Storage, files_closed


@files_closed()
def convert(source: Sources, dest: PathLike, **options: Any) -> Conversion | None:
    """Runs `unshard.convert` on all ranks together. Returns the result on rank 0, and None on the others."""
    checked = Options(ConvertOptions, options)
    with _process_group():
        team = Team.assemble("convert")
        if checked.dry_run or not team.run(lambda: _is_folder(dest, checked)):
            result = team.broadcast(lambda: convert_alone(source, dest, **options))
            return result if team.rank == 0 else None
        with held_notices() as notices:
            plan = team.run(lambda: plan_conversion(source, dest, checked))
            team.reduce(lambda: f"{plan.provenance.fingerprint} {plan.destination.location}", _require_same_plan)
            if plan.output.last and len(plan.output.files) > 1:
                SpreadWriter(team, plan.destination, plan.output, plan.reader, plan.provenance).write()
            else:  # there is only one file of tensors
                team.broadcast(lambda: plan.destination.write(plan.output, plan.reader))
        return plan.result(emit_notices(notices)) if team.rank == 0 else None


@contextmanager
def _process_group() -> Iterator[None]:
    """Provides a default process group for the block, unless there is one already."""
    if dist.is_initialized():
        yield
        return
    try:
        c10d.init_unconnected_group()
    except (RuntimeError, ValueError) as error:
        raise RankError(f"The ranks cannot reach torchrun's store. Check MASTER_ADDR. {error}") from error
    try:
        yield
    finally:
        dist.destroy_process_group()


def _is_folder(dest: PathLike, options: Options) -> bool:
    location = Storage(options.storage_options).locate(dest)
    return Destination.of(location, options, "hf").is_folder


def _require_same_plan(plans: list[str]) -> None:
    if ranks := [rank for rank, plan in enumerate(plans) if plan != plans[0]]:
        raise RankError(
            f"The source files or the arguments on {numbered('rank', ranks)} are not those on rank 0. All ranks must "
            "run one command with one version of unshard, on a source that they share: not on copies of it."
        )
