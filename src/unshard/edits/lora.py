"""Folding LoRA adapters into the weights that they adapt, block by block."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from unshard.catalog import Array, Box, Catalog, Operation, Reads, Tensor
from unshard.catalog.operations.arithmetic import store, values
from unshard.edits.naming import renamed
from unshard.edits.peft import CONFIG, FACTOR, LoraConfig, plain_name
from unshard.errors import UnshardError
from unshard.messages import counted, listed
from unshard.notices import notice


def _wide(reader: Reads, tensor: Tensor, box: Box) -> Array:
    return values(reader, tensor, box).astype("float64" if tensor.dtype.itemsize == 8 else "float32", copy=False)


@dataclass(eq=False)
class Adapted(Operation):
    """`base + scale * B @ A`, or with the product transposed. A convolution's kernel is part of A's columns."""

    inputs: tuple[Tensor, Tensor, Tensor]  # base, A, B
    scale: float
    transposed: bool

    def evaluate(self, box: Box, out: Array, reader: Reads) -> None:
        base, a, b = self.inputs
        region = Box(box.offset[::-1], box.shape[::-1]) if self.transposed else box
        rank = a.shape[0]
        down = _wide(reader, a, region.along(0, 0, rank)).reshape(rank, -1)
        up = _wide(reader, b, b.box.along(0, region.offset[0], region.shape[0])).reshape(-1, rank)
        total = (down.T @ up.T if self.transposed else up @ down).reshape(box.shape)
        total *= self.scale
        store(total + _wide(reader, base, box), out, base.dtype)


@dataclass(eq=False)
class Shifted(Operation):
    """`bias + scale * B's bias`"""

    inputs: tuple[Tensor, Tensor]
    scale: float

    def evaluate(self, box: Box, out: Array, reader: Reads) -> None:
        bias, shift = (_wide(reader, tensor, box) for tensor in self.inputs)
        store(bias + self.scale * shift, out, self.inputs[0].dtype)


@dataclass
class _Adapter:
    module: str
    is_embedding: bool
    tensors: dict[str, Tensor]  # "A", "B" and perhaps "bias"

    def base(self, kind: str) -> str:
        return f"{self.module}.base_layer.{kind}"

    def fits(self, weight: Tensor, *, transposed: bool) -> bool:
        a, b = self.tensors["A"].shape, self.tensors["B"].shape
        if len(a) < 2 or b[1:] != (a[0], *(1,) * (len(a) - 2)):
            return False
        return weight.shape == ((a[1], b[0]) if transposed else (b[0], *a[1:]))


def with_lora_merged(catalog: Catalog, config: LoraConfig | None, saved: Collection[str]) -> Catalog:
    """The plain model, under its own names. `saved` are the names that the source itself has."""
    adapters = _adapters(catalog.model)
    if config is None:
        raise UnshardError(
            f"--merge-lora needs the adapter's {CONFIG} beside the source, for its scale. "
            "model.peft_config['default'].save_pretrained(folder) writes it."
        )
    for adapter in adapters:
        _require_base(adapter, catalog.model, config, saved)
    model = {name: tensor for name, tensor in catalog.model.items() if not FACTOR.fullmatch(name)}
    for adapter, transposed in zip(adapters, _orientations(adapters, model, config), strict=True):
        model |= _folded(adapter, model, config, transposed)
    if untied := [name for name, first in catalog.ties.items() if name in model and model[name] is not model[first]]:
        notice(f"No longer tied, since an adapter changes one side: {listed(map(plain_name, untied))}.")
    notice(f"LoRA is merged into {counted(len(adapters), 'layer')}.")
    problem = catalog.optimizer_problem
    if catalog.optimizers:
        problem = UnshardError("It belongs to the adapters, which --merge-lora removes. Convert only the model.")
    return renamed(replace(catalog, model=model, optimizers=[], optimizer_problem=problem), plain_name)


def _adapters(model: dict[str, Tensor]) -> list[_Adapter]:
    factors = {name: factor for name in model if (factor := FACTOR.fullmatch(name))}
    if not factors:
        raise UnshardError(f"--merge-lora finds no lora_A or lora_B among {listed(model, 3)}. Leave the option out.")
    if strange := [name for name in model if name not in factors and (".lora_" in name or ".token_adapter." in name)]:
        raise UnshardError(
            f"{listed(strange, 3)} belong to a kind of adapter that --merge-lora does not know. "
            "Merge it with PEFT's merge_and_unload."
        )
    if len(names := {str(factor["adapter"]) for factor in factors.values()}) > 1:
        raise UnshardError(
            f"The checkpoint holds the adapters {listed(sorted(names))}, and does not say which are active. "
            "Save one with save_pretrained, and merge that with --fill-from BASE."
        )
    adapters: dict[str, _Adapter] = {}
    for name, factor in factors.items():
        adapter = adapters.setdefault(factor["module"], _Adapter(factor["module"], bool(factor["embedding"]), {}))
        adapter.tensors["bias" if factor["kind"] == "bias" else factor["side"]] = model[name]
    if halves := [module for module, adapter in adapters.items() if not {"A", "B"} <= adapter.tensors.keys()]:
        raise UnshardError(f"{listed(halves, 3)} have only one of lora_A and lora_B. Give the whole adapter.")
    return list(adapters.values())


def _require_base(adapter: _Adapter, model: dict[str, Tensor], config: LoraConfig, saved: Collection[str]) -> None:
    for name in map(adapter.base, ["weight", "bias"] if "bias" in adapter.tensors else ["weight"]):
        if name not in model:
            raise UnshardError(
                f"There is an adapter for {plain_name(name)!r}, but not that weight. Pass --fill-from BASE, with the "
                "model that the adapter was trained on."
            )
        if not model[name].dtype.is_floating or model[name].dtype.itemsize < 2:
            raise UnshardError(
                f"{plain_name(name)!r} is quantized ({model[name]}). Save the adapter alone, and pass --fill-from BASE "
                "with the unquantized model."
            )
    if config.changes_base and adapter.base("weight") not in saved:
        raise UnshardError(
            f"The init_lora_weights in {CONFIG} changed the base weights, so the adapter does not fit those in "
            "--fill-from. Save it with path_initial_model_for_weight_conversion, or save the whole state dict."
        )


def _orientations(adapters: list[_Adapter], model: dict[str, Tensor], config: LoraConfig) -> list[bool]:
    """Whether each weight is stored as [in, out]. PEFT decides by a layer's class, and records only its last choice."""
    fitting = []
    for adapter in adapters:
        weight = model[adapter.base("weight")]
        choices = (True,) if adapter.is_embedding else (False, True)
        fitting.append([choice for choice in choices if adapter.fits(weight, transposed=choice)])
        if not fitting[-1]:
            raise UnshardError(
                f"The factors {adapter.tensors['B']} and {adapter.tensors['A']} do not make {adapter.module!r}, which "
                f"is {weight}. Check that the adapter was trained on this model."
            )
    seen = {
        fit[0] for adapter, fit in zip(adapters, fitting, strict=True) if len(fit) == 1 and not adapter.is_embedding
    }
    return [
        fit[0] if len(fit) == 1 else _square_orientation(adapter.module, model, seen | {config.fan_in_fan_out})
        for adapter, fit in zip(adapters, fitting, strict=True)
    ]


def _square_orientation(module: str, model: dict[str, Tensor], seen: set[bool]) -> bool:
    # In GPT-2 and its kin, the oblong c_attn beside a layer shows whether the block is made of Conv1D.
    sibling = f"{module.rpartition('.')[0]}.c_attn"
    fused = model.get(f"{sibling}.weight") or model.get(f"{sibling}.base_layer.weight")
    if fused and len(set(fused.shape)) == 2:
        return fused.shape[0] < fused.shape[1]
    if len(seen) > 1:
        raise UnshardError(
            f"The adapter covers both Linear and Conv1D layers, and nothing says which {module!r} is. "
            "Merge it with PEFT's merge_and_unload."
        )
    return True in seen


def _folded(adapter: _Adapter, model: dict[str, Tensor], config: LoraConfig, transposed: bool) -> dict[str, Tensor]:
    a, b = adapter.tensors["A"], adapter.tensors["B"]
    scale = config.scale(adapter.module, a.shape[0])
    operations: dict[str, Operation] = {"weight": Adapted((model[adapter.base("weight")], a, b), scale, transposed)}
    if shift := adapter.tensors.get("bias"):
        if shift.shape != model[adapter.base("bias")].shape:
            raise UnshardError(f"The adapter's bias does not fit {adapter.module!r}. Check that it is for this model.")
        operations["bias"] = Shifted((model[adapter.base("bias")], shift), scale)
    return {
        adapter.base(kind): Tensor.of(op.inputs[0].shape, op.inputs[0].dtype, op) for kind, op in operations.items()
    }
