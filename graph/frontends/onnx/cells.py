"""The cells of an RNN, a GRU and an LSTM, and their unrolling over time.

A cell's step maps the states to the next ones, of which the first is the output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.graph.frontends.onnx.activations import clip
from tilewright.graph.frontends.onnx.converter import Scope
from tilewright.graph.frontends.onnx.layers import matmul
from tilewright.graph.model import Node
from tilewright.graph.tensor import Unsupported

MOST_STEPS = 1024


@dataclass(frozen=True)
class Gates:
    """The operands of one direction of a recurrent layer. Gate weights are [inputs, units]."""

    g: Scope
    from_input: Sequence[Node]  # [time, batch, units], with the bias, for all steps at once
    weights: Sequence[Node]
    biases: Sequence[Node]  # of the recurrent part
    activations: Sequence[Callable[[Node], Node]]
    reset_last: bool = False  # a GRU resets after its product, and not before
    peepholes: Sequence[Node] = ()
    clip: float | None = None  # of what goes into an activation
    cell_clip: float | None = None  # of an LSTM's cell

    @cached_property
    def _sequences(self) -> list[Node]:
        return [replace(x, layout="TN") for x in self.from_input]

    def given(self, gate: int, time: int) -> Node:
        # Unlike a slice's start, an index is no part of the kernel.
        return self.g.gather(self._sequences[gate], self.g.constant(time, "int64"), 0)

    def recalled(self, gate: int, h: Node) -> Node:
        return self.g.math("add", matmul(self.g, h, self.weights[gate]), self.biases[gate])

    def total(self, gate: int, time: int, h: Node) -> Node:
        total = self.g.math("add", self.recalled(gate, h), self.given(gate, time))
        return replace(total, layout="N")

    def activated(self, which: int, x: Node, clipped: bool = True) -> Node:
        if clipped and self.clip is not None:
            x = clip(self.g, x, min=-self.clip, max=self.clip)
        return self.activations[which](x)


def _rnn(gates: Gates, time: int, states: Sequence[Node]) -> list[Node]:
    return [gates.activated(0, gates.total(0, time, states[0]))]


def _gru(gates: Gates, time: int, states: Sequence[Node]) -> list[Node]:
    g, (h,) = gates.g, states
    keep, reset = (gates.activated(0, gates.total(gate, time, h)) for gate in (0, 1))
    if gates.reset_last:
        new = g.math("add", g.math("mul", gates.recalled(2, h), reset), gates.given(2, time))
    else:
        new = gates.total(2, time, g.math("mul", reset, h))
    taken = g.math("mul", gates.activated(1, new), g.math("sub", 1, keep))
    return [g.math("add", taken, g.math("mul", keep, h))]


def _lstm(gates: Gates, time: int, states: Sequence[Node]) -> list[Node]:
    g, (h, c) = gates.g, states

    def opening(gate: int, cell: Node) -> Node:
        total = gates.total(gate, time, h)
        if gates.peepholes:
            total = g.math("add", total, g.math("mul", gates.peepholes[gate], cell))
        return gates.activated(0, total)

    # The gates are in the order: input, output, forget, cell.
    taken = g.math("mul", opening(0, c), gates.activated(1, gates.total(3, time, h)))
    c = g.math("add", g.math("mul", opening(2, c), c), taken)
    c = clip(g, c, min=-gates.cell_clip, max=gates.cell_clip) if gates.cell_clip else c
    return [g.math("mul", opening(1, c), gates.activated(2, c, clipped=False)), c]


@dataclass(frozen=True)
class Cell:
    """A kind of recurrent cell: its step function, and its numbers of gates and states."""

    step: Callable[[Gates, int, Sequence[Node]], list[Node]]
    gates: int
    states: int
    activations: tuple[str, ...]  # by default


RNN = Cell(_rnn, 1, 1, ("Tanh",))
GRU = Cell(_gru, 3, 1, ("Sigmoid", "Tanh"))
LSTM = Cell(_lstm, 4, 2, ("Sigmoid", "Tanh", "Tanh"))


def unrolled(
    cell: Cell, gates: Gates, times: range, states: list[Node], lengths: Node | None = None
) -> list[Node]:
    """Unrolls a cell over `times`. Returns the outputs of all steps, then the last states.

    Past its length, a sequence keeps its states and outputs zeros.
    """
    if len(times) > MOST_STEPS:
        raise Unsupported(f"more than {MOST_STEPS:,} steps")
    g, outputs = gates.g, {}
    for time in times:
        new = cell.step(gates, time, states)
        outputs[time] = new[0]
        if lengths:
            running = g.math("less", time, lengths)
            outputs[time] = g.math("where", running, new[0], 0)
            new = [g.math("where", running, *pair) for pair in zip(new, states, strict=True)]
        states = new
    if lengths:  # as in ONNX Runtime, an empty sequence ends with zeros
        states = [g.math("where", g.math("less", 0, lengths), state, 0) for state in states]
    every = g.concat([outputs[time] for time in sorted(outputs)], 0)
    lasts = [g.with_rank(state, 3) for state in states]
    return [g.reshape(every, (len(times), 1, *states[0].shape)), *lasts]
