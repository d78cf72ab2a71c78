"""A `torch_dist` folder with a model's weights, from which a Megatron job starts under any parallelism.

Megatron's loader asks for its own keys, so this does the reverse of `keys.py`: it stacks experts and like layers, and
cuts fused tensors into components. Where the job's layer spec decides a key, the same bytes get each of them.
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import accumulate, product
from typing import Any

from unshard.catalog import Catalog, Tensor
from unshard.catalog.operations.moves import window
from unshard.catalog.operations.views import reshaped
from unshard.catalog.output import WHOLE, OutputFile, Segment
from unshard.containers.torch_writer import append_torch_archive
from unshard.edits.configs import CONFIG, Config, model_config, text_settings
from unshard.edits.recipes.frameworks.megatron_norms import other_spellings
from unshard.edits.recipes.layers import delta_net_rows, mamba_rows
from unshard.edits.recipes.steps.weights import has_any
from unshard.errors import MismatchError, UsageError
from unshard.formats.base import OutputPlan, Target
from unshard.formats.dcp.reader import METADATA
from unshard.formats.dcp.writer import Entries
from unshard.formats.megatron.reader import BACKEND, COMMON
from unshard.options import flag

OWN_FILES = re.compile(r"common\.pt|metadata\.json")  # beside those of any DCP folder
_BACKENDS = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
_BACKENDS |= {"common_backend": "torch", "common_backend_version": 1}
_LAYER = re.compile(r"(?<=^decoder\.layers\.)([0-9]+)\.")
_EXPERT = re.compile(r"(?<=\.experts\.)local_experts\.([0-9]+)\.")
_FUSED = re.compile(r".*\.(?P<module>mixer|self_attention)\.(?P<layer>in_proj|conv1d)\.(weight|bias)")
Index = tuple[int, ...]


def plan_files(catalog: Catalog, target: Target) -> OutputPlan:
    if target.part != "model":
        raise UsageError(
            f"A Megatron folder gets only the weights. Leave out {flag('part')}, or choose another format."
        )
    config, is_stacked = model_config(catalog.configs), _has_like_layers(catalog.model)
    stacks: dict[str, dict[Index, Tensor]] = {}
    for name, tensor in _in_parts(catalog.model, config):
        key, index = _key_and_index(name, is_stacked)
        stacks.setdefault(key, {})[index] = tensor
    entries, aliases, modules = Entries(target.max_shard_size), [], dict[str, Index]()
    for key, members in stacks.items():
        counts = _counts(key, members)
        spellings = [key, *(alias for alias in other_spellings(key) if alias not in stacks)]
        entries.add_stack(spellings, counts, {i: reshaped(t, (*(1,) * len(i), *t.shape)) for i, t in members.items()})
        aliases += spellings[1:]
        modules |= {module: counts for spelling in spellings for module in _modules_with_state(spelling)}
    states = [key for module, counts in modules.items() for key in _state_keys(module, counts)]
    entries.add_object(states, [None])
    record = {"plain": True, "ties": {}, "ordered": False, "aliases": aliases + states}
    record["configs"] = {CONFIG: config} if config else {}
    common: list[Segment] = []
    layers = {} if is_stacked else {"content_metadata": {"non_homogeneous_layers": True}}
    append_torch_archive(common, {"checkpoint_version": 3.0, "iteration": 0, **layers})
    files = [OutputFile(COMMON, common, WHOLE), OutputFile(METADATA, [entries.metadata(None, record)])]
    return OutputPlan([*entries.files, *files], (BACKEND, lambda _: json.dumps(_BACKENDS).encode()))


def _has_like_layers(model: Mapping[str, Tensor]) -> bool:
    """Says whether Megatron stacks this model's layers. It numbers those of DeepSeek and of hybrids in any case."""
    layers: dict[str, set[str]] = {}
    for name in model:
        if match := _LAYER.search(name):
            layers.setdefault(match[1], set()).add(name[match.end() :])
    is_numbered = has_any(model, "linear_kv_up_proj", "in_proj", "decoder.final_norm")
    return not is_numbered and len(set(map(frozenset, layers.values()))) == 1


def _in_parts(model: Mapping[str, Tensor], config: Config | None) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors under Megatron's keys, with those that it keeps as components cut into them."""
    for name, tensor in model.items():
        name = re.sub(r"conv1d_(weight|bias)$", r"conv1d.\1", name)
        name = re.sub(r"mtp_model_layer\.(?!layers\.)", "transformer_layer.", name)
        if not (match := _FUSED.fullmatch(name)):
            yield name, tensor
            continue
        if config is None:
            raise UsageError(f"Megatron keeps {name!r} in parts, whose sizes are in the config. Pass {flag('config')}.")
        is_mamba = match["module"] == "mixer"
        rows = list((mamba_rows if is_mamba else delta_net_rows)(text_settings(config)).items())
        rows = rows[is_mamba : is_mamba + 3] if match["layer"] == "conv1d" else rows
        for (component, length), start in zip(rows, accumulate((n for _, n in rows), initial=0), strict=False):
            yield f"{name}.{component}", window(tensor, tensor.box.along(0, start, length))


def _key_and_index(name: str, is_stacked: bool) -> tuple[str, Index]:
    """Returns the key of the stack that a tensor belongs to, and its layer's and expert's numbers in that."""
    index = []
    for pattern, replacement in [(_LAYER, "")] * is_stacked + [(_EXPERT, "experts.")]:
        if match := pattern.search(name):
            name = pattern.sub(replacement, name)
            index.append(int(match[1]))
    return name, tuple(index)


def _counts(key: str, members: Mapping[Index, Tensor]) -> Index:
    """Returns a stack's length along each stacked axis, and refuses one with missing or unlike members."""
    counts = tuple(max(numbers) + 1 for numbers in zip(*members, strict=True))
    if members.keys() != set(product(*map(range, counts))) or len(set(map(str, members.values()))) > 1:
        raise MismatchError(f"Megatron stacks the tensors of {key!r}, and some are missing or unlike the others.")
    return counts


def _modules_with_state(key: str) -> list[str]:
    """Returns the modules around a tensor whose `_extra_state` the loader may ask for."""
    module = re.sub(r"\.(weight|bias)\.\w+$", ".weight", key).rpartition(".")[0]
    is_attention = module.endswith(".linear_proj")
    return [module, *([module.removesuffix("linear_proj") + "core_attention"] if is_attention else [])]


def _state_keys(module: str, counts: Index) -> list[str]:
    """Returns the key of a module's `_extra_state` for each member of its stack."""

    def spelled(numbers: Any) -> str:
        return ".".join(map(str, numbers))

    counts = counts or (1,)
    return [f"{module}._extra_state/shard_{spelled(i)}_{spelled(counts)}" for i in product(*map(range, counts))]
