"""Rounds the operands of a narrow product into words, as `graph/ops/rounding.py` defines it.

Data is rounded by the kernel that reads it, a row at a time. Weights are rounded when compiling, or
by the kernel too if they arrive at run time, as those of attention do.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.elementwise.primitives import across_lanes, maximum
from tilewright.codegen.elementwise.quantised import WHOLE
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.targets.target import Target
from tilewright.graph.integer_layers import SIGN
from tilewright.graph.ops.rounding import (
    BYTE_STEPS,
    COLUMN_LENGTH,
    LARGEST_BFLOAT16,
    LARGEST_WEIGHT,
    LEAST_SCALE,
    ROW_LENGTH,
    Rounding,
)
from tilewright.graph.tensor import Array
from tilewright.search_space.cpu.tiling import Tiling, in_halves, widths

CHAINS = 4  # vectors that a reduction takes side by side, to cover the latency of an FMA
# A sum of squares starts above the denormal floats, which are slow. It is taken again from scaled
# values if it overflows, or is so small that squares may have been lost.
FIRST_ENERGY, LEAST_ENERGY = 2.0**-110, 2.0**-80
SCALE_UP, SCALE_DOWN = 2.0**80, 2.0**-70

Load = Callable[[Index, int], Value]  # some lanes of a row, from a channel on


class Reduction(NamedTuple):
    """A reduction of floats: its first value, how it takes in a value, and how it joins two."""

    first: float
    take: Callable[[Value, Value], Value]
    join: Callable[[Value, Value], Value]


def _lower(a: Value, b: Value) -> Value:
    return ir.select(a < b, a, b)


def _higher(a: Value, b: Value) -> Value:
    return ir.select(a > b, a, b)


_ENERGY = Reduction(FIRST_ENERGY, lambda total, x: ir.fma(x, x, total), Value.__add__)
_LOWEST, _HIGHEST = Reduction(0, _lower, _lower), Reduction(0, _higher, _higher)
_NAN_UNLESS_FINITE = Reduction(0, lambda total, x: ir.fma(x, 0, total), Value.__add__)


def packed_columns(rounding: Rounding, target: Target, weights: Array) -> Array:
    """Rounds weights [..., depth, columns] into int32 [..., stored words, columns].

    The columns are filled up to whole vectors.
    """
    if missing := -weights.shape[-1] % target.lanes:
        weights = np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, missing)])
    with np.errstate(all="ignore"):
        codes, scale, _ = rounding.of_weights(weights.swapaxes(-1, -2))
        if rounding.trailer:
            codes = codes.astype(rounding.dtype)
    words = np.moveaxis(np.ascontiguousarray(codes).view(np.int32), -3, -1)
    if target.isa.by_lane and rounding.dtype == "int16":
        words = in_halves(words, target.lanes)
    trailer = [scale, codes.sum(-1, np.float32, keepdims=True)] if rounding.trailer > 1 else [scale]
    lines = [np.moveaxis(x.view(np.int32), -3, -1) for x in trailer[: rounding.trailer]]
    joined = np.concatenate([words, *lines], axis=-2)
    return joined.reshape(*joined.shape[:-3], rounding.stored_words, -1)


@dataclass(frozen=True)
class Rounder:
    """Emits the rounding of run-time operands."""

    b: KernelBuilder
    rounding: Rounding
    target: Target

    def row(self, load: Load, words: Value) -> None:
        """Rounds one row of data, and stores its words from the address `words` on."""
        b, rounding, width = self.b, self.rounding, self.target.lanes * self.rounding.terms
        for group, first, count in self._groups():

            def own(channel: Index, lanes: int, first: Index = first) -> Value:
                return load(first + channel, lanes)

            encode, trailer = self._row_encoding(own, count)
            start = words + group * rounding.pitch
            codes = ir.reinterpret(start, "uint8" if rounding.terms == 4 else "int16")
            for channel, lanes in b.spans(count, width):
                b.store(codes + channel, ir.cast(encode(own(channel, lanes)), codes.dtype))
            # The rest of a group meets weights of zero. Only a float there could still give NaN.
            if not trailer and count % rounding.terms:
                b.store(codes + count, ir.constant(0, ir.Type(codes.dtype)))
            for at, value in enumerate(trailer, rounding.words):
                b.store(start + at, ir.reinterpret(value, "int32"))

    def columns(self, load: Callable[[Index], Value], line: Callable[[Index], Value]) -> None:
        """Rounds one vector of columns of the weights.

        `load` gives their values in a channel, and `line` the address for one of their words.
        """
        b, rounding = self.b, self.rounding
        for group, first, count in self._groups():

            def own(channel: Index, first: Index = first) -> Value:
                return load(first + channel)

            start, total = group * rounding.pitch, b.variable(self._vector(0, "int32"))
            scale = self._column_scale(own, count) if rounding.trailer else None
            for channel, terms in b.spans(count, rounding.terms):
                values = [own(channel + term) for term in range(terms)]
                codes = [_bfloat16(x) if scale is None else signed_code(x, scale) for x in values]
                word = channel // rounding.terms
                b.store(line(start + word), self._word(codes))
                if rounding.trailer > 1:
                    total.set(functools.reduce(Value.__add__, codes, total.get()))
            for word in range(math.ceil(count / rounding.terms), rounding.words):
                b.store(line(start + word), self._vector(0, "int32"))
            if scale is not None:
                trailer = (scale, ir.cast(total.get(), "float32"))[: rounding.trailer]
                for at, value in enumerate(trailer, rounding.words):
                    b.store(line(start + at), ir.reinterpret(value, "int32"))

    def _groups(self) -> Iterator[tuple[Index, Index, int]]:
        """Opens a loop over the groups, and yields (group, first channel, channels)."""
        groups = Tiling(self.rounding.depth, self.rounding.channels)
        with self.b.loop(groups.count) as group:
            for first, count in groups.cases(self.b, group):
                yield group, first, count

    def _row_encoding(self, load: Load, count: int) -> tuple[Callable[[Value], Value], list[Value]]:
        """A function that leaves a value's code in its low bits, and the trailer of the group."""
        if self.rounding.dtype == "bfloat16":
            return _bfloat16, []
        if self.rounding.dtype == "int16":
            scale = usable_scale(self._row_scale(load, count))
            return lambda x: _low_bits(x, scale), [scale]
        low, high, check = self._reduce(load, count, _LOWEST, _HIGHEST, _NAN_UNLESS_FINITE)
        scale = usable_scale(high * (1 / BYTE_STEPS) - low * (1 / BYTE_STEPS)) + check
        zero = 0 - signed_code(low, scale)
        # Arm's instruction takes 128 from each code.
        shift = ir.cast(SIGN * bool(self.target.dot_product) - zero, "float32")
        return lambda x: _low_bits(x, scale) + zero, [scale, shift]

    def _row_scale(self, load: Load, count: int) -> Value:
        b, (energy,) = self.b, self._reduce(load, count, _ENERGY)
        scale = b.variable(ir.unary("sqrt", energy) * (1 / ROW_LENGTH))
        tiny = energy < LEAST_ENERGY
        with b.when(ir.binary("or", tiny, ir.compare("equal", energy, math.inf))):
            factor = ir.select(tiny, ir.constant(SCALE_UP, energy.type), SCALE_DOWN)
            (again,) = self._reduce(lambda *at: load(*at) * factor, count, _ENERGY)
            scale.set(ir.unary("sqrt", again) * (1 / ROW_LENGTH) / factor)
        return scale.get()

    def _reduce(self, load: Load, count: int, *reductions: Reduction) -> list[Value]:
        """Reduces a group's channels in several ways, in one pass."""
        b, lanes = self.b, self.target.lanes
        width = lanes * max(1, min(CHAINS // len(reductions), count // lanes // 2))
        width = 1 << (width.bit_length() - 1)
        parts = {
            n: [b.variable(ir.constant(first, ir.Type("float32", n))) for first, *_ in reductions]
            for n in dict.fromkeys(widths(count, width))
        }
        for channel, n in b.spans(count, width):
            x = load(channel, n)
            for part, (_, take, _) in zip(parts[n], reductions, strict=True):
                part.set(take(part.get(), x))
        return [
            functools.reduce(join, [across_lanes(join, own[at].get()) for own in parts.values()])
            for at, (_, _, join) in enumerate(reductions)
        ]

    def _column_scale(self, load: Callable[[Index], Value], count: int) -> Value:
        b, largest = self.b, self.b.variable(self._vector(0, "int32"))
        with b.loop(count) as channel:
            # As integers, magnitudes are in the same order, with infinity and NaN above all.
            bits = ir.reinterpret(ir.unary("abs", load(channel)), "int32")
            largest.set(maximum(largest.get(), bits))
        magnitude = ir.reinterpret(largest.get(), "float32")
        scale = usable_scale(magnitude * (1 / LARGEST_WEIGHT[self.rounding.dtype]))
        if self.rounding.dtype == "int8":
            return scale
        energy = b.variable(self._vector(FIRST_ENERGY, "float32"))
        with b.loop(count) as channel:
            x = load(channel) * ir.binary("div", 1, scale)
            energy.set(ir.fma(x, x, energy.get()))
        excess = ir.unary("sqrt", energy.get()) * (1 / COLUMN_LENGTH)
        return scale * ir.select(excess > 1, excess, 1)

    def _word(self, codes: Sequence[Value]) -> Value:
        """Joins the low bits of some codes, the first lowest."""
        bits, lanes = 32 // self.rounding.terms, self.target.lanes
        parts = [
            ir.binary("shift_left", x & (2**bits - 1), at * bits) for at, x in enumerate(codes)
        ]
        word = functools.reduce(functools.partial(ir.binary, "or"), parts)
        if self.target.isa.by_lane and self.rounding.dtype == "int16":  # as `in_halves` does
            halves = ir.reinterpret(word, "int16")
            order = (*range(0, 2 * lanes, 2), *range(1, 2 * lanes, 2))
            return ir.reinterpret(ir.shuffle(halves, halves, order), "int32")
        return word

    def _vector(self, number: float, dtype: str) -> Value:
        return ir.constant(number, ir.Type(dtype, self.target.lanes))


def usable_scale(scale: Value) -> Value:
    """A scale that has a reciprocal, or NaN for one that is not finite."""
    return ir.fma(scale, 0, ir.select(scale < LEAST_SCALE, LEAST_SCALE, scale))


def _low_bits(x: Value, scale: Value) -> Value:
    """Rounds x / scale by adding WHOLE, which leaves the code in the low bits."""
    return ir.reinterpret(x * ir.binary("div", 1, scale) + WHOLE, "int32")


def signed_code(x: Value, scale: Value) -> Value:
    return _low_bits(x, scale) - int(np.float32(WHOLE).view(np.int32))


def _bfloat16(x: Value) -> Value:
    """Rounds to bfloat16, with ties to even, and leaves that in the low bits."""
    bits = ir.reinterpret(x, "int32")
    odd = ir.binary("shift_right", bits, 16) & 1
    # Rounding up would turn the largest floats into infinity, and cutting would do so to some NaNs.
    special = ir.select(ir.compare("unequal", x, x), -1, bits)
    rounded = ir.select(ir.unary("abs", x) < LARGEST_BFLOAT16, bits + odd + 0x7FFF, special)
    return ir.binary("shift_right", rounded, 16)
