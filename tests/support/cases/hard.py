"""Shapes and patterns that model compilers are known to get wrong."""

import numpy as np
import onnx

import tilewright
from support.nets import Net, assert_same
from support.paths import REPOSITORY

DECONV = "ConvTranspose"
ONE = {"pads": [1] * 4}
TWO = {"strides": [2, 2]}
WIDE = {"pads": [0, 256, 0, 256]}
# The operator, the shapes of its input and its weights, and its attributes.
LAYERS = {
    "deconv_stride_128": (DECONV, [(1, 512, 1, 128), (512, 1, 1, 512)], {"strides": [1, 128], **WIDE}),
    "deconv_stride_5": (DECONV, [(1, 32, 512, 128), (32, 1, 1, 512), (1,)], {"strides": [1, 5], **WIDE}),
    "deconv_kernel_is_stride": (DECONV, [(1, 8, 16, 16), (8, 3, 2, 2)], TWO),
    "deconv_output_padding": (DECONV, [(1, 3, 28, 28), (3, 6, 3, 3), (6,)], {"output_padding": [1, 1], **ONE, **TWO}),
    "deconv_same_upper": (DECONV, [(1, 1, 4, 4), (1, 1, 3, 3)], {"auto_pad": "SAME_UPPER", **TWO}),
    "deconv_groups": (DECONV, [(1, 4, 8, 8), (4, 2, 3, 3)], {"output_padding": [1, 1], "group": 2, **ONE, **TWO}),
    "deconv_dilated": (DECONV, [(1, 1, 50, 50), (1, 3, 3, 5)], {"strides": [2, 1], "pads": [4, 2] * 2, "dilations": [3, 1]}),
    "conv_odd_size": ("Conv", [(1, 80, 73, 73), (192, 80, 3, 3)], {}),
    "conv_1x1_padded": ("Conv", [(1, 3, 6, 6), (1, 3, 1, 1), (1,)], {**ONE, **TWO}),
    "conv_same_dilated": ("Conv", [(1, 16, 16, 16), (16, 16, 3, 3)], {"dilations": [2, 2], "auto_pad": "SAME_UPPER"}),
    "conv_multiplier": ("Conv", [(2, 5, 9, 11), (15, 1, 3, 2), (15,)], {"strides": [2, 1], "pads": [0, 1, 2, 0], "group": 5}),
    "conv_1d": ("Conv", [(1, 7, 101), (13, 7, 5)], {"strides": [3], "pads": [2, 1]}),
    "vector_on_the_left": ("MatMul", [(3,), (3, 1)], {}),
    "gemm_scaled": ("Gemm", [(5, 3), (5, 7), (1,)], {"transA": 1, "alpha": 0.5, "beta": 2.0}),
    "mean_last_window": ("AveragePool", [(1, 3, 17, 17)], {"kernel_shape": [2, 2], "ceil_mode": 1, "count_include_pad": 1, **ONE, **TWO}),
    "max_window_outside": ("MaxPool", [(4, 4, 12, 12)], {"kernel_shape": [1, 1], "ceil_mode": 1, **TWO}),
}  # fmt: skip


def rounded_away_from_zero(n, sums, fill):
    zero, one, two = (fill(number) for number in range(3))
    return [n.Add(sums, n.Where(n.GreaterOrEqual(sums, zero), one, two))]


def int8_conv_used_twice(n):
    weights = n.rng.integers(-128, 128, (3, 1, 2, 2), np.int8)
    sums = n.ConvInteger(n.input(2, 1, 2, 4, dtype="int8"), weights)
    return rounded_away_from_zero(n, sums, lambda v: np.full((2, 3, 1, 3), v, np.int32))


def int8_conv_with_run_time_weights(n):
    def fill(number):
        value = onnx.numpy_helper.from_array(np.int32([number]))
        return n.ConstantOfShape(np.int64([2, 3, 1, 3]), value=value)

    sums = n.ConvInteger(n.input(2, 1, 2, 4, dtype="int8"), n.input(3, 1, 2, 2, dtype="int8"))
    return rounded_away_from_zero(n, sums, fill)


def run_time_weights(n):
    down = n.Conv(n.input(1, 6, 10, 10), n.input(20, 6, 3, 3))
    return [n.ConvTranspose(down, n.input(20, 5, 3, 3), **TWO)]


def output_and_operand(n):
    y = n.Conv(n.input(1, 5, 9, 9), n.weights(19, 5, 3, 3), n.weights(19), **ONE)
    return [y, n.Mul(y, n.Sigmoid(y))]


def groups_plus_full_constant(n):
    y = n.Conv(n.input(1, 136, 28, 28), n.weights(136, 34, 1, 1), n.weights(136), group=4)
    return [n.Add(y, n.weights(136 * 28 * 28).reshape(1, 136, 28, 28))]


def swapped_axes_between_convs(n):
    y = n.Conv(n.input(1, 1, 24, 48), n.weights(1, 1, 1, 1), n.weights(1))
    return [n.Conv(n.Transpose(y, perm=[0, 1, 3, 2]), n.weights(1, 1, 1, 1), n.weights(1))]


def zeros_before_max_pool(n):
    padded = n.Pad(n.Sub(n.input(1, 3, 7, 7), 3.0), np.int64([0, 0, 1, 1] * 2))
    return [n.MaxPool(padded, kernel_shape=[3, 3], strides=[3, 3])]


def bias_adds_a_rank(n):
    return [n.Add(n.MatMul(n.input(3, 2), n.weights(2, 2)), n.weights(1, 1, 2))]


def vector_input(n):
    y = n.Reshape(n.input(1), np.int64([-1, 1]))
    for size in (1, 16):
        y = n.Relu(n.Gemm(y, n.weights(16, size), n.weights(16), transB=1))
    return [n.Gemm(y, n.weights(1, 16), n.weights(1), transB=1)]


PATTERNS = [
    *(int8_conv_used_twice, int8_conv_with_run_time_weights, run_time_weights, output_and_operand),
    *(groups_plus_full_constant, swapped_axes_between_convs, zeros_before_max_pool),
    *(bias_adds_a_rank, vector_input),
]


def case(name):
    n = Net(opset=22)
    if name in LAYERS:
        op_type, (data, *weights), attributes = LAYERS[name]
        operands = [n.input(*data), *(n.weights(*shape) for shape in weights)]
        n.returning(getattr(n, op_type)(*operands, **attributes))
    else:
        n.returning(*next(p for p in PATTERNS if p.__name__ == name)(n))
    # ONNX Runtime refuses the one, and has no kernel for the others.
    return n, n.expected(onnx_reference=name == "conv_same_dilated" or "int8" in name)


NAMES = [*LAYERS, *(pattern.__name__ for pattern in PATTERNS)]


REAL = sorted(REPOSITORY.parent.glob("shared/cases/*/model.*"))  # none, in a bare clone


def feeds_and_expected(model):
    feeds, expected = (np.load(model.with_name(f"{name}.npz")) for name in ("inputs", "expected"))
    return dict(feeds), list(expected.values())


def assert_as_published(results, model):
    expected, bound = feeds_and_expected(model)[1], model.with_name("tolerance.txt")
    if bound.exists():
        np.testing.assert_allclose(results, expected, rtol=0, atol=float(bound.read_text()))
    else:
        assert_same(results, expected)


def check_real_model(model, folder, **flags):
    feeds, _ = feeds_and_expected(model)
    flags["input_shapes"] = {name: x.shape for name, x in feeds.items()}
    library = tilewright.compile(model, folder / "m.so", **flags).library
    assert_as_published(list(tilewright.load(library).run(feeds).values()), model)
