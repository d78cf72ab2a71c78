"""A torch.distributed.checkpoint folder, written without torch.

The model alone is a flat state dict. With other parts it is `{"model": ..., "optimizer": ..., ...}`, the optimizer
keyed by name as `get_state_dict` has it.
"""

from collections.abc import Iterator
from typing import Any

from unshard.catalog import Box, Catalog, OptimizerState, Tensor
from unshard.catalog.operations.moves import window
from unshard.catalog.output import WHOLE, OutputFile, Segment
from unshard.catalog.values import leaves
from unshard.containers.document import compact
from unshard.containers.pickler import Call, New, Pairs, pickled
from unshard.containers.torch_writer import append_torch_archive
from unshard.containers.unpickle import Global
from unshard.edits.parts import without_stand_ins
from unshard.errors import UnsupportedError
from unshard.formats.base import Layout, Target
from unshard.formats.dcp.reader import METADATA
from unshard.formats.layout import DEFAULT_SHARD_BYTES
from unshard.formats.torch_save import beside, loadable
from unshard.messages import listed, notice

_MODULE = "torch.distributed.checkpoint.metadata"
_CHUNK_BYTES = 256 << 20  # DCP's reader loads a whole chunk, whatever part of it a rank needs


def lay_out(catalog: Catalog, target: Target) -> Layout:
    catalog = without_stand_ins(catalog)
    tree: dict[Any, Any] = catalog.model | catalog.model_values
    if target.part != "model":
        own = {"model": tree} if tree else {}
        tree = beside(own, catalog, "optimizer", _optimizer_entry)
        if altered := [path for entries in (catalog.extra, *catalog.per_rank) for path in _altered(entries)]:
            notice(f"DCP turns keys into text and drops empty dicts, which changes {listed(dict.fromkeys(altered))}.")
    data = _DataFiles(target.max_shard_size or DEFAULT_SHARD_BYTES)
    paths, entries, places = {}, {}, []
    for path, value in _flattened(loadable(tree), ()):
        key = ".".join(map(str, path))
        if key in paths:
            raise UnsupportedError(f"Two entries collide under DCP's name {key!r}. Write a torch file instead.")
        paths[key] = path
        if isinstance(value, Tensor):
            chunks = data.add_tensor(value)
            entries[key] = _tensor_metadata(value, list(chunks))
            places += [(_index(key, box, number), place) for number, (box, place) in enumerate(chunks.items())]
        else:
            entries[key] = _new("BytesStorageMetadata")
            places.append((_new("MetadataIndex", fqn=key, offset=None, index=None), data.add(value, 0)))
    own_record = {"plain": catalog.plain, "ties": catalog.ties, "ordered": all(o.ordered for o in catalog.optimizers)}
    metadata = _new(
        "Metadata",
        state_dict_metadata=entries,
        planner_data=paths,
        storage_data=Pairs(places),
        storage_meta=None,
        version="1.0.0",
        unshard=compact(own_record).decode(),
    )
    return Layout(data.files, (METADATA, lambda _: pickled(metadata)))


def _altered(tree: Any, path: str = "") -> Iterator[str]:
    """Returns the dicts that do not come back from DCP as they are."""
    for inner, found in leaves(tree, dict, path):
        if inner and not (found and all(type(key) is str for key in found)):
            yield inner
        for key, value in found.items():
            yield from _altered(value, f"{inner}.{key}".lstrip("."))


def _optimizer_entry(optimizer: OptimizerState) -> dict[str, Any]:
    """An optimizer that was built from `named_parameters()` asks for `param_names`, and no other minds them."""
    groups = [
        group if optimizer.by_position else {**group, "param_names": group["params"]} for group in optimizer.groups
    ]
    return {"state": optimizer.state, "param_groups": groups}


class _DataFiles:
    def __init__(self, most: int) -> None:
        self.files: list[OutputFile] = []
        self._most = most
        self._segments: list[Segment] = []
        self._size = 0
        self._tensors: dict[Tensor, dict[Box, New]] = {}

    def add(self, value: Any, nbytes: int) -> New:
        if not self.files or self._size + nbytes > self._most:
            self._segments, self._size = [], 0
            self.files.append(OutputFile(f"__0_{len(self.files)}.distcp", self._segments, WHOLE))
        start, length = self._size, append_torch_archive(self._segments, value)
        self._size += length
        place = {"relative_path": self.files[-1].name, "offset": start, "length": length}
        return New(Global("torch.distributed.checkpoint.filesystem", "_StorageInfo"), place)

    def add_tensor(self, tensor: Tensor) -> dict[Box, New]:
        """Tied names share their chunks."""
        if tensor not in self._tensors:
            boxes = list(tensor.box.blocks(_CHUNK_BYTES // tensor.dtype.itemsize)) or [tensor.box]
            chunks = {box: window(tensor, box) for box in boxes}
            self._tensors[tensor] = {box: self.add(chunk, chunk.nbytes) for box, chunk in chunks.items()}
        return self._tensors[tensor]


def _flattened(tree: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """As DCP does: through every dict, and through the lists that hold a dict or a tensor."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from _flattened(value, (*path, str(key)))
    elif type(tree) is list and _is_nested(tree):
        for index, value in enumerate(tree):
            yield from _flattened(value, (*path, index))
    else:
        yield path, tree


def _is_nested(items: list[Any]) -> bool:
    return any(isinstance(item, dict | Tensor) or (type(item) is list and _is_nested(item)) for item in items)


def _new(name: str, **fields: Any) -> New:
    return New(Global(_MODULE, name), fields)


def _size(numbers: tuple[int, ...]) -> Call:
    return Call(Global("torch", "Size"), (numbers,))


def _index(key: str, box: Box, number: int) -> New:
    return _new("MetadataIndex", fqn=key, offset=_size(box.offset), index=number)


def _tensor_metadata(tensor: Tensor, boxes: list[Box]) -> New:
    strided = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(Global(_MODULE, "_MEM_FORMAT_ENCODING"), (0,))
    properties = (Global("torch", tensor.dtype.name), strided, False, contiguous, False)
    return _new(
        "TensorStorageMetadata",
        properties=New(Global(_MODULE, "TensorProperties"), properties),
        size=_size(tensor.shape),
        chunks=[_new("ChunkStorageMetadata", offsets=_size(box.offset), sizes=_size(box.shape)) for box in boxes],
    )
