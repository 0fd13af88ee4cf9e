"""Finds how often a WHILE runs, where its condition depends only on counters."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.model import Node, in_order
from tilewright.graph.ops.basic import Reshape
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.tensor import Array

TRIED_COUNTS = (1 << 10, 1 << 20)  # a longer loop counts as unknown, and so has the loop limit


@dataclass(frozen=True)
class LoopCounter:
    """An integer that starts at a constant, and grows by a constant in each iteration of a loop."""

    first: int
    step: int

    def after(self, g: Builder, iterations: Node, like: Node) -> Node:
        """Its value after so many iterations, with the type and the shape of `like`."""
        x = iterations if self.step == 1 else g.math("mul", iterations, self.step)
        x = g.math("add", x, self.first) if self.first else x
        return g.reshape(g.cast(x, like.dtype), like.shape)


def trip_count(condition: Node, counters: Mapping[Node, LoopCounter]) -> int | None:
    """The first iteration in which a condition on these nodes is false, if that can be told."""
    nodes = in_order([condition])
    if not all(x.size == 1 and _can_follow(x, counters) for x in nodes):
        return None
    for count in TRIED_COUNTS:
        values: dict[Node, Array] = {}  # in all iterations at once
        for x in nodes:
            operands = [values[own] for own in x.inputs]
            if own := counters.get(x):
                values[x] = (own.first + own.step * np.arange(count)).astype(x.dtype)
            else:
                values[x] = operands[0] if isinstance(x.op, Reshape) else x.op.evaluate(*operands)
            values[x] = values[x].ravel()
        if not values[condition].all():
            return int(values[condition].argmin())
    return None


def _can_follow(x: Node, counters: Mapping[Node, LoopCounter]) -> bool:
    return x in counters or x.value is not None or isinstance(x.op, Elementwise | Reshape)
