"""Where a DCP checkpoint's chunks lie, as columns with a row for each chunk."""

from array import array
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from itertools import count, groupby
from operator import add, countOf
from typing import Generic, NamedTuple, TypeVar

from unshard.catalog import Shape

T = TypeVar("T", bound=Hashable)


class Numbering(dict[T, int], Generic[T]):
    """Gives each value a number when it is first looked up. `listed` has the values by their numbers."""

    def __init__(self) -> None:
        self.listed: list[T] = []

    def __missing__(self, value: T) -> int:
        self[value] = len(self)
        self.listed.append(value)
        return self[value]


class FileUse(NamedTuple):
    """What the metadata expects of one data file."""

    name: str
    size: int  # that its chunks need
    has_shared_places: bool  # two chunks start at the same byte


class Places:
    """A table with a row for each chunk: its key, its corner in the tensor, its file, and its bytes there."""

    def __init__(self) -> None:
        self.key_numbers = Numbering[str]()
        self.corner_numbers = Numbering[Shape | None]()  # None for a value that is no tensor
        self.file_numbers = Numbering[str]()
        self.keys, self.corners, self.files = array("I"), array("I"), array("I")
        self.starts, self.sizes = array("q"), array("q")

    def add(self, key: str, corner: Shape | None, file: str, start: int, size: int) -> None:
        self.keys.append(self.key_numbers[key])
        self.corners.append(self.corner_numbers[corner])
        self.files.append(self.file_numbers[file])
        self.starts.append(start)
        self.sizes.append(size)

    def rows_by_key(self) -> "dict[str, array[int]]":
        rows = [array("I") for _ in self.key_numbers]
        deque(map(array.append, map(rows.__getitem__, self.keys), count()), maxlen=0)  # a loop that runs in C
        return dict(zip(self.key_numbers, rows, strict=True))

    def rows_at(self, corners: list[int], among: "array[int]") -> Sequence[int] | None:
        """Returns the row for each of these corners, or None if one has none."""
        present = list(map(self.corners.__getitem__, among))
        if present == corners:
            return among
        rows = dict(zip(present, among, strict=True))
        return array("I", map(rows.__getitem__, corners)) if rows.keys() >= set(corners) else None

    def file_uses(self) -> Iterator[FileUse]:
        stretches: list[list[slice]] = [[] for _ in self.file_numbers]
        at = 0
        for file, rows in groupby(self.files):
            stretches[file].append(slice(at, at := at + countOf(rows, file)))
        for name, file_stretches in zip(self.file_numbers, stretches, strict=True):
            starts, sizes = list[int](), list[int]()
            for stretch in file_stretches:
                starts += self.starts[stretch]
                sizes += self.sizes[stretch]
            yield FileUse(name, max(map(add, starts, sizes)), len(set(starts)) < len(starts))
