"""Which checkpoints descend from one start.

A save inherits the lineage of the checkpoint that its model was last loaded from or saved to, if that lies in the same
run. A model without such a parent starts a new lineage, and so does one whose step has gone back since. So within a
lineage steps only grow from parent to child, and a later save of a lower step proves a rollback.
"""

import os
from typing import NamedTuple

from unshard.runs.names import read_name


class Descent(NamedTuple):
    """A model's place in one run."""

    lineage: str
    step: int | None = None  # the last that was recorded
    name: str = ""  # the last that had a step in it

    def goes_on_to(self, name: str, step: int | None) -> bool:
        """Says whether a save of this name and step continues the lineage: it is known not to lie before this place.

        A save that has no step at all continues it.
        """
        parent, child = read_name(self.name), read_name(name)
        are_recorded = step is not None and self.step is not None
        if are_recorded and step != self.step:
            return (step or 0) > (self.step or 0)
        if child.counts and child.series == parent.series:
            return child.counts >= parent.counts
        return are_recorded or (step is None and not child.counts)

    def is_before(self, name: str, step: int | None) -> bool:
        """Says whether a save is known to lie after this."""
        is_same = step == self.step and read_name(name).counts in ((), read_name(self.name).counts)
        return self.goes_on_to(name, step) and not is_same and (step is not None or bool(read_name(name).counts))


def descend(parent: Descent | None, name: str, step: int | None) -> Descent:
    """Returns a model's place after a save that is called `name`, and records `step`."""
    if parent is None or not parent.goes_on_to(name, step):
        parent = Descent(os.urandom(8).hex())  # not from `random`, whose state is being saved
    return Descent(
        parent.lineage, parent.step if step is None else step, name if read_name(name).counts else parent.name
    )
