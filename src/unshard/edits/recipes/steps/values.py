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
    """Adds 1 to each element, for a norm whose weight the framework stores around zero. The way back subtracts it.

        AddOne("out_norm")

    It is the only step that may round. An optimizer's master weights get the 1 too, and its moments do not.

    Attributes:
        words: The words in the names of the tensors to change.
    """

    words: str

    def apply(self, weights: Weights) -> Weights:
        """Adds 1."""
        return self._add(weights, 1)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Subtracts 1."""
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
    """Cuts off the rows with which a framework pads its vocabulary.

        Trim(("embedding.weight", "output.weight"), config["vocab_size"])

    The way back pads with zeros, to as many rows as the reference has. Put it before any step that renames these
    tensors.

    Attributes:
        names: The whole names of the padded tensors in the framework. Unlike other steps, it takes no words or `*`.
        rows: How many rows to keep. With None nothing is cut, and the way back still pads.
    """

    names: Sequence[str]
    rows: int | None

    def apply(self, weights: Weights) -> Weights:
        """Cuts the tensors to `rows` rows."""
        rows = self.rows
        padded = [name for name in self.names if rows and name in weights and weights[name].tensor.shape[:1] > (rows,)]
        if not rows or not padded:
            return weights
        notice(f"Cut to the vocabulary's {counted(rows, 'row')}, since the rest is padding: {listed(padded)}.")
        return self._resize(weights, padded, cache(lambda tensor: window(tensor, tensor.box.along(0, 0, rows))))

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Pads the tensors with zeros to the rows that they have in `wanted`."""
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
    """Leaves out tensors that are not learned, such as a table that the model computes when it is built.

        Drop("rotary_table")

    A notice names them. The way back does not restore them.

    Attributes:
        words: The words in the names of the tensors to leave out.
    """

    words: str

    def apply(self, weights: Weights) -> Weights:
        """Leaves out the tensors."""
        if names := list(filter(pattern(self.words).search, weights)):
            notice(f"Left out, since they are not learned and the other layout lacks them: {listed(names, 3)}.")
        return replaced(weights, self.words, lambda *_: {})

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Returns the weights as they are."""
        return weights


@dataclass(frozen=True)
class Zero:
    """Leaves out a bias that the Hugging Face model lacks, and refuses the checkpoint unless it is all zeros.

        Zero("moe.expert_bias", beside="moe.router.weight")

    The way back adds it as float32 zeros, one for each row of the matrix.

    Attributes:
        words: The words in the bias's name.
        beside: The words that the name of its matrix has in their place. The bias is checked when that matrix is read.
    """

    words: str
    beside: str

    def apply(self, weights: Weights) -> Weights:
        """Leaves out the bias, and makes reading its matrix fail unless it is zero."""
        result = dict(weights)
        for match in filter(None, map(pattern(self.words).search, weights)):
            if (matrix := respelled(match, self.beside)) in weights:
                result[matrix] = _without_bias(weights[matrix], result.pop(match.string), "the Hugging Face model")
        return result

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Adds a bias of zeros beside each matrix."""

        def change(match: re.Match[str], weight: Weight) -> Weights:
            bias = Weight(zeros(weight.tensor.shape[:1], DTYPES["float32"]), ())
            return {match.string: weight, respelled(match, self.words): bias}

        return replaced(weights, self.beside, change)


@dataclass(frozen=True)
class Bias:
    """Adds a bias of zeros to a layer that has none, where the Hugging Face model needs one.

        Bias("attention.wo")

    A bias that is there stays. On the way back it goes if the reference lacks it, and must then be zero. Put it before
    the layer's other steps.

    Attributes:
        words: The words in the layer's name, without `.weight` or `.bias`.
    """

    words: str

    def apply(self, weights: Weights) -> Weights:
        """Adds a bias of zeros to each such layer that lacks one."""

        def change(match: re.Match[str], weight: Weight) -> Weights:
            name = respelled(match, f"{self.words}.bias")
            bias = weights.get(name) or Weight(zeros(weight.tensor.shape[:1], weight.tensor.dtype), ())
            return {match.string: weight, name: bias}

        return replaced(weights, f"{self.words}.weight", change)

    def undo(self, weights: Weights, wanted: Wanted) -> Weights:
        """Leaves out the bias where `wanted` has the layer's weight but no bias. It must then be zero."""
        result = dict(weights)
        for match in filter(None, map(pattern(f"{self.words}.bias").search, weights)):
            matrix = respelled(match, f"{self.words}.weight")
            if matrix in weights and matrix in wanted and match.string not in wanted:
                result[matrix] = _without_bias(weights[matrix], result.pop(match.string), "the other model")
        return result


def _without_bias(matrix: Weight, bias: Weight, model: str) -> Weight:
    """Returns the matrix, which cannot be read unless the bias that is left out is zero.

    Optimizer state is not checked.
    """
    refusal = (
        f"{listed(bias.origins)} is not zero, and {model} has no such bias. Without it the model would compute "
        "something else."
    )
    return matrix if matrix.state else matrix.but(if_zero(matrix.tensor, bias.tensor, refusal))
