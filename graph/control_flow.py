"""Builds loops and branches, whose bodies are Python functions from nodes to nodes.

A body gets what it reads from outside as arguments. It may also read constants, and anything else
that it reads directly is computed once, before the block and whether or not that runs.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tilewright.graph.builder import Builder, is_known
from tilewright.graph.model import Node, unreshaped
from tilewright.graph.ops.control import ENDLESS, Begin, Captured, Carried, Collect, End, Final
from tilewright.graph.ops.padded import COUNT, ComputedSize, SizeInput
from tilewright.graph.tensor import replaced, require, require_condition

Nodes = Sequence[Node]


class BlockBuilder:
    """A block under construction. It runs while its condition holds, and at most `count` times."""

    def __init__(self, g: Builder, count: Node | int = ENDLESS, condition: Node | None = None):
        self.g = g
        self.count = self._one(g.constant(count, COUNT.dtype) if isinstance(count, int) else count)
        self.index = g.apply(Begin(), self.count, self._one(condition))  # int64[1]
        # Values that must be computed even if nothing reads them. `close` leaves their finals here.
        self.checks: list[Node] = []
        self._carried: list[Node] = []
        self._captured: dict[Node, Node] = {}

    @property
    def is_guarded(self) -> bool:
        """Whether a condition that is computed at run time decides if it runs."""
        return self.index.inputs[1].value is None

    @property
    def repeats(self) -> bool:
        return self.count.value is None or self.count.value.item() > 1

    def bind(self, x: Node) -> Node:
        """Any value as one that lies in the block, so that whatever reads it does too."""
        return self.g.apply(Captured(), x, self.index)

    def capture(self, x: Node) -> Node:
        """A value from outside as the body reads it. Constants and sizes stay what they are."""
        if x not in self._captured:
            is_size = isinstance(unreshaped(x).op, SizeInput | ComputedSize)
            is_fixed = is_size or not x.size or is_known(x)
            self._captured[x] = x if is_fixed else self.bind(x)
        return self._captured[x]

    def carry(self, first: Node) -> Node:
        """A value that each iteration hands to the next."""
        self._carried.append(self.g.apply(Carried(), first, self.index))
        return self._carried[-1]

    def position(self, backwards: bool) -> Node:
        """The index, or with `backwards` one that falls to zero."""
        g = self.g
        if not backwards:
            return self.index
        return g.math("sub", g.folded(g.math("sub", self.count, 1)), self.index)

    def row(self, x: Node, position: Node, axis: int = 0) -> Node:
        """The part of a tensor from outside at a position on an axis, without that axis."""
        if not x.shape[axis]:  # so the block does not run
            return self.g.constant(np.zeros(replaced(x.shape, axis), x.dtype))
        row = self.g.gather(self.capture(x), position, axis)
        return self.g.reshape(row, replaced(x.shape, axis))

    def collect(self, x: Node, position: Node, rows: int, axis: int = 0) -> Node:
        """Stacks a value of each iteration along a new axis. Pass the result to `close`."""
        row = self.g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
        return self.g.apply(Collect(axis, rows), row, position, self.count)

    def close(
        self, nexts: Nodes, results: Nodes = (), condition: Node | None = None, limit: int = ENDLESS
    ) -> tuple[list[Node], list[Node]]:
        """Ends the body. Returns the carried values and the `results` as they are after the block.

        `nexts` are the next values of the carried ones, and `condition` is for the next iteration.
        A run fails if the block would start more than `limit` iterations.
        """
        require(len(nexts) == len(self._carried), "its body carries other values than it is given")
        pairs = list(zip(self._carried, nexts, strict=True))
        for x, y in pairs:
            same = (x.shape, x.dtype) == (y.shape, y.dtype)
            require(same, f"an iteration turns a carried value of {x.operand} into {y.operand}")
        kept = [x for pair in pairs for x in pair if x.size]
        inner = [x for x in dict.fromkeys((*results, *self.checks)) if x.size and not is_known(x)]
        operands = (self.index, self._one(condition), *kept, *inner)
        end = self.g.apply(End(len(kept) // 2, limit), *operands)
        finals = {x: self.g.apply(Final(), x, end) for x in (*kept[::2], *inner)}
        self.checks[:] = [finals[x] for x in self.checks]
        return [finals.get(x, x) for x in self._carried], [finals.get(x, x) for x in results]

    def _one(self, x: Node | None) -> Node:
        """A count or a condition, as a constant if it is known. One that is left out is true."""
        if x is None:
            return self.g.constant([True])
        require(x.size == 1, f"its count or condition has the shape {list(x.shape)}")
        return self.g.reshape(self.g.constant(self.g.known(x, "")) if is_known(x) else x, (1,))


def branch(
    g: Builder,
    condition: Node,
    then: Callable[[Nodes], Nodes],
    otherwise: Callable[[Nodes], Nodes],
    operands: Nodes,
) -> list[Node]:
    """The results of one of two functions of the operands. Only that one runs."""
    require_condition(condition.operand)
    if is_known(condition):
        return list((then if g.known(condition, "a condition").item() else otherwise)(operands))

    def guarded(guard: Node, body: Callable[[Nodes], Nodes]) -> list[Node]:
        block = BlockBuilder(g, 1, guard)
        return block.close((), body(list(map(block.capture, operands))))[1]

    firsts, seconds = guarded(condition, then), guarded(negated(g, condition), otherwise)
    require(len(firsts) == len(seconds), "its branches have different numbers of results")
    return [either(g, condition, *pair) for pair in zip(firsts, seconds, strict=True)]


def negated(g: Builder, condition: Node) -> Node:
    return g.math("xor", condition, g.constant(True))


def either(g: Builder, condition: Node, first: Node, second: Node) -> Node:
    """The first value if a single condition holds, and else the second."""
    require(
        (first.shape, first.dtype) == (second.shape, second.dtype),
        f"one branch gives {first.operand} and the other {second.operand}",
    )
    if first is second or not first.size:
        return first
    wide = "float32" if "float" in first.dtype and first.operand.itemsize < 4 else first.dtype
    chosen = g.math("where", g.reshape(condition, ()), g.cast(first, wide), g.cast(second, wide))
    return g.cast(chosen, first.dtype)


def scan(
    g: Builder,
    step: Callable[[Nodes, Nodes], tuple[Nodes, Nodes]],
    firsts: Nodes,
    sequences: Nodes,
    backwards: bool = False,
) -> tuple[list[Node], list[Node]]:
    """Runs `step` along the first axis of some sequences, with states that start as `firsts`.

    It takes the states and a row of each sequence, and gives the next states and some outputs.
    Returns the last states, and each output's sequence.
    """
    steps = sequences[0].shape[0]
    require(all(x.shape[0] == steps for x in sequences), "its sequences differ in length")
    block = BlockBuilder(g, steps)
    position = block.position(backwards)
    rows = [block.row(x, position) for x in sequences]
    nexts, outputs = step(list(map(block.carry, firsts)), rows)
    return block.close(nexts, [block.collect(y, position, steps) for y in outputs])
