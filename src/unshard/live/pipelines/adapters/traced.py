"""The route through traced stages, and what the tracer has fixed in their graphs."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from unshard.errors import UnsupportedError, UsageError
from unshard.live.model.adapters.graphs import nodes_in
from unshard.live.model.adapters.trees import leaves_of
from unshard.live.pipelines.relay import Arguments, Outputs
from unshard.messages import listed

_WAY_OUT = "Evaluate a plain copy instead: pass into= to detach."
_SIZES = ("size", "shape", "sizes", "repeats", "end", "length", "n", "steps", "split_size", "split_sizes", "dim_size")
_PER_ROW = ("select", "unbind", "split", "chunk")  # a loop over the batch is unrolled into these


def _calls(module: nn.Module) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the name of each operator call in a module's graphs, and its arguments by name."""
    for _, node in nodes_in(module):
        if schema := getattr(node.target, "_schema", None):
            given = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False))
            yield schema.name.partition("::")[2], given | node.kwargs


def require_eval_mode(module: nn.Module) -> None:
    """Refuses a stage whose graph has an operator fixed in training mode."""
    if operators := list(dict.fromkeys(name for name, arguments in _calls(module) if _trains(name, arguments))):
        raise UnsupportedError(
            f"The stages were traced in training mode, which has fixed how {listed(operators)} behave: eval() does not "
            f"reach them. {_WAY_OUT}"
        )


def _trains(name: str, arguments: dict[str, Any]) -> bool:
    """Says whether a call behaves as in training, as dropout and batch norm do."""
    if "running_mean" in arguments:
        from_batch = arguments.get("training", arguments.get("use_input_stats", False))
        return bool(from_batch) and arguments["running_mean"] is not None
    if arguments.get("train") or arguments.get("training"):
        return bool(arguments.get("p", arguments.get("dropout", name.startswith("rrelu"))))
    return bool(arguments.get("dropout_p")) or name.startswith("bernoulli")


def _fixes(name: str, arguments: dict[str, Any], rows: int) -> bool:
    """Says whether a number in this call may have come from the batch size.

    A graph does not say, so this errs on yes.
    """
    if name == "div":
        return type(arguments.get("other")) in (int, float) and arguments["other"] == rows
    example = getattr(arguments.get("self"), "meta", {}).get("val")
    along = arguments.get("dim", 0)
    if isinstance(example, torch.Tensor) and example.dim() and type(along) is int and name in (*_PER_ROW, "slice"):
        if along % example.dim() or example.shape[0] % rows:
            return False
        return name != "slice" or (arguments.get("end") or 2**62) < 2**62
    for sizes in (leaves_of(arguments[key]) for key in _SIZES if key in arguments):
        if sizes[:1] != [-1] and any(type(size) is int and 0 < size < 2**62 and size % rows == 0 for size in sizes):
            return True
    return False


class Graph:
    """The `Route` that follows the tracer's graph of the stages, in which a value may skip some."""

    def __init__(self, graph: fx.Graph) -> None:
        self._placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        self._stages = [node for node in graph.nodes if node.op == "call_module"]
        self._output = next(node for node in graph.nodes if node.op == "output")
        examples = (node.meta.get("val") for node in self._placeholders)
        self._rows = next((len(value) for value in examples if isinstance(value, torch.Tensor) and value.dim()), 0)
        self.fixed_by: list[str] = []  # the operators, of all stages, that hold the batch size

    def fixing(self, module: nn.Module) -> list[str]:
        """Names the operators of a stage in which tracing may have fixed the batch size."""
        return [name for name, arguments in _calls(module) if self._rows and _fixes(name, arguments, self._rows)]

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        examples = {node.name: node.meta.get("val") for node in self._placeholders}
        values = leaves_of(args)
        inputs = dict(zip(examples, values, strict=False)) | {name.lower(): value for name, value in kwargs.items()}
        if len(inputs) < len(values) + len(kwargs) or inputs.keys() - examples.keys():
            raise UsageError(f"The stages were traced with the inputs {listed(examples)}, and no others. {_WAY_OUT}")
        for name, value in inputs.items():
            self._require_like(name, value, examples[name])
        return inputs

    def _require_like(self, name: str, value: Any, example: Any) -> None:
        """Refuses an input that differs from the tracer's example in a way that the graph has fixed."""
        if not isinstance(example, torch.Tensor):
            if isinstance(value, torch.Tensor) or value != example:
                raise UsageError(f"Tracing has fixed {name!r} at {example!r}. {_WAY_OUT}")
            return
        shape, traced = list(getattr(value, "shape", ())), list(example.shape)
        if shape == traced:
            return
        only_batch = len(shape) == len(traced) and shape[1:] == traced[1:] and traced[0] == self._rows
        if not only_batch or self.fixed_by:
            cause = f" in {listed(dict.fromkeys(self.fixed_by))}" if only_batch else ""
            raise UsageError(f"{name!r} is {shape}, and tracing has fixed the shape {traced}{cause}. {_WAY_OUT}")

    def run(self, number: int, module: nn.Module, inputs: Arguments, outputs: Outputs) -> Any:
        node = self._stages[number]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: self._value(source, inputs, outputs))
        # The first stage may have been given the model's own signature, with inputs nested as the model takes them.
        signature = getattr(getattr(getattr(module, "graph", None), "_codegen", None), "pytree_info", None)
        if signature and signature.in_spec.num_leaves == len(args):
            args, kwargs = signature.in_spec.unflatten(args)
        try:
            return module(*args, **kwargs)
        except RuntimeError as error:
            raise UsageError(f"Stage {number} failed: {error}. Tracing may have fixed a shape. {_WAY_OUT}") from error

    def _value(self, node: Any, inputs: Arguments, outputs: Outputs) -> Any:
        """Returns what a node of the graph stands for: an input, a stage's output, or an item of one."""
        if node.target is operator.getitem:
            return self._value(node.args[0], inputs, outputs)[node.args[1]]
        if node.op == "call_module":
            return outputs[self._stages.index(node)]
        if node.name not in inputs and isinstance(node.meta.get("val"), torch.Tensor):
            raise UsageError(f"The input {node.name!r} is missing. Call the model with the same input on every rank.")
        return inputs.get(node.name, node.meta.get("val"))

    def consumers(self, number: int) -> set[int]:
        direct = self._stages[number].users
        users = [user for node in direct for user in (node.users if node.target is operator.getitem else [node])]
        return {len(self._stages) - 1 if user is self._output else self._stages.index(user) for user in users}

    def result(self, inputs: Arguments, outputs: Outputs) -> Any:
        """Returns the model's output as the tracer has flattened it: one value, or a tuple."""
        values = leaves_of(fx.node.map_arg(self._output.args, lambda node: self._value(node, inputs, outputs)))
        return values[0] if len(values) == 1 else tuple(values)
