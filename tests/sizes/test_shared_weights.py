"""The variants of a model pack their weights to the same bytes, under any schedule."""

import random
from dataclasses import replace

import pytest

from support import in_process
from support.nets import Net, assert_same
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.load import load_model
from tilewright.graph.ops.layers import Layer
from tilewright.graph.rewrites.number_formats import Formatter
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.outcome import Timing
from tilewright.measure.requests import TimeKernel
from tilewright.measure.timing.cold_cache import CacheState
from tilewright.search_space.registry import BUILT_IN
from tilewright.search_space.space import Space


# These draw their weights first, so that those are the same at every size.
def dense(n, size):
    weights = n.weights(96, 203)
    return n.Relu(n.MatMul(n.input(size, 96), weights))


def conv(n, size):
    weights = n.weights(43, 48, 3, 3)
    return n.Conv(n.input(1, 48, size, size), weights, pads=[1] * 4)


def transposed_conv(n, size):
    weights = n.weights(32, 35, 4, 4)
    return n.ConvTranspose(n.input(1, 32, size, size), weights, strides=[2, 2])


def integer_dense(n, size):
    weights = n.rng.integers(-128, 128, (128, 139), "int8")
    return n.MatMulInteger(n.input(size, 128, dtype="uint8"), weights)


def integer_conv(n, size):
    weights = n.rng.integers(-128, 128, (19, 128, 3, 3), "int8")
    return n.ConvInteger(n.input(1, 128, size, size, dtype="uint8"), weights, pads=[1] * 4)


LAYERS = [
    *((layer, None) for layer in (dense, conv, transposed_conv, integer_dense, integer_conv)),
    *((dense, name) for name in ("int16/32", "int8", "bfloat16", "float16 weights")),
    (conv, "int16"),
]
each_layer = pytest.mark.parametrize(("layer", "number_format"), LAYERS)


def variant(folder, model, size, target=None):
    """A net at one size, and its workload as one of several variants."""
    n = Net()
    loaded = load_model(n.returning(model(n, size)).save(folder / "net.onnx"))
    return n, Workload.of(replace(loaded, shares_weights=True), target=target or make_target())


def layer_node(folder, layer, number_format, size, target):
    graph = variant(folder, layer, size, target)[1].graph
    (node,) = (x for x in graph.nodes if isinstance(x.op, Layer))
    return Formatter().in_format(node, number_format) if number_format else node


@each_layer
@pytest.mark.parametrize("name", ["x86-64-v3", "znver5", "neoverse-n1"])
def test_all_schedules_at_all_sizes_pack_alike(tmp_path, layer, number_format, name):
    target, rng, packed = make_target(name, 2), random.Random(0), set()
    for size in (1, 13):
        node = layer_node(tmp_path, layer, number_format, size, target)
        space = Space(node.task, target)
        assert BUILT_IN.read_task(node.task.key) == node.task.without_epilogue
        for schedule in (*space.fallbacks.values(), *(space.sample(rng) for _ in range(4))):
            packed.add(schedule.packed(1, node.inputs[1].value).tobytes())
    assert len(packed) == 1


@pytest.fixture(scope="module")
def runner():
    with LocalRunner(make_target(threads=2), timeout=60) as started:
        yield started


@each_layer
def test_drawn_schedules_match_the_reference(tmp_path, runner, layer, number_format):
    target, rng = make_target(threads=2), random.Random(f"{layer.__name__} {number_format}")
    space = Space(layer_node(tmp_path, layer, number_format, 5, target).task, target)
    drawn = [space.sample(rng) for _ in range(30)]
    in_parts = max(drawn, key=lambda s: (s.config.get("depth_parts", 1) > 1, s.config["vectors"]))
    schedules = [space.fallback, in_parts]
    for schedule, built in zip(schedules, runner.build(schedules), strict=True):
        result = runner.call(TimeKernel(built, CacheState()))
        assert isinstance(result, Timing), (result, schedule.config)


def test_the_formats_whose_weights_depend_on_the_size_are_not_offered(tmp_path):
    assert layer_node(tmp_path, conv, "int16 winograd-4", 13, make_target()) is None


def projections(n, size):
    x = n.input(size, 128)
    x = n.Sum(*(n.MatMul(x, n.weights(128, 128)) for _ in "qkv"))
    return n.Mul(*(n.MatMul(x, n.weights(128, 136)) for _ in range(2)))


def gated(n, size):
    x = n.input(1, 1024, size, size)
    return n.Conv(n.Mul(x, n.Sigmoid(n.GlobalAveragePool(x))), n.weights(16, 1024, 1, 1))


@pytest.mark.parametrize(("model", "columns"), [(projections, [384, 136, 136]), (gated, [16])])
@pytest.mark.parametrize("size", [1, 9])
def test_rewrites_of_the_weights_do_not_depend_on_the_size(tmp_path, model, columns, size):
    net, workload = variant(tmp_path, model, size)
    layers = [x.task for x in workload.graph.nodes if isinstance(x.op, Layer)]
    assert [task.result.shape[-1] for task in layers] == columns
    assert all(task.operands[1].shared for task in layers)
    assert workload.candidate_graphs == (workload,)
    assert_same(in_process.run(workload, net.feeds), net.expected())
