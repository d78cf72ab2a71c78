"""A catalog as JSON in which types survive. docs/sharded-format.md is the specification."""

import base64
import json
import math
import re
import sys
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import asdict
from pathlib import PosixPath
from typing import Any

from unshard import limits
from unshard.catalog import Catalog, DType, OptimizerState, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.values import TorchDevice, is_long_and_plain
from unshard.errors import Malformed, UnsupportedError
from unshard.info import Info
from unshard.schema import decode_json, decode_with, expect, hashable

VERSION = 2
_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered_dict", Counter: "counter"}
_COLLECTIONS: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset"}
_TREES = ("model_values", "extra", "per_rank", "rng")
_SAVED_WITH = {
    **dict.fromkeys(("world_size", "step", "nodes"), int | None),
    "mesh": {str: int},
    "versions": dict,
    "batches_in_flight": int,
}
_DOCUMENT = {
    "saved_with": _SAVED_WITH,
    "optimizers": [
        {
            "state": object,
            "groups": object,
            "ordered": object,
            "kind?": str,
            "holders?": {str: [int]},
            "orders?": {str: [int]},
        }
    ],
    "models?": [str],
    **dict.fromkeys(("plain", "model", *_TREES), object),
}


def compact(document: Any) -> bytes:
    """Encodes a document as JSON without spaces, and refuses NaN and Infinity."""
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def to_document(catalog: Catalog, number_of: Callable[[Tensor], int]) -> dict[str, Any]:
    """Describes a catalog. Tensors are referred to by number; the caller lists them."""
    return {
        "version": VERSION,
        "saved_with": {key: value for key, value in asdict(catalog.info).items() if key != "format"},
        "plain": catalog.plain,
        "model": {name: number_of(tensor) for name, tensor in catalog.model.items()},
        "optimizers": [
            {"state": encode(o.state, number_of), "groups": encode(o.groups, number_of), "ordered": o.ordered}
            | ({"rests": encode(o.rests, number_of)} if o.rests else {})
            | ({"kind": o.kind, "holders": o.holders} if o.holders else {})
            | ({"orders": o.orders} if o.orders else {})
            for o in catalog.optimizers
        ],
        **{tree: encode(getattr(catalog, tree), number_of) for tree in _TREES},
        **({"devices": catalog.devices} if catalog.devices else {}),
        **({"configs": encode_configs(catalog.configs)} if catalog.configs else {}),
        **({"models": catalog.models} if catalog.models else {}),
    }


def encode_configs(configs: dict[str, Any]) -> dict[str, str]:
    """Returns each config as JSON text, since one may hold an infinity, which a document cannot."""
    return {name: json.dumps(config) for name, config in configs.items()}


def decode_configs(texts: Any) -> dict[str, Any]:
    return {name: decode_json(text, dict) for name, text in expect(texts or {}, {str: str}).items()}


def require_known_version(document: dict[str, Any], where: object) -> None:
    if expect(document, {"version": object})["version"] not in range(1, VERSION + 1):
        raise UnsupportedError(
            f"{where} has format version {document['version']!r:.20}, and this release of unshard reads those up to "
            f"{VERSION}. Upgrade unshard.",
            path=where,
        )


def from_document(document: dict[str, Any], tensors: list[Tensor], format_name: str) -> Catalog:
    """Reverses `to_document`. `tensors` are those that the document refers to by number."""
    saved = expect(document, _DOCUMENT)["saved_with"]
    expect(document["model"], {str: range(len(tensors))})
    numbers = {key: None if saved[key] is None else int(saved[key]) for key in ("world_size", "step", "nodes")}
    mesh = saved["mesh"]
    versions = {name: str(version) for name, version in saved["versions"].items()}
    catalog = Catalog(
        Info(format_name, **numbers, mesh=mesh, versions=versions, batches_in_flight=saved["batches_in_flight"]),
        model={name: tensors[number] for name, number in document["model"].items()},
        optimizers=[
            OptimizerState(
                decode(o["state"], tensors),
                decode(o["groups"], tensors),
                bool(o["ordered"]),
                decode(o.get("rests", []), tensors),
                o.get("kind", ""),
                o.get("holders", {}),
                o.get("orders", {}),
            )
            for o in document["optimizers"]
        ],
        plain=bool(document["plain"]),
        devices=expect(document.get("devices", {}), {str: str}),
        configs=decode_configs(document.get("configs")),
        models=tuple(document.get("models") or ()),
        **{tree: decode(document[tree], tensors) for tree in _TREES},
    )
    _check_types(catalog)
    return catalog


def _check_types(catalog: Catalog) -> None:
    expect([catalog.model_values, catalog.extra], ({str: object}, dict))
    for dicts in (catalog.per_rank, catalog.rng, *(optimizer.groups for optimizer in catalog.optimizers)):
        expect(expect(dicts, list), [dict])
    for optimizer in catalog.optimizers:
        expect(optimizer.state, {str | int: dict})
        expect(optimizer.rests, [{"params?": [[str]], "at?": tuple, "values": object}])
        for group in optimizer.groups:
            expect(expect(group.get("params"), list), [str | int])


def encode(value: Any, number_of: Callable[[Tensor], int], path: str = "") -> Any:
    """Returns a value as JSON data. None, booleans, numbers, strings and lists stay; all else is `{tag: content}`."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if path.count("[") > limits.NESTING:
        raise UnsupportedError(f"{path[:60]}... is nested more than {limits.NESTING} deep, or contains itself.")

    def inner(item: Any, key: object = "") -> Any:
        return encode(item, number_of, f"{path}[{key!r}]")

    if is_long_and_plain(value) and all(math.isfinite(item) for item in value if type(item) is float):
        return value if kind is list else {"tuple": value}
    if kind is list:
        return [inner(item, index) for index, item in enumerate(value)]
    if kind in _MAPPINGS:
        if all(type(key) is str for key in value):
            return {_MAPPINGS[kind]: {key: inner(item, key) for key, item in value.items()}}
        return {_MAPPINGS[kind]: [[inner(key), inner(item, key)] for key, item in value.items()]}
    if kind in _COLLECTIONS:
        return {_COLLECTIONS[kind]: [inner(item) for item in (value if kind is tuple else sorted(value, key=repr))]}
    if kind is Tensor:
        return {"tensor": number_of(value)}
    if kind is Namespace:
        return {"namespace": {key: inner(item, key) for key, item in vars(value).items()}}
    if kind is complex:
        return {"complex": [inner(value.real), inner(value.imag)]}
    if tagged := _encode_leaf(value):
        return tagged
    raise UnsupportedError(
        f"{path or 'The value'} is a {kind.__module__}.{kind.__qualname__}, which cannot be saved without pickle. "
        "Turn it into plain values, or make it an entry of its own, with state_dict() and load_state_dict()."
    )


def _encode_leaf(value: Any) -> dict[str, Any] | None:
    """Returns `{tag: content}` for a value that is no container, or None if its type has no tag."""
    kind = type(value)
    if kind is float:
        return {"float": repr(value)}
    if kind in (bytes, bytearray):
        return {kind.__name__: base64.b64encode(value).decode()}
    if kind is DType:
        return {"dtype": value.name}
    if kind is TorchDevice:
        return {"device": [value.type, value.index]}
    if (pathlib := sys.modules.get("pathlib")) and kind in (pathlib.PosixPath, pathlib.PurePosixPath):
        return {"path": str(value)}
    numpy = sys.modules.get("numpy")
    if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.kind in "biufcSU":
        content = [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]
        return {"ndarray" if kind is numpy.ndarray else "numpy_scalar": content}
    return None


def decode(value: Any, tensors: list[Tensor], depth: int = 0) -> Any:
    """Reverses `encode`. `tensors` are those that the value refers to by number."""
    if depth > limits.NESTING + 5:
        raise Malformed(f"it is nested more than {limits.NESTING} deep")

    def inner(item: Any) -> Any:
        return decode(item, tensors, depth + 1)

    if type(value) is list:
        return value if is_long_and_plain(value) else list(map(inner, value))
    if type(value) is not dict:
        return value
    if len(value) != 1:
        raise Malformed("a value does not have one tag")
    ((tag, content),) = value.items()
    for kind, name in _MAPPINGS.items():
        if tag == name:
            pairs = content.items() if type(content) is dict else expect(content, [(object, object)])
            return kind({key if type(key) is str else hashable(inner(key)): inner(item) for key, item in pairs})
    for kind, name in _COLLECTIONS.items():
        if tag == name:
            items = map(inner, expect(content, list))
            return kind(items if kind is tuple else map(hashable, items))
    if tag == "tensor":
        return tensors[expect(content, range(len(tensors)))]
    if tag == "namespace":
        return Namespace(**{key: inner(item) for key, item in expect(content, dict).items()})
    if tag == "complex":
        return complex(*expect(inner(content), (float, float)))
    schema, make = _DECODERS[expect(tag, _DECODERS.keys())]
    return make(expect(content, schema))


def _array(content: list[Any]) -> Any:
    import numpy

    code, shape, data = content
    if not re.fullmatch(r"[<>|=][biufcSU][0-9]+", code):
        raise Malformed("an array is not of numbers or text")
    if code[2:] == "0":
        return decode_with(numpy.zeros, (), code)  # an empty string
    flat = decode_with(numpy.frombuffer, _bytes(data), code)
    return decode_with(flat.reshape, shape).copy()


def _path(text: str) -> Any:
    return PosixPath(text)


def _bytes(text: str) -> bytes:
    return decode_with(base64.b64decode, text)


# For each tag, the schema of its content and what makes the value from that.
_DECODERS: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "float": (str, lambda text: decode_with(float, text)),
    "bytes": (str, _bytes),
    "bytearray": (str, lambda text: bytearray(_bytes(text))),
    "dtype": (DTYPES.keys(), DTYPES.__getitem__),
    "device": ((str, int | None), lambda content: TorchDevice(*content)),
    "path": (str, _path),
    "ndarray": ((str, [int], str), _array),
    "numpy_scalar": ((str, [int], str), lambda content: _array(content)[()]),
}
