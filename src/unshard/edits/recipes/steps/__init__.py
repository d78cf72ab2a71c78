"""The steps that recipes are made of. Each leads from a framework's layout towards `save_pretrained`'s, and back."""

from unshard.edits.recipes.steps.names import Copy, OldName, OneWay, Rename, Renumber, Within, renames
from unshard.edits.recipes.steps.shapes import Interleave, Join, Reorder, Reshape, Split, Stack, Transpose, Unstack
from unshard.edits.recipes.steps.values import AddOne, Bias, Drop, Trim, Zero
from unshard.edits.recipes.steps.weights import Step

__all__ = [
    "AddOne",
    "Bias",
    "Copy",
    "Drop",
    "Interleave",
    "Join",
    "OldName",
    "OneWay",
    "Rename",
    "Renumber",
    "Reorder",
    "Reshape",
    "Split",
    "Stack",
    "Step",
    "Transpose",
    "Trim",
    "Unstack",
    "Within",
    "Zero",
    "renames",
]
