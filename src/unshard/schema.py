"""Checking and decoding what a file holds, before it is used. These raise `Malformed`, for `errors.parsing`."""

import json
import struct
from collections.abc import Callable, Iterable, Set
from typing import Any, TypeVar

from unshard.errors import Malformed

T = TypeVar("T")


def expect(value: Any, schema: Any) -> Any:
    """Returns `value`, once it is known to have the schema. These are schemas:

    - A class or a union of classes. `object` is anything, and `int` is no boolean.
    - A range or a set, such as a dict's keys: one of its numbers or strings.
    - `[schema]`: a list or tuple of any length. `(schema, schema)`: one of that length.
    - `{"key": schema, "other?": schema}`: a dict with at least these keys. One with `?` may be absent or None.
    - `{str: schema}`: a dict whose keys and values all have these schemas.
    """
    if (defect := _find_defect(value, schema)) is not None:
        raise Malformed(f"value{defect}")
    return value


def _find_defect(value: Any, schema: Any) -> str | None:
    """Describes the first place where `value` breaks the schema, as in `['key'] is absent`, or returns None."""
    kind = type(schema)
    if type(value) is schema or schema is object:
        return None
    children: Iterable[tuple[Any, Any, Any]]  # the key, the value and the schema of each
    if kind is dict and isinstance(value, dict):
        if not isinstance(keys := next(iter(schema), ""), str):
            children = [(key, *pair) for key in value for pair in ((key, keys), (value[key], schema[keys]))]
        else:
            children = []
            for key, inner in schema.items():
                if key in value:
                    children.append((key, value[key], inner))
                elif not key.endswith("?"):
                    return f"[{key!r}] is absent"
                elif value.get(key[:-1]) is not None:
                    children.append((key[:-1], value[key[:-1]], inner))
    elif kind is list and type(value) in (list, tuple):
        children = ((index, item, schema[0]) for index, item in enumerate(value))
    elif kind is tuple and type(value) in (list, tuple) and len(value) == len(schema):
        children = zip(range(len(schema)), value, schema, strict=True)
    else:
        return None if _is_one_of(value, schema) else f" is an unexpected {_describe(value)}"
    for key, item, inner in children:
        if type(item) is not inner and (defect := _find_defect(item, inner)) is not None:
            return f"[{key!r:.60}]{defect}" if type(key) in (int, str) else defect
    return None


def _is_one_of(value: Any, schema: Any) -> bool:
    """Says whether a value fits a schema that has no children: a class, a range or a set."""
    if type(schema) is range:
        return type(value) is int and value in schema
    if isinstance(schema, Set):
        return type(value) in (int, str) and value in schema
    return type(schema) not in (dict, list, tuple) and schema is not int and isinstance(value, schema)


def _describe(value: Any) -> str:
    """Names a value's type for a message, with the value itself if it is an integer or a string.

    Containers are not printed: a pickle can make one of any size from a few bytes.
    """
    return f"{type(value).__name__}, {value!r:.60}" if type(value) in (int, str) else type(value).__name__


def hashable(value: T) -> T:
    """Returns `value`, once it is known that it can be a key."""
    decode_with(hash, value)
    return value


def decode_with(decoder: Callable[..., T], *args: Any) -> T:
    """Calls a library's decoder, such as `int` or `struct.unpack`, and raises `Malformed` if it refuses the input.

    Never give it a function of ours, whose bugs would pass for damage.
    """
    try:
        return decoder(*args)
    except (OverflowError, TypeError, ValueError, struct.error) as error:
        raise Malformed(str(error)) from error


def decode_text(data: bytes, errors: str = "surrogatepass") -> str:
    try:
        return data.decode("utf-8", errors)
    except UnicodeDecodeError as error:
        raise Malformed("its text is not UTF-8") from error


def decode_json(text: str | bytes | bytearray, schema: Any = object, **options: Any) -> Any:
    """Returns the document, which has the schema. The options are those of `json.loads`."""
    try:
        document = json.loads(text, **options)
    except (RecursionError, ValueError) as error:
        raise Malformed(f"its JSON is not valid: {error}") from error
    return expect(document, schema)
