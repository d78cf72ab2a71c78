"""Unpickling DCP's metadata, nearly all of which is two kinds of record: a chunk's box, and a chunk's place.

Runs of those are taken in bulk, and make no objects. All else, such as the first record of each kind, goes through the
unpickler as usual. So a release of torch that spells its records differently is still read, only more slowly.
"""

import re
from array import array
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, repeat
from operator import itemgetter
from typing import Any, Literal

from unshard import limits
from unshard.catalog import Shape
from unshard.containers.pickle_runs import (
    BUILT,
    CALLED,
    DIGITS,
    INTEGER,
    INTEGERS,
    NEW,
    REFERENCE,
    TEXT,
    Record,
    Remembered,
    SparseMemo,
    Window,
)
from unshard.containers.unpickle import Global, Instance, fields_of, unpickle
from unshard.errors import Malformed
from unshard.formats.dcp.places import Places
from unshard.schema import expect
from unshard.storage import File

_CHUNK = Global("torch.distributed.checkpoint.metadata", "ChunkStorageMetadata")
_INDEX = Global("torch.distributed.checkpoint.metadata", "MetadataIndex")
_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")
_SIZE = (Global("torch", "Size"), b"(%b)" % INTEGERS, CALLED)
_BOX = (_CHUNK, NEW, "offsets", *_SIZE, "sizes", *_SIZE, BUILT)
_PLACE = (
    *(_INDEX, NEW, "fqn", b"(%b|%b)" % (TEXT, REFERENCE), "index", b"(?:%b|N)" % INTEGER, "offset", *_SIZE, BUILT),
    *(_INFO, NEW, "relative_path", b"(%b)" % REFERENCE, "offset", DIGITS, "length", DIGITS, BUILT),
)
# What a record adds to the memo. A place adds one more where it spells its key out, which the key's first byte tells.
_BOX_MEMO, _OFFSETS_AT, _SIZES_AT = 8, 4, 7
_PLACE_MEMO, _KEY_AT = 7, 2
_MEMO_BY_OPCODE = bytes(_PLACE_MEMO + 1 if code == 0x8C else _PLACE_MEMO for code in range(256))
_RUN_BYTES = 64 << 10
_LITTLE_ENDIAN: "repeat[Literal['little']]" = repeat("little")


@dataclass(eq=False, slots=True)
class Boxes:
    """Stands for some items of a list of chunks. Layers that are cut alike share one."""

    extents: list[tuple[Shape, Shape]]  # the offsets and the sizes of each

    def recall(self, place: int) -> Any:
        """Returns what the pickle's memo would hold at this place, counted from the start of these boxes."""
        offsets, sizes = self.extents[place // _BOX_MEMO]
        chunk = Instance(_CHUNK, state={"offsets": offsets, "sizes": sizes})
        return {0: chunk, _OFFSETS_AT: offsets, _SIZES_AT: sizes}.get(place % _BOX_MEMO)


def unpickle_metadata(file: File) -> tuple[Any, Places]:
    """Returns the metadata, and the places that were taken out of its `storage_data`."""
    if file.size <= limits.METADATA_BYTES and file.read(0, min(file.size, 2)) in (b"\x80\x04", b"\x80\x05"):
        with suppress(Malformed):
            return unpickle_in_bulk(file)
    return unpickle(file.read_all())[0], Places()


def unpickle_in_bulk(file: File) -> tuple[Any, Places]:
    """Does the work of `unpickle_metadata` by the fast path, and raises `Malformed` where that does not apply."""
    runs = _Runs(file)
    try:
        metadata = unpickle(runs.window.advance(b"", 0)[0], memo=runs.memo, shortcut=runs.take)[0]
    finally:
        runs.memo.clear()
    stored = fields_of(metadata, {"storage_data": dict})["storage_data"]
    for marker in runs.markers:
        if stored.pop(marker, None) is not marker:
            raise Malformed("places stand elsewhere than in storage_data")
    return metadata, runs.places


class _Runs:
    """The unpickler's shortcut, which takes runs of like records at once."""

    def __init__(self, file: File) -> None:
        self.window = Window(file)
        self.memo = memo = SparseMemo()
        self.places = places = Places()
        self.markers: list[Instance] = []  # each stands for a run of places, as a key and as its value
        self._box, self._place = Record(_BOX, memo), Record(_PLACE, memo)
        self._box_pattern: re.Pattern[bytes] | None = None
        self._place_pattern: re.Pattern[bytes] | None = None
        self._shapes = Remembered(memo.value_of)
        self._boxes: dict[bytes, Boxes] = {}
        self._keys = Remembered[bytes, int](lambda text: places.key_numbers[expect(memo.value_of(text), str)])
        self._files = Remembered[bytes, int](lambda text: places.file_numbers[expect(memo.value_of(text), str)])
        self._corners = Remembered[bytes, int](lambda text: places.corner_numbers[memo.value_of(text)])

    def take(self, data: bytes, at: int, stack: list[Any]) -> tuple[bytes, int]:
        """Takes all runs that start at `at`, and returns the data and the position at which unpickling goes on."""
        while True:
            data, at = self.window.advance(data, at)
            size = self._take_boxes(data, at, stack) or self._take_places(data, at, stack)
            if not size:
                return data, at
            at += size

    def _take_boxes(self, data: bytes, at: int, stack: list[Any]) -> int:
        """Pushes one `Boxes` for a run of box records. Returns the number of bytes taken, 0 if there is no run."""
        if self._box_pattern is None:
            if (pattern := self._box.learn(data, at)) is None:
                return 0
            self._box_pattern, self._one_box = re.compile(b"(?s:%b){1,1000}" % pattern), re.compile(pattern, re.DOTALL)
        if (match := self._box_pattern.match(data, at)) is None:
            return 0
        if (boxes := self._boxes.get(run := match[0])) is None:
            extents = [(self._shapes[offsets], self._shapes[sizes]) for offsets, sizes in self._one_box.findall(run)]
            boxes = self._boxes[run] = Boxes(extents)
        self.memo.skip(_BOX_MEMO * len(boxes.extents), boxes.recall)
        stack.append(boxes)
        return len(run)

    def _take_places(self, data: bytes, at: int, stack: list[Any]) -> int:
        """Adds a run of place records to `places`. Returns the number of bytes taken, 0 if there is no run."""
        if self._place_pattern is None:
            if (pattern := self._place.learn(data, at)) is None:
                return 0
            # The first thing that is no record takes all the rest, so that the records follow each other.
            self._place_pattern, self._places = re.compile(pattern, re.DOTALL), re.compile(b"(?s)%b|(.+)" % pattern)
        end = min(at + _RUN_BYTES, len(data))
        if not self._place_pattern.match(data, at, end):
            return 0
        records, places = self._places.findall(data, at, end), self.places
        rest = records.pop()[-1] if records[-1][-1] else b""
        keys, corners, files, starts, sizes, _ = zip(*records, strict=True)
        counts = bytes(map(itemgetter(0), keys)).translate(_MEMO_BY_OPCODE)
        self.memo.skip(sum(counts), partial(_recall_key, places, len(places.keys), counts))
        places.keys.extend(map(self._keys.__getitem__, keys))  # one by one, since a key may refer to an earlier one
        places.corners += array("I", map(self._corners.__getitem__, corners))
        places.files += array("I", map(self._files.__getitem__, files))
        places.starts += array("q", map(int.from_bytes, starts, _LITTLE_ENDIAN))
        places.sizes += array("q", map(int.from_bytes, sizes, _LITTLE_ENDIAN))
        self.markers.append(marker := Instance(_INDEX))
        stack += (marker, marker)
        return end - at - len(rest)


def _recall_key(places: Places, first_row: int, counts: bytes, place: int) -> str | None:
    """Returns the key that the pickle's memo would hold at this place in a run of places, or None.

    A rank with several chunks of one tensor spells its key out only once.
    """
    slots = list(accumulate(counts[:-1], initial=_KEY_AT))
    record = bisect_left(slots, place)
    if place not in slots[record : record + 1] or counts[record] == _PLACE_MEMO:
        return None
    keys = places.keys[first_row + record : first_row + record + 1]
    return places.key_numbers.listed[keys[0]] if keys else None
