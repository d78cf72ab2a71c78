"""A model's tensors as a tree, in which numbered layers that look alike are shown once."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from unshard.messages import printable, sized

Row = tuple[str, str, str, str, str]  # name, dtype, shape, size, sharding
_MOST_DEPTH = 30


@dataclass
class _Node:
    tensor: dict[str, Any] | None = None
    children: "dict[str, _Node]" = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        own = self.tensor["nbytes"] if self.tensor and not self.tensor["tied_to"] else 0
        return own + sum(child.nbytes for child in self.children.values())


def tree_lines(tensors: dict[str, dict[str, Any]]) -> list[str]:
    root = _Node()
    for name, tensor in tensors.items():
        node = root
        for word in printable(name).split(".", _MOST_DEPTH):
            node = node.children.setdefault(word, _Node())
        node.tensor = tensor
    rows = list(_rows(root, None))
    widths = [min(max(len(row[column]) for row in rows), 70) for column in range(4)]
    return [
        f"{name:<{widths[0]}}  {dtype:<{widths[1]}}  {shape:<{widths[2]}}  {size:>{widths[3]}}  {sharding}".rstrip()
        for name, dtype, shape, size, sharding in rows
    ]


def _folded(node: _Node) -> Iterator[tuple[str, _Node, int]]:
    """Each run of numbered children that look alike, as a label, the first of them and their count."""
    children = list(node.children.items())
    if all(word.isdecimal() and len(word) < 10 for word, _ in children):
        children.sort(key=lambda child: int(child[0]))
        for _, group in groupby(enumerate(children), lambda item: (int(item[1][0]) - item[0], item[1][1])):
            run = [child for _, child in group]
            yield run[0][0] if len(run) == 1 else f"{{{run[0][0]}..{run[-1][0]}}}", run[0][1], len(run)
    else:
        yield from ((word, child, 1) for word, child in children)


def _rows(node: _Node, indent: str | None) -> Iterator[Row]:
    children = list(_folded(node))
    for index, (label, child, count) in enumerate(children):
        while not child.tensor and len(inner := list(_folded(child))) == 1:
            label, child, count = f"{label}.{inner[0][0]}", inner[0][1], count * inner[0][2]
        last = index == len(children) - 1
        name = label if indent is None else f"{indent}{'└─' if last else '├─'} {label}"
        size = sized(child.nbytes) if count == 1 else f"{count} x {sized(child.nbytes)}"
        if tensor := child.tensor:
            yield name, tensor["dtype"], str(tensor["shape"]), "" if tensor["tied_to"] else size, _sharding(tensor)
        else:
            yield name, "", "", size, ""
        yield from _rows(child, "" if indent is None else indent + ("   " if last else "│  "))


def _sharding(tensor: dict[str, Any]) -> str:
    if tensor["tied_to"]:
        return f"tied to {tensor['tied_to']}"
    words = []
    if dims := tensor["split_dims"]:
        words.append(f"{tensor['pieces']} shard{'s' * (tensor['pieces'] != 1)} on dim {', '.join(map(str, dims))}")
    if tensor["replicas"] > 1:
        words.append(f"{tensor['replicas']} replicas")
    return ", ".join(words)
