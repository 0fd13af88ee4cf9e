"""The blocked matrix product on compressed weights. The knob `decode` says where they go.

- `registers`: a tile decodes each vector of weights as it multiplies by it. That suits few rows,
  whose time goes to reading the weights.
- `scratch`: a block's first tile decodes a panel into the thread's scratch, and all of its tiles
  then run the float32 microkernel on that.
- `in_place`: float32 weights need no decoding, so that microkernel reads them where they lie.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.codegen import ir
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import ALIGNMENT, KernelBuilder
from tilewright.codegen.view import View
from tilewright.graph.tensor import Shape
from tilewright.search_space.cpu.compressed_weights import CompressedWeights
from tilewright.search_space.cpu.gemm import Blocking, Tile, TilePosition
from tilewright.search_space.cpu.microkernel import Panel
from tilewright.search_space.cpu.tiling import widths

DECODED_ROWS = 16  # in one step of a loop that decodes into scratch
AHEAD_BYTES = 2048  # between a load and its prefetch, when that is a fixed distance

# From a product's batch index and tap, the stored matrix and the first row of that tap in it.
Locate = Callable[[KernelBuilder, Index, Index], tuple[Index, Index]]


@dataclass(frozen=True)
class DecodingBlocking(Blocking):
    """The division of a matrix product whose tiles decode their weights."""

    weights: CompressedWeights
    locate: Locate

    @property
    def in_registers(self) -> bool:
        return bool(self.config["decode"] == "registers")

    @property
    def scratch_shape(self) -> Shape:
        """The decoded weights that a thread keeps, as [column tiles, parts, lines, columns]."""
        by_rows = self.config["order"] == "rows"
        panels = (self.block_tiles[1], self.config["depth_parts"]) if by_rows else (1, 1)
        lines = self.product.taps * self.depth if self.config["decode"] == "scratch" else 0
        return *panels, lines, self.column_tiles.size

    def packed(self, b: KernelBuilder, pointer: Value, batch: Shape) -> View:
        """Reserves the scratch for decoded weights. Only the pointer of this view is of use."""
        tiles, parts, lines, columns = self.scratch_shape
        scratch = b.local("float32", tiles * parts * lines * columns)
        return View.dense(b, scratch, (*[1] * len(batch), 1, 1))

    def tile(self, b: KernelBuilder, place: TilePosition, weights: View) -> Tile:
        in_place = self.config["decode"] == "in_place"
        if in_place and place.columns % self.lanes == 0:
            return _InPlaceTile(b, self, place, weights)
        if self.in_registers or in_place:  # the microkernel cannot read a narrower last panel
            return _RegisterDecodingTile(b, self, place, weights)
        by_rows = self.config["order"] == "rows"
        row_turn = place.outer_turn if by_rows else place.turn
        scratch = View.dense(b, weights.pointer, self.scratch_shape)
        start = scratch.address(place.turn if by_rows else 0, place.part if by_rows else 0, 0, 0)
        with b.when(row_turn < 1):
            self._decode(b, place, start)
        return _ScratchTile(b, self, place, weights, start)

    def steps(
        self, b: KernelBuilder, place: TilePosition, tap: Index, wanted: int
    ) -> Iterator[tuple[Index, int, list[Iterator[Value]]]]:
        """Emits a loop over a tap's channels in a tile's part of the depth.

        Yields a step's first channel, its count of them, and the decoded rows of each panel.
        """
        matrix, first = self.locate(b, place.batch, tap)
        first += place.part * self.depth
        step = self.weights.rows_per_step(wanted, self.depth)
        for start, count in b.spans(self.depth, step):
            panels = [
                self.weights.rows(b, matrix, first + start, step, place.column + v * self.lanes, n)
                for v, n in enumerate(widths(place.columns, self.lanes))
            ]
            yield start, count, panels

    def _decode(self, b: KernelBuilder, place: TilePosition, start: Value) -> None:
        panel = View.dense(b, start, (self.product.taps, self.depth, self.column_tiles.size))
        with b.loop(self.product.taps) as tap:
            for channel, count, panels in self.steps(b, place, tap, DECODED_ROWS):
                for vector, rows in enumerate(panels):
                    for offset in range(count):
                        panel.store((tap, channel + offset, vector * self.lanes), next(rows))


class _ScratchTile(Tile):
    """A tile whose weights have been decoded to `start`."""

    def __init__(
        self,
        b: KernelBuilder,
        blocking: DecodingBlocking,
        place: TilePosition,
        weights: View,
        start: Value,
    ) -> None:
        super().__init__(b, blocking, place, weights)
        (*_, lines, width), (turn, turns) = blocking.scratch_shape, place.prefetching
        matrix, _ = blocking.locate(b, place.batch, 0)
        # Each turn of each part of the depth prefetches a share of the next column tile.
        following = blocking.weights.span(b, matrix, place.column + width, width)
        turn, parts = place.part * turns + turn, self.config["depth_parts"]
        self._panel = Panel(start, width, lines, turn, parts * turns, following)


class _InPlaceTile(Tile):
    """A tile that reads each of its vectors from a panel of float32 weights."""

    blocking: DecodingBlocking

    def multiply(self, data: Sequence[Value], stride: int, tap: Index = 0, taps: int = 1) -> None:
        b, blocking, place = self.b, self.blocking, self.place
        values, depth = blocking.weights.values, blocking.depth
        with b.loop(taps) as own:
            matrix, first = blocking.locate(b, place.batch, tap + own)
            panel = self._across_panels(values.panel(b, matrix, place.column), values.shape[1])
            rows = [row + own * (depth * stride) for row in data]
            lines = ((tap + own) * depth, depth)
            panel.multiply(b, self.config, self._sums, rows, stride, lines, stored_at=first)


class _RegisterDecodingTile(Tile):
    """A tile that decodes each vector of weights where it multiplies by it."""

    blocking: DecodingBlocking

    def multiply(self, data: Sequence[Value], stride: int, tap: Index = 0, taps: int = 1) -> None:
        b, blocking, sums = self.b, self.blocking, self._sums
        with b.loop(taps) as own:
            rows = [row + own * (blocking.depth * stride) for row in data]
            for start, count, panels in blocking.steps(
                b, self.place, tap + own, self.config["unroll"]
            ):
                self._prefetch(tap + own, start, count)
                for offset in range(count):
                    line = [next(panel) for panel in panels]
                    for r, row in enumerate(rows):
                        x = b.load(row + start * stride + offset * stride)
                        for vector, weights in enumerate(line):
                            sums.add(r, vector, x, weights)

    def _prefetch(self, tap: Index, start: Index, count: int) -> None:
        """Prefetches as many bytes of each panel as one step reads."""
        b, blocking, place, mode = self.b, self.blocking, self.place, self.config["prefetch"]
        if mode == "none":
            return
        values, (matrix, first) = blocking.weights.values, blocking.locate(b, place.batch, tap)
        row_bytes = blocking.lanes * blocking.weights.format.bits // 8
        done = (first + self.first_channel) * row_bytes + start * row_bytes
        for vector in range(len(self._sums.lanes)):
            column = place.column + vector * blocking.lanes
            if mode == "next":
                column += blocking.column_tiles.size
            panel = ir.reinterpret(values.panel(b, matrix, column), "uint8")
            for offset in range(0, count * row_bytes, ALIGNMENT):
                b.prefetch(panel + done + (offset + AHEAD_BYTES * (mode == "ahead")))
