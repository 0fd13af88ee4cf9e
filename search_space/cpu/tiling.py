"""Cutting ranges into tiles and blocks, and the tile of sums that lives in registers."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.elementwise.quantised import dot
from tilewright.codegen.extents import PaddedAxis
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.target import Target
from tilewright.graph.tensor import Array, ceil_div

FLOAT = 4  # bytes
MOST_ROWS = 14  # of a register tile
ITEM_ELEMENTS = 4096  # elements in one parallel work item of a generic kernel
SMALL_SWEEP = 4 * ITEM_ELEMENTS  # less work than this runs on one thread
# Of a stage with padding, in which an item costs time even if it has nothing to do.
MOST_ITEMS, MOST_SWEEP_ITEMS = 256, 32


@dataclass(frozen=True)
class Tiling:
    """The division of a range into tiles.

    All have `size` but for a shorter last one. If `even`, their sizes differ by one at most.
    """

    extent: int
    size: int
    even: bool = False

    @property
    def count(self) -> int:
        return ceil_div(self.extent, self.size)

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """The distinct tile lengths as (length, number of such tiles), the longer first."""
        if self.even:
            short, longer = divmod(self.extent, self.count)
            kinds = [(short + 1, longer), (short, self.count - longer)]
        else:
            kinds = [(self.size, self.extent // self.size), (self.extent % self.size, 1)]
        return [(length, number) for length, number in kinds if length and number]

    def start(self, tile: Index) -> Index:
        """The start of a tile in an even tiling. The tile after the last starts at the extent."""
        short, longer = divmod(self.extent, self.count)
        return tile * short + (ir.smaller(tile, longer) if longer else 0)

    def cases(self, b: KernelBuilder, tile: Index) -> Iterator[tuple[Index, int]]:
        """Yields a tile's (start, length), in a branch for each distinct length.

        Each length gets its own code, so that edges cost nothing.
        """
        (long, number), *rest = self.lengths
        for is_long in b.branches(tile < number if rest else True):
            if is_long:
                yield tile * long, long
            else:
                short, short_tiles = rest[0]
                yield number * long + ((tile - number) * short if short_tiles > 1 else 0), short


def tile_count(extent: Index, size: int) -> Index:
    """How many tiles of `size` cover an extent, which may be known only at run time."""
    return (extent + (size - 1)) // size


def share(total: Index, parts: int, part: Index) -> tuple[Index, Index]:
    """The start and end of one of `parts` nearly equal ranges."""
    if isinstance(total, int) and total % parts == 0:
        return part * (total // parts), (part + 1) * (total // parts)
    return part * total // parts, (part + 1) * total // parts


def widths(count: int, lanes: int) -> list[int]:
    """The lane counts of the vectors that hold `count` values."""
    return [min(lanes, count - start) for start in range(0, count, lanes)]


def in_halves(words: Array, lanes: int) -> Array:
    """Rearranges each vector of int16 pairs as NEON reads it: all first ones, then all second."""
    pairs = np.ascontiguousarray(words).view(np.int16).reshape(-1, lanes, 2)
    return np.ascontiguousarray(pairs.swapaxes(1, 2)).view(np.int32).reshape(words.shape)


@contextmanager
def parallel_over(
    b: KernelBuilder,
    axes: Sequence[int | PaddedAxis],
    threads: int,
    most_items: int = MOST_ITEMS,
    fewest_shared: int = 0,
) -> Iterator[list[Index]]:
    """Opens a stage that runs once for each valid point of a box, and yields its coordinates.

    A stage has a fixed number of items. With padding, each therefore takes an equal share of the
    points that are valid in this run. If those are under `fewest_shared`, the first takes them all.
    """
    box, sizes = PaddedAxis.of(*axes), [PaddedAxis.of(axis).size for axis in axes]
    if not box.is_padded:
        with b.parallel(box.size, threads) as item:
            yield ir.unravel(item, *sizes)
        return
    items = 1 if threads == 1 else min(box.size, most_items)
    with b.parallel(items, threads) as item:
        valid = box.valid()
        first, end = share(valid.count, items, item)
        if fewest_shared > 1 and items > 1:
            is_small = valid.count < fewest_shared
            first = ir.select(is_small, ir.smaller(item, 1) * valid.count, first)
            end = ir.select(is_small, valid.count, end)
        with b.loop(first, end) as position:
            yield ir.unravel(valid.at(position), *sizes)


def sweep(
    b: KernelBuilder, rows: int | PaddedAxis, length: int | PaddedAxis, width: int, cost: int = 1
) -> Iterator[tuple[Index, Index, int]]:
    """Emits a stage over a matrix, `width` elements at a time, and yields (row, column, lanes).

    `cost` is the work for each element. It skips padding, except in a row's last vector.
    """
    rows, columns = PaddedAxis.of(rows), PaddedAxis.of(length)
    chunks = Tiling(columns.size, width * ceil_div(ITEM_ELEMENTS, cost * width))
    threads = 1 if rows.size * columns.size * cost < SMALL_SWEEP else 0
    fewest = ceil_div(SMALL_SWEEP, max(1, min(chunks.size, columns.size) * cost))
    axes = (rows, columns.tiles(chunks.size))
    with parallel_over(b, axes, threads, MOST_SWEEP_ITEMS, fewest) as (row, chunk):
        if columns.is_padded:
            start = chunk * chunks.size
            stop = ir.smaller(start + chunks.size, columns.end())
            for column, lanes in _vectors_between(b, start, stop, columns.size, width):
                yield row, column, lanes
            return
        for start, count in chunks.cases(b, chunk):
            for offset, lanes in b.spans(count, width):
                yield row, start + offset, lanes


def _vectors_between(
    b: KernelBuilder, start: Index, stop: Index, length: int, width: int
) -> Iterator[tuple[Index, int]]:
    """Yields (column, lanes) for those vectors of a row that cover a run-time range."""
    whole, rest = divmod(length, width)
    if whole:
        with b.loop(start // width, ir.smaller((stop + (width - 1)) // width, whole)) as vector:
            yield vector * width, width
    if rest:
        with b.when(stop > whole * width):
            yield whole * width, rest


def registers_needed(target: Target, rows: int, vectors: int) -> int:
    """The vector registers that a tile needs.

    They hold the sums, the shorter side's operands, one operand of the other side, and a product if
    there is no FMA.
    """
    if target.isa.by_lane:  # each row keeps several steps' values, while the weights go by
        return rows * vectors + rows + 2
    return rows * vectors + min(rows, vectors) + 1 + ("fma" not in target.isa.features)


def too_many_registers(target: Target, rows: int, vectors: int) -> str | None:
    needed = registers_needed(target, rows, vectors)
    if needed <= target.isa.registers:
        return None
    return f"its tile needs {needed} of the {target.isa.registers} registers"


@functools.lru_cache(maxsize=1024)
def product_cycles(rows: int, vectors: int, tile_rows: int, tile_vectors: int) -> float:
    """The modelled cycles for one step of a product's depth, over all of its tiles.

    The core has two FMA units with a latency of four, and two load ports.
    """
    return sum(
        down * across * max(height * width / 2, (height + width) / 1.8, 4.4)
        for height, down in Tiling(rows, tile_rows, even=True).lengths
        for width, across in Tiling(vectors, tile_vectors).lengths
    )


def memory_cycles(target: Target, computing: float, weight_bytes: int) -> float:
    """The `computing` cycles plus those for reading the weights, which mostly overlap."""
    reading = weight_bytes / (target.bytes_per_cycle * target.cycles_per_vector)
    return max(computing, reading) + min(computing, reading) / 4


def tile_heights(rows: int, most: int = MOST_ROWS) -> tuple[int, ...]:
    """The distinct heights of register tiles for `rows` rows, up to `most`.

    Tiles are evened out, so of the heights that give the same number of tiles only the least
    counts.
    """
    return tuple(sorted({Tiling(rows, n + 1, even=True).lengths[0][0] for n in range(most)}))


def best_tile(
    target: Target, rows: int, vectors: int, heights: Sequence[int] = ()
) -> tuple[int, int]:
    """The (rows, vectors) of the register tile with the fewest modelled cycles.

    Among equals it takes the one that loads least, weights above all.
    """
    tiles = itertools.product(heights or tile_heights(rows), range(1, min(vectors, 8) + 1))
    return min(
        (tile for tile in tiles if not too_many_registers(target, *tile)),
        key=lambda t: product_cycles(rows, vectors, *t) * (1 + (1 / t[0] + 0.5 / t[1]) / 8),
    )


def tile_features(target: Target, rows: int, vectors: int) -> dict[str, float]:
    return {
        "sums": rows * vectors,
        "register_use": registers_needed(target, rows, vectors) / target.isa.registers,
        "loads_per_fma": (rows + vectors) / (rows * vectors) / target.cycles_per_vector,
    }


class RegisterTile:
    """A tile of accumulators, rows by vectors. Each lane of an operand holds `terms` numbers."""

    def __init__(
        self,
        b: KernelBuilder,
        dtype: str,
        rows: int,
        lanes: Sequence[int],
        terms: int = 1,
        in_memory: bool = False,
    ) -> None:
        self._b, self.dtype, self.lanes, self._terms = b, dtype, lanes, terms
        zeros = [ir.constant(0, ir.Type(dtype, count)) for count in lanes]
        self.sums = [[b.variable(zero, in_memory) for zero in zeros] for _ in range(rows)]

    def add(self, row: int, vector: int, x: Value, y: Value) -> None:
        total = self.sums[row][vector]
        if self._terms > 1:
            if y.dtype == "int16":  # each lane is a pair of bytes
                y = ir.reinterpret(ir.cast(ir.reinterpret(y, "int8"), "int16"), "int32")
            total.set(dot(x, y, total.get(), self._terms))
        else:
            total.set(ir.fma(ir.cast(x, self.dtype), ir.cast(y, self.dtype), total.get()))

    def step(self, scalars: Sequence[Value], line: Value, spacing: int = 0) -> None:
        """Adds the outer product of a scalar for each row, and the vectors that start at `line`.

        Both are given by address. The vectors are `spacing` apart, or else side by side.
        """
        self.add_products(
            lambda row: self._b.load(scalars[row]), lambda v: self.load_vector(line, v, spacing)
        )

    def add_products(
        self, of_row: Callable[[int], Value], of_vector: Callable[[int], Value]
    ) -> None:
        """Adds the product of an operand for each row and one for each vector, given their loads.

        The shorter side is loaded first and stays in registers.
        """
        left, right = functools.cache(of_row), functools.cache(of_vector)
        pairs = list(itertools.product(range(len(self.sums)), range(len(self.lanes))))
        if len(self.lanes) > len(self.sums):
            pairs.sort(key=lambda pair: pair[1])
        for row, vector in pairs:
            self.add(row, vector, left(row), right(vector))

    def steps(self, scalars: Sequence[Value], lines: Sequence[Value], spacing: int = 0) -> None:
        """Accumulates one `step` for each of `lines`.

        A row's scalars lie side by side, and are loaded as one vector.
        """
        left = [self._b.load(address, len(lines)) for address in scalars]
        for lane, line in enumerate(lines):
            for vector in range(len(self.lanes)):
                right = self.load_vector(line, vector, spacing)
                for row, values in enumerate(left):
                    self.add(row, vector, ir.pick(values, lane), right)

    def load_vector(self, line: Value, vector: int, spacing: int) -> Value:
        return self._b.load(line + vector * (spacing or self.lanes[0]), self.lanes[vector])

    def runs(
        self, scalars: Sequence[Value], lines: Value, stride: int, count: int, spacing: int
    ) -> Iterator[tuple["RegisterTile", Index, int]]:
        """Divides `count` steps into runs, and yields (tile to add them to, first step, steps)."""
        yield self, 0, count

    def results(self, count: int) -> Iterator[tuple[int, list[Value]]]:
        """Yields each vector's offset and each row's sums for it, without lanes past `count`."""
        offset = 0
        for vector, lanes in enumerate(self.lanes):
            kept = min(lanes, count - offset)
            yield offset, [ir.pick(row[vector].get(), 0, kept) for row in self.sums]
            offset += lanes
