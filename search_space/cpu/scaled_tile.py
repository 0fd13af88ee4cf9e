"""The register tile of a product whose operands are rounded to integers with scales."""

import itertools
from collections.abc import Iterator, Sequence

from tilewright.codegen import ir
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.graph.ops.rounding import Rounding
from tilewright.search_space.cpu.tiling import RegisterTile


class ScaledTile(RegisterTile):
    """Float sums of integer products. Each group of the depth is summed apart, and then scaled."""

    def __init__(
        self, b: KernelBuilder, rows: int, lanes: Sequence[int], rounding: Rounding, taps: int
    ) -> None:
        super().__init__(b, "float32", rows, lanes, in_memory=taps * rounding.groups > 1)
        self._rounding = rounding

    def runs(
        self, scalars: Sequence[Value], lines: Value, stride: int, count: int, spacing: int
    ) -> Iterator[tuple[RegisterTile, Index, int]]:
        b, rounding = self._b, self._rounding

        def trailer(words: Value, step: int, lanes: int) -> list[Value]:
            floats = ir.reinterpret(words, "float32")
            return [b.load(floats + at * step, lanes) for at in range(rounding.trailer)]

        with b.loop(count // rounding.pitch) as group:
            integers = RegisterTile(b, "int32", len(self.sums), self.lanes, rounding.terms)
            yield integers, group * rounding.pitch, rounding.words
            end = group * rounding.pitch + rounding.words
            for row, vector in itertools.product(range(len(scalars)), range(len(self.lanes))):
                line = lines + end * stride + vector * (spacing or self.lanes[0])
                row_scale, *shift = trailer(scalars[row] + end, 1, 1)
                column_scale, *column_sum = trailer(line, stride, self.lanes[vector])
                value = ir.cast(integers.sums[row][vector].get(), "float32")
                if shift:  # takes the data's zero point out of the sum
                    value = ir.fma(shift[0], column_sum[0], value)
                self.add(row, vector, row_scale, value * column_scale)


def float_tile(
    b: KernelBuilder, rows: int, lanes: Sequence[int], rounding: Rounding | None, taps: int = 1
) -> RegisterTile:
    """A tile of float sums, for operands that are rounded in some way or not at all."""
    if rounding and rounding.trailer:
        return ScaledTile(b, rows, lanes, rounding, taps)
    return RegisterTile(b, "float32", rows, lanes, rounding.terms if rounding else 1)
