"""A dense layer or batched matrix product, vectorised along the output's columns."""

import math
from functools import cached_property

from tilewright.codegen import ir
from tilewright.codegen.ir import Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.layers import Dense
from tilewright.graph.tensor import Array, ceil_div
from tilewright.search_space.cpu.copying import copy_plane
from tilewright.search_space.cpu.gemm_template import WAYS, GemmTemplate
from tilewright.search_space.cpu.tiling import FLOAT, Tiling, parallel_over, product_cycles
from tilewright.search_space.matrices import Product, as_matrices, dense_product
from tilewright.search_space.template import Config

ROWS_FOR_A_COPY = 24  # the fewest that make up for copying weights that could be read in place
TRANSPOSING_CYCLES = 1.1  # for each weight that is copied into a panel from transposed ones


class TiledDense(GemmTemplate):
    """The CPU template that runs a dense layer as a blocked GEMM."""

    name = "dense.tiled"

    def applies(self) -> bool:
        return isinstance(self.unwrapped_op, Dense)

    @cached_property
    def product(self) -> Product:
        return dense_product(self.task)

    @property
    def _can_read_in_place(self) -> bool:
        weights = self.task.operands[1]
        return not weights.constant and weights.layout[-1:] in ((), (weights.rank - 1,))

    @property
    def _usually_in_place(self) -> bool:
        """Whether the fallback reads run-time weights where they lie.

        A stride that is a large power of two keeps a tile's weights in a few cache sets. If they
        then leave the second-level cache before the next row tile, a copy soon pays.
        """
        p, weights, l2 = self.product, self.task.operands[1], self.target.machine.l2
        if not self._can_read_in_place:
            return False
        stride = weights.strides[weights.layout.index(weights.rank - 2) if weights.layout else -2]
        spread = math.gcd(stride * FLOAT, l2 // WAYS)
        return self.target.bare or p.rows < ROWS_FOR_A_COPY or p.depth * spread <= l2 // 2

    def estimated_efficiency(self) -> float:
        p, weights = self.product, self.task.operands[1]
        vectors = ceil_div(p.columns, self.lanes)
        step = product_cycles(p.rows, vectors, *self._usual_tile())
        if not (weights.constant or self._can_read_in_place):
            step += vectors * self.lanes * TRANSPOSING_CYCLES
        return p.rows * p.columns / self.lanes / 2 / step

    def _usual_tile(self) -> tuple[int, int]:
        """Large weights under a few rows get tiles so narrow that every thread reads a share."""
        p, (rows, vectors) = self.product, super()._usual_tile()
        if rows == p.rows and p.depth * p.columns * FLOAT >= self.target.machine.l2:
            sharing = ceil_div(self.default_threads(), p.batch)
            vectors = min(vectors, ceil_div(p.columns, self.lanes * sharing))
        return rows, vectors

    def fallback(self) -> Config:
        in_place = {"packing": "plain", "prefetch": "none"} if self._usually_in_place else {}
        # Each thread takes whole matrices, as it does in the softmax between two such products.
        whole = {"split": "columns"} if self.product.batch >= max(2, self.target.threads) else {}
        return {**super().fallback(), **in_place, **whole}

    def packs_weights(self, config: Config) -> bool:
        return self.task.operands[1].constant

    def pack_weights(self, config: Config, weights: Array) -> Array:
        return self.blocking(config).pack(weights.reshape(-1, 1, *weights.shape[-2:]))

    def emit_layer(
        self, b: KernelBuilder, config: Config, data: View, weights: Value, output: Output
    ) -> None:
        data, matrix, output = self._matrices(b, config, data, weights, output)
        for tile in self.blocking(config).tiles(b, matrix, self.parallel(config), output.axes):
            batch = tile.place.batch
            rows = [data.address(batch, row, tile.first_channel) for row in tile.rows]
            tile.multiply(rows, data.step(2))
            for column, sums in tile.results():
                tile.place.own_rows.store(output, batch, column, sums)

    def _matrices(
        self, b: KernelBuilder, config: Config, data: View, weights: Value, output: Output
    ) -> tuple[View, View, Output]:
        """The data, the weights as the tiles read them, and the output: [batch, rows, columns]."""
        operand = self.task.operands[1]
        if self.packs_weights(config):
            matrix = self.blocking(config).packed(b, weights, operand.shape[:-2])
        else:
            matrix = View.of(b, 1, operand)
        data, matrix, output = as_matrices(self.task, data, matrix, output)
        in_place = self._can_read_in_place and config["packing"] == "plain"
        if not self.packs_weights(config) and not in_place:
            matrix = self._copy_to_panels(b, config, matrix, output)
        return data, matrix, output

    def _copy_to_panels(
        self, b: KernelBuilder, config: Config, matrix: View, output: Output
    ) -> View:
        """Emits a stage that packs run-time weights into panels, and returns a view of them."""
        p, blocking = self.product, self.blocking(config)
        panels = Tiling(p.columns, blocking.panel_width)
        copy = View.scratch(b, matrix.dtype, (p.batch, panels.count, p.depth, blocking.panel_width))
        used = (output.axis(0), output.axis(2).tiles(panels.size))
        with parallel_over(b, used, self.parallel(config)) as (batch, panel):
            for column, count in panels.cases(b, panel):
                start, corner = (batch, 0, column), (batch, panel, 0, 0)
                copy_plane(b, matrix, start, Output(copy), corner, (p.depth, count), self.lanes)
                if config["packing"] == "panels" and count % self.lanes:  # read as a whole vector
                    zeros = ir.constant(0, ir.Type(matrix.dtype, -count % self.lanes))
                    with b.loop(p.depth) as k:
                        copy.store((batch, panel, k, count), zeros)
        return blocking.packed(b, copy.pointer, (p.batch,))
