"""Cutting ranges into tiles and blocks, and the tile of sums that lives in registers."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.codegen import ir
from tilewright.codegen.builder import KernelBuilder
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.target import Target
from tilewright.graph.tensor import ceil_div

ITEM_ELEMENTS = 4096  # a light operator's item of work
SMALL_SWEEP = 4 * ITEM_ELEMENTS  # one thread does less than this by itself


@dataclass(frozen=True)
class Tiling:
    """Tiles of `size` and a shorter last one, or, if `even`, tiles that differ by one at most."""

    extent: int
    size: int
    even: bool = False

    @property
    def count(self) -> int:
        return ceil_div(self.extent, self.size)

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """(length, number of such tiles), the longer first."""
        if self.even:
            short, longer = divmod(self.extent, self.count)
            kinds = [(short + 1, longer), (short, self.count - longer)]
        else:
            kinds = [(self.size, self.extent // self.size), (self.extent % self.size, 1)]
        return [(length, number) for length, number in kinds if length and number]

    def cases(self, b: KernelBuilder, tile: Index) -> Iterator[tuple[Index, int]]:
        """A tile's start and length. Each length gets its own code, so that edges cost nothing."""
        (long, number), *rest = self.lengths
        for is_long in b.branches(tile < number if rest else True):
            if is_long:
                yield tile * long, long
            else:
                short, short_tiles = rest[0]
                yield number * long + ((tile - number) * short if short_tiles > 1 else 0), short


def share(total: int, parts: int, part: Index) -> tuple[Index, Index]:
    """The start and end of one of `parts` nearly equal ranges."""
    if total % parts == 0:
        return part * (total // parts), (part + 1) * (total // parts)
    return part * total // parts, (part + 1) * total // parts


def widths(count: int, lanes: int) -> list[int]:
    """The vectors that hold `count` values."""
    return [min(lanes, count - start) for start in range(0, count, lanes)]


def sweep(
    b: KernelBuilder, rows: int, length: int, width: int, cost: int = 1, by_column: bool = False
) -> Iterator[tuple[Index, Index, int]]:
    """A stage that visits a matrix, `width` elements at a time: yields (row, column, lanes).

    `cost` is the work for each element. `by_column` goes down a strip before it moves right.
    """
    chunks = Tiling(length, width * (4 if by_column else ceil_div(ITEM_ELEMENTS, cost * width)))
    threads = 1 if rows * length * cost < SMALL_SWEEP else 0
    with b.parallel(rows * chunks.count, threads) as item:
        if by_column:
            chunk, row = ir.unravel(item, chunks.count, rows)
        else:
            row, chunk = ir.unravel(item, rows, chunks.count)
        for start, count in chunks.cases(b, chunk):
            for offset, lanes in b.spans(count, width):
                yield row, start + offset, lanes


def registers_needed(target: Target, rows: int, vectors: int) -> int:
    """The sums, the shorter side's operands, one for the other side, and one if there is no FMA."""
    return rows * vectors + min(rows, vectors) + 1 + ("fma" not in target.isa.features)


def too_many_registers(target: Target, rows: int, vectors: int) -> str | None:
    needed = registers_needed(target, rows, vectors)
    if needed <= target.isa.registers:
        return None
    return f"its tile needs {needed} of the {target.isa.registers} registers"


def step_cycles(rows: int, vectors: int) -> float:
    """One step of a tile, on a core with two FMA units of latency four and two load ports."""
    return max(rows * vectors / 2, (rows + vectors) / 1.8, 4.4)


def tile_features(target: Target, rows: int, vectors: int) -> dict[str, float]:
    return {
        "sums": rows * vectors,
        "register_use": registers_needed(target, rows, vectors) / target.isa.registers,
        "loads_per_fma": (rows + vectors) / (rows * vectors),
    }


class RegisterTile:
    """Rows by vectors of running sums."""

    def __init__(self, b: KernelBuilder, dtype: str, rows: int, lanes: Sequence[int]) -> None:
        self._b, self._dtype, self.lanes = b, dtype, lanes
        zeros = [ir.constant(0, ir.Type(dtype, count)) for count in lanes]
        self.sums = [[b.variable(zero) for zero in zeros] for _ in range(rows)]

    def add(self, row: int, vector: int, x: Value, y: Value) -> None:
        total = self.sums[row][vector]
        total.set(ir.fma(ir.cast(x, self._dtype), ir.cast(y, self._dtype), total.get()))

    def step(self, scalars: Sequence[Value], line: Value) -> None:
        """Adds the outer product of a scalar for each row, and the vectors that start at `line`.

        Both are given by address. The shorter side is loaded first and stays in registers.
        """
        left = functools.cache(lambda row: self._b.load(scalars[row]))
        right = functools.cache(lambda v: self._b.load(line + v * self.lanes[0], self.lanes[v]))
        pairs = list(itertools.product(range(len(scalars)), range(len(self.lanes))))
        if len(self.lanes) > len(scalars):
            pairs.sort(key=lambda pair: pair[1])
        for row, vector in pairs:
            self.add(row, vector, left(row), right(vector))

    def results(self, count: int) -> Iterator[tuple[int, int, Value]]:
        """(row, offset, sums) for the first `count` lanes of each row."""
        for row, sums in enumerate(self.sums):
            offset = 0
            for total, lanes in zip(sums, self.lanes, strict=True):
                yield row, offset, ir.pick(total.get(), 0, min(lanes, count - offset))
                offset += lanes
