"""`inspect`: what a checkpoint holds, from its metadata alone."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any, Unpack

from unshard.api.source import Source
from unshard.catalog import Catalog, Tensor
from unshard.catalog.coverage import Prover
from unshard.catalog.operations.replicas import Replicas, copies_differ
from unshard.catalog.values import leaves
from unshard.errors import UnshardError
from unshard.messages import notices_on_success
from unshard.options import Options, ReadOptions, Sources
from unshard.storage import files_closed


@files_closed()
def inspect(source: Sources, **options: Unpack[ReadOptions]) -> dict[str, Any]:
    """Describes a checkpoint from its metadata alone.

        unshard.inspect("run/step-1000")["model"]["lm_head.weight"]["shape"]

    Args:
        source: A source, as `convert` takes it.
        **options: The options of reading, as in `convert`, such as `like`, `key` and `storage_options`.

    Returns:
        The dict that `unshard inspect --json` prints. It has the fields of `Info`, such as `"format"` and `"step"`.
        `"model"` and `"optimizer"` give for each tensor's name its `"dtype"`, `"shape"`, `"nbytes"`, `"pieces"`,
        `"split_dims"` and `"replicas"`, and in the model `"tied_to"`. `"source"` lists the paths, `"parts"` the kinds
        of state that are there, `"models"` the names of several models, and `"extra"` the keys of the other entries.
        `"problems"` has what the metadata shows would make `convert` refuse, and `"notices"` the notices.
    """
    problems: list[str] = []
    with notices_on_success() as notices:
        origin = Source.of(source, Options(ReadOptions, options))
        checkpoint = origin.find(problems)
        try:
            catalog = origin.plain(checkpoint)
        except UnshardError as error:
            problems.append(error.message)
            catalog = _side_by_side(checkpoint.parts)
        problems += _first_gap(catalog.model.items()) if not problems else []
        if catalog.optimizer_problem:
            problems.append(f"Optimizer state: {catalog.optimizer_problem.message}")
    state = dict(leaves(catalog.optimizer_entries(), Tensor))
    ties = catalog.ties
    contents = {
        "model": catalog.model,
        "optimizer": catalog.optimizers,
        "extra": catalog.extra,
        "per_rank": any(catalog.per_rank),
    }
    return {
        "source": [str(location) for location in origin.locations],
        **asdict(catalog.info),
        "parts": [name for name, content in contents.items() if content],
        "models": list(catalog.models),
        "model": {name: _describe(tensor) | {"tied_to": ties.get(name)} for name, tensor in catalog.model.items()},
        "optimizer": {name: _describe(tensor) for name, tensor in state.items()},
        "extra": [str(key) for key in catalog.extra],
        "problems": problems,
        "notices": notices,
    }


def _side_by_side(parts: list[Catalog]) -> Catalog:
    """Returns one catalog for parts that cannot be joined, with each part's label in front of its names."""
    if len(parts) == 1:
        return parts[0]
    model = {f"{part.origin.label}:.{name}": tensor for part in parts for name, tensor in part.model.items()}
    return replace(parts[0], model=model)


def _first_gap(tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
    """Returns the message of the first failed proof of coverage in a list, which is empty if all hold."""
    prover = Prover()
    try:
        for name, tensor in tensors:
            prover.prove(name, tensor)
    except UnshardError as error:
        return [error.message]
    return []


def _describe(tensor: Tensor) -> dict[str, Any]:
    source = tensor.pieces[0].source if tensor.pieces else None
    return {
        "dtype": tensor.dtype.name,
        "shape": list(tensor.shape),
        "nbytes": tensor.nbytes,
        "pieces": len(tensor.pieces),
        "split_dims": tensor.tiling.split_dims,
        "replicas": len(source.inputs) if isinstance(source, Replicas) and source.make_error is copies_differ else 1,
    }
