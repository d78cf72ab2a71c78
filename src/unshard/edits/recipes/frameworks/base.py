"""What a framework is: one record, with its recipe and what its checkpoints say about their model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unshard.catalog import Shape
from unshard.edits.configs import Config, Documents
from unshard.edits.recipes.steps import Copy, Step

Shapes = Mapping[str, Shape]
DERIVED = ("freqs_cis", "rope.freqs")  # rotary tables that torchtitan and Meta's code compute, and once saved


class Side(NamedTuple):
    """What is known about a source or a target. Both are empty for a result that has no reference."""

    shapes: Shapes
    documents: Documents


@dataclass(frozen=True, kw_only=True, eq=False)
class Framework:
    """A training framework's layout: how it is recognised, its recipe, and the settings that its checkpoints record."""

    name: str  # as `recipe` takes it
    recognises: Callable[[Side], bool] = lambda _: False
    model_types: Collection[str] | None = None  # None where the steps decide
    steps: Callable[[Config, Side], Sequence[Step]]
    # Makes a Hugging Face config of the settings that a checkpoint records. Without `model_type` it is incomplete.
    recorded: Callable[[Side], Config | None] = lambda _: None
    guessed: Collection[str] = ()  # the keys of that config which the files do not state
    document: str | None = None  # the name of those settings among a catalog's documents
    assumption: Callable[[Config, Side], str | None] = lambda *_: None  # says what a source's files leave open
    same_as: str | None = None  # another framework that has the same tensors
    has_head: Callable[[bool, Side], bool] = lambda *_: True  # says whether it lists the head, given a tie
    # Where its own checkpoints spell names in several ways, this maps a source's to a target's.
    respell: Callable[[Collection[str], Collection[str]], Mapping[str, str]] = lambda *_: {}

    def has_layout_of(self, other: "Framework") -> bool:
        return (self.same_as or self.name) == (other.same_as or other.name)


def further_layers(config: Config, source_names: Collection[str], module: str) -> dict[int, int]:
    """Maps the number of each head for multi-token prediction to a layer number after the last, as DeepSeek has it.

    `source_names` has the framework's names, among which the heads are numbered under `module`.
    """
    present = {
        name.removeprefix(f"{module}.").partition(".")[0] for name in source_names if name.startswith(f"{module}.")
    }
    total = max(len(present), config.get("num_nextn_predict_layers") or 0)
    return {number: config["num_hidden_layers"] + number for number in range(total)}


def shared_copies(numbers: Mapping[int, int], source_names: Collection[str], module: str) -> list[Step]:
    """Returns the steps that give each head for multi-token prediction its copies of the embedding and output layer.

    A head that the framework's names in `source_names` lack gets none.
    """
    layers = [
        new
        for old, new in numbers.items()
        if not source_names or any(n.startswith(f"{module}.{old}.") for n in source_names)
    ]
    copies = {"^model.embed_tokens": "embed_tokens", "^lm_head": "shared_head.head"}
    return [Copy(words, f"^model.layers.{layer}.{copy}") for layer in layers for words, copy in copies.items()]
