"""The one proof that a Hugging Face folder gives the trained model.

The tensors are checked against the class that the config names. Where the evidence says how, a misfit is put right: by
taking off a wrapper's prefix, or by naming the class that has the trained head. Anything else is refused.
"""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import NamedTuple

from unshard.catalog import Catalog, Skeleton
from unshard.edits.configs import ADAPTER, CONFIG, SELECTION, Config, Documents, is_diffusers
from unshard.edits.hf.expectation import (
    BARE,
    CAUSAL,
    SEQUENCES,
    TOKENS,
    Expectation,
    Model,
    class_of,
    count_labels,
    expectations,
)
from unshard.edits.hf.verdict import Judge, Verdict
from unshard.edits.names.align import best_prefix
from unshard.edits.names.naming import rename
from unshard.edits.names.renumber import NUMBER
from unshard.edits.quantized.methods import is_described
from unshard.edits.recipes.architectures import CLASSES
from unshard.edits.recipes.frameworks import framework_of, frameworks
from unshard.edits.recipes.frameworks.base import Side
from unshard.edits.recipes.in_memory import in_memory, installed_classes
from unshard.edits.recipes.recipe import translate_skeleton
from unshard.edits.settings import Edits
from unshard.errors import AmbiguityError, MismatchError, UnshardError, UnsupportedError, tolerating_errors
from unshard.messages import counted, listed, notice
from unshard.options import flag

_TASKS = {"SEQ_CLS": SEQUENCES, "TOKEN_CLS": TOKENS, "QUESTION_ANS": "ForQuestionAnswering"}  # of a PEFT adapter
_MOST_LABEL_COUNTS = 3


class Proven(NamedTuple):
    """The config under which a model loads, and what that means for its tensors."""

    config: Config
    ties: dict[str, str]  # as in `Verdict`
    dropped: Collection[str] = ()  # the base's tensors that the trained class has no use for


def without_wrapper(catalog: Catalog, config: Config, edits: Edits) -> Catalog:
    """Takes off the prefix under which a trainer's own module has the model, in either of transformers' layouts."""
    has_own_layout = edits.options.recipe not in (None, "hf", "transformers", *frameworks())
    if edits.options.keep_names or has_own_layout or framework_of(_side(catalog.model, edits.configs.source)):
        return catalog
    prefix, most = "", -1
    for candidate in chain([config], _other_classes(config, edits)):  # the trained head may be another class's
        if not class_of(candidate) or (expected := next(expectations(candidate, edits), None)) is None:
            continue
        if most < 0 and sum(name in expected.skeleton for name in catalog.model) > len(catalog.model) // 2:
            return catalog
        wanted = _in_both_layouts(expected.skeleton, candidate, catalog, edits)
        strip, _ = best_prefix(catalog.model, wanted)
        if (count := sum(name.removeprefix(strip) in wanted for name in catalog.model)) > most:
            prefix, most = strip, count
        if most == len(catalog.model):
            break
    if not prefix:
        return catalog
    notice(f"The prefix {prefix!r} is removed, to match the model of {CONFIG}.")
    return rename(catalog, lambda name: name.removeprefix(prefix))


def _side(names: Collection[str], documents: Documents) -> Side:
    return Side(dict.fromkeys(names, ()), documents)


def _in_both_layouts(saved: Skeleton, config: Config, catalog: Catalog, edits: Edits) -> set[str]:
    """Returns a class's names in its folder together with those that it has in memory."""
    with tolerating_errors():
        if memory := (None if is_diffusers(config) else in_memory(config, edits.configs.running, catalog.model)):
            return {*saved, *translate_skeleton(saved, lambda weights: memory.recipe.from_hf(weights, {}))}
    return set(saved)


def prove(model: Model, config: Config, edits: Edits, from_base: Collection[str]) -> Proven:
    """Returns the config under which `from_pretrained` loads all of the model and nothing else, or raises."""
    judge = _judge_for(model, config, edits, from_base)
    verdict = _verdict(judge, model, config, edits) if class_of(config) else None
    if verdict and verdict.fits:
        return Proven(config, verdict.ties)
    # Only a tensor that the named class has no place for can show another class. A missing one shows nothing.
    may_be_other = not class_of(config) or (verdict and (verdict.ignored or verdict.misshapen))
    if may_be_other and (proven := _with_other_class(judge, model, config, edits, verdict)):
        return proven
    if (
        judge.is_whole
        and (verdict is None or "auto_map" in config)
        and not _other_verdicts(judge, model, config, edits)
    ):
        return Proven(config, {})
    others = _other_verdicts(judge, model, config, edits)
    # Names that only a loader's own renaming makes fit.
    if only := _the_only_class([(tried, other) for tried, other in others if other.fits]):
        return Proven(only[0], only[1].ties)
    verdict = verdict or min((other for _, other in others), key=_distance, default=None)
    # A type that has no known class is checked against the weights beside its config.
    if verdict is None and (verdict := _verdict(judge, model, config, edits)) and verdict.fits:
        return Proven(config, verdict.ties)
    raise _misfit(verdict, model, config, edits) if verdict else _no_evidence(config)


def _judge_for(model: Model, config: Config, edits: Edits, from_base: Collection[str]) -> Judge:
    configs, evidence, options = edits.configs, edits.evidence, edits.options
    is_selection = (evidence.is_selection or SELECTION in configs.source) and edits.base is None
    is_with_config = evidence.is_with_config or configs.running is not None
    is_whole = is_with_config and configs.holder() is configs.source and not (options.rename or is_selection)
    return Judge(options, from_base, _Carried(model, edits), is_described(config, configs), is_whole)


class _Carried(Collection[str]):
    """The names in the published folders around a source. They are read only when one is asked for."""

    def __init__(self, model: Model, edits: Edits) -> None:
        self._own, self._evidence = model if edits.evidence.is_pretrained else {}, edits.evidence

    def __contains__(self, name: object) -> bool:
        return name in self._own or any(name in skeleton for _, skeleton in self._evidence.models_beside())

    def __iter__(self) -> Iterator[str]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)


def _verdict(judge: Judge, model: Model, config: Config, edits: Edits) -> Verdict | None:
    """Returns the first verdict that fits, or else the first of all. None means that there is no evidence."""
    first = None
    for expected in expectations(config, edits):
        if (verdict := judge.judge(model, config, expected)).fits:
            return verdict
        first = first or verdict
    return first


def _other_classes(config: Config, edits: Edits) -> Iterator[Config]:
    """Gives the config with each class of its model type that is known. The installed release is asked last."""
    if is_diffusers(config):
        return
    stated_configs = (documents[CONFIG] for documents in edits.configs if CONFIG in documents)
    named = [class_of(stated) for stated in stated_configs if stated.get("model_type") == config["model_type"]]
    causal = [name for name in (CLASSES.get(config["model_type"], ""), *named) if name.endswith(CAUSAL)]
    endings = (CAUSAL, SEQUENCES, TOKENS, BARE)
    known = dict.fromkeys(
        filter(None, (*(name.removesuffix(CAUSAL) + end for name in causal for end in endings), *named))
    )
    yield from ({**config, "architectures": [name]} for name in known)
    yield from ({**config, "architectures": [name]} for name in installed_classes(config) if name not in known)


def _other_verdicts(judge: Judge, model: Model, config: Config, edits: Edits) -> list[tuple[Config, Verdict]]:
    """Returns each known class of the model type with its verdict, if the config names no class itself."""
    candidates = () if class_of(config) else _other_classes(config, edits)
    return [(tried, verdict) for tried in candidates if (verdict := _verdict(judge, model, tried, edits))]


def _with_other_class(judge: Judge, model: Model, config: Config, edits: Edits, named: Verdict | None) -> Proven | None:
    """Returns the proof for the one class of the model type that the tensors fit, or None.

    It raises if several do. `named` is the verdict on the class that the config names.
    """
    task = _TASKS.get(str((edits.configs.find(ADAPTER) or {}).get("task_type")), "") if edits.options.merge_lora else ""
    judge, fitting = judge._replace(carried=(), is_whole=False), list[tuple[Config, Verdict]]()
    for candidate in (tried for tried in _other_classes(config, edits) if class_of(tried).endswith(task)):
        expected = next(expectations(candidate, edits), None)
        if expected and (match := _fit_with_labels(judge, model, candidate, edits, expected)):
            fitting.append(match)
            if not expected.as_loaded:  # the heads that need no installed release are all unlike each other
                break
    # The heads for multiple choice and for regression are the same tensors, and the former is rare.
    fitting = [pair for pair in fitting if not class_of(pair[0]).endswith("ForMultipleChoice")] or fitting
    fitting = [pair for pair in fitting if class_of(pair[0]) == class_of(config)] or fitting
    if not (only := _the_only_class(fitting, by_unused=not task)):
        return None
    chosen, verdict = only
    if named:
        has_labels = class_of(chosen).endswith("Classification")
        labels = f" with {counted(count_labels(chosen), 'label')}" if has_labels else ""
        notice(f"The tensors are those of {class_of(chosen)}{labels}, so {CONFIG} now says that.")
    dropped = [name for name in verdict.unused if name in judge.from_base and named]
    if dropped:
        notice(f"Not taken from {flag('fill_from')}, since {class_of(chosen)} lacks them: {listed(dropped, 3)}.")
    return Proven(chosen, verdict.ties, dropped)


def _the_only_class(fitting: list[tuple[Config, Verdict]], *, by_unused: bool = True) -> tuple[Config, Verdict] | None:
    """Returns the one class that fits, or None, and raises for several. With `by_unused`, the fewest unused decide."""
    least = min((len(verdict.unused) for _, verdict in fitting), default=0)
    fitting = [(tried, verdict) for tried, verdict in fitting if not by_unused or len(verdict.unused) == least]
    if len(fitting) > 1:
        raise AmbiguityError(
            f"The tensors fit the classes {listed(class_of(fit) for fit, _ in fitting)} alike. Pass {flag('config')} "
            f"with a {CONFIG} whose `architectures` names the one that was trained."
        )
    return next(iter(fitting), None)


def _fit_with_labels(
    judge: Judge, model: Model, config: Config, edits: Edits, expected: Expectation
) -> tuple[Config, Verdict] | None:
    """Returns the config and the verdict with which a class fits, or None.

    It tries the config's labels, and then as many labels as the tensors that do not fit have rows.
    """
    # A loader adds or drops the base model's prefix, so only the names as they are can tell the classes apart.
    verdict = judge.judge(model, config, expected._replace(as_loaded=expected.as_loaded if judge.from_base else None))
    if verdict.fits or verdict.missing or verdict.ignored:
        return (config, verdict) if verdict.fits else None
    counts = dict.fromkeys(model[name].shape[0] for name in verdict.misshapen if model[name].shape)
    for count in list(counts)[:_MOST_LABEL_COUNTS]:
        labels = {str(number): f"LABEL_{number}" for number in range(count)}
        relabelled = {**config, "id2label": labels, "label2id": {name: int(number) for number, name in labels.items()}}
        relabelled.pop("num_labels", None)
        if class_of(config).endswith("ForCTC"):  # its labels are its vocabulary
            relabelled = {**config, "vocab_size": count}
        if (again := _verdict(judge, model, relabelled, edits)) and again.fits:
            return relabelled, again
    return None


def _distance(verdict: Verdict) -> int:
    return len(verdict.missing) + len(verdict.ignored)


def _no_evidence(config: Config) -> UnshardError:
    library = "diffusers" if is_diffusers(config) else "transformers 5"
    return UnsupportedError(
        f"Nothing shows which tensors {class_of(config) or repr(config.get('model_type'))} needs, so the folder might "
        f"load as another model. Give {flag('config')} a folder that has such a model's weights beside its {CONFIG}, "
        f"or install torch and a release of {library} that has the class."
    )


def _misfit(verdict: Verdict, model: Model, config: Config, edits: Edits) -> UnshardError:
    missing, ignored, whose = verdict.missing, verdict.ignored, class_of(config) or "its model"
    if verdict.misshapen:
        name, wanted = next(iter(verdict.misshapen.items()))
        return MismatchError(
            f"The config is not this model's: it makes {name!r} {list(wanted)}, and that is {list(model[name].shape)}. "
            f"Check the config, and that no rank's file is missing. Another layout needs a {flag('recipe')}.",
            missing=missing,
            unexpected=ignored,
        )
    lines = [f"The tensors are not those that {CONFIG} gives {whose}."]
    if missing:
        lines.append(f"from_pretrained would make {counted(len(missing), 'tensor')} at random: {listed(missing, 3)}.")
    if ignored:
        lines.append(f"It would ignore {counted(len(ignored), 'tensor')} of the checkpoint: {listed(ignored, 3)}.")
    lines.append(_advice(verdict, model, edits))
    return MismatchError(" ".join(lines), missing=missing, unexpected=ignored)


def _advice(verdict: Verdict, model: Model, edits: Edits) -> str:
    missing, ignored = verdict.missing, verdict.ignored
    if missing and ignored:
        if framework := framework_of(_side(ignored, {})):
            return f"The source has the layout {framework.name!r}, with no recipe for this type."
        return (
            f"Check that the config is this model's. If those are the same tensors, match the names with "
            f"{flag('rename')}; tensors that are fused or ordered otherwise need a {flag('recipe')} of your own."
        )
    if missing and (edits.evidence.is_selection or SELECTION in edits.configs.source):
        return f"Only some of the tensors are saved. Convert such a checkpoint with {flag('fill_from')} and its base."
    if missing:
        return (
            "Check that the config is this model's, and that no stage's file is missing. If the checkpoint leaves out "
            f"frozen weights, pass {flag('fill_from')} with the model that training started from."
        )
    kinds = {NUMBER.sub("#", name) for name in model.keys() - set(ignored)}
    heads = dict.fromkeys(name.partition(".")[0] for name in ignored)
    if any(name.partition(".")[0] in heads for name in kinds):
        return "The config has fewer layers or parts than were trained. Give the one that training used."
    globs = " and ".join(flag("exclude", head if head in model else f"{head}.*") for head in list(heads)[:3])
    return f"If only training needs those, as it does a value head, leave them out with {globs}."
