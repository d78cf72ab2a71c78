"""One file that `torch.load(weights_only=True)` opens.

The pickle holds only what that accepts. A record of unshard's own, which torch ignores, keeps the exact types.
"""

import sys
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from unshard.catalog import Catalog, OptimizerState, Tensor
from unshard.catalog.catalog import RUNNING_JOB
from unshard.catalog.output import WHOLE, OutputFile, Segment
from unshard.catalog.values import map_leaves
from unshard.containers.document import compact, to_document
from unshard.containers.torch_writer import append_torch_archive
from unshard.edits.parts import Part, constant
from unshard.errors import UnshardError
from unshard.formats.layout import Layout, one_or_list
from unshard.messages import listed
from unshard.notices import notice


def layout(catalog: Catalog, name: str, part: Part) -> Layout:
    catalog = replace(catalog, optimizers=[replace(o, state=map_leaves(o.state, _untied)) for o in catalog.optimizers])

    def describe(key_of: Callable[[Tensor], str]) -> bytes:
        numbers: dict[Tensor, int] = {}
        document = to_document(catalog, lambda tensor: numbers.setdefault(tensor, len(numbers)))
        tensors = [{"dtype": t.dtype.name, "shape": t.shape, "key": key_of(t)} for t in numbers]
        return compact({**document, "saved": catalog.info.format == RUNNING_JOB, "tensors": tensors})

    segments: list[Segment] = []
    append_torch_archive(segments, loadable(_contents(catalog, part)), describe)
    return Layout([OutputFile(name, segments, WHOLE)])


def _untied(value: Any) -> Any:
    """Parameters that shared one step count would each advance it."""
    return replace(value) if isinstance(value, Tensor) else value


def _contents(catalog: Catalog, part: Part) -> Any:
    model = OrderedDict(catalog.model | catalog.model_values)
    if part != "all":
        return model if part == "model" else one_or_list(catalog, _state_dict)
    own = {"model_state_dict": model} if model else {}
    return beside(own, catalog, "optimizer_state_dict", _state_dict)


def beside(own: dict[str, Any], catalog: Catalog, key: str, form: Callable[[OptimizerState], object]) -> dict[Any, Any]:
    """`own`, the optimizers under `key`, and all other entries."""
    own = own | ({key: one_or_list(catalog, form)} if catalog.optimizers else {})
    own |= {"per_rank": catalog.per_rank} if any(catalog.per_rank) else {}
    if clashes := own.keys() & catalog.extra.keys():
        raise UnshardError(
            f"The entry {listed(clashes)} has a name that the result needs. Write it with --to 'sharded'."
        )
    return own | catalog.extra


def _state_dict(optimizer: OptimizerState) -> dict[str, Any]:
    """A stock optimizer matches state by position, even where there are names."""
    if not optimizer.ordered:
        notice(
            "The parameters' order and groups are not known in full, so the optimizer state is keyed by name. "
            "Load it with unshard.load: a stock load_state_dict would match it by position."
        )
        return {"state": optimizer.state, "param_groups": optimizer.groups}
    positions = {key: position for position, key in enumerate(optimizer.parameters)}
    groups = [
        {**group, "params": [positions[key] for key in group["params"]]}
        | ({} if optimizer.by_position else {"param_names": group["params"]})
        for group in optimizer.groups
    ]
    state = {position: optimizer.state[key] for key, position in positions.items() if key in optimizer.state}
    return {"state": state, "param_groups": groups}


def loadable(tree: Any) -> Any:
    """The nearest values that `weights_only` accepts."""
    changed: set[str] = set()
    numpy = sys.modules.get("numpy")

    def visit(value: Any) -> Any:
        if isinstance(value, dict):
            kind = type(value) if type(value) in (OrderedDict, Counter) else dict
            return kind({visit(key): visit(item) for key, item in value.items()})
        if type(value) in (list, tuple, set):
            return type(value)(map(visit, value))
        if isinstance(value, Namespace):
            nearest: Any = visit(vars(value))
        elif isinstance(value, frozenset):
            nearest = tuple(sorted(map(visit, value), key=repr))
        elif isinstance(value, PurePath):
            nearest = str(value)
        elif numpy and isinstance(value, numpy.ndarray | numpy.generic):
            is_array = isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc"
            nearest = constant(value) if is_array else value.tolist()
        else:
            return value
        changed.add(type(value).__name__)
        return nearest

    result = visit(tree)
    if changed:
        notice(f"So that torch.load needs no trust, it gets plain values for: {listed(sorted(changed))}.")
    return result
