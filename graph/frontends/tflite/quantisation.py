"""Quantised tensors and their rescaling. Values are unsigned here, even if int8 in the file."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.frontends.tflite.file import Tensor
from tilewright.graph.integer_layers import BYTES, SIGN, signed, unsigned
from tilewright.graph.model import Node
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.fixed_point import FRACTION_BITS, as_fraction
from tilewright.graph.tensor import Array, Unsupported, require

HIGHEST = 255
LONGEST_SHIFT = 30


@dataclass(frozen=True, eq=False)
class Quantisation:
    """A tensor's scales and zero points: a quantised value q means `scale * (q - zero)`.

    Only weights have more than one of each.
    """

    scales: Array
    zeros: Array
    signed: bool  # in the file, which some roundings depend on

    @staticmethod
    def of(tensor: Tensor) -> "Quantisation | None":
        if tensor.unsupported:
            raise Unsupported(tensor.unsupported)
        if tensor.scale is None or tensor.zero is None:
            return None
        if tensor.dtype not in BYTES:
            raise Unsupported("activations of 16 bits")
        is_signed = tensor.dtype == "int8"
        return Quantisation(
            tensor.scale, (tensor.zero + SIGN * is_signed).astype(np.uint8), is_signed
        )

    @staticmethod
    def absent(dtype: str) -> "Quantisation":
        """The quantisation that LiteRT sees on an 8-bit tensor without one: a scale of zero."""
        is_signed = dtype == "int8"
        return Quantisation(
            np.zeros((), np.float32), np.asarray(SIGN * is_signed, np.uint8), is_signed
        )

    @property
    def dtype(self) -> str:
        """The type of the quantised values in the file."""
        return "int8" if self.signed else "uint8"

    @property
    def scale(self) -> np.float32:
        if self.scales.size > 1:
            raise Unsupported("data that has a scale for each channel")
        require(self.scales.item() > 0, "one of its scales is zero or absent")
        return np.float32(self.scales.item())

    @property
    def zero(self) -> int:
        return int(self.zeros.flat[0])

    def matches(self, other: "Quantisation") -> bool:
        pairs = (self.scales, other.scales), (self.zeros, other.zeros)
        return all(np.array_equal(a.ravel(), b.ravel()) for a, b in pairs)

    def quantise_scalar(self, real: float) -> int:
        """The quantised value nearest to a real threshold, such as an activation's bound."""
        steps = float(np.float32(real) / self.scale)
        return int(np.clip(self.zero + np.trunc(steps + np.copysign(0.5, steps)), 0, HIGHEST))

    def encoded(self, g: Builder, x: Node) -> Node:
        return self.round_to_quantised(g, g.math("div", x, float(self.scale)))

    def round_to_quantised(self, g: Builder, steps: Node) -> Node:
        """Rounds floats that are already divided by the scale to quantised values."""
        return g.quantise(rounded(g, steps), g.number(self.zero, "uint8"))


@dataclass(frozen=True)
class QuantisedTensor:
    """A quantised tensor: its values in `codes`, and their scale and zero point in `grid`."""

    codes: Node
    grid: Quantisation

    def decoded(self, g: Builder) -> Node:
        ones = (1,) * self.codes.rank
        own = [x.reshape(ones) if x.size == 1 else x for x in (self.grid.zeros, self.grid.scales)]
        return g.apply(Elementwise("dequantise", "float32"), self.codes, *map(g.constant, own))

    def steps(self, g: Builder) -> Node:
        """The quantised values less the zero point, in int32."""
        return g.math("sub", g.cast(self.codes, "int32"), self.grid.zero)


Value = Node | QuantisedTensor


def node_of(x: Value) -> Node:
    return x.codes if isinstance(x, QuantisedTensor) else x


def stored(g: Builder, x: Value) -> Node:
    """A value in the type that it has in the file."""
    return signed(g, x.codes) if isinstance(x, QuantisedTensor) and x.grid.signed else node_of(x)


def from_stored(g: Builder, x: Node, grid: Quantisation | None) -> Value:
    """The inverse of `stored`."""
    return QuantisedTensor(unsigned(g, x), grid) if grid else x


def with_node(x: Value, node: Node) -> Value:
    """A value of the same kind as x, whose `node_of` is another."""
    return QuantisedTensor(node, x.grid) if isinstance(x, QuantisedTensor) else node


def in_form_of(g: Builder, x: Value, model: Value) -> Value:
    """The same stored numbers as x, with the scale and zero point of `model` if that has them."""
    grid = model.grid if isinstance(model, QuantisedTensor) else None
    return from_stored(g, stored(g, x), grid)


def looked_up(g: Builder, x: QuantisedTensor, function: Callable[[QuantisedTensor], Node]) -> Node:
    """Applies a function of one quantised value, by a table of 256 made when compiling."""
    every = QuantisedTensor(g.constant(np.arange(HIGHEST + 1), "uint8"), x.grid)
    return g.gather(g.constant(g.known(function(every), "table")), x.codes, 0)


def rounded(g: Builder, x: Node) -> Node:
    """Rounds floats to whole numbers, with ties away from zero."""
    just_under_half = float(np.nextafter(np.float32(0.5), np.float32(0)))
    size = g.math("floor", g.math("add", g.math("abs", x), just_under_half))
    return g.math("where", g.math("less", x, 0), g.math("neg", size), size)


def rescaled(g: Builder, x: Node, factors: Array | float, once: bool = False) -> Node:
    """Multiplies int32 by real factors as LiteRT's kernels do, most of which round twice."""
    multipliers, exponents = _fractions(factors)
    if once:
        multipliers = _as_in_float64(np.asarray(factors), multipliers, exponents)
    return by_fraction(g, x, multipliers, exponents, once)


def _as_in_float64(factors: Array, multipliers: Array, exponents: Array) -> Array:
    """Adjusts multipliers so that they round as a product in float64 does.

    The result has the nearest multipliers that reach each quantised value at the same integer as
    that product, which is how the kernel that rounds once multiplies. The nearest multiplier to
    1/6, for one, is a little too small to round 3/6 up.
    """
    ties, factors = np.arange(HIGHEST) + 0.5, factors[..., None]
    first = np.ceil(ties / factors)  # the least integers whose products round up at each tie
    first -= (first - 1) * factors >= ties
    first += first * factors < ties
    scaled = np.ldexp(ties, FRACTION_BITS - exponents[..., None])
    least, most = np.ceil(scaled / first).max(-1), np.ceil(scaled / (first - 1)).min(-1) - 1
    fitted = np.clip(multipliers, least, most)
    usable = (least <= most) & (multipliers > 0) & (fitted < 2**FRACTION_BITS)
    return np.where(usable, fitted, multipliers).astype(np.int64)


def rescaled_above_zero(g: Builder, x: Node, factors: Array) -> Node:
    """A cheaper `rescaled` for a layer that clamps at zero.

    There it does not matter how negative results round.
    """
    multipliers, exponents = _fractions(factors)
    shifts = np.where(multipliers == 0, 1, -exponents - 1)
    if shifts.min() < 1:
        return by_fraction(g, x, multipliers, exponents)
    return g.math("rescale_up", x, g.constant(multipliers, "int32"), g.constant(shifts, "int32"))


def _fractions(factors: Array | float) -> Array:
    """The fixed-point multipliers and the exponents of real factors."""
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
