"""The operands of TFLite's LSTM, by what they are for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.frontends.tflite.file import ABSENT, Tensor
from tilewright.graph.model import Node
from tilewright.graph.tensor import Unsupported, require

GATES = ("input", "forget", "cell", "output")
STATES = slice(18, 20)  # among the operands: the output's state and the cell's
OPERAND_COUNT = 24


@dataclass(frozen=True)
class LstmOperand:
    """An operand in the type that the file stores, with its declaration there."""

    node: Node
    tensor: Tensor


ByGate = Mapping[str, LstmOperand]


@dataclass(frozen=True)
class LstmWeights:
    """The weights of an LSTM. Where the input gate is one less the forget gate, it has none."""

    from_input: ByGate  # [units, inputs]
    recurrent: ByGate  # [units, outputs]
    peepholes: ByGate  # empty if it has none
    biases: ByGate
    norms: ByGate  # the factors of the layer normalisation, if it has that
    projection: LstmOperand | None  # [outputs, units]
    projection_bias: LstmOperand | None

    @staticmethod
    def of(operands: Sequence[LstmOperand | None]) -> "LstmWeights":
        """Sorts all operands of the operator, and checks that they fit each other."""

        def by_gate(first: int, gates: Sequence[str] = GATES) -> ByGate:
            return {gate: x for gate, x in zip(gates, operands[first:], strict=False) if x}

        peepholes = by_gate(9, ("input", "forget", "output"))
        weights = LstmWeights(
            by_gate(1), by_gate(5), peepholes, by_gate(12), by_gate(20), *operands[16:18]
        )
        weights._check()
        return weights

    @property
    def gates(self) -> list[str]:
        """The gates that have weights, in the order in which a merged product has them."""
        return list(self.from_input)

    @property
    def units(self) -> int:
        return self.from_input["output"].node.shape[0]

    @property
    def outputs(self) -> int:
        return self.projection.node.shape[0] if self.projection else self.units

    def split(self, g: Builder, merged: Node) -> dict[str, Node]:
        """Each gate's columns of a matrix that has all of them side by side."""
        return {
            gate: g.sliced(merged, {1: range(at * self.units, (at + 1) * self.units)})
            for at, gate in enumerate(self.gates)
        }

    def _check(self) -> None:
        gates, inputs = self.gates, self.from_input["output"].node.shape[1]
        complete = gates in (list(GATES), list(GATES[1:]))
        complete &= list(self.recurrent) == list(self.biases) == gates
        complete &= list(self.norms) in ([], gates)
        complete &= list(self.peepholes) in ([], [gate for gate in gates if gate != "cell"])
        require(complete, "some of its gates lack weights that the others have")
        vectors = (*self.peepholes.values(), *self.biases.values(), *self.norms.values())
        shapes = [
            *((x, (self.units, inputs)) for x in self.from_input.values()),
            *((x, (self.units, self.outputs)) for x in self.recurrent.values()),
            *((x, (self.units,)) for x in vectors),
            (self.projection, (self.outputs, self.units)),
            (self.projection_bias, (self.outputs,)),
        ]
        for x, shape in shapes:
            require(not x or x.node.shape == shape, "the shapes of its weights do not fit")


def scale_of(tensor: Tensor) -> np.float32:
    """The one scale of a quantised tensor."""
    if tensor.scale is None or tensor.scale.size > 1:
        raise Unsupported("a quantised tensor that has no scale, or one for each channel")
    require(tensor.scale.item() > 0, "one of its scales is zero")
    return np.float32(tensor.scale.item())


def padded_operands(positions: Sequence[int]) -> list[int]:
    """The positions of all operands. Older files end before those of the normalisation."""
    return [*positions, *[ABSENT] * (OPERAND_COUNT - len(positions))]
