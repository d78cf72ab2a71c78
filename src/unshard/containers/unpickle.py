"""A pickle reader that cannot run code: it has no way to import a name or to call anything from the file.

Plain data comes back as itself. A class or function is a `Global`, and whatever the pickle would have made by calling
one is an `Instance` that records the call. Python's own unpickler is not used, since even with `find_class` replaced a
few bytes can make it allocate gigabytes or overflow the C stack.
"""

import struct
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from unshard import limits


class Global(NamedTuple):
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class Instance:
    __slots__ = ("args", "items", "maker", "state")

    def __init__(self, maker: Global, args: tuple[Any, ...] = (), state: Any = None) -> None:
        self.maker = maker
        self.args = args
        self.state = state
        self.items: Any = None  # a dict or a list, for subclasses of those

    @property
    def fields(self) -> dict[str, Any]:
        """The attributes, whether they were in `__dict__` or in slots."""
        state = self.state
        if type(state) is tuple and len(state) == 2 and isinstance(state[1], dict):
            return {**(state[0] or {}), **state[1]}
        return state if isinstance(state, dict) else {}


class Incomplete(ValueError):
    """The data ends before the pickle does."""


_STOP, _MARK, _MEMOIZE, _BINGET, _BINPUT, _LONG_BINGET, _LONG_BINPUT = b".(\x94hqjr"
_BININT1, _EMPTY_TUPLE, _EMPTY_DICT, _TUPLE1, _TUPLE2, _TUPLE3, _TUPLE = b"K)}\x85\x86\x87t"
_REDUCE, _NEWOBJ, _BUILD, _SETITEM, _SETITEMS, _APPEND, _APPENDS = b"R\x81bsuae"
_u8, _u16, _i32, _u32, _u64, _f64 = (struct.Struct(code) for code in ("B", "<H", "<i", "<I", "<Q", ">d"))
_NUMBERS = {ord("M"): _u16, ord("J"): _i32, ord("G"): _f64}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False}


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _integer(data: bytes) -> int:
    if len(data) > 1024:
        raise ValueError("an integer is too long")
    return int.from_bytes(data, "little", signed=True)


# Values that are a length and then that many bytes.
_SIZED: dict[int, tuple[struct.Struct, Callable[[bytes], Any]]] = {
    0x8C: (_u8, _text),
    ord("X"): (_u32, _text),
    0x8D: (_u64, _text),
    ord("U"): (_u8, lambda data: data.decode("latin-1")),
    ord("T"): (_u32, lambda data: data.decode("latin-1")),
    ord("C"): (_u8, bytes),
    ord("B"): (_u32, bytes),
    0x8E: (_u64, bytes),
    0x96: (_u64, bytearray),
    0x8A: (_u8, _integer),
    0x8B: (_u32, _integer),
}


def unpickle(data: bytes, persistent: Callable[[Any], Any] | None = None, start: int = 0) -> tuple[Any, int]:
    """The value, and the position after it. Malformed data raises what `errors.parsing` reports."""
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo: list[Any] = []
    at = start
    try:
        # The branches are in order of frequency: the metadata of a large job has a hundred million opcodes.
        while True:
            code = data[at]
            at += 1
            if code == _MEMOIZE:
                memo.append(stack[-1])
            elif code == _LONG_BINGET:
                stack.append(memo[_u32.unpack_from(data, at)[0]])
                at += 4
            elif code == _BINGET:
                stack.append(memo[data[at]])
                at += 1
            elif code == _BININT1:
                stack.append(data[at])
                at += 1
            elif code == _LONG_BINPUT:
                _remember(memo, _u32.unpack_from(data, at)[0], stack[-1])
                at += 4
            elif code == _MARK:
                marks.append(stack)
                stack = []
                if len(marks) > 10 * limits.NESTING:
                    raise ValueError("it is nested too deeply")
            elif code == _EMPTY_TUPLE:
                stack.append(())
            elif code == _TUPLE1:
                stack[-1] = (stack[-1],)
            elif code == _TUPLE2:
                last = stack.pop()
                stack[-1] = (stack[-1], last)
            elif code == _EMPTY_DICT:
                stack.append({})
            elif code in (_REDUCE, _NEWOBJ):
                args = stack.pop()
                stack[-1] = _call(stack[-1], args)
            elif code == _BUILD:
                state = stack.pop()
                if type(stack[-1]) is Instance:  # otherwise attributes of a dict, such as a state dict's `_metadata`
                    stack[-1].state = state
            elif code == _SETITEMS:
                pairs, stack = stack, marks.pop()
                _set_items(stack[-1], pairs)
            elif code in _NUMBERS:
                stack.append(_NUMBERS[code].unpack_from(data, at)[0])
                at += _NUMBERS[code].size
            elif code in _SIZED:
                length, convert = _SIZED[code]
                first = at + length.size
                at = first + length.unpack_from(data, at)[0]
                if at > len(data):
                    raise Incomplete("the pickle ends early")
                stack.append(convert(data[first:at]))
            elif code == _BINPUT:
                _remember(memo, data[at], stack[-1])
                at += 1
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif code == _TUPLE:
                items, stack = stack, marks.pop()
                stack.append(tuple(items))
            elif code == _STOP:
                return stack.pop(), at
            else:
                stack, at = _rare(code, data, at, stack, marks, persistent)
    except (IndexError, struct.error):
        if at + 8 >= len(data):
            raise Incomplete("the pickle ends early") from None
        raise


def _remember(memo: list[Any], index: int, value: Any) -> None:
    """Picklers count up, from 0 or from 1, so a list serves, in a tenth of a dict's memory."""
    if index > len(memo) + 1:
        raise ValueError("it skips places in its memo")
    memo.extend([None] * (index + 1 - len(memo)))
    memo[index] = value


def _rare(
    code: int, data: bytes, at: int, stack: list[Any], marks: list[list[Any]], persistent: Callable[[Any], Any] | None
) -> tuple[list[Any], int]:
    match bytes((code,)):
        case b"Q" if persistent:  # BINPERSID
            stack[-1] = persistent(stack[-1])
        case b"]":  # EMPTY_LIST
            stack.append([])
        case b"a":  # APPEND
            item = stack.pop()
            _extend(stack[-1], [item])
        case b"e":  # APPENDS
            items, stack = stack, marks.pop()
            _extend(stack[-1], items)
        case b"s":  # SETITEM
            pair = [stack.pop(-2), stack.pop()]
            _set_items(stack[-1], pair)
        case b"\x87":  # TUPLE3
            stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
        case b"c":  # GLOBAL
            middle = data.find(b"\n", at)
            end = data.find(b"\n", middle + 1)
            if middle < 0 or end < 0:
                raise Incomplete("the pickle ends early")
            stack.append(_global(_text(data[at:middle]), _text(data[middle + 1 : end])))
            at = end + 1
        case b"\x93":  # STACK_GLOBAL
            stack[-2:] = [_global(stack[-2], stack[-1])]
        case b"\x92":  # NEWOBJ_EX
            stack[-3:] = [_call(stack[-3], stack[-2])]
        case b"\x8f":  # EMPTY_SET
            stack.append(set())
        case b"\x90":  # ADDITEMS
            items, stack = stack, marks.pop()
            set.update(stack[-1], map(_key, items))
        case b"\x91":  # FROZENSET
            items, stack = stack, marks.pop()
            stack.append(frozenset(map(_key, items)))
        case b"0":  # POP
            if stack:
                stack.pop()
            else:
                stack = marks.pop()
        case b"1":  # POP_MARK
            stack = marks.pop()
        case b"\x80":  # PROTO
            at += 1
        case b"\x95":  # FRAME
            at += 8
        case _:
            raise ValueError(f"opcode {code:#x} is not part of a pickle of protocol 2 to 5")
    return stack, at


def _global(module: Any, name: Any) -> Global:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
        raise ValueError("a global's name is malformed")
    return Global("builtins" if module == "__builtin__" else module, name)


def _key(value: Any) -> Any:
    """Hashing a tuple visits all that is in it, without a limit of its own."""
    if type(value) is tuple:
        waiting, budget = [value], 10 * limits.NESTING
        while waiting:
            members = waiting.pop()
            budget -= len(members) + 1
            if budget < 0:
                raise ValueError("a key is too large")
            waiting += [member for member in members if type(member) is tuple]
    return value


def _set_items(target: Any, pairs: list[Any]) -> None:
    if type(target) is Instance:
        target.items = target = {} if target.items is None else target.items
    if not isinstance(target, dict):
        raise ValueError("items are set on something that is not a dict")
    for n in range(0, len(pairs), 2):
        key = pairs[n]
        target[key if type(key) is str else _key(key)] = pairs[n + 1]


def _extend(target: Any, items: list[Any]) -> None:
    if type(target) is Instance:
        target.items = target = [] if target.items is None else target.items
    list.extend(target, items)


def _ordered_dict(pairs: Any = ()) -> OrderedDict[Any, Any]:
    return OrderedDict((_key(key), value) for key, value in pairs)


def _sequence(items: Any = ()) -> tuple[Any, ...]:
    if type(items) not in (tuple, list) or len(items) > 1000:
        raise ValueError("a shape is malformed")
    return tuple(items)


def _attribute(owner: Any, name: Any) -> Any:
    """Protocol 2 spells a nested class as `getattr(outer, name)`."""
    if type(owner) is Global and type(name) is str:
        return _global(owner.module, f"{owner.name}.{name}")
    return Instance(Global("builtins", "getattr"), (owner, name))


# Makers of values that the pickle goes on to fill or to use as keys, so they cannot wait until it has been read.
_AT_ONCE: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): _ordered_dict,
    ("collections", "defaultdict"): lambda *_: {},
    ("collections", "Counter"): lambda counts=None: Counter(dict.copy(counts or {})),
    ("builtins", "getattr"): _attribute,
    ("torch", "Size"): _sequence,
}


def _call(maker: Any, args: Any) -> Any:
    if type(args) is not tuple:
        raise ValueError("a call has no arguments")
    if type(maker) is not Global:
        return Instance(maker.maker, args)
    make = _AT_ONCE.get(maker)
    return make(*args) if make else Instance(maker, args)
