"""The one layout of compressed weights, and the code that decodes vectors of them.

Each matrix [depth, columns] is cut into panels that are one vector wide, but for a narrower last
one. No knob changes that, so all kernels that share weights read the same bytes. With 4 bits, a
byte holds two neighbouring rows of a column, the even one in its lower half.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.elementwise.casts import (
    convert,
    from_bfloat16,
    from_half,
    without_last_bits,
)
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.isa import ARM
from tilewright.codegen.targets.target import Target
from tilewright.graph.ops.compressed import WeightFormat
from tilewright.graph.ops.encoded import BEYOND_HALF
from tilewright.graph.tensor import Array, Shape, ceil_div
from tilewright.search_space.cpu.tiling import FLOAT

NIBBLE, WORD = 4, 32  # bits
# The vector operations that turn stored values into floats, before any zero point and scale.
OPERATIONS = {"float32": 0, "float16": 1, "bfloat16": 2, "int8": 2, "int4": 3}
EMULATED_FLOAT16 = 12  # operations, where no instruction converts it
ROUNDING = 5  # operations, for weights of half precision
OPERATION_CYCLES = 0.4


@dataclass(frozen=True)
class PanelLayout:
    """How one operand of a kernel, matrices [batch, rows, columns], lies in panels."""

    position: int  # among the kernel's arguments
    dtype: str
    shape: Shape
    width: int

    @property
    def size(self) -> int:
        """The number of elements, with room to read a whole vector from a narrow panel's end."""
        return math.prod(self.shape) + -self.shape[2] % self.width

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def pack(self, matrices: Array) -> Array:
        batch, rows, columns = self.shape
        whole, packed = columns - columns % self.width, np.zeros(self.size, self.dtype)
        flat = packed[: matrices.size].reshape(batch, -1)
        panels = matrices[..., :whole].reshape(batch, rows, whole // self.width, self.width)
        flat[:, : rows * whole] = panels.swapaxes(1, 2).reshape(batch, -1)
        flat[:, rows * whole :] = matrices[..., whole:].reshape(batch, -1)
        return packed

    def panel(self, b: KernelBuilder, batch: Index, column: Index) -> Value:
        """The address of the panel that starts at a column."""
        _, rows, columns = self.shape
        return b.argument(self.position, self.dtype) + batch * (rows * columns) + column * rows

    def across(
        self, b: KernelBuilder, batch: Index, row: Index, column: Index, count: Index
    ) -> Value:
        """Loads a row of a panel that has `count` columns. Further lanes hold other elements."""
        return b.load(self.panel(b, batch, column) + row * count, self.width)

    def down(self, b: KernelBuilder, batch: Index, row: Index, column: Index, count: int) -> Value:
        """Loads `count` neighbouring rows of one column."""
        if self.width == 1:
            return b.load(self.panel(b, batch, column) + row, count)
        first = column // self.width * self.width
        stride = ir.smaller(self.shape[2] - first, self.width)
        top = self.panel(b, batch, first) + (column - first) + row * stride
        return ir.vector([b.load(top + stride * offset) for offset in range(count)])

    def spread(self, b: KernelBuilder, row: Index, column: Index, lanes: int, each: int) -> Value:
        """Loads rows of one column of the first matrix, and repeats each for so many lanes."""
        x = self.down(b, 0, row, column, ceil_div(lanes, each))
        if x.lanes in (1, lanes):
            return ir.splat(x, lanes)
        return ir.shuffle(x, x, (lane // each for lane in range(lanes)))


@dataclass(frozen=True)
class CompressedWeights:
    """Packs and decodes the operands of a `WeightFormat`, as matrices [batch, depth, columns]."""

    format: WeightFormat
    shape: Shape
    dtypes: tuple[tuple[int, str], ...]  # of the values, scales and zero points, by position
    width: int  # of a panel
    target: Target

    @functools.cached_property
    def layouts(self) -> dict[int, PanelLayout]:
        (position, dtype), *parameters = self.dtypes
        batch, depth, columns = self.shape
        shape: Shape = (batch, ceil_div(depth, self.rows_per_element), columns)
        found = {position: PanelLayout(position, dtype, shape, self.width)}
        for position, dtype in parameters:
            shape = (
                batch,
                self.format.block_of(depth - 1) + 1,
                ceil_div(columns, self.format.block[1]),
            )
            width = self.width if self.format.block[1] == 1 else 1
            found[position] = PanelLayout(position, dtype, shape, width)
        return found

    @property
    def values(self) -> PanelLayout:
        return self.layouts[self.dtypes[0][0]]

    @property
    def parameters(self) -> list[PanelLayout]:
        """The layouts of the scales, and of any zero points."""
        return list(self.layouts.values())[1:]

    @property
    def nbytes(self) -> int:
        return sum(layout.size * layout.itemsize for layout in self.layouts.values())

    @property
    def cpu_features(self) -> tuple[str, ...]:
        """What decoding uses beyond the target's instruction set."""
        return self.target.f16c if any(dtype == "float16" for _, dtype in self.dtypes) else ()

    @property
    def decoding_cycles(self) -> float:
        """The modelled cycles to decode one vector."""
        if self.format.storage == "float16" and not self._converts_float16:
            return EMULATED_FLOAT16 * OPERATION_CYCLES
        arithmetic = len(self.parameters) + ROUNDING * self.format.half_precision
        return (OPERATIONS[self.format.storage] + arithmetic) * OPERATION_CYCLES

    @property
    def registers(self) -> int:
        """The registers that each panel of a tile takes to hold its parameters and bytes."""
        return len(self.parameters) + self.rows_per_element - 1

    @property
    def rows_per_element(self) -> int:
        return 2 if self.format.bits == NIBBLE else 1

    @property
    def _converts_float16(self) -> bool:
        return bool(self.target.f16c) or self.target.isa.architecture == ARM

    def pack(self, position: int, matrices: Array) -> Array:
        if position == self.values.position and self.format.bits == NIBBLE:
            pairs = matrices[:, ::2] & (2**NIBBLE - 1)
            pairs[:, : matrices.shape[1] // 2] |= matrices[:, 1::2] << NIBBLE
            matrices = pairs
        return self.layouts[position].pack(matrices)

    def span(self, b: KernelBuilder, batch: Index, column: Index, count: int) -> tuple[Value, int]:
        """The address and the size, in floats, of the values of some panels, to prefetch them."""
        size = ceil_div(self.values.shape[1] * count * self.values.itemsize, FLOAT)
        return ir.reinterpret(self.values.panel(b, batch, column), "float32"), size

    def rows_per_step(self, wanted: int, segment: int) -> int:
        """The rows to decode in a loop's step, if each run of it starts at a multiple of `segment`.

        A step lies within one block or else has whole ones, so it knows when to load a scale.
        """
        depth = self.shape[1]
        step = math.gcd(wanted, segment) if segment < depth else wanted
        block = self.format.block[0] if self.parameters else depth
        if self.format.period:
            return math.gcd(step, block, self.format.period)
        return step if block >= depth or step % block == 0 else math.gcd(step, block)

    def rows(
        self, b: KernelBuilder, batch: Index, first: Index, step: int, column: Index, count: Index
    ) -> Iterator[Value]:
        """Decodes the rows of one step in turn, in the panel of `count` columns at `column`.

        `first` is a multiple of `step`, which comes from `rows_per_step`. Each row is loaded when
        it is asked for, as a whole vector.
        """
        block_rows, _ = self.format.block or self.shape[1:]

        @functools.cache
        def parameters(block: int) -> list[Value]:
            row = (self.format.block_of(first) if block_rows < self.shape[1] else 0) + block
            return self.block_parameters(b, batch, row, column, count)

        @functools.cache
        def element(offset: int) -> Value:
            row = first // self.rows_per_element + offset
            return self.values.across(b, batch, row, column, count)

        for offset in range(step):
            if self.format.bits != NIBBLE:
                values = element(offset)
            elif step % 2 == 0:
                values = _nibble(element(offset // 2), offset % 2)
            else:
                row = first + offset
                values = _nibble(self.values.across(b, batch, row // 2, column, count), row % 2)
            yield self._decoded(values, parameters(offset // block_rows))

    def block_parameters(
        self, b: KernelBuilder, batch: Index, block: Index, column: Index, count: Index
    ) -> list[Value]:
        """Loads a block's scales and any zero points as floats, for a panel of `count` columns."""
        return [
            self._widened(
                own.across(b, batch, block, column, count)
                if self.format.block[1] == 1
                else own.down(b, batch, block, column // self.format.block[1], 1)
            )
            for own in self.parameters
        ]

    def column(self, b: KernelBuilder, first: Index, step: int, count: int, column: Index) -> Value:
        """Decodes the first `count` rows of a step as one vector, in a column of the first matrix.

        `first` is a multiple of `step`, which is a power of two from `rows_per_step`.
        """
        block_rows, block_columns = self.format.block or self.shape[1:]
        block, values = self.format.block_of, self._column_values(b, first, step, count, column)
        parameters = [
            own.spread(b, block(first), column // block_columns, count, block_rows)
            for own in self.parameters
        ]
        return self._decoded(values, list(map(self._widened, parameters)))

    def _column_values(
        self, b: KernelBuilder, first: Index, step: int, count: int, column: Index
    ) -> Value:
        """The stored values that `column` decodes."""
        each = self.rows_per_element
        values = self.values.spread(b, first // each, column, count, each)
        if self.format.bits == NIBBLE and step == 1:
            values = _nibble(values, first % 2)
        elif self.format.bits == NIBBLE:
            halves = [ir.constant(row % 2, ir.Type("int32")) for row in range(count)]
            values = _nibble(values, ir.vector(halves))
        return values

    def _decoded(self, values: Value, parameters: list[Value]) -> Value:
        """Decodes with the same roundings as `Encoded`, so that the weights agree to the bit."""
        floats = self._widened(values)
        if not parameters:
            return floats
        scale, *zero = parameters
        floats = (floats - zero[0] if zero else floats) * scale
        return without_last_bits(floats, BEYOND_HALF) if self.format.half_precision else floats

    def _widened(self, x: Value) -> Value:
        if x.dtype == "uint16":
            return from_bfloat16(x)
        if x.dtype == "float16":
            return from_half(x) if self._converts_float16 else convert(x, "float32")
        return x if x.dtype == "float32" else ir.cast(ir.cast(x, "int32"), "float32")


def _nibble(pairs: Value, upper: Index) -> Value:
    """The signed number in one half of each byte, as int32. `upper` is 0 or 1."""
    words = ir.cast(pairs, "int32")
    if isinstance(upper, int) and upper:
        return ir.binary("shift_right", words, NIBBLE)
    above = ir.cast(ir.as_value(WORD - NIBBLE - upper * NIBBLE), "int32")
    return ir.binary("shift_right", ir.binary("shift_left", words, above), WORD - NIBBLE)
