"""The blocked matrix product under dense layers and direct convolutions.

    for each block of rows and columns, in parallel:
        for each tile along the outer side:          `order`
            for each part of the depth:              `depth_parts`
                for each tile along the inner side:
                    for each tap, and each channel of that part:
                        sums[rows, vectors] += data[row] * weights[vector]

A template says where a row's data lies and where its results go. Rows that are padding are left
out, and the others are divided into tiles and blocks in each run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.extents import Digit, PaddedAxis, ValidIndices
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder, Variable
from tilewright.codegen.view import View
from tilewright.graph.tensor import Array, Shape, ceil_div
from tilewright.search_space.cpu.microkernel import Panel
from tilewright.search_space.cpu.row_tiles import RowTiling, TileRows, block_count, block_range
from tilewright.search_space.cpu.scaled_tile import float_tile
from tilewright.search_space.cpu.tiling import RegisterTile, Tiling, parallel_over, share, widths
from tilewright.search_space.matrices import Product
from tilewright.search_space.template import Config

CROSS_CORE_COST = 3  # the cost of reading what another core just wrote, relative to a weight
PREFETCHING_TURNS = 4  # the most row tiles that share the prefetching of a panel, with padding

PrepareRows = Callable[[Index, ValidIndices, Index, Index], None]


@dataclass(frozen=True)
class Blocking:
    """The division of a matrix product into blocks and tiles under one configuration."""

    product: Product
    config: Config
    lanes: int

    @cached_property
    def row_tiles(self) -> Tiling:
        return Tiling(self.product.rows, self.config["rows"], even=True)

    @cached_property
    def column_tiles(self) -> Tiling:
        return Tiling(self.product.columns, self.config["vectors"] * self.lanes)

    @cached_property
    def blocks(self) -> tuple[int, int]:
        """The number of blocks along the rows and along the columns.

        On the side that `split` names, it is rounded up to divide evenly among the threads.
        """

        def count(side: str, tiles: int, per_block: int) -> int:
            sharing = self._sharing(side)
            return min(tiles, ceil_div(ceil_div(tiles, per_block), sharing) * sharing)

        return (
            count("rows", self.row_tiles.count, self.config["row_block"]),
            count("columns", self.column_tiles.count, self.config["column_block"]),
        )

    @property
    def block_tiles(self) -> tuple[int, int]:
        """The most tiles that a block has, along the rows and along the columns."""
        rows, columns = self.blocks
        return ceil_div(self.row_tiles.count, rows), ceil_div(self.column_tiles.count, columns)

    @property
    def items(self) -> int:
        return self.product.batch * self.blocks[0] * self.blocks[1]

    @property
    def depth(self) -> int:
        """The number of channels in one part of the depth."""
        return int(self.product.depth // self.config["depth_parts"])

    @property
    def panel_width(self) -> int:
        """The columns of one panel of weights: a tile's, a single vector's, or all."""
        by_packing = {"panels": self.column_tiles.size, "vectors": self.lanes}
        return by_packing.get(self.config["packing"], self.product.columns)

    def pack(self, weights: Array) -> Array:
        """Packs weights into panels.

        [batch, taps, depth, columns] becomes [batch, panel, part, taps, depth, columns].
        Panels of single vectors are not divided into parts, so no other knob changes them.
        """
        p, width = self.product, self.panel_width
        count = 1 if self.config["packing"] == "vectors" else self.config["depth_parts"]
        if missing := -weights.shape[-1] % width:
            weights = np.pad(weights, [(0, 0)] * 3 + [(0, missing)])
        parts = weights.reshape(len(weights), p.taps, count, p.depth // count, -1, width)
        return parts.transpose(0, 4, 2, 1, 3, 5)

    def packed(self, b: KernelBuilder, pointer: Value, batch: Shape) -> View:
        """A view of the result of `pack`, as [*batch, all of the depth, columns]."""
        p, width, rank = self.product, self.panel_width, len(batch)
        if p.terms > 1:
            pointer = ir.reinterpret(pointer, "int16" if p.widens else "int32")
        view = View.dense(b, pointer, (*batch, ceil_div(p.columns, width), p.taps * p.depth, width))
        return view.transposed([*range(rank), rank + 1, rank, rank + 2]).grouped(*[1] * rank, 1, 2)

    def tiles(
        self,
        b: KernelBuilder,
        weights: View,
        threads: int,
        axes: Sequence[PaddedAxis],
        prepare: PrepareRows | None = None,
    ) -> Iterator["Tile"]:
        """Opens the loops, and yields once for each shape of tile. `weights` is [batch, k, n].

        `axes` are the result's batch, rows and columns. `prepare` emits what each block does first,
        given its matrix, the valid rows, and the range of its positions among those.
        """
        config, parts = self.config, self.config["depth_parts"]
        by_rows = config["order"] == "rows"
        with self._each_block(b, threads, axes) as (batch, row_block, column_block):
            row_tiles = RowTiling.of(self.row_tiles, axes[1])
            rows = block_range(row_tiles.count, self._row_blocks(row_tiles), row_block)
            if prepare:
                prepare(batch, row_tiles.valid, *map(row_tiles.start, rows))
            columns = share(self.column_tiles.count, self.blocks[1], column_block)
            if axes[2].is_padded:
                needed = axes[2].tiles(self.column_tiles.size).end()
                columns = columns[0], ir.smaller(columns[1], needed)
            outer, inner = (rows, columns) if by_rows else (columns, rows)
            with b.loop(*outer) as i, b.loop(parts) as part, b.loop(*inner) as j:
                turns = (j - inner[0], i - outer[0])
                prefetching = self._prefetching_turn(turns[0], axes[1].is_padded)
                for own in row_tiles.cases(b, i if by_rows else j):
                    for column, count in self.column_tiles.cases(b, j if by_rows else i):
                        place = TilePosition(batch, own, column, count, part, *turns, prefetching)
                        yield self.tile(b, place, weights)

    @contextmanager
    def _each_block(
        self, b: KernelBuilder, threads: int, axes: Sequence[PaddedAxis]
    ) -> Iterator[tuple[Index, Index, Index]]:
        """Opens the stage, and yields a matrix, a block of rows and a block of columns."""

        def count() -> Index:
            return self._row_blocks(RowTiling.of(self.row_tiles, axes[1]))

        rows = PaddedAxis.of(Digit(self.blocks[0], count if axes[1].is_padded else None))
        if self.config["split"] == "rows":
            # Phases and groups read the same pixels, so they stay together.
            with parallel_over(b, (rows, axes[0], self.blocks[1]), threads) as (row, batch, column):
                yield batch, row, column
        else:
            with parallel_over(b, (axes[0], self.blocks[1], rows), threads) as (batch, column, row):
                yield batch, row, column

    def _row_blocks(self, tiling: RowTiling) -> Index:
        """The number of blocks for the valid rows. None is taller than with all rows."""
        if tiling.valid.is_static:
            return self.blocks[0]
        p, sharing = self.product, self._sharing("rows")
        fewest, shared = (
            block_count(tiling.count, self.block_tiles[0], multiple, self.blocks[0])
            for multiple in (1, sharing)
        )
        if self.blocks[1] < sharing:
            return shared
        # Threads that divide the rows each read all the weights, which a few rows do not repay.
        least_rows = p.taps * p.depth * p.columns // (CROSS_CORE_COST * (p.depth + p.columns))
        return ir.select(tiling.valid.count > least_rows, shared, fewest)

    def _prefetching_turn(self, turn: Index, is_padded: bool) -> tuple[Index, int]:
        """Which share of the next panel a row tile prefetches, and the number of shares.

        With padding a block may have few tiles, so its first ones prefetch all.
        """
        if self.config["order"] == "rows":
            return 0, 1
        if not is_padded:
            return turn, self.block_tiles[0]
        turns = min(self.block_tiles[0], PREFETCHING_TURNS)
        return ir.smaller(turn, turns - 1), turns

    def _sharing(self, side: str) -> int:
        """The number of threads that divide one matrix's rows or columns."""
        threads = self.config["threads"] if self.config["split"] == side else 1
        return ceil_div(threads, self.product.batch)

    def tile(self, b: KernelBuilder, place: "TilePosition", weights: View) -> "Tile":
        return Tile(b, self, place, weights)


@dataclass(frozen=True)
class TilePosition:
    """The position and size of one register tile in the product."""

    batch: Index
    own_rows: TileRows
    column: Index
    columns: int
    part: Index
    turn: Index  # the tile's position in the inner loop
    outer_turn: Index  # and in the outer one
    prefetching: tuple[Index, int]  # its turn in prefetching the next panel, and their number

    @property
    def rows(self) -> int:
        return len(self.own_rows.indices)


class Tile:
    """Emits the code for one register tile and one part of the depth."""

    def __init__(
        self, b: KernelBuilder, blocking: Blocking, place: TilePosition, weights: View
    ) -> None:
        self.b, self.blocking, self.place, self.config = b, blocking, place, blocking.config
        self.rows = place.own_rows.indices
        self.first_channel = place.part * blocking.depth
        product = blocking.product
        self._panel = self._panel_in(weights)
        lanes = widths(place.columns, blocking.lanes)
        if self.config["packing"] != "plain":  # padded with zeros, so whole vectors can be read
            lanes = [blocking.lanes] * len(lanes)
        if weights.dtype == "float32" or product.rounding:
            self._sums = float_tile(b, place.rows, lanes, product.rounding, product.taps)
        else:
            self._sums = RegisterTile(b, "int32", place.rows, lanes, product.terms)
        self._spilled = None
        if self.config["depth_parts"] > 1:
            size = self.config["rows"] * blocking.column_tiles.size
            turns = blocking.block_tiles[self.config["order"] == "rows"]
            self._spilled = b.local(self._sums.dtype, turns * size) + place.turn * size
            with b.when(place.part > 0):
                for total, address, count in self._spill_slots():
                    total.set(b.load(address, count))

    def multiply(self, data: Sequence[Value], stride: int, tap: Index = 0, taps: int = 1) -> None:
        """Accumulates `taps` neighbouring taps.

        Each row's channels start at `data[row]`, and are `stride` apart.
        """
        lines = (tap * self.blocking.depth, taps * self.blocking.depth)
        # In panels of single vectors, the other parts of the depth lie between two taps.
        stored_at = tap * self.blocking.product.depth if self._panel.spacing else None
        self._panel.multiply(self.b, self.config, self._sums, data, stride, lines, stored_at)

    def _panel_in(self, weights: View) -> Panel:
        """The weights of this tile and this part of the depth."""
        place, steps = self.place, self.blocking.product.taps * self.blocking.depth
        if self.config["packing"] == "vectors":
            lines = steps * self.config["depth_parts"]
            return self._across_panels(weights.address(place.batch, 0, place.column), lines)
        start = weights.address(place.batch, place.part * steps, place.column)
        return Panel(start, weights.step(1), steps, *self.place.prefetching)

    def _across_panels(self, top: Value, lines: int) -> Panel:
        """The weights of a tile whose vectors each have a panel of `lines`, the first at `top`."""
        p, lanes, (turn, turns) = self.blocking.product, self.blocking.lanes, self.place.prefetching
        spacing = lines * lanes
        size = self.config["vectors"] * spacing
        return Panel(
            top + self.first_channel * lanes,
            stride=lanes,
            steps=p.taps * self.blocking.depth,
            # Each turn of each part of the depth prefetches a share of the next column tile.
            turn=self.place.part * turns + turn,
            turns=self.config["depth_parts"] * turns,
            following=(top + size, size),
            spacing=spacing,
        )

    def results(self) -> Iterator[tuple[Index, list[Value]]]:
        """Yields (column, sums of each row) in the last part of the depth.

        Earlier parts spill their partial sums to scratch instead.
        """
        for last in self.b.branches(self.place.part >= self.config["depth_parts"] - 1):
            if last:
                for offset, sums in self._sums.results(self.place.columns):
                    yield self.place.column + offset, sums
            else:
                for total, address, _ in self._spill_slots():
                    self.b.store(address, total.get())

    def _spill_slots(self) -> Iterator[tuple[Variable, Value, int]]:
        """Yields each accumulator with its spill address and its lane count."""
        assert self._spilled is not None
        for row, sums in enumerate(self._sums.sums):
            for vector, (total, count) in enumerate(zip(sums, self._sums.lanes, strict=True)):
                slot = row * self.config["vectors"] + vector
                yield total, self._spilled + slot * self.blocking.lanes, count
