"""Where DeepSpeed's optimizers keep the masters and the gradients of each parameter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist

from unshard.catalog import Box, Shape
from unshard.errors import UnsupportedError, UsageError
from unshard.live.model.device import assign
from unshard.live.model.local import Gradient, Local, Regions, attached_gradient, plain, whole
from unshard.live.model.masters import run_regions
from unshard.live.model.walk import Walk

FindGradient = Callable[[], Gradient | None]


class Masters(ABC):
    """The masters of one kind of DeepSpeed optimizer."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @property
    @abstractmethod
    def working(self) -> list[list[Any]]:
        """The model's parameters in each of the user's groups."""

    @abstractmethod
    def locals(self) -> Iterator[Local]:
        """Yields what this rank has of each parameter's master."""

    def update_working_copies(self) -> None:
        """Copies the masters into the model's parameters."""
        self.optimizer.update_lp_params()

    def _scaled(self, gradient: Gradient | None) -> Gradient | None:
        """Returns the gradient with the optimizer's loss scale noted in it."""
        return gradient and gradient._replace(scale=float(self.optimizer.loss_scale or 1))


def _in_flat(parameter: Any, shape: Shape, master: Any, first: int, run: slice, find: FindGradient | None) -> Local:
    """Describes a parameter whose elements from `first` on are `master[run]`."""
    if master.numel() < run.stop:
        raise UsageError("DeepSpeed has moved its masters away. Call engine.reload_states() first.")

    def regions_of(other: torch.Tensor) -> Regions | None:
        return run_regions(shape, first, plain(other)[run]) if other.shape == master.shape else None

    return Local(shape, regions_of(master) or [], parameter, regions_of, master=master, find_gradient=find)


def _place(parameter: Any, flat: torch.Tensor, master: torch.Tensor, rank: int) -> tuple[int, slice]:
    """Returns the first of a parameter's elements that this rank has, and their slice of `master`.

    The parameter is a view of the buffer `flat`, and `master` is one rank's share of that.
    """
    if parameter.numel() and parameter.untyped_storage().data_ptr() != flat.untyped_storage().data_ptr():
        raise UsageError(
            "A parameter is no longer a part of DeepSpeed's flat buffer, so its master cannot be found. Do not move or "
            "replace parameters after deepspeed.initialize."
        )
    offset = parameter.storage_offset() - flat.storage_offset() - rank * master.numel()
    start, stop = (min(max(end, 0), master.numel()) for end in (offset, offset + parameter.numel()))
    return max(start - offset, 0), slice(start, stop)


class _Unfused(Masters):
    """ZeRO 0 in 16 bits: a whole master for each parameter."""

    @property
    def working(self) -> list[list[Any]]:
        return self.optimizer.fp16_groups

    def locals(self) -> Iterator[Local]:
        for parameters, masters in zip(self.working, self.optimizer.fp32_groups, strict=True):
            for parameter, master in zip(parameters, masters, strict=True):
                find = partial(self._gradient, parameter)
                yield replace(whole(master), owner=parameter, master=master, find_gradient=find)

    def update_working_copies(self) -> None:
        for local in self.locals():
            for box, view in local.regions:
                assign(plain(local.owner)[box.slices], view)

    def _gradient(self, parameter: Any) -> Gradient | None:
        return self._scaled(attached_gradient(whole(parameter)))


class _Fused(_Unfused):
    """ZeRO 0 in 16 bits with FusedAdam: a flat master for each group."""

    def locals(self) -> Iterator[Local]:
        flats = zip(self.working, self.optimizer.fp16_groups_flat, self.optimizer.fp32_groups_flat, strict=True)
        for parameters, flat, master in flats:
            for p in parameters:
                yield _in_flat(p, tuple(p.shape), master, *_place(p, flat, master, 0), partial(self._gradient, p))


class _Bf16(Masters):
    """ZeRO 1 in bf16 with fp32 gradients, which every rank has whole."""

    @property
    def working(self) -> list[list[Any]]:
        return self.optimizer.bf16_groups

    def locals(self) -> Iterator[Local]:
        optimizer = self.optimizer
        for group, parameters in enumerate(self.working):
            flat, master = optimizer.bf16_groups_flat[group], optimizer.fp32_groups_flat_partition[group]
            rank = dist.get_rank(optimizer.real_dp_process_group[group])
            for index, p in enumerate(parameters):
                find = partial(self._gradient, group, index)
                yield _in_flat(p, tuple(p.shape), master, *_place(p, flat, master, rank), find)

    def _gradient(self, group: int, index: int) -> Gradient | None:
        # One that this rank did not use still gets the other ranks' gradients, and is stepped.
        if not any(map(any, self.optimizer.fp32_groups_has_gradients)):
            return None
        flat = self.optimizer.fp32_groups_gradients[group][index]
        return Gradient(run_regions(tuple(self.working[group][index].shape), 0, flat), flat.dtype)


class _Zero2(Masters):
    """ZeRO 1 and 2: each group is one flat buffer, of which a rank has one run."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._starts: dict[int, dict[int, int]] = {}  # for each group: from a place in the run to its tensor's index

    @property
    def working(self) -> list[list[Any]]:
        return self.optimizer.bit16_groups

    def locals(self) -> Iterator[Local]:
        optimizer = self.optimizer
        for group, parameters in enumerate(self.working):
            flat, master = optimizer.bit16_groups_flat[group], optimizer.single_partition_of_fp32_groups[group]
            rank = dist.get_rank(optimizer.real_dp_process_group[group])
            for parameter in parameters:
                shape, place = tuple(parameter.shape), _place(parameter, flat, master, rank)
                yield _in_flat(parameter, shape, master, *place, partial(self._gradient, group, shape, *place))

    def _gradient(self, group: int, shape: Shape, first: int, run: slice) -> Gradient | None:
        """Returns this rank's share of a parameter's gradient.

        The step joins a list of tensors, one for each parameter or padding, into the gradient of the run.
        """
        if not (tensors := self.optimizer.averaged_gradients.get(group)):
            return None
        if run.start == run.stop:
            return self._scaled(Gradient([], tensors[0].dtype))
        if group not in self._starts:
            starts = accumulate((tensor.numel() for tensor in tensors[:-1]), initial=0)
            self._starts[group] = {start: index for index, start in enumerate(starts)}
        index = self._starts[group].get(run.start)
        if index is None or (tensor := tensors[index]).numel() != run.stop - run.start:
            raise UnsupportedError("this release of DeepSpeed lays it out in a way that unshard does not know")
        is_whole = tuple(tensor.shape) == shape
        regions = [(Box.whole(shape), plain(tensor))] if is_whole else run_regions(shape, first, tensor)
        return self._scaled(Gradient(regions, tensor.dtype))


class _Zero3(Masters):
    """ZeRO 3: each parameter is cut into equal runs, and a rank's runs of a sub-group lie in one master."""

    @property
    def working(self) -> list[list[Any]]:
        groups: list[list[Any]] = [[] for _ in self.optimizer.optimizer.param_groups]
        for sub_group, parameters in enumerate(self.optimizer.fp16_groups):
            groups[self.optimizer.sub_group_to_group_id[sub_group]] += parameters
        return groups

    def locals(self) -> Iterator[Local]:
        for sub_group, parameters in enumerate(self.optimizer.fp16_groups):
            master, start = self.optimizer.fp32_partitioned_groups_flat[sub_group], 0
            for index, parameter in enumerate(parameters):
                run = slice(start, start := start + parameter.partition_numel())
                find = partial(self._gradient, sub_group, index)
                yield _in_flat(parameter, tuple(parameter.ds_shape), master, _first_element(parameter), run, find)

    def update_working_copies(self) -> None:
        for sub_group in range(len(self.optimizer.fp16_groups)):
            self.optimizer._reassign_or_swap_out_partitioned_parameters(sub_group)

    def _gradient(self, sub_group: int, index: int) -> Gradient | None:
        if not (runs := self.optimizer.averaged_gradients.get(sub_group)):
            return None
        parameter = self.optimizer.fp16_groups[sub_group][index]
        regions = run_regions(tuple(parameter.ds_shape), _first_element(parameter), runs[index])
        return self._scaled(Gradient(regions, runs[index].dtype))


def _first_element(parameter: Any) -> int:
    """Returns where this rank's run of a flattened ZeRO-3 parameter starts."""
    return dist.get_rank(parameter.ds_process_group) * parameter.partition_numel()


def untrained(name: str, parameter: Any, walk: Walk) -> Local:
    """Describes a parameter without a master."""
    if not hasattr(parameter, "ds_id"):
        return walk.local(name, parameter)
    if hasattr(parameter.ds_tensor, "ds_quant_scale"):
        raise UnsupportedError(f"ZeRO-3 keeps a {name!r} quantized. Turn zero_quantized_nontrainable_weights off.")
    shape = tuple(parameter.ds_shape)
    return Local(shape, run_regions(shape, _first_element(parameter), parameter.ds_tensor), parameter, lambda _: None)


def refresh_partitioned(engine: Any) -> None:
    """Drops the gathered copies that ZeRO-3 keeps, which would hide a load. All ranks call it."""
    offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    offload.partition_all_parameters()
    for parameter in engine.module.parameters():
        parameter.ds_secondary_tensor = None
    if persistent := offload.persistent_parameters:
        persistent[0].all_gather(persistent)


# By exact class, since a subclass such as ZenFlow's keeps further state.
_KINDS: dict[str, type[Masters]] = {
    "FP16_UnfusedOptimizer": _Unfused,
    "FP16_Optimizer": _Fused,
    "BF16_Optimizer": _Bf16,
    "DeepSpeedZeroOptimizer": _Zero2,
    "DeepSpeedZeroOptimizer_Stage3": _Zero3,
}


def masters_of(optimizer: Any) -> Masters | None:
    """Returns the masters of a DeepSpeed optimizer, or None for one that steps the model's own parameters."""
    kind = type(optimizer)
    if not any(base.__name__ in _KINDS and base.__module__.startswith("deepspeed.") for base in kind.__mro__):
        return None
    if kind.__name__ not in _KINDS:
        raise UnsupportedError(
            f"DeepSpeed's {kind.__name__} is not supported in a running job. Call engine.save_checkpoint, and give "
            "that folder to unshard."
        )
    return _KINDS[kind.__name__](optimizer)
