"""What lies in a run, as far as names and save records tell."""

from typing import NamedTuple

from unshard.errors import UnshardError
from unshard.formats.base import Order, SaveRecord
from unshard.runs.names import Name, read_name
from unshard.storage import Stat


class Entry(NamedTuple):
    """A file or folder in a run, which may be a checkpoint. The empty name stands for the run's folder itself."""

    name: str
    stat: Stat
    save_record: SaveRecord | None = None  # where unshard wrote it
    problem: UnshardError | None = None  # why its save record cannot be read
    files: tuple[str, ...] = ()  # where the checkpoint is several loose files, all of them
    may_be_step: bool = True  # false where the contents have shown that a number in its name is none

    @property
    def reading(self) -> Name:
        """What its name says."""
        return read_name(self.name)

    @property
    def counts(self) -> tuple[int, ...]:
        """The numbers in its name that may measure the progress of training."""
        return self.reading.counts if self.may_be_step else ()

    @property
    def is_save(self) -> bool:
        """Whether a running job saved it through unshard, as opposed to a conversion or another tool."""
        return bool(self.save_record and self.save_record.saved)

    @property
    def order(self) -> Order | None:
        return self.save_record.order if self.save_record else None

    @property
    def sequence(self) -> int:
        return self.order.sequence if self.order else 0

    @property
    def lineage(self) -> str | None:
        return self.order.lineage if self.order else None

    @property
    def recorded_step(self) -> int | None:
        return self.save_record.step if self.save_record else None

    @property
    def step(self) -> int | None:
        """The step that its name gives, unless that is a guess and it has recorded one."""
        named = self.reading.step if self.counts else None
        return (
            named if self.recorded_step is None or (self.counts and self.reading.is_called_step) else self.recorded_step
        )

    def shares_lineage_with(self, other: "Entry") -> bool:
        return self.lineage is not None and self.lineage == other.lineage
