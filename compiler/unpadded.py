"""Wraps a variant's padded graph as one that takes and gives the true shapes of a single call."""

import numpy as np

from tilewright.compiler.dispatch import SizedCall
from tilewright.graph.builder import Builder
from tilewright.graph.model import Graph, Node, apply
from tilewright.graph.ops.basic import Input, Pad, Slice
from tilewright.graph.sizes import value_of
from tilewright.graph.tensor import TensorType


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
        if inputs[name].size:
            after = tuple(room - length for room, length in zip(x.shape, shape, strict=True))
            new[x] = (
                apply(name, Pad((0,) * x.rank, after, 0), inputs[name]) if x.rank else inputs[name]
            )
        else:
            new[x] = Builder(name).constant(np.zeros(x.shape), x.dtype)
    for node in padded.nodes:
        if node not in new:
            new[node] = node.reading(tuple(new[x] for x in node.inputs))
    outputs = {
        name: apply(
            name, Slice((0,) * len(shape), (1,) * len(shape), shape), new[padded.outputs[name]]
        )
        for name, shape in call.outputs.items()
    }
    return Graph(inputs, outputs)
