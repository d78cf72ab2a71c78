"""Pickled numpy arrays and scalars, rebuilt from their bytes. Arrays of objects stay placeholders."""

import re
from collections.abc import Callable
from typing import Any

from unshard.containers.unpickle import Instance


def numpy_value(raw: Instance, build: Callable[[Any], Any]) -> Any:
    """NotImplemented for anything else from numpy."""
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

    array = numpy.frombuffer(build(data), (">" if kind.state[1] == ">" else "<") + code)
    return array[0] if shape is None else array.reshape(shape, order="F" if fortran else "C").copy()
