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


def as_rows(task: Task, inputs: list[View], output: Output) -> tuple[list[View], Output]:
    """Views all tensors as [plane, row, column]. The columns are the axes that are reduced.

    A plane's rows are the axes after those, so they lie side by side in memory.
    """
    assert isinstance(task.op, Rowwise)
    axes = task.op.axes
    split, order = (axes[0], len(axes), len(output.shape) - 1 - axes[-1]), (0, 2, 1)
    views = [view.broadcast(output.shape).grouped(*split).transposed(order) for view in inputs]
    return views, output.grouped(*split).transposed(order)


class Row:
    """One row of a row-wise operator. A value is known by its position, as in a step.

    With `abreast`, it is so many neighbouring rows, each in one lane of every value.
    """

    def __init__(
        self, task: Task, inputs: list[View], plane: Index, row: Index, abreast: int = 0
    ) -> None:
        assert isinstance(task.op, Rowwise)
        self.steps = dict(enumerate(task.op.steps, start=len(inputs)))
        self.types = infer_steps(task.op.steps, task.operands)
        self.length, self.last = inputs[0].shape[2], max(self.steps)
        self.totals: dict[int, Value] = {}  # of the reductions so far
        self.kept: dict[int, Value] = {}  # pointers to rows that an earlier pass computed
        self._inputs, self._row, self._abreast = inputs, (plane, row), abreast
        self._varies = [any(x.shape[axis] > 1 for axis in task.op.axes) for x in self.types]

    def reductions(self) -> Iterator[tuple[int, Reduce, int]]:
        """Each reduction as (its position, its operator, the position of its operand)."""
        for position, step in self.steps.items():
            if isinstance(step.op, Reduce) and isinstance(source := step.arguments[0], int):
                yield position, step.op, source

    def kept_at(self, kept: Value, column: Index) -> Value:
        """The address of a column in the memory for a value that is kept between passes."""
        return kept + column * max(1, self._abreast)

    def value(self, position: int, column: Index, lanes: int) -> Value:
        return self._value(position, column, lanes, {})

    def _value(self, position: int, column: Index, lanes: int, known: dict[int, Value]) -> Value:
        if position not in known:
            own = lanes if self._abreast or self._varies[position] else 1
            known[position] = self._computed(position, column, own, known)
        return known[position]

    def _computed(self, position: int, column: Index, lanes: int, known: dict[int, Value]) -> Value:
        if position in self.totals:
            return self.totals[position]
        if position in self.kept:
            return self._inputs[0].builder.load(self.kept_at(self.kept[position], column), lanes)
        if position not in self.steps:
            index = (*self._row, column if self._varies[position] else 0)
            return self._inputs[position].load(index, lanes, along=1 if self._abreast else 2)
        step = self.steps[position]
        assert isinstance(step.op, Elementwise)
        arguments = step.arguments_from(
            lambda at: self._value(at, column, lanes, known), primitives.literal
        )
        return primitives.apply(step.op, [ir.splat(x, lanes) for x in arguments])
