"""Loops and branches as the builder makes them: the reference and the kernels against NumPy."""

import numpy as np
import pytest

from support import in_process
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.assemble import Assembler
from tilewright.compiler.workload import Workload
from tilewright.graph.builder import Builder
from tilewright.graph.control_flow import BlockBuilder, branch, scan
from tilewright.graph.frontends.load import LoadedModel
from tilewright.graph.model import Graph
from tilewright.graph.ops.basic import Input, Reshape
from tilewright.graph.ops.layers import Dense
from tilewright.graph.tensor import TensorType
from tilewright.graph.unrolling import unrolled

g = Builder("layer")
X = np.random.default_rng(0).normal(size=(5, 2, 20)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(20, 20)).astype(np.float32) / 4


def zeros():
    return g.constant(np.zeros((2, 20), np.float32))


def fibonacci(x, n):
    """One next value is a carried one, and the other overwrites what that is copied from."""
    lasts, ys = scan(
        g, lambda s, r: ([s[1], g.math("add", *s)], [s[0]]), [row(x, 0), row(x, 1)], [x]
    )
    return [*lasts, *ys]


def fibonacci_in_numpy(x, n):
    terms = [x[0], x[1]]
    for _ in x:
        terms.append(terms[-1] + terms[-2])
    return [*terms[-2:], np.stack(terms[:-2])]


def swap(x, n):
    return scan(g, lambda s, r: (s[::-1], []), [row(x, 0), row(x, 1)], [x])[0]


def product(x, n):
    """The kernel that gives the next value reads all of the carried one."""

    def step(states, rows):
        y = g.math("add", g.apply(Dense(), states[0], g.constant(W)), rows[0])
        return [y, y], [y]

    lasts, ys = scan(g, step, [zeros(), zeros()], [x], backwards=True)
    return [*lasts, *ys]


def product_in_numpy(x, n):
    ys = [np.zeros((2, 20), np.float32)]
    for own in x[::-1]:
        ys.append(ys[-1] @ W + own)
    return [ys[-1], ys[-1], np.stack(ys[:0:-1])]


def nested(x, n):
    """Adds the sum of all rows in even iterations, and doubles in odd ones."""

    def summed(values):
        total, rows = values
        return scan(g, lambda s, r: ([g.math("add", s[0], r[0])], []), [total], [rows])[0]

    firsts = [g.constant(0, "int64"), g.math("neg", row(x, 0))]
    block = BlockBuilder(g, condition=g.math("less", firsts[0], n))
    (n, x), (i, total) = map(block.capture, (n, x)), map(block.carry, firsts)
    is_even = g.math("equal", g.math("and", i, 1), 0)
    (total,) = branch(g, is_even, summed, lambda v: [g.math("mul", v[0], 2)], [total, x])
    i = g.math("add", i, 1)
    return block.close([i, total], (), g.math("less", i, n), limit=10)[0]


def nested_in_numpy(x, n):
    total = -x[0]
    for i in range(n):
        total = total * 2 if i % 2 else total + x.sum(0)
    return [np.maximum(n, 0), total]


def guarded_gather(x, n):
    """The index is out of range only where its branch does not run."""
    is_inside = g.math("and", g.math("less", n, 5), g.math("less", -1, n))
    return branch(g, is_inside, lambda v: [g.gather(*v, 0)], lambda v: [zeros()], [x, n])


def row(x, at):
    return g.gather(x, g.constant(at, "int64"), 0)


def graph_of(build):
    x, n = (g.apply(Input(TensorType(*own))) for own in [(X.shape, "float32"), ((), "int64")])
    return Graph({"x": x, "n": n}, {f"y{at}": y for at, y in enumerate(build(x, n))})


def workload_of(graph, level=3):
    return Workload.of(LoadedModel("blocks", "", graph), level, make_target())


@pytest.mark.parametrize(
    ("build", "in_numpy"),
    [
        (fibonacci, fibonacci_in_numpy),
        (swap, lambda x, n: [x[1], x[0]]),
        (product, product_in_numpy),
        (nested, nested_in_numpy),
        (guarded_gather, lambda x, n: [x[n] if 0 <= n < 5 else 0 * x[0]]),
    ],
)
@pytest.mark.parametrize("level", [0, 3])
def test_blocks_compute_what_python_does(build, in_numpy, level):
    graph = graph_of(build)
    workload = workload_of(graph, level)
    with in_process.loaded(workload) as call:
        for n in (-9, 0, 1, 4, 10):
            feeds = {"x": X, "n": np.int64(n)}
            references = [own.evaluate(feeds) for own in (graph, unrolled(graph), workload.graph)]
            for results in (call(feeds), *(own.values() for own in references)):
                for got, want in zip(results, in_numpy(X, n), strict=True):
                    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def test_a_loop_fails_past_its_limit():
    graph, feeds = graph_of(nested), {"x": X, "n": np.int64(11)}
    with pytest.raises(Exception, match="does not end within its limit"):
        graph.evaluate(feeds)
    with pytest.raises(AssertionError):
        in_process.run(workload_of(graph), feeds)


def test_a_sum_is_written_over_its_carried_value():
    def total(x, n):
        return scan(g, lambda s, r: ([g.math("add", s[0], r[0])], []), [zeros()], [x])[0]

    steps = Assembler(workload_of(graph_of(total), 0), make_target()).steps
    assert sum(isinstance(step.op, Reshape) for step in steps) == 1  # the copy of its first value


def test_a_task_counts_once_for_each_iteration():
    assert list(workload_of(graph_of(product)).tasks.values()) == [len(X)]
