"""Reading tensors of a catalog into this rank's live memory: only the regions that it has."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from unshard.catalog import Box, Place, Tensor
from unshard.catalog.dtypes import dtype_named
from unshard.catalog.operations.arithmetic import Cast, cast_whole
from unshard.engine import Reader, for_each_batch
from unshard.engine.plan import Compute, Plan, batched, blocks
from unshard.engine.strided import bytes_of
from unshard.live.model.device import as_array, assign, has_streams
from unshard.live.model.local import torch_dtype
from unshard.live.model.restore_plan import Fill
from unshard.live.transfer.bus import Bus, Upload, aligned, to_host_array
from unshard.live.transfer.memory import RankMemory
from unshard.live.transfer.on_device import BATCH, footprint, is_only_moved, run_on_device
from unshard.live.transfer.pinned import pinned


class Target(NamedTuple):
    """A region of a tensor, and the live memory that is to get it. Both have one dtype."""

    name: str
    tensor: Tensor
    box: Box
    view: torch.Tensor

    def view_of(self, plan: Plan) -> torch.Tensor:
        """Returns the live memory for one block of the region."""
        return self.view[plan.box.within(self.box).slices]


def targets_of(fills: Sequence[Fill]) -> list[Target]:
    """Returns a target for each region that this rank has, with the tensor cast to its dtype."""
    return [
        Target(name, cast_whole(name, tensor, dtype_named(view.dtype)), box, view)
        for name, tensor, local in fills
        for box, view in local.regions
    ]


def fill(fills: Sequence[Fill], reader: Reader) -> None:
    """Proves that the tensors are complete, and reads them into this rank's regions of them."""
    reader.prove((name, tensor) for name, tensor, _ in fills)
    fill_targets(targets_of(fills), reader)


def fill_targets(targets: Sequence[Target], reader: Reader) -> None:
    """Reads each target into its memory, after the work on this thread's streams, and waits for all copies."""
    bus, memory = Bus({target.view.device for target in targets}), reader.memory
    near: list[Target] = []
    far: list[Target] = []
    for target in targets:
        is_near = isinstance(memory, RankMemory) and has_streams(target.view.device) and _is_on_device(target, memory)
        (near if is_near else far).append(target)

    def through_host(jobs: Sequence[tuple[Plan, Target]]) -> None:
        _fill_on_host([job for job in jobs if not has_streams(job[1].view.device)], reader)
        if uploads := [job for job in jobs if has_streams(job[1].view.device)]:
            _upload(uploads, reader, bus)

    try:
        if isinstance(memory, RankMemory):
            large = reader.budget._replace(block=BATCH // 4, large_block=BATCH // 4)
            jobs = (
                (plan, target.view_of(plan)) for target in near for plan in blocks(target.tensor, target.box, large)
            )
            for batch in batched(jobs, lambda job: footprint(job[0]), BATCH):
                run_on_device(batch, memory.own_region)
        for_each_batch(reader, [(target, target.tensor, target.box) for target in far], through_host)
    finally:
        bus.finish()


def _is_on_device(target: Target, memory: RankMemory) -> bool:
    """Says whether a target only moves and casts memory that this rank has on a device."""
    return is_only_moved(target.tensor) and all(map(memory.has_on_device, target.tensor.sources()))


def _fill_on_host(jobs: Sequence[tuple[Plan, Target]], reader: Reader) -> None:
    """Fills blocks of tensors whose device has no streams, without a copy where a block is one run of memory."""
    direct = []
    for plan, target in jobs:
        array = as_array(view := target.view_of(plan))
        if array is None:
            reader.run(plan, to_host_array(values := torch.empty(view.shape, dtype=view.dtype, device="cpu")))
            assign(view, values)
        elif array.flags.c_contiguous:
            direct.append((plan, bytes_of(array)))
        else:
            reader.run(plan, array)
    reader.fill(direct)


def _upload(jobs: Sequence[tuple[Plan, Target]], reader: Reader, bus: Bus) -> None:
    """Reads blocks into one pinned buffer, and queues the copy to their devices without waiting."""
    plans, uploads, size = [], [], 0
    for plan, target in jobs:
        plans.append(travelling := _before_widening(plan))
        uploads.append(Upload(target.view_of(plan), size, torch_dtype(travelling.dtype), target.name))
        size += aligned(travelling.nbytes)
    with pinned(size, uploads[0].target.device) as buffer:
        data = buffer.data
        reader.fill((plan, data[upload.start : upload.end]) for plan, upload in zip(plans, uploads, strict=True))
        bus.upload(buffer, uploads)


def _before_widening(plan: Plan) -> Plan:
    """Returns a plan without its last cast, if the device can make that and fewer bytes then cross the bus."""
    (task, *others), whole = plan.tasks, Place.dense(plan.box.shape)
    if others or not isinstance(task, Compute) or not isinstance(task.operation, Cast) or task.target != whole:
        return plan
    return task.inputs[0] if task.operation.is_portable and task.inputs[0].nbytes < plan.nbytes else plan
