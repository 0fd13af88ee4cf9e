"""The cell of TFLite's integer LSTM, with every rounding of LiteRT's kernel.

Data and weights are int8, and the cell is int16. A gate's total is an int16 with three whole bits,
and its value an int16 with none. All of them are computed in int32.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.file import Tensor
from tilewright.graph.frontends.tflite.fixed_math import by_inverse_root, shifted_down
from tilewright.graph.frontends.tflite.lstm_weights import GATES, LstmOperand, LstmWeights, scale_of
from tilewright.graph.frontends.tflite.quantisation import HIGHEST, rescaled
from tilewright.graph.integer_layers import SIGN, integer_layer
from tilewright.graph.model import Node
from tilewright.graph.ops.fixed_point import CURVE_ONE, CURVE_POINT
from tilewright.graph.ops.layers import Dense
from tilewright.graph.tensor import Array, Unsupported, require

GATE_POINT = 12  # bits behind the point in a gate's total
MOST_CELL_BITS = 6  # whole bits
NORM_POINT = 10  # bits behind the point in a normalised total
INT16 = (-(2**15), 2**15 - 1)


@dataclass(frozen=True)
class IntegerCell:
    """An LSTM's step in integers. Its data and its output are uint8, as all 8-bit data is."""

    g: OnnxOpBuilder
    weights: LstmWeights
    data: Tensor
    output_state: Tensor
    cell_state: Tensor
    result: Tensor
    intermediates: Sequence[Tensor]  # the four gates before normalisation, and the hidden value
    cell_clip: float
    projection_clip: float

    def __post_init__(self) -> None:
        types = [x.dtype for x in (self.data, self.output_state, self.cell_state, self.result)]
        if types != ["int8", "int8", "int16", "int8"] or len(self.intermediates) != len(GATES) + 1:
            raise Unsupported("quantised data, other than int8 with an int16 cell and five scales")
        if self.weights.peepholes and self.weights.outputs != self.weights.units:
            # LiteRT then applies them to only some of the units.
            raise Unsupported("quantised data, peepholes and a projection to another size")

    def from_input(self, x: Node) -> Node:
        """The input's share in all gates, for rows of any steps."""
        weights = self.weights
        biases = None if weights.norms else self._merged(weights.biases.values(), "int32")
        factors = self._factors(weights.from_input.values(), self.data)
        y = self._product(x, _zero(self.data), weights.from_input.values(), biases, factors)
        return self.g.cast(self.g.clamped(y, *INT16), "int16")

    def step(self, given: Node, h: Node, c: Node) -> list[Node]:
        """The next output and cell, from one step's rows of `from_input`."""
        g, weights, recurrent = self.g, self.weights, self.weights.recurrent.values()
        factors = self._factors(recurrent, self.output_state)
        from_state = self._product(h, _zero(self.output_state), recurrent, None, factors)
        merged = g.clamped(g.math("add", from_state, g.cast(given, "int32")), *INT16)
        totals, c = weights.split(g, merged), g.cast(c, "int32")

        def gate_value(gate: str, cell: Node, curve: str = "fixed_sigmoid") -> Node:
            return self._curve(curve, self._gate_total(gate, totals[gate], cell), GATE_POINT)

        forget = gate_value("forget", c)
        input_gate = (
            gate_value("input", c) if "input" in totals else g.math("sub", CURVE_ONE - 1, forget)
        )
        added = g.math("mul", input_gate, gate_value("cell", c, "fixed_tanh"))
        added = shifted_down(g, added, 2 * CURVE_POINT - self._cell_point)
        kept = shifted_down(g, g.math("mul", forget, c), CURVE_POINT)
        limit = _quantised_clip(self.cell_clip, self.cell_state)
        bounds = (-limit, limit) if limit > 0 else INT16
        cell = g.cast(g.clamped(g.math("add", kept, added), *bounds), "int16")
        c = g.cast(cell, "int32")
        cell_tanh = self._curve("fixed_tanh", c, self._cell_point)
        return [self._output(g.math("mul", gate_value("output", c), cell_tanh)), cell]

    @property
    def _cell_point(self) -> int:
        """The bits behind the point in the cell."""
        exponent = math.log2(scale_of(self.cell_state))
        point = -round(exponent)
        fits = abs(exponent + point) < 1e-3 and 0 <= CURVE_POINT - point <= MOST_CELL_BITS
        require(fits, "the scale of its cell is no power of two from 2^-15 to 2^-9")
        return point

    def _output(self, product: Node) -> Node:
        """The output, from the product of the output gate and the cell's tanh."""
        g, weights, hidden = self.g, self.weights, self.intermediates[-1]
        factor = np.float32(2.0 ** (-2 * CURVE_POINT) / float(scale_of(hidden)))
        steps = rescaled(g, product, float(factor))
        if not weights.projection:
            return self._codes(steps, _zero(hidden))
        zero = 2 * SIGN - _zero(hidden)  # before a projection, LiteRT negates the zero point
        bias = self._merged([weights.projection_bias], "int32") if weights.projection_bias else None
        scale = scale_of(weights.projection.tensor) * scale_of(hidden) / scale_of(self.output_state)
        y = self._product(self._codes(steps, zero), zero, [weights.projection], bias, scale)
        limit = _quantised_clip(self.projection_clip, self.result)
        bounds = (SIGN - limit, SIGN + limit) if limit > 0 else (0, HIGHEST)
        return self._codes(y, _zero(self.output_state), *bounds)

    def _gate_total(self, gate: str, total: Node, cell: Node) -> Node:
        """A gate's total with its peephole and its normalisation."""
        g, weights = self.g, self.weights
        if peephole := weights.peepholes.get(gate):
            product = g.math("mul", cell, g.constant(self._merged([peephole], "int16"), "int32"))
            factor = 2.0**-self._cell_point * float(scale_of(peephole.tensor))
            share = rescaled(g, product, float(np.float32(factor / float(self._scale(gate)))))
            total = g.clamped(g.math("add", total, share), *INT16)
        return self._normalised(gate, total) if weights.norms else total

    def _normalised(self, gate: str, total: Node) -> Node:
        g, units, norm = self.g, self.weights.units, self.weights.norms[gate]
        wide, one, scale = g.cast(total, "int64"), 1 << NORM_POINT, scale_of(norm.tensor)
        mean = g.math("div", g.math("mul", g.reduce("sum", wide, [1]), one), units)
        squares = g.math("mul", g.reduce("sum", g.math("mul", wide, wide), [1]), one**2 // units)
        variance = g.math("div", g.math("sub", squares, g.math("mul", mean, mean)), one**2)
        variance, least = g.cast(variance, "int32"), max(1, int(np.float32(10_000) * scale))
        variance = g.math("where", g.math("less", variance, 1), least, variance)
        centred = g.math("sub", g.math("mul", total, one), g.cast(mean, "int32"))
        factors = g.constant(self._merged([norm], "int16"), "int32")
        y = g.math("mul", by_inverse_root(g, centred, variance, 0), factors)
        y = g.math("add", y, g.constant(self._merged([self.weights.biases[gate]], "int32")))
        y = rescaled(g, shifted_down(g, y, NORM_POINT), float(scale) * 2**GATE_POINT)
        return g.clamped(y, *INT16)

    def _scale(self, gate: str) -> np.float32:
        """The scale of a gate's total, before any normalisation."""
        if self.weights.norms:
            return scale_of(self.intermediates[GATES.index(gate)])
        return np.float32(2**-GATE_POINT)

    def _factors(self, matrices: Iterable[LstmOperand], data: Tensor) -> Array:
        """What takes each column's sum to its gate's scale. LiteRT computes them in float32."""
        pairs = zip(self.weights.gates, matrices, strict=True)
        factors = [scale_of(w.tensor) * scale_of(data) / self._scale(gate) for gate, w in pairs]
        return np.repeat(factors, self.weights.units)

    def _product(
        self,
        x: Node,
        zero: int,
        matrices: Iterable[LstmOperand],
        bias: Array | None,
        factors: Array | np.float32,
    ) -> Node:
        """The rescaled product of `x - zero` with the matrices side by side."""
        g, merged = self.g, self._merged(matrices, "int8").T
        offset = (0 if bias is None else bias) - zero * merged.sum(axis=0, dtype=np.int64)
        sums = integer_layer(g, Dense(), x, g.number(0, "uint8"), merged, np.asarray(offset))
        return rescaled(g, sums, np.asarray(factors, np.float64))

    def _merged(self, operands: Iterable[LstmOperand], dtype: str) -> Array:
        arrays = [self.g.known(x.node, "quantised weights") for x in operands]
        if other := {x.dtype.name for x in arrays} - {dtype}:
            raise Unsupported(f"quantised data, and weights of {min(other)} in place of {dtype}")
        return np.concatenate(arrays)

    def _curve(self, function: str, x: Node, point: int) -> Node:
        return self.g.math(function, self.g.math("mul", x, 1 << (CURVE_POINT - point)))

    def _codes(self, steps: Node, zero: int, low: int = 0, high: int = HIGHEST) -> Node:
        return self.g.cast(self.g.clamped(self.g.math("add", steps, zero), low, high), "uint8")


def _quantised_clip(limit: float, tensor: Tensor) -> int:
    return int(np.clip(np.float32(limit) / scale_of(tensor), 0, np.iinfo(tensor.dtype).max))


def _zero(tensor: Tensor) -> int:
    """The zero point of an int8 tensor, for its unsigned form."""
    return SIGN + (0 if tensor.zero is None else int(tensor.zero.item()))
