"""Steps that change values, or that add or drop some."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from unshard.catalog import Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.operations.arithmetic import Sum
from unshard.catalog.operations.moves import concatenated, window
from unshard.catalog.operations.zeros import if_zero, zeros
from unshard.edits.recipes.steps.weights import Wanted, Weight, Weights, pattern, replaced, respelled
from unshard.errors import UnsupportedError
from unshard.messages import counted, listed, notice

_MASTERS = ("fp32_param", "master_param")
_OF_GRADIENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum")


@dataclass(frozen=True)
class AddOne:
    """Adds 1, for a norm that the framework stores around zero. It is the only step that may round.

    Master weights get it too, and an optimizer's moments do not.
    """

    words: str

    def apply(self, weights: Weights) -> Weights:
        return self._add(weights, 1)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return self._add(weights, -1)

    def _add(self, weights: Weights, offset: int) -> Weights:
        def change(match: re.Match[str], weight: Weight) -> Weights:
            if weight.state in _OF_GRADIENTS:
                return {match.string: weight}
            if weight.state and weight.state not in _MASTERS:
                raise UnsupportedError(
                    f"The other layout adds {offset} to {listed(weight.origins)}, and unshard does not know whether "
                    f"its {weight.state!r} must follow."
                )
            shape, dtype = weight.tensor.shape, weight.tensor.dtype
            return {match.string: weight.but(Tensor.of(shape, dtype, Sum((weight.tensor,), dtype, offset=offset)))}

        return replaced(weights, self.words, change)


@dataclass(frozen=True)
class Trim:
    """Cuts off the padding past `rows` from the tensors of these whole names.

    It comes back as zeros, as many as the reference has. Put it before any step that renames them.
    """

    names: Sequence[str]
    rows: int | None

    def apply(self, weights: Weights) -> Weights:
        rows = self.rows
        padded = [name for name in self.names if rows and name in weights and weights[name].tensor.shape > (rows + 1,)]
        if not rows or not padded:
            return weights
        notice(f"Cut to the vocabulary's {counted(rows, 'row')}, since the rest is padding: {listed(padded)}.")
        return self._resize(weights, padded, cache(lambda tensor: window(tensor, tensor.box.along(0, 0, rows))))

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        rows = max((wanted[name][0] for name in self.names if name in wanted), default=0)
        short = [name for name in self.names if name in weights and weights[name].tensor.shape < (rows,)]
        if short:
            notice(f"Padded with zeros to {counted(rows, 'row')}: {listed(short)}.")

        def pad(tensor: Tensor) -> Tensor:
            return concatenated([tensor, zeros((rows - tensor.shape[0], *tensor.shape[1:]), tensor.dtype)])

        return self._resize(weights, short, cache(pad))

    def _resize(self, weights: Weights, names: Iterable[str], resize: Callable[[Tensor], Tensor]) -> Weights:
        return weights | {name: weights[name].but(resize(weights[name].tensor)) for name in names}


@dataclass(frozen=True)
class Drop:
    """Leaves out what is not learned, such as a table that the model computes when it is built."""

    words: str

    def apply(self, weights: Weights) -> Weights:
        if names := list(filter(pattern(self.words).search, weights)):
            notice(f"Left out, since they are not learned and the other layout lacks them: {listed(names, 3)}.")
        return replaced(weights, self.words, lambda *_: {})

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        return weights


@dataclass(frozen=True)
class Zero:
    """Leaves out a bias of the matrix `beside`, which the Hugging Face model lacks. It must be zero."""

    words: str
    beside: str

    def apply(self, weights: Weights) -> Weights:
        result = dict(weights)
        for match in filter(None, map(pattern(self.words).search, weights)):
            if (matrix := respelled(match, self.beside)) in weights:
                result[matrix] = _without_bias(weights[matrix], result.pop(match.string), "the Hugging Face model")
        return result

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        def change(match: re.Match[str], weight: Weight) -> Weights:
            bias = Weight(zeros(weight.tensor.shape[:1], DTYPES["float32"]), ())
            return {match.string: weight, respelled(match, self.words): bias}

        return replaced(weights, self.beside, change)


@dataclass(frozen=True)
class Bias:
    """Gives a layer that has no bias one of zeros, where the Hugging Face model needs it.

    On the way back it goes if the reference lacks it, and must then be zero. Put it before the layer's other steps.
    """

    words: str

    def apply(self, weights: Weights) -> Weights:
        def change(match: re.Match[str], weight: Weight) -> Weights:
            name = respelled(match, f"{self.words}.bias")
            bias = weights.get(name) or Weight(zeros(weight.tensor.shape[:1], weight.tensor.dtype), ())
            return {match.string: weight, name: bias}

        return replaced(weights, f"{self.words}.weight", change)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        result = dict(weights)
        for match in filter(None, map(pattern(f"{self.words}.bias").search, weights)):
            matrix = respelled(match, f"{self.words}.weight")
            if matrix in weights and matrix in wanted and match.string not in wanted:
                result[matrix] = _without_bias(weights[matrix], result.pop(match.string), "the other model")
        return result


def _without_bias(matrix: Weight, bias: Weight, model: str) -> Weight:
    refusal = (
        f"{listed(bias.origins)} is not zero, and {model} has no such bias. Without it the model would compute "
        "something else."
    )
    return matrix if matrix.state else matrix.but(if_zero(matrix.tensor, bias.tensor, refusal))
