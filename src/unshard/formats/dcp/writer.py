"""A torch.distributed.checkpoint folder, written without torch.

The model alone is a flat state dict. With other state it is `{"model": ..., "optimizer": ..., ...}`, the optimizer
keyed by name as `get_state_dict` has it. What came from a DCP folder keeps its keys, so that its job can load it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unshard.catalog import Box, Catalog, DType, OptimizerState, Shape, Tensor
from unshard.catalog.operations.moves import window
from unshard.catalog.output import WHOLE, OutputFile, Segment
from unshard.catalog.values import leaves, merged_into
from unshard.containers.document import compact
from unshard.containers.pickler import Call, New, Pairs, pickled
from unshard.containers.torch_writer import append_torch_archive
from unshard.containers.unpickle import Global
from unshard.edits.parts import with_rest, without_stand_ins
from unshard.errors import UnsupportedError
from unshard.formats.base import OutputPlan, Target
from unshard.formats.dcp.reader import METADATA
from unshard.formats.torch_save import beside, loadable
from unshard.formats.writing import DEFAULT_SHARD_BYTES
from unshard.messages import listed, notice

_MODULE = "torch.distributed.checkpoint.metadata"
_CHUNK_BYTES = 256 << 20  # DCP's reader loads a whole chunk, however little of it a rank needs


def plan_files(catalog: Catalog, target: Target) -> OutputPlan:
    catalog = without_stand_ins(catalog)
    tree: dict[Any, Any] = catalog.model | catalog.model_values
    if target.part != "model":
        has_keys = catalog.path is not None and all(_is_of_dicts(optimizer.path) for optimizer in catalog.optimizers)
        if has_keys and _is_of_dicts(catalog.path):
            tree = _under_own_keys(catalog, tree)
        else:
            tree = beside({"model": tree} if tree else {}, catalog, "optimizer", _optimizer_entry)
        if altered := [path for entries in (catalog.extra, *catalog.per_rank) for path in _altered(entries)]:
            notice(f"DCP turns keys into text and drops empty dicts, which changes {listed(dict.fromkeys(altered))}.")
    entries, paths = Entries(target.max_shard_size), {}
    for path, value in _flattened(loadable(tree), ()):
        key = ".".join(map(str, path))
        if key in paths:
            raise UnsupportedError(f"Two entries collide under DCP's name {key!r}. Write a torch file instead.")
        paths[key] = path
        if isinstance(value, Tensor):
            entries.add_stack([key], (), {(): value})
        else:
            entries.add_object([key], value)
    own_record = {"plain": catalog.plain, "ties": catalog.ties, "ordered": all(o.ordered for o in catalog.optimizers)}
    return OutputPlan(entries.files, (METADATA, lambda _: entries.metadata(paths, own_record)))


def _is_of_dicts(path: tuple[Any, ...] | None) -> bool:
    """Says whether a path is known and leads only through string keys."""
    return path is not None and all(type(word) is str for word in path)


def _under_own_keys(catalog: Catalog, model: dict[str, Any]) -> dict[Any, Any]:
    """Returns the tree with the model and each optimizer at the paths that they had in the source."""
    tree = merged_into(catalog.extra, catalog.path or (), model)
    for optimizer in catalog.optimizers:
        tree = merged_into(tree, optimizer.path or (), _optimizer_entry(optimizer))
    return tree


def _altered(tree: Any, path: str = "", *, hollow_too: bool = True) -> Iterator[str]:
    """Yields the path of each dict that DCP would alter: one with keys that are no text.

    With `hollow_too`, empty ones count as well.
    """
    for inner, mapping in leaves(tree, dict, path):
        if inner and not ((mapping or not hollow_too) and all(type(key) is str for key in mapping)):
            yield inner
        for key, value in mapping.items():
            yield from _altered(value, f"{inner}.{key}".lstrip("."), hollow_too=hollow_too)


def _optimizer_entry(optimizer: OptimizerState) -> dict[str, Any]:
    """Returns an optimizer's state dict, keyed by name as `get_state_dict` has it.

    It gets `param_names`, which an optimizer built from `named_parameters()` asks for and no other minds.
    """
    if optimizer.is_flattened:
        settings = {name: group for group in optimizer.groups for name in group["params"]}
        sections = {"state": optimizer.state, "param_groups": settings}
        return {
            f"{section}.{name}.{kind}": value
            for section, entries in sections.items()
            for name, values in entries.items()
            for kind, value in values.items()
            if kind != "params"
        }
    if any(_altered([rest["values"] for rest in optimizer.rests], "rest", hollow_too=False)):
        raise UnsupportedError(
            "The optimizer keeps state under keys that DCP would turn into text. Write a torch file."
        )
    groups = [
        group if optimizer.by_position else {**group, "param_names": group["params"]} for group in optimizer.groups
    ]
    return dict(with_rest(optimizer, {"state": optimizer.state, "param_groups": groups}))


class Entries:
    """The data files of a DCP folder, and the metadata that says where each entry is."""

    def __init__(self, max_shard_size: int | None) -> None:
        self.files: list[OutputFile] = []
        self._most = max_shard_size or DEFAULT_SHARD_BYTES
        self._segments: list[Segment] = []
        self._size = 0
        self._chunks: dict[Tensor, dict[Box, New]] = {}
        self._entries: dict[str, New] = {}
        self._places: list[tuple[New, New]] = []

    def add_object(self, keys: Sequence[str], value: Any) -> None:
        """Adds one pickled value under each of `keys`."""
        place = self._append(value, 0)
        for key in keys:
            self._entries[key] = _new("BytesStorageMetadata")
            self._places.append((_new("MetadataIndex", fqn=key, offset=None, index=None), place))

    def add_stack(self, keys: Sequence[str], counts: Shape, members: Mapping[Shape, Tensor]) -> None:
        """Adds one tensor, stacked from `members`, under each of `keys`.

        Its first dimensions are `counts`, and each member has the length 1 in those.
        """
        chunks: dict[Box, New] = {}
        for index, member in members.items():
            corner = index + (0,) * (len(member.shape) - len(index))
            chunks |= {box.moved(corner): place for box, place in self._chunks_of(member).items()}
        for key in keys:
            self._entries[key] = _tensor_metadata(counts + member.shape[len(counts) :], member.dtype, list(chunks))
            self._places += [(_index(key, box, number), place) for number, (box, place) in enumerate(chunks.items())]

    def metadata(self, paths: Mapping[str, Any] | None, own_record: Any) -> bytes:
        """Returns the bytes of `.metadata`. `paths` has each key's path in the nested state dict."""
        fields = {"state_dict_metadata": self._entries, "planner_data": paths, "storage_data": Pairs(self._places)}
        return pickled(
            _new("Metadata", **fields, storage_meta=None, version="1.0.0", unshard=compact(own_record).decode())
        )

    def _append(self, value: Any, nbytes: int) -> New:
        """Appends a value to the last data file, or to a new one if that is full, and returns its place."""
        if not self.files or self._size + nbytes > self._most:
            self._segments, self._size = [], 0
            self.files.append(OutputFile(f"__0_{len(self.files)}.distcp", self._segments, WHOLE))
        start, length = self._size, append_torch_archive(self._segments, value)
        self._size += length
        place = {"relative_path": self.files[-1].name, "offset": start, "length": length}
        return New(Global("torch.distributed.checkpoint.filesystem", "_StorageInfo"), place)

    def _chunks_of(self, tensor: Tensor) -> dict[Box, New]:
        """Returns the place of each of a tensor's chunks. It appends them, unless a tied name has done so."""
        if tensor not in self._chunks:
            boxes = list(tensor.box.blocks(_CHUNK_BYTES // tensor.dtype.itemsize)) or [tensor.box]
            chunks = {box: window(tensor, box) for box in boxes}
            self._chunks[tensor] = {box: self._append(chunk, chunk.nbytes) for box, chunk in chunks.items()}
        return self._chunks[tensor]


def _flattened(tree: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields each leaf with its path as DCP does: through every dict, and through lists with a dict or a tensor."""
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


def _tensor_metadata(shape: Shape, dtype: DType, boxes: list[Box]) -> New:
    strided = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(Global(_MODULE, "_MEM_FORMAT_ENCODING"), (0,))
    properties = (Global("torch", dtype.name), strided, False, contiguous, False)
    return _new(
        "TensorStorageMetadata",
        properties=New(Global(_MODULE, "TensorProperties"), properties),
        size=_size(shape),
        chunks=[_new("ChunkStorageMetadata", offsets=_size(box.offset), sizes=_size(box.shape)) for box in boxes],
    )
