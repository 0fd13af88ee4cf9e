"""The kernel of a row-wise operator: a pass over the row for each reduction, and one to store."""

from tilewright.codegen import ir
from tilewright.codegen.elementwise import primitives
from tilewright.codegen.ir import Value
from tilewright.codegen.ir.builder import KernelBuilder
from tilewright.codegen.view import Output, View
from tilewright.graph.ops.basic import Reduce
from tilewright.graph.task import Task
from tilewright.search_space.cpu.tiling import sweep, widths
from tilewright.search_space.elements import finished, reducer
from tilewright.search_space.row import Row, as_rows

CHAINS = 2  # vectors side by side


def emit_rowwise(
    b: KernelBuilder, task: Task, inputs: list[View], output: Output, lanes: int
) -> None:
    inputs, output = as_rows(inputs, output)
    (rows, length), width = output.shape, lanes * CHAINS
    for at, _, _ in sweep(b, rows, 1, 1, cost=4 * length):
        row = Row(task, inputs, at)
        for position, op, source in row.reductions():
            row.totals[position] = _total(b, row, position, op, source, width)
        for column, count in b.spans(length, width):
            output.store((at, column), row.value(row.last, column, count))


def _total(b: KernelBuilder, row: Row, position: int, op: Reduce, source: int, width: int) -> Value:
    dtype, length = row.types[source].dtype, row.length
    combine, start = reducer(op.function, dtype)
    sums = {
        count: b.variable(ir.constant(start, ir.Type(dtype, count)))
        for count in dict.fromkeys(widths(length, width))
    }
    # Softmax needs its exponentials again, and they are slower to compute than to load.
    again = any(source in s.arguments for at, s in row.steps.items() if at != position)
    kept = b.local(dtype, length) if again and source in row.steps else None
    for column, count in b.spans(length, width):
        value = row.value(source, column, count)
        sums[count].set(combine(sums[count].get(), value))
        if kept is not None:
            b.store(kept + column, value)
    first, *rest = (primitives.across_lanes(combine, own.get()) for own in sums.values())
    total = combine(first, rest[0]) if rest else first
    if kept is not None:
        row.kept[source] = kept
    return finished(op, total, length)
