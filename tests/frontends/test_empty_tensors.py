"""A tensor with no elements may be an input, an output, or anything between."""

import numpy as np
import pytest

import tilewright
from support.cases.ranges import ints
from support.nets import Net, assert_same
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model


def nothing_of(n, x, axis):
    return n.Slice(x, ints(0), ints(0), ints(axis))


def test_operators_on_nothing_give_what_onnx_runtime_gives(tmp_path):
    n = Net(opset=18)
    x, given = n.input(3, 4), n.input(3, 0)
    outputs = [given, n.Relu(given), n.Softmax(given)]
    for empty in (given, nothing_of(n, x, 1)):
        kinds = ("Sum", "Prod", "Max", "Min", "L2", "LogSumExp")
        outputs += [getattr(n, f"Reduce{kind}")(empty, ints(1)) for kind in kinds]
        outputs += [
            n.Concat(empty, x, empty, axis=1),
            n.Gemm(empty, n.weights(0, 4), x),
            n.MatMul(n.Transpose(empty), x),
            n.Pad(empty, ints(0, 1, 0, 2), 7.0),
            n.Shape(empty),
        ]
    outputs += [n.Gather(x, ints()), *n.Split(x, ints(0, 3, 0), count=3)]
    n.returning(*outputs).check(tmp_path)


def test_a_pad_that_crops_everything_leaves_its_value(tmp_path):
    n = Net()
    n.returning(n.Pad(n.input(3), ints(-4, 3), 7.0), n.Pad(n.input(3), ints(-1, -2)))
    assert [y.tolist() for y in n.compiled(tmp_path)] == [[7, 7], []]


def test_an_index_into_nothing_is_out_of_range(tmp_path):
    n = Net()
    n.returning(n.Gather(n.input(2, 0), n.input(3, dtype="int64"), axis=1))
    with pytest.raises(InputError, match=r"an index lies outside \[2, 0\]"):
        load_model(n.save(tmp_path / "net.onnx"))


@pytest.mark.parametrize("target", [None, "cuda-emulated"])
def test_a_library_whose_outputs_are_all_empty_runs(target, tmp_path):
    n = Net()
    n.returning(n.Relu(n.input(0, 4)))
    (y,) = n.compiled(tmp_path, input_shapes="x0:[0,4]", target=target, verify=True)
    assert (y.shape, y.dtype) == ((0, 4), np.float32)


def test_the_other_axes_of_an_empty_tensor_keep_their_ranges(tmp_path):
    n = Net(opset=18)
    x, given = n.input("b", 4), n.input("b", 0)
    empty = nothing_of(n, x, 1)
    outputs = [empty, n.Shape(given), n.Concat(given, x, axis=1), n.ReduceMax(given, ints(1))]
    n.returning(*outputs, n.MatMul(empty, n.weights(0, 2)))
    path = n.save(tmp_path / "net.onnx")
    library = tilewright.compile(path, tmp_path / "net.so", input_shapes="x0:[1..3,4]").library
    with tilewright.load(library) as model:
        for batch in (1, 2, 3):
            n.feeds = {x: n.weights(batch, 4), given: n.weights(batch, 0)}
            assert_same(list(model.run(n.feeds).values()), n.expected())


def test_a_declared_size_of_zero_gets_a_notice_unless_it_is_confirmed(tmp_path):
    n = Net()
    path = n.returning(n.Relu(n.input(2, 0))).save(tmp_path / "net.onnx")
    (notice,) = load_model(path).notices
    assert "'x0' is declared as [2,0]" in notice and "--input-shapes" in notice
    assert load_model(path, "x0:[2,0]").notices == ()


def test_sizes_that_depend_on_the_data_hold_for_empty_tensors(tmp_path):
    n = Net()
    x, keep = n.input(0, 3), n.input(dtype="bool", values=[1, 0, 1])
    n.returning(n.Compress(x, keep, axis=1), n.NonZero(x), n.Compress(n.input(2, 3), keep, axis=1))
    shapes = [y.shape for y in n.compiled(tmp_path, input_shapes="x0:[0,3]")]
    assert shapes == [(0, 2), (2, 0), (2, 2)]
