"""Winograd's weights, transformed at run time from compressed ones.

Stored, they would take several times the file's size. So each block of tiles transforms the filters
of one column tile into scratch, a few rows of points at a time, and multiplies by them there.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.codegen import ir
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.view import View
from tilewright.graph.tensor import Shape, ceil_div
from tilewright.search_space.cpu.compressed_weights import CompressedWeights
from tilewright.search_space.cpu.microkernel import Panel
from tilewright.search_space.cpu.tiling import FLOAT, Tiling
from tilewright.search_space.cpu.toom_cook import weight_transform
from tilewright.search_space.cpu.winograd_guard import GuardTables
from tilewright.search_space.cpu.winograd_kernel import TransformedWeights
from tilewright.search_space.cpu.winograd_plan import Plan, pitch
from tilewright.search_space.geometry import Geometry

POINT_CYCLES = 2.0  # to compute a vector of transformed weights and write it into scratch


@dataclass(frozen=True, kw_only=True)
class DecodingPlan(Plan):
    """The plan of a Winograd convolution that transforms its weights as it runs."""

    weights: CompressedWeights

    @cached_property
    def passes(self) -> Tiling:
        """The division of the rows of points into those that are in scratch together."""
        return Tiling(self.y.products, self.config["point_rows"])

    @property
    def panels_shape(self) -> Shape:
        return self.passes.size * self.x.products, pitch(self.depth * self.columns.size)

    @cached_property
    def weight_bytes(self) -> int:
        return self.weights.nbytes

    @cached_property
    def transform_cycles(self) -> float:
        g = self.geometry
        filters = g.groups * g.inputs * ceil_div(g.outputs, self.target.lanes)
        decoding = self.passes.count * self.y.taps * self.x.taps * self.weights.decoding_cycles
        own = self.row_blocks * filters * (self.points * POINT_CYCLES + decoding)
        return super().transform_cycles + own


def guard_offset(weights: CompressedWeights) -> int:
    """The bytes from the packed values' start to the guard's flag, which its gains follow."""
    return aligned(weights.values.size * weights.values.itemsize)


def _panel_columns(weights: CompressedWeights, column: Index) -> Index:
    """The number of columns in the panel that starts at a column."""
    columns = weights.shape[2]
    return ir.smaller(columns - column, weights.width) if columns % weights.width else weights.width


@dataclass(frozen=True)
class _DecodedFilters(View):
    """Stands for the guard's table of untransformed weights, and decodes what is loaded from it."""

    weights: CompressedWeights
    geometry: Geometry

    def load(self, index: Sequence[Index], lanes: int = 1, along: int = -1, step: int = 1) -> Value:
        (_, _, group, vector, ty, tx, channel, _), g = index, self.geometry
        row, column = (ty * g.x.most_taps + tx) * g.inputs + channel, vector * lanes
        count = _panel_columns(self.weights, column)
        return next(self.weights.rows(self.builder, group, row, 1, column, count))


@dataclass(frozen=True)
class DecodedWeights(TransformedWeights):
    """The source of panels that transforms them when a block needs them."""

    plan: DecodingPlan

    @property
    def tables(self) -> GuardTables:
        b, g, weights = self.b, self.plan.geometry, self.plan.weights
        flag = ir.reinterpret(self.pointer, "float32") + guard_offset(weights) // FLOAT
        gains = View.dense(b, flag + 1, (g.groups, g.inputs))
        return GuardTables(flag, gains, _DecodedFilters(b, self.pointer, (), weights, g))

    def panels(
        self, batch: Sequence[Index], chunk: Index, tiles: Index, row_tiles: tuple[Index, Index]
    ) -> Iterator[tuple[Index, Index, Index, Panel]]:
        b, plan, group = self.b, self.plan, batch[-1]
        shape, width = plan.panels_shape, plan.columns.size
        scratch = View.dense(b, b.local("float32", math.prod(shape)), shape)
        with b.loop(tiles) as j, b.loop(plan.passes.count) as this_pass:
            column = (chunk * plan.chunk + j) * width
            self._transform(scratch, group, column, this_pass)
            following = plan.weights.span(b, group, column + width, width)
            first = this_pass * shape[0]
            count = ir.smaller(plan.points - first, shape[0])
            with b.loop(count) as own, b.loop(*row_tiles) as i:
                turn = (first + own) * plan.turns + (i - row_tiles[0])
                start, turns = scratch.address(own, 0), plan.points * plan.turns
                yield first + own, j, i, Panel(start, width, plan.depth, turn, turns, following)

    def _transform(self, scratch: View, group: Index, column: Index, this_pass: Index) -> None:
        """Emits a routine that transforms a column tile's filters, for the points of one pass."""
        b, plan = self.b, self.plan
        with b.routine(scratch.pointer, group, column, this_pass) as inside:
            pointer, group, column, this_pass = inside
            for number in range(plan.passes.count):
                rows = slice(number * plan.passes.size, (number + 1) * plan.passes.size)
                is_due = plan.passes.count == 1 or ir.compare("equal", this_pass, number)
                with b.when(is_due):
                    self._transform_rows(View(b, pointer, scratch.axes), group, column, rows)

    def _transform_rows(self, scratch: View, group: Index, first: Index, rows: slice) -> None:
        b, plan, weights, lanes = self.b, self.plan, self.plan.weights, self.plan.target.lanes
        taps, width = (plan.y.taps, plan.x.taps), plan.columns.size
        vectors = ir.smaller(ceil_div(weights.shape[2], lanes) - first // lanes, width // lanes)
        step = weights.rows_per_step(2 if weights.format.storage == "int4" else 1, plan.depth)
        for channel, count in b.spans(plan.depth, step):
            with b.loop(vectors) as vector:
                column = first + vector * lanes
                columns = _panel_columns(weights, column)
                by_tap = [
                    weights.rows(b, group, channel + tap * plan.depth, step, column, columns)
                    for tap in range(math.prod(taps))
                ]
                for offset in range(count):
                    kernel = [next(tap) for tap in by_tap]
                    down = [weight_transform(plan.y, kernel[x :: taps[1]]) for x in range(taps[1])]
                    lines = list(zip(*down, strict=True))[rows]
                    points = (value for line in lines for value in weight_transform(plan.x, line))
                    at = (channel + offset) * width + vector * lanes
                    for point, value in enumerate(points):
                        b.store(scratch.pointer + at + scratch.offset(0, point), value)
