"""The last edit before an `hf` folder: the documents that go into it, and the tensors that they describe."""

from dataclasses import replace

from unshard.catalog import Catalog, Skeleton
from unshard.edits.adapters.peft import as_adapter_folder, has_adapters
from unshard.edits.configs import (
    ADAPTER,
    CONFIG,
    GENERATION,
    TOKEN_IDS,
    Config,
    Configs,
    Documents,
    differences,
    model_config,
)
from unshard.edits.hf.config import matching_config
from unshard.edits.hf.heads import with_task
from unshard.edits.hf.tied_head import head_and_embedding, says_tied
from unshard.edits.names.renumber import NUMBER
from unshard.edits.quantized.scales import find_scales
from unshard.edits.recipes.architectures import CLASSES, expected_skeleton, require_shapes
from unshard.edits.recipes.frameworks import framework_of
from unshard.edits.recipes.in_memory import in_memory, installed_model
from unshard.edits.recipes.transformers import table_for
from unshard.edits.settings import Edits
from unshard.errors import MismatchError, UnsupportedError
from unshard.messages import counted, listed, notice
from unshard.options import flag

_OF_A_TASK = ("pad_token_id", "id2label", "label2id", "problem_type")


def as_hf_folder(catalog: Catalog, edits: Edits, translated: Config | None) -> Catalog:
    """`translated` is the config that a framework's recipe ran with."""
    configs = edits.configs
    if has_adapters(catalog.model):
        return as_adapter_folder(catalog, configs.find(ADAPTER))
    holder = configs.holder()
    config = translated or (holder[CONFIG] if holder else configs.find(CONFIG))
    if config is None or not catalog.model:
        return replace(catalog, configs={})
    if holder is configs.given and not translated:
        config = _with_own_labels(config, configs.own.get(CONFIG, {}))
    is_raw = edits.options.recipe == "none" or "model_type" not in config
    if not is_raw:
        task = (configs.find(ADAPTER) or {}).get("task_type") if edits.options.merge_lora else None
        config = with_task(_with_class(config, catalog, configs), catalog.model, task)
    config = matching_config(config, catalog.model, edits)
    documents = {CONFIG: config} | _generation_config(config, configs)
    _mention_overridden(documents, configs)
    if is_raw:
        return replace(catalog, configs=documents)
    is_own = edits.is_saved_pretrained and holder is configs.own and not translated
    expected = None if is_own or "auto_map" in config else _expected(config, catalog, edits)
    if expected and not find_scales(catalog.model):
        _check(catalog, expected, edits, is_translated=bool(translated))
    return replace(catalog, configs=documents, omitted=_tied_copies(catalog, config, expected, edits))


def _with_own_labels(given: Config, own: Config) -> Config:
    """A base's config leaves open what a fine-tune sets: a token for padding, and the labels of its task."""
    if given.get("model_type") != own.get("model_type"):
        return given
    return {**given, **{key: own[key] for key in _OF_A_TASK if given.get(key) is None and own.get(key) is not None}}


def _mention_overridden(documents: Documents, configs: Configs) -> None:
    """A setting that the weights have put right since, such as the vocabulary's size, was not followed."""
    for name in (name for name in documents if name in configs.given):
        own = configs.own.get(name, {})
        changed = differences(documents[name], own, nulls=True)
        if changed and differences(configs.given[name], own, nulls=True):
            notice(
                f"The {name} in {flag('config')} differs from the checkpoint's own, and is followed: {changed}. To "
                f"keep what was trained, leave {flag('config')} out, or give it a folder with only the tokenizer."
            )


def _is_of_another_type(configs: Configs) -> bool:
    given, own = model_config(configs.given), model_config(configs.own)
    return bool(given and own and given.get("model_type") != own.get("model_type"))


def _with_class(config: Config, catalog: Catalog, configs: Configs) -> Config:
    """A config that was never saved with a model names no class."""
    if config.get("architectures"):
        return config
    kind, others = config["model_type"], filter(None, map(model_config, configs))
    names = next(
        (one["architectures"] for one in others if one.get("model_type") == kind and one.get("architectures")), None
    )
    if not names and kind in CLASSES and any(name.startswith("model.") for name in catalog.model):
        names = [CLASSES[kind]]
    if not names and (model := installed_model(config, catalog.model)):
        names = [model.class_name]
    return {**config, "architectures": names} if names else config


def _generation_config(config: Config, configs: Configs) -> dict[str, Config]:
    """A base's must not undo an end token that the model's own config has changed."""
    holder = next((documents for documents in configs if GENERATION in documents), None)
    if holder is None:
        return {}
    before = holder.get(CONFIG, config)
    changed = {key: config[key] for key in TOKEN_IDS if config.get(key) not in (None, before.get(key))}
    return {GENERATION: {**holder[GENERATION], **changed}}


def _expected(config: Config, catalog: Catalog, edits: Edits) -> Skeleton | None:
    """Returns what `save_pretrained` would write, with its ties, where that is known without a further import."""
    if not edits.configs.running and config.get("architectures") == [CLASSES.get(config["model_type"])]:
        return expected_skeleton(config)
    if _is_of_another_type(edits.configs) and (model := installed_model(config, catalog.model)):
        return model.saved
    memory = None if table_for(config) and not edits.configs.running else in_memory(config, edits.configs.running, ())
    return memory.installed.saved if memory and memory.installed else None


def _check(catalog: Catalog, expected: Skeleton, edits: Edits, *, is_translated: bool) -> None:
    """`from_pretrained` would only warn about a weight that it does not find, and make a random one."""
    if not edits.configs.running:  # which may have been changed on purpose
        require_shapes(catalog.model, expected, strictly=False)
    held = {expected.first_name(name) for name in catalog.model}
    missing = [name for name in expected if expected.first_name(name) not in held]
    others = [name for name in catalog.model if name not in expected]
    if not missing and (layers := _further_layers(others, expected)):
        notice(
            f"The model of the config has fewer layers, so from_pretrained will ignore {listed(layers, 3)}. Check that "
            "the config is this model's."
        )
    if not missing or edits.options.include or edits.options.exclude or edits.reference is not None:
        return
    problem = f"The model of the config has {counted(len(missing), 'tensor')} more: {listed(missing, 3)}"
    if is_translated:
        raise MismatchError(f"{problem}. Check that the config is this model's.", missing=missing)
    if _is_of_another_type(edits.configs) and not edits.options.rename:
        raise MismatchError(
            f"{problem}. It is for {edits.configs.given[CONFIG].get('model_type')!r}, and the checkpoint's own for "
            f"{edits.configs.own[CONFIG].get('model_type')!r}. Leave {flag('config')} out, or give it this model's.",
            missing=missing,
            unexpected=others,
        )
    if framework := framework_of(others, {}):
        raise UnsupportedError(f"{problem}. The source has the layout {framework!r}, with no recipe for this type.")
    advice = f" It lacks {listed(others, 3)}. If those are the same, match the names with {flag('rename')}."
    notice(f"{problem}, which from_pretrained will make at random.{advice if others else ''}")


def _further_layers(names: list[str], expected: Skeleton) -> list[str]:
    """Returns those names that differ from an expected one only in their numbers."""
    kinds = {NUMBER.sub("", name) for name in expected} if names else set()
    return [name for name in names if NUMBER.sub("", name) in kinds]


def _tied_copies(catalog: Catalog, config: Config, expected: Skeleton | None, edits: Edits) -> dict[str, str]:
    """Returns the names that `save_pretrained` leaves out, each with the one that it keeps."""
    model, ties = catalog.model, dict(expected.ties if expected else {})
    head, embedding = head_and_embedding(model)
    if head and embedding and not says_tied(config):
        ties.pop(head, None)
    elif head and embedding and table_for(config):
        ties.setdefault(head, embedding)
    held = {name: first for name, first in ties.items() if name in model and first in model}
    return {name: first for name, first in held.items() if edits.holds_same(name, model[name], model[first])}
