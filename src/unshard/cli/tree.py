"""A model's tensors as a tree, in which numbered layers that look alike are shown once."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, product
from math import prod
from typing import Any, NamedTuple

from unshard.messages import counted, printable, sized

Row = tuple[str, str, str, str, str]  # name, dtype, shape, size, sharding
_MOST_DEPTH = 30


@dataclass
class _Node:
    tensor: dict[str, Any] | None = None
    children: "dict[str, _Node]" = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        tensor_bytes = self.tensor["nbytes"] if self.tensor and not self.tensor["tied_to"] else 0
        return tensor_bytes + sum(child.nbytes for child in self.children.values())


class Branch(NamedTuple):
    """One line of the tree."""

    label: str  # with the lines that lead to it
    node: _Node
    path: list[list[str]]  # at each depth, the words that it stands for
    folds: int  # how many nodes, within its parent

    @property
    def names(self) -> list[str]:
        """The printable names of the tensors that it stands for."""
        return [".".join(words) for words in product(*self.path)] if self.node.tensor is not None else []


def branches(tensors: dict[str, dict[str, Any]]) -> Iterator[Branch]:
    """Yields the lines of the tree, with numbered layers that look alike folded into one.

    Layers look alike if their tensors have equal descriptions.
    """
    root = _Node()
    for name, tensor in tensors.items():
        node = root
        for word in printable(name).split(".", _MOST_DEPTH):
            node = node.children.setdefault(word, _Node())
        node.tensor = tensor
    return _branches(root, [], None)


def tree_lines(tensors: dict[str, dict[str, Any]]) -> list[str]:
    rows = list(map(_row, branches(tensors)))
    widths = [min(max(len(row[column]) for row in rows), 70) for column in range(4)]
    return [
        f"{name:<{widths[0]}}  {dtype:<{widths[1]}}  {shape:<{widths[2]}}  {size:>{widths[3]}}  {sharding}".rstrip()
        for name, dtype, shape, size, sharding in rows
    ]


def _folded(node: _Node) -> list[tuple[list[str], _Node]]:
    """Returns each run of numbered children that look alike, as their words and the first of them."""
    children = list(node.children.items())
    if not all(word.isdecimal() and len(word) < 10 for word, _ in children):
        return [([word], child) for word, child in children]
    children.sort(key=lambda child: int(child[0]))
    runs = groupby(enumerate(children), lambda item: (int(item[1][0]) - item[0], item[1][1]))
    return [([word for _, (word, _) in run], child) for (_, child), run in runs]


def _branches(node: _Node, above: list[list[str]], indent: str | None) -> Iterator[Branch]:
    children = _folded(node)
    for index, (words, child) in enumerate(children):
        segments = [words]
        while child.tensor is None and len(inner := _folded(child)) == 1:
            segments, child = [*segments, inner[0][0]], inner[0][1]
        label = ".".join(run[0] if len(run) == 1 else f"{{{run[0]}..{run[-1]}}}" for run in segments)
        last = index == len(children) - 1
        label = label if indent is None else f"{indent}{'└─' if last else '├─'} {label}"
        yield Branch(label, child, above + segments, prod(map(len, segments)))
        yield from _branches(child, above + segments, "" if indent is None else indent + ("   " if last else "│  "))


def _row(branch: Branch) -> Row:
    size = sized(branch.node.nbytes) if branch.folds == 1 else f"{branch.folds} x {sized(branch.node.nbytes)}"
    if tensor := branch.node.tensor:
        return branch.label, tensor["dtype"], str(tensor["shape"]), "" if tensor["tied_to"] else size, _sharding(tensor)
    return branch.label, "", "", size, ""


def _sharding(tensor: dict[str, Any]) -> str:
    """Describes how a tensor is tied, split and replicated."""
    if tensor["tied_to"]:
        return f"tied to {tensor['tied_to']}"
    words = []
    if dims := tensor["split_dims"]:
        words.append(f"{counted(tensor['pieces'], 'shard')} on dim {', '.join(map(str, dims))}")
    if tensor["replicas"] > 1:
        words.append(f"{tensor['replicas']} replicas")
    return ", ".join(words)
