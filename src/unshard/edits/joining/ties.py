"""Weights that the plain model ties, and that the stages of a pipeline hold as separate tensors.

torch's tracer knows a tied weight by its last name. A stage that uses it by another name gets a second copy under that
last name too, which nothing reads and nothing trains. Only the stage that has the layer of that name trains it.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from unshard.catalog import Catalog, Tensor, Trait
from unshard.catalog.operations.arithmetic import cast
from unshard.catalog.operations.replicas import Gap, MakeError, TrainedCopy
from unshard.edits.configs import model_config
from unshard.edits.hf.tied_head import TIE, omitted_ties
from unshard.edits.joining.replicas import one_of
from unshard.edits.names.naming import rename
from unshard.edits.names.renumber import NUMBER
from unshard.edits.settings import Edits, Purpose
from unshard.errors import AmbiguityError, MismatchError, UnshardError, reworded
from unshard.messages import listed, notice
from unshard.options import flag

_UNUSED = "Left out: the unused copy of {} in an earlier stage, as the tracer leaves one of a tied weight."

Stage = list[int]  # the places of the parts that have the same names


def drop_unused_copies(parts: list[Catalog], edits: Edits) -> list[Catalog]:
    """Removes the tracer's untrained copies of tied weights from stage files.

    A running job has its graphs to go by, and has dropped them already.
    """
    if len(parts) == 1 or Trait.RUNNING in parts[0].traits:
        return parts
    stages: dict[frozenset[str], Stage] = {}
    for place, part in enumerate(parts):
        stages.setdefault(frozenset(part.model), []).append(place)
    holders: dict[str, list[Stage]] = {}
    for names, stage in stages.items():
        for name in names:
            holders.setdefault(name, []).append(stage)
    ties = {name: names for names in edits.reference.tie_groups() for name in names} if edits.reference else {}
    parts = list(parts)
    for name in sorted(name for name, held in holders.items() if len(held) > 1):
        if name in ties:
            _drop_by_reference(parts, name, holders[name], ties[name])
        elif not edits.replica_choice(name) and not NUMBER.search(name):
            _drop_by_values(parts, name, holders[name], edits)
    return parts


def _drop_by_reference(parts: list[Catalog], name: str, stages: list[Stage], tied: list[str]) -> None:
    """Removes `name` from the stages that have the same weight under another of the `tied` names.

    At least one stage keeps it. `parts` is changed in place.
    """
    doubled = [stage for stage in stages if any(alias in parts[stage[0]].model for alias in tied if alias != name)]
    for place in (place for stage in doubled[: len(stages) - 1] for place in stage):
        parts[place] = without_copy(parts[place], name)
        notice(_UNUSED.format(repr(name)))


def _drop_by_values(parts: list[Catalog], name: str, stages: list[Stage], edits: Edits) -> None:
    """Keeps only the last stage's copy of `name` in `parts`, if it may be tied to a weight of the first stage.

    Without a reference the tie shows only in the values, so a `TrainedCopy` checks it as they are read.
    """
    *earlier, last = stages
    used, places = parts[last[0]].model[name], [place for stage in earlier for place in stage]
    copies = [parts[place].model[name] for place in (*last, *places)]
    is_shard = edits.reference is not None and edits.reference.shapes.get(name) != used.shape
    if is_shard or len(used.shape) != 2 or any(str(copy) != str(used) or copy.is_partial for copy in copies):
        return
    last_model = parts[last[0]].model
    twins = [
        t for n, t in parts[places[0]].model.items() if n not in last_model and str(t) == str(used) and not t.is_partial
    ]
    if not twins:
        return
    labels = [parts[place].origin.label for place in (last[0], *places)]
    inputs = (used, *copies[len(last) :], *twins)
    trained = TrainedCopy(inputs, name, labels, make_error=_untrained_copy, warning=_UNUSED)
    parts[last[0]] = replace(parts[last[0]], model=last_model | {name: Tensor.of(used.shape, used.dtype, trained)})
    for place in places:
        model = {key: tensor for key, tensor in parts[place].model.items() if key != name}
        parts[place] = replace(parts[place], model=model)


def _untrained_copy(name: str, last: str, earlier: str, gap: Gap) -> UnshardError:
    return AmbiguityError(
        f"The copies of {name!r} in {earlier} and {last} differ {gap}. torch's tracer leaves an earlier stage a copy "
        f"of a tied head that is never trained. If it made these stages, pass {flag('replicas', f'{name}=last')}, and "
        "load the result into a model that does not tie the head: the stages have trained it apart from the embedding."
    )


def without_copy(part: Catalog, name: str) -> Catalog:
    """Removes the tracer's copy `name` from a stage. If the tensor has another name, that gets its optimizer state."""
    alias = next((key for key, tensor in part.model.items() if tensor is part.model[name] and key != name), None)
    return rename(part, lambda n: None if n == name else n, lambda n: alias if n == name else n)


def restore_ties(catalog: Catalog, edits: Edits, wanted: Collection[str] | None = None) -> Catalog:
    """Gives a tied weight the names that its files left out, as the reference or the source's own config shows them.

    Only the `wanted` names are added, by default those of the reference. Where a model will ask, all are.
    """
    reference, config, model = edits.reference, model_config(edits.configs.source), catalog.model
    if wanted is None and (reference is not None or edits.purpose not in (Purpose.REFERENCE, Purpose.JOB)):
        wanted = reference or ()
    if wanted is not None and all(name in model for name in wanted):
        return catalog
    may_omit = config is not None and (Trait.OMITS_TIES in catalog.traits or config.get(TIE))
    ties = omitted_ties(model, config) if may_omit else {}
    for names in reference.tie_groups() if reference else ():
        ties |= {name: held for held in reversed(names) if held in model for name in names if name not in model}
    ties = {name: first for name, first in ties.items() if (wanted is None or name in wanted) and edits.selects(name)}
    return replace(catalog, model=model | {name: model[first] for name, first in ties.items()})


def check_ties(catalog: Catalog, edits: Edits) -> Catalog:
    """Makes one tensor of the names that the reference ties.

    Their copies must be equal, unless `replicas` chooses: loaded into that model, the last would overwrite the others.
    """
    if edits.reference is None or edits.purpose is not Purpose.PLAIN:
        return catalog
    model = dict(catalog.model)
    for names in edits.reference.tie_groups():
        names = [name for name in names if name in model]
        copies = distinct_copies(names, model)
        if len(copies) < 2 or len({copy.shape for copy in copies}) > 1:
            continue
        if choice := edits.replica_choice(*names):
            notice(f"The reference ties {listed(names)}, so all of them get the {choice} of their values.")
        widest = max((copy.dtype for copy in copies), key=lambda dtype: dtype.itemsize)
        alike = [cast(name, copy, widest) for copy, name in copies.items()]
        tied = one_of(names[0], alike, list(copies.values()), choice, make_error=tie_error_maker(catalog))
        model |= dict.fromkeys(names, tied)
    return replace(catalog, model=model)


def distinct_copies(names: Sequence[str], model: Mapping[str, Tensor]) -> dict[Tensor, str]:
    """Returns each tensor that has one of the names, with the first of them."""
    copies: dict[Tensor, str] = {}
    for name in names:
        copies.setdefault(model[name], name)
    return copies


def tie_error_maker(catalog: Catalog) -> MakeError:
    """Returns what makes the error for tied weights that differ, with the advice that suits the catalog's format."""
    return _tie_is_broken_in_dcp if Trait.POOLS_STAGES in catalog.traits else tie_is_broken


def _tie_is_broken_in_dcp(name: str, first: str, other: str, gap: Gap) -> UnshardError:
    """Returns the error of `tie_is_broken`, with a warning that DCP may have kept the tracer's untrained copy.

    DCP takes two stages' tensors of one name for replicas, and writes whichever evens out the files.
    """
    error = tie_is_broken(name, first, other, gap)
    if gap.is_rounding:
        return error
    return reworded(
        error,
        f"{error.message} But not if the stages were traced: DCP may then have kept the tracer's untrained copy of "
        f"{other!r} in place of the trained one. Save such a job with unshard.save, or each stage with torch.save.",
    )


def tie_is_broken(name: str, first: str, other: str, gap: Gap) -> UnshardError:
    """Returns the error for tied weights whose values differ.

    It advises a choice only for rounding, since no choice among copies that were trained apart gives the model that was
    trained.
    """
    if gap.is_rounding:
        advice = f"That is only rounding: choose with {flag('replicas', f'{other}=first')}."
    else:
        advice = (
            "The copies have drifted apart, as in a pipeline that does not sum their gradients, so what was trained "
            "is a model without that tie. Build the plain model untied, as tie_word_embeddings=False does."
        )
    return MismatchError(f"The plain model ties {listed([first, other])}, but their values differ {gap}. {advice}")
