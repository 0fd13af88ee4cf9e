"""Evaluates the steps of a row-wise operator on one row, pass by pass."""

from collections.abc import Iterator

from tilewright.codegen import ir
from tilewright.codegen.elementwise import primitives
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.basic import Reduce
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.rowwise import Rowwise
from tilewright.graph.ops.steps import infer_steps
from tilewright.graph.task import Task


def as_rows(inputs: list[View], output: Output) -> tuple[list[View], Output]:
    """Views all tensors as [row, column], with the last axis as the columns."""
    split = (len(output.shape) - 1, 1)
    return [view.broadcast(output.shape).grouped(*split) for view in inputs], output.grouped(*split)


class Row:
    """One row of a row-wise operator. A value is known by its position, as in a step."""

    def __init__(self, task: Task, inputs: list[View], row: Index) -> None:
        assert isinstance(task.op, Rowwise)
        self.steps = dict(enumerate(task.op.steps, start=len(inputs)))
        self.types = infer_steps(task.op.steps, task.operands)
        self.length, self.last = task.result.shape[-1], max(self.steps)
        self.totals: dict[int, Value] = {}  # of the reductions so far
        self.kept: dict[int, Value] = {}  # pointers to rows that an earlier pass computed
        self._inputs, self._row = inputs, row

    def reductions(self) -> Iterator[tuple[int, Reduce, int]]:
        """Each reduction as (its position, its operator, the position of its operand)."""
        for position, step in self.steps.items():
            if isinstance(step.op, Reduce) and isinstance(source := step.arguments[0], int):
                yield position, step.op, source

    def value(self, position: int, column: Index, lanes: int) -> Value:
        return self._value(position, column, lanes, {})

    def _value(self, position: int, column: Index, lanes: int, known: dict[int, Value]) -> Value:
        if position not in known:
            own = lanes if self.types[position].shape[-1] > 1 else 1
            known[position] = self._computed(position, column, own, known)
        return known[position]

    def _computed(self, position: int, column: Index, lanes: int, known: dict[int, Value]) -> Value:
        if position in self.totals:
            return self.totals[position]
        if position in self.kept:
            return self._inputs[0].builder.load(self.kept[position] + column, lanes)
        if position not in self.steps:
            same = self.types[position].shape[-1] == 1
            return self._inputs[position].load((self._row, 0 if same else column), lanes)
        step = self.steps[position]
        assert isinstance(step.op, Elementwise)
        arguments = step.arguments_from(
            lambda at: self._value(at, column, lanes, known), primitives.literal
        )
        return primitives.apply(step.op, [ir.splat(x, lanes) for x in arguments])
