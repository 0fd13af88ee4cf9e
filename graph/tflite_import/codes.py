"""Quantised values. Their codes are always unsigned here, whatever they are in the file."""

from dataclasses import dataclass

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.elementwise import Elementwise
from tilewright.graph.fixed_point import as_fraction
from tilewright.graph.integer_layers import SIGN
from tilewright.graph.model import Node
from tilewright.graph.tensor import Array, Unsupported, require
from tilewright.graph.tflite_import.file import Tensor

HIGHEST = 255
LONGEST_SHIFT = 30


@dataclass(frozen=True, eq=False)
class Grid:
    """A code stands for `scale * (code - zero)`. Only weights have more than one of each."""

    scales: Array
    zeros: Array
    signed: bool  # in the file, which some roundings depend on

    @staticmethod
    def of(tensor: Tensor) -> "Grid | None":
        if tensor.scale is None or tensor.zero is None:
            return None
        if tensor.dtype == "int16":
            raise Unsupported("activations of 16 bits")
        signed = tensor.dtype == "int8"
        return Grid(tensor.scale, (tensor.zero + SIGN * signed).astype(np.uint8), signed)

    @property
    def scale(self) -> np.float32:
        if self.scales.size > 1:
            raise Unsupported("data that has a scale for each channel")
        require(self.scales.item() > 0, "one of its scales is zero")
        return np.float32(self.scales.item())

    @property
    def zero(self) -> int:
        return int(self.zeros.flat[0])

    def matches(self, other: "Grid") -> bool:
        return (self.scale, self.zero) == (other.scale, other.zero)

    def code_of(self, real: float) -> int:
        """Of a threshold."""
        steps = float(np.float32(real) / self.scale)
        return int(np.clip(self.zero + np.trunc(steps + np.copysign(0.5, steps)), 0, HIGHEST))

    def encoded(self, g: Builder, x: Node) -> Node:
        steps = rounded(g, g.math("div", x, float(self.scale)))
        return g.quantise(steps, g.number(self.zero, "uint8"))


@dataclass(frozen=True)
class Coded:
    codes: Node
    grid: Grid

    def decoded(self, g: Builder) -> Node:
        ones = (1,) * self.codes.rank
        own = [x.reshape(ones) if x.size == 1 else x for x in (self.grid.zeros, self.grid.scales)]
        return g.apply(Elementwise("dequantise", "float32"), self.codes, *map(g.constant, own))

    def steps(self, g: Builder) -> Node:
        """From the zero point, in int32."""
        return g.math("sub", g.cast(self.codes, "int32"), self.grid.zero)


Value = Node | Coded


def node_of(x: Value) -> Node:
    return x.codes if isinstance(x, Coded) else x


def rounded(g: Builder, x: Node) -> Node:
    """A tie goes away from zero."""
    just_under_half = float(np.nextafter(np.float32(0.5), np.float32(0)))
    size = g.math("floor", g.math("add", g.math("abs", x), just_under_half))
    return g.math("where", g.math("less", x, 0), g.math("neg", size), size)


def rescaled(g: Builder, x: Node, factors: Array | float, once: bool = False) -> Node:
    """Multiplies int32 by real factors as LiteRT's kernels do, most of which round twice."""
    multipliers, exponents = _fractions(factors)
    return by_fraction(g, x, multipliers, exponents, once)


def rescaled_above_zero(g: Builder, x: Node, factors: Array) -> Node:
    """For a layer that clamps at zero, where it does not matter how negative results round."""
    multipliers, exponents = _fractions(factors)
    shifts = np.where(multipliers == 0, 1, -exponents - 1)
    if shifts.min() < 1:
        return by_fraction(g, x, multipliers, exponents)
    return g.math("rescale_up", x, g.constant(multipliers, "int32"), g.constant(shifts, "int32"))


def _fractions(factors: Array | float) -> Array:
    """The multipliers and the exponents."""
    fractions = [as_fraction(float(factor)) for factor in np.ravel(factors)]
    return np.array(fractions).T.reshape(2, *np.shape(factors))


def by_fraction(
    g: Builder, x: Node, multipliers: Array | int, exponents: Array | int, once: bool = False
) -> Node:
    require(np.max(exponents) <= LONGEST_SHIFT, "its scales are too far apart")
    shifts = np.maximum(np.negative(exponents), int(once))
    if np.max(exponents + shifts) > 0:
        x = g.math("mul", x, g.constant(1 << (exponents + shifts), "int32"))
    operands = (g.constant(own, "int32") for own in (multipliers, shifts))
    return g.math("rescale_once" if once else "rescale", x, *operands)
