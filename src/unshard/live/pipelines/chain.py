"""The route through manual stages: each takes the output of the one before, and the named inputs that it accepts."""

import inspect
from typing import Any, NamedTuple

from torch import nn

from unshard.errors import UsageError
from unshard.live.model.inventory import unwrap
from unshard.live.pipelines.relay import Arguments, Outputs
from unshard.messages import listed


class Signature(NamedTuple):
    """The parameters of a stage's `forward`."""

    positional: list[str]
    named: list[str]
    takes_any_name: bool

    @staticmethod
    def of(module: nn.Module) -> "Signature":
        parameters = inspect.signature(unwrap(module).forward).parameters.values()
        return Signature(
            [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)],
            [p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)],
            any(p.kind is p.VAR_KEYWORD for p in parameters),
        )

    def accepts(self, name: str) -> bool:
        return name in self.named or (self.takes_any_name and name.isidentifier())


class Chain:
    """The `Route` through stages that were split by hand."""

    def __init__(self, signatures: list[Signature]) -> None:
        self._signatures = signatures

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Returns a call's arguments by name.

        The names are the first stage's, so that a mask reaches later stages however it was passed.
        """
        if unknown := [name for name in kwargs if not any(signature.accepts(name) for signature in self._signatures)]:
            raise UsageError(f"No stage takes the argument {listed(unknown)}.")
        return dict(**dict(zip(self._names(len(args)), args, strict=True)), **kwargs)

    def _names(self, count: int) -> list[str]:
        """Names the first stage's first `count` positional arguments. Those without a name get "#" and their place."""
        positional = self._signatures[0].positional
        return positional[:count] + [f"#{place}" for place in range(len(positional), count)]

    def run(self, number: int, module: nn.Module, inputs: Arguments, outputs: Outputs) -> Any:
        signature = self._signatures[number]
        if number:
            previous = outputs[number - 1]
            args = list(previous) if isinstance(previous, tuple | list) else [previous]
            # The model's first argument is the first stage's alone: what it has become stands in its place.
            taken = signature.positional[: len(args)] + [n for n in self._names(1) if n not in signature.named]
        else:
            names = self._names(len(inputs))
            taken = names[: next((place for place, name in enumerate(names) if name not in inputs), len(names))]
            args = [inputs[name] for name in taken]
        return module(*args, **{name: v for name, v in inputs.items() if name not in taken and signature.accepts(name)})

    def consumers(self, number: int) -> set[int]:
        return {number + 1}

    def result(self, inputs: Arguments, outputs: Outputs) -> Any:
        return outputs[len(self._signatures) - 1]
