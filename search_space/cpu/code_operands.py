"""The operands of a product of int8 data with the integer codes of compressed weights.

Each lane of a panel is a word of four bytes, which belong to neighbouring channels of one column.
With 4 bits, the upper halves of those bytes have the next four channels.
"""

import functools
from dataclasses import dataclass

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.elementwise.primitives import across_lanes, extended, maximum
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.graph.ops.rounding import LARGEST_WEIGHT, BlockRounding
from tilewright.graph.tensor import Array
from tilewright.search_space.cpu.compressed_weights import NIBBLE, CompressedWeights, PanelLayout
from tilewright.search_space.cpu.rounded_operands import Load, Rounder, signed_code, usable_scale

WORD_BYTES = 4
LOWER_HALVES = 0x0F0F0F0F  # of a word's bytes


@dataclass(frozen=True)
class CodeWeights(CompressedWeights):
    """Packs and loads integer weights that are multiplied without being decoded."""

    @functools.cached_property
    def rounding(self) -> BlockRounding:
        """How the data that they multiply is rounded."""
        rounding = self.format.data_rounding(self.shape[1])
        assert rounding
        return rounding

    @property
    def group_lines(self) -> int:
        """The lines of a panel that one group of the data multiplies."""
        return self.rounding.words // self.rows_per_element

    @property
    def offset(self) -> int:
        """What is added to each code so that none is negative, or 0 if they stay signed."""
        return 2 ** (self.format.bits - 1) if self.format.bits == NIBBLE or self.target.vnni else 0

    @property
    def has_zeros(self) -> bool:
        return len(self.parameters) > 1

    @property
    def sum_dtype(self) -> str:
        """The type of a group's sums. Without dot products, int16 saves an instruction a step."""
        return "int16" if self.format.bits == NIBBLE and not self.target.extensions else "int32"

    @functools.cached_property
    def layouts(self) -> dict[int, PanelLayout]:
        (position, dtype), (batch, _, columns) = self.dtypes[0], self.shape
        shape = (batch, self.rounding.groups * self.group_lines, columns * WORD_BYTES)
        values = PanelLayout(position, dtype, shape, self.width * WORD_BYTES)
        return {**super().layouts, position: values}

    def pack(self, position: int, matrices: Array) -> Array:
        if position != self.values.position:
            return super().pack(position, matrices)
        (batch, depth, columns), lines = self.shape, self.values.shape[1]
        # By column, as files have them. The channels that fill the last group add nothing.
        codes = np.zeros((batch, columns, self.rounding.groups * self.rounding.channels), np.uint8)
        np.add(matrices.swapaxes(1, 2).view(np.uint8), self.offset, out=codes[..., :depth])
        words: Array = codes.view(np.uint32)
        if self.format.bits == NIBBLE:
            words = words[..., ::2] | words[..., 1::2] << NIBBLE
        by_line = np.ascontiguousarray(words.swapaxes(1, 2)).view(np.int8)
        return self.values.pack(by_line.reshape(batch, lines, -1))

    def line(self, b: KernelBuilder, batch: Index, line: Index, column: Index, count: int) -> Value:
        """Loads the words of one line, in the panel of `count` columns at `column`."""
        stored = self.values.across(b, batch, line, column * WORD_BYTES, count * WORD_BYTES)
        return ir.reinterpret(stored, "int32")

    def codes(self, words: Value, half: int) -> Value:
        """The codes in a line as bytes. With 4 bits, they are those in one half of its bytes."""
        if self.format.bits != NIBBLE:
            return words
        return (ir.binary("shift_right", words, NIBBLE) if half else words) & LOWER_HALVES

    def _column_values(
        self, b: KernelBuilder, first: Index, step: int, count: int, column: Index
    ) -> Value:
        def code(row: Index) -> Value:
            word, each = row // WORD_BYTES, self.rows_per_element
            byte = self.values.down(b, 0, word // each, column * WORD_BYTES + row % WORD_BYTES, 1)
            if not self.offset:
                return ir.cast(byte, "int32")
            shift = ir.cast(ir.as_value(word % each * NIBBLE), "int32")
            shifted = ir.binary("shift_right", ir.cast(byte, "int32"), shift)
            return (shifted & ((1 << self.format.bits) - 1)) - self.offset

        return ir.vector([code(first + row) for row in range(count)])


@dataclass(frozen=True)
class BlockRounder(Rounder):
    """Emits the rounding of data for `CodeWeights`, as `BlockRounding` defines it.

    A group's trailer is its scale, and then what takes the codes' offset out of a sum. That is the
    sum's first value. With zero points, it is instead the float that they are multiplied by.
    """

    weights: CodeWeights

    def row(self, load: Load, words: Value) -> None:
        b, rounding = self.b, self.rounding
        for group, first, count in self._groups():
            x = extended(load(first, count), rounding.channels)
            # As integers, magnitudes are in the same order, with infinity and NaN above all.
            largest = across_lanes(maximum, ir.reinterpret(ir.unary("abs", x), "int32"))
            scale = usable_scale(ir.reinterpret(largest, "float32") * (1 / LARGEST_WEIGHT["int8"]))
            codes, start = signed_code(x, scale), words + group * rounding.pitch
            b.store(ir.reinterpret(start, "int8"), ir.cast(codes, "int8"))
            for at, value in enumerate((scale, self._correction(codes)), rounding.words):
                b.store(start + at, ir.reinterpret(value, "int32"))

    def _correction(self, codes: Value) -> Value:
        while (half := codes.lanes // 2) >= WORD_BYTES:
            codes = ir.pick(codes, 0, half) + ir.pick(codes, half, half)
        # Each int16 of a sum takes two of a word's bytes, and must not overflow by itself.
        lower, upper = (ir.pick(codes, at) + ir.pick(codes, at + 1) for at in (0, 2))
        if self.weights.has_zeros:
            return ir.cast(0 - (lower + upper), "float32")
        if self.weights.sum_dtype == "int32":
            return (lower + upper) * -self.weights.offset
        return ir.cast(ir.vector([lower, upper]) * -self.weights.offset, "int16")
