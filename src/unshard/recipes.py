"""The steps for writing a recipe, which translates between a model's own layout and that of `save_pretrained`.

A recipe is a function that takes the model's Hugging Face config, as a dict, and returns its steps:

    def steps(config):
        return [Transpose("c_attn"), *renames({"^blocks": "^model.layers"})]

Pass it as `recipe=steps`, or its file as `--recipe mine.py`. A step names whole words of a name, so `attention.wq`
covers that layer's weight and bias in every block. `^` anchors the words at the start, and `*` stands for a number.

In the forward direction, which each step's description gives, a step leads from the model's own layout towards that of
`save_pretrained`. The steps run in order, each on the names that the one before it left. For the other direction they
are undone in reverse order. A step whose words match no name does nothing.
"""

from unshard.edits.recipes.layers import Heads
from unshard.edits.recipes.steps import (
    AddOne,
    Bias,
    Copy,
    Drop,
    Interleave,
    Join,
    Rename,
    Renumber,
    Reorder,
    Reshape,
    Split,
    Stack,
    Step,
    Transpose,
    Trim,
    Unstack,
    Within,
    Zero,
    renames,
)

__all__ = [
    "AddOne",
    "Bias",
    "Copy",
    "Drop",
    "Heads",
    "Interleave",
    "Join",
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
