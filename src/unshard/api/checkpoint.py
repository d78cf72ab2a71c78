"""`open`: a checkpoint whose tensors are read when they are asked for."""

import operator
import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

from unshard.api.source import Source
from unshard.catalog import Array, Box, Catalog, Tensor
from unshard.catalog.values import fully_read, leaves, map_leaves
from unshard.edits.parts import trusted_optimizers
from unshard.engine import Budget, Reader, read_array
from unshard.engine.checksums import Verifier
from unshard.errors import UsageError
from unshard.info import Info
from unshard.messages import notices_on_success
from unshard.options import OpenOptions, Options, Sources
from unshard.storage import Storage, files_closed

if TYPE_CHECKING:
    import torch


class OpenSource:
    """What the lazy tensors of one checkpoint share. Its files close when the last of them is dropped."""

    def __init__(self, storage: Storage, *, check_slices: bool = True) -> None:
        self.close = storage.close
        self._verifier, self._check_slices = Verifier(), check_slices
        weakref.finalize(self, storage.close)

    def read(self, name: str, tensor: Tensor, region: Box, out: Array) -> None:
        """Reads a region of a tensor into `out`, and checks its coverage and checksums."""
        reader = Reader(Budget.of(remote=tensor.is_remote), earlier=self._verifier)
        reader.prove([(name, tensor)])
        read_array(reader, tensor, region, out)
        reader.finish(None if self._check_slices else 0)


class LazyTensor:
    """A tensor in a checkpoint, which is read only when `numpy` or `torch` is called.

        rows = checkpoint.model["lm_head.weight"][:8].torch()

    Indexing with integers, slices and `...` reads nothing, and returns another `LazyTensor`. `len` gives the length of
    the first dimension. Get one from a `Checkpoint`; the constructor is not public.
    """

    def __init__(
        self, source: OpenSource, name: str, tensor: Tensor, index: tuple[int | range, ...] | None = None
    ) -> None:
        self._source, self._name, self._tensor = source, name, tensor
        self._index = tuple(map(range, tensor.shape)) if index is None else index

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each dimension, after any indexing."""
        return tuple(len(axis) for axis in self._index if isinstance(axis, range))

    @property
    def dtype(self) -> str:
        """The element type, under torch's name for it, such as `"bfloat16"`."""
        return self._tensor.dtype.name

    def __len__(self) -> int:
        """Returns the length of the first dimension."""
        if not self.shape:
            raise TypeError("a tensor without dimensions has no length")
        return self.shape[0]

    def __getitem__(self, index: Any) -> "LazyTensor":
        """Returns the region that integers, slices and `...` select, as another `LazyTensor`. It reads nothing."""
        items = list(index) if isinstance(index, tuple) else [index]
        at = next((n for n, item in enumerate(items) if item is ...), len(items))
        del items[at : at + 1]
        if len(items) > len(self.shape):
            raise IndexError(f"too many indices for a tensor of shape {list(self.shape)}")
        items[at:at] = [slice(None)] * (len(self.shape) - len(items))
        chosen = (item if isinstance(item, slice) else operator.index(item) for item in items)
        axes = tuple(axis[next(chosen)] if isinstance(axis, range) else axis for axis in self._index)
        return LazyTensor(self._source, self._name, self._tensor, axes)

    def numpy(self) -> Array:
        """Reads the values into a new numpy array. Each call reads them again.

        Returns:
            An array of this shape and dtype. bfloat16 and float8 come in the types of ml_dtypes.

        Raises:
            DamageError: The bytes are missing or fail their checksum.
            UsageError: numpy has no type for the elements, as for packed float4. Use `torch`.
        """
        return self._read().view(self._tensor.dtype.numpy)

    def torch(self) -> "torch.Tensor":
        """Reads the values into a new torch tensor on the CPU. Each call reads them again.

        Returns:
            A tensor of this shape and dtype.

        Raises:
            DamageError: The bytes are missing or fail their checksum.
            UsageError: torch is not installed.
        """
        try:
            import torch
        except ImportError:
            raise UsageError("torch is not installed. Install it, or use .numpy().") from None
        dtype = getattr(torch, self.dtype)
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=dtype)
        return torch.from_numpy(self._read().reshape(-1).view("u1")).view(dtype).reshape(self.shape)

    def _read(self) -> Array:
        """Reads the smallest box around the indexed elements, and returns those in the raw dtype."""
        import numpy

        if 0 in self.shape:
            return numpy.empty(self.shape, self._tensor.dtype.raw)
        axes = [axis if isinstance(axis, range) else range(axis, axis + 1) for axis in self._index]
        region = Box(tuple(min(a[0], a[-1]) for a in axes), tuple(abs(a[-1] - a[0]) + 1 for a in axes))
        out = numpy.empty(region.shape, self._tensor.dtype.raw)
        self._source.read(self._name, self._tensor, region, out)
        slices: tuple[Any, ...] = (*(slice(None, None, axis.step) for axis in axes), ...)
        return numpy.asarray(out[slices], order="C").reshape(self.shape)

    def __repr__(self) -> str:
        return f"<LazyTensor {self._name!r} {self.dtype} {list(self.shape)}>"


class Checkpoint:
    """An open checkpoint, seen as the plain model, whose tensors are read on demand. `open` returns one.

        with unshard.open("run/step-1000") as checkpoint:
            head = checkpoint.model["lm_head.weight"].torch()

    Its files close at the end of a `with` block, or when it and all of its tensors are dropped.
    """

    def __init__(self, catalog: Catalog, source: OpenSource) -> None:
        self._catalog, self._source = catalog, source

    @property
    def info(self) -> Info:
        """How the checkpoint was saved: its format, world size and step, as far as its files say."""
        return self._catalog.info

    @cached_property
    def model(self) -> Mapping[str, LazyTensor]:
        """The model's tensors, by the names that the plain model's `state_dict` has."""
        return {name: LazyTensor(self._source, name, tensor) for name, tensor in self._catalog.model.items()}

    @cached_property
    def optimizer(self) -> Mapping[str, Any]:
        """The optimizer's state by `<parameter>.<state>`, such as `lm_head.weight.exp_avg`, with lazy tensors.

        Where the files hold no names, a position stands for the parameter. Where several optimizers have the same
        parameter, each key starts with its optimizer's number. It is empty if the checkpoint has no optimizer, and
        raises an `UnshardError` if the state is there but cannot be trusted.
        """
        trusted = Catalog(self.info, optimizers=trusted_optimizers(self._catalog))
        return dict(_lazy(self._source, trusted.optimizer_entries()))

    @cached_property
    def param_groups(self) -> list[dict[str, Any]]:
        """The parameter groups of all optimizers: each one's hyperparameters, and under `"params"` its parameters."""
        groups = [group for optimizer in trusted_optimizers(self._catalog) for group in optimizer.groups]
        return list(_lazy(self._source, groups))

    @cached_property
    def extra(self) -> dict[Any, Any]:
        """The entries beside the model and the optimizer, such as a scheduler's state, with lazy tensors."""
        return dict(_lazy(self._source, fully_read(self._catalog.extra)))

    def __enter__(self) -> "Checkpoint":
        """Returns the checkpoint itself."""
        return self

    def __exit__(self, *_: object) -> None:
        """Closes the checkpoint's files."""
        self._source.close()

    def __repr__(self) -> str:
        return f"<Checkpoint: {self.info.format}, {len(self._catalog.model)} tensors>"


def _lazy(source: OpenSource, tree: Any) -> Any:
    """Returns a copy of `tree` with a `LazyTensor` in place of each tensor."""
    names = {tensor: path for path, tensor in leaves(tree, Tensor)}
    return map_leaves(tree, lambda leaf: LazyTensor(source, names[leaf], leaf) if isinstance(leaf, Tensor) else leaf)


def open(source: Sources, **options: Unpack[OpenOptions]) -> Checkpoint:
    """Opens any checkpoint as the plain model. Only metadata is read until a tensor is asked for.

        rows = unshard.open("run/step-1000").model["lm_head.weight"][:8].numpy()

    Args:
        source: A source, as `convert` takes it.
        **options: The options of reading, as in `convert`, such as `like`, `key`, `rename` and `dtype`. With
            `check_slices=False`, a slice is given without reading the rest of what its checksum covers.

    Returns:
        The checkpoint's `model`, `optimizer`, `param_groups`, `extra` and `info`, with lazy tensors.
    """
    checked = Options(OpenOptions, options)
    with files_closed() as to_close, notices_on_success():
        origin = Source.of(source, checked)
        catalog = origin.plain(origin.find())
        Reader(Budget.of()).prove(catalog.model.items())
        to_close.remove(origin.storage)
        return Checkpoint(catalog, OpenSource(origin.storage, check_slices=checked.check_slices))
