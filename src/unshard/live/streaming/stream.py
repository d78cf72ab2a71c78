"""`stream`: each rank that gets the tensors reads them as `gather` does, while the others answer."""

import os
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Unpack
from weakref import WeakKeyDictionary

import torch

from unshard.api.source import Source
from unshard.catalog import Catalog, Tensor
from unshard.catalog.held import HeldCopies
from unshard.edits.configs import Configs
from unshard.edits.parts import take_part
from unshard.edits.settings import Edits, Purpose
from unshard.edits.several import require_one_model
from unshard.engine import Budget, Reader
from unshard.errors import RankError, UsageError
from unshard.live.job.catalog import JobCatalog, Memo, plain_settings
from unshard.live.model.device import has_streams, usable_device
from unshard.live.model.inventory import stages_of
from unshard.live.model.local import torch_dtype
from unshard.live.model.reference import configs_of, edits_with, reference_from
from unshard.live.ranks.team import Team
from unshard.live.saving.gather import catalog_of_model
from unshard.live.streaming.ahead import Ahead
from unshard.live.streaming.batches import read_ahead, read_together
from unshard.live.streaming.weights import Item, Stream, TensorSpec
from unshard.live.transfer.bus import Bus
from unshard.live.transfer.collective import Collective, backend_device
from unshard.live.transfer.memory import RankMemory
from unshard.messages import emit_notices, held_notices, listed, notice, notices_on_success
from unshard.options import Options, StreamOptions, flag
from unshard.storage import Storage, files_closed


def stream(
    model: Any,
    *,
    to: Literal["hf"] | None = None,
    everywhere: bool = False,
    device: Any = "cpu",
    **options: Unpack[StreamOptions],
) -> Stream:
    """Yields the names and whole tensors of a model, one at a time, while the next is on its way.

        for name, tensor in unshard.stream(model, to="hf", dtype="bfloat16"): ...

    For a running model all ranks must call it, and none may change the weights before its own stream has ended. A rank
    that gets no tensors waits in the call until the others have theirs.

    Args:
        model: A running model, as `state_dict` takes it. Or a source, as `convert` takes it, which each rank that makes
            the call reads by itself. A rank that passes None gets the model of the others, in place of rank 0.
        to: With `"hf"`, the names and the layout are those of a Hugging Face folder. By default they are the model's.
        everywhere: Every rank gets the tensors, not only rank 0.
        device: Where the tensors are made. On the model's own, they travel over the job's backend, and all ranks that
            get them must then take them at the same pace.
        **options: The options of `convert` for reading, such as `dtype` and `merge_lora`; and `group`, `timeout` and
            `alone`.

    Returns:
        A generator of `(name, tensor)`, which may be dropped or closed early. Each tensor is the caller's to keep.
        Its `.specs` list the `.name`, `.shape` and `.dtype` of all tensors, on every rank.
    """
    checked = Options(StreamOptions, options)
    with files_closed() as to_close, notices_on_success():
        if _is_source(model):
            items = _from_files(model, to, usable_device(device), checked)
            to_close.clear()  # the stream's end does that
            return items
        return _from_ranks(model, to, everywhere, device, checked)


def _is_source(model: Any) -> bool:
    """Says whether the argument is a path or a list of paths, and not a running model."""
    items = model if isinstance(model, list | tuple) else [model]
    return bool(items) and all(isinstance(item, str | os.PathLike) for item in items)


def _from_files(source: Any, to: str | None, device: torch.device, options: Options) -> Stream:
    origin = Source.of(source, options, reference_from)
    origin = replace(origin, edits=_for_format(origin.edits, to))
    require_one_model(catalog := origin.plain(origin.find()), options.key)
    tensors, bus, ahead = _tensors(take_part(catalog, "model")), Bus([device]), Ahead[Item]()
    reader = Reader(Budget.of(remote=origin.is_remote, waits=has_streams(device)))
    reader.prove(tensors.items())

    def read() -> list[Item]:
        with closing(origin.storage), bus.as_caller():
            return read_ahead(tensors, reader, device, ahead, check_slices=options.check_slices)

    return Stream(_specs(tensors), ahead.start(read))


class _Agreement(NamedTuple):
    """What rank 0 tells all ranks."""

    specs: list[TensorSpec]
    over_backend: bool
    tensors: dict[str, Tensor]  # empty where only rank 0 needs them
    equal_copies: Sequence[HeldCopies]


def _from_ranks(model: Any, to: str | None, everywhere: bool, device: Any, options: Options) -> Stream:
    team = Team.assemble("stream", options, about="everywhere=True" if everywhere else "")
    memory, without_model = RankMemory(team), team.reduce(lambda: model is None, _ranks_without_model)
    clients = range(team.size) if everywhere else without_model or [0]
    history = _History.of(model, options)
    with held_notices() as notices:
        job = _catalog(memory, model, to, options, history, without_model)
        tensors = _tensors(job.catalog) if job else {}
    emit_notices([text for text in notices if text not in history.notices])
    history.notices.update(notices)

    def choose_device() -> tuple[torch.device, bool]:
        """Returns the device for this rank's tensors, and whether this rank can use the job's backend."""
        target = usable_device(device if team.rank in clients else "cpu")
        sender = backend_device(team, [target] if model is None else memory.bus.devices)
        return target, sender is not None and (team.rank not in clients or target.type == sender.type)

    def agree(are_able: list[bool]) -> _Agreement:
        is_needed = job and (all(are_able) or list(clients) != [0])
        return _Agreement(
            _specs(tensors), all(are_able), *((tensors, job.equal_copies) if job and is_needed else ({}, ()))
        )

    chosen, agreed = team.run_and_reduce(choose_device, lambda pair: pair[1], agree)
    target = chosen[0]
    memory.bus.follow([target])
    memory.read_nearest(agreed.equal_copies)
    collective = Collective(memory, clients, agreed.equal_copies) if agreed.over_backend else None
    if team.rank in clients:
        items = _receive(tensors or agreed.tensors, memory, clients, collective, target, options.timeout)
        return Stream(agreed.specs, items)
    if collective:
        read_together(agreed.tensors, collective, target, lambda _: False)
    else:
        memory.run(lambda: None, clients)
    return Stream(agreed.specs, ())


def _ranks_without_model(lack_one: list[bool]) -> list[int]:
    if all(lack_one):
        raise UsageError("No rank passed a model. None is for a rank that only receives another's.")
    return [rank for rank, lacks in enumerate(lack_one) if lacks]


@dataclass
class _History:
    """What the earlier streams of one model have planned, and have said."""

    memo: Memo = field(default_factory=Memo)
    notices: set[str] = field(default_factory=set)

    @staticmethod
    def of(model: Any, options: Options) -> "_History":
        with suppress(UsageError):  # what is no model is refused where all ranks hear of it
            owner = (options.group or torch.distributed.group.WORLD) if model is None else stages_of(model)[0].module
            return _histories.setdefault(owner, _History())
        return _History()


_histories = WeakKeyDictionary[Any, _History]()


def _catalog(
    memory: RankMemory, model: Any, to: str | None, options: Options, history: _History, without_model: list[int]
) -> JobCatalog | None:
    """Returns the job's catalog on rank 0, with another rank's configs if rank 0 has no model."""
    team, documents = memory.team, None
    if 0 in without_model:
        first = min(set(range(team.size)) - set(without_model))
        documents = team.exchange(
            lambda: configs_of(model).source if team.rank == first else None, lambda all_: [all_[first]] * team.size
        )

    def edits() -> Edits:
        for name in ("key", "fill_from"):
            if getattr(options, name) is not None:
                raise UsageError(f"{flag(name)} is for a checkpoint, and this is a running model. Leave it out.")
        configs = configs_of(model) if documents is None else Configs(source=documents)
        return _for_format(edits_with(configs, options, Storage(options.storage_options))[0], to)

    settings = plain_settings(options)
    history.memo.settings = settings and (to, settings, documents)
    return catalog_of_model(memory, model, edits, history.memo)


def _receive(
    tensors: dict[str, Tensor],
    memory: RankMemory,
    clients: Collection[int],
    collective: Collective | None,
    device: torch.device,
    timeout: float,
) -> Generator[Item, None, None]:
    """Starts the thread that reads the tensors for this rank, and returns the generator of them."""
    team, ahead = memory.team, Ahead[Item]()
    patience = timeout if team.size > 1 else None

    def read_own() -> list[Item]:
        with _naming_the_idle(team, timeout):
            return read_ahead(tensors, memory.reader(), device, ahead, patience)

    def wants_more(items: list[Item]) -> bool:
        with _naming_the_idle(team, timeout):
            return (not items or ahead.offer(items, patience)) and ahead.wait_for_demand(patience)

    def read() -> list[Item]:
        with memory.bus.as_caller():
            if collective:
                return read_together(tensors, collective, device, wants_more)
            return memory.run(read_own, clients)

    overtaken = UsageError("This stream was ended by a later collective call. Read it to its end before making one.")
    items = ahead.start(read)
    team.end_before_next_call(lambda: ahead.stop(overtaken))
    return items


@contextmanager
def _naming_the_idle(team: Team, seconds: float) -> Iterator[None]:
    """Turns a timeout in waiting for the consumer into an error that names this rank."""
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
    """Returns the tensors to stream, and mentions the model's entries that are no tensors."""
    if catalog.model_values:
        notice(f"Left out of the stream, since they are no tensors: {listed(catalog.model_values, 3)}.")
    return {name: tensor for name, tensor in catalog.model.items() if name not in catalog.omitted}


def _specs(tensors: dict[str, Tensor]) -> list[TensorSpec]:
    return [TensorSpec(name, tensor.shape, torch_dtype(tensor.dtype)) for name, tensor in tensors.items()]
