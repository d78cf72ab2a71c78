"""The graphs that torch's tracer makes of a pipeline's stages."""

from collections.abc import Iterator

from torch import fx, nn


def nodes_in(module: nn.Module) -> Iterator[tuple[str, fx.Node]]:
    """Yields the nodes of all graphs inside a module, each with the path of the submodule that has it."""
    for path, inside in module.named_modules():
        if isinstance(graph := getattr(inside, "graph", None), fx.Graph):
            yield from ((path, node) for node in graph.nodes)


def unread_parameters(module: nn.Module) -> frozenset[str]:
    """Names the parameters that no graph inside the module reads."""
    read = {f"{path}.{node.target}".lstrip(".") for path, node in nodes_in(module) if node.op == "get_attr"}
    return frozenset(name for name, _ in module.named_parameters(remove_duplicate=False) if name not in read)
