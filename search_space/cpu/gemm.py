"""The blocked matrix product under dense layers and direct convolutions.

    for each block of rows and columns, in parallel:
        for each tile along the outer side:          `order`
            for each part of the depth:              `depth_parts`
                for each tile along the inner side:
                    for each tap, and each channel of that part:
                        sums[rows, vectors] += data[row] * weights[vector]

A template says where a row's data lies and where its results go.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder, Variable
from tilewright.codegen.view import View
from tilewright.graph.tensor import Array, Shape, ceil_div
from tilewright.search_space.cpu.microkernel import Panel
from tilewright.search_space.cpu.scaled_tile import float_tile
from tilewright.search_space.cpu.tiling import RegisterTile, Tiling, share, widths
from tilewright.search_space.matrices import Product
from tilewright.search_space.template import Config

PrepareRows = Callable[[Index, Index, Index], None]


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
            sharing = self.config["threads"] if self.config["split"] == side else 1
            sharing = ceil_div(sharing, self.product.batch)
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
        self, b: KernelBuilder, weights: View, threads: int, prepare: PrepareRows | None = None
    ) -> Iterator["Tile"]:
        """Opens the loops, and yields once for each shape of tile. `weights` is [batch, k, n].

        `prepare` emits what each block does first, given its matrix and the range of its rows.
        """
        config, parts = self.config, self.config["depth_parts"]
        by_rows = config["order"] == "rows"
        with b.parallel(self.items, threads) as item:
            if config["split"] == "rows":
                # Phases and groups read the same pixels, so they stay together.
                sizes = (self.blocks[0], self.product.batch, self.blocks[1])
                row_block, batch, column_block = ir.unravel(item, *sizes)
            else:
                sizes = (self.product.batch, *self.blocks[::-1])
                batch, column_block, row_block = ir.unravel(item, *sizes)
            rows = share(self.row_tiles.count, self.blocks[0], row_block)
            if prepare:
                prepare(batch, *map(self.row_tiles.start, rows))
            columns = share(self.column_tiles.count, self.blocks[1], column_block)
            outer, inner = (rows, columns) if by_rows else (columns, rows)
            with b.loop(*outer) as i, b.loop(parts) as part, b.loop(*inner) as j:
                for row, row_count in self.row_tiles.cases(b, i if by_rows else j):
                    for column, column_count in self.column_tiles.cases(b, j if by_rows else i):
                        turns = (j - inner[0], i - outer[0])
                        place = TilePosition(
                            batch, row, row_count, column, column_count, part, *turns
                        )
                        yield self.tile(b, place, weights)

    def tile(self, b: KernelBuilder, place: "TilePosition", weights: View) -> "Tile":
        return Tile(b, self, place, weights)


@dataclass(frozen=True)
class TilePosition:
    """The position and size of one register tile in the product."""

    batch: Index
    row: Index
    rows: int
    column: Index
    columns: int
    part: Index
    turn: Index  # the tile's position in the inner loop
    outer_turn: Index  # and in the outer one


class Tile:
    """Emits the code for one register tile and one part of the depth."""

    def __init__(
        self, b: KernelBuilder, blocking: Blocking, place: TilePosition, weights: View
    ) -> None:
        self.b, self.blocking, self.place, self.config = b, blocking, place, blocking.config
        self.rows = [place.row + row for row in range(place.rows)]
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
        return Panel(start, weights.step(1), steps, *self._reuse)

    def _across_panels(self, top: Value, lines: int) -> Panel:
        """The weights of a tile whose vectors each have a panel of `lines`, the first at `top`."""
        p, lanes, (turn, turns) = self.blocking.product, self.blocking.lanes, self._reuse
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

    @property
    def _reuse(self) -> tuple[Index, int]:
        """This tile's turn among the row tiles that use its weights, and their number."""
        by_columns = self.config["order"] == "columns"
        return (self.place.turn, self.blocking.block_tiles[0]) if by_columns else (0, 1)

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
