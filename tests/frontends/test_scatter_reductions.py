"""Scatters that combine their updates, and the operators that are built on scatters."""

import numpy as np
import pytest

import tilewright
from support import arm, in_process
from support.cases.ranges import ints
from support.nets import Net, assert_same, onnxruntime_outputs
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.load import load_model, load_variants
from tilewright.graph.ops.scatter import Scatter
from tilewright.graph.rewrites.in_place import updates_in_place


def indices(n, size, *shape):
    return n.input(values=n.rng.integers(-size, size, shape), dtype="int64")


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [("add", "float32"), ("max", "int32"), ("mul", "float32"), ("min", "float32"), ("add", "bool")],
)
@pytest.mark.quick_sample(2)
def test_updates_for_one_place_are_combined(reduction, dtype, tmp_path):
    n, mode = Net(18), {"reduction": reduction}

    def data(*shape):
        values = n.rng.random(shape) < 0.3 if dtype == "bool" else 3 * n.rng.normal(size=shape)
        return n.input(values=values, dtype=dtype)

    x, shared = data(3, 5, 21), n.Expand(indices(n, 5, 9, 1), ints(3, 9, 21))
    results = [
        n.ScatterND(x, indices(n, 3, 8, 2), data(8, 21), **mode),
        n.ScatterND(x, ints([1], [1]), data(2, 5, 21), **mode),
        n.ScatterElements(x, indices(n, 5, 2, 9, 20), data(2, 9, 20), axis=1, **mode),
        n.ScatterElements(x, shared, data(3, 9, 21), axis=-2, **mode),
    ]
    n.returning(*(y if dtype == "bool" else n.Neg(y) for y in results)).check(tmp_path)


@pytest.mark.parametrize("dtype", ["int64", "uint64", "int8"])
@pytest.mark.quick_sample(1)
def test_the_mean_of_integers_is_rounded_down_and_does_not_overflow(dtype, tmp_path):
    n, limits = Net(29), np.iinfo(dtype)
    x, updates = (
        n.input(values=n.rng.integers(limits.min, limits.max, size, dtype), dtype=dtype)
        for size in (12, 30)
    )
    n.returning(n.ScatterElements(x, indices(n, 12, 30), updates, reduction="mean"))
    n.check(tmp_path, levels=(3,), onnx_reference=True)


def test_updates_are_combined_on_a_microcontroller(tmp_path, arm_board):
    n = Net(18)
    x, places = n.input(3, 5, 4), indices(n, 5, 2, 9, 3)
    n.returning(n.ScatterElements(x, places, n.input(2, 9, 3), axis=1, reduction="max"))
    n.returning(n.ScatterND(x, indices(n, 3, 8, 2), n.input(8, 4), reduction="add"))
    arm.check(n, tmp_path, "cortex-m4")


def message_passing(nodes="n", edges="e"):
    """`scatter_add` as PyTorch exports it for a graph network."""
    n = Net(18)
    x, messages = n.input(nodes, 20, name="x"), n.input(edges, 20, name="messages")
    to = n.Unsqueeze(n.input(edges, name="to", dtype="int64"), ints(1))
    to = n.Expand(to, n.Shape(messages))
    return n.returning(n.ScatterElements(x, to, messages, reduction="add", output="y"))


@pytest.mark.parametrize(
    ("sizes", "flags"), [((7, 30), None), (("n", "e"), "x:[2..7,20] messages:[2..30,20]")]
)
def test_an_expanded_index_scatters_whole_rows(sizes, flags, tmp_path):
    for model in load_variants(message_passing(*sizes).save(tmp_path / "net.onnx"), flags):
        (op,) = [x.op for x in Workload.of(model).graph.nodes if isinstance(x.op, Scatter)]
        assert not op.per_element


def test_single_elements_on_axes_with_ranges(tmp_path):
    n = Net(18)
    x, at = n.input("n", "f", name="x"), n.input("e", "g", name="at", dtype="int64")
    n.returning(n.ScatterElements(x, at, n.input("e", "g", name="new"), reduction="add"))
    path, ranges = n.save(tmp_path / "net.onnx"), "x:[2..6,5..8] at:[2..8,2..5]"
    library = tilewright.compile(path, tmp_path / "net.so", input_shapes=ranges).library
    with tilewright.load(library) as model:
        for rows, columns, listed in [(6, 8, (8, 5)), (3, 7, (5, 2))]:
            feeds = {"x": n.weights(rows, columns), "new": n.weights(*listed)}
            feeds["at"] = n.rng.integers(-rows, rows, listed)
            assert_same(list(model.run(feeds).values()), onnxruntime_outputs(str(path), feeds))
        feeds["at"][4, 1] = 3
        with pytest.raises(tilewright.TilewrightError, match="lies outside"):
            model.run(feeds)


def test_a_late_fault_takes_back_a_sum_into_state(tmp_path):
    n = Net(18)
    at = n.input(name="at", values=[[0, 1], [0, 2]], dtype="int64")
    total = n.ScatterElements(
        n.input(3, 2, name="a"), at, n.input(2, 2), reduction="add", output="b"
    )
    n.returning(n.Gather(total, n.input(name="row", values=[0], dtype="int64")), total)
    path, feeds = n.save(tmp_path / "net.onnx"), {x: n.feeds[x] for x in n.feeds if x != "a"}
    with tilewright.load(tilewright.compile(path, tmp_path / "n.so", state="a=b").library) as model:
        (first,) = model.run(feeds).values()
        with pytest.raises(tilewright.TilewrightError, match="lies outside"):
            model.run(feeds | {"row": ints(3)})
        assert_same(list(model.run(feeds).values()), [2 * first])


@pytest.mark.parametrize(("mode", "starts"), [("linear", [4, 0]), ("circular", [13, 5])])
def test_tensor_scatter_updates_a_cache_in_place(mode, starts, tmp_path):
    n = Net(24)
    operands = n.input(2, 3, 6, 4, name="past"), n.input(2, 3, 2, 4)
    starts = n.input(values=starts, dtype="int64")
    n.returning(n.TensorScatter(*operands, starts, mode=mode, output="present"))
    n.check(tmp_path, levels=(3,), onnx_reference=True)
    assert updates_in_place(Workload.of(load_model(tmp_path / "net.onnx")).graph, "past", "present")


@pytest.mark.parametrize("start", [-1, 5])
def test_a_linear_tensor_scatter_must_stay_inside(start, tmp_path):
    n = Net(24)
    starts = n.input(values=[start], dtype="int64")
    n.returning(n.TensorScatter(n.input(1, 6, 4), n.input(1, 2, 4), starts))
    with pytest.raises(AssertionError, match="out of range"):
        in_process.outputs(n.save(tmp_path / "net.onnx"), n.feeds)


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_shape": [2, 2], "strides": [2, 2]},
        {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1},
        {"kernel_shape": [2, 2], "dilations": [2, 1], "storage_order": 1},
    ],
)
@pytest.mark.quick_sample(1)
def test_the_indices_of_a_max_pool_put_its_values_back(settings, tmp_path):
    n = Net()
    x = n.input(values=n.rng.integers(-2, 2, (2, 3, 7, 8)))
    pooled = n.MaxPool(x, count=2, **settings)
    restored = n.MaxUnpool(*pooled, n.Shape(x), kernel_shape=[1, 1])
    n.returning(*pooled, restored).check(tmp_path, levels=(3,))
