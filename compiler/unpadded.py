"""Wraps a variant's padded graph as one that takes and gives the true shapes of a single call."""

from dataclasses import dataclass

import numpy as np

from tilewright.compiler.dispatch import SizedCall
from tilewright.graph.builder import Builder
from tilewright.graph.model import Graph, Node, apply
from tilewright.graph.ops.basic import Input, Pad
from tilewright.graph.signature import DATA_SIZES
from tilewright.graph.sizes import value_of
from tilewright.graph.tensor import Array, Op, TensorType


@dataclass(frozen=True, eq=False)
class _TruePart(Op):
    """Cuts the padding off an output. If the graph has `DATA_SIZES`, that is a second operand.

    Its type is then only the largest that the result can have.
    """

    call: SizedCall
    output: str

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.call.outputs[self.output], operands[0].dtype)

    def attributes(self) -> dict[str, object]:
        return {"output": self.output}

    def evaluate(self, *operands: Array) -> Array:
        padded, *counts = operands
        results = dict(zip([DATA_SIZES], counts, strict=False))
        shape = self.call.signature.output_shapes(self.call.lengths, results)[self.output]
        return np.asarray(padded[tuple(map(slice, shape))])


def at_true_shapes(padded: Graph, call: SizedCall) -> Graph:
    """The graph of a call's variant, with inputs that it pads with zeros and outputs that it cuts.

    It is only for evaluating, since its inputs and outputs may be empty.
    """
    inputs, new = {}, dict[Node, Node]()
    for name, size in padded.sizes.items():
        x = padded.inputs[name]
        new[x] = Builder(name).constant([value_of(size, call.lengths)], x.dtype)
    for name, shape in call.inputs.items():
        x = padded.inputs[name]
        inputs[name] = apply(name, Input(TensorType(shape, x.dtype)))
        if shape == x.shape:
            new[x] = inputs[name]
        elif inputs[name].size:
            after = tuple(room - length for room, length in zip(x.shape, shape, strict=True))
            new[x] = apply(name, Pad((0,) * x.rank, after, 0), inputs[name])
        else:
            new[x] = Builder(name).constant(np.zeros(x.shape), x.dtype)
    for node in padded.nodes:
        if node not in new:
            new[node] = node.reading(tuple(new[x] for x in node.inputs))
    counts = [new[padded.outputs[DATA_SIZES]]] if call.signature.data_nodes else []
    outputs = {
        name: apply(name, _TruePart(call, name), new[padded.outputs[name]], *counts)
        for name in call.outputs
    }
    return Graph(inputs, outputs)
