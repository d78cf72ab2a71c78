"""The `optim_states` files of ZeRO and of BF16_Optimizer: fp32 masters and optimizer state in flat partitions."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from unshard.catalog import Shape, Tensor
from unshard.catalog.tensor import checked_shape
from unshard.containers.unpickle import Instance
from unshard.errors import DamageError, UnshardError, UnsupportedError, parsing
from unshard.formats.deepspeed.experts import Experts
from unshard.formats.deepspeed.files import Tag, each, load_partitions
from unshard.formats.deepspeed.flat import Misfit, cut_dealt, cut_joined
from unshard.formats.deepspeed.trained import Parameter, Trained, scalar
from unshard.storage import Location

Cut = Callable[[Sequence[Tensor]], dict[str, Tensor]]


class NoMasters(UnsupportedError):
    """The masters are absent or nameless. Below ZeRO-3 the module's own weights can stand in."""


class Buffer(NamedTuple):
    """One rank's partition of a flat buffer. There is a buffer per parameter group, or per sub-group under ZeRO-3."""

    master: Tensor
    state: dict[str, Any]
    group: int
    ranks: int  # how many share it


class Shard(NamedTuple):
    """One rank's file."""

    name: str
    buffers: list[Buffer]
    groups: list[dict[str, Any]]
    saved: dict[str, Any]
    shapes: Any  # in release 0.5, `param_shapes` was here


def read_zero(tag: Tag, mp: int, state: dict[str, Any], experts: Experts) -> Trained:
    """Cuts the masters and the optimizer state of one model-parallel rank out of its ZeRO partitions.

    `state` is the model states file of the same rank.
    """
    shards = _shards(tag, mp, state)
    first = shards[0]
    trained = Trained(len(shards), stage_of(first.saved), groups=first.groups)
    gaps = first.saved.get("param_alignment_paddings")
    for index, (sizes, shapes) in enumerate(_layout(state, shards)):
        cut: Cut = partial(cut_joined, sizes=sizes, gaps=gaps[index] if gaps else None)
        if tag.is_zero3:
            cut = partial(cut_dealt, sizes=sizes)
            _refuse_swapped(tag, first.buffers[index].master, sum(sizes.values()))
        for ranks, names in experts.holders(sizes, first.buffers[index].ranks, len(shards)):
            buffers = [shards[rank].buffers[index] for rank in ranks]
            masters = cut([buffer.master for buffer in buffers])
            try:
                states = _cut_state(buffers, cut, list(sizes))
            except UnshardError as error:
                trained.problem, states = error, {}
            for name, master in masters.items():
                parameter = Parameter(master, shapes.get(name), states.get(name, {}), buffers[0].group)
                trained.parameters[names[name]] = parameter
    trained.problem = trained.problem or _state_problem(first)
    return trained


def stage_of(saved: dict[str, Any]) -> int | None:
    """Returns the ZeRO stage that an optimizer's state dict records, as an enum or as a number."""
    stage = saved.get("zero_stage")
    return int(stage.args[0]) if isinstance(stage, Instance) else stage


def ranks_of(saved: dict[str, Any]) -> int:
    """Returns the number of ranks that an optimizer's state dict is partitioned over."""
    count = saved["partition_count"]
    return int(max(count) if isinstance(count, list) else count)


def _shards(tag: Tag, mp: int, state: dict[str, Any]) -> list[Shard]:
    """Reads the file of each data-parallel rank, and refuses files from different saves."""
    present = tag.partitions.get(mp)
    if not tag.partitions and not (tag.is_zero3 and state.get("param_shapes")):
        raise NoMasters("The folder has no *_optim_states.pt files.")
    # Under MiCS only the first group of ranks saves, so the partitions know their number better than the engine does.
    count = ranks_of(_shard(present[min(present)]).saved) if present else state["dp_world_size"]
    shards = each(_shard, tag.ranks_of(tag.partitions, mp, count, "optim"))
    steps = [_step(shard) for shard in shards]
    for shard, step in zip(shards, steps, strict=True):
        if ranks_of(shard.saved) != count or len(shard.buffers) != len(shards[0].buffers):
            raise tag.mixed(f"{shards[0].name} and {shard.name} are partitioned differently")
        if step != steps[0]:
            raise tag.mixed(f"{shards[0].name} is from optimizer step {steps[0]:g} and {shard.name} from {step:g}")
    return shards


def _shard(location: Location) -> Shard:
    contents = load_partitions(location)
    with parsing(location):
        saved = contents["optimizer_state_dict"]
        masters = saved.get("fp32_flat_groups", saved.get("single_partition_of_fp32_groups"))
        if masters is None:
            raise NoMasters(f"{location.name} is in the ZeRO-1 layout of DeepSpeed's first releases.")
        inner = saved.get("optimizer_state_dict", saved.get("base_optimizer_state"))
        if isinstance(inner, list):  # an elastic checkpoint, which has no hyperparameters
            step = {"step": saved["base_optimizer_state_step"]} if "base_optimizer_state_step" in saved else {}
            groups, states = [], [(state and step | state, 0) for state in inner]
        else:
            groups = inner["param_groups"]
            states = [(inner["state"].get(key, {}), n) for n, group in enumerate(groups) for key in group["params"]]
        counts = saved["partition_count"]
        counts = counts if isinstance(counts, list) else [counts] * len(masters)
        buffers = [Buffer(m, *state, ranks) for m, state, ranks in zip(masters, states, counts, strict=True)]
        return Shard(location.name, buffers, groups, saved, contents.get("param_shapes"))


def _step(shard: Shard) -> float:
    """Returns the optimizer step that a rank's file records, or 0."""
    holders = [*(buffer.state for buffer in shard.buffers), *shard.groups]
    step = scalar(next((holder["step"] for holder in holders if "step" in holder), 0))
    return float(step if isinstance(step, int | float) else step.item())


def _layout(state: dict[str, Any], shards: list[Shard]) -> list[tuple[dict[str, int], dict[str, Shape]]]:
    """Returns, for each buffer, its parameters' sizes in order, and their shapes where the files list them."""
    count = len(shards[0].buffers)
    saved = state.get("param_shapes") or shards[0].shapes
    if not saved and "param_slice_mappings" in shards[0].saved:  # BF16_Optimizer without ZeRO
        return [(_sizes_from_slices(shards, index), {}) for index in range(count)]
    if not saved or (isinstance(saved, dict) and count > 1):
        raise NoMasters("This early release of DeepSpeed does not save which parameters a group has.")
    buffers = [saved] if isinstance(saved, dict) else saved
    if len(buffers) != count:
        raise DamageError(
            f"{shards[0].name} has {count} flat buffers, and the model states describe {len(buffers)}. "
            "The files come from different checkpoints; keep only one's in the folder."
        )
    shapes = [{name: checked_shape(shape) for name, shape in buffer.items()} for buffer in buffers]
    return [({name: prod(shape) for name, shape in buffer.items()}, buffer) for buffer in shapes]


def _sizes_from_slices(shards: list[Shard], index: int) -> dict[str, int]:
    """Returns the sizes of one buffer's parameters, in order, by adding up the slices that the ranks list."""
    sizes: dict[str, int] = {}
    for shard in shards[: shards[0].buffers[index].ranks]:
        slices = shard.saved["param_slice_mappings"][index]
        for name in sorted(slices, key=lambda name: slices[name].fields["start"]):
            sizes[name] = sizes.get(name, 0) + slices[name].fields["numel"]
    return sizes


def _refuse_swapped(tag: Tag, master: Tensor, size: int) -> None:
    if "offloaded_tensors" in tag.subfolders or (size and master.shape == (0,)):
        raise UnsupportedError(
            f"{tag.folder} was saved with NVMe offload of the optimizer, which keeps the weights in swap files that "
            "unshard does not read. Resume it in DeepSpeed and call save_16bit_model().",
            path=tag.folder,
        )


def _cut_state(buffers: list[Buffer], cut: Cut, names: list[str]) -> dict[str, dict[str, Any]]:
    """Cuts the optimizer state of one buffer into that of each parameter. Each of them gets every scalar."""
    if any(buffer.state.keys() != buffers[0].state.keys() for buffer in buffers):
        raise DamageError("The ranks saved different kinds of state. Their files may come from different runs.")
    states: dict[str, dict[str, Any]] = {name: {} for name in names}
    for kind, first in buffers[0].state.items():
        if kind == "step" or isinstance(first, int | float | None) or (isinstance(first, Tensor) and not first.shape):
            values = dict.fromkeys(names, scalar(first))
        else:
            values = _cut_elementwise(kind, [buffer.state[kind] for buffer in buffers], cut)
        for name, value in values.items():
            states[name][kind] = value
    return states


def _cut_elementwise(kind: str, partitions: list[Any], cut: Cut) -> dict[str, Tensor]:
    try:
        if all(isinstance(partition, Tensor) for partition in partitions):
            return cut(partitions)
    except Misfit:
        pass
    raise UnsupportedError(
        f"Its {kind!r} does not have one value per element, as in 8-bit and factored optimizers, so ZeRO's flat "
        "partitions of it cannot be cut into parameters. Convert only the model."
    )


def _state_problem(shard: Shard) -> UnshardError | None:
    """Returns why a rank's optimizer state cannot be used, or None."""
    if any(group.get("use_muon") for group in shard.groups):
        return UnsupportedError("DeepSpeed's Muon lays out its momentum in a way of its own. Convert only the model.")
    if len({bool(buffer.state) for buffer in shard.buffers if buffer.master.shape != (0,)}) > 1:
        return UnsupportedError(
            "DeepSpeed saved it for only some parameters, as older releases do with an offload ratio below 1. "
            "Convert only the model."
        )
    return None
