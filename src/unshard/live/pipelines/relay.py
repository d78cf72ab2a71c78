"""A module that runs a schedule's stages one after another, each on its own rank.

It uses none of the schedule's buffers, so any batch size works and training is not disturbed. Activations travel over
the team's connections, so a stage that raises does so on every rank.
"""

import io
import pickle
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from zlib_ng.zlib_ng import crc32

from unshard.errors import UnshardError
from unshard.live.model.adapters.trees import map_tensors, tensors_in
from unshard.live.model.local import as_bytes, on_cpu, plain
from unshard.live.ranks.team import Team
from unshard.messages import numbered

Inputs = Mapping[str, Any]
Outputs = Mapping[int, Any]  # by stage


class Route(Protocol):
    """How values flow between the stages."""

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        """The arguments of a call, by name."""

    def run(self, number: int, module: nn.Module, inputs: Inputs, outputs: Outputs) -> Any: ...

    def consumers(self, number: int) -> set[int]:
        """The stages that need this one's output. The last stage also needs what `result` does."""

    def result(self, inputs: Inputs, outputs: Outputs) -> Any: ...


class Placement(NamedTuple):
    group: Any
    device: torch.device
    owners: list[int]  # for each stage, its rank in the group


class Relay(nn.Module):
    """Its children are this rank's stages, so `eval` and `train` reach them."""

    stands_for: list[Any]  # the pipeline's own stages, which `save` and the other verbs take in its place

    def __init__(
        self, stages: dict[int, nn.Module], route: Route, placement: Placement, everywhere: bool, timeout: float
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleDict({str(number): module for number, module in stages.items()})
        self.training = any(module.training for module in stages.values())
        self._route, self._placement, self._everywhere, self._timeout = route, placement, everywhere, timeout

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        group, device, owners = self._placement
        team = Team.assemble("detach's model", group, self._timeout)
        inputs: dict[str, Any] = {}
        outputs: dict[int, Any] = {}

        def take_inputs() -> dict[str, list[int]]:
            inputs.update(map_tensors(lambda tensor: tensor.to(device), dict(self._route.inputs(args, kwargs))))
            return {name: _fingerprints(value) for name, value in inputs.items()}

        def run(number: int) -> Any:
            outputs[number] = self._route.run(number, self.stages[str(number)], inputs, outputs)
            return outputs[number] if number < len(owners) - 1 else _whole(self._route.result(inputs, outputs))

        team.reduce(take_inputs, partial(_require_same, team))
        for number, owner in enumerate(owners[:-1]):
            receivers = {owners[consumer] for consumer in self._route.consumers(number)}
            outputs[number] = _passed(team, partial(run, number), owner, receivers, device)
            for done in [earlier for earlier in outputs if max(self._route.consumers(earlier), default=0) <= number]:
                del outputs[done]
        receivers = set(range(team.size)) if self._everywhere else set()
        return _passed(team, partial(run, len(owners) - 1), owners[-1], receivers, device)


def _fingerprints(value: Any) -> list[int]:
    ordinary = (
        tensor for tensor in tensors_in(value) if type(tensor) is torch.Tensor and tensor.layout == torch.strided
    )
    return [crc32(as_bytes(on_cpu(tensor.detach())).numpy()) for tensor in ordinary]


def _require_same(team: Team, prints: list[dict[str, list[int]]]) -> None:
    seen: dict[str, tuple[int, list[int]]] = {}
    for rank, own in zip(team.ranks, prints, strict=True):
        for name, crcs in own.items():
            first, expected = seen.setdefault(name, (rank, crcs))
            if crcs != expected:
                raise UnshardError(
                    f"The input {name!r} differs between {numbered('rank', (first, rank))}. All ranks of one pipeline "
                    "work on one batch: give them the same, or use into= for a copy that each can call by itself."
                )


def _passed(team: Team, work: Any, owner: int, receivers: set[int], device: torch.device) -> Any:
    """What `work` returns on `owner`, there and on the receivers. None elsewhere."""
    others = sorted(receivers - {owner})
    value, tensors = None, []

    def produce() -> Any:
        nonlocal value, tensors
        if team.rank != owner:
            return None
        value = work()
        if not others:
            return None
        parcel = _Parcel.of(value)
        tensors = [on_cpu(_local(tensor)) for tensor in parcel.tensors]
        return parcel.skeleton, [(tensor.shape, tensor.dtype) for tensor in tensors]

    def transfer() -> Any:
        if team.rank in others:
            tensors.extend(torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in label[1])
        for data in (as_bytes(tensor) for tensor in tensors if tensor.numel()):
            if team.rank != owner:
                team.receive(owner, data)
            for rank in others if team.rank == owner else ():
                team.send(rank, data)
        return _Parcel(label[0], tensors).opened(device) if team.rank in others else value

    label = team.reduce(produce, lambda labels: labels[owner])
    return team.step(transfer) if others else value


def _whole(result: Any) -> Any:
    """Under tensor parallelism the last stage may leave its output in shards."""
    return map_tensors(lambda tensor: tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor, result)


def _local(tensor: Any) -> torch.Tensor:
    if hasattr(tensor, "device_mesh"):
        raise UnshardError(
            "A stage's output holds a DTensor, which cannot be sent to another rank. Have the stage return local "
            "tensors, or evaluate a copy with into=."
        )
    return plain(tensor.wait() if hasattr(tensor, "wait") else tensor)  # a collective's result may be on its way


class _Parcel(NamedTuple):
    """Any value, with its tensors taken out."""

    skeleton: bytes
    tensors: list[torch.Tensor]

    @staticmethod
    def of(value: Any) -> "_Parcel":
        file, tensors = io.BytesIO(), []

        class Packer(pickle.Pickler):
            def persistent_id(self, item: Any) -> int | None:
                if not isinstance(item, torch.Tensor):
                    return None
                tensors.append(item)
                return len(tensors) - 1

        Packer(file).dump(value)
        return _Parcel(file.getvalue(), tensors)

    def opened(self, device: torch.device) -> Any:
        tensors = self.tensors

        class Opener(pickle.Unpickler):
            def persistent_load(self, index: int) -> torch.Tensor:
                return tensors[index].to(device)

        return Opener(io.BytesIO(self.skeleton)).load()
