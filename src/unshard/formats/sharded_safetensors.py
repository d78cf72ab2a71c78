"""PyTorch's sharded safetensors: each file says where its boxes start, and nothing says how large a tensor is."""

from collections.abc import Sequence

from unshard.catalog import Catalog, Origin, Tensor, Trait
from unshard.catalog.operations.moves import placed
from unshard.catalog.tensor import checked_box, checked_shape
from unshard.errors import DamageError, parsing
from unshard.formats.base import Request, Saved
from unshard.formats.safetensors import OWN_METADATA
from unshard.info import Info
from unshard.messages import notice
from unshard.schema import decode_json, expect

SHARDING_METADATA = "DCP_SHARDING_INFO"


def recognises(files: Sequence[Saved]) -> bool:
    return all(SHARDING_METADATA in saved.metadata for saved in files)


def read(files: Sequence[Saved], request: Request) -> list[Catalog]:
    """Returns a part for each file. A tensor's shape is taken to end where its furthest box does."""
    folder = files[0].location.parent
    if any(OWN_METADATA in saved.metadata for saved in files):
        raise DamageError(
            f"{files[0].location} is one shard from unshard.save, and needs the unshard.json of its checkpoint. Give "
            "the whole folder. If that has no unshard.json, the save did not finish: use an earlier checkpoint.",
            path=files[0].location,
        )
    shapes: dict[str, tuple[int, ...]] = {}
    boxes = []
    for saved in files:
        with parsing(saved.location):
            offsets = decode_json(saved.metadata[SHARDING_METADATA], dict)
            expect([offsets.get(name) for name in saved.tree], [{"saved_offsets": list}])
            boxes.append({name: checked_box(offsets[name]["saved_offsets"], t.shape) for name, t in saved.tree.items()})
            for name, box in boxes[-1].items():
                ends = expect(shapes.get(name, box.end), (int,) * len(box.end))
                shapes[name] = checked_shape(list(map(max, ends, box.end)))
    ranks = {name.split("-")[1] for saved in files if (name := saved.location.name).startswith("shard-")}
    if ranks and not request.has_reference:
        notice(
            f"The files in {folder} do not say how many ranks saved, so a missing last one would go unnoticed."
            + request.advise("like", "{} checks that.")
        )

    info = Info("sharded safetensors", len(ranks) or None)
    parts = []
    for saved, file_boxes in zip(files, boxes, strict=True):
        tensors: dict[str, Tensor] = saved.tree
        model = {name: placed(shapes[name], t, [(t.box, file_boxes[name])]) for name, t in tensors.items()}
        parts.append(Catalog(info, model, origin=Origin(saved.location.name, stage=0), traits=Trait.SORTED))
    return parts
