"""Quantizing a weight in blocks, each with a scale that its largest number decides.

The codes and the scales are separate tensors, and each finds the scales from the weight. So any region of either can be
computed by itself, on any thread or rank, and nothing is kept in between.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from unshard.catalog import Array, Box, Computation, Inputs, Region, Tensor
from unshard.catalog.dtypes import DTYPES
from unshard.errors import MismatchError

_CACHED = 1 << 18  # so many elements stay in the processor's cache, and smaller tiles contend for Python's lock
_LEAST_SCALE = 2.0**-126


class Grid(NamedTuple):
    """A floating-point type of a few bits."""

    bits: int
    mantissa: int  # in bits
    least_exponent: int  # of a normal number
    largest: float


FLOAT8, FLOAT4 = Grid(8, 3, -6, 448.0), Grid(4, 1, 0, 6.0)


@dataclass(eq=False)
class _Quantizing(Computation):
    """The base of the two operations that quantize a matrix in blocks: one gives the scales, and one the codes."""

    name: str
    grid: Grid
    block: tuple[int, int]
    powers_of_two: bool  # whether scales are rounded up to powers of two

    def _blocks(self, first: tuple[int, ...], end: tuple[int, ...]) -> Box:
        """Returns the weight's region between two blocks, which are given by their numbers."""
        start = tuple(number * size for number, size in zip(first, self.block, strict=True))
        stop = (min(n * size, most) for n, size, most in zip(end, self.block, self.inputs[0].shape, strict=True))
        return Box(start, tuple(b - a for a, b in zip(start, stop, strict=True)))

    def _tiles(self, numbers: Array) -> Iterator[tuple[tuple[slice, slice], Array]]:
        """Cuts whole blocks into small tiles, as float32 with the axes [blocks, rows, blocks, columns]."""
        import numpy

        (height, width), (rows, columns) = self.block, numbers.shape
        across = min(max(_CACHED // (height * width), 1) * width, -(-columns // width) * width)
        down = max(_CACHED // (height * across), 1) * height
        for top in range(0, rows, down):
            for left in range(0, columns, across):
                values = numbers[
                    (place := (slice(top, min(top + down, rows)), slice(left, min(left + across, columns))))
                ]
                if values.dtype.name == "bfloat16":
                    tile = numpy.left_shift(values.view("u2"), 16, dtype="u4").view("float32")
                else:
                    tile = values.astype("float32")
                if any(padding := (-tile.shape[0] % height, -tile.shape[1] % width)):
                    tile = numpy.pad(tile, [(0, padding[0]), (0, padding[1])])
                yield place, tile.reshape(-1, height, tile.shape[1] // width, width)

    def _scales(self, sizes: Array) -> Array:
        """Returns the scale of each block of a tile, given the absolute values."""
        import numpy

        largest = sizes.max(1) if self.block[0] > 1 else sizes[:, 0]
        while largest.shape[-1] % 2 == 0 and largest.size > _CACHED // 64:  # numpy reduces a short axis slowly
            largest = numpy.maximum(largest[..., ::2], largest[..., 1::2])
        largest = largest.max(-1)
        if not numpy.isfinite(largest).all():
            raise MismatchError(f"{self.name!r} holds a NaN or an Inf, so it cannot be quantized.")
        scales = numpy.maximum(largest / numpy.float32(self.grid.largest), numpy.float32(_LEAST_SCALE))
        if self.powers_of_two:
            return ((scales.view("u4") + 0x7FFFFF) & 0x7F800000).view("float32")
        return numpy.where(largest > 0, scales, numpy.float32(1))


class _Scales(_Quantizing):
    """The scale of each block: as float32, or as one byte that holds its exponent."""

    def needs(self, box: Box) -> list[Region]:
        """Returns the weight's region in bands of rows, since a few scales stand for a large region of the weight."""
        (top, left), (bottom, right) = box.offset, box.end
        per_band = max(8 * _CACHED // (self.block[0] * self.block[1] * box.shape[1]), 1)
        bands = (
            self._blocks((row, left), (min(row + per_band, bottom), right)) for row in range(top, bottom, per_band)
        )
        return [Region(self.inputs[0], band) for band in bands]

    def scratch(self, box: Box) -> int:
        size = self.needs(box)[0].box.size
        return 2 * size * self.inputs[0].dtype.itemsize + 12 * min(size, _CACHED)

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        import numpy

        height, width = self.block
        for index, (_, band) in enumerate(self.needs(box)):
            below = out[band.offset[0] // height - box.offset[0] :]
            for (rows, columns), tile in self._tiles(inputs.numbers(index)):
                bits = self._scales(numpy.abs(tile, out=tile)).view("u4")
                corner = below[rows.start // height :, columns.start // width :]
                corner[: bits.shape[0], : bits.shape[1]] = bits if out.itemsize == 4 else bits >> 23


class _Codes(_Quantizing):
    """The quantized numbers: one byte for each float8, or for two float4 with the first in its low half."""

    @property
    def band(self) -> int:
        return self.block[0]

    def _unpacked(self, box: Box) -> Box:
        """Returns the region of the weight that a box of code bytes stands for."""
        each = 8 // self.grid.bits
        return box.along(1, box.offset[1] * each, box.shape[1] * each)

    def needs(self, box: Box) -> list[Region]:
        wanted = self._unpacked(box)
        first = tuple(start // size for start, size in zip(wanted.offset, self.block, strict=True))
        end = tuple(-(-stop // size) for stop, size in zip(wanted.end, self.block, strict=True))
        return [Region(self.inputs[0], self._blocks(first, end))]

    def scratch(self, box: Box) -> int:
        size = self.needs(box)[0].box.size  # which may be read through a copy, if it is stored transposed
        return size * (2 * self.inputs[0].dtype.itemsize + 1) + 24 * min(size, _CACHED)

    def evaluate(self, box: Box, out: Array, inputs: Inputs) -> None:
        import numpy

        numbers, wanted = inputs.numbers(0), self._unpacked(box).within(self.needs(box)[0].box)
        is_direct = self.grid.bits == 8 and wanted.shape == numbers.shape
        codes, error, total = out if is_direct else numpy.empty(numbers.shape, "u1"), 0.0, 0.0
        for place, tile in self._tiles(numbers):
            total += float(numpy.einsum("i,i", tile.reshape(-1), tile.reshape(-1)))
            encoded, errors = self._encode(tile)
            error += float(numpy.einsum("i,i", errors.reshape(-1), errors.reshape(-1)))
            target = codes[place]
            target[...] = encoded.reshape(tile.shape[0] * tile.shape[1], -1)[: target.shape[0], : target.shape[1]]
        share = wanted.size / numbers.size
        inputs.note_error(self.name, error * share, total * share)
        if self.grid.bits == 4:
            pairs = codes[wanted.slices].view("u2")
            out[...] = pairs | pairs >> 4
        elif not is_direct:
            out[...] = codes[wanted.slices]

    def _encode(self, tile: Array) -> tuple[Array, Array]:
        """Returns a tile's codes and their errors, and overwrites it.

        Adding a power of two whose last bit is worth the grid's spacing makes the processor round to that grid, to
        the nearest even. The sum's low bits then number the grid point.
        """
        import numpy

        grid, shift = self.grid, 23 - self.grid.mantissa
        signs, sizes = numpy.signbit(tile).view("u1"), numpy.abs(tile, out=tile)
        scales = numpy.repeat(self._scales(sizes), self.block[1], axis=1).reshape(len(tile), 1, *tile.shape[2:])
        sizes /= scales
        exponents = numpy.maximum(sizes, numpy.float32(2.0**grid.least_exponent)).view("u4")
        exponents &= 0x7F800000
        exponents += shift << 23
        sums = sizes + exponents.view("float32")
        codes = sums.view("u4").astype("u1")
        sums -= exponents.view("float32")
        sums -= sizes
        sums *= scales
        exponents >>= shift
        codes += exponents.astype("u1")
        codes -= numpy.uint8(((127 + grid.least_exponent + shift) << grid.mantissa) % 256)
        signs *= 1 << (grid.bits - 1)
        codes |= signs
        return codes, sums


def in_float8(name: str, weight: Tensor, block: tuple[int, int], *, powers_of_two: bool) -> tuple[Tensor, Tensor]:
    """Returns a matrix's codes, and the float32 scales that they are to be multiplied by."""
    settings = ((weight,), name, FLOAT8, block, powers_of_two)
    counts = tuple(-(-length // size) for length, size in zip(weight.shape, block, strict=True))
    codes = Tensor.of(weight.shape, DTYPES["float8_e4m3fn"], _Codes(*settings))
    return codes, Tensor.of(counts, DTYPES["float32"], _Scales(*settings))


def in_float4(name: str, weight: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Returns a matrix's codes, two to a byte, and for each block of a row the exponent of its scale, plus 127."""
    settings, (rows, columns), byte = ((weight,), name, FLOAT4, (1, block), True), weight.shape, DTYPES["uint8"]
    codes = Tensor.of((rows, columns // 2), byte, _Codes(*settings))
    return codes, Tensor.of((rows, columns // block), byte, _Scales(*settings))
