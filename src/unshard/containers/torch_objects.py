"""What the records of a torch pickle mean: tensors, parameters, modules, and the usual values beside them."""

import pathlib
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unshard import limits
from unshard.catalog import DType, Shape, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.tensor import checked_shape
from unshard.catalog.values import Placeholder, TorchDevice, Unreadable
from unshard.containers.distributed_objects import SavingJob, dtensor, sharded_tensor
from unshard.containers.numpy_objects import numpy_value
from unshard.containers.unpickle import Global, Instance, fields_of
from unshard.errors import Malformed
from unshard.schema import decode_with, expect, hashable

_STORAGE_DTYPES = {dtype.storage: dtype for dtype in DTYPES.values() if dtype.storage}
_ATOMS = frozenset((str, int, float, bool, type(None), bytes, bytearray))
# Modules whose child `module` is the real model.
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")


class TorchStorage(NamedTuple):
    key: str
    dtype: DType
    length: int

    @staticmethod
    def from_key(key: Any) -> Any:
        """Makes one from a persistent id. Legacy files also use those to attach a module class's source."""
        if type(key) is not tuple or len(key) < 2:
            raise Malformed("a storage is malformed")
        if key[0] == "module":
            return key[1]
        _, kind, name, _, length = expect(key[:5], (object, Global, str, object, int))
        if length < 0 or any(key[5:]):
            raise Malformed("a storage is malformed")
        return TorchStorage(name, _STORAGE_DTYPES.get(kind.name, DTYPES["uint8"]), length)


class View(NamedTuple):
    """A tensor as torch pickles it: a strided view of a storage. Its offset and strides count elements."""

    storage: TorchStorage
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape
    conjugate: bool = False
    negate: bool = False


class ModuleState(OrderedDict[str, Any]):
    """The state dict of a pickled module."""

    wrappers: frozenset[str] = frozenset()  # as in `Catalog`


@dataclass(eq=False)
class Loaded:
    """What a torch file holds."""

    value: Any
    job: SavingJob = field(default_factory=SavingJob)
    # Only in files that unshard wrote:
    own_record: bytes | None = None
    stored: Callable[[View], Tensor] | None = None


class Builder:
    """Turns what `unpickle` gives into a tree: no cycles, limited depth, and not much larger than the pickle."""

    def __init__(self, tensor: Callable[[View], Tensor], pickle_size: int, keep_objects: bool) -> None:
        self._make_tensor = tensor
        self._keep_objects = keep_objects
        # A pickle can refer to one value many times, and that to others in turn.
        self._budget = min(1_000_000 + 20 * pickle_size, limits.VALUES)
        self._views: dict[View, Tensor] = {}
        self._shared: dict[int, Any] = {}
        self._open: set[int] = set()
        self._job = SavingJob()

    def load(self, raw: Any) -> Loaded:
        """Builds a whole checkpoint, and returns it with what its sharded tensors say about the job."""
        value = self.build(raw)
        if isinstance(value, Placeholder) and type(raw) is Instance and raw.fields:
            value = self.build(raw.fields)  # the whole checkpoint is an object, such as a dataclass
        return Loaded(value, self._job)

    def build(self, raw: Any) -> Any:
        """Builds one value and all that is in it, within the limits on size and depth."""
        self._budget -= 1
        if self._budget < 0:
            raise Malformed("it holds too many values for its size")
        if type(raw) in _ATOMS:
            return raw
        if id(raw) in self._shared:
            return self._shared[id(raw)]
        if id(raw) in self._open:
            return Placeholder("circular reference")
        if len(self._open) > limits.NESTING:
            raise Malformed(f"it is nested more than {limits.NESTING} deep")
        self._open.add(id(raw))
        value = self._build(raw)
        self._open.discard(id(raw))
        if isinstance(value, Tensor) and type(raw) is Instance:
            self._shared[id(raw)] = value
        return value

    def _build(self, raw: Any) -> Any:
        if isinstance(raw, dict):
            built = type(raw)()
            for key, value in raw.items():
                built[key if type(key) is str else hashable(self.build(key))] = self.build(value)
            return built
        if type(raw) in (list, tuple):
            return type(raw)(map(self.build, raw))
        if type(raw) in (set, frozenset):
            return type(raw)(map(hashable, map(self.build, raw)))
        if type(raw) is Instance:
            return self._instance(raw)
        if type(raw) is Global:
            return DTYPES[raw.name] if raw.module == "torch" and raw.name in DTYPES else Placeholder(str(raw))
        return Placeholder("torch.storage")

    def _instance(self, raw: Instance) -> Any:
        module, name = raw.maker
        if module.partition(".")[0] == "torch" and name.startswith("_rebuild"):
            return self._tensor(raw)
        if name == "ShardedTensor" and raw.state:  # before torch 2.2 it had no wrapper
            return sharded_tensor(raw.state, self.build, self._job)
        if isinstance(raw.fields.get("_modules"), dict) and "_parameters" in raw.fields:
            return self._module(raw)
        if (value := self._standard(raw)) is not NotImplemented:
            return value
        if isinstance(raw.items, dict | list):  # a subclass of dict or list
            return self.build(raw.items)
        if not self._keep_objects:
            return Placeholder(str(raw.maker))
        return Instance(raw.maker, self.build(raw.args), self.build(raw.state))

    def _standard(self, raw: Instance) -> Any:
        """Rebuilds a harmless value of Python, torch or numpy. Returns `NotImplemented` for any other."""
        match raw.maker, raw.args:
            case ("_codecs", "encode"), (str(text), "latin1"):
                self._budget -= len(text) // 8
                return decode_with(text.encode, "latin-1")
            case ("builtins", "bytes" | "bytearray" as kind), (() | (_,)):
                data = expect(self.build(raw.args[0]), bytes | bytearray) if raw.args else b""
                return data if kind == "bytes" else bytearray(data)
            case ("builtins", "set" | "frozenset" as kind), (list(members),):
                return (set if kind == "set" else frozenset)(map(hashable, map(self.build, members)))
            case ("builtins", "complex"), (float(real), float(imaginary)):
                return complex(real, imaginary)
            case ("argparse", "Namespace"), _:
                return Namespace(**expect(self.build(raw.fields), {str: object}))
            case ("torch", "device"), (str(kind), *index):
                return TorchDevice(kind, self.build(index[0]) if index else None)
            case ("torch.torch_version", "TorchVersion"), (str(version),):
                return version
            case ("pathlib" | "pathlib._local", "PosixPath" | "PurePosixPath" as kind), segments:
                return getattr(pathlib, kind)(*expect(segments, [str]))
            case (module, _), _ if module.partition(".")[0] == "numpy":
                return numpy_value(raw, self.build)
        return NotImplemented

    def _tensor(self, raw: Instance) -> Any:
        """Returns the tensor that a call of one of torch's `_rebuild` functions stands for, or why it is unreadable."""
        name, args = raw.maker.name, raw.args
        if name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return self._view(name, args)
        if name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return self.build(*expect(args[:1], (object,)))
        if name in ("_rebuild_from_type", "_rebuild_from_type_v2"):
            maker, kind, inner, state = expect(args, (Global, Global, tuple, object))
            if kind.name == "DTensor":
                return dtensor(Instance(kind, inner, state), self.build, self._job)
            if kind.name == "ShardedTensor":
                return sharded_tensor(state, self.build, self._job)
            fields = Instance(kind, (), state).fields
            if kind.name == "FlatParameter":
                return Unreadable("an FSDP flat parameter, which does not say what it holds")
            # DeepSpeed's reader, which keeps objects, knows that ZeRO-3 gives its flat partitions a `ds_id` too.
            if "dist_layout" in fields or ("ds_id" in fields and not self._keep_objects):
                return Unreadable("one rank's shard of a live ColossalAI or DeepSpeed parameter")
            if maker.name == "_rebuild_wrapper_subclass" or fields.get("quant_state") is not None:
                return Unreadable(f"a {kind}, whose values only its own code can compute")
            return self._tensor(Instance(maker, inner))
        kinds = {"meta": "a meta tensor, which has no values", "sparse": "a sparse tensor", "qtensor": "quantized"}
        return Unreadable(next((what for word, what in kinds.items() if word in name), f"made by {raw.maker}"))

    def _view(self, name: str, args: tuple[Any, ...]) -> Any:
        """Returns the tensor for the arguments of `_rebuild_tensor`. Equal views get one object, and so are tied."""
        if len(args) < (7 if name.endswith("v3") else 4):
            raise Malformed("a tensor lacks some of its arguments")
        storage, offset, shape, strides, *rest = args
        if type(storage) is not TorchStorage:
            return Unreadable("a tensor that was pickled without torch.save")
        dtype = storage.dtype
        if name.endswith("v3"):
            if (known := DTYPES.get(expect(rest[2], Global).name)) is None:
                return Unreadable(f"of the dtype {rest[2]}")
            dtype = known
        flags = expect(rest[-1], dict) if len(rest) == 3 + name.endswith("v3") and rest[-1] else {}
        shape, numbers = checked_shape(shape), (offset, *expect(strides, tuple | list))
        if len(strides) != len(shape) or any(type(number) is not int or not 0 <= number < 2**63 for number in numbers):
            raise Malformed("a tensor's strides are malformed")
        conjugate, negate = bool(flags.get("conj")), bool(flags.get("neg"))
        view = View(storage, dtype, offset, shape, tuple(strides), conjugate, negate)
        if 0 in view.shape:  # empty tensors look alike without being tied
            return Tensor(view.shape, dtype, [])
        if view not in self._views:
            self._views[view] = self._make_tensor(view)
        return self._views[view]

    def _module(self, raw: Instance) -> ModuleState:
        """Returns the state dict of a pickled module."""
        state = ModuleState()
        fields = fields_of(raw, {"_parameters": dict, "_buffers?": dict})
        skipped = expect(self.build(fields.get("_non_persistent_buffers_set")) or (), set | frozenset | list | tuple)
        for name, value in (*fields["_parameters"].items(), *(fields.get("_buffers") or {}).items()):
            if value is not None and name not in skipped:
                state[name] = self.build(value)
        for name, child in fields["_modules"].items():
            if isinstance(inner := self.build(child), ModuleState):
                self._budget -= len(inner)
                state.update({f"{name}.{key}": value for key, value in inner.items()})
                state.wrappers |= {f"{name}.{path}" for path in inner.wrappers}
                if name == "module" and (raw.maker.name in _WRAPPERS or "device_ids" in fields):  # or a subclass
                    state.wrappers |= {name}
            elif inner is not None and inner != Placeholder("circular reference"):
                state[name] = Unreadable("a module that pickles itself in a way of its own")
        return state
