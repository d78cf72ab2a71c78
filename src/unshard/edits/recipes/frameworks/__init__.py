"""The frameworks that have a recipe. A new one is a module in this folder, and its record in `frameworks`."""

from functools import cache

from unshard.edits.configs import model_config
from unshard.edits.recipes.frameworks.base import Framework, Side

# Their folders bring code for transformers' names. Any other's may be written for a framework's, as InternLM2's is.
_WITH_CODE = ("deepseek_v3", "kimi_k2", "nemotron_h")


@cache
def frameworks() -> dict[str, Framework]:
    """Returns the frameworks by name, in the order in which they are tried. Most commands never load their tables."""
    from unshard.edits.recipes.frameworks import litgpt, megatron, meta, olmo_core, torchtitan

    records = (megatron.FRAMEWORK, meta.FRAMEWORK, *torchtitan.RELEASES, olmo_core.FRAMEWORK, litgpt.FRAMEWORK)
    return {framework.name: framework for framework in records}


def framework_of(side: Side) -> Framework | None:
    """Returns the framework whose names a checkpoint has, unless its own config names a class that may have them."""
    if config := model_config(side.documents):
        kind = config.get("model_type")
        is_known = any(kind in (framework.model_types or ()) for framework in frameworks().values())
        if not is_known or ("auto_map" in config and kind not in _WITH_CODE):
            return None
    return next((framework for framework in frameworks().values() if framework.recognises(side)), None)
