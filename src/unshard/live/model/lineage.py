"""Remembers, for each live model, the checkpoint of each run that it was last loaded from or saved to."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from unshard.errors import tolerating_errors
from unshard.live.model.inventory import stages_of, unwrap
from unshard.runs.lineage import Descent
from unshard.runs.run import Run
from unshard.storage import Location

Descents = dict[str, Descent]  # by the key of a run
_descents: WeakKeyDictionary[nn.Module, Descents] = WeakKeyDictionary()


def descents_of(model: Any) -> Descents:
    """Returns the model's last checkpoint in each run, as a dict to update. Wrappers put on later share it."""
    return _descents.setdefault(unwrap(stages_of(model)[0].module), {})


def descents_from(checkpoint: Location) -> Descents:
    """Returns what `descents_of` is to hold for a model that is loaded from this checkpoint."""
    run = Run(checkpoint.parent)
    with tolerating_errors():
        if (stat := checkpoint.stat()) and (entry := run.entry(checkpoint.name, stat)).lineage:
            return {run.key: Descent(entry.lineage, entry.recorded_step, entry.name)}
    return {}
