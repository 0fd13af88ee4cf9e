"""The matrix product of float64: a loop over register tiles."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.float64 import Float64Dense
from tilewright.graph.tensor import Array
from tilewright.search_space.cpu.tiling import Tiling, parallel_over
from tilewright.search_space.template import SMALL_JOB, Config, GenericTemplate

ROWS = 6  # of a tile
WEIGHTS = 1  # the position of that operand


class CpuFloat64Dense(GenericTemplate):
    """Multiplies matrices of float64. It has no knobs, and packs only constant weights."""

    name, operators = "generic.dense_float64", (Float64Dense,)

    @property
    def _columns(self) -> int:
        """The width of a tile. A row takes an eighth of the registers, which leaves some free."""
        return self.lanes // 2 * self.target.isa.registers // 8

    def packs(self, config: Config, position: int) -> bool:
        return position == WEIGHTS and self.task.operands[WEIGHTS].constant

    def pack(self, config: Config, position: int, array: Array) -> Array:
        """The weights as [*batch, panel, depth, column], with a panel for each tile."""
        *batch, depth, width = array.shape
        columns = min(self._columns, width)
        padded = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -width % columns)])
        return np.ascontiguousarray(padded.reshape(*batch, depth, -1, columns).swapaxes(-2, -3))

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        *batch, height, width = output.shape
        data, weights = inputs
        down, across = Tiling(height, ROWS, even=True), Tiling(width, min(self._columns, width))
        is_packed = self.packs(config, WEIGHTS)
        if is_packed:
            *matrices, depth, _ = weights.shape
            weights = View.dense(b, weights.pointer, (*matrices, across.count, depth, across.size))
        threads = 1 if self.task.multiplies < SMALL_JOB else 0
        # Tiles of rows come last, so that one panel of weights stays in the cache for all.
        box = (math.prod(batch), across.count, down.count)
        with parallel_over(b, box, threads) as (matrix, j, i):
            at = ir.unravel(matrix, *batch)
            for left, lanes in across.cases(b, j):
                for top, rows in down.cases(b, i):
                    zeros = ir.constant(0, ir.Type("float64", lanes))
                    sums = [b.variable(zeros) for _ in range(rows)]
                    with b.loop(data.shape[-1]) as k:
                        w = weights.load((*at, j, k, 0) if is_packed else (*at, k, left), lanes)
                        for row, total in enumerate(sums):
                            total.set(ir.fma(data.load((*at, top + row, k)), w, total.get()))
                    output.store_rows((*at, top, left), [total.get() for total in sums], -2)
