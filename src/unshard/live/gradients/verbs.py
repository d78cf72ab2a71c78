"""`gradients` and `map_gradients`: whole gradients on rank 0's CPU, between the backward pass and the step.

The ranks describe their shards; rank 0 works out which are one parameter, and checks that copies agree. Only then does
the engine read each gradient whole, and write the edited one to every shard, replica and stage that has a piece of it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Unpack

import torch

from unshard.catalog import Held, Shape
from unshard.edits.joining.replicas import keys_to_compare
from unshard.edits.settings import Edits
from unshard.errors import AmbiguityError, UnsupportedError, UsageError
from unshard.live.gradients.description import StageShards, describe_stages
from unshard.live.gradients.memory import GradientMemory
from unshard.live.gradients.parameters import parameters_of
from unshard.live.gradients.whole import WholeGradient, is_finite
from unshard.live.model.inventory import Inventory
from unshard.live.model.reference import reference_from
from unshard.live.ranks.team import Team
from unshard.messages import listed, notice
from unshard.options import GradientOptions, Options, flag
from unshard.storage import Storage, files_closed

_FUSED = "out of reach: a fused optimizer applies the gradients during the backward pass"


@contextmanager
def gradients(model: Any, **options: Unpack[GradientOptions]) -> Iterator[dict[str, torch.Tensor]]:
    """Lets you edit all gradients, whole and on the CPU, between backward and the step. All ranks must enter.

        with unshard.gradients(model) as grads:
            for grad in grads.values():
                grad.clamp_(-1, 1)

    Args:
        model: A module in any wrappers, a pipeline stage or a list of them, a schedule, or a DeepSpeed engine.
        **options: `include` and `exclude` choose parameters. `like` gives renumbered stages their names and shows ties.
            `tied="sum"` adds up the gradients of a weight that several stages have, once, and `replicas` chooses among
            copies that differ. `group`, `timeout` and `alone` are as in the other verbs.

    Yields:
        On rank 0 a copy of each gradient under its plain name, and on the others an empty dict. Change them in place
        or by assignment. They go back when the block ends, unless it raises on any rank.
    """
    edit = _Edit("gradients", model, options)
    grads = _Gradients(edit.why_absent)
    edit.memory.run(lambda: grads.update((name, edit.read(layer)) for name, layer in edit.layers.items()))
    try:
        yield grads
    except BaseException as error:
        edit.abandon(error)
        raise
    edited = edit.memory.team.run(lambda: edit.check(grads))

    def write() -> None:
        for name, whole in edited.items():
            edit.write(edit.layers[name], whole)

    edit.finish(write)


def map_gradients(
    model: Any, fn: Callable[[str, torch.Tensor], torch.Tensor | None], **options: Unpack[GradientOptions]
) -> None:
    """Edits the gradients one at a time, so that rank 0 holds only one of them. All ranks must call it.

        unshard.map_gradients(model, lambda name, grad: grad.clamp(-1, 1))

    Args:
        model: The running model, as `gradients` takes it.
        fn: A function that rank 0 calls once per parameter, with its name and its whole gradient. It returns the new
            gradient, or None after changing it in place. If it raises, the parameters before that one stay edited.
        **options: As in `gradients`.
    """
    edit = _Edit("map_gradients", model, options)

    def apply(layer: WholeGradient) -> None:
        grad = edit.read(layer)
        result = fn(layer.name, grad)
        edit.write(layer, layer.check_edited(grad if result is None else result))

    def apply_all() -> None:
        for layer in edit.layers.values():
            apply(layer)

    edit.finish(apply_all)


class _Gradients(dict[str, torch.Tensor]):
    """The dict that `gradients` yields, which explains why a name is absent."""

    def __init__(self, why_absent: Callable[[str], str]) -> None:
        self._why_absent = why_absent

    def __missing__(self, name: str) -> torch.Tensor:
        raise UsageError(self._why_absent(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Edit:
    """One call of a gradient verb. All ranks make one, which checks all that it can before the user's code runs."""

    def __init__(self, verb: str, model: Any, given: Mapping[str, Any]) -> None:
        self._options = Options(GradientOptions, given)
        team = Team.assemble(verb, self._options)
        memory = self.memory = GradientMemory(team)
        self.reader = memory.reader()
        self.layers: dict[str, WholeGradient] = {}  # empty except on rank 0
        self._absent: dict[str, str] = {}
        self._overflowed: dict[str, None] = {}  # the gradients that were not finite when they were read
        self._to_clear: list[Held] = []
        keys, self._is_pipeline = team.exchange(
            lambda: describe_stages(Inventory(model, alone=team.alone), memory), self._plan
        )
        checksums = memory.compare(lambda: memory.checksums(keys), lambda by_rank: [by_rank, *[[]] * (team.size - 1)])
        memory.run(lambda: self._compare_copies(checksums))

    def _plan(self, ranks: list[list[StageShards]]) -> list[tuple[list[int], bool]]:
        """Works out the whole gradients, on rank 0.

        Returns, for each rank, the keys of its memory that others have copies of, and whether there are stages.
        """
        options = self._options.check()
        with files_closed():
            self._edits = Edits(options, reference_from(options.like, Storage()).skeleton)
        fused = []
        for parameter in parameters_of(ranks, self._edits.reference, self._edits):
            name, *aliases = parameter.names
            if any(shard.fused for shard in parameter.shards):
                fused.append(name)
                self._absent |= dict.fromkeys(parameter.names, _FUSED)
            elif any(shard.gradient for shard in parameter.shards):
                self.layers[name] = WholeGradient(parameter, self.memory, sum_tied=options.tied == "sum")
                self._absent |= dict.fromkeys(aliases, f"tied to {name!r}, and its gradient is under that name")
            else:
                self._absent |= dict.fromkeys(parameter.names, "without a gradient: frozen, unused or a buffer")
        self._require_some(fused)
        keys = keys_to_compare((tensor for layer in self.layers.values() for tensor in layer.by_copy), len(ranks))
        is_pipeline = len({(stage.number, frozenset(stage.shards)) for stages in ranks for stage in stages}) > 1
        return [(rank_keys, is_pipeline) for rank_keys in keys]

    def _require_some(self, fused: list[str]) -> None:
        """Refuses a call with no gradient to edit, and mentions those that a fused optimizer applies."""
        if not self.layers and fused:
            raise UnsupportedError(f"{listed(fused)} are {_FUSED}. Train with an optimizer that steps after it.")
        if not self.layers:
            raise UsageError("There are no gradients yet. Edit them after the backward pass and before the step.")
        if fused:
            notice(f"{listed(fused)} are {_FUSED}. Leave them out with {flag('exclude')} to go on without this notice.")

    def _compare_copies(self, checksums: list[dict[int, int]]) -> None:
        for layer in self.layers.values():
            layer.choose_replicas(checksums, self._edits, self.reader)
            layer.check_tie(self._edits, self.reader)
        if self.layers and self._is_pipeline and self._options.tied == "sum" and self._edits.reference is None:
            self._require_no_hidden_tie()

    def _require_no_hidden_tie(self) -> None:
        """Refuses equal weights under different names, which may be tied.

        Stages that were split by hand keep no record of a tie between two names.
        """
        by_shape: dict[Shape, list[WholeGradient]] = {}
        for layer in self.layers.values():
            by_shape.setdefault(layer.shape, []).append(layer)
        # Layers that were cloned or zeroed are equal too, but there are many of those.
        for first, *others in (layers for shape, layers in by_shape.items() if len(shape) > 1 and len(layers) <= 3):
            if twins := [rival.name for rival in others if rival.has_weights_of(first, self.reader)]:
                raise AmbiguityError(
                    f"{listed([first.name, *twins])} have equal weights, and may be tied. Pass {flag('like')} with the "
                    "plain model, which shows whose gradients are to be summed."
                )
        if not any(len(layer.by_copy) > 1 for layer in self.layers.values()):
            notice(f"tied='sum' found nothing to sum. A tie between two names shows only with {flag('like')}.")

    def read(self, layer: WholeGradient) -> torch.Tensor:
        """Reads a whole gradient, and in a pipeline notes whether it has overflowed."""
        whole = layer.read(self.reader)
        if self._is_pipeline and not is_finite(whole):
            self._overflowed[layer.name] = None
        return whole

    def write(self, layer: WholeGradient, whole: torch.Tensor) -> None:
        """Writes an edited gradient back, unless it would spread an overflow.

        An overflow must stay in its stage: another stage's GradScaler has looked already, and would step on it.
        """
        if not self._overflowed or is_finite(whole):
            layer.write(self.reader, whole)
        elif layer.name in self._overflowed:
            self._to_clear += layer.finite_copies(self.reader)  # so that no copy steps, and the tie holds

    def finish(self, write: Callable[[], None]) -> None:
        """Runs `write` while the ranks serve, and clears the gradients that must not step. All ranks call it."""
        self.memory.run(write)
        if self._is_pipeline:
            self.memory.clear(self.memory.team.broadcast(lambda: self._to_clear))
        if self._overflowed:
            notice(f"The gradients of {listed(self._overflowed, 3)} are not finite. That is passed on to no other.")

    def why_absent(self, name: str) -> str:
        """Returns the message for a name that is not among the gradients."""
        team = self.memory.team
        if team.rank:
            return f"Only rank {team.ranks[0]} has the gradients. Use {name!r} there only, as under `if grads:`."
        if name in self._absent:
            return f"{name!r} is {self._absent[name]}."
        return f"{name!r} is not among the gradients, which are {listed(self.layers, 3)}."

    def check(self, grads: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Returns the user's gradients as dense tensors on the CPU, and refuses names that were added or removed."""
        for name in grads:
            if name not in self.layers:
                raise UsageError(self.why_absent(name))
        if removed := [name for name in self.layers if name not in grads]:
            raise UsageError(f"{listed(removed)} were removed from the gradients. Fill them with zeros instead.")
        return {name: layer.check_edited(grads[name]) for name, layer in self.layers.items()}

    def abandon(self, error: BaseException) -> None:
        """Makes the other ranks raise too, by failing the round in which the edit would be checked."""

        def fail() -> None:
            raise error

        self.memory.team.run(fail)
