"""Reading a pickle that is mostly long runs of like records, with a regular expression in place of their opcodes.

The file passes through a window, and what a run would have put in the memo is made only if the pickle refers to it.
Whatever does not fit raises `Malformed`, and the caller then reads the file in the ordinary way.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from unshard.containers.unpickle import unpickle
from unshard.errors import Malformed
from unshard.storage import File

K = TypeVar("K")
V = TypeVar("V")

# Fragments of patterns, as protocols 4 and 5 spell them.
REFERENCE = rb"(?:h.|j....)"
TEXT = rb"\x8c.[\x00-\x7f]*\x94"
INTEGER = rb"(?:K.|M..|J....|\x8a\x05.....)"
INTEGERS = rb"(?:%b(?:\x85|%b(?:\x86|%b\x87))|\(%b{4,32}t)" % ((INTEGER,) * 4)  # a tuple that is not empty
# A natural number, whose little-endian digits are the group.
DIGITS = rb"(?:[KMJ]|\x8a\x05)((?<=K).|(?<=M)..|(?<=J)...[\x00-\x7f]|(?<=\x05)....[\x00-\x7f])"
NEW = rb"\)\x81\x94\}\x94\("  # after a class: makes an instance, and starts its attributes
BUILT = rb"ub"
CALLED = rb"\x94\x85\x94R\x94"  # after a function and its one argument

_FRAME, _FRAME_HEADER = b"\x95", 9
_AHEAD = 1 << 20  # the window reaches at least so far, which no stretch between two objects is likely to exceed
_MOST_REMEMBERED = 1 << 17


class Window:
    """A pickle's opcodes, without the headers of its frames, which fall in the middle of records."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._read = self._frame_end = 2  # after the protocol's number

    def advance(self, data: bytes, at: int) -> tuple[bytes, int]:
        """Returns the opcodes from `at` on, with enough of those that follow, and where they start."""
        if len(data) - at >= _AHEAD or self._read >= self._file.size:
            return data, at
        start, segments, done = self._read, [data[at:]], 0
        raw = self._file.read(start, min(4 * _AHEAD, self._file.size - start))
        while (header := self._frame_end - start) < len(raw):
            if header + _FRAME_HEADER > len(raw) and start + len(raw) < self._file.size:
                raw = raw[:header]
            elif raw.startswith(_FRAME, header):
                segments.append(raw[done:header])
                done = header + _FRAME_HEADER
                self._frame_end = start + done + int.from_bytes(raw[header + 1 : done], "little")
            else:  # a long string stands outside the frames, and the later headers are left to the unpickler
                self._frame_end = self._file.size
        self._read += len(raw)
        return b"".join([*segments, raw[done:]]), 0


class SparseMemo(dict[int, Any]):
    """An unpickler's memo, in which a run of records takes no room."""

    def __init__(self) -> None:
        self._length = 0
        self._starts: list[int] = []
        self._runs: list[tuple[int, Callable[[int], Any]]] = []

    def append(self, value: Any) -> None:
        self[self._length] = value
        self._length += 1

    def extend(self, _: object) -> NoReturn:
        raise Malformed("it numbers its memo, as protocols before 4 do")

    def skip(self, count: int, recall: Callable[[int], Any]) -> None:
        """Reserves `count` places in the memo without filling them.

        `recall` takes a place among those, and returns its value, or None if it cannot.
        """
        self._starts.append(self._length)
        self._runs.append((count, recall))
        self._length += count

    def __missing__(self, index: int) -> Any:
        if (run := bisect_right(self._starts, index) - 1) >= 0:
            (count, recall), place = self._runs[run], index - self._starts[run]
            if place < count and (value := recall(place)) is not None:
                return value
        raise Malformed("it refers to a value that was not kept")

    def value_of(self, opcodes: bytes) -> Any:
        """Returns what a match of `REFERENCE`, `TEXT` or `INTEGERS` stands for."""
        if opcodes.startswith((b"h", b"j")):
            return self[int.from_bytes(opcodes[1:], "little")]
        if not opcodes.startswith(b"\x8c"):
            return unpickle(opcodes + b".")[0]
        if opcodes[1] != len(opcodes) - 3:
            raise Malformed("a string has another length than it seemed to")
        return opcodes[2:-1].decode("ascii")


class Remembered(dict[K, V]):
    """A function's results. Unlike with `functools.cache`, mapping a column through it costs only the look-ups."""

    def __init__(self, function: Callable[[K], V]) -> None:
        self._function = function

    def __missing__(self, key: K) -> V:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        value = self[key] = self._function(key)
        return value


class Record:
    """The pattern of one kind of record.

    Its classes and the names of its attributes are references to the memo, so the pattern for a file is known only once
    a record has shown which references those are.
    """

    def __init__(self, parts: Sequence[Any], memo: SparseMemo) -> None:
        """Each of `parts` is a pattern in bytes, or else a value that the record refers to."""
        self._parts, self._memo = parts, memo
        self._values = {f"v{number}": item for number, item in enumerate(parts) if not isinstance(item, bytes)}
        self._any = re.compile(self._spelled(lambda name: b"(?P<%b>%b)" % (name.encode(), REFERENCE)), re.DOTALL)

    def learn(self, data: bytes, at: int) -> bytes | None:
        """Returns the pattern with this file's references filled in, if such a record starts at `at`."""
        match = self._any.match(data, at)
        if match and all(self._is(match[name], value) for name, value in self._values.items()):
            return self._spelled(lambda name: re.escape(match[name]))
        return None

    def _is(self, reference: bytes, expected: Any) -> bool:
        value = self._memo.value_of(reference)
        return type(value) is type(expected) and value == expected

    def _spelled(self, reference: Callable[[str], bytes]) -> bytes:
        """Returns the pattern, with what `reference` gives in place of each value that the record refers to."""
        return b"".join(p if isinstance(p, bytes) else reference(f"v{n}") for n, p in enumerate(self._parts))
