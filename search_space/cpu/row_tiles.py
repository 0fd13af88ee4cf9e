"""Register tiles over the rows of a product that are no padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.codegen import ir
from tilewright.codegen.extents import PaddedAxis, ValidIndices, quotient
from tilewright.codegen.ir import Condition, Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.tiling import Tiling, share

# The factor by which a run's rows may usually fall short of the padded ones. With fewer, a narrower
# variant of the model runs.
USUAL_SHORTFALL = 8


@dataclass(frozen=True)
class TileRows:
    """The rows of one register tile. If it is taller than it need be, its last row repeats."""

    positions: Sequence[Index]  # among the valid rows
    indices: Sequence[Index]
    are_neighbours: Condition = True

    def store(self, output: Output, batch: Index, column: Index, sums: Sequence[Value]) -> None:
        """Stores a vector of each row in an output [batch, rows, columns]."""
        # Only an output whose rows are interleaved gains from storing neighbours together.
        is_checked = isinstance(self.are_neighbours, bool) or output.result.stride(1) == 1
        for together in output.result.builder.branches(is_checked and self.are_neighbours):
            if together:
                output.store_rows((batch, self.indices[0], column), sums, across=1)
            else:
                output.store_each([(batch, row, column) for row in self.indices], sums)


@dataclass(frozen=True)
class RowTiling:
    """The division of the valid rows into tiles. It can only be used inside a stage.

    Without padding it is `whole`. With padding it is even, and is worked out in each run.
    """

    whole: Tiling  # of all rows
    valid: ValidIndices

    @staticmethod
    def of(whole: Tiling, rows: PaddedAxis) -> "RowTiling":
        return RowTiling(whole, rows.valid())

    @property
    def count(self) -> Index:
        return (self.valid.count + (self.whole.size - 1)) // self.whole.size

    def start(self, tile: Index) -> Index:
        """The position of a tile's first row. The tile after the last starts behind all."""
        if self.valid.is_static:
            return self.whole.start(tile)
        short, longer = self._lengths
        return short * tile + ir.smaller(tile, longer)

    def cases(self, b: KernelBuilder, tile: Index) -> Iterator[TileRows]:
        """Yields a tile's rows, in a branch for each height that has code of its own."""
        if self.valid.is_static:
            for start, height in self.whole.cases(b, tile):
                rows = [start + row for row in range(height)]
                yield TileRows(rows, rows)
            return
        short, longer = self._lengths
        start, length = self.start(tile), short + ir.select(tile < longer, 1, 0)
        for lower, height in _by_height(b, length, self._heights):
            offsets = [r if r <= lower else ir.smaller(r, length - 1) for r in range(height)]
            positions = [start + offset for offset in offsets]
            indices = list(map(self.valid.at, positions))
            is_full = ir.compare("equal", length, height)
            has_no_gap = ir.compare("equal", indices[-1] - indices[0], height - 1)
            yield TileRows(positions, indices, is_full & has_no_gap)

    @property
    def _lengths(self) -> tuple[Index, Index]:
        """The length of the shorter tiles, and the number of those that have one row more."""
        short = quotient(self.valid.count, self.count, self.whole.extent)
        return short, self.valid.count - short * self.count

    @property
    def _heights(self) -> list[int]:
        """The heights that have code, tallest first.

        Two neighbouring heights cover any number of rows from the square of the lower on.
        """
        tallest = min(self.whole.size, self.whole.extent)
        heights = {tallest, tallest - 1}
        if (tallest - 1) ** 2 * USUAL_SHORTFALL > self.whole.extent:
            heights |= {ceil_div(2 * tallest, 3), ceil_div(tallest, 3)}
        return sorted(heights - {0}, reverse=True)


def _by_height(
    b: KernelBuilder, length: Index, heights: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """Branches on the least height that holds `length` rows. Yields the next lower, and that."""
    height, *rest = heights
    for is_needed in b.branches(length > rest[0] if rest else True):
        if is_needed:
            yield max(rest, default=0), height
        else:
            yield from _by_height(b, length, rest)


def block_count(tiles: Index, per_block: int, multiple: int, most: int) -> Index:
    """The blocks that some tiles need, rounded up to a multiple, with none empty."""
    step = per_block * multiple
    return ir.smaller(ir.smaller((tiles + (step - 1)) // step * multiple, tiles), most)


def block_range(tiles: Index, blocks: Index, block: Index) -> tuple[Index, Index]:
    """The first and the end of a block's tiles, where both numbers may vary from run to run."""
    if isinstance(blocks, int):
        return share(tiles, blocks, block)
    first, end = (
        ir.binary("quotient", tiles * at, ir.larger(blocks, 1)) for at in (block, block + 1)
    )
    return first, end
