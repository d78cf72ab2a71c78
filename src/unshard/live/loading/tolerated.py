"""Names that only one side has, and that a strict load still passes over, with a notice."""

from collections.abc import Collection, Sequence

from unshard.api.references import documents_of, is_pretrained
from unshard.discovery.found import FoundCheckpoint
from unshard.edits.adapters.peft import ADAPTER_TENSOR, has_adapters, is_adapter_folder
from unshard.edits.configs import model_config
from unshard.edits.fit import Fit, Outline
from unshard.edits.names.naming import all_names
from unshard.edits.names.renumber import NUMBER
from unshard.edits.recipes.frameworks.base import DERIVED
from unshard.edits.recipes.in_memory import in_memory
from unshard.edits.settings import Edits

_OF_LAYERS = (".weight", ".bias", ".running_mean", ".running_var")


def tolerated_names(result: Fit, outlines: Sequence[Outline], checkpoint: FoundCheckpoint, edits: Edits) -> set[str]:
    """Returns the missing and unexpected names that a strict load accepts."""
    wanted = {name for outline in outlines for name in outline.skeleton}
    tolerated = {name for name in result.missing if name in DERIVED}
    if has_adapters(wanted):
        tolerated |= _other_half(result, all_names(checkpoint.parts))
    memory = edits.configs.running and in_memory(None, edits.configs.running, ())
    if memory and (model := memory.installed):
        modules = {_module(name) for name in wanted}
        tolerated |= {name for name in result.missing if model.may_lack(name)}
        tolerated |= {name for name in result.unexpected if model.computes(name)}
        # A published folder has the heads of its pre-training. Further layers or biases are another matter.
        heads = [name for name in result.unexpected if not NUMBER.search(name) and _module(name) not in modules]
        tolerated |= set(heads) if model_config(documents_of(checkpoint)) else set()
        # It may also be older than a model's own vector, such as wav2vec2's mask for training. Layers are never spared.
        vectors = [name for name in result.missing if not NUMBER.search(name) and not name.endswith(_OF_LAYERS)]
        tolerated |= set(vectors) if is_pretrained(checkpoint) else set()
    return tolerated


def _other_half(result: Fit, saved: Collection[str]) -> set[str]:
    """Returns the missing names that a PEFT model's other load fills: its base and its adapter come separately."""
    if not has_adapters(saved):
        return {name for name in result.missing if ADAPTER_TENSOR.fullmatch(name)}
    is_base = (
        name for name in result.missing if not ADAPTER_TENSOR.fullmatch(name) and ".modules_to_save." not in name
    )
    return set(is_base) if is_adapter_folder(saved) else set()


def _module(name: str) -> str:
    return name.rpartition(".")[0] or name
