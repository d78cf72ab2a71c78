"""Pickled numpy arrays and scalars, rebuilt from their bytes. Arrays of objects stay placeholders."""

import re
from collections.abc import Callable
from math import prod
from typing import Any

from unshard.catalog.tensor import checked_shape
from unshard.containers.unpickle import Instance
from unshard.errors import Malformed
from unshard.schema import decode_with, expect


def numpy_value(raw: Instance, build: Callable[[Any], Any]) -> Any:
    """Rebuilds a pickled array or scalar. Returns `NotImplemented` for anything else from numpy."""
    match raw.maker.name, raw.args, raw.state:
        case "scalar", (kind, data), _:
            shape, fortran = None, False
        case "_reconstruct", _, (_, shape, kind, fortran, data):
            pass
        case "_frombuffer", (data, kind, shape, order), _:
            fortran = order == "F"
        case _:
            return NotImplemented
    code = kind.args[0] if type(kind) is Instance and kind.args else None
    if type(code) is not str or not re.fullmatch(r"[biufcSU][1-9][0-9]{0,5}", code):
        return NotImplemented
    import numpy

    _, order = expect(expect(kind.state, tuple)[:2], (int, str))
    array = decode_with(numpy.frombuffer, build(data), (">" if order == ">" else "<") + code)
    if array.size != (1 if shape is None else prod(checked_shape(shape))):
        raise Malformed("an array's bytes do not fit its shape")
    return array[0] if shape is None else array.reshape(shape, order="F" if fortran else "C").copy()
