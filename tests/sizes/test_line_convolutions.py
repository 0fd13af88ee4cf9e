"""1-D convolutions along an axis with a range: they are right, and touch only the true length."""

import random

import numpy as np
import pytest

from support import in_process
from support.cases.ranges import true_outputs
from support.nets import Net, assert_same, onnxruntime_outputs
from support.padded import PaddedGraph, ranged
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.load import load_model, load_variants
from tilewright.graph.ops.basic import Pad
from tilewright.graph.ops.layers import Conv, Pool, WindowAxis
from tilewright.graph.ops.padded import Mask
from tilewright.graph.rewrites.number_formats import Formatter
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.outcome import Timing
from tilewright.measure.requests import TimeKernel
from tilewright.measure.timing.cold_cache import CacheState
from tilewright.search_space.cpu.compressed_conv import CompressedWinograd
from tilewright.search_space.cpu.conv_winograd import Winograd
from tilewright.search_space.registry import BUILT_IN
from tilewright.search_space.space import Space

CAPACITY = 700
LENGTHS = (1, 2, 37, 300, CAPACITY - 1, CAPACITY)


def conv(n, x, inputs, outputs, kernel, dilation=1, **attributes):
    attributes = {"pads": [kernel // 2 * dilation] * 2, "dilations": [dilation], **attributes}
    return n.Conv(x, n.weights(outputs, inputs, kernel), n.weights(outputs), **attributes)


def residual(n, x):
    for kernel, dilation in ((3, 1), (7, 12)):
        x = n.Add(x, conv(n, n.LeakyRelu(x, alpha=0.1), 32, 32, kernel, dilation))
    return x


LAYERS = {
    "residual": residual,
    "transposed": lambda n, x: n.ConvTranspose(x, n.weights(32, 16, 16), strides=[8], pads=[4, 4]),
    "one output": lambda n, x: conv(n, n.LeakyRelu(x), 32, 1, 7),
    "thin and strided": lambda n, x: conv(n, conv(n, x, 32, 3, 1), 3, 20, 9, strides=[4]),
    "padded by a node": lambda n, x: conv(
        n, n.Pad(x, np.array([0, 0, 1] * 2)), 32, 8, 3, pads=[0, 0]
    ),
    "two fills": lambda n, x: n.Add(
        n.MaxPool(x, kernel_shape=[3], pads=[1, 1]), conv(n, x, 32, 32, 3)
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_widest_variant_is_right_at_any_length_and_masks_only_halos(name, tmp_path):
    n = Net()
    n.returning(LAYERS[name](n, conv(n, n.input("b", 4, "t"), 4, 32, 1)))
    variant = load_variants(n.save(tmp_path / "net.onnx"), f"x0:[1..2,4,1..{CAPACITY}]")[-1]
    workload, content = Workload.of(variant), n.proto().SerializeToString()
    ops = [node.op for node in workload.graph.nodes]
    assert all(op.halo for op in ops if isinstance(op, Mask))
    assert not any(isinstance(op, Pad) for op in ops)
    with in_process.loaded(workload) as run:
        for length in LENGTHS:
            feeds = {"x0": n.rng.normal(size=(1 + length % 2, 4, length)).astype("float32")}
            expected = onnxruntime_outputs(content, feeds)
            assert_same(true_outputs(variant, feeds, workload.graph, run), expected)


@pytest.mark.parametrize("flags", [{}, {"winograd": False}, {"max_error": 0.01}], ids=str)
def test_a_residual_block_needs_no_kernel_for_its_activations(flags, tmp_path):
    n = Net()
    x = n.input(1, 32, 150)
    n.returning(residual(n, conv(n, x, 32, 32, 1)))
    ops = [node.op for node in Workload.of(load_model(n.save(tmp_path / "net.onnx"))).graph.nodes]
    assert [op.leak for op in ops if isinstance(op, Conv)] == [None, *[np.float32(0.1)] * 2]
    if "max_error" in flags:
        for at in range(4):
            np.savez(tmp_path / f"{at}.npz", x0=n.rng.normal(size=(1, 32, 150)).astype("float32"))
        (got,), (want,) = n.compiled(tmp_path, samples=tmp_path, **flags), n.expected()
        assert 1e-5 < np.linalg.norm(got - want) / np.linalg.norm(want) < 0.01
    else:
        n.feeds[x][0, :, 70] = -1e4  # so that Winograd's guard computes some outputs again
        np.testing.assert_allclose(n.compiled(tmp_path, **flags), n.expected(), 1e-3, 1e-2)


def test_a_mask_does_not_overwrite_what_another_reader_needs():
    p, length = PaddedGraph(), ranged("length", 2, 40)
    x, window = p.g.math("neg", p.input(1, length, 4)), (WindowAxis(3, 1, 1, 1, 1),)
    p.output(
        p.g.apply(Conv(window), p.mask(x, 1, length - 1), p.weights(4, 4, 3)), 1, length - 1, 4
    )
    p.output(p.g.apply(Pool("max", window), p.mask(x, 1, length, -np.inf)), 1, length, 4)
    p.check()


@pytest.fixture(scope="module")
def runner():
    with LocalRunner(make_target(threads=2), timeout=60, workers=1) as running:
        yield running


@pytest.mark.parametrize("template", [Winograd, CompressedWinograd], ids=lambda own: own.name)
@pytest.mark.parametrize(("kernel", "dilation"), [(7, 3), (2, 5), (3, 1), (5, 2), (11, 1), (16, 2)])
@pytest.mark.quick_sample(2)
def test_winograd_takes_dilated_and_long_filters(runner, template, kernel, dilation, tmp_path):
    n, rng = Net(), random.Random(kernel)
    x, weights = n.input(2, 19, "t"), n.weights(40, 19, kernel)
    if template is CompressedWinograd:
        weights = n.Cast(weights.astype("float16"), to=1)
    n.returning(n.Conv(x, weights, dilations=[dilation], pads=[rng.randrange(9), 40]))
    for length in (rng.randrange(20, 90), "2..90"):
        variant = load_variants(n.save(tmp_path / "net.onnx"), f"x0:[2,19,{length}]")[-1]
        (task,) = Workload.of(variant).tasks
        space = Space(task, make_target(threads=2), BUILT_IN.replacing_tunable(template))
        schedules = [space.fallback, space.sample(rng)]
        for schedule, built in zip(schedules, runner.build(schedules), strict=True):
            result = runner.call(TimeKernel(built, CacheState()))
            assert isinstance(result, Timing), (result, schedule.config)


@pytest.mark.parametrize("storage", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_every_template_passes_the_tuners_check_with_a_leaky_input(runner, storage, tmp_path):
    n = Net()
    x = conv(n, n.input(2, 4, "t"), 4, 32, 1)
    weights = n.Cast(n.weights(32, 32, 7).astype(storage), to=1)
    n.returning(n.Add(x, n.Conv(n.LeakyRelu(x), weights, dilations=[2], pads=[6, 6])))
    variant = load_variants(n.save(tmp_path / "net.onnx"), "x0:[2,4,30..60]")[-1]
    (node,) = (x for x in Workload.of(variant).graph.nodes if "leak" in x.op.attributes())
    tasks = (node.task, Formatter().in_format(node, "int16").task)
    spaces = (Space(task, make_target(threads=2)) for task in tasks)
    schedules = [own for space in spaces for own in space.fallbacks.values()]
    assert len(schedules) == 3  # direct, Winograd and rounded
    for schedule in schedules:
        result = runner.call(TimeKernel(*runner.build([schedule]), CacheState()))
        assert isinstance(result, Timing), (result, schedule.template.name)
