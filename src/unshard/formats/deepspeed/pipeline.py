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
    """`needed` are names that the stages list. Layers that are functions have no file, so gaps prove nothing."""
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
    """Returns the stages, with tied parameters under the name of their first layer; and for each further name, that
    one.
    """
    taken = {_layer(name) for stage in stages for name in stage.parameters}
    free = [layer for layer in dict.fromkeys(map(_layer, layers)) if layer not in taken]

    def holds(layer: str, name: str, parameter: Parameter) -> bool:
        weight = layers.get(f"{layer}.{_attribute(name)}")
        return isinstance(weight, Tensor) and rounds_to(parameter.master, weight)

    found = [
        {
            key: [layer for layer in free if all(holds(layer, *item) for item in module.items())]
            for key, module in _tied_modules(stage).items()
        }
        for stage in stages
    ]
    renamed = []
    aliases: dict[str, str] = {}
    for stage, own in zip(stages, found, strict=True):
        parameters = {}
        for name, parameter in stage.parameters.items():
            key = _key(name)
            if key is not None and own[key]:
                first, *others = (f"{layer}.{_attribute(name)}" for layer in own[key])
                parameters[first] = parameter
                aliases |= dict.fromkeys(others, first)
            # A tied layer with a `forward_fn` writes no file. What another stage also has of it is only a copy.
            elif key is None or not any(holds(n, name, parameter) for other in found for n in other.get(key, ())):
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
        holders = [number for number, own in enumerate(masters) if name in own]
        for number in holders:
            stages[number][name] = masters[number][name]
        if holders:
            current = max(current, holders[0])
        else:
            stages[current][name] = value
    return [stage | own for stage, own in zip(stages, masters, strict=True)]


def _tied_modules(stage: Trained) -> dict[str, dict[str, Parameter]]:
    modules: dict[str, dict[str, Parameter]] = {}
    for name, parameter in stage.parameters.items():
        if (key := _key(name)) is not None:
            modules.setdefault(key, {})[name] = parameter
    return modules


def _layer(name: str) -> str:
    return name.partition(".")[0]


def _key(name: str) -> str | None:
    return name.split(".")[1] if name.startswith(TIED) else None


def _attribute(name: str) -> str:
    return name.split(".", 2)[2]
