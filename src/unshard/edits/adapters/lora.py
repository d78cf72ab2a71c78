"""Folding LoRA adapters into the weights that they adapt, block by block."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import pairwise

from unshard.catalog import Catalog, Shape, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.catalog.operations.arithmetic import cast
from unshard.catalog.operations.low_rank import Adapted, DoraFactors, Shifted
from unshard.catalog.operations.moves import concatenated, unstacked, window
from unshard.catalog.operations.scaled import Scaled
from unshard.catalog.operations.views import permuted, reshaped, stacked
from unshard.edits.adapters.lora_config import LoraConfig
from unshard.edits.adapters.peft import (
    ADAPTER_TENSOR,
    MAGNITUDES,
    TOKENS,
    adapter_names,
    has_adapters,
    inside_shell,
    plain_name,
)
from unshard.edits.configs import ADAPTER
from unshard.edits.hf.tied_head import head_and_embedding
from unshard.edits.names.naming import rename
from unshard.edits.settings import Edits
from unshard.errors import AmbiguityError, MismatchError, UnsupportedError, UsageError
from unshard.messages import counted, listed, notice
from unshard.options import flag

Model = dict[str, Tensor]


@dataclass
class _Adapter:
    """The LoRA tensors of one module, and the weight that they adapt."""

    module: str  # in the plain model
    path: str  # as the adapter's config calls it
    is_embedding: bool = False
    tensors: Model = field(default_factory=dict)  # "A" and "B", and perhaps "bias" and the magnitudes; or the tokens
    parameter: str = "weight"
    is_for_parameter: bool = False  # PEFT then takes a matrix as it is stored, whatever its layer does with it

    @property
    def target(self) -> str:
        return f"{self.module}.{self.parameter}"

    def orientations(self, shape: Shape, *, is_stack: bool) -> list[bool]:
        """Lists the ways in which a weight of this shape fits the factors: False for [out, in], True for [in, out]."""
        a, b = self.tensors["A"].shape, self.tensors["B"].shape
        if len(a) < 2 or b[1:] != (a[0], *(1,) * (len(a) - 2)) or (is_stack and a[0] % max(shape[0], 1)):
            return []
        if self.is_for_parameter and not is_stack:
            return [False] if shape == (b[0], a[1]) else []
        matrix = shape[1:] if is_stack else shape
        fits = {False: matrix == (b[0], *a[1:]) and not self.is_embedding, True: matrix == (a[1], b[0])}
        return [transposed for transposed, does in fits.items() if does]


def merge_lora(catalog: Catalog, config: LoraConfig | None, edits: Edits, saved: Collection[str]) -> Catalog:
    """Folds the adapters into their weights, and returns the plain model under its own names.

    `saved` are the names that the source itself has, as against those from the base.
    """
    adapters, config = _adapters(catalog.model), _usable(config)
    problem = catalog.optimizer_problem
    if catalog.optimizers:
        problem = UnsupportedError(
            f"It belongs to the adapters, which {flag('merge_lora')} removes. Convert only the model."
        )
    catalog = replace(catalog, optimizers=[], optimizer_problem=problem)
    base = rename(catalog, lambda name: None if ADAPTER_TENSOR.fullmatch(name) else plain_name(name))
    model, saved_names = dict(base.model), set(map(plain_name, saved))
    for adapter in adapters:
        _find_target(adapter, model, config, edits)
        if config.changes_base and adapter.target not in saved_names:
            raise MismatchError(
                f"The init_lora_weights in {ADAPTER} changed the base weights, so the adapter does not fit those in "
                f"{flag('fill_from')}. Save it with path_initial_model_for_weight_conversion, or save the whole state "
                "dict."
            )
    model |= _with_tokens([adapter for adapter in adapters if TOKENS in adapter.tensors], base.model, config, edits)
    factored = [adapter for adapter in adapters if "A" in adapter.tensors]
    for adapter, transposed in zip(factored, _orientations(factored, model, config), strict=True):
        model |= _fold(adapter, model, config, transposed)
    if untied := [name for name, first in base.ties.items() if model[name] is not model[first]]:
        notice(f"No longer tied, since an adapter changes one side: {listed(untied)}.")
    if edits.comparisons.are_equal("the merge", [(model[name], base.model[name]) for name in model], likely=False):
        notice(
            "The adapter changes nothing, so every adapted weight equals the base's. It is untrained, or its effect is "
            "lost in the rounding of the base's dtype."
        )
    else:
        notice(f"LoRA is merged into {counted(len(adapters), 'layer')}.")
    return replace(
        base, model=model, configs={name: document for name, document in base.configs.items() if name != ADAPTER}
    )


def _usable(config: LoraConfig | None) -> LoraConfig:
    """Returns the adapter's config, and refuses one that is absent or has a scale of zero."""
    if config is None:
        raise AmbiguityError(
            f"{flag('merge_lora')} needs the adapter's {ADAPTER}, for its scale: beside the source, or in the folder "
            f"that {flag('config')} names. model.peft_config['default'].save_pretrained(folder) writes it."
        )
    if not config.alpha and not any(config.alpha_pattern.values()):
        raise MismatchError(
            f"lora_alpha is 0 in {ADAPTER}, so a merge would give the base model back. Some tools write 0 where they "
            "do not know it. Set it to the value that training used."
        )
    return config


def _adapters(model: Model) -> list[_Adapter]:
    """Groups a model's LoRA tensors by module. It refuses unknown kinds, several adapters and incomplete ones."""
    if not has_adapters(model):
        raise UsageError(
            f"{flag('merge_lora')} finds no lora_A or lora_B among {listed(model, 3)}. If the adapter is in a folder "
            "of its own, give that as the source. If it has been merged already, leave the option out."
        )
    matches = {name: match for name in model if (match := ADAPTER_TENSOR.fullmatch(name))}
    if strange := [name for name in model if name not in matches and (".lora_" in name or ".trainable_" in name)]:
        raise UnsupportedError(
            f"{listed(strange, 3)} belong to a kind of adapter that {flag('merge_lora')} does not know. "
            "Merge it with PEFT's merge_and_unload."
        )
    if len(names := adapter_names(matches)) > 1:
        raise AmbiguityError(
            f"The checkpoint holds the adapters {listed(names)}, and does not say which are active. "
            "Merge them with PEFT's merge_and_unload, or save one alone with save_pretrained."
        )
    adapters: dict[str, _Adapter] = {}
    for name, match in matches.items():
        module, path = (str(plain_name(f"{stem}."))[:-1] for stem in (match["module"], inside_shell(match["module"])))
        adapter = adapters.setdefault(match["module"], _Adapter(module, path))
        adapter.is_embedding = adapter.is_embedding or "embedding" in match["part"]
        role = match["part"] if match["part"] in (TOKENS, MAGNITUDES) else match["part"][-1]
        adapter.tensors["bias" if match["kind"] == "bias" else role] = model[name]
    whole = [set(entry.tensors) == {TOKENS} or {"A", "B"} <= set(entry.tensors) for entry in adapters.values()]
    if halves := [module for module, is_whole in zip(adapters, whole, strict=True) if not is_whole]:
        raise MismatchError(f"{listed(halves, 3)} have only one of lora_A and lora_B. Give the whole adapter.")
    return list(adapters.values())


def _find_target(adapter: _Adapter, model: Model, config: LoraConfig, edits: Edits) -> None:
    """Sets which of its module's parameters an adapter is for, and checks that it is there and not quantized.

    No name says which it is, such as which stack of experts, so the shapes decide.
    """
    if config.parameters and "A" in adapter.tensors:
        leaves = {name.rpartition(".")[2] for name in config.parameters}
        targeted = [leaf for leaf in leaves if config.targets_parameter(f"{adapter.path}.{leaf}")]
        shapes = {leaf: model[name].shape for leaf in targeted if (name := f"{adapter.module}.{leaf}") in model}
        fitting = [leaf for leaf, shape in shapes.items() if adapter.orientations(shape, is_stack=len(shape) == 3)]
        if len(fitting) > 1:
            raise AmbiguityError(
                f"An adapter of {adapter.module!r} fits {listed(fitting)} alike. Merge it with PEFT's merge_and_unload."
            )
        if fitting:
            adapter.parameter, adapter.path = fitting[0], f"{adapter.path}.{fitting[0]}"
            adapter.is_for_parameter = True
    advice = f"Pass {flag('fill_from')} with" if edits.base is None else "The base must be"
    for name in [adapter.target, f"{adapter.module}.bias"] if "bias" in adapter.tensors else [adapter.target]:
        if name not in model:
            raise MismatchError(
                f"There is an adapter for {name!r}, but not that weight. {advice} the model that the adapter was "
                "trained on."
            )
        if not model[name].dtype.is_floating or model[name].dtype.itemsize < 2:
            raise UnsupportedError(
                f"{name!r} is quantized ({model[name]}). Save the adapter alone, and merge that into the unquantized "
                "model."
            )


def _is_stack(adapter: _Adapter, model: Model) -> bool:
    """Says whether the adapter is for a stack of experts."""
    return len(model[adapter.target].shape) == 3 and len(adapter.tensors["A"].shape) == 2


def _orientations(adapters: list[_Adapter], model: Model, config: LoraConfig) -> list[bool]:
    """Says which weights are stored as [in, out]. PEFT goes by a layer's class, and records only its last choice."""
    fitting = []
    seen = {False: {config.fan_in_fan_out}, True: set[bool]()}  # among layers, and among stacks of experts
    for adapter in adapters:
        weight, is_stack = model[adapter.target], _is_stack(adapter, model)
        fitting.append(fits := adapter.orientations(weight.shape, is_stack=is_stack))
        if not fits:
            raise MismatchError(
                f"The factors {adapter.tensors['B']} and {adapter.tensors['A']} do not make {adapter.module!r}, which "
                f"is {weight}. Check that the adapter was trained on this model."
            )
        if len(fits) == 1 and not adapter.is_embedding and (is_stack or not adapter.is_for_parameter):
            seen[is_stack].add(fits[0])
    return [
        fits[0] if len(fits) == 1 else _square_orientation(adapter.module, model, seen[_is_stack(adapter, model)])
        for adapter, fits in zip(adapters, fitting, strict=True)
    ]


def _square_orientation(module: str, model: Model, seen: set[bool]) -> bool:
    """Says whether a square weight is stored as [in, out], going by its `c_attn` or by the orientations `seen`."""
    # In GPT-2 and its kin, the oblong c_attn beside a layer shows whether the block is made of Conv1D.
    sibling = f"{module.rpartition('.')[0]}.c_attn"
    fused = model.get(f"{sibling}.weight")
    if fused and len(set(fused.shape)) == 2:
        return fused.shape[0] < fused.shape[1]
    if len(seen) != 1:
        raise AmbiguityError(
            f"The weights of {module!r} are square, and nothing says whether they are stored as a Linear's or a "
            "Conv1D's. Merge it with PEFT's merge_and_unload."
        )
    return True in seen


def _fold(adapter: _Adapter, model: Model, config: LoraConfig, transposed: bool) -> Model:
    """Returns the weight, and any bias, with one adapter merged in, by name."""
    a, b, weight = adapter.tensors["A"], adapter.tensors["B"], model[adapter.target]
    experts = weight.shape[0] if _is_stack(adapter, model) else 1
    rank = a.shape[0] // experts
    scale, magnitudes = config.scale(adapter.path, rank), adapter.tensors.get(MAGNITUDES)

    def adapted(*inputs: Tensor) -> Tensor:
        (base, down, up), dtype = inputs, DTYPES["float32"] if magnitudes else weight.dtype
        return Tensor.of(base.shape, dtype, Adapted((base, down, up), scale, transposed, dtype))

    if _is_stack(adapter, model):  # A has the experts one after another, and B has them innermost
        downs = reshaped(a, (experts, rank, a.shape[1]))
        ups = permuted(reshaped(b, (b.shape[0], rank, experts)), (2, 0, 1))
        merged = stacked([adapted(*(unstacked(stack, n) for stack in (weight, downs, ups))) for n in range(experts)])
    else:
        merged = adapted(weight, a, b)
    result = {adapter.target: _rescaled(merged, magnitudes, int(transposed), weight) if magnitudes else merged}
    if shift := adapter.tensors.get("bias"):
        if shift.shape != (bias := model[f"{adapter.module}.bias"]).shape:
            raise MismatchError(f"The adapter's bias does not fit {adapter.module!r}. Check that it is for this model.")
        result[f"{adapter.module}.bias"] = Tensor.of(bias.shape, bias.dtype, Shifted((bias, shift), scale))
    return result


def _rescaled(merged: Tensor, magnitudes: Tensor, axis: int, weight: Tensor) -> Tensor:
    """Scales the weights of each output to the length that DoRA has learned for it."""
    if magnitudes.box.size != (outputs := weight.shape[axis]):
        raise MismatchError(f"DoRA's magnitudes are {magnitudes}, for {outputs} outputs. Check the adapter's model.")
    shape = tuple(outputs if dim == axis else 1 for dim in range(len(weight.shape)))
    factors = Tensor.of(shape, DTYPES["float32"], DoraFactors((merged, reshaped(magnitudes, (outputs,))), axis))
    block = weight.box.along(axis, 0, 1).shape
    return Tensor.of(weight.shape, weight.dtype, Scaled((merged, factors), block, weight.dtype))


def _with_tokens(adapters: list[_Adapter], model: Model, config: LoraConfig, edits: Edits) -> Model:
    """Returns the embeddings and heads with their trained token rows put in place, by name.

    A tied head gets the embedding's rows, unless it has its own; never the reverse.
    """
    head, embedding = head_and_embedding(model)
    tables: dict[tuple[Tensor, Tensor], Tensor] = {}
    trained, shared = Model(), Model()
    for adapter in adapters:
        table = model[adapter.target]
        merged = _with_rows(adapter, table, config, str(embedding).removesuffix(".weight"))
        trained[adapter.target] = merged = tables.setdefault((table, adapter.tensors[TOKENS]), merged)
        if adapter.target != head:
            shared |= {name: merged for name, tensor in model.items() if tensor is table}
        if head and adapter.target == embedding and edits.comparisons.are_equal(head, [(model[head], table)]):
            shared[head] = merged
    return shared | trained


def _with_rows(adapter: _Adapter, table: Tensor, config: LoraConfig, embedding: str) -> Tensor:
    """Returns `table` with the adapter's rows in place of those of the tokens that it trained."""
    rows, ends = adapter.tensors[TOKENS], [adapter.path, embedding]
    tokens = next((indices for path in ends for end, indices in config.tokens.items() if path.endswith(end)), ())
    if rows.shape != (len(tokens), *table.shape[1:]) or not all(0 <= token < table.shape[0] for token in tokens):
        raise MismatchError(
            f"The trained tokens of {adapter.module!r} are {rows}, and {ADAPTER} lists {listed(tokens)} of a table "
            f"that is {table}. If training added tokens, the base must have their rows too."
        )
    places, rows = {token: place for place, token in enumerate(tokens)}, cast(adapter.target, rows, table.dtype)
    edges = sorted({0, table.shape[0], *places, *(token + 1 for token in places)})
    runs = [
        (rows, places[start], 1) if start in places else (table, start, stop - start) for start, stop in pairwise(edges)
    ]
    return concatenated([window(source, source.box.along(0, start, count)) for source, start, count in runs])
