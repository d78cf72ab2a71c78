"""Which step a checkpoint says it is of, and that all of its parts say the same."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from unshard.catalog import Catalog
from unshard.catalog.values import Unread
from unshard.errors import DamageError
from unshard.formats.base import Request
from unshard.options import flag
from unshard.runs.names import read_name
from unshard.runs.words import Meaning, words_for
from unshard.storage import Location

_OF_ONE_RANK = re.compile(r"(?i)loader|sampler|data|rng")  # ranks may well count differently in these


def find_step(extra: dict[Any, Any]) -> int | None:
    return _find_count(extra, words_for(Meaning.ENTRY))


def find_epoch(extra: dict[Any, Any]) -> int | None:
    return _find_count(extra, ["epoch"])


def require_one_step(parts: Sequence[Catalog], request: Request) -> None:
    """Refuses parts that record different steps, as when a job was killed while each rank overwrote its file."""
    shared = [{key: v for key, v in part.extra.items() if not _OF_ONE_RANK.search(str(key))} for part in parts]
    for key in (*words_for(Meaning.ENTRY), "epoch") if len(parts) > 1 else ():
        counts = {part.origin.label: _find_count(extra, [key]) for part, extra in zip(parts, shared, strict=True)}
        if len(known := {label: count for label, count in counts.items() if count is not None}) > 1:
            refuse_mixed_steps(repr(key), known, request)
            return


def require_named_for_one_step(sources: Sequence[Location], request: Request) -> None:
    """Refuses sources whose names, or whose folders' names, give different steps."""
    for names in ([source.name for source in sources], [source.parent.name for source in sources]):
        readings = dict(zip(map(str, sources), map(read_name, names), strict=True))
        steps = {label: name.step for label, name in readings.items() if name.steps and name.step is not None}
        refuse_mixed_steps("the step in the path", steps, request)


def refuse_mixed_steps(what: str, counts: Mapping[str, int], request: Request) -> None:
    """Refuses if the parts, which `counts` has by their labels, differ in `what`."""
    if len(set(counts.values())) > 1 and "mixed_steps" not in request.passed:
        low, high = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
        request.refuse(
            DamageError(
                f"The parts are not of one step: {what} is {counts[low]} in {low} and {counts[high]} in {high}. "
                "Together they are a model that never existed, so give the parts of one step. If they were trained "
                f"apart, pass {flag('mixed_steps')}."
            )
        )


def _find_count(extra: dict[Any, Any], keys: Iterable[str]) -> int | None:
    """Returns the first integer under one of `keys`, in `extra` or in a dict directly inside it."""
    for holder in (extra, *(value for value in extra.values() if isinstance(value, dict))):
        for key in keys:
            value = holder.get(key)
            with suppress(DamageError):  # which is reported where the value itself is wanted
                if type(value := value.read() if isinstance(value, Unread) else value) is int:
                    return value
    return None
