"""The matrix product of float64: register tiles over operands that are read where they lie."""

import math
from collections.abc import Sequence

from tilewright.codegen import ir
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.float64 import Float64Dense
from tilewright.search_space.cpu.tiling import Tiling, parallel_over
from tilewright.search_space.template import SMALL_JOB, Config, GenericTemplate

ROWS = 6  # of a tile. Each takes two registers, and 16 also hold a row of weights and a factor


class CpuFloat64Dense(GenericTemplate):
    """Multiplies matrices of float64. It packs nothing, and has no knobs."""

    name, operators = "generic.dense_float64", (Float64Dense,)

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        *batch, height, width = output.shape
        data, weights = inputs
        down, across = Tiling(height, ROWS, even=True), Tiling(width, self.lanes)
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
                        w = weights.load((*at, k, left), lanes)
                        for row, total in enumerate(sums):
                            total.set(ir.fma(data.load((*at, top + row, k)), w, total.get()))
                    output.store_rows((*at, top, left), [total.get() for total in sums], -2)
