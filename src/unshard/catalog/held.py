"""What many ranks hold, as a column of ranks and a column of their keys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from unshard.catalog.box import Shape
from unshard.catalog.dtypes import DType
from unshard.catalog.tensor import Held, LazyPieces, Tensor


@dataclass(eq=False, slots=True)
class HeldPieces(LazyPieces):
    """The pieces of one tensor that lie in the memory of many ranks."""

    ranks: Sequence[int]
    keys: Sequence[int]

    def source(self, number: int) -> Held:
        return Held(self.ranks[number], self.keys[number])


@dataclass(eq=False, slots=True)
class HeldCopies(Sequence[Tensor]):
    """The copies of one whole tensor that many ranks hold. Each `Tensor` is made when it is wanted."""

    shape: Shape
    dtype: DType
    ranks: Sequence[int]
    keys: Sequence[int]

    def __len__(self) -> int:
        return len(self.ranks)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return HeldCopies(self.shape, self.dtype, self.ranks[place], self.keys[place])
        return Tensor.of(self.shape, self.dtype, Held(self.ranks[place], self.keys[place]))

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))
