"""A dense layer as dot products, vectorised along the depth.

It suits outputs too narrow to fill a vector, and run-time weights that lie transposed.
"""

from functools import cached_property

from tilewright.codegen import ir
from tilewright.codegen.elementwise.primitives import across_lanes
from tilewright.codegen.ir import Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.layers import Dense
from tilewright.graph.tensor import Array, ceil_div
from tilewright.search_space.cpu.tiling import (
    RegisterTile,
    Tiling,
    tile_features,
    too_many_registers,
)
from tilewright.search_space.layer_template import LayerTemplate
from tilewright.search_space.matrices import Product, as_matrices, dense_product
from tilewright.search_space.template import Config, Knobs, filled, up_to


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
        return self.product.columns < self.lanes or self._transposed_at_run_time

    def estimated_efficiency(self) -> float:
        p = self.product
        if self._transposed_at_run_time and p.rows <= 32:
            return 2  # packing the weights would take longer than using them
        return 0.7 * p.depth / (p.depth + 8 * self.lanes)

    def knobs(self) -> Knobs:
        return {
            "rows": up_to(min(self.product.rows, 6)),
            "columns": up_to(min(self.product.columns, 8)),
            "order": ("rows", "columns"),
            "threads": self.thread_counts(),
        }

    def rejects(self, config: Config) -> str | None:
        return too_many_registers(self.target, config["rows"], config["columns"])

    def fallback(self) -> Config:
        p = self.product
        columns = min(p.columns, 8 if p.rows == 1 else 3)
        return {
            "rows": min(p.rows, 6, 9 // columns),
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

        def dots(batch: ir.Index, row: ir.Index, rows: int, column: ir.Index, columns: int) -> None:
            # Whole vectors first, and then what is left of the depth in sums of its own.
            parts = {n: RegisterTile(b, self.sum_dtype, rows, [n] * columns) for n in self._widths}
            for k, lanes in b.spans(p.depth, self.lanes):
                left = [data.load((batch, row + r, k), lanes) for r in range(rows)]
                for c in range(columns):
                    right = matrix.load((batch, k, column + c), lanes, along=1)
                    for r in range(rows):
                        parts[lanes].add(r, c, left[r], right)
            for r in range(rows):
                totals = [
                    sum(across_lanes(Value.__add__, t.sums[r][c].get()) for t in parts.values())
                    for c in range(columns)
                ]
                output.store((batch, row + r, column), ir.vector(list(map(ir.as_value, totals))))

        with b.parallel(p.batch * down.count * across.count, self.parallel(config)) as item:
            if config["order"] == "rows":
                batch, i, j = ir.unravel(item, p.batch, down.count, across.count)
            else:
                batch, j, i = ir.unravel(item, p.batch, across.count, down.count)
            for row, rows in down.cases(b, i):
                for column, columns in across.cases(b, j):
                    dots(batch, row, rows, column, columns)

    @property
    def _widths(self) -> list[int]:
        return [length for length, _ in Tiling(self.product.depth, self.lanes).lengths]

    def features(self, config: Config) -> dict[str, float]:
        p, rows, columns = self.product, config["rows"], config["columns"]
        items = p.batch * ceil_div(p.rows, rows) * ceil_div(p.columns, columns)
        return {
            **tile_features(self.target, rows, columns),
            **self.balance(config, items),
            "tile_fill": filled(p.rows, rows) * filled(p.columns, columns),
            "steps": p.depth / self.lanes,
        }
