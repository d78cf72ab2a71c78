"""A PipelineModule: one file per layer, named as an `nn.Sequential` of the same layers would be.

A stage knows a tied layer as `tied_modules.<key>`, and no file says which layer numbers that stands for. But a layer's
file holds its masters, rounded, so their values tell.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from unshard.catalog import Tensor
from unshard.errors import DamageError
from unshard.formats.deepspeed.files import Tag, each, load
from unshard.formats.deepspeed.flat import rounds_to
from unshard.formats.deepspeed.module import flattened
from unshard.formats.deepspeed.trained import Parameter, Trained
from unshard.messages import numbered

TIED = "tied_modules."


def read_layers(tag: Tag, tp: int, needed: Iterable[str]) -> dict[str, Any]:
    """Returns the entries of all layers' files for one tensor-parallel rank, each under its layer's number.

    `needed` are the names that the stages list. Layers that are functions have no file, so other gaps prove nothing.
    """
    files = dict(sorted(tag.layers.get(tp, {}).items()))
    expected = {int(layer) for name in needed if (layer := _layer(name)).isdecimal()}
    if missing := expected.union(*tag.layers.values()) - files.keys():
        raise DamageError(
            f"{tag.folder} lacks {numbered('layer', missing)} of the files layer_*. Add what is missing.",
            path=tag.folder,
        )
    saved = each(load, list(files.values()))
    return {
        f"{n}.{name}": value for n, layer in zip(files, saved, strict=True) for name, value in flattened(layer).items()
    }


def untied(stages: list[Trained], layers: Mapping[str, Any]) -> tuple[list[Trained], dict[str, str]]:
    """Renames each stage's tied parameters after the first layer that has them.

    Returns the stages, and a map from the name in each further layer to that first name.
    """
    taken = {_layer(name) for stage in stages for name in stage.parameters}
    free = [layer for layer in dict.fromkeys(map(_layer, layers)) if layer not in taken]

    def holds(layer: str, name: str, parameter: Parameter) -> bool:
        weight = layers.get(f"{layer}.{_attribute(name)}")
        return isinstance(weight, Tensor) and rounds_to(parameter.master, weight)

    layers_by_stage = [
        {
            key: [layer for layer in free if all(holds(layer, *item) for item in module.items())]
            for key, module in _tied_modules(stage).items()
        }
        for stage in stages
    ]
    renamed = []
    aliases: dict[str, str] = {}
    for stage, tied_layers in zip(stages, layers_by_stage, strict=True):
        parameters = {}
        for name, parameter in stage.parameters.items():
            key = _key(name)
            if key is not None and tied_layers[key]:
                first, *others = (f"{layer}.{_attribute(name)}" for layer in tied_layers[key])
                parameters[first] = parameter
                aliases |= dict.fromkeys(others, first)
            # A tied layer with a `forward_fn` writes no file. What another stage also has of it is only a copy.
            elif key is None or not any(
                holds(n, name, parameter) for of_stage in layers_by_stage for n in of_stage.get(key, ())
            ):
                parameters[name] = parameter
        renamed.append(replace(stage, parameters=parameters))
    return renamed, aliases


def by_stage(layers: Mapping[str, Any], masters: list[dict[str, Tensor]]) -> list[dict[str, Any]]:
    """Returns each stage's entries.

    What no stage trains goes with the entry before it, which keeps the model's order.
    """
    stages: list[dict[str, Any]] = [{} for _ in masters]
    current = 0
    for name, value in layers.items():
        holders = [number for number, held in enumerate(masters) if name in held]
        for number in holders:
            stages[number][name] = masters[number][name]
        if holders:
            current = max(current, holders[0])
        else:
            stages[current][name] = value
    return [stage | held for stage, held in zip(stages, masters, strict=True)]


def _tied_modules(stage: Trained) -> dict[str, dict[str, Parameter]]:
    """Groups a stage's tied parameters by the key of their module."""
    modules: dict[str, dict[str, Parameter]] = {}
    for name, parameter in stage.parameters.items():
        if (key := _key(name)) is not None:
            modules.setdefault(key, {})[name] = parameter
    return modules


def _layer(name: str) -> str:
    return name.partition(".")[0]


def _key(name: str) -> str | None:
    """Returns the key in `tied_modules.<key>.<attribute>`, or None for any other name."""
    return name.split(".")[1] if name.startswith(TIED) else None


def _attribute(name: str) -> str:
    """Returns the attribute in `tied_modules.<key>.<attribute>`."""
    return name.split(".", 2)[2]
