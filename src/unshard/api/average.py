"""`average`: writes the weighted mean of several checkpoints."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from unshard.api.convert import plan_output
from unshard.api.listing import last_checkpoints
from unshard.api.references import with_true_comparisons
from unshard.api.source import Source
from unshard.catalog import Catalog
from unshard.discovery.found import FoundCheckpoint
from unshard.edits.apply import Joined, as_result, join_parts
from unshard.edits.average import average_models
from unshard.edits.configs import CONFIG, Documents, computed_differences, model_config
from unshard.edits.layouts import in_one_layout
from unshard.edits.parts import take_part
from unshard.edits.recipes.routes import is_custom
from unshard.edits.settings import Edits
from unshard.edits.several import require_one_model
from unshard.errors import MismatchError, UnshardError, UsageError, reworded
from unshard.formats.hf.tokenizer import added_tokens
from unshard.messages import counted, notices_on_success
from unshard.options import AverageOptions, Options, PathLike, Sources, flag
from unshard.results import Conversion
from unshard.storage import files_closed


@files_closed()
def average(sources: PathLike | Sequence[Sources], dest: PathLike, **options: Unpack[AverageOptions]) -> Conversion:
    """Writes the mean of several checkpoints of one model, whatever their formats and world sizes. It needs no torch.

        unshard.average(["run/step-800", "run/step-900"], "mean.safetensors", weights=[1, 2])
        unshard.average("run", "served/", last=5, dtype="bfloat16")

    Integer and boolean tensors are taken from the last checkpoint. So are the dtypes, unless `dtype` is given.

    Args:
        sources: A list of sources, each as `convert` takes it; or with `last`, the folder of a run.
        dest: As in `convert`.
        **options: `weights` has a positive number for each checkpoint, and need not sum to 1. `last` takes that many
            of the run's checkpoints, in the order of saving. The others are `convert`'s, except `part`.

    Returns:
        What was written, and the notices that were given.
    """
    checked = Options(AverageOptions, options).check()
    given = _as_list(sources)
    if checked.last and (len(given) != 1 or isinstance(given[0], list | tuple)):
        raise UsageError(f"With {flag('last')}, give one folder, which holds the run's checkpoints.")
    if not checked.last and len(given) < 2:
        raise UsageError(f"Give two or more checkpoints, or a run's folder with {flag('last')}.")
    count = checked.last or len(given)
    weights = checked.weights or (1.0,) * count
    if len(weights) != count:
        raise UsageError(f"{flag('weights')} has {counted(len(weights), 'number')}, for {count} checkpoints.")
    with notices_on_success() as notices:
        origin = Source.of(given[-1], checked)
        if checked.last:
            run, entries = last_checkpoints(origin.locations[0], count)
            each = [origin.at(run, entry) for entry in entries]
        else:
            each = [replace(origin, locations=list(map(origin.storage.locate, _as_list(paths)))) for paths in given]
        if not all(source.locations for source in each):
            raise UsageError("One of the sources is an empty list.")
        origin = replace(origin, locations=[location for source in each for location in source.locations])
        plan = plan_output(origin, dest, partial(_read_mean, each, weights), weights)
        plan.write()
    return plan.result(notices)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _read_mean(each: list[Source], weights: Sequence[float], origin: Source) -> tuple[Catalog, list[FoundCheckpoint]]:
    """Returns the catalog of the mean, and the checkpoints with the one that supplies the tokenizer first.

    The layout, the config and the tokenizer are those of the last checkpoint that has a config.
    """
    options, dtype = origin.edits.options, origin.edits.dtype
    if dtype and dtype.itemsize == 2:  # a dequantized weight must not be rounded before it is averaged
        origin = origin.with_edits(options=options.but(dtype="float32"))
    sources, labels = [replace(source, edits=origin.edits) for source in each], [source.label for source in each]
    checkpoints = []
    for source in sources:
        with _naming(source.label):
            checkpoints.append(source.find())
    edits = [source.edits_for(checkpoint) for source, checkpoint in zip(sources, checkpoints, strict=True)]
    documents = [source_edits.configs.source for source_edits in edits]
    home = max((place for place, held in enumerate(documents) if model_config(held)), default=len(each) - 1)
    are_pretrained = [source_edits.evidence.is_pretrained for source_edits in edits]

    def mean() -> Catalog:
        joined = list(map(_join, checkpoints, edits, labels))
        catalogs, final = [side.catalog for side in joined], replace(joined[home].edits, options=options)
        if is_custom(final) or any(catalog.model.keys() != catalogs[home].model.keys() for catalog in catalogs):
            catalogs = in_one_layout(catalogs, documents, final, are_pretrained, home)
            if is_custom(final) and are_pretrained[home] and any(map(_is_translated, joined, catalogs)):
                final = replace(final, options=options.but(recipe=None))  # which has run already
        model, first = average_models(catalogs, labels, weights, final), catalogs[home]
        if options.same_config:
            _require_same_computation(documents, labels, home)
            _require_same_meanings(checkpoints, documents, labels, home)
        info, values = replace(first.info, step=None), catalogs[-1].model_values
        result = Catalog(info, model, values, configs=first.configs, traits=first.traits)
        return as_result(joined[home]._replace(catalog=result, edits=final))

    unchecked = [] if options.dry_run else [source_edits.comparisons for source_edits in edits]
    return with_true_comparisons(unchecked, mean), [checkpoints.pop(home), *checkpoints]


def _is_translated(before: Joined, after: Catalog) -> bool:
    return any(after.model.get(name) is not tensor for name, tensor in before.catalog.model.items())


def _join(checkpoint: FoundCheckpoint, edits: Edits, label: str) -> Joined:
    """Joins one checkpoint's parts, and raises unless it holds exactly one model."""
    with _naming(label):
        joined = join_parts(checkpoint.parts, edits)
        take_part(joined.catalog, "model")
        require_one_model(joined.catalog, edits.options.key)
        return joined


@contextmanager
def _naming(label: str) -> Iterator[None]:
    """Makes an error say which checkpoint it is about."""
    try:
        yield
    except UnshardError as error:
        raise error if label in error.message else reworded(error, f"{label}: {error.message}") from error.__cause__


def _require_same_computation(documents: Sequence[Documents], labels: Sequence[str], home: int) -> None:
    """Refuses checkpoints whose config computes something else than that of number `home`."""
    for source_documents, label in zip(documents, labels, strict=True):
        if changed := computed_differences(model_config(source_documents) or {}, model_config(documents[home]) or {}):
            raise MismatchError(
                f"{label} computes something else than {labels[home]}, by its {CONFIG}: {changed}. To average them "
                f"under the config of the latter, pass {flag('same_config')}."
            )


def _require_same_meanings(
    checkpoints: Sequence[FoundCheckpoint], documents: Sequence[Documents], labels: Sequence[str], home: int
) -> None:
    """Refuses checkpoints in which one row of an embedding or a head stands for different tokens or labels."""

    def meanings(place: int) -> dict[str, str]:
        tokens = {f"token {number}": text for text, number in added_tokens(checkpoints[place].folder).items()}
        classes = (model_config(documents[place]) or {}).get("id2label")
        named = classes.items() if isinstance(classes, dict) else ()
        return tokens | {f"label {number}": name for number, name in named if name != f"LABEL_{number}"}

    at_home = meanings(home)
    for place, label in enumerate(labels):
        for row, meaning in meanings(place).items():
            if at_home.get(row, meaning) != meaning:
                raise MismatchError(
                    f"The {row} is {meaning!r} in {label} and {at_home[row]!r} in {labels[home]}. If they mean the "
                    f"same, pass {flag('same_config')}."
                )
