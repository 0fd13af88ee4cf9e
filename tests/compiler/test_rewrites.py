"""What each optimisation level does to a graph, and that none changes the answers."""

import numpy as np
import pytest

from support.nets import Net, assert_same
from tilewright.compiler.memory import plan_memory
from tilewright.graph.frontends.load import load_model
from tilewright.graph.ops.basic import Reshape
from tilewright.graph.rewrites import optimise

SAME = {"pads": [1] * 4}


def kernels(net, folder, level=3):
    """Each kernel as its operator and tail, after checking that the rewritten graph is right."""
    graph = optimise(load_model(net.save(folder / "net.onnx")).graph, level)
    assert_same(graph.evaluate(net.feeds).values(), net.expected())
    return [
        "+".join(
            [
                getattr(n.op, "function", type(n.op).__name__),
                *(s.op.function for s in n.task.epilogue),
            ]
        )
        for n in graph.nodes
        if n.inputs and not isinstance(n.op, Reshape)
    ]


def normalised(n, x, channels):
    scale, bias, mean, spread = (n.weights(channels) for _ in range(4))
    return n.BatchNormalization(x, scale, bias, mean, np.abs(spread) + 0.1)


def test_each_level_adds_its_rewrites(tmp_path):
    n = Net()
    y = n.Conv(n.input(1, 3, 8, 8), n.weights(8, 3, 3, 3), n.weights(8))
    n.returning(n.GlobalAveragePool(n.Relu(normalised(n, y, 8))))
    assert "sqrt" in kernels(n, tmp_path, 0)
    assert kernels(n, tmp_path, 1) == ["Transpose", "Conv", "add", "mul", "add", "max", "mean"]
    assert kernels(n, tmp_path, 2) == ["Transpose", "Conv", "add", "max", "mean"]
    assert kernels(n, tmp_path, 3) == ["Conv+add+max", "mean"]


def test_batch_norm_folds_into_grouped_transposed_and_dense_layers(tmp_path):
    n = Net()
    y = normalised(n, n.ConvTranspose(n.input(1, 6, 1, 1), n.weights(6, 4, 1, 1), group=2), 8)
    n.returning(normalised(n, n.Gemm(n.Flatten(y), n.weights(8, 5), n.weights(5)), 5))
    assert kernels(n, tmp_path) == ["ConvTranspose+add", "Dense+add"]


def test_a_scale_is_not_folded_into_a_layer_that_others_read(tmp_path):
    n = Net()
    y = n.MatMul(n.input(4, 6), n.weights(6, 5))
    assert kernels(n.returning(n.Mul(y, n.weights(5)), y), tmp_path) == ["Dense", "mul"]


def test_a_tail_may_use_its_producer_twice(tmp_path):
    n = Net()
    x = n.input(4, 6)
    y = n.Gemm(x, n.weights(6, 6), n.weights(6))
    n.returning(n.Add(n.Mul(y, n.Sigmoid(y)), x))
    assert kernels(n, tmp_path) == ["Dense+add+sigmoid+mul+add"]


def test_a_tail_stops_where_a_value_escapes_or_grows(tmp_path):
    n = Net()
    y = n.Relu(n.MatMul(n.input(1, 6), n.weights(6, 6)))
    n.returning(n.Add(n.Add(y, n.MatMul(y, n.weights(6, 6))), n.input(3, 6)))
    assert kernels(n, tmp_path) == ["Dense+max", "Dense+add", "add"]


def test_rounding_by_a_large_number_is_not_folded_away(tmp_path):
    n = Net()
    y = n.Add(n.Add(n.MatMul(n.input(4, 6), n.weights(6, 5) * 9), 12582912.0), -12582912.0)
    assert kernels(n.returning(y), tmp_path) == ["Dense+add+add"]


def test_unused_nodes_and_float64_constants_do_no_harm(tmp_path):
    n = Net()
    x = n.input(3)
    n.Cos(x)
    assert kernels(n.returning(n.Mul(x, n.Cast(n.Sqrt(np.float64(2)), to=1))), tmp_path) == ["mul"]


def test_concatenations_are_written_in_place(tmp_path):
    n = Net()
    x = n.Conv(n.input(2, 3, 9, 9), n.weights(8, 3, 1, 1))
    for channels in (8, 19, 30):  # each layer reads all that came before it
        x = n.Concat(x, n.Relu(n.Conv(x, n.weights(11, channels, 3, 3), **SAME)), axis=1)
    n.returning(n.Conv(x, n.weights(2, 41, 1, 1))).check(tmp_path)
    steps = plan_memory(optimise(load_model(tmp_path / "net.onnx").graph)).steps
    assert [type(step.op).__name__ for step in steps] == ["Conv"] * 5


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("batch", [1, 2])
def test_parts_that_cannot_lie_in_a_concatenation_are_copied(axis, batch, tmp_path):
    n = Net()
    x = n.input(batch, 5, 5)
    twice, output, flattened, weights, free = (n.Add(x, float(i)) for i in range(5))
    joined = n.Concat(
        x, twice, free, twice, output, flattened, n.weights(batch, 5, 5), weights, axis=axis
    )
    others = [n.Flatten(flattened), n.MatMul(free, weights), n.Concat(free, joined, axis=axis)]
    n.returning(joined, output, *others).check(tmp_path)


def test_a_deep_graph_needs_no_recursion(tmp_path):
    n = Net()
    y = n.input(8)
    for _ in range(3000):
        y = n.Neg(y)
    n.returning(y).check(tmp_path)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.quick_sample(3)
def test_layouts_are_not_mixed_up_where_all_sizes_are_equal(seed, tmp_path):
    n = Net(seed=seed)
    size = int(n.rng.integers(3, 7))  # equal on three axes, so that a mixed-up layout still fits
    values = [n.input(2, size, size, size)]

    def pick():
        return values[-1] if n.rng.random() < 0.5 else str(n.rng.choice(values))

    def broadcastable():
        shape = [size if n.rng.random() < 0.5 else 1 for _ in range(n.rng.integers(4))]
        return n.weights(*shape) if n.rng.random() < 0.7 else n.input(*shape)

    moves = [
        lambda: n.Conv(pick(), n.weights(size, size, 3, 3), n.weights(size), **SAME),
        lambda: n.Conv(pick(), n.weights(size, 1, 3, 3), group=size, **SAME),
        lambda: n.ConvTranspose(pick(), n.weights(size, size, 3, 3), **SAME),
        lambda: n.Conv(n.Concat(pick(), pick(), axis=1), n.weights(size, 2 * size, 1, 1)),
        lambda: n.MaxPool(n.Pad(pick(), np.int64([0, 0, 1, 0, 0, 0, 0, 1])), kernel_shape=[2, 2]),
        lambda: n.MatMul(pick(), n.weights(size, size)),
        lambda: n.Tanh(n.MatMul(pick(), pick())),
        lambda: n.Transpose(pick(), perm=[0, *(n.rng.permutation(3) + 1).tolist()]),
        lambda: n.Sub(pick(), n.ReduceMean(pick(), axes=[int(n.rng.integers(4))])),
        lambda: n.Add(pick(), pick()),
        lambda: n.Mul(broadcastable(), pick()),
        lambda: n.Add(pick(), broadcastable()),
        lambda: n.LeakyRelu(pick()),
        lambda: normalised(n, pick(), size),
    ]
    for _ in range(14):
        values.append(moves[n.rng.integers(len(moves))]())
    n.returning(*dict.fromkeys([values[-1], pick(), pick()])).check(tmp_path, levels=range(4))
