"""`gradients` and `map_gradients`: whole gradients on rank 0's CPU, between the backward pass and the step.

The ranks describe their shares; rank 0 works out which are one parameter, and checks that copies agree. Only then does
it pull each gradient together, and send the edited one back to every shard, replica and stage that has a part of it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Unpack, get_args

import torch

from unshard.edits.options import Edits, Globs, refuse_unknown
from unshard.errors import UnshardError
from unshard.live.gradients.layers import Layer
from unshard.live.gradients.parameters import parameters_of
from unshard.live.gradients.shares import Shares, StageEntries
from unshard.live.model.inventory import Inventory
from unshard.live.model.reference import reference_from
from unshard.live.ranks.team import Team, TeamOptions, team_options
from unshard.messages import listed
from unshard.notices import notice
from unshard.storage import Storage

Tied = Literal["equal", "sum"]

_FUSED = "out of reach: a fused optimizer applies the gradients during the backward pass"


class GradientOptions(TeamOptions, total=False):
    like: Any  # the plain model, for its layer numbers and ties
    tied: Tied  # what the gradients of a weight that is tied across stages must be, or become
    include: Globs | None
    exclude: Globs | None
    replicas: Globs | Mapping[str, str] | None


@contextmanager
def gradients(model: Any, **options: Unpack[GradientOptions]) -> Iterator[dict[str, torch.Tensor]]:
    """Gives rank 0 a CPU copy of each whole gradient under its plain name, and the other ranks an empty dict.

    Change them in place or by assignment. They go back when the block ends, unless it raises on any rank.
    """
    edit = _Edit("gradients", model, dict(options))
    grads = _Gradients(edit.why_absent)
    edit.shares.serving(lambda: grads.update((name, layer.read()) for name, layer in edit.layers.items()))
    try:
        yield grads
    except BaseException as error:
        edit.abandon(error)
        raise
    edited = edit.shares.team.step(lambda: edit.checked(grads))

    def write() -> None:
        for name, whole in edited.items():
            edit.layers[name].write(whole)

    edit.shares.serving(write)


def map_gradients(
    model: Any, fn: Callable[[str, torch.Tensor], torch.Tensor | None], **options: Unpack[GradientOptions]
) -> None:
    """Calls `fn(name, grad)` once per parameter, on rank 0, with one whole gradient in memory at a time.

    `fn` returns the new gradient, or None to keep `grad` as it left it. If it raises, earlier layers stay edited.
    """
    edit = _Edit("map_gradients", model, dict(options))

    def apply(layer: Layer) -> None:
        grad = layer.read()
        result = fn(layer.name, grad)
        layer.write(layer.checked(grad if result is None else result))

    def apply_all() -> None:
        for layer in edit.layers.values():
            apply(layer)

    edit.shares.serving(apply_all)


class _Gradients(dict[str, torch.Tensor]):
    def __init__(self, why_absent: Callable[[str], str]) -> None:
        self._why_absent = why_absent

    def __missing__(self, name: str) -> torch.Tensor:
        raise UnshardError(self._why_absent(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Edit:
    """Making one is collective, and checks all that can be known before the user's code runs."""

    def __init__(self, verb: str, model: Any, options: dict[str, Any]) -> None:
        refuse_unknown(options, GradientOptions.__annotations__)
        team = Team.assemble(verb, **team_options(options))
        self.shares = Shares(team)
        self.layers: dict[str, Layer] = {}  # on rank 0
        self._absent: dict[str, str] = {}
        self._options = options
        keys = team.exchange(lambda: self.shares.describe(Inventory(model, alone=team.alone)), self._plan)
        fingerprints = team.gather(lambda: self.shares.fingerprints(keys))
        self.shares.serving(lambda: self._compare_copies(fingerprints))

    def _plan(self, ranks: list[list[StageEntries]]) -> list[list[int]]:
        """Returns each rank's shares that others have too."""
        if (tied := self._options.get("tied", "equal")) not in get_args(Tied):
            raise UnshardError(f"tied= takes 'equal' or 'sum', and got {tied!r}.")
        reference = reference_from(self._options.get("like"), Storage())
        fused = []
        for parameter in parameters_of(ranks, reference, Edits.parse(self._options)):
            name, *aliases = parameter.names
            if any(entry.fused for entry in parameter.entries):
                fused.append(name)
                self._absent |= dict.fromkeys(parameter.names, _FUSED)
            elif any(entry.gradient for entry in parameter.entries):
                self.layers[name] = Layer(parameter, self.shares, tied == "sum")
                self._absent |= dict.fromkeys(aliases, f"tied to {name!r}, and its gradient is under that name")
            else:
                self._absent |= dict.fromkeys(parameter.names, "without a gradient: frozen, unused or a buffer")
        self._require_some(fused)
        keys: list[list[int]] = [[] for _ in ranks]
        for share in (share for layer in self.layers.values() for share in layer.replicated):
            keys[share.rank].append(share.key)
        return keys

    def _require_some(self, fused: list[str]) -> None:
        if not self.layers and fused:
            raise UnshardError(f"{listed(fused)} are {_FUSED}. Train with an optimizer that steps after it.")
        if not self.layers:
            raise UnshardError("There are no gradients yet. Edit them after the backward pass and before the step.")
        if fused:
            notice(f"{listed(fused)} are {_FUSED}. Leave them out with --exclude to go on without this notice.")

    def _compare_copies(self, fingerprints: list[dict[int, int]]) -> None:
        edits = Edits.parse(self._options)
        for layer in self.layers.values():
            layer.settle(fingerprints, edits)
            layer.check_tie()

    def why_absent(self, name: str) -> str:
        team = self.shares.team
        if team.rank:
            return f"Only rank {team.ranks[0]} has the gradients. Use {name!r} there only, as under `if grads:`."
        if name in self._absent:
            return f"{name!r} is {self._absent[name]}."
        return f"{name!r} is not among the gradients, which are {listed(self.layers, 3)}."

    def checked(self, grads: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        for name in grads:
            if name not in self.layers:
                raise UnshardError(self.why_absent(name))
        if removed := [name for name in self.layers if name not in grads]:
            raise UnshardError(f"{listed(removed)} were removed from the gradients. Fill them with zeros instead.")
        return {name: layer.checked(grads[name]) for name, layer in self.layers.items()}

    def abandon(self, error: BaseException) -> None:
        """Takes the place of the step in which the edit is checked, so that the other ranks raise too."""

        def fail() -> None:
            raise error

        self.shares.team.step(fail)
