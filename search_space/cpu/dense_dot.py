"""A dense layer as dot products, vectorised along the depth.

It suits outputs too narrow to fill their vectors, and run-time weights that lie transposed.
"""

import math
from collections.abc import Sequence
from functools import cached_property

from tilewright.codegen import ir
from tilewright.codegen.elementwise.primitives import extended, lane_sums
from tilewright.codegen.extents import Digit, PaddedAxis
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.layers import Dense
from tilewright.graph.tensor import Array, ceil_div
from tilewright.search_space.cpu.row_tiles import RowTiling
from tilewright.search_space.cpu.tiling import (
    RegisterTile,
    Tiling,
    parallel_over,
    product_cycles,
    tile_features,
    tile_heights,
    too_many_registers,
)
from tilewright.search_space.layer_template import LayerTemplate
from tilewright.search_space.matrices import Product, as_matrices, dense_product
from tilewright.search_space.template import SMALL_JOB, Config, Knobs, at_most, filled, up_to

MOST_DOT_ROWS = 6  # of a tile
SHORT_DEPTH = 64  # below which a single row takes a wider tile, to spread a tile's fixed costs
STEP_SHARE = 0.75  # of the modelled speed that the loop reaches, since it loads only whole vectors
LANE_CYCLES = 0.65  # to load one lane of a vector by itself
HALVING_CYCLES = 0.85  # for each result, and each halving of the vector that is added up into it


class Dot(LayerTemplate):
    """The CPU template that computes each output of a dense layer as one dot product."""

    name = "dense.dot"

    @cached_property
    def product(self) -> Product:
        return dense_product(self.task)

    @property
    def _transposed_at_run_time(self) -> bool:
        weights = self.task.operands[1]
        return not weights.constant and weights.layout[-1:] == (weights.rank - 2,)

    def applies(self) -> bool:
        if not isinstance(self.unwrapped_op, Dense):
            return False
        p, lanes = self.product, self.lanes
        is_plain = isinstance(self.op, Dense) and not self.task.is_integer
        # Vectors along a few columns leave lanes idle, or have too few sums to hide the latency.
        wasteful = p.columns % lanes or p.rows * p.columns < 5 * lanes
        few_and_deep = wasteful and p.columns < 5 * lanes and p.depth >= 8 * lanes
        if is_plain and few_and_deep and self.task.operands[1].constant:
            return True
        return p.columns < lanes or self._transposed_at_run_time

    def estimated_efficiency(self) -> float:
        return self.task.multiplies / self.lanes / 2 / self._cycles

    def default_threads(self) -> int:
        return at_most(self.thread_counts(), self._cycles * 2 * self.lanes / SMALL_JOB)

    @cached_property
    def _cycles(self) -> float:
        """The modelled cycles of the fallback, summed over the threads."""
        p, (data, weights, *_) = self.product, self.task.operands
        rows, columns = self._usual_tile
        step = product_cycles(p.rows, p.columns, rows, columns) / STEP_SHARE
        # An operand whose depth is not contiguous is loaded a lane at a time, by every tile.
        if data.layout[-1:] not in ((), (data.rank - 1,)):
            step += p.rows * ceil_div(p.columns, columns) * self.lanes * LANE_CYCLES
        if not (weights.constant or self._transposed_at_run_time or p.columns == 1):
            step += p.columns * ceil_div(p.rows, rows) * self.lanes * LANE_CYCLES
        summing = p.rows * p.columns * math.log2(self.lanes) * HALVING_CYCLES
        return p.batch * (ceil_div(p.depth, self.lanes) * step + summing)

    @property
    def _usual_tile(self) -> tuple[int, int]:
        """The fallback's (rows, columns). Four columns are what `lane_sums` adds up at once."""
        p = self.product
        columns = min(p.columns, 8 if p.rows == 1 and p.depth < SHORT_DEPTH else 4)
        heights = tile_heights(p.rows, MOST_DOT_ROWS)
        fitting = (rows for rows in heights if not too_many_registers(self.target, rows, columns))
        return max(fitting, default=1), columns

    def knobs(self) -> Knobs:
        return {
            "rows": up_to(min(self.product.rows, MOST_DOT_ROWS)),
            "columns": up_to(min(self.product.columns, 8)),
            "order": ("rows", "columns"),
            "threads": self.thread_counts(),
        }

    def rejects(self, config: Config) -> str | None:
        return too_many_registers(self.target, config["rows"], config["columns"])

    def fallback(self) -> Config:
        p = self.product
        rows, columns = self._usual_tile
        return {
            "rows": rows,
            "columns": columns,
            "order": "rows" if p.rows > p.columns else "columns",
            "threads": self.default_threads(),
        }

    def packs_weights(self, config: Config) -> bool:
        return self.task.operands[1].constant

    def pack_weights(self, config: Config, weights: Array) -> Array:
        return weights.swapaxes(-1, -2)

    def emit_layer(
        self, b: KernelBuilder, config: Config, data: View, weights: Value, output: Output
    ) -> None:
        p, operand = self.product, self.task.operands[1]
        matrix = View.of(b, 1, operand)
        if self.packs_weights(config):
            swap = (*range(operand.rank - 2), operand.rank - 1, operand.rank - 2)
            matrix = View.dense(b, weights, matrix.transposed(swap).shape).transposed(swap)
        data, matrix, output = as_matrices(self.task, data, matrix, output)
        down, across = Tiling(p.rows, config["rows"]), Tiling(p.columns, config["columns"])
        width = min(self.lanes, p.depth)

        def dots(batch: Index, rows: Sequence[Index], column: Index, columns: int) -> None:
            tile = RegisterTile(b, self.sum_dtype, len(rows), [width] * columns)
            for k, lanes in b.spans(p.depth, width):
                left = [extended(data.load((batch, row, k), lanes), width) for row in rows]
                for c in range(columns):
                    right = extended(matrix.load((batch, k, column + c), lanes, along=1), width)
                    for r, values in enumerate(left):
                        tile.add(r, c, values, right)
            totals = lane_sums([total.get() for own in tile.sums for total in own])
            for r, row in enumerate(rows):
                output.store((batch, row, column), ir.vector(totals[r * columns :][:columns]))

        batches, all_rows, all_columns = output.axes
        count = (lambda: RowTiling.of(down, all_rows).count) if all_rows.is_padded else None
        tiles = [PaddedAxis.of(Digit(down.count, count)), all_columns.tiles(across.size)]
        order = 1 if config["order"] == "rows" else -1
        with parallel_over(b, [batches, *tiles[::order]], self.parallel(config)) as (batch, *tile):
            i, j = tile[::order]
            for rows in RowTiling.of(down, all_rows).cases(b, i):
                for column, columns in across.cases(b, j):
                    dots(batch, rows.indices, column, columns)

    def features(self, config: Config) -> dict[str, float]:
        p, rows, columns = self.product, config["rows"], config["columns"]
        items = p.batch * ceil_div(p.rows, rows) * ceil_div(p.columns, columns)
        return {
            **tile_features(self.target, rows, columns),
            **self.balance(config, items),
            "tile_fill": filled(p.rows, rows) * filled(p.columns, columns),
            "steps": p.depth / self.lanes,
        }
