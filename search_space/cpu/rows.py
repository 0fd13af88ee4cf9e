"""The kernel of a row-wise operator: a pass over the row for each reduction, and one to store."""

from tilewright.codegen import functions, ir
from tilewright.codegen.builder import KernelBuilder
from tilewright.codegen.ir import Index, Value
from tilewright.codegen.view import Output, View
from tilewright.graph.elementwise import Elementwise
from tilewright.graph.ops import Reduce
from tilewright.graph.rowwise import Rowwise
from tilewright.graph.task import Task
from tilewright.search_space.cpu.reducing import reducer
from tilewright.search_space.cpu.tiling import sweep, widths

CHAINS = 2  # vectors side by side


def emit_rowwise(
    b: KernelBuilder, task: Task, inputs: list[View], output: Output, lanes: int
) -> None:
    split = (len(output.shape) - 1, 1)
    inputs = [view.broadcast(output.shape).grouped(*split) for view in inputs]
    output, width = output.grouped(*split), lanes * CHAINS
    rows, length = output.shape
    for at, _, _ in sweep(b, rows, 1, 1, cost=4 * length):
        row = _Row(b, task, inputs, at, length)
        for position, step in row.steps.items():
            if isinstance(step.op, Reduce):
                row.reduce(position, step.op, step.arguments[0], width)
        for column, count in b.spans(length, width):
            output.store((at, column), row.value(max(row.steps), column, count, {}))


class _Row:
    """Values are known by their position, as in a step's arguments."""

    def __init__(
        self, b: KernelBuilder, task: Task, inputs: list[View], row: Index, length: int
    ) -> None:
        assert isinstance(task.op, Rowwise)
        self.steps = dict(enumerate(task.op.steps, start=len(inputs)))
        self._b, self._inputs, self._row, self._length = b, inputs, row, length
        self._types = task.op.types(*task.operands)
        self._totals: dict[int, Value] = {}
        self._kept: dict[int, Value] = {}  # pointers to rows that an earlier pass computed

    def value(self, position: int, column: Index, lanes: int, known: dict[int, Value]) -> Value:
        """`known` has what this span has computed so far."""
        if position not in known:
            own = lanes if self._types[position].shape[-1] > 1 else 1
            known[position] = self._computed(position, column, own, known)
        return known[position]

    def _computed(self, position: int, column: Index, lanes: int, known: dict[int, Value]) -> Value:
        if position in self._totals:
            return self._totals[position]
        if position in self._kept:
            return self._b.load(self._kept[position] + column, lanes)
        if position not in self.steps:
            same = self._types[position].shape[-1] == 1
            return self._inputs[position].load((self._row, 0 if same else column), lanes)
        step = self.steps[position]
        assert isinstance(step.op, Elementwise)
        arguments = [self.value(a, column, lanes, known) for a in step.arguments]
        return functions.apply(step.op, [ir.splat(x, lanes) for x in arguments])

    def reduce(self, position: int, op: Reduce, source: int, width: int) -> None:
        b, dtype, length = self._b, self._types[source].dtype, self._length
        combine, start = reducer(op.function, dtype)
        sums = {
            count: b.variable(ir.constant(start, ir.Type(dtype, count)))
            for count in dict.fromkeys(widths(length, width))
        }
        # Softmax needs its exponentials again, and they are slower to compute than to load.
        again = any(source in s.arguments for at, s in self.steps.items() if at != position)
        kept = b.local(dtype, length) if again and source in self.steps else None
        for column, count in b.spans(length, width):
            value = self.value(source, column, count, {})
            sums[count].set(combine(sums[count].get(), value))
            if kept is not None:
                b.store(kept + column, value)
        first, *rest = (functions.across_lanes(combine, own.get()) for own in sums.values())
        total = combine(first, rest[0]) if rest else first
        self._totals[position] = total / length if op.function == "mean" else total
        if kept is not None:
            self._kept[position] = kept
