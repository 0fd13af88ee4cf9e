"""TFLite models with WHILE and IF, in the forms that TensorFlow's converter writes."""

import numpy as np

from support.lite import Lite

STEPS, BATCH, UNITS = 6, 2, 8
FIRST_TOTAL = np.float32([1, 2, 3])


def function(m, like, build):
    """Adds a subgraph on arguments like the tensors `like`. `build` gives its results."""
    inner = m.subgraph()
    for at in like:
        own = m.graph.tensors[at]
        inner.graph.inputs.append(inner.tensor(m.dtypes[at], own.shape, grid=m.grid(at)))
    inner.returning(*build(inner, *inner.graph.inputs))
    return inner.index


def like(m, operator, models, *operands, **options):
    """A call whose results have the types and shapes of other tensors."""
    getattr(m, operator)(*operands, count=0, **options)
    made = [m.tensor(m.dtypes[at], m.graph.tensors[at].shape, grid=m.grid(at)) for at in models]
    m.graph.operators[-1].outputs = made
    return made


def repeated(m, firsts, condition, body):
    indices = {"cond_subgraph_index": function(m, firsts, lambda *x: [condition(*x)])}
    indices["body_subgraph_index"] = function(m, firsts, body)
    return like(m, "WHILE", firsts, *firsts, **indices)


def number(m, value):
    return m.tensor("int32", [], np.int32(value))


def joined(s, rows, row, index):
    """The rows before an index, a new one, and those behind it."""
    size = s.CONCATENATION(s.RESHAPE(index, [1]), [-1, -1])
    start = s.CONCATENATION(s.RESHAPE(s.ADD(index, 1), [1]), [0, 0])
    before, after = (
        s.SLICE(rows, [0, 0, 0], size, grid=rows),
        s.SLICE(rows, start, [-1] * 3, grid=rows),
    )
    return s.CONCATENATION(before, row, after, grid=rows)


def updated(s, rows, row, index):
    s.graph.tensors[row].shape = [1, BATCH, UNITS]
    return s.DYNAMIC_UPDATE_SLICE(rows, row, s.PACK(index, 0, 0, values_count=3), grid=rows)


def recurrent(write=joined, dtype="float32", weights=None, first=0, count=None):
    """A simple RNN. With a `count`, that is an input which gives the end of the loop."""
    m, grid = Lite(dtype), (0.02, 3)
    end = number(m, STEPS) if count is None else m.input(values=count, dtype="int32")
    rows, h = m.constant(STEPS, BATCH, UNITS, grid=grid), m.input(BATCH, UNITS, grid=grid)

    def body(s, time, end, rows, h, x):
        given = s.FULLY_CONNECTED(
            s.GATHER(x, time, grid=x), s.weights(UNITS, 5, dtype=weights), None
        )
        total = s.FULLY_CONNECTED(h, s.weights(UNITS, UNITS, dtype=weights), None)
        h = s.ADD(given, total, fused_activation_function=2, grid=h)
        row = s.RESHAPE(h, [1, BATCH, UNITS], grid=h)
        return s.ADD(time, 1), end, write(s, rows, row, time), h, x

    firsts = [number(m, first), end, rows, h, m.input(STEPS, BATCH, 5)]
    time, _, rows, h, _ = repeated(m, firsts, lambda s, t, n, *_: s.LESS(t, n, dtype="bool"), body)
    return m.returning(rows, h, time)


def with_variables():
    """A branch that may add to one variable, and a loop on the data that counts in another."""
    m = Lite()
    start = m.subgraph()
    start.assign("total", start.tensor("float32", [3], FIRST_TOTAL))
    start.assign("count", number(start, 5))
    m.CALL_ONCE(dtype="float32", count=0, init_subgraph_index=start.index)
    x, total = m.input(3), m.variable("total")

    def then(s, total, x):
        s.ASSIGN_VARIABLE(total, s.ADD(x, s.READ_VARIABLE(total, dtype="float32")), count=0)
        return [s.MUL(s.read("total"), 2.0)]

    branches = {
        "then_subgraph_index": function(m, [total, x], then),
        "else_subgraph_index": function(m, [total, x], lambda s, _, x: [s.SUB(x, s.read("total"))]),
    }
    (y,) = like(m, "IF", [x], m.LESS(m.SUM(x, [0]), 0.0, dtype="bool"), total, x, **branches)

    def body(s, y):
        s.assign("count", s.ADD(s.read("count", "int32"), 1))
        return [s.ADD(s.ABS(y), s.ABS(y))]

    (y,) = repeated(m, [y], lambda s, y: s.LESS(s.SUM(y, [0]), 100.0, dtype="bool"), body)
    return m.returning(y, m.read("count", "int32"))
