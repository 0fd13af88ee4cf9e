"""The plan of a Winograd convolution: how a configuration tiles it, and what that costs."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.codegen.ir import Index
from tilewright.codegen.targets.target import Target
from tilewright.graph.ops.rounding import Rounding
from tilewright.graph.ops.winograd import MOST_PRODUCTS, Filtering
from tilewright.graph.tensor import Array, Shape, ceil_div
from tilewright.search_space.cpu.microkernel import LINE
from tilewright.search_space.cpu.narrow_products import NarrowProducts
from tilewright.search_space.cpu.rounded_operands import packed_columns
from tilewright.search_space.cpu.tiling import FLOAT, Tiling, memory_cycles, product_cycles
from tilewright.search_space.geometry import Geometry, Sweep
from tilewright.search_space.template import Config

TRANSFORM_CYCLES = 3.5  # for each vector that goes into the products, or comes out of them
LARGE_TILE_FACTOR = 2  # for the longer transforms of the tiles that only an error budget allows
LONGEST_SEGMENT = 5  # taps; a longer filter would leave a tile too few outputs
LINE_TILE_CYCLES = 30  # for the addresses and the guard of a 1-D tile, which has few points


def folded_taps(sweep: Sweep) -> int:
    """The taps of the shorter, stride-one filter left by folding the stride into the channels."""
    return ceil_div(sweep.most_taps, sweep.stride)


def segment_count(g: Geometry) -> int:
    """The pieces that a long 1-D filter is cut into. Their inputs count as further channels."""
    is_plain_line = g.is_line and g.x.stride == g.x.phases == 1
    return ceil_div(g.x.most_taps, LONGEST_SEGMENT) if is_plain_line else 1


def segment_taps(g: Geometry, sweep: Sweep) -> int:
    """The taps of the filter that is transformed along one axis."""
    return ceil_div(folded_taps(sweep), segment_count(g))


def pitch(count: int) -> int:
    """`count` floats rounded up to an odd number of cache lines.

    That puts a tile's points into different cache sets.
    """
    return (ceil_div(count, LINE) | 1) * LINE


@dataclass(frozen=True)
class Plan:
    """The tiling, buffer shapes and modelled cycles of one Winograd configuration."""

    geometry: Geometry
    config: Config
    target: Target
    rounding: Rounding | None = None  # of the transformed data and weights

    @cached_property
    def y(self) -> Filtering:
        return Filtering(self.config["tile_height"], folded_taps(self.geometry.y))

    @cached_property
    def x(self) -> Filtering:
        return Filtering(self.config["tile_width"], segment_taps(self.geometry, self.geometry.x))

    @cached_property
    def segments(self) -> int:
        return segment_count(self.geometry)

    def first_position(self, tile: Index) -> Index:
        """The position along x of a tile's first output. The others follow a dilation apart.

        With a dilation, as many neighbouring tiles as that are interleaved.
        """
        step = self.geometry.x.step
        if step == 1:
            return tile * self.x.outputs
        return tile // step * (self.x.outputs * step) + tile % step

    @property
    def framed(self) -> bool:
        """Whether the kernel reads a padded copy of the image."""
        return bool(self.config["source"] == "copy")

    @cached_property
    def points(self) -> int:
        return self.y.products * self.x.products

    @cached_property
    def plane_depth(self) -> int:
        """The channels that one plane of the image gives a tile, with the strides folded in."""
        g = self.geometry
        return g.y.stride * g.x.stride * g.inputs

    @cached_property
    def depth(self) -> int:
        return self.geometry.z.most_taps * self.segments * self.plane_depth

    @property
    def steps(self) -> int:
        """The lines of a panel of weights: one for each channel, or for each stored word."""
        return self.rounding.stored_words if self.rounding else self.depth

    @property
    def batch(self) -> Shape:
        """The shape of the batch of separate convolutions: one for each phase and group."""
        return *self.geometry.phases, self.geometry.groups

    @cached_property
    def grid(self) -> Shape:
        """The tiles as (images, planes, down, across): the rows of each point's product."""
        g = self.geometry
        return (
            g.batch,
            g.z.positions,
            ceil_div(g.y.positions, self.y.outputs),
            ceil_div(g.x.positions, self.x.outputs * g.x.step) * g.x.step,
        )

    @cached_property
    def rows(self) -> Tiling:
        return Tiling(math.prod(self.grid), self.config["rows"], even=True)

    @cached_property
    def columns(self) -> Tiling:
        return Tiling(self.geometry.outputs, self.config["vectors"] * self.target.lanes)

    @cached_property
    def chunk(self) -> int:
        """The number of column tiles that are multiplied and transformed back together."""
        most = min(
            self.config["column_block"], ceil_div(self.columns.count, self.config["column_parts"])
        )
        return ceil_div(self.columns.count, ceil_div(self.columns.count, most))

    @cached_property
    def chunks(self) -> int:
        return ceil_div(self.columns.count, self.chunk)

    @property
    def column_parts(self) -> int:
        """The number of parallel parts of the columns. Each repeats the input transform."""
        return int(min(self.config["column_parts"], self.chunks))

    @property
    def sharing(self) -> int:
        """The number of threads that divide the rows."""
        return ceil_div(self.config["threads"], math.prod(self.batch) * self.column_parts)

    @cached_property
    def row_blocks(self) -> int:
        wanted = ceil_div(self.rows.count, self.config["row_block"])
        return int(min(self.rows.count, ceil_div(wanted, self.sharing) * self.sharing))

    @property
    def turns(self) -> int:
        """The most row tiles in a block."""
        return ceil_div(self.rows.count, self.row_blocks)

    @property
    def items(self) -> Shape:
        return self.column_parts, self.row_blocks, *self.batch

    @property
    def spread_shape(self) -> Shape:
        return self.turns * self.rows.size, self.points, pitch(self.steps)

    @property
    def products_shape(self) -> Shape:
        return self.turns * self.rows.size, self.points, pitch(self.chunk * self.columns.size)

    @property
    def packed_shape(self) -> Shape:
        """The shape of the packed weights, whose axes are in the order that they are read."""
        return *self.batch, self.chunks, self.points, self.chunk, self.steps, self.columns.size

    def pack(self, weights: Array) -> Array:
        g, (sy, sx) = self.geometry, (self.geometry.y.stride, self.geometry.x.stride)
        kernel = g.by_phase(weights).reshape(-1, *g.most_taps, g.inputs, g.outputs)
        columns = (self.chunks, self.chunk, self.columns.size)
        across = self.segments * self.x.taps * sx
        wanted = (g.z.most_taps, self.y.taps * sy, across, g.inputs, math.prod(columns))
        kernel = np.pad(
            kernel, [(0, 0), *((0, a - b) for a, b in zip(wanted, kernel.shape[1:], strict=True))]
        )
        # Only a line has segments, so they can take the place of the planes.
        folded = (g.z.most_taps * self.segments, self.y.taps, sy, self.x.taps, sx, g.inputs)
        kernel = kernel.reshape(-1, *folded, *columns)
        # As [matrix, chunk, tap y, tap x, column tile, tap z, fold y, fold x, input, column].
        taps = kernel.transpose(0, 7, 2, 4, 8, 1, 3, 5, 6, 9).reshape(
            -1, self.y.taps * self.x.taps, self.chunk * self.depth * self.columns.size
        )
        matrix = np.kron(self.y.kernel_matrix(), self.x.kernel_matrix()).astype(np.float32)
        # Not through BLAS, whose rounding differs between machines and thread counts.
        points = np.asarray(np.einsum("pt,btk->bpk", matrix, taps))
        if not self.rounding:
            return points
        panels = points.reshape(-1, self.depth, self.columns.size)
        return packed_columns(self.rounding, self.target, panels).view(np.float32)

    @cached_property
    def transform_cycles(self) -> float:
        g, lanes = self.geometry, self.target.lanes
        read = g.z.most_taps * self.segments * ceil_div(self.plane_depth, lanes)
        written = ceil_div(g.outputs, lanes)
        tiles = math.prod(self.batch) * self.rows.extent
        cycles = (read * self.column_parts + written) * TRANSFORM_CYCLES
        if g.is_line:
            cycles += self.column_parts * LINE_TILE_CYCLES / self.points
        elif max(self.y.products, self.x.products) > MOST_PRODUCTS:
            cycles *= LARGE_TILE_FACTOR
        if self.rounding:
            cycles += self.column_parts * NarrowProducts(self.rounding, self.target).row_cycles()
        return tiles * self.points * cycles

    @cached_property
    def product_cycles(self) -> float:
        shape = (self.rows.extent, ceil_div(self.geometry.outputs, self.target.lanes))
        step = product_cycles(*shape, self.config["rows"], self.config["vectors"])
        steps: float = self.depth
        if self.rounding:
            steps = 2 * NarrowProducts(self.rounding, self.target).vector_cycles
        return math.prod(self.batch) * self.points * (steps + 4) * step

    @cached_property
    def weight_bytes(self) -> int:
        return math.prod(self.packed_shape) * FLOAT

    @cached_property
    def cycles(self) -> float:
        """The modelled cycles of the whole kernel, summed over the threads."""
        products = memory_cycles(self.target, self.product_cycles, self.weight_bytes)
        return self.transform_cycles + products
