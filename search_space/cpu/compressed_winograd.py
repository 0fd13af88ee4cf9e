"""Winograd's weights, transformed at run time from compressed ones.

Stored, they would take several times the file's size. So each block of tiles transforms the filters
of one column tile into scratch, and multiplies by them there.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.codegen import ir
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import aligned
from tilewright.codegen.view import View
from tilewright.graph.tensor import ceil_div
from tilewright.search_space.cpu.compressed_weights import CompressedWeights
from tilewright.search_space.cpu.microkernel import Panel
from tilewright.search_space.cpu.tiling import FLOAT
from tilewright.search_space.cpu.toom_cook import both_ways, weight_transform
from tilewright.search_space.cpu.winograd_guard import GuardTables
from tilewright.search_space.cpu.winograd_kernel import TransformedWeights
from tilewright.search_space.cpu.winograd_plan import Plan, pitch
from tilewright.search_space.geometry import Geometry

POINT_CYCLES = 3.5  # to compute a vector of transformed weights and write it into scratch


@dataclass(frozen=True, kw_only=True)
class DecodingPlan(Plan):
    """The plan of a Winograd convolution that transforms its weights as it runs."""

    weights: CompressedWeights

    @cached_property
    def weight_bytes(self) -> int:
        return self.weights.nbytes

    @cached_property
    def transform_cycles(self) -> float:
        g = self.geometry
        filters = g.groups * self.depth * ceil_div(g.outputs, self.target.lanes)
        decoding = self.y.taps * self.x.taps * self.weights.decoding_cycles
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
        (*_, group, vector, tz, ty, tx, channel, _), g = index, self.geometry
        tap = (tz * g.y.most_taps + ty) * g.x.most_taps + tx
        row, column = tap * g.inputs + channel, vector * lanes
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
        b, plan, group, width = self.b, self.plan, batch[-1], self.plan.columns.size
        stride = pitch(plan.depth * width)
        scratch = b.local("float32", plan.points * stride)
        with b.loop(tiles) as j:
            column = (chunk * plan.chunk + j) * width
            with b.routine(scratch, group, column) as inside:
                self._transform(stride, *inside)
            following = plan.weights.span(b, group, column + width, width)
            with b.loop(plan.points) as point, b.loop(*row_tiles) as i:
                turn, turns = point * plan.turns + (i - row_tiles[0]), plan.points * plan.turns
                panel = Panel(scratch + point * stride, width, plan.depth, turn, turns, following)
                yield point, j, i, panel

    def _transform(self, stride: int, scratch: Value, group: Index, first: Index) -> None:
        """Transforms the filters of the column tile at `first`, into panels `stride` apart."""
        b, plan, weights, lanes = self.b, self.plan, self.plan.weights, self.plan.target.lanes
        g, width, across = plan.geometry, plan.columns.size, plan.x.taps
        vectors = ir.smaller(ceil_div(weights.shape[2], lanes) - first // lanes, width // lanes)
        inputs, in_plane = plan.plane_depth, plan.y.taps * across
        step = weights.rows_per_step(weights.rows_per_element, inputs)
        for channel, count in b.spans(inputs, step):
            with b.loop(g.z.most_taps) as tz, b.loop(vectors) as vector:
                column, row = first + vector * lanes, tz * in_plane * inputs + channel
                columns = _panel_columns(weights, column)
                by_tap = [
                    weights.rows(b, group, row + tap * inputs, step, column, columns)
                    for tap in range(g.y.most_taps * g.x.most_taps)
                ]
                zero = ir.constant(0, ir.Type("float32", lanes))  # fills up the last segment
                for offset, segment in itertools.product(range(count), range(plan.segments)):
                    taps = [next(rows) for rows in by_tap[segment * in_plane :][:in_plane]]
                    taps += [zero] * (in_plane - len(taps))
                    kernel = [taps[x::across] for x in range(across)]
                    results = both_ways(weight_transform, plan.y, plan.x, kernel)
                    depth = (tz + segment) * inputs + channel + offset
                    line = scratch + depth * width + vector * lanes
                    for point, value in enumerate(value for own in results for value in own):
                        b.store(line + point * stride, value)
