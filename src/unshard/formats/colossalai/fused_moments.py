"""ColossalAI's HybridParallelPlugin puts a fused weight back in plain order, but joins its moments rank by rank."""

import re

from unshard.catalog import OptimizerState, Tensor
from unshard.catalog.values import leaves
from unshard.errors import UnshardError, UnsupportedError
from unshard.messages import listed

_FUSED = re.compile(r"attn\.(c_attn|qkv)\.(weight|bias)$")  # what the policies of GPT-2, SAM and BLIP-2 split


def interleaving(optimizer: OptimizerState, model: dict[str, Tensor], where: object) -> UnshardError | None:
    """Returns an error if the optimizer's moments of fused weights may be interleaved by rank, or else None."""
    # torch's `state_dict` moves "params" behind the hyperparameters. This plugin copies the live groups instead.
    if not optimizer.by_position or all(list(group)[-1] == "params" for group in optimizer.groups):
        return None
    if model:
        fused = [name for name in model if _FUSED.search(name)]
    else:
        matrices = [(name, sorted(t.shape)) for name, t in leaves(optimizer.state, Tensor) if len(t.shape) == 2]
        fused = [name for name, (short, long) in matrices if long == 3 * short]
    if not fused:
        return None
    return UnsupportedError(
        f"{where} is from ColossalAI's HybridParallelPlugin, which interleaves the moments of fused QKV weights "
        f"({listed(fused, 2)}) by tensor-parallel rank, and does not record how many ranks there were. Only ColossalAI "
        "can resume from it, at the same tensor-parallel size.",
        path=where,
    )
