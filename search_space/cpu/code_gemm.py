"""The blocked matrix product of int8 data with the integer codes of compressed weights.

A tile sums each group of channels in integers. It then scales those sums by the data's scales and
the weights', and adds them to its floats. Codes of 4 bits are unpacked in registers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen import ir
from tilewright.codegen.elementwise.quantised import code_dot, pair_sums
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import ALIGNMENT, KernelBuilder, Variable
from tilewright.codegen.view import View
from tilewright.graph.tensor import Shape, ceil_div
from tilewright.search_space.cpu.code_operands import WORD_BYTES, CodeWeights
from tilewright.search_space.cpu.compressed_gemm import Locate
from tilewright.search_space.cpu.gemm import Blocking, Tile, TilePosition
from tilewright.search_space.cpu.tiling import widths

Sums = list[list[Variable]]  # by row and by vector


@dataclass(frozen=True)
class CodeBlocking(Blocking):
    """The division of a matrix product whose depth is the words of its rounded data."""

    weights: CodeWeights
    locate: Locate

    def packed(self, b: KernelBuilder, pointer: Value, batch: Shape) -> View:
        """A stand-in, since tiles address the weights through `weights`."""
        return View.dense(b, pointer, (*[1] * len(batch), 1, 1))

    def tile(self, b: KernelBuilder, place: TilePosition, weights: View) -> Tile:
        return _CodeTile(b, self, place, weights)


class _CodeTile(Tile):
    blocking: CodeBlocking

    def multiply(self, data: Sequence[Value], stride: int, tap: Index = 0, taps: int = 1) -> None:
        b, weights, place = self.b, self.blocking.weights, self.place
        rounding, (matrix, _) = weights.rounding, self.blocking.locate(b, place.batch, 0)
        groups = self.blocking.depth // rounding.pitch
        with b.loop(groups) as step:
            group, words = place.part * groups + step, [x + step * rounding.pitch for x in data]
            trailers = [row + rounding.words for row in words]
            self._prefetch(matrix, step, groups)
            sums = [self._first_sums(trailer) for trailer in trailers]
            for first, count in b.spans(weights.group_lines, self.config["unroll"]):
                for offset in range(count):
                    self._multiply_line(sums, words, matrix, group, first + offset)
            self._scale(sums, trailers, matrix, group)

    @property
    def _panels(self) -> list[tuple[Index, int]]:
        """The first column and the number of columns of each of the tile's vectors."""
        place, lanes = self.place, self.blocking.lanes
        return [(place.column + v * lanes, n) for v, n in enumerate(widths(place.columns, lanes))]

    def _first_sums(self, trailer: Value) -> list[Variable]:
        """A row's integer sums. They start at what will take the codes' offset out of them."""
        weights = self.blocking.weights
        is_corrected = weights.offset and not weights.has_zeros
        word = self.b.load(trailer + 1) if is_corrected else ir.constant(0, ir.Type("int32"))
        start = ir.reinterpret(ir.splat(word, self.blocking.lanes), weights.sum_dtype)
        return [self.b.variable(start) for _ in self._panels]

    def _multiply_line(
        self, sums: Sums, words: Sequence[Value], matrix: Index, group: Index, line: Index
    ) -> None:
        b, weights = self.b, self.blocking.weights
        at = group * weights.group_lines + line
        stored = [weights.line(b, matrix, at, *panel) for panel in self._panels]
        for half in range(weights.rows_per_element):
            codes = [weights.codes(own, half) for own in stored]
            for row, totals in zip(words, sums, strict=True):
                x = b.load(row + line * weights.rows_per_element + half)
                for vector, total in zip(codes, totals, strict=True):
                    total.set(code_dot(vector, x, total.get(), signed=not weights.offset))

    def _scale(self, sums: Sums, trailers: Sequence[Value], matrix: Index, group: Index) -> None:
        """Adds a group's integer sums to the tile's floats."""
        b, weights = self.b, self.blocking.weights
        block = weights.format.block_of(group * weights.rounding.channels)
        parameters = [weights.block_parameters(b, matrix, block, *panel) for panel in self._panels]
        for row, (trailer, totals) in enumerate(zip(trailers, sums, strict=True)):
            floats = ir.reinterpret(trailer, "float32")
            row_scale, minus_sum = b.load(floats), b.load(floats + 1)
            for vector, (total, (scale, *zero)) in enumerate(zip(totals, parameters, strict=True)):
                whole = pair_sums(total.get()) if weights.sum_dtype == "int16" else total.get()
                value = ir.cast(whole, "float32")
                if zero:
                    value = ir.fma(minus_sum, zero[0] + float(weights.offset), value)
                self._sums.add(row, vector, row_scale, value * scale)

    def _prefetch(self, matrix: Index, step: Index, groups: int) -> None:
        """Prefetches one step's share of the next column tile's codes and parameters."""
        if self.config["prefetch"] == "none":
            return
        b, weights, width = self.b, self.blocking.weights, self.blocking.column_tiles.size
        (turn, turns), parts = self.place.prefetching, self.config["depth_parts"]
        done = (self.place.part * turns + turn) * groups + step
        by_column = weights.parameters if weights.format.block[1] == 1 else []
        for layout, each in ((weights.values, WORD_BYTES), *((own, 1) for own in by_column)):
            following = layout.panel(b, matrix, (self.place.column + width) * each)
            pace = ceil_div(layout.shape[1] * width * each, parts * turns * groups)
            for offset in range(0, pace, ALIGNMENT // layout.itemsize):
                b.prefetch(following + done * pace + offset)
