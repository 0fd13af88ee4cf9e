"""An output depends on its own window alone, and an exact sum stays exact where that matters."""

import numpy as np
import pytest

import tilewright
from support.nets import Net, assert_same
from support.planted import Unguarded
from support.spaces import task_of
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.load import load_model
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.outcome import Timing
from tilewright.measure.requests import TimeKernel
from tilewright.measure.timing.cold_cache import CacheState
from tilewright.search_space.cpu.conv_winograd import Winograd
from tilewright.search_space.registry import BUILT_IN
from tilewright.search_space.space import Space

# The operator, the shape of its input, that of its weights, and its attributes.
LAYERS = {
    "3x3": ("Conv", (2, 32, 23, 26), (40, 32, 3, 3), {"pads": [1] * 4}),
    "deep": ("Conv", (1, 512, 20, 20), (64, 512, 3, 3), {"pads": [1] * 4}),
    "strided": ("Conv", (1, 32, 60, 60), (64, 32, 3, 3), {"pads": [1] * 4, "strides": [2, 2]}),
    "stem": ("Conv", (1, 3, 96, 96), (64, 3, 7, 7), {"pads": [3] * 4, "strides": [2, 2]}),
    "causal": ("Conv", (1, 96, 200), (96, 96, 3), {"pads": [2, 0]}),
    "five taps": ("Conv", (1, 32, 400), (32, 32, 5), {"pads": [2, 2]}),
    "dilated segments": ("Conv", (1, 32, 400), (32, 32, 7), {"dilations": [2]}),
    "grouped": ("Conv", (1, 70, 24, 24), (66, 35, 3, 3), {"group": 2}),
    "transposed": ("ConvTranspose", (1, 64, 20, 20), (64, 64, 4, 4), {"strides": [2, 2]}),
    "uneven phases": ("ConvTranspose", (1, 96, 20, 20), (96, 64, 5, 5), {"strides": [2, 2]}),
}


@pytest.fixture(scope="module", params=LAYERS)
def layer(request, tmp_path_factory):
    """A function from an input to the outputs of Winograd and of ONNX Runtime, and an input."""
    op, shape, weights, attributes = LAYERS[request.param]
    n, folder = Net(), tmp_path_factory.mktemp("layer")
    n.returning(getattr(n, op)(n.input(*shape, name="x"), n.weights(*weights), **attributes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Winograd, "estimated_efficiency", lambda self: 100)
        result = tilewright.compile(n.save(folder / "net.onnx"), folder / "net.so", threads=2)
    assert result.tasks[0].template == "conv.winograd"
    with tilewright.load(result.library) as model:

        def run(x):
            n.feeds["x"] = x
            return *model.run(n.feeds).values(), *n.expected()

        yield run, n.feeds["x"]


def some_pixels(x, offset):
    """A lattice of pixels, which falls on every place of a tile somewhere."""
    return (0, slice(None), *[slice(offset, None, 13)] * (x.ndim - 2))


@pytest.mark.parametrize("size", [5, 10, 15, 20, 30, 50, 100, 65535, 1e30, np.inf, np.nan])
@pytest.mark.quick_sample(30)
def test_a_value_outside_a_window_does_not_reach_its_output(layer, size):
    run, clean = layer
    before = run(clean)[1]
    for offset in range(4):
        x = clean.copy()
        x[some_pixels(x, offset)] *= size
        got, want = run(x)
        outside = np.broadcast_to((want == before).all(axis=1, keepdims=True), want.shape)
        assert 0.3 < outside.mean() < 1
        assert np.abs(got[outside] - want[outside]).max() <= 1e-4 * np.quantile(abs(before), 0.95)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_one_non_finite_value_gives_what_a_direct_sum_does(layer, value):
    run, clean = layer
    x = clean.copy()
    x[(0, 1, *[9] * (x.ndim - 2))] = value
    got, want = run(x)
    assert not np.isfinite(want).all()
    assert_same([got], [want])


@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
def test_an_empty_window_gives_zero_at_any_scale(layer, scale):
    run, clean = layer
    x = clean * np.float32(scale)
    x[(slice(None), slice(None), *[slice(5, 18)] * (x.ndim - 2))] = 0
    got, want = run(x)
    assert (want == 0).any()
    assert not got[want == 0].any()
    assert_same([got], [want])


def test_a_loud_channel_with_small_weights_does_not_hide_an_outlier(tmp_path):
    n = Net()
    x, w = n.input(1, 32, 24, 24, name="x"), n.weights(32, 32, 3, 3)
    n.feeds[x][:, 0] *= 1e5
    w[:, 0] /= 1e5
    (before,) = n.returning(n.Conv(x, w)).expected()
    n.feeds[x][0, 1:, 9, 9] = 1e4
    (got,), (want,) = n.compiled(tmp_path), n.expected()
    assert np.abs(got - want)[want == before].max() < 1e-4


def test_one_large_filter_does_not_hide_an_outlier_from_the_others(tmp_path):
    n = Net()
    x, w = n.input(1, 32, 24, 24), n.weights(32, 32, 3, 3)
    w[0] *= 1e4 * (np.arange(32) == 0)[:, None, None]
    (before,) = n.returning(n.Conv(x, w)).expected()
    n.feeds[x][0, 5, 9, 9] = 5e4
    (got,), (want,) = n.compiled(tmp_path), n.expected()
    assert np.abs(got - want)[:, 1:][(want == before)[:, 1:]].max() < 1e-4


def test_the_check_of_candidates_finds_a_kernel_without_its_guard():
    target = make_target(threads=1)
    task = task_of("conv2d h=20 w=20 cin=16 cout=16 kernel=3 pad=1 tail=bias,relu")
    with LocalRunner(target, timeout=60) as runner:
        schedules = [
            Space(task, target, BUILT_IN.replacing_tunable(kind)).fallback
            for kind in (Winograd, Unguarded)
        ]
        guarded, unguarded = (
            runner.call(TimeKernel(b, CacheState())) for b in runner.build(schedules)
        )
    assert isinstance(guarded, Timing)
    assert unguarded.kind == "wrong_result"


def counting(n, weights=None):
    mask = n.input(values=n.rng.random((1, 16, 24, 24)) < 0.9)
    return n.Conv(mask, np.ones((16, 16, 3, 3), "f") if weights is None else weights, pads=[1] * 4)


STEPS = {
    "equal": lambda n, y: n.Equal(y, 130.0),
    "floor": lambda n, y: n.Floor(y),
    "cast": lambda n, y: n.Cast(y, to=6),
    "divisor": lambda n, y: n.Reciprocal(n.Sub(y, 130.0)),
    "divisor behind exp": lambda n, y: n.IsInf(n.Reciprocal(n.Sub(n.Exp(n.Sub(y, 130.0)), 1.0))),
    "root": lambda n, y: n.Sqrt(n.Sub(y, 130.0)),
    "remainder": lambda n, y: n.Mod(y, 2.0, fmod=1),
    "arg max": lambda n, y: n.ArgMax(y, axis=3),
    "scaled": lambda n, y: n.Floor(n.Mul(y, 1 / 13)),
    "shifted": lambda n, y: n.Ceil(n.Add(n.Add(y, 0.1), -0.1)),
    "pooled": lambda n, y: n.Greater(n.MaxPool(n.Relu(y), kernel_shape=[2, 2]), 131.0),
    "counted again": lambda n, y: n.Floor(n.Conv(y, np.ones((16, 16, 3, 3), "f") / 4)),
}


@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.quick_sample(8)
def test_a_count_is_exact_where_a_step_relies_on_it(tmp_path, step, level):
    n = Net()
    n.returning(STEPS[step](n, counting(n)))
    np.testing.assert_array_equal(n.compiled(tmp_path, opt_level=level), n.expected())


def test_a_count_by_a_dense_layer_keeps_its_scale_apart(tmp_path):
    n = Net()
    count = n.MatMul(n.input(values=np.tri(300)), np.ones((300, 4), "f"))
    n.returning(n.Floor(n.Mul(count, 1 / 7)))
    np.testing.assert_array_equal(n.compiled(tmp_path), n.expected())


def test_an_empty_window_of_one_channel_is_exact_where_the_filter_reads_only_that(tmp_path):
    n = Net()
    weights = (
        np.abs(n.weights(16, 16, 3, 3)) * np.kron(np.eye(2), np.ones((8, 8), "f"))[..., None, None]
    )
    spots = n.input(values=n.rng.random((1, 16, 24, 24)) < 0.02)
    n.returning(n.Greater(n.Conv(spots, weights.astype("f")), 0.0))
    np.testing.assert_array_equal(n.compiled(tmp_path), n.expected())


def test_a_pixel_under_a_masked_tap_is_outside_the_window(tmp_path):
    n = Net()
    x, weights = n.input(1, 32, 24, 24), n.weights(32, 32, 3, 3)
    weights[:5, :, 2] = 0  # as in PixelCNN, these filters see no later row
    n.feeds[x][:, :, 12:] *= 1e6
    n.returning(n.Conv(x, weights, pads=[1] * 4))
    assert_same([n.compiled(tmp_path)[0][:, :5, :12]], [n.expected()[0][:, :5, :12]])


@pytest.mark.parametrize(
    ("build", "plain"),
    [
        (lambda n: n.Floor(counting(n)), True),
        (lambda n: n.Relu(counting(n)), False),
        (lambda n: n.Div(counting(n), 9.0), False),
        (lambda n: n.ArgMax(counting(n, n.weights(16, 16, 3, 3))), False),
        (lambda n: n.Floor(counting(n, n.weights(16, 16, 3, 3).astype("f2").astype("f"))), False),
    ],
)
def test_only_a_layer_that_needs_a_plain_sum_gives_up_winograd(tmp_path, build, plain):
    n = Net()
    (task,) = Workload.of(load_model(n.returning(build(n)).save(tmp_path / "net.onnx"))).tasks
    assert ("conv.winograd" not in Space(task, make_target()).templates) == plain
    assert ('"plain":true' in task.key) == plain
    assert BUILT_IN.read_task(task.key) == task.without_epilogue


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize(
    ("op", "shape", "attributes", "constant"),
    [
        ("Conv", (24, 1, 3, 3), {"group": 24, "pads": [1, 2, 2, 1]}, True),
        ("Conv", (24, 1, 3, 3), {"group": 24, "pads": [1, 2, 2, 1], "strides": [2, 2]}, False),
        ("Conv", (24, 24, 3, 3), {"pads": [1] * 4}, True),
        ("ConvTranspose", (24, 16, 4, 4), {"strides": [2, 2], "pads": [1, 0, 1, 2]}, True),
        ("ConvTranspose", (24, 2, 3, 2), {"strides": [3, 3], "output_padding": [2, 1]}, True),
        ("ConvTranspose", (24, 8, 3, 3), {"dilations": [2, 1]}, True),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")  # in ONNX's reference, from inf times 0
def test_a_non_finite_weight_reaches_the_outputs_that_its_definition_says(
    tmp_path, op, shape, attributes, constant, value
):
    n = Net()
    x, weights = n.input(1, 24, 13, 21), n.weights(*shape)
    weights[1, 0, 0, 0] = weights[2, -1, -1, -1] = weights[3, 0, 1, 0] = value
    n.returning(getattr(n, op)(x, weights if constant else n.input(values=weights), **attributes))
    n.check(tmp_path, onnx_reference=op == "Conv")
