"""The last edits before an `hf` folder: the documents that go into it, and the tensors that they describe."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from unshard.catalog import Catalog, Skeleton, Tensor
from unshard.edits.adapters.peft import as_adapter_folder, has_adapters, refuse_other_methods
from unshard.edits.configs import ADAPTER, CODE, CONFIG, GENERATION, HEADER, Config, model_config
from unshard.edits.fit import supply_ties
from unshard.edits.hf.config import (
    generation_config,
    stated_config,
    with_dtype,
    with_settings,
    with_trained_token_ids,
    with_vocabulary,
)
from unshard.edits.hf.expectation import require_sane_size
from unshard.edits.hf.proof import prove, without_wrapper
from unshard.edits.hf.tied_head import TIE, head_and_embedding, is_scaled_by_tie, says_tied
from unshard.edits.names.naming import rename
from unshard.edits.quantized.methods import describing
from unshard.edits.recipes.transformers import table_for
from unshard.edits.settings import Edits
from unshard.errors import UnsupportedError, tolerating_errors
from unshard.messages import held_notices, listed, notice
from unshard.options import flag


def is_adapter(catalog: Catalog, edits: Edits) -> bool:
    """Says whether to write a PEFT folder: for any LoRA tensor, or a saved adapter that is not merged or filled."""
    documents = edits.configs.source
    is_alone = (
        ADAPTER in documents and not model_config(documents) and not edits.options.merge_lora and edits.base is None
    )
    return has_adapters(catalog.model) or (is_alone and edits.evidence.is_pretrained)


def unwrapped(catalog: Catalog, edits: Edits) -> Catalog:
    """Takes a trainer's prefix off the names, so that the recipe to the folder's layout finds them."""
    with held_notices():
        config = stated_config(edits.configs)
    if config:
        require_sane_size(config)
    if config is None or edits.options.recipe == "none" or is_adapter(catalog, edits):
        return catalog
    return without_wrapper(catalog, config, edits)


def as_hf_folder(catalog: Catalog, edits: Edits, translated: Config | None, from_base: Collection[str]) -> Catalog:
    """Gives the catalog its documents, and proves that they fit. `translated` is the config that a recipe ran with."""
    configs, documents = edits.configs, {name: document for name, document in catalog.configs.items() if name == HEADER}
    if is_adapter(catalog, edits):
        folder = as_adapter_folder(catalog, configs.find(ADAPTER))
        return replace(folder, configs=documents | folder.configs)
    refuse_other_methods(catalog, configs.source.get(ADAPTER))
    config = translated or stated_config(configs)
    if config is None or not catalog.model:
        # A config of another form is the user's own affair, and is carried only if they have named it.
        return replace(
            catalog, configs=documents | {name: configs.given[name] for name in configs.given.keys() & {CONFIG}}
        )
    if edits.dtype and edits.dtype.itemsize == 1:
        raise UnsupportedError(
            f"from_pretrained opens no folder that was cast to {edits.dtype}. Choose bfloat16 for {flag('dtype')}, or "
            "write a safetensors file."
        )
    documents |= describing(with_trained_token_ids(config, edits), catalog.model, edits)
    config = documents[CONFIG]
    if edits.options.recipe != "none":
        catalog, config = _proven(catalog, with_vocabulary(config, catalog.model, edits), edits, from_base)
    optional = {GENERATION: generation_config(config, configs), CODE: configs.source.get(CODE)}
    return replace(
        catalog,
        configs=documents | {CONFIG: config} | {name: document for name, document in optional.items() if document},
    )


def with_final_dtype(catalog: Catalog) -> Catalog:
    """Makes the config say what the weights are after their cast."""
    if not model_config(catalog.configs):
        return catalog
    return replace(catalog, configs=catalog.configs | {CONFIG: with_dtype(catalog.configs[CONFIG], catalog.model)})


def without_unused_base(catalog: Catalog, edits: Edits, from_base: Collection[str]) -> Catalog:
    """Drops a base's head from a plain model, where the config's classes show that the source has another."""
    with tolerating_errors():
        with held_notices():
            config = stated_config(edits.configs)
            config = config and with_vocabulary(config, catalog.model, edits)
        if config:
            require_sane_size(config)
            dropped = prove(catalog.model, config, edits, from_base).dropped
            return rename(catalog, lambda name: None if name in dropped else name)
    return catalog


def _proven(catalog: Catalog, config: Config, edits: Edits, from_base: Collection[str]) -> tuple[Catalog, Config]:
    """Proves the model against its class, and returns the catalog and the config to write.

    Of each weight that the class ties, one name is marked to be saved. If training made them differ, the config is
    untied instead.
    """
    config, ties, dropped = prove(catalog.model, config, edits, from_base)
    catalog = rename(catalog, lambda name: None if name in dropped else name)
    head, embedding = head_and_embedding(catalog.model)
    if head and embedding and says_tied(config) and not ties and (table_for(config) or config.get(TIE)):
        ties = {head: embedding}  # no class has shown them
    if head and is_scaled_by_tie(config) and not says_tied(config):  # its class may tie what its config must not
        ties = {name: first for name, first in ties.items() if name != head}
    tied = Skeleton({name: () for pair in ties.items() for name in pair}, ties)
    model = catalog.model | {
        name: t for name, t in supply_ties(catalog, tied).model.items() if name not in catalog.model
    }
    if not (parted := _parted(model, ties, edits)):
        omitted = {name: first for name, first in ties.items() if name in catalog.model}
        kept = catalog.model | {first: model[first] for first in omitted.values()}
        return replace(catalog, model=kept, omitted=omitted), _with_tie(config, True) if head in omitted else config
    if says_tied(config):
        if is_scaled_by_tie(config):
            raise UnsupportedError(
                f"{listed(parted)} differs from {embedding!r}, but {CONFIG} ties them, and untying this type also "
                "changes the scale of its logits. Write a safetensors file, or give it the config that it was trained "
                "with."
            )
        notice(f"{parted[0]!r} differs from {ties[parted[0]]!r}, so {CONFIG} now has {TIE} false.")
    config, ties, _ = prove(model, _with_tie(config, False), edits, from_base)
    # transformers leaves apart what a folder has twice with different values, whatever the class ties.
    parted = _parted(model, ties, edits)
    omitted = {name: first for name, first in ties.items() if name not in parted and {name, first} <= model.keys()}
    return replace(catalog, model=model, omitted=omitted), config


def _parted(model: Mapping[str, Tensor], ties: Mapping[str, str], edits: Edits) -> list[str]:
    """Returns the names whose values are not those of the weight that they are tied to. Most formats store no ties."""
    pairs = {name: (model[name], model[first]) for name, first in ties.items() if name in model and first in model}
    return [name for name, pair in pairs.items() if not edits.comparisons.are_equal(f"the tie of {name}", [pair])]


def _with_tie(config: Config, is_tied: bool) -> Config:
    return with_settings(config, {TIE: is_tied}) | {TIE: is_tied}
