"""Which moves of data need no kernel, and that a normalisation is one kernel in any layout."""

import random

import numpy as np
import pytest

from support import emulated, in_process
from support.nets import Net, assert_same
from tilewright.codegen.link.jit import link_harness
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.assemble import Built
from tilewright.compiler.memory import plan_memory
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.load import load_model
from tilewright.graph.ops.layers import Layer
from tilewright.graph.rewrites.number_formats import FORMATS
from tilewright.graph.strided import Strided
from tilewright.graph.task_key import task_without_epilogue
from tilewright.measure.evaluate.cpu import CpuEvaluator
from tilewright.search_space.space import Space

ints = np.int64


def workload_of(net, folder, target=None):
    return Workload.of(load_model(net.save(folder / "net.onnx")), target=target)


def kernels(net, folder, run=False):
    """The operator of each kernel, after checking the rewritten graph, or with `run` its code."""
    workload = workload_of(net, folder)
    graph = workload.graph
    results = in_process.run(workload, net.feeds) if run else graph.evaluate(net.feeds).values()
    assert_same(results, net.expected())
    return [step.op.name for step in plan_memory(graph).steps]


def conv(n, x, channels=8, **attributes):
    return n.Conv(x, n.weights(channels, channels, 3, 3), **{"pads": [1] * 4, **attributes})


def dense(n, x):
    return n.Add(n.MatMul(x, n.weights(16, 16)), n.weights(16))


def shuffled(n, x, parts, shape):
    swapped = n.Transpose(n.Reshape(x, ints(parts)), perm=[0, 2, 1, 3, 4])
    return n.Reshape(swapped, ints(shape))


def rolled(n, x, by):
    for axis in (0, 1):
        tail, head = (
            n.Slice(x, ints([a]), ints([b]), ints([axis])) for a, b in ((by, 99), (0, by))
        )
        x = n.Concat(tail, head, axis=axis)
    return x


def upsampled(n, x):
    return n.Resize(x, "", np.float32([1, 1, 2, 2]), mode="nearest")


def window_block(shift=0):
    n = Net()
    y = n.LayerNormalization(x := n.input(6, 6, 16), n.weights(16))
    y = shuffled(n, rolled(n, y, shift) if shift else y, [2, 3, 2, 3, 16], [4, 9, 16])
    y = shuffled(n, dense(n, y), [2, 2, 3, 3, 16], [6, 6, 16])
    return n.returning(n.Add(x, rolled(n, y, -shift) if shift else y))


def transposed_dense():
    n = Net()
    return n.returning(n.Transpose(dense(n, n.input(2, 11, 16)), perm=[0, 2, 1]))


def pyramid():
    n = Net()
    fine = conv(n, n.input(1, 8, 6, 10))
    coarse = upsampled(n, conv(n, fine, strides=[2, 2]))
    return n.returning(n.Add(conv(n, fine), coarse))


def test_windows_are_addressed_by_their_neighbours(tmp_path):
    assert kernels(window_block(), tmp_path) == ["rowwise", "dense"]


def test_a_roll_and_its_windows_are_one_copy(tmp_path):
    assert kernels(window_block(1), tmp_path) == ["rowwise", "gather", "dense", "gather"]


def test_a_dense_layer_writes_its_transpose(tmp_path):
    assert kernels(transposed_dense(), tmp_path) == ["dense"]


def test_an_epilogue_reads_an_upsampled_image_in_place(tmp_path):
    assert kernels(pyramid(), tmp_path) == ["conv2d"] * 3


def test_upsampling_is_one_copy_into_a_concatenation(tmp_path):
    n = Net()
    fine = conv(n, n.input(1, 8, 6, 10))
    joined = n.Concat(fine, upsampled(n, n.MaxPool(n.Neg(fine), kernel_shape=[4, 6])), axis=1)
    found = kernels(n.returning(conv(n, joined, 16)), tmp_path)
    assert found == ["conv2d", "elementwise", "pool", "copy", "conv2d"]


def test_a_copy_stays_if_one_reader_needs_it(tmp_path):
    n = Net()
    part = n.Slice(n.input(4, 32), ints([8]), ints([24]), ints([1]))
    graph = workload_of(n.returning(n.Tanh(part), dense(n, part)), tmp_path).graph
    assert not any(x.access for node in graph.nodes for x in node.task.inputs)


@pytest.mark.parametrize(("value", "expected"), [(0.0, ["conv2d"]), (1.0, ["pad", "conv2d"])])
def test_zeros_around_an_image_join_the_convolution(value, expected, tmp_path):
    n = Net()
    padded = n.Pad(n.input(1, 8, 7, 7), ints([0, 0, 0, 2, 0, 0, 1, 4]), value)
    assert kernels(n.returning(conv(n, padded, strides=[2, 2])), tmp_path) == expected


def test_folded_padding_still_meets_an_infinite_weight(tmp_path):
    n = Net()
    weights = n.weights(8, 8, 3, 3)
    weights[0, 0, 0, 0] = np.inf
    y = n.Conv(n.Pad(n.input(1, 8, 5, 5), ints([0, 0, 1, 1, 0, 0, 1, 1])), weights)
    assert kernels(n.returning(y), tmp_path, run=True) == ["conv2d"]


@pytest.mark.parametrize("behind_convolution", [False, True])
def test_a_residual_stream_does_not_stay_transposed(behind_convolution, tmp_path):
    n = Net()
    x = n.input(1, 16, 3, 4)
    x = n.Reshape(conv(n, x, 16) if behind_convolution else x, ints([1, 16, 12]))
    x = n.Transpose(x, perm=[0, 2, 1])
    for _ in range(3):
        x = n.Add(x, dense(n, n.LayerNormalization(x, n.weights(16))))
    found = kernels(n.returning(x), tmp_path)
    assert [name for name in found if name != "transpose"][-6:] == ["rowwise", "dense"] * 3
    assert found.count("transpose") == (0 if behind_convolution else 1)


NORMALISATIONS = {
    "group": lambda n, x: n.GroupNormalization(x, n.weights(12), n.weights(12), num_groups=3),
    "instance": lambda n, x: n.InstanceNormalization(x, n.weights(12), n.weights(12)),
    "rms": lambda n, x: n.Div(x, n.Sqrt(n.ReduceMean(n.Mul(x, x), ints([3])))),
    "channels_first": lambda n, x: n.Softmax(x, axis=1),
}


@pytest.mark.parametrize("name", NORMALISATIONS)
def test_a_normalisation_and_its_activation_are_one_kernel(name, tmp_path):
    n = Net(opset=21)
    n.returning(n.Relu(NORMALISATIONS[name](n, n.input(2, 12, 5, 7))))
    assert kernels(n, tmp_path, run=True) == ["rowwise"]


@pytest.mark.parametrize("shape", [(16, 20_003, 1), (1, 20_003, 19)])
def test_long_rows_are_summed_in_parts(shape, tmp_path):
    n = Net(opset=21)
    x = n.input(values=np.full(shape, 1000.1))  # a running sum of these drifts
    n.returning(n.Div(x, n.ReduceSum(x, ints([1]))))
    workload = workload_of(n, tmp_path)
    assert [step.op.name for step in plan_memory(workload.graph).steps] == ["rowwise"]
    np.testing.assert_allclose(in_process.run(workload, n.feeds)[0], 1 / shape[1], rtol=2e-5)


def test_duplicates_are_merged_but_not_zeros_of_different_sign(tmp_path):
    n = Net()
    x = n.input(5)
    padded = [n.Pad(x, ints([1, 0]), zero) for zero in (0.0, -0.0, 0.0)]
    first, second, third = workload_of(n.returning(*padded), tmp_path).graph.outputs.values()
    assert first is third is not second


def test_a_strided_access_is_fitted_only_to_regular_positions():
    source = np.arange(120).reshape(4, 5, 6)
    for part in (source[1:, ::2, 3].T, source.repeat(3, axis=1), source[2, 2, 2]):
        access = Strided.fitting(source.shape, part.ravel())
        np.testing.assert_array_equal(access.read(source), part.ravel())
    for part in (np.roll(source, 1, axis=1), source[::-1], source.take([0, 1, 3, 5], axis=2)):
        assert Strided.fitting(source.shape, part.ravel()) is None


def addressing_layer(net, folder, target):
    nodes = workload_of(net, folder, target).graph.nodes
    *_, node = (node for node in nodes if isinstance(node.op, Layer))
    assert any(x.access for x in (*node.task.inputs, node.task.result))
    return node


@pytest.mark.parametrize(
    ("make", "number_format"),
    [
        *((make, None) for make in (window_block, transposed_dense, pyramid)),
        *((window_block, "int16"), (transposed_dense, "bfloat16")),
    ],
)
@pytest.mark.quick_sample(2)
def test_drawn_schedules_address_operands_and_results(make, number_format, tmp_path):
    target, rng = make_target(threads=1), random.Random(0)
    node = addressing_layer(make(), tmp_path, target)
    assert task_without_epilogue(node.task.key, {node.op.name: type(node.op)})
    node = FORMATS[number_format].applied_to(node) if number_format else node
    space, evaluator = Space(node.task, target), CpuEvaluator(link_harness(), target)
    for schedule in (space.fallback, space.sample(rng), space.sample(rng)):
        assert not evaluator.check(Built(schedule, schedule.build()))


@pytest.mark.parametrize("make", [window_block, transposed_dense, pyramid])
@pytest.mark.slow
def test_a_gpu_addresses_operands_and_results(make, tmp_path):
    space = Space(addressing_layer(make(), tmp_path, emulated.TARGET).task, emulated.TARGET)
    for schedule in (space.fallback, space.sample(random.Random(0))):
        assert not emulated.problem(schedule)
