"""The cells of an RNN, a GRU and an LSTM, and their loop over time.

A cell's step maps the states to the next ones, of which the first is the output. The weights of all
gates stand side by side, so a layer has one product for its inputs, and mostly one for each step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilewright.graph.control_flow import BlockBuilder
from tilewright.graph.frontends.onnx.activations import clip
from tilewright.graph.frontends.onnx.converter import Scope
from tilewright.graph.frontends.onnx.layers import matmul
from tilewright.graph.model import Node
from tilewright.graph.tensor import Shape, require

Product = Callable[[Scope, Node, Node], Node]  # of data and weights


@dataclass(frozen=True)
class Gates:
    """The operands of one direction of a recurrent layer. Weights are [inputs, gates * units]."""

    g: Scope
    input_weights: Node
    input_bias: Node
    weights: Node  # of the recurrent part
    bias: Node | None
    activations: Sequence[Callable[[Node], Node]]
    order: Shape = (0, 1, 2, 3)  # where each of the cell's gates lies among the columns
    reset_last: bool = False  # a GRU resets after its product, and not before
    peepholes: Sequence[Node] = ()
    clip: float | None = None  # of what goes into an activation
    cell_clip: float | None = None  # of an LSTM's cell
    products: tuple[Product, Product] = (matmul, matmul)  # of the input, and of the recurrent part

    def given(self, x: Node) -> Node:
        """The input's share of the gates, for all steps at once, with the biases that can join."""
        g, bias = self.g, self.input_bias
        if self.bias and not self.reset_last:
            bias = g.folded(g.math("add", bias, self.bias))
        return replace(g.math("add", self.products[0](g, x, self.input_weights), bias), layout="TN")

    def total(self, given: Node, h: Node, weights: Node) -> Node:
        return replace(self.g.math("add", self.products[1](self.g, h, weights), given), layout="N")

    def part(self, x: Node, gate: int, count: int = 1) -> Node:
        """The columns of a gate, or of `count` neighbouring gates."""
        units, first = self.weights.shape[0], self.order[gate]
        return self.g.sliced(x, {x.rank - 1: range(first * units, (first + count) * units)})

    def activated(self, which: int, x: Node, clipped: bool = True) -> Node:
        if clipped and self.clip is not None:
            x = clip(self.g, x, min=-self.clip, max=self.clip)
        return self.activations[which](x)


def _rnn(gates: Gates, given: Node, states: Sequence[Node]) -> list[Node]:
    return [gates.activated(0, gates.total(given, states[0], gates.weights))]


def _gru(gates: Gates, given: Node, states: Sequence[Node]) -> list[Node]:
    g, part, (h,) = gates.g, gates.part, states
    # The gates are in the order: update, reset, new.
    if gates.reset_last:
        recalled = matmul(g, h, gates.weights)
        recalled = g.math("add", recalled, gates.bias) if gates.bias else recalled
        both = replace(g.math("add", part(recalled, 0, 2), part(given, 0, 2)), layout="N")
    else:
        both = gates.total(part(given, 0, 2), h, part(gates.weights, 0, 2))
    both = gates.activated(0, both)
    keep, reset = part(both, 0), part(both, 1)
    if gates.reset_last:
        new = g.math("add", g.math("mul", part(recalled, 2), reset), part(given, 2))
    else:
        new = gates.total(part(given, 2), g.math("mul", reset, h), part(gates.weights, 2))
    taken = g.math("mul", gates.activated(1, new), g.math("sub", 1, keep))
    return [g.math("add", taken, g.math("mul", keep, h))]


def _lstm(gates: Gates, given: Node, states: Sequence[Node]) -> list[Node]:
    g, (h, c) = gates.g, states
    totals = gates.total(given, h, gates.weights)

    def opening(gate: int, cell: Node) -> Node:
        total = gates.part(totals, gate)
        if gates.peepholes:
            total = g.math("add", total, g.math("mul", gates.peepholes[gate], cell))
        return gates.activated(0, total)

    # The gates are in the order: input, output, forget, cell.
    taken = g.math("mul", opening(0, c), gates.activated(1, gates.part(totals, 3)))
    c = g.math("add", g.math("mul", opening(2, c), c), taken)
    c = clip(g, c, min=-gates.cell_clip, max=gates.cell_clip) if gates.cell_clip else c
    return [g.math("mul", opening(1, c), gates.activated(2, c, clipped=False)), c]


@dataclass(frozen=True)
class Cell:
    """A kind of recurrent cell: its step function, and its numbers of gates and states."""

    step: Callable[[Gates, Node, Sequence[Node]], list[Node]]
    gates: int
    states: int
    activations: tuple[str, ...]  # by default


RNN = Cell(_rnn, 1, 1, ("Tanh",))
GRU = Cell(_gru, 3, 1, ("Sigmoid", "Tanh"))
LSTM = Cell(_lstm, 4, 2, ("Sigmoid", "Tanh", "Tanh"))


def over_time(
    cell: Cell,
    gates: Gates,
    x: Node,
    firsts: Sequence[Node],
    backwards: bool = False,
    lengths: Node | None = None,
) -> list[Node]:
    """Runs a cell over x of [time, batch, inputs]. Returns all outputs, then the last states.

    Past its length, a sequence keeps its states and outputs zeros.
    """
    g, steps, units = gates.g, x.shape[0], gates.weights.shape[0]
    require(gates.weights.shape[1] == cell.gates * units, f"its weights are not for {units} units")
    block = BlockBuilder(g, steps)
    time, states = block.position(backwards), list(map(block.carry, firsts))
    nexts = cell.step(gates, block.row(gates.given(x), time), states)
    output = nexts[0]
    if lengths:
        running = g.math("less", time, g.cast(lengths, "int64"))
        output = g.math("where", running, output, 0)
        nexts = [g.math("where", running, *pair) for pair in zip(nexts, states, strict=True)]
    lasts, (every,) = block.close(nexts, [block.collect(output, time, steps)])
    if lengths:  # as in ONNX Runtime, an empty sequence ends with zeros
        lasts = [g.math("where", g.math("less", 0, lengths), state, 0) for state in lasts]
    return [every, *lasts]
