"""Convolutions and dense layers whose products are in int16, int8 or bfloat16.

The kernel first rounds its float32 data into words. Taken as words, the layer is then a float one
with fewer channels, and has the same loops.
"""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property, partial
from typing import ClassVar

from tilewright.codegen.extents import PaddedAxis, ValidIndices
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.target import Target
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.rounded import Products, Rounded
from tilewright.graph.ops.rounding import Rounding
from tilewright.graph.tensor import Array, Op, ceil_div
from tilewright.search_space.cpu.conv_direct import Direct
from tilewright.search_space.cpu.dense_tiled import TiledDense
from tilewright.search_space.cpu.gemm_template import GemmTemplate
from tilewright.search_space.cpu.microkernel import AHEAD, LINE
from tilewright.search_space.cpu.narrow_products import NarrowProducts
from tilewright.search_space.cpu.packed_matrix import PackedMatrix
from tilewright.search_space.cpu.padding import read_columns
from tilewright.search_space.cpu.rounded_operands import Rounder, packed_columns
from tilewright.search_space.cpu.tiling import (
    FLOAT,
    ITEM_ELEMENTS,
    memory_cycles,
    parallel_over,
    share,
)
from tilewright.search_space.matrices import Product, dense_product
from tilewright.search_space.template import Config, Knobs


class RoundedGemm(GemmTemplate):
    """The base of the templates that run a `Rounded` layer as a blocked GEMM."""

    operators: ClassVar[tuple[type[Op], ...]] = (Rounded,)
    reads_shared = True

    @property
    def _products(self) -> Products:
        assert isinstance(self.op, Rounded)
        return self.op.products

    @property
    @abstractmethod
    def plain_product(self) -> Product:
        """The product before its channels are put into words."""

    def applies(self) -> bool:
        return super().applies() and not self._products.tile

    @cached_property
    def rounding(self) -> Rounding:
        return Rounding(self._products.dtype, self.plain_product.depth, self._products.group)

    @cached_property
    def narrow(self) -> NarrowProducts:
        return NarrowProducts(self.rounding, self.target)

    @cached_property
    def product(self) -> Product:
        rounding = self.rounding
        return replace(
            self.plain_product, depth=rounding.stored_words, terms=rounding.terms, rounding=rounding
        )

    @cached_property
    def tile_target(self) -> Target:
        return self.narrow.tile_target

    @property
    def extra_features(self) -> tuple[str, ...]:
        return self.narrow.features

    def rounder(self, b: KernelBuilder) -> Rounder:
        return Rounder(b, self.rounding, self.target)

    @property
    def packings(self) -> tuple[str, ...]:
        return ("panels",)

    def knobs(self) -> Knobs:
        knobs = super().knobs()
        # A part of the depth holds whole groups, since the sums are integers within a group.
        whole = self.rounding.groups if self.rounding.trailer else self.product.depth
        parts = tuple(int(n) for n in knobs["depth_parts"] if whole % int(n) == 0)
        places = ("stage", "block") if self._reads_rows_once else ("stage",)
        return {**knobs, "depth_parts": parts, "rounding": places}

    def fallback(self) -> Config:
        usual = {**super().fallback(), "unroll": self.narrow.usual_unroll, "rounding": "stage"}
        whole_matrices = self.product.batch >= self.target.threads
        # With one block for each thread, none could take over a part of a slower one's work.
        is_coarse = (
            usual["order"] == "columns" and self.blocking(usual).blocks[0] == usual["threads"] > 1
        )
        by_rows = usual["split"] == "rows" and not is_coarse
        if self._reads_rows_once and (by_rows or whole_matrices):
            usual |= {"rounding": "block", "column_block": max(self.knobs()["column_block"])}
        return usual

    def estimated_cycles(self) -> float:
        p, (data, weights) = self.product, self.task.operands
        sums = self.task.multiplies / self.rounding.depth / self.plain_product.columns
        computing = sums * ceil_div(p.columns, self.lanes) * self.narrow.vector_cycles
        rounding = self._rounded_rows * self.narrow.row_cycles(strided=bool(data.layout))
        if not weights.constant:
            return computing + rounding + weights.size * self.narrow.weight_cycles
        packed = weights.size / self.rounding.depth * p.depth * FLOAT
        return memory_cycles(self.target, computing, int(packed)) + rounding

    def packed_size(self, config: Config, position: int) -> int:
        p, width = self.product, self.blocking(config).panel_width
        return self._matrix_count * p.taps * p.depth * ceil_div(p.columns, width) * width

    @property
    def _reads_rows_once(self) -> bool:
        """Whether each row of data is in just one row of the product, as it is not for 3x3."""
        return True

    @property
    def _matrix_count(self) -> int:
        """The number of distinct matrices in the weights."""
        return self.product.batch

    @property
    def _rounded_rows(self) -> int:
        return self.task.operands[0].size // self.rounding.depth

    def _packed(self, config: Config, weights: Array) -> Array:
        """Packs weights [batch, taps, channels, columns] into panels of words."""
        return self.blocking(config).pack(packed_columns(self.rounding, self.target, weights))

    def _round_rows(
        self, b: KernelBuilder, config: Config, data: View, words: View, used: PaddedAxis
    ) -> None:
        """Emits a stage that rounds data [rows, groups * depth] into words of the same form."""
        (rows, channels), depth = data.shape, self.rounding.depth
        items = min(rows, ceil_div(rows * channels, ITEM_ELEMENTS))
        rounder = self.rounder(b)

        def load(row: Index, first: Index, channel: Index, lanes: int) -> Value:
            return data.load((row, first + channel), lanes)

        with b.parallel(items, self.parallel(config)) as item:
            valid = used.valid()
            with b.loop(*share(valid.count, items, item)) as at, b.loop(channels // depth) as group:
                start = words.address(row := valid.at(at), group * self.product.depth)
                rounder.row(partial(load, row, group * depth), start)

    def _emit_by_blocks(
        self, b: KernelBuilder, config: Config, data: View, matrix: View, output: Output
    ) -> None:
        """Emits a product of [batch, rows, columns] views, whose blocks round their own rows.

        The words then stay in the cache, but each block of columns has to round them again.
        """
        blocking, rounder = self.blocking(config), self.rounder(b)
        shape = (blocking.block_tiles[0] * blocking.row_tiles.size, self.product.depth)
        words = View.dense(b, b.local("int32", math.prod(shape)), shape)
        first_row: Index = 0

        def load(batch: Index, row: Index, channel: Index, lanes: int) -> Value:
            for offset in range(0, lanes, LINE):
                b.prefetch(data.address(batch, row, channel) + AHEAD + offset)
            return data.load((batch, row, channel), lanes)

        def round_rows(batch: Index, valid: ValidIndices, first: Index, end: Index) -> None:
            nonlocal first_row
            first_row = first
            with b.loop(first, end) as at:
                rounder.row(partial(load, batch, valid.at(at)), words.address(at - first, 0))

        for tile in blocking.tiles(b, matrix, self.parallel(config), output.axes, round_rows):
            rows = tile.place.own_rows
            starts = [words.address(at - first_row, tile.first_channel) for at in rows.positions]
            tile.multiply(starts, 1)
            for column, sums in tile.results():
                rows.store(output, tile.place.batch, column, sums)


class RoundedConv(RoundedGemm, Direct):
    """The CPU template for a direct convolution with narrow products and constant weights."""

    name = "conv.rounded"

    def applies(self) -> bool:
        return super().applies() and self.task.operands[1].constant

    @property
    def plain_product(self) -> Product:
        return self.geometry.product

    def pack_weights(self, config: Config, weights: Array) -> Array:
        p, by_phase = self.plain_product, self.geometry.by_phase(weights)
        return self._packed(config, by_phase.reshape(p.batch, p.taps, p.depth, p.columns))

    def _sources(self) -> tuple[str, ...]:
        return ("in_place",)  # a tap in the padding reads words of zero, with a scale of zero

    @cached_property
    def _steps(self) -> tuple[int, ...]:
        """The distances between the pixels that are read. A strided 1x1 filter skips some."""
        g = self.geometry
        return (1, *(s.stride if s.most_taps == 1 and not s.padded else 1 for s in g.sweeps), 1)

    @property
    def _rounded_rows(self) -> int:
        return super()._rounded_rows // math.prod(self._steps)

    @property
    def _reads_rows_once(self) -> bool:
        return self.product.batch == self.product.taps == 1 and not self.geometry.padded

    def emit_layer(
        self, b: KernelBuilder, config: Config, data: View, weights: Value, output: Output
    ) -> None:
        if config["rounding"] == "stage":
            super().emit_layer(b, config, data, weights, output)
            return
        g, matrix = self.geometry, self.blocking(config).packed(b, weights, (1,))
        size = (g.batch, *g.positions, g.inputs)
        starts = (0, *(sweep.starts[0] for sweep in g.sweeps), 0)
        pixels = data.grouped(*g.image_axes).sliced(starts, self._steps, size)
        rows = output.grouped(*g.image_axes).grouped(0, 4, 1)
        self._emit_by_blocks(b, config, pixels.grouped(0, 4, 1), matrix, rows)

    def _source(self, b: KernelBuilder, config: Config, image: View, output: Output) -> View:
        shape = (*image.shape[:-1], self.geometry.groups * self.product.depth)
        words = View.scratch(b, "int32", shape)
        read = (
            view.sliced((0,) * 5, self._steps, tuple(map(ceil_div, view.shape, self._steps)))
            for view in (image, words)
        )
        pixels, rounded = (view.grouped(4, 1) for view in read)
        g, batch = self.geometry, output.axis(0)
        used = PaddedAxis.of(batch, pixels.shape[0] // batch.size)
        if g.is_line and used.size == g.batch * g.x.size:
            used = PaddedAxis.of(batch, read_columns(g, output))
        self._round_rows(b, config, pixels, rounded, used)
        return words


class RoundedDense(RoundedGemm, TiledDense):
    """The CPU template for a dense layer or a batched product, with narrow products."""

    name = "dense.rounded"

    @cached_property
    def plain_product(self) -> Product:
        return dense_product(self.task)

    @property
    def _can_read_in_place(self) -> bool:
        return False

    @property
    def _matrix_count(self) -> int:
        return self.task.operands[1].size // self.rounding.depth // self.product.columns

    def pack_weights(self, config: Config, weights: Array) -> Array:
        return self._packed(config, weights.reshape(-1, 1, *weights.shape[-2:]))

    def emit_layer(
        self, b: KernelBuilder, config: Config, data: View, weights: Value, output: Output
    ) -> None:
        if config["rounding"] == "block":
            self._emit_by_blocks(b, config, *self._matrices(b, config, data, weights, output))
            return
        words = View.scratch(b, "int32", (*data.shape[:-1], self.product.depth))
        rows = len(data.axes) - 1  # all axes but the last
        used = Output(words).bounded_like(output, range(rows)).grouped(rows, 1).axis(0)
        self._round_rows(b, config, data.grouped(rows, 1), words.grouped(rows, 1), used)
        super().emit_layer(b, config, words, weights, output)

    def _copy_to_panels(
        self, b: KernelBuilder, config: Config, matrix: View, output: Output
    ) -> View:
        """Emits a stage that rounds run-time weights into panels, and returns a view of them."""
        p, vectors = self.plain_product, ceil_div(self.product.columns, self.lanes)
        each = PackedMatrix(b, self.target, p.depth, p.columns, config["vectors"], self.rounding)
        words = View.scratch(b, each.dtype, (p.batch, each.size))
        with parallel_over(b, (output.axis(0), vectors), self.parallel(config)) as (batch, vector):
            each.pack_vector(matrix, (batch, 0, 0), words.address(batch, 0), vector)
        return self.blocking(config).packed(b, words.pointer, (p.batch,))
