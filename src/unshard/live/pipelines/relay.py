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

from unshard.errors import RankError, UnsupportedError
from unshard.live.model.adapters.trees import map_tensors, tensors_in
from unshard.live.model.device import as_bytes, to_device
from unshard.live.model.local import plain
from unshard.live.model.walk import StandIn
from unshard.live.ranks.team import Team
from unshard.live.transfer.bus import to_host
from unshard.live.transfer.fingerprints import checksum
from unshard.messages import numbered
from unshard.options import Options

Arguments = Mapping[str, Any]
Outputs = Mapping[int, Any]  # by stage


class Route(Protocol):
    """How values flow between the stages."""

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Returns the arguments of a call, by name."""

    def run(self, number: int, module: nn.Module, inputs: Arguments, outputs: Outputs) -> Any:
        """Calls a stage's module on what it needs of the inputs and of earlier stages' outputs."""

    def consumers(self, number: int) -> set[int]:
        """Returns the stages that need this one's output. The last stage also needs what `result` does."""

    def result(self, inputs: Arguments, outputs: Outputs) -> Any:
        """Returns the model's output, once the last stage has run."""


class Placement(NamedTuple):
    """Where a pipeline runs: its process group, this rank's device, and the rank of each stage."""

    group: Any
    device: torch.device
    owners: list[int]  # for each stage, its rank in the group


class Relay(StandIn):
    """A whole pipeline as one module. Its children are this rank's stages, so `eval` and `train` reach them."""

    def __init__(
        self, stages: dict[int, nn.Module], route: Route, placement: Placement, everywhere: bool, timeout: float
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleDict({str(number): module for number, module in stages.items()})
        self.training = any(module.training for module in stages.values())
        self._route, self._placement, self._everywhere, self._timeout = route, placement, everywhere, timeout

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs all stages in order, without gradients. All ranks of the pipeline must call it with the same inputs."""
        group, device, owners = self._placement
        team = Team.assemble("detach's model", Options().but(group=group, timeout=self._timeout))
        inputs: dict[str, Any] = {}
        outputs: dict[int, Any] = {}

        def take_inputs() -> dict[str, list[int]]:
            inputs.update(map_tensors(lambda tensor: to_device(tensor, device), dict(self._route.inputs(args, kwargs))))
            return {name: _checksums(value) for name, value in inputs.items()}

        def run(number: int) -> Any:
            outputs[number] = self._route.run(number, self.stages[str(number)], inputs, outputs)
            return outputs[number] if number < len(owners) - 1 else _whole(self._route.result(inputs, outputs))

        team.reduce(take_inputs, partial(_require_same, team))
        for number, owner in enumerate(owners[:-1]):
            receivers = {owners[consumer] for consumer in self._route.consumers(number)}
            outputs[number] = _pass_on(team, partial(run, number), owner, receivers, device)
            for done in [earlier for earlier in outputs if max(self._route.consumers(earlier), default=0) <= number]:
                del outputs[done]
        receivers = set(range(team.size)) if self._everywhere else set()
        return _pass_on(team, partial(run, len(owners) - 1), owners[-1], receivers, device)


def _checksums(value: Any) -> list[int]:
    ordinary = (
        tensor for tensor in tensors_in(value) if type(tensor) is torch.Tensor and tensor.layout == torch.strided
    )
    return [checksum(tensor.detach()) for tensor in ordinary]


def _require_same(team: Team, checksums: list[dict[str, list[int]]]) -> None:
    """Refuses inputs whose checksums differ between ranks."""
    seen: dict[str, tuple[int, list[int]]] = {}
    for rank, by_name in zip(team.ranks, checksums, strict=True):
        for name, crcs in by_name.items():
            first, expected = seen.setdefault(name, (rank, crcs))
            if crcs != expected:
                raise RankError(
                    f"The input {name!r} differs between {numbered('rank', (first, rank))}. All ranks of one pipeline "
                    "work on one batch: give them the same, or use into= for a copy that each can call by itself."
                )


def _pass_on(team: Team, work: Any, owner: int, receivers: set[int], device: torch.device) -> Any:
    """Runs `work` on `owner`, and returns its result there and on the receivers. The others get None."""
    others = sorted(receivers - {owner})
    value, tensors = None, []

    def produce() -> Any:
        nonlocal value, tensors
        if team.rank != owner:
            return None
        value = work()
        if not others:
            return None
        packed = _Packed.of(value)
        tensors = [to_host(_local(tensor)) for tensor in packed.tensors]
        return packed.pickled, [(tensor.shape, tensor.dtype) for tensor in tensors]

    def transfer() -> Any:
        if team.rank in others:
            tensors.extend(torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in header[1])
        for data in (as_bytes(tensor) for tensor in tensors if tensor.numel()):
            if team.rank != owner:
                team.receive(owner, data)
            for rank in others if team.rank == owner else ():
                team.send(rank, data)
        return _Packed(header[0], tensors).unpack(device) if team.rank in others else value

    header = team.reduce(produce, lambda headers: headers[owner])
    return team.run(transfer) if others else value


def _whole(result: Any) -> Any:
    """Gathers the DTensors in a result. Under tensor parallelism the last stage may leave its output in shards."""
    return map_tensors(lambda tensor: tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor, result)


def _local(tensor: Any) -> torch.Tensor:
    """Returns a stage's output as a plain tensor to send, and refuses a DTensor."""
    if hasattr(tensor, "device_mesh"):
        raise UnsupportedError(
            "A stage's output holds a DTensor, which cannot be sent to another rank. Have the stage return local "
            "tensors, or evaluate a copy with into=."
        )
    return plain(tensor.wait() if hasattr(tensor, "wait") else tensor)  # a collective's result may be on its way


class _Packed(NamedTuple):
    """Any value, with its tensors taken out."""

    pickled: bytes
    tensors: list[torch.Tensor]

    @staticmethod
    def of(value: Any) -> "_Packed":
        file, tensors = io.BytesIO(), []

        class Packer(pickle.Pickler):
            def persistent_id(self, item: Any) -> int | None:
                if not isinstance(item, torch.Tensor):
                    return None
                tensors.append(item)
                return len(tensors) - 1

        Packer(file).dump(value)
        return _Packed(file.getvalue(), tensors)

    def unpack(self, device: torch.device) -> Any:
        tensors = self.tensors

        class Opener(pickle.Unpickler):
            def persistent_load(self, index: int) -> torch.Tensor:
                return to_device(tensors[index], device)

        return Opener(io.BytesIO(self.pickled)).load()
