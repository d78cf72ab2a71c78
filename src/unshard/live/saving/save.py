"""`save`: check the request, plan it on rank 0, take a snapshot if training is to go on, and write."""

from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, Literal, Unpack, overload

from unshard.catalog.collector import collector_paused
from unshard.live.ranks.team import Team, last_name
from unshard.live.saving import background as saves_in_background
from unshard.live.saving.planning import plan_save
from unshard.live.saving.request import Arguments, State, checked_request
from unshard.live.saving.reservation import Reservation
from unshard.live.saving.writing import Writer
from unshard.live.transfer.memory import RankMemory
from unshard.messages import listed, notices_on_success
from unshard.options import Options, PathLike, SaveOptions
from unshard.runs.retention import Keep
from unshard.storage import Storage, files_closed


@overload
def save(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    extra: State = None,
    per_rank: State = None,
    keep: int | Keep | None = None,
    background: Literal[True, "overlap"],
    trainable_only: bool = False,
    **options: Unpack[SaveOptions],
) -> Future[None]: ...
@overload
def save(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    extra: State = None,
    per_rank: State = None,
    keep: int | Keep | None = None,
    background: Literal[False] = False,
    trainable_only: bool = False,
    **options: Unpack[SaveOptions],
) -> None: ...
@overload
def save(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    extra: State = None,
    per_rank: State = None,
    keep: int | Keep | None = None,
    background: bool | Literal["overlap"],
    trainable_only: bool = False,
    **options: Unpack[SaveOptions],
) -> Future[None] | None: ...
@files_closed()
def save(
    path: PathLike,
    model: Any,
    optimizer: Any = None,
    *,
    extra: State = None,
    per_rank: State = None,
    keep: int | Keep | None = None,
    background: bool | Literal["overlap"] = False,
    trainable_only: bool = False,
    **options: Unpack[SaveOptions],
) -> Future[None] | None:
    """Saves a running model and its training state, atomically. All ranks must call it.

        unshard.save("run/step-2000", model, optimizer, extra={"step": 2000}, keep=3)

    Args:
        path: A path or a URL. With `.safetensors` or `.pt` it is a plain file, which rank 0 streams. Anything else is
            a sharded folder, which all ranks write, unless `to` names another format.
        model: A module in any wrappers, a pipeline stage or a list of them, a schedule, or a DeepSpeed engine.
            Or a dict of several such, by name.
        optimizer: One optimizer or a list of them.
        extra: Further state, as rank 0 has it: plain values, tensors, and objects with a `state_dict`.
        per_rank: Like `extra`, for state of which each rank has its own.
        keep: After the commit, only this many checkpoints of the same series stay, or those that a `Keep` names.
        background: Return once a snapshot is in host memory, and write it while training goes on. With
            `"overlap"`, return before that: the next step of an optimizer waits for the snapshot.
        trainable_only: Save only the parameters that require gradients, the buffers, and all of a PEFT adapter.
        **options: The options of `convert` for writing, names and dtypes; and `group`, `timeout` and `alone`.

    Returns:
        With `background`, a future whose `result()` waits for the commit and raises any failure. Otherwise None.
    """
    checked = Options(SaveOptions, options)
    saves_in_background.join()
    team = Team.assemble("save", checked, about=_about(path, model, background), background=bool(background))
    arguments = Arguments(path, model, optimizer, extra, per_rank, keep, background, trainable_only, checked)
    memory, storage = RankMemory(team), Storage(checked.storage_options)

    with ExitStack() as on_failure:
        on_failure.callback(storage.close)
        with notices_on_success(), collector_paused():
            request = team.run(lambda: checked_request(arguments, memory, storage))
            reservation = Reservation(request.destination, request.placing)
            on_failure.callback(reservation.release)
            plan = plan_save(request, memory, storage, reservation)
            writer = team.run(lambda: Writer(request, plan, memory, storage, reservation))
        future = saves_in_background.start(writer.write, writer.snapshot()) if background else None
        on_failure.pop_all()  # from here on, the writer cleans up
    if future is None:
        writer.write()
    return future


def _about(path: PathLike, model: Any, background: object) -> str:
    """Returns what all ranks must agree on."""
    models = f" of {listed(model, 100)}" if isinstance(model, Mapping) else ""
    return last_name(path) + models + (", overlapped" if background == "overlap" else "")
