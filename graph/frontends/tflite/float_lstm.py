"""The cell of TFLite's LSTM on float data, with weights of float32 or int8."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.graph.frontends.onnx.converter import only_floats
from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite import quantised_layers
from tilewright.graph.frontends.tflite.calls import BOUNDS, NONE, TANH, activated
from tilewright.graph.frontends.tflite.lstm_weights import LstmOperand, LstmWeights, scale_of
from tilewright.graph.frontends.tflite.quantisation import Quantisation, QuantisedTensor, node_of
from tilewright.graph.integer_layers import BYTES, SIGN
from tilewright.graph.model import Node
from tilewright.graph.ops.layers import Dense
from tilewright.graph.tensor import Array, Unsupported

NORM_EPSILON = 1e-8


@dataclass(frozen=True)
class FloatCell:
    """An LSTM's step in floats. With int8 weights, each row is quantised before its product."""

    g: OnnxOpBuilder
    weights: LstmWeights
    activation: int
    cell_clip: float
    projection_clip: float
    asymmetric: bool  # whether those rows get a zero point

    def __post_init__(self) -> None:
        # With no activation, LiteRT's kernel reads values that it never wrote.
        if self.activation == NONE or self.activation not in (TANH, *BOUNDS):
            raise Unsupported(f"the fused activation number {self.activation}")

    def from_input(self, x: Node) -> Node:
        """The input's share in all gates, for rows of any steps."""
        g, weights = self.g, self.weights
        y = self._product(x, list(weights.from_input.values()))
        if weights.norms:  # the bias comes after the normalisation
            return y
        return g.math("add", y, g.concat([own.node for own in weights.biases.values()], 0))

    def step(self, given: Node, h: Node, c: Node) -> list[Node]:
        """The next output and cell, from one step's rows of `from_input`."""
        g, weights = self.g, self.weights
        merged = g.math("add", self._product(h, list(weights.recurrent.values())), given)
        totals = weights.split(g, merged)

        def gate_value(gate: str, cell: Node) -> Node:
            return g.math("sigmoid", self._gate_total(gate, totals[gate], cell))

        forget = gate_value("forget", c)
        input_gate = gate_value("input", c) if "input" in totals else g.math("sub", 1, forget)
        candidate = self._activated(self._gate_total("cell", totals["cell"], c))
        added = g.math("mul", input_gate, candidate)
        c = self._clipped(g.math("add", g.math("mul", forget, c), added), self.cell_clip)
        h = g.math("mul", gate_value("output", c), self._activated(c))
        if weights.projection:
            h = self._product(h, [weights.projection])
            h = g.math("add", h, weights.projection_bias.node) if weights.projection_bias else h
            h = self._clipped(h, self.projection_clip)
        return [h, c]

    def _gate_total(self, gate: str, total: Node, cell: Node) -> Node:
        """A gate's total with its peephole and its normalisation."""
        g, weights = self.g, self.weights
        if peephole := weights.peepholes.get(gate):
            factors = peephole.node
            if factors.dtype in BYTES:
                factors = g.constant(self._codes(peephole) * scale_of(peephole.tensor), "float32")
            total = g.math("add", total, g.math("mul", factors, cell))
        if not weights.norms:
            return total
        affine = weights.norms[gate].node, weights.biases[gate].node
        centred = g.math("sub", total, g.reduce("mean", total, [1]))
        variance = g.reduce("mean", g.math("mul", centred, centred), [1])
        normal = g.math("div", centred, g.math("sqrt", g.math("add", variance, NORM_EPSILON)))
        return g.math("add", g.math("mul", normal, affine[0]), affine[1])

    def _product(self, x: Node, matrices: Sequence[LstmOperand]) -> Node:
        g = self.g
        if matrices[0].node.dtype not in BYTES:
            merged = g.concat([own.node for own in matrices], 0)
            only_floats(x, merged)
            return g.apply(Dense(), x, g.transpose(merged, (1, 0)))
        only_floats(x)
        codes = np.concatenate([self._codes(own) for own in matrices]).view(np.uint8) ^ SIGN
        scales = np.repeat([scale_of(own.tensor) for own in matrices], matrices[0].node.shape[0])
        grid = Quantisation(scales[:, None], np.asarray(SIGN, np.uint8), signed=True)
        return quantised_layers.hybrid(
            g,
            lambda w: (Dense(), x, g.transpose(w, (1, 0))),
            QuantisedTensor(g.constant(codes), grid),
            None,
            self.asymmetric,
        )

    def _codes(self, weights: LstmOperand) -> Array:
        """Quantised weights. Early converters wrote signed ones and called them unsigned."""
        if weights.node.dtype not in BYTES:
            raise Unsupported("both float and quantised weights")
        return self.g.known(weights.node, "quantised weights").view(np.int8)

    def _activated(self, x: Node) -> Node:
        return node_of(activated(self.g, x, self.activation))

    def _clipped(self, x: Node, limit: float) -> Node:
        return self.g.clamped(x, -limit, limit) if limit > 0 else x
