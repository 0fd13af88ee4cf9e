"""3-D convolutions, pools and resizes, against ONNX Runtime and LiteRT."""

import numpy as np
import pytest

import tilewright
from support import arm, in_process
from support.lite import SAME, VALID, Lite
from support.nets import Net, assert_same, onnxruntime_outputs
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.workload import Workload
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model
from tilewright.graph.frontends.op_spec import model_of_op
from tilewright.search_space.space import Space

PADS = [1] * 6
# The operator, the shape of its weights if it has any, and its attributes.
WINDOWS = [
    ("Conv", (5, 8, 3, 2, 3), {"pads": [2, 0, 1, 1, 1, 0], "strides": [2, 1, 3]}),
    ("Conv", (20, 4, 2, 3, 1), {"group": 2, "dilations": [3, 1, 1]}),
    ("Conv", (8, 1, 3, 3, 3), {"group": 8, "auto_pad": "SAME_LOWER", "strides": [2, 2, 1]}),
    ("ConvTranspose", (8, 17, 2, 2, 2), {"strides": [2, 2, 2]}),
    (
        "ConvTranspose",
        (8, 3, 3, 3, 3),
        {"strides": [2] * 3, "pads": PADS, "output_padding": [1] * 3},
    ),
    ("ConvTranspose", (8, 2, 2, 1, 3), {"group": 4, "strides": [3, 1, 2], "dilations": [2, 1, 1]}),
    ("MaxPool", None, {"kernel_shape": [3, 2, 2], "strides": [2, 2, 3], "ceil_mode": 1}),
    ("AveragePool", None, {"kernel_shape": [3, 3, 2], "pads": PADS}),
    ("AveragePool", None, {"kernel_shape": [2, 3, 2], "pads": PADS, "count_include_pad": 1}),
    ("LpPool", None, {"kernel_shape": [2, 3, 2], "pads": PADS, "strides": [2, 1, 2]}),
    ("LpPool", None, {"kernel_shape": [2, 2, 2], "p": 3, "dilations": [2, 1, 2]}),
    ("LpPool", None, {"kernel_shape": [3, 2, 2], "p": 1, "strides": [2, 2, 3], "ceil_mode": 1}),
    ("GlobalLpPool", None, {"p": 3}),
]


@pytest.mark.parametrize(("operator", "kernel", "attributes"), WINDOWS)
def test_windows_match_onnx_runtime(operator, kernel, attributes, tmp_path):
    n = Net(opset=19)
    operands = [n.input(2, 8, 6, 5, 7), *([n.weights(*kernel)] if kernel else [])]
    n.returning(getattr(n, operator)(*operands, **attributes)).check(tmp_path, levels=[3])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("origin", ["half_pixel", "align_corners"])
def test_resizes_of_three_axes_by_any_scale(mode, origin, tmp_path):
    n = Net()
    scales = np.float32([1, 1, 2, 0.5, 1.7])
    y = n.Resize(
        n.input(1, 3, 4, 7, 5), "", scales, mode=mode, coordinate_transformation_mode=origin
    )
    n.returning(y).check(tmp_path, levels=[3])


def crop(n, *operands, **attributes):
    roi = np.float32([0, 0, 0.1, 1.2, 1, 1, 0.8, -0.3])
    attributes |= {
        "coordinate_transformation_mode": "tf_crop_and_resize",
        "extrapolation_value": 9.0,
    }
    return n.returning(n.Resize(n.input(1, 2, 7, 6), roi, *operands, **attributes))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("size", [(5, 9), (1, 4)])
def test_crops_match_onnx_runtime(mode, size, tmp_path):
    crop(Net(), "", np.int64([1, 2, *size]), mode=mode).check(tmp_path, levels=[3])


def test_a_crop_to_the_same_size_still_crops(tmp_path):
    n = crop(Net(opset=19), "", np.int64([1, 2, 7, 6]), mode="linear")
    n.check(tmp_path, levels=[3], onnx_reference=True)


def test_a_crop_by_scales_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a roi and scales \(give sizes\)"):
        load_model(crop(Net(), np.float32([1, 1, 2, 2])).save(tmp_path / "net.onnx"))


@pytest.mark.parametrize("padding", [SAME, VALID])
@pytest.mark.parametrize(("strides", "dilations"), [((2, 1, 3), (1, 1, 1)), ((1, 1, 1), (2, 1, 2))])
def test_tflite_convolutions_match_litert(padding, strides, dilations, tmp_path):
    n, options = Lite(), {"padding": padding, "fused_activation_function": 1}
    for axis, stride, dilation in zip("dhw", strides, dilations, strict=True):
        options |= {f"stride_{axis}": stride, f"dilation_{axis}_factor": dilation}
    x, w = n.input(2, 7, 5, 8, 3), n.weights(3, 2, 4, 3, 5)
    y = n.CONV_3D(x, w, n.constant(5), **options)
    n.agrees(tmp_path, y, n.CONV_3D_TRANSPOSE([2, 7, 5, 8, 3], w, y, n.constant(3), **options))


def layer(n, *shape, convert=np.asarray):
    return n.returning(
        n.Conv(n.input(*shape, name="x"), convert(n.weights(16, 16, 3, 3, 3)), pads=PADS)
    )


@pytest.mark.parametrize("outlier", [1e12, np.nan])
def test_winograd_keeps_an_outlier_in_its_windows(outlier, tmp_path):
    n = layer(Net(), 1, 16, 6, 12, 12)
    path = n.save(tmp_path / "net.onnx")
    (task,) = Workload.of(load_model(path)).tasks
    assert Space(task, make_target()).fallback.template.name == "conv.winograd"
    (clean,) = n.expected()
    n.feeds["x"][0, 3, 2, 5, 6] = outlier
    (result,) = in_process.outputs(path, n.feeds)
    reached = np.zeros(clean.shape, bool)
    reached[..., 1:4, 4:7, 5:8] = True
    assert_same([result[~reached]], [clean[~reached]])
    assert not (np.abs(result[reached]) < 1e6).any()


@pytest.mark.slow
def test_all_three_sizes_take_ranges(tmp_path):
    n = Net()
    x = n.Conv(n.input(1, 16, "d", "h", "w", name="x"), n.weights(48, 16, 3, 3, 3), pads=PADS)
    x = n.MaxPool(x, kernel_shape=[2] * 3, strides=[2] * 3)
    n.returning(n.ConvTranspose(x, n.weights(48, 2, 3, 3, 3), strides=[2] * 3))
    path = n.save(tmp_path / "net.onnx")
    built = tilewright.compile(path, tmp_path / "net.so", input_shapes="x:[1,16,2..9,2..12,2..13]")
    with tilewright.load(built.library) as model:
        for size in ((9, 12, 13), (2, 2, 2), (5, 11, 4), (8, 3, 9)):
            feeds = {"x": n.rng.standard_normal((1, 16, *size), np.float32)}
            assert_same(list(model.run(feeds).values()), onnxruntime_outputs(path, feeds))


def test_quantised_convolutions_match_onnx_runtime(tmp_path):
    n = Net()
    x, w = n.input(1, 8, 4, 5, 6, dtype="uint8"), n.rng.integers(-60, 60, (20, 8, 3, 3, 3), np.int8)
    n.returning(n.ConvInteger(x, w, np.uint8(100), pads=PADS)).check(tmp_path, levels=[3])


@pytest.mark.parametrize("target", ["cortex-a76", "cortex-m4"])
def test_layers_on_arm(target, arm_linux, arm_board, tmp_path):
    n = Net()
    codes = n.rng.integers(-60, 60, (20, 8, 2, 3, 2), np.int8)
    sums = n.ConvInteger(n.input(1, 8, 3, 4, 5, dtype="uint8"), codes, np.uint8(100), pads=PADS)
    y = n.Conv(n.input(1, 8, 3, 8, 8), n.weights(8, 8, 3, 3, 3), pads=PADS)
    y = n.Conv(y, n.weights(8, 1, 2, 3, 3), group=8)
    y = n.MaxPool(y, kernel_shape=[2] * 3, strides=[2] * 3)
    n.returning(sums, n.ConvTranspose(y, n.weights(8, 2, 3, 3, 3), strides=[2] * 3))
    arm.check(n, tmp_path, target)


def test_an_error_budget_holds(tmp_path):
    n = layer(Net(), 1, 16, 3, 4, 5)
    (samples := tmp_path / "samples").mkdir()
    for at in range(4):
        np.savez(samples / f"{at}.npz", x=n.rng.standard_normal((1, 16, 3, 4, 5), np.float32))
    (result,), (exact,) = n.compiled(tmp_path, max_error=0.01, samples=samples), n.expected()
    assert np.linalg.norm(result - exact) < 0.01 * np.linalg.norm(exact)


def test_float16_weights_stay_compressed(tmp_path):
    n = Net()
    layer(n, 1, 16, 3, 8, 8, convert=lambda w: n.Cast(w.astype(np.float16), to=1))
    (task,) = Workload.of(load_model(n.save(tmp_path / "net.onnx"))).tasks
    assert task.title.endswith("float16 weights")
    n.check(tmp_path, levels=[3])


@pytest.mark.parametrize("channels", [16, 70])
def test_threads_share_the_normalisation_of_a_large_volume(channels, tmp_path):
    n = Net()
    x = n.Conv(n.input(2, 1, 25, 27, 29), n.weights(channels, 1, 1, 1, 1), n.weights(channels))
    x = n.InstanceNormalization(x, n.weights(channels), n.weights(channels))
    n.returning(n.MaxPool(n.Relu(x), kernel_shape=[2] * 3, strides=[2] * 3))
    n.check(tmp_path, levels=[3], threads=2)


def test_an_operator_can_be_named_for_tuning():
    (task,) = Workload.of(
        model_of_op("conv3d d=4 h=5 w=6 cin=2 cout=3 kernel=3x1x2 stride=2")
    ).tasks
    assert task.title == "conv3d 1x4x5x6x2 k3x1x2 s2x2x2 -> 3"


def test_a_gpu_refuses_a_3d_convolution_by_name(tmp_path):
    path = layer(Net(), 1, 16, 4, 4, 4).save(tmp_path / "net.onnx")
    with pytest.raises(InputError, match="a 3-D convolution, in 'conv0'"):
        tilewright.compile(path, tmp_path / "net.so", target="cuda:sm_90")
