"""A pickle reader that cannot run code: it has no way to import a name or to call anything from the file.

Plain data comes back as itself. A class or function is a `Global`, and whatever the pickle would have made by calling
one is an `Instance` that records the call. Python's own unpickler is not used, since even with `find_class` replaced a
few bytes can make it allocate gigabytes or overflow the C stack.
"""

import struct
from collections import Counter, OrderedDict
from collections.abc import Callable
from traceback import walk_tb
from typing import Any, NamedTuple

from unshard import limits
from unshard.errors import Malformed
from unshard.schema import decode_text, decode_with, expect, hashable


class Global(NamedTuple):
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class Instance:
    """An object that the pickle would have made, as a record of the call and of the state that it was given."""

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
            return {**expect(state[0] or {}, dict), **state[1]}
        return state if isinstance(state, dict) else {}


def fields_of(value: Any, form: dict[str, Any]) -> dict[str, Any]:
    """Returns the attributes of what must be an `Instance`, once they are known to fit the schema `form`."""
    fields: dict[str, Any] = expect(expect(value, Instance).fields, form)
    return fields


class Incomplete(Malformed):
    """The data ends before the pickle does."""


_STOP, _MARK, _MEMOIZE, _BINGET, _BINPUT, _LONG_BINGET, _LONG_BINPUT = b".(\x94hqjr"
_BININT1, _EMPTY_TUPLE, _EMPTY_DICT, _TUPLE1, _TUPLE2, _TUPLE = b"K)}\x85\x86t"
_REDUCE, _NEWOBJ, _BUILD, _SETITEMS = b"R\x81bu"
_u8, _u16, _i32, _u32, _u64, _f64 = (struct.Struct(code) for code in ("B", "<H", "<i", "<I", "<Q", ">d"))
_NUMBERS = {ord("M"): _u16, ord("J"): _i32, ord("G"): _f64}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False}


def _integer(data: bytes) -> int:
    if len(data) > 1024:
        raise Malformed("an integer is too long")
    return int.from_bytes(data, "little", signed=True)


# Values that are a length and then that many bytes.
_SIZED: dict[int, tuple[struct.Struct, Callable[[bytes], Any]]] = {
    0x8C: (_u8, decode_text),
    ord("X"): (_u32, decode_text),
    0x8D: (_u64, decode_text),
    ord("U"): (_u8, lambda data: data.decode("latin-1")),
    ord("T"): (_u32, lambda data: data.decode("latin-1")),
    ord("C"): (_u8, bytes),
    ord("B"): (_u32, bytes),
    0x8E: (_u64, bytes),
    0x96: (_u64, bytearray),
    0x8A: (_u8, _integer),
    0x8B: (_u32, _integer),
}


# Is offered each place where an object may start. It may put on the stack what the next opcodes would have, and returns
# the data and the position to go on with.
Shortcut = Callable[[bytes, int, list[Any]], tuple[bytes, int]]


def unpickle(
    data: bytes,
    persistent: Callable[[Any], Any] | None = None,
    start: int = 0,
    *,
    memo: Any = None,
    shortcut: Shortcut | None = None,
) -> tuple[Any, int]:
    """Reads the pickle at `start`, and returns its value and the position after it.

    `persistent` resolves persistent ids. Malformed data raises what `errors.parsing` reports.
    """
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo = [] if memo is None else memo
    at = start
    try:
        # The branches are in order of frequency.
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
                    raise Malformed("it is nested too deeply")
                if shortcut:
                    data, at = shortcut(data, at, stack)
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
                if shortcut:
                    data, at = shortcut(data, at, stack)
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
    except (IndexError, struct.error) as error:
        # These two index nothing but the data, the stack and the memo. In any other function it is a bug.
        *_, (frame, _) = walk_tb(error.__traceback__)
        if frame.f_code not in (unpickle.__code__, _rare.__code__):
            raise
        if at + 8 >= len(data):
            raise Incomplete("the pickle ends early") from None
        raise Malformed("the pickle refers to a value that it has not made") from None


def _remember(memo: list[Any], index: int, value: Any) -> None:
    """Puts a value in the memo. Picklers count up from 0 or 1, so a list serves, in a tenth of a dict's memory."""
    if index > len(memo) + 1:
        raise Malformed("it skips places in its memo")
    memo.extend([None] * (index + 1 - len(memo)))
    memo[index] = value


def _rare(
    code: int, data: bytes, at: int, stack: list[Any], marks: list[list[Any]], persistent: Callable[[Any], Any] | None
) -> tuple[list[Any], int]:
    """Carries out one of the less frequent opcodes, and returns the stack and the position to go on with."""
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
            stack.append(_global(decode_text(data[at:middle]), decode_text(data[middle + 1 : end])))
            at = end + 1
        case b"\x93":  # STACK_GLOBAL
            stack[-2:] = [_global(stack[-2], stack[-1])]
        case b"\x92":  # NEWOBJ_EX
            stack[-3:] = [_call(stack[-3], stack[-2])]
        case b"\x8f":  # EMPTY_SET
            stack.append(set())
        case b"\x90":  # ADDITEMS
            items, stack = stack, marks.pop()
            expect(stack[-1], set).update(map(_key, items))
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
        case b"I" | b"L":  # INT and LONG, which protocol 1 uses for booleans and large numbers
            end = data.find(b"\n", at)
            if end < 0:
                raise Incomplete("the pickle ends early")
            text, at = data[at:end].removesuffix(b"L"), end + 1
            stack.append(text == b"01" if text in (b"00", b"01") else decode_with(int, text))
        case b"\x80":  # PROTO
            at += 1
        case b"\x95":  # FRAME
            at += 8
        case _:
            raise Malformed(f"opcode {code:#x} is not part of a pickle of protocol 1 to 5")
    return stack, at


def _global(module: Any, name: Any) -> Global:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
        raise Malformed("a global's name is malformed")
    return Global("builtins" if module == "__builtin__" else module, name)


def _key(value: Any) -> Any:
    """Returns a value once it is known to be safe as a key. Hashing a tuple visits all in it, without any limit."""
    if type(value) is tuple:
        waiting, budget = [value], 10 * limits.NESTING
        while waiting:
            members = waiting.pop()
            budget -= len(members) + 1
            if budget < 0:
                raise Malformed("a key is too large")
            waiting += [member for member in members if type(member) is tuple]
    return value if type(value) is Instance else hashable(value)


def _set_items(target: Any, pairs: list[Any]) -> None:
    if type(target) is Instance:
        target.items = target = {} if target.items is None else target.items
    if not isinstance(target, dict) or len(pairs) % 2:
        raise Malformed("items are set on something that is not a dict, or are not pairs")
    for n in range(0, len(pairs), 2):
        key = pairs[n]
        target[key if type(key) is str else _key(key)] = pairs[n + 1]


def _extend(target: Any, items: list[Any]) -> None:
    if type(target) is Instance:
        target.items = target = [] if target.items is None else target.items
    expect(target, list).extend(items)


def _ordered_dict(pairs: Any = (), *_: Any) -> OrderedDict[Any, Any]:
    if not pairs:  # as in every tensor, for its hooks
        return OrderedDict()
    return OrderedDict((_key(key), value) for key, value in expect(pairs, [(object, object)]))


def _sequence(items: Any = (), *others: Any) -> tuple[Any, ...]:
    """Stands in for `torch.Size`."""
    if others or type(items) not in (tuple, list) or len(items) > 1000:
        raise Malformed("a shape is malformed")
    return tuple(items)


def _attribute(*args: Any) -> Any:
    """Stands in for `getattr`. Protocol 2 spells a nested class as `getattr(outer, name)`."""
    owner, name = expect(args, (object, object))
    if type(owner) is Global and type(name) is str:
        return _global(owner.module, f"{owner.name}.{name}")
    return Instance(Global("builtins", "getattr"), (owner, name))


def _reconstructed(*args: Any) -> Instance:
    """Stands in for `copyreg._reconstructor`.

    Protocol 1 makes every object through that, with the contents of its built-in base class.
    """
    maker, _, contents = expect(args, (Global, object, object))
    if isinstance(contents, dict | list):
        instance = Instance(maker)
        instance.items = contents
        return instance
    return Instance(maker, () if contents is None else (contents,))


# Makers of values that the pickle goes on to fill or to use as keys, so they cannot wait until it has been read.
_AT_ONCE: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): _ordered_dict,
    ("collections", "defaultdict"): lambda *_: {},
    ("collections", "Counter"): lambda counts=None, *_: Counter(expect(counts or {}, dict)),
    ("builtins", "getattr"): _attribute,
    ("torch", "Size"): _sequence,
    **{(module, "_reconstructor"): _reconstructed for module in ("copy_reg", "copyreg")},
}


def _call(maker: Any, args: Any) -> Any:
    """Returns what stands for `maker(*args)`: an `Instance`, or for a few known makers the value itself."""
    if type(args) is not tuple:
        raise Malformed("a call has no arguments")
    if type(maker) is not Global:
        return Instance(expect(maker, Instance).maker, args)
    make = _AT_ONCE.get(maker)
    return make(*args) if make else Instance(maker, args)
