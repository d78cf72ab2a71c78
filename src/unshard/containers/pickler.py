"""Writing pickles that name torch's classes without importing them, in the opcodes that `weights_only` accepts."""

import struct
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from unshard.containers.unpickle import Global


class Call(NamedTuple):
    """A value that the unpickler makes by calling `maker` with `args`."""

    maker: Global
    args: tuple[Any, ...] = ()


class New(NamedTuple):
    """An object that is made without its `__init__`, and then given its state."""

    kind: Global
    state: Any


class Persistent(NamedTuple):
    """A persistent id, by which a torch pickle refers to a storage."""

    key: Any


class Pairs(NamedTuple):
    """A dict whose keys cannot be hashed here."""

    pairs: list[tuple[Any, Any]]


def pickled(value: Any, convert: Callable[[Any], Any] | None = None) -> bytes:
    """Returns the pickle of a value. `convert` turns any unknown kind of value into one that is known here."""
    pickler = _Pickler(convert)
    pickler.add(value)
    return b"\x80\x02" + bytes(pickler.out) + b"."


class _Pickler:
    def __init__(self, convert: Callable[[Any], Any] | None) -> None:
        self.out = bytearray()
        self._convert = convert
        self._memo: dict[Any, int] = {}

    def add(self, value: Any) -> None:
        out, kind = self.out, type(value)
        if value is None or kind is bool:
            out += {None: b"N", True: b"\x88", False: b"\x89"}[value]
        elif kind is int:
            self._add_integer(value)
        elif kind is float:
            out += b"G" + struct.pack(">d", value)
        elif kind is str:
            data = value.encode("utf-8", "surrogatepass")
            out += b"X" + struct.pack("<I", len(data)) + data
        elif kind is tuple:
            self._add_all(b"(", value, b"t")
        elif kind is list:
            self._add_all(b"](", value, b"e")
        elif kind in (dict, OrderedDict, Pairs):
            if kind is OrderedDict:
                self.add(Call(Global("collections", "OrderedDict")))
            else:
                out += b"}"
            if pairs := value.pairs if kind is Pairs else value.items():
                self._add_all(b"(", (item for pair in pairs for item in pair), b"u")
        elif kind is Global:
            self._remembered(value, lambda: out.extend(f"c{value.module}\n{value.name}\n".encode()))
        elif kind is Call:
            self._add_all(b"", value, b"R")
        elif kind is New:
            self._add_all(b"", (value.kind,), b")\x81")
            self._add_all(b"", (value.state,), b"b")
        elif kind is Persistent:
            self._add_all(b"", value, b"Q")
        elif call := _as_call(value):
            self.add(call)
        elif self._convert:
            convert = self._convert
            self._remembered(id(value), lambda: self.add(convert(value)))
        else:
            raise TypeError(f"cannot pickle {kind}")

    def _add_integer(self, value: int) -> None:
        if 0 <= value < 256:
            self.out += bytes((ord("K"), value))
        elif -(2**31) <= value < 2**31:
            self.out += b"J" + struct.pack("<i", value)
        else:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            self.out += (b"\x8a%c" % len(data) if len(data) < 256 else b"\x8b" + struct.pack("<I", len(data))) + data

    def _add_all(self, before: bytes, values: Any, after: bytes) -> None:
        self.out += before
        for value in values:
            self.add(value)
        self.out += after

    def _remembered(self, key: Any, add: Callable[[], None]) -> None:
        """Writes a value with `add` and memoizes it, or refers to the memo if `key` has been written before."""
        if key in self._memo:
            self.out += b"j" + struct.pack("<I", self._memo[key])
            return
        add()
        self._memo[key] = len(self._memo)
        self.out += b"r" + struct.pack("<I", self._memo[key])


def _as_call(value: Any) -> Call | None:
    """Returns the call that protocol 2 makes a built-in value with, or None for any other value."""
    kind = type(value)
    if kind is bytes:
        return Call(Global("_codecs", "encode"), (value.decode("latin-1"), "latin1"))
    if kind is bytearray:
        return Call(Global("builtins", "bytearray"), (bytes(value),))
    if kind is set:
        return Call(Global("builtins", "set"), (sorted(value, key=repr),))
    if kind is complex:
        return Call(Global("builtins", "complex"), (value.real, value.imag))
    if kind is Counter:
        return Call(Global("collections", "Counter"), (dict(value),))
    return None
