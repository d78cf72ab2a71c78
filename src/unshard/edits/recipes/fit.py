"""Checking the tensors that a recipe gives or takes against the model that the config describes."""

from collections.abc import Mapping
from typing import NamedTuple

from unshard.catalog import Shape, Tensor
from unshard.edits.configs import Config, vocabulary_size
from unshard.edits.hf.expectation import class_of, expectations
from unshard.edits.hf.verdict import Judge
from unshard.edits.quantized.scales import find_scales
from unshard.edits.settings import Edits
from unshard.errors import MismatchError, UnsupportedError
from unshard.messages import counted, listed
from unshard.options import flag


class Misfit(NamedTuple):
    """How a model's tensors differ from those of the config's class."""

    left_over: list[str]
    misshapen: dict[str, Shape]  # as the model has them
    unfilled: list[str]  # no fault by itself, since a source may hold only some of the model


def find_misfit(model: Mapping[str, Tensor], config: Config, edits: Edits) -> Misfit | None:
    """Returns how the tensors fail to fit the config's class, or None if they fit or the class is unknown.

    A vocabulary of any size fits.
    """
    judge, rows, first = Judge(edits.options, (), (), False, False), vocabulary_size(config), None
    for expected in expectations(config, edits) if class_of(config) else ():
        verdict = judge.judge(model, config, expected)
        misshapen = {
            name: shape
            for name, shape in verdict.misshapen.items()
            if shape[:1] != (rows,) or model[name].shape[1:] != shape[1:]
        }
        if not (verdict.ignored or misshapen):
            return None
        first = first or Misfit(verdict.ignored, misshapen, verdict.missing)
    return first


def require_fit(model: Mapping[str, Tensor], config: Config, edits: Edits, recipe: str) -> None:
    """Raises `MismatchError` if the config's class has no place or another shape for one of the tensors."""
    if (misfit := find_misfit(model, config, edits)) is None:
        return
    advice = f"Check that the config is this model's, and that the recipe {recipe!r} is for it."
    if scaled := [name for name, scales in find_scales(model).items() if set(scales) & set(misfit.left_over)]:
        raise UnsupportedError(
            f"{listed(scaled, 3)} are quantized, and the recipe {recipe!r} takes plain weights. Dequantize them, with "
            f"{flag('dtype', 'bfloat16')} or with the library that quantized them."
        )
    if misfit.left_over:
        text = f"The model of the config has no place for {counted(len(misfit.left_over), 'tensor')}: "
        text += f"{listed(misfit.left_over)}."
        if misfit.unfilled:
            text += f" It gets nothing for {counted(len(misfit.unfilled), 'tensor')}: {listed(misfit.unfilled)}."
        raise MismatchError(f"{text} {advice}", missing=misfit.unfilled, unexpected=misfit.left_over)
    name, shape = next(iter(misfit.misshapen.items()))
    raise MismatchError(f"The config makes {name!r} {list(shape)}, and that is {list(model[name].shape)}. {advice}")
