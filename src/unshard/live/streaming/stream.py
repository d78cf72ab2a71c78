"""`stream`: each rank that gets the tensors reads them as `gather` does, while the others answer."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, Literal, Unpack

import numpy
import torch

from unshard.api.source import Source
from unshard.catalog import Catalog, Tensor
from unshard.catalog.held import HeldCopies
from unshard.edits.parts import take_part
from unshard.edits.settings import Edits, Purpose
from unshard.edits.several import require_one_model
from unshard.engine import Budget, Reader
from unshard.engine.plan import batched
from unshard.errors import RankError, UsageError
from unshard.live.model.device import has_streams, usable_device
from unshard.live.model.local import torch_dtype, whole
from unshard.live.model.reference import edits_of_job, reference_from
from unshard.live.ranks.team import Team
from unshard.live.saving.gather import catalog_of_model
from unshard.live.streaming.ahead import Ahead
from unshard.live.transfer.bus import Bus
from unshard.live.transfer.collective import Collective, backend_device
from unshard.live.transfer.fill import fill
from unshard.live.transfer.memory import BLOCK, RankMemory
from unshard.live.transfer.on_device import BATCH
from unshard.messages import listed, notice, notices_on_success
from unshard.options import Options, StreamOptions, flag
from unshard.storage import Storage, files_closed

Item = tuple[str, torch.Tensor]


def stream(
    model: Any,
    *,
    to: Literal["hf"] | None = None,
    everywhere: bool = False,
    device: Any = "cpu",
    **options: Unpack[StreamOptions],
) -> Generator[Item, None, None]:
    """Gives the names and whole tensors of a model, one at a time, while the next is on its way.

        for name, tensor in unshard.stream(model, to="hf", dtype="bfloat16"): ...

    For a running model all ranks must call it, and none may change the weights before its own stream has ended. A rank
    that gets no tensors waits in the call until the others have theirs.

    Args:
        model: A running model, as `state_dict` takes it. Or a source, as `convert` takes it, which each rank that makes
            the call reads by itself.
        to: With `"hf"`, the names and the layout are those of a Hugging Face folder. By default they are the model's.
        everywhere: Every rank gets the tensors, not only rank 0.
        device: Where the tensors are made. On the model's own, they travel over the job's backend, and all ranks that
            get them must then take them in step.
        **options: `convert`'s for reading, such as `dtype` and `merge_lora`; and `group`, `timeout` and `alone`.

    Returns:
        A generator of `(name, tensor)`, which may be dropped or closed early. Each tensor is the caller's to keep.
    """
    checked = Options(StreamOptions, options)
    with files_closed() as to_close, notices_on_success():
        if _is_source(model):
            items = _from_files(model, to, usable_device(device), checked)
            to_close.clear()  # the stream's end does that
            return items
        return _from_ranks(model, to, everywhere, device, checked)


def _is_source(model: Any) -> bool:
    parts = model if isinstance(model, list | tuple) else [model]
    return bool(parts) and all(isinstance(part, str | os.PathLike) for part in parts)


def _from_files(source: Any, to: str | None, device: torch.device, options: Options) -> Generator[Item, None, None]:
    origin = Source.of(source, options, reference_from)
    origin = replace(origin, edits=_for_format(origin.edits, to))
    require_one_model(catalog := origin.plain(origin.find()), options.key)
    tensors = _tensors(take_part(catalog, "model"))
    reader, bus, ahead = (
        Reader(Budget.of(remote=origin.is_remote, waits=has_streams(device))),
        Bus([device]),
        Ahead[Item](),
    )
    reader.prove(tensors.items())

    def read() -> list[Item]:
        with closing(origin.storage), bus.as_caller():
            return _read(tensors, reader, device, ahead, check_slices=options.check_slices)

    return ahead.start(read)


def _from_ranks(
    model: Any, to: str | None, everywhere: bool, device: Any, options: Options
) -> Generator[Item, None, None]:
    team = Team.assemble("stream", options, about="everywhere=True" if everywhere else "")
    memory, clients, ahead = RankMemory(team), range(team.size if everywhere else 1), Ahead[Item]()

    def edits() -> Edits:
        for name in ("key", "fill_from"):
            if getattr(options, name) is not None:
                raise UsageError(f"{flag(name)} is for a checkpoint, and this is a running model. Leave it out.")
        return _for_format(edits_of_job(model, options, Storage(options.storage_options))[0], to)

    job = catalog_of_model(memory, model, edits)
    own = _tensors(job.catalog) if job else {}

    def choose_device() -> tuple[torch.device, bool]:
        """Says also whether this rank's part could go over the job's backend."""
        target, sender = (
            usable_device(device if team.rank in clients else "cpu"),
            backend_device(team, memory.bus.devices),
        )
        return target, sender is not None and (team.rank not in clients or target.type == sender.type)

    def share(are_able: list[bool]) -> tuple[bool, tuple[dict[str, Tensor], Sequence[HeldCopies]]]:
        return all(are_able), (own, job.equal_copies) if job and (everywhere or all(are_able)) else ({}, ())

    (target, _), (over_backend, (tensors, equal_copies)) = team.step_and_reduce(choose_device, itemgetter(1), share)
    tensors, patience = own or tensors, options.timeout if team.size > 1 else None
    collective = Collective(memory, clients, equal_copies) if over_backend else None
    if team.rank not in clients:
        _read_together(tensors, collective, target, lambda _: False) if collective else memory.step(lambda: None)
        return (item for item in list[Item]())
    memory.bus.follow([target])
    memory.read_nearest(equal_copies)

    def read_own() -> list[Item]:
        with _naming_the_idle(team, options.timeout):
            return _read(tensors, memory.reader(), target, ahead, patience)

    def wants_more(items: list[Item]) -> bool:
        with _naming_the_idle(team, options.timeout):
            return (not items or ahead.offer(items, patience)) and ahead.wait_for_demand(patience)

    def read() -> list[Item]:
        with memory.bus.as_caller():
            return (
                _read_together(tensors, collective, target, wants_more)
                if collective
                else memory.step(read_own, clients)
            )

    overtaken = UsageError("This stream was ended by a later collective call. Read it to its end before making one.")
    items = ahead.start(read)
    team.end_before_next_call(lambda: ahead.stop(overtaken))
    return items


@contextmanager
def _naming_the_idle(team: Team, seconds: float) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise RankError(
            f"No tensor was taken from the stream for {seconds:g} s, while the other ranks waited. Read it to its end, "
            f"close it, or raise {flag('timeout')}.",
            ranks=[team.ranks[team.rank]],
        ) from None


def _for_format(edits: Edits, to: str | None) -> Edits:
    if to not in (None, "hf"):
        raise UsageError(f"A stream has the model's own layout, or with {flag('to', 'hf')} a folder's. Got {to!r}.")
    return edits.towards(Purpose.HF) if to else edits


def _tensors(catalog: Catalog) -> dict[str, Tensor]:
    if catalog.model_values:
        notice(f"Left out of the stream, since they are no tensors: {listed(catalog.model_values, 3)}.")
    return {name: tensor for name, tensor in catalog.model.items() if name not in catalog.omitted}


def _read(
    tensors: dict[str, Tensor],
    reader: Reader,
    device: torch.device,
    ahead: Ahead[Item],
    patience: float | None = None,
    *,
    check_slices: bool = True,
) -> list[Item]:
    """Offers all but the last tensors, which it returns. Who has those knows that no rank still reads its weights."""
    items: list[Item] = []
    for names in _batches(tensors, device):
        if items and not ahead.offer(items, patience):
            return []
        items = [(name, _empty_like(tensors[name], device)) for name in names]
        fill([(name, tensors[name], whole(tensor)) for name, tensor in items], reader)
        reader.complete(None if check_slices else 0)
    reader.finish(0)
    return items


def _read_together(
    tensors: dict[str, Tensor], collective: Collective, device: torch.device, wants_more: Callable[[list[Item]], bool]
) -> list[Item]:
    """Works like `_read`, on all ranks. `wants_more` hands over a batch, and waits until the next is asked for.

    Nothing is read ahead, so the collectives keep their order with those that the consumer starts on the same group.
    """
    items: list[Item] = []

    def next_batch(names: list[str]) -> list[Item]:
        return [(name, _empty_like(tensors[name], device)) for name in names] if wants_more(items) else []

    for names in batched(tensors, lambda name: tensors[name].nbytes, BATCH):
        items, is_wanted = collective.memory.team.step_and_reduce(partial(next_batch, names), bool, any)
        if not is_wanted:
            break
        collective.fill([(name, tensors[name]) for name in names], [tensor for _, tensor in items] or None)
    return items


def _empty_like(tensor: Tensor, device: torch.device) -> torch.Tensor:
    dtype = torch_dtype(tensor.dtype)
    if device.type != "cpu" or tensor.nbytes < BLOCK:
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    # Unlike torch, numpy asks for huge pages. Touching small ones costs more than the transfer.
    return torch.from_numpy(numpy.empty(tensor.shape, tensor.dtype.raw).view("u1")).view(dtype).detach()


def _batches(tensors: dict[str, Tensor], device: torch.device) -> Iterator[list[str]]:
    return batched(tensors, lambda name: tensors[name].nbytes, BATCH if has_streams(device) else BLOCK)
