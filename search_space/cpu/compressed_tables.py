"""The CPU kernels that only decode compressed weights: rows of a table, or a whole matrix."""

from collections.abc import Sequence
from functools import cached_property

from tilewright.codegen import ir
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.compressed import (
    CompressedGather,
    Decompress,
    weight_matrices,
)
from tilewright.graph.ops.layers import Dense
from tilewright.graph.tensor import Array, Shape
from tilewright.search_space.cpu.code_operands import CodeWeights
from tilewright.search_space.cpu.compressed import ReadsCompressed
from tilewright.search_space.cpu.compressed_gemm import DECODED_ROWS
from tilewright.search_space.cpu.compressed_weights import CompressedWeights
from tilewright.search_space.cpu.generic import check_indices
from tilewright.search_space.cpu.tiling import (
    SMALL_SWEEP,
    Tiling,
    sweep,
)
from tilewright.search_space.elements import picked
from tilewright.search_space.template import (
    Config,
    GenericTemplate,
)


class CpuCompressedGather(ReadsCompressed, GenericTemplate):
    """Checks the indices if any can be out of range, and decodes the rows that they pick."""

    name, operators = "generic.compressed_gather", (CompressedGather,)
    op: CompressedGather

    @cached_property
    def weights(self) -> CompressedWeights:
        values, _, *parameters = enumerate(x.dtype for x in self.task.operands)
        table = self.task.operands[0]
        shape: Shape = (1, table.size // table.shape[0], table.shape[0])
        # Panels that are one column wide keep each of the table's rows together.
        width = self.lanes if self.op.tied else 1
        kind = CodeWeights if self.op.format.data_group else CompressedWeights
        return kind(self.op.format, shape, (values, *parameters), width, self.target)

    def as_matrices(self, position: int, array: Array) -> Array:
        return weight_matrices(self.op, array) if position == 0 else array

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        indices, (_, length, size) = inputs[1], self.weights.shape
        check_indices(b, self.task, indices, size, output.axis(0))
        output = output.grouped(1, len(output.shape) - 1)
        step = self.weights.rows_per_step(self.lanes, length)
        for i, first, count in sweep(b, output.axis(0), length, step):
            index, inside = picked(indices, i, size)
            row = ir.select(inside, index, 0)
            output.store((i, first), self.weights.column(b, first, step, count, row))


class CpuDecompress(ReadsCompressed, GenericTemplate):
    """Decodes a dense layer's panels into a plain matrix."""

    name, operators = "generic.decompress", (Decompress,)
    op: Decompress

    @cached_property
    def weights(self) -> CompressedWeights:
        dtypes = tuple(enumerate(x.dtype for x in self.task.operands))
        shape = (1, *self.task.result.shape[-2:])
        return CompressedWeights(self.op.format, shape, dtypes, self.lanes, self.target)

    def as_matrices(self, position: int, array: Array) -> Array:
        return weight_matrices(Dense(), array) if position == 0 else array

    def emit(
        self, b: KernelBuilder, config: Config, inputs: Sequence[View], output: Output
    ) -> None:
        _, depth, columns = self.weights.shape
        output = output.grouped(len(output.shape) - 1, 1)
        steps = Tiling(depth, self.weights.rows_per_step(DECODED_ROWS, depth))
        with b.parallel(steps.count, 1 if depth * columns < SMALL_SWEEP else 0) as item:
            for first, count in steps.cases(b, item):
                for column, width in b.spans(columns, self.lanes):
                    rows = self.weights.rows(b, 0, first, steps.size, column, width)
                    for offset in range(count):
                        output.store((first + offset, column), ir.pick(next(rows), 0, width))
