"""Optimizer state that Megatron saves in another form than the weights, under the same names and shapes.

The arguments of the job say so, but not every trainer saves them. So a sample of the values is asked too.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unshard.catalog import Array, Box, Computation, Inputs, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.engine import Budget, Reader
from unshard.errors import UnsupportedError

MASTER = "fp32_param"
_EXPERT_FC1 = re.compile(r".*\.(?P<kind>experts|shared_experts)\.(local_experts\.[0-9]+\.)?linear_fc1\.weight[0-9]*")
_SAMPLE = 1 << 12

State = dict[str, dict[str, Any]]


def restore_masters(state: State, model: Mapping[str, Any]) -> None:
    """Rebuilds the fp32 masters in `state` where they were saved as remainders.

    The precision-aware optimizer keeps only the 16 bits of each master that the bfloat16 weight lacks.
    """
    names = [name for name, values in state.items() if MASTER in values and name in model and model[name].box.size]
    for dtype in {model[name].dtype for name in names} - {DTYPES["float32"]}:
        alike = [name for name in names if model[name].dtype == dtype]
        # Matrices are preferred: a norm's weights and a bias may well be whole numbers.
        sample = min(alike, key=lambda name: (len(model[name].shape) < 2, model[name].box.size))
        if not _are_remainders(state[sample][MASTER], model[sample]):
            continue
        if dtype.name != "bfloat16":
            raise UnsupportedError(
                f"Its master weights are remainders (store_param_remainders) of bfloat16 weights, and {sample!r} is "
                f"{model[sample]}. Convert only the model."
            )
        for name in alike:
            rejoined = _Rejoined((model[name], state[name][MASTER]))
            state[name][MASTER] = Tensor.of(model[name].shape, DTYPES["float32"], rejoined)


def _are_remainders(master: Tensor, weight: Tensor) -> bool:
    """Says whether a saved master holds only the weight's low bits, judged by its dtype or a sample."""
    if not master.dtype.is_floating:
        return True
    masters, weights = _read_samples(master, weight, next(weight.box.blocks(_SAMPLE)))
    return bool((masters == masters.round()).all() and (masters != weights).any())


@dataclass(eq=False)
class _Rejoined(Computation):
    """An fp32 master, computed from a bfloat16 weight and its remainder.

    A weight was rounded up where its remainder is negative, so adding the two as integers gives the master.
    """

    def scratch(self, box: Box) -> int:
        return 16 * box.size

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        out[...] = inputs.read(0)
        out <<= 16
        out += inputs.numbers(1).astype("int32").view("u4")


def refuse_interleaved(state: State, model: Mapping[str, Any], args: Any) -> None:
    """Refuses optimizer state whose rows are in another order than its weight's.

    Under GLU interleaving, experts' weights are saved as gate then up, and their state as it was in memory.
    """
    first = {match["kind"]: name for name in reversed(state) if (match := _EXPERT_FC1.fullmatch(name))}
    settings = {"experts": "moe_mlp_glu_interleave_size", "shared_experts": "moe_shared_expert_glu_interleave_size"}
    for kind, name in first.items():
        is_on = kind == "experts" or getattr(args, "use_grouped_gemm_for_shared_expert", False)
        if (is_on and getattr(args, settings[kind], None)) or _has_other_order(
            state[name].get(MASTER), model.get(name)
        ):
            raise UnsupportedError(
                f"Its state of {name!r} has the gate and up rows interleaved ({settings[kind]}), and the weight does "
                "not. Convert only the model."
            )


def _has_other_order(master: Tensor | None, weight: Tensor | None) -> bool:
    """Says whether a master's rows are in another order than its weight's. One column shows every row."""
    if master is None or weight is None or len(weight.shape) < 2 or not weight.box.size:
        return False
    import numpy

    column = Box.whole((*(1,) * (len(weight.shape) - 2), weight.shape[-2], 1))
    masters, weights = _read_samples(master, weight, column)
    rounding = 0.1 * numpy.linalg.norm(weights)  # float8 rounds by less
    return bool(numpy.linalg.norm(masters - weights) > rounding)


def _read_samples(master: Tensor, weight: Tensor, box: Box) -> list[Array]:
    reader = Reader(Budget.of())
    reader.prove([(MASTER, master), ("weight", weight)])
    return [reader.read(tensor, box).view(tensor.dtype.numpy).astype("float64") for tensor in (master, weight)]
