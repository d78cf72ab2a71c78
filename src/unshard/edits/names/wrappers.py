"""Wrappers around the whole model that put a prefix of their own on every name."""

from dataclasses import replace

from unshard.catalog import Catalog
from unshard.edits.names.naming import all_names, rename
from unshard.edits.settings import Edits
from unshard.messages import notice
from unshard.options import flag

AVERAGED_COUNT = "n_averaged"  # the only tensor that torch's AveragedModel has beside its `module`


def strip_outer_wrappers(parts: list[Catalog], edits: Edits) -> list[Catalog]:
    """Takes off AveragedModel's `module.` and Opacus's `_module.`, unless the reference has them too."""
    if edits.options.keep_names:
        return parts
    reference = edits.reference or ()
    names = all_names(parts)
    if _all_begin_with("_module.", names) and not any(name.startswith("_module.") for name in reference):
        notice(f"The prefix '_module.', which Opacus adds, is removed. {flag('keep_names')} keeps it.")
        parts = [_without_prefix(part, "_module.") for part in parts]
    elif _is_averaged(names) and AVERAGED_COUNT not in reference:
        notice(
            f"The model is an AveragedModel: the prefix 'module.' is removed, and {AVERAGED_COUNT!r} is not among the "
            f"weights. {flag('keep_names')} keeps both."
        )
        parts = [_without_prefix(_set_count_aside(part), "module.") for part in parts]
    else:
        return parts
    if not any(part.plain for part in parts) and _all_begin_with("module.", all_names(parts)):  # DDP was inside it
        parts = [_without_prefix(part, "module.") for part in parts]
    return strip_outer_wrappers(parts, edits)


def _all_begin_with(prefix: str, names: list[str]) -> bool:
    return bool(names) and all(name.startswith(prefix) for name in names)


def _is_averaged(names: list[str]) -> bool:
    return AVERAGED_COUNT in names and _all_begin_with("module.", [n for n in names if n != AVERAGED_COUNT])


def _without_prefix(part: Catalog, prefix: str) -> Catalog:
    return rename(part, lambda name: name.removeprefix(prefix))


def _set_count_aside(part: Catalog) -> Catalog:
    """Moves AveragedModel's counter from the model to `extra`.

    There it is still saved, and `fit` finds it for a model that wants it.
    """
    model = dict(part.model)
    count = {AVERAGED_COUNT: model.pop(AVERAGED_COUNT)} if AVERAGED_COUNT in model else {}
    return replace(part, model=model, extra=count | part.extra)
