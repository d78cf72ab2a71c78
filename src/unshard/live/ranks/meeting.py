"""Waiting for all ranks to call a verb, through the process group's store, so that absentees can be named.

Calls are numbered in the store and not on each rank, so a rank that missed one is not out of step for good. A call's
verdict is set once, by the last rank to arrive or the first to give up, so all ranks that came agree on it.
"""

import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from unshard.errors import UnshardError
from unshard.messages import numbered


class Arrival(NamedTuple):
    number: int
    reconnect: bool  # some rank has no working connections


def arrive(store: Any, ranks: Sequence[int], rank: int, verb: str, timeout: float, *, connected: bool) -> Arrival:
    """`ranks` are the global ranks of the group, and `rank` is this one's place among them."""
    try:
        number, verdict = _await_verdict(store, len(ranks), rank, timeout, connected)
    except RuntimeError as error:
        raise UnshardError(
            f"unshard.{verb} lost the job's store, which rank 0 or its launcher hosts, so rank 0 has probably ended. "
            "See its log."
        ) from error
    if verdict["absent"] is not None:
        absent = numbered("rank", (ranks[index] for index in verdict["absent"])) if verdict["absent"] else "a rank"
        raise UnshardError(
            f"unshard.{verb} waited {timeout:g} s, and {absent} did not call it. All ranks must; to call it on one "
            "rank only, pass alone=True. If they are only slow, raise timeout=."
        )
    return Arrival(number, verdict["reconnect"])


def _await_verdict(store: Any, size: int, rank: int, timeout: float, connected: bool) -> tuple[int, dict[str, Any]]:
    number = int(store.compare_set("call", "", "0"))

    def decide(absent: list[int] | None) -> None:
        store.compare_set("call", str(number), str(number + 1))
        verdict = {"absent": absent, "reconnect": store.check([f"{number}/reconnect"])}
        store.compare_set(f"{number}/verdict", "", json.dumps(verdict))

    if not connected:
        store.set(f"{number}/reconnect", "")
    store.set(f"{number}/rank/{rank}", "")
    if store.add(f"{number}/count", 1) == size:
        decide(None)
        for key in ("count", "verdict", "reconnect"):
            store.delete_key(f"{number - 1}/{key}")
    started = time.monotonic()
    while not store.check([f"{number}/verdict"]):
        waited = time.monotonic() - started
        if waited > timeout:
            decide([other for other in range(size) if not store.check([f"{number}/rank/{other}"])])
        else:
            time.sleep(min(0.0002 + waited / 20, 0.2))
    verdict = json.loads(store.get(f"{number}/verdict"))
    store.delete_key(f"{number}/rank/{rank}")
    return number, verdict
