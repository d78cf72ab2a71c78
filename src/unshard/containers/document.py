"""A catalog as JSON in which types survive. docs/sharded-format.md is the specification."""

import base64
import json
import math
import sys
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import PosixPath, PurePosixPath
from typing import Any

from unshard import limits
from unshard.catalog import Catalog, DType, Info, OptimizerState, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.values import TorchDevice
from unshard.errors import UnshardError

VERSION = 1
_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered_dict", Counter: "counter"}
_COLLECTIONS: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset"}
_TREES = ("model_values", "extra", "per_rank", "rng")


def compact(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def to_document(catalog: Catalog, number_of: Callable[[Tensor], int]) -> dict[str, Any]:
    """Tensors are referred to by number; the caller lists them."""
    return {
        "version": VERSION,
        "saved_with": {key: value for key, value in asdict(catalog.info).items() if key != "format"},
        "plain": catalog.plain,
        "model": {name: number_of(tensor) for name, tensor in catalog.model.items()},
        "optimizers": [
            {"state": encode(o.state, number_of), "groups": encode(o.groups, number_of), "ordered": o.ordered}
            for o in catalog.optimizers
        ],
        **{tree: encode(getattr(catalog, tree), number_of) for tree in _TREES},
    }


def require_known_version(document: dict[str, Any], where: object) -> None:
    if document["version"] != VERSION:
        raise UnshardError(
            f"{where} has format version {document['version']!r:.20}, and this release of unshard reads version "
            f"{VERSION}. Upgrade unshard."
        )


def from_document(document: dict[str, Any], tensors: list[Tensor], format_name: str) -> Catalog:
    saved = document["saved_with"]
    numbers = {key: None if saved[key] is None else int(saved[key]) for key in ("world_size", "step", "nodes")}
    mesh = {name: int(size) for name, size in saved["mesh"].items()}
    versions = {name: str(version) for name, version in saved["versions"].items()}
    catalog = Catalog(
        Info(format_name, **numbers, mesh=mesh, versions=versions, batches_in_flight=int(saved["batches_in_flight"])),
        model={name: tensors[number] for name, number in document["model"].items()},
        optimizers=[
            OptimizerState(decode(o["state"], tensors), decode(o["groups"], tensors), bool(o["ordered"]))
            for o in document["optimizers"]
        ],
        plain=bool(document["plain"]),
        **{tree: decode(document[tree], tensors) for tree in _TREES},
    )
    _check_types(catalog)
    return catalog


def _check_types(catalog: Catalog) -> None:
    def all_are(values: Iterable[Any], kind: Any) -> bool:
        return all(isinstance(value, kind) for value in values)

    optimizers = catalog.optimizers
    groups = [group for optimizer in optimizers for group in optimizer.groups]
    if not (
        all_are([catalog.per_rank, catalog.rng, *(o.groups for o in optimizers), *(g["params"] for g in groups)], list)
        and all_are([catalog.model_values, catalog.extra, *catalog.per_rank, *catalog.rng, *groups], dict)
        and all_are([state for optimizer in optimizers for state in (optimizer.state, *optimizer.state.values())], dict)
        and all_are([key for optimizer in optimizers for key in optimizer.parameters], str | int)
        and all_are(catalog.model_values, str)
    ):
        raise ValueError("a part of it has the wrong type")


def encode(value: Any, number_of: Callable[[Tensor], int], path: str = "") -> Any:
    """None, booleans, numbers, strings and lists are themselves. Anything else is `{tag: content}`."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if path.count("[") > limits.NESTING:
        raise UnshardError(f"{path[:60]}... is nested more than {limits.NESTING} deep, or contains itself.")

    def inner(item: Any, key: object = "") -> Any:
        return encode(item, number_of, f"{path}[{key!r}]")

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
    raise UnshardError(
        f"{path or 'The value'} is a {kind.__module__}.{kind.__qualname__}, which cannot be saved without pickle. "
        "Turn it into plain values, or give it state_dict() and load_state_dict()."
    )


def _encode_leaf(value: Any) -> dict[str, Any] | None:
    kind = type(value)
    if kind is float:
        return {"float": repr(value)}
    if kind in (bytes, bytearray):
        return {kind.__name__: base64.b64encode(value).decode()}
    if kind is DType:
        return {"dtype": value.name}
    if kind is TorchDevice:
        return {"device": [value.type, value.index]}
    if kind in (PosixPath, PurePosixPath):
        return {"path": str(value)}
    numpy = sys.modules.get("numpy")
    if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.kind in "biufcSU":
        content = [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]
        return {"ndarray" if kind is numpy.ndarray else "numpy_scalar": content}
    return None


def decode(value: Any, tensors: list[Tensor], depth: int = 0) -> Any:
    if depth > limits.NESTING + 5:
        raise ValueError(f"it is nested more than {limits.NESTING} deep")

    def inner(item: Any) -> Any:
        return decode(item, tensors, depth + 1)

    if type(value) is list:
        return list(map(inner, value))
    if type(value) is not dict:
        return value
    ((tag, content),) = value.items()
    for kind, name in _MAPPINGS.items():
        if tag == name:
            pairs = content.items() if type(content) is dict else content
            return kind({inner(key): inner(item) for key, item in pairs})
    for kind, name in _COLLECTIONS.items():
        if tag == name:
            return kind(map(inner, content))
    if tag == "tensor":
        return tensors[content]
    if tag == "namespace":
        return Namespace(**{key: inner(item) for key, item in content.items()})
    if tag == "complex":
        return complex(*map(inner, content))
    return _DECODERS[tag](content)


def _array(content: list[Any]) -> Any:
    import numpy

    code, shape, data = content
    if code[1] not in "biufcSU" or not code[2:].isdecimal():
        raise ValueError("an array is not of numbers or text")
    if code[2:] == "0":
        return numpy.zeros((), code)  # an empty string
    return numpy.frombuffer(base64.b64decode(data), code).reshape(shape).copy()


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "dtype": DTYPES.__getitem__,
    "device": lambda content: TorchDevice(str(content[0]), None if content[1] is None else int(content[1])),
    "path": PosixPath,
    "ndarray": _array,
    "numpy_scalar": lambda content: _array(content)[()],
}
