"""On rank 0: one parameter's whole gradient out of the ranks' shares, and back into them."""

from collections.abc import Iterable
from typing import Any

import torch

from unshard.catalog import Held, Piece, Shape, Tensor
from unshard.catalog.coverage import Prover
from unshard.catalog.dtypes import DTYPES
from unshard.edits.options import Edits
from unshard.errors import UnshardError
from unshard.live.gradients.parameters import Parameter
from unshard.live.gradients.shares import Share, Shares
from unshard.live.model.local import as_bytes, plain
from unshard.messages import listed, numbered

Copies = list[Share]  # of the same elements


class Layer:
    def __init__(self, parameter: Parameter, shares: Shares, sum_tied: bool) -> None:
        self.name, self.shape = parameter.names[0], parameter.entries[0].shape
        self._parameter, self._shares = parameter, shares
        self._summed = sum_tied and len(parameter.stages) > 1
        self._require_everywhere()
        self._targets = [entry.gradient for entry in parameter.entries if entry.gradient]
        # For each stage, what to read. Copies that `settle` leaves together are averaged.
        self._sources = [_by_place(e.gradient for e in entries if e.gradient) for entries in parameter.stages.values()]
        self._as_read: torch.Tensor | None = None
        self._copies_differ = self._summed
        for sources in self._sources:
            self._require_complete([copies[0] for copies in sources])

    @property
    def replicated(self) -> list[Share]:
        return [share for stage in self._sources for copies in stage if len(copies) > 1 for share in copies]

    def settle(self, fingerprints: list[dict[int, int]], edits: Edits) -> None:
        """Chooses among replicas."""
        choice = edits.replica_choice(*self._parameter.names)
        for copies in (copies for stage in self._sources for copies in stage if len(copies) > 1):
            prints = [fingerprints[share.rank][share.key] for share in copies]
            others = [share for share, crc in zip(copies, prints, strict=True) if crc != prints[0]]
            if others and choice is None:
                raise UnshardError(
                    f"The gradient of {self.name!r} differs between {self._where(copies[:1])} and "
                    f"{self._where(others)}. Under no_sync, edit after the last micro-batch of the step. If these are "
                    "stages that number their layers from zero, pass the schedule, and --like with the plain model. To "
                    f"give all of them one gradient, pass --replicas '{self.name}=mean' (or first, or last)."
                )
            self._copies_differ |= bool(others)
            copies[:] = {"mean": copies, "last": copies[-1:]}.get(choice if others and choice else "", copies[:1])

    def check_tie(self) -> None:
        if len(self._sources) == 1:
            return
        weights = (_by_place(entry.weights for entry in entries) for entries in self._parameter.stages.values())
        if not _all_equal(self._joined([copies[:1] for copies in stage]) for stage in weights):
            raise UnshardError(
                f"Several stages have {listed(self._parameter.names)}, with different weights. If they number their "
                "layers from zero, pass --like with the plain model. If it is a tied weight, its copies have drifted "
                "apart: start them equal, and pass tied='sum' at every step."
            )
        if not self._summed and not _all_equal(map(self._joined, self._sources)):
            raise UnshardError(
                f"{listed(self._parameter.names)} is tied across stages, and the gradients of its copies differ. Pass "
                "tied='sum' to give every copy their sum, which is the plain model's gradient."
            )

    def read(self) -> torch.Tensor:
        whole = self._joined(self._sources[0])
        for sources in self._sources[1:] if self._summed else ():
            whole += self._joined(sources)
        # Writing these back would change their bits or their form, so an empty edit must be recognised.
        if not self._copies_differ and any(s.terms > 1 or s.scale != 1 or s.is_copy for s in self._targets):
            self._as_read = whole.clone()
        return whole

    def checked(self, value: Any) -> torch.Tensor:
        """What the user made of the gradient, as a dense tensor on the CPU."""
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_meta:
            raise UnshardError(
                f"The gradient of {self.name!r} must be a plain tensor with values, and is a {type(value).__name__}. "
                "To take a layer's gradient away, fill it with zeros."
            )
        if tuple(value.shape) != self.shape:
            raise UnshardError(
                f"The gradient of {self.name!r} must have the shape {list(self.shape)}, and has {list(value.shape)}."
            )
        if not torch.can_cast(value.dtype, self._targets[0].dtype):
            raise UnshardError(f"The gradient of {self.name!r} is {self._targets[0].dtype}, and got {value.dtype}.")
        return plain(value).to("cpu").to_dense()

    def write(self, whole: torch.Tensor) -> None:
        as_read, self._as_read = self._as_read, None
        if as_read is not None and _all_equal([as_read, whole]):
            return
        for copies in _by_place(self._targets):
            flat = _cut(whole, copies[0])
            for share in copies:
                self._shares.write(share, flat)

    def _joined(self, sources: list[Copies]) -> torch.Tensor:
        first = sources[0][0]
        adds = first.terms > 1 or first.scale != 1 or any(len(copies) > 1 for copies in sources)
        dtype = torch.promote_types(first.dtype, torch.float32) if adds else first.dtype
        whole = torch.zeros(self.shape, dtype=dtype, device="cpu")
        for copies in sources:
            for share in copies:
                for box, values in self._shares.read(share):
                    if adds:
                        whole[box.slices] += values.to(dtype) / (share.scale * len(copies))
                    else:
                        whole[box.slices] = values
        # Without its loss scale, a gradient may be too small for its own dtype.
        return whole.to(first.dtype) if first.scale == 1 else whole

    def _require_everywhere(self) -> None:
        entries = self._parameter.entries
        if lacking := [entry.weights for entry in entries if not entry.gradient and entry.weights.boxes]:
            having = [entry.gradient for entry in entries if entry.gradient]
            raise UnshardError(
                f"{self.name!r} has a gradient on {self._where(having)} and none on {self._where(lacking)}, so its "
                "copies would step apart. Give it one on all of them, as DDP's find_unused_parameters=True does, or "
                "leave it out with --exclude."
            )

    def _require_complete(self, shares: list[Share]) -> None:
        for term in range(max((share.terms for share in shares), default=1)):
            tensor = _outline(self.shape, [share for share in shares if share.term == term])
            if tensor.is_partial:
                raise UnshardError(
                    f"The ranks that called have only a part of {self.name!r}. Call it on all ranks that share it."
                )
            Prover().prove(self.name, tensor)

    def _where(self, shares: Iterable[Share]) -> str:
        return numbered("rank", (self._shares.team.ranks[share.rank] for share in shares))


def _by_place(shares: Iterable[Share]) -> list[Copies]:
    places: dict[object, Copies] = {}
    for share in shares:
        places.setdefault((share.term, share.boxes, share.dtype, share.scale), []).append(share)
    return list(places.values())


def _outline(shape: Shape, shares: list[Share]) -> Tensor:
    pieces = [Piece(box, Held(share.rank, share.key)) for share in shares for box in share.boxes]
    return Tensor(shape, DTYPES["uint8"], pieces)


def _cut(whole: torch.Tensor, share: Share) -> torch.Tensor:
    """Of a sum, the first term gets all."""
    flat = share.empty()
    if share.term:
        return flat.zero_()
    for box, target in share.regions(flat):
        values = whole[box.slices]
        target.copy_(values if share.scale == 1 else values * share.scale)
    return flat


def _all_equal(tensors: Iterable[torch.Tensor]) -> bool:
    """Bit for bit, so that NaN equals itself."""
    rest = (as_bytes(tensor.resolve_conj().resolve_neg().contiguous()) for tensor in tensors)
    first = next(rest)
    return all(torch.equal(first, other) for other in rest)
