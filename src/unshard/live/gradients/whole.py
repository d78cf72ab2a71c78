"""On rank 0: one parameter's whole gradient as a tensor of the catalog, read from its shards and written back."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy
import torch

from unshard.catalog import DType, Held, Origin, Piece, Tensor
from unshard.catalog.coverage import Prover
from unshard.catalog.dtypes import dtype_named
from unshard.catalog.operations.arithmetic import Sum, cast_whole
from unshard.catalog.operations.constant import of_array
from unshard.catalog.operations.replicas import Gap, Replicas
from unshard.edits.joining.join import Copy, join
from unshard.edits.joining.replicas import ReplicaChooser
from unshard.edits.settings import Edits
from unshard.engine import Reader, copy_into, read_array
from unshard.errors import AmbiguityError, DamageError, MismatchError, RankError, UnshardError, UsageError
from unshard.live.gradients.description import ParameterShard
from unshard.live.gradients.memory import GradientMemory
from unshard.live.gradients.parameters import Parameter
from unshard.live.model.device import as_bytes
from unshard.live.model.local import plain, torch_dtype
from unshard.live.transfer.bus import to_host, to_host_array
from unshard.live.transfer.compare import gap_among, read_all, refuse_copies
from unshard.messages import listed, numbered
from unshard.options import Choice, Options, flag


class WholeGradient:
    """One parameter's gradient across all its shards, replicas and stages."""

    def __init__(self, parameter: Parameter, memory: GradientMemory, *, sum_tied: bool) -> None:
        self.name, self.shape = parameter.names[0], parameter.shards[0].weights.shape
        self._parameter, self._memory = parameter, memory
        self._require_everywhere()
        self._targets = [shard.gradient for shard in parameter.shards if shard.gradient]
        copies = [shards for shards in parameter.copies.values() if any(shard.gradient for shard in shards)]
        self.by_copy = list(map(self._copy_gradient, copies))  # several for a weight that is tied across stages
        self._pieces = [[p for s in shards if s.gradient for p in s.gradient.tensor.pieces] for shards in copies]
        self._summed = self._copies_differ = sum_tied and len(copies) > 1
        self._as_read: torch.Tensor | None = None

    def _copy_gradient(self, shards: list[ParameterShard]) -> Tensor:
        """Returns the gradient of one stage's copy: its shards joined, its terms summed, and its loss scale removed."""
        held = [(shard.rank, shard.gradient) for shard in shards if shard.gradient]
        held = [(rank, gradient) for rank, gradient in held if gradient.tensor.pieces] or held[:1]
        first, terms = held[0][1], []
        if any((gradient.scale, gradient.terms) != (first.scale, first.terms) for _, gradient in held):
            raise RankError(f"The ranks scale or place the gradient of {self.name!r} differently. Reduce it first.")
        for term in range(first.terms if first.tensor.pieces else 1):
            copies = [
                Copy(Origin(f"rank {rank}"), held_shard.tensor) for rank, held_shard in held if held_shard.term == term
            ]
            if not copies or (tensor := join(self.name, copies, Edits())).is_partial:
                raise UsageError(
                    f"The ranks that called have only a part of {self.name!r}. Call it on all ranks that share it."
                )
            Prover().prove(self.name, tensor)
            terms.append(tensor)
        dtype = first.tensor.dtype
        if first.scale != 1:  # without its loss scale, a gradient may be too small for its own dtype
            dtype = dtype_named(torch.promote_types(torch_dtype(dtype), torch.float32))
        if len(terms) == 1 and first.scale == 1:
            return terms[0]
        return Tensor.of(self.shape, dtype, Sum(tuple(terms), dtype, divisor=first.scale))

    def choose_replicas(self, checksums: list[dict[int, int]], edits: Edits, reader: Reader) -> None:
        """Chooses among the gradient's replicas by their checksums.

        It refuses any that differ, unless `edits` say how.
        """

        def when_different(replicas: Replicas, copies: list[Held], different: list[int]) -> Choice:
            if (choice := edits.replica_choice(*self._parameter.names)) is None:
                ranks = [self._memory.team.ranks[copies[place].rank] for place in different]
                make_error = partial(_replicas_differ, ranks, self._advice_for_replicas(edits, reader))
                refuse_copies(replace(replicas, make_error=make_error), reader)
            self._copies_differ = True
            return choice

        self.by_copy = list(map(ReplicaChooser(checksums, when_different, spread=False).choose, self.by_copy))

    def _advice_for_replicas(self, edits: Edits, reader: Reader) -> str:
        """Returns the advice for replicas of a gradient that differ.

        A mean is the plain model's gradient only among replicas, which their equal weights show them to be.
        """
        try:
            for shards in self._parameter.copies.values():
                read_all(self._weights(shards, Edits()), reader)
        except DamageError:
            if edits.reference is not None:
                return "So do their weights. Check that the ranks started from the same, and the reference is whole."
            return (
                "So do their weights. If they are stages that number their layers from zero, pass the schedule, and "
                f"{flag('like')} with the plain model."
            )
        return (
            "Under no_sync, edit after the last micro-batch of the step. If nothing reduces them, give all of them "
            f"their mean with {flag('replicas', f'{self.name}=mean')}."
        )

    def _weights(self, shards: list[ParameterShard], edits: Edits) -> Tensor:
        """Joins shards into the whole weight."""
        return join(self.name, [Copy(Origin(f"rank {shard.rank}"), shard.weights) for shard in shards], edits)

    def _copies_of_weights(self) -> list[Tensor]:
        """Returns the whole weight of each stage's copy, from any replica."""
        any_replica = Edits(Options().but(replicas=[("*", "first")]))
        return [self._weights(shards, any_replica) for shards in self._parameter.copies.values()]

    def has_weights_of(self, other: "WholeGradient", reader: Reader) -> bool:
        """Says whether the two parameters' weights are equal."""
        return gap_among([self._copies_of_weights()[0], other._copies_of_weights()[0]], reader) is None

    def check_tie(self, edits: Edits, reader: Reader) -> None:
        """Refuses a weight tied across stages whose copies differ, or whose gradients differ and cannot be summed.

        It also works out whether an earlier call has summed them already.
        """
        if len(self.by_copy) == 1:
            return
        names = listed(self._parameter.names)
        if gap := gap_among(self._copies_of_weights(), reader):
            renumbered = f" If they number their layers from zero, pass {flag('like')} with the plain model."
            raise AmbiguityError(
                f"Several stages have {names}, with different weights.{renumbered if edits.reference is None else ''} "
                f"They differ {gap}. If it is a tied weight, its copies have drifted apart: start them equal, sum "
                "their gradients at every step, and let all stages take or skip a step together."
            )
        if not self._summed:
            if gap := gap_among(self.by_copy, reader):
                raise AmbiguityError(
                    f"{names} is tied across stages, and the gradients of its copies differ {gap}. Pass tied='sum' to "
                    "give every copy their sum, which is the plain model's gradient."
                )
        elif all(target.is_edited for target in self._targets if target.tensor.pieces):
            # Each has the whole gradient already, unless they were zeroed in place and a backward pass has followed.
            self._summed = self._copies_differ = gap_among(self.by_copy, reader) is not None
            if self._summed and not all(target.has_stepped for target in self._targets if target.tensor.pieces):
                raise UsageError(
                    f"The gradients of {names} were summed by an earlier call, and have grown since without a step. A "
                    "second sum would count a part twice. Make the call once, after the step's last backward pass, and "
                    "clear gradients with zero_grad(set_to_none=True)."
                )

    def finite_copies(self, reader: Reader) -> list[Held]:
        """Returns the pieces of the stages' copies whose gradients are finite, if the copies are summed."""
        if not self._summed:
            return []
        finite = [is_finite(self._read(copy, reader)) for copy in self.by_copy]
        pieces = [
            piece for of_copy, is_sound in zip(self._pieces, finite, strict=True) if is_sound for piece in of_copy
        ]
        return [source for _, source in pieces if isinstance(source, Held)]

    def _read(self, tensor: Tensor, reader: Reader) -> torch.Tensor:
        whole = torch.empty(self.shape, dtype=torch_dtype(tensor.dtype), device="cpu")
        read_array(reader, tensor, tensor.box, to_host_array(whole))
        return whole

    def read(self, reader: Reader) -> torch.Tensor:
        """Returns the whole gradient on the CPU, summed over tied copies if that was asked for."""
        tensor = self.by_copy[0]
        if self._summed:
            tensor = Tensor.of(self.shape, tensor.dtype, Sum(tuple(self.by_copy), tensor.dtype))
        whole = self._read(tensor, reader)
        # Writing these back would change their bits or their form, so an empty edit must be recognised.
        if not self._copies_differ and any(
            shard.terms > 1 or shard.scale != 1 or shard.is_copy for shard in self._targets
        ):
            self._as_read = whole.clone()
        return whole

    def check_edited(self, value: Any) -> torch.Tensor:
        """Returns what the user made of the gradient, as a dense tensor on the CPU."""
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_meta:
            raise UsageError(
                f"The gradient of {self.name!r} must be a plain tensor with values, and is a {type(value).__name__}. "
                "To take a layer's gradient away, fill it with zeros."
            )
        if tuple(value.shape) != self.shape:
            raise MismatchError(
                f"The gradient of {self.name!r} must have the shape {list(self.shape)}, and has {list(value.shape)}."
            )
        dtype = torch_dtype(self._targets[0].tensor.dtype)
        if not torch.can_cast(value.dtype, dtype):
            raise MismatchError(f"The gradient of {self.name!r} is {dtype}, and got {value.dtype}.")
        return to_host(plain(value).to_dense())

    def write(self, reader: Reader, whole: torch.Tensor) -> None:
        """Writes an edited gradient to every shard, replica and stage."""
        as_read, self._as_read = self._as_read, None
        if as_read is not None and torch.equal(as_bytes(as_read), as_bytes(whole)):  # as bits, so NaN equals itself
            return
        values = of_array(to_host_array(whole), dtype_named(whole.dtype))
        alike: dict[tuple[DType, float, bool], list[Piece]] = {}
        for target in self._targets:
            alike.setdefault((target.tensor.dtype, target.scale, target.term == 0), []).extend(target.tensor.pieces)
        copy_into(reader, self._memory, [(self._as_kept(values, *kind), pieces) for kind, pieces in alike.items()])

    def _as_kept(self, values: Tensor, dtype: DType, scale: float, is_first_term: bool) -> Tensor:
        """Returns an edited gradient as a shard keeps it: in its dtype, and with its loss scale.

        Where ranks have yet to add their terms, the first gets the value and the others zero.
        """
        if not is_first_term:
            return of_array(numpy.broadcast_to(numpy.zeros((), dtype.raw), self.shape), dtype)
        if scale == 1:
            return cast_whole(self.name, values, dtype)
        return Tensor.of(self.shape, dtype, Sum((values,), dtype, factor=scale))

    def _require_everywhere(self) -> None:
        """Refuses a parameter that has a gradient on only some of the ranks that hold it."""
        shards = self._parameter.shards
        if lacking := [shard.rank for shard in shards if not shard.gradient and shard.weights.pieces]:
            having = numbered("rank", (shard.rank for shard in shards if shard.gradient))
            raise RankError(
                f"{self.name!r} has a gradient on {having} and none on {numbered('rank', lacking)}, so its copies "
                "would step apart. Give it one on all of them, as DDP's find_unused_parameters=True does.",
                ranks=lacking,
            )


def is_finite(gradient: torch.Tensor) -> bool:
    return bool(gradient.sum().isfinite()) or bool(gradient.isfinite().all())  # the sum is quicker, but may overflow


def _replicas_differ(ranks: list[int], advice: str, name: str, first: str, other: str, gap: Gap) -> UnshardError:
    return AmbiguityError(
        f"The gradient of {name!r} differs between {first} and {numbered('rank', ranks)}, {gap}. {advice}", ranks=ranks
    )
