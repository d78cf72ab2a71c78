"""Planning a `torch.save` archive around tensors that the engine streams in."""

from collections import OrderedDict
from collections.abc import Callable
from math import prod
from typing import Any

from unshard.catalog import DType, Tensor, dense_strides
from unshard.catalog.output import Segment
from unshard.catalog.values import TorchDevice
from unshard.containers.pickler import Call, Persistent, pickled
from unshard.containers.torch_file import OWN_RECORD
from unshard.containers.unpickle import Global
from unshard.containers.zip_writer import append_archive

Describe = Callable[[Callable[[Tensor], str]], bytes]


def append_torch_archive(segments: list[Segment], value: Any, describe: Describe | None = None) -> int:
    """Appends the segments of a torch archive that holds `value`, and returns the archive's size.

    `describe` makes unshard's own record, given the key of each tensor's storage.
    """
    keys: dict[Tensor, str] = {}

    def key_of(tensor: Tensor) -> str:
        return keys.setdefault(tensor, str(len(keys)))

    def convert(value: Any) -> Any:
        if isinstance(value, DType):
            return Global("torch", value.name)
        if isinstance(value, TorchDevice):
            return Call(Global("torch", "device"), (value.type,) if value.index is None else (value.type, value.index))
        return _rebuild_call(value, key_of(value))

    # Without `.format_version`, torch looks each record up instead of computing where it should be.
    records: dict[str, bytes | Tensor] = {"data.pkl": pickled(value, convert), "byteorder": b"little"}
    if describe:
        records[OWN_RECORD] = describe(key_of)
    records |= {f"data/{key}": tensor for tensor, key in keys.items()}
    records["version"] = b"3\n"
    return append_archive(segments, {f"archive/{name}": content for name, content in records.items()})


def _rebuild_call(tensor: Tensor, key: str) -> Call:
    """Returns the call with which torch rebuilds a dense tensor from the storage `key`."""
    view = (0, tensor.shape, dense_strides(tensor.shape), False, OrderedDict[str, Any]())
    if tensor.dtype.storage:
        storage = Persistent(("storage", Global("torch", tensor.dtype.storage), key, "cpu", prod(tensor.shape)))
        return Call(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *view))
    storage = Persistent(("storage", Global("torch.storage", "UntypedStorage"), key, "cpu", tensor.nbytes))
    return Call(Global("torch._utils", "_rebuild_tensor_v3"), (storage, *view, Global("torch", tensor.dtype.name)))
