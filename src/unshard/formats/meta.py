"""Meta's own Llama checkpoints: `consolidated.NN.pth` for each tensor-parallel rank, and a params.json."""

import re
from dataclasses import replace

from unshard.catalog import Catalog, Tensor
from unshard.catalog.operations.moves import concatenated
from unshard.edits.configs import META
from unshard.edits.joining.replicas import one_of
from unshard.errors import DamageError
from unshard.formats.base import FolderFormat, Request
from unshard.formats.files import read_file, read_json
from unshard.info import Info
from unshard.storage import Location, Stat

_SHARD = re.compile(r"consolidated\.[0-9]{2}\.pth")
_EMBEDDING, _QUERIES = "tok_embeddings.weight", "layers.0.attention.wq.weight"
_BY_ROWS = re.compile(r"output\.weight|layers\.[0-9]+\.(attention\.w[qkv]|feed_forward\.w[13])\.weight")
_BY_COLUMNS = re.compile(r"layers\.[0-9]+\.(attention\.wo|feed_forward\.w2)\.weight")
_REPLICATED = re.compile(r"rope\.freqs|(layers\.[0-9]+\.(attention|ffn)_)?norm\.weight")


def _recognises(children: dict[str, Stat]) -> bool:
    return META in children and any(map(_SHARD.fullmatch, children))


def _read(folder: Location, request: Request) -> list[Catalog] | None:
    """Joins the tensor-parallel shards into one catalog. Returns None for a model whose splits are not known."""
    files = sorted(filter(_SHARD.fullmatch, folder.children()))
    params = read_json(folder / META, dict)
    shards = [read_file(folder / file).catalog(request.key) for file in files]
    first, width = shards[0].model, params.get("dim")
    dims = {name: _split_dim(name, tensor, width) for name, tensor in first.items()}
    is_known = all(dim is not None or _REPLICATED.fullmatch(name) for name, dim in dims.items())
    if not is_known or _QUERIES not in first or any(shard.model.keys() != first.keys() for shard in shards):
        return None  # another of Meta's models, whose shards only a reference can join

    def join(name: str) -> Tensor:
        copies, dim = [shard.model[name] for shard in shards], dims[name]
        return one_of(name, copies, files, None) if dim is None else concatenated(copies, dim)

    catalog = replace(shards[0], info=Info("Meta Llama", len(files)), model={name: join(name) for name in first})
    sizes = params.get("head_dim"), params.get("n_heads")
    rows = sizes[0] * sizes[1] if all(type(size) is int for size in sizes) else width
    if catalog.model[_QUERIES].shape[0] != rows or files[-1] != f"consolidated.{len(files) - 1:02}.pth":
        request.refuse(
            DamageError(
                f"The shards in {folder} make {_QUERIES!r} {catalog.model[_QUERIES]}, and {META} has it {rows} rows. "
                "A shard is missing, or is another model's.",
                path=folder,
            )
        )
    return [replace(catalog, configs={META: params})]


def _split_dim(name: str, shard: Tensor, width: object) -> int | None:
    """Returns the dimension along which Llama splits this tensor, or None. `width` is the model's hidden size."""
    if len(shard.shape) != 2:
        return None
    if name == _EMBEDDING:  # Llama 2 splits it by columns, and Llama 3 by rows
        return 0 if shard.shape[1] == width else 1
    return 0 if _BY_ROWS.fullmatch(name) else 1 if _BY_COLUMNS.fullmatch(name) else None


FORMAT = FolderFormat(name="meta", recognises=_recognises, read=_read, reads=_SHARD)
