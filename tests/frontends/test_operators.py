"""Each ONNX operator against ONNX Runtime, compiled and through the NumPy reference."""

import numpy as np
import onnx
import pytest

from support.cases.instruction_sets import RUNNABLE, check
from support.nets import Net

UNARY = ["Abs", "Neg", "Relu", "Exp", "Sigmoid", "Tanh", "Sqrt", "HardSwish", "HardSigmoid"]
BINARY = ["Add", "Sub", "Mul", "Div", "Min", "Max", "Less", "LessOrEqual", "Greater"]
BINARY += ["GreaterOrEqual", "Equal"]


@pytest.mark.parametrize("target", RUNNABLE)
def test_elementwise(target, tmp_path):
    n = Net()
    x, row, column = n.input(2, 5, 19), n.input(19), n.input(2, 5, 1)
    outputs = [getattr(n, name)(x) for name in UNARY]
    outputs += [getattr(n, name)(a, b) for name in BINARY for a, b in ((x, row), (row, column))]
    outputs += [
        n.LeakyRelu(x, alpha=0.3),
        n.PRelu(x, row),
        n.Clip(x, "", 0.5),
        n.Clip(x, 1.0, -1.0),
    ]
    outputs += [n.Sum(x, row, column), n.Where(n.Less(row, 0.0), x, column), n.Dropout(x)]
    outputs += [n.HardSigmoid(x, alpha=0.7, beta=0.1), n.Identity(x), n.Add(n.input(), 1.0)]
    check(n.returning(*outputs), tmp_path, target=target)


@pytest.mark.parametrize("target", RUNNABLE)
def test_functions_are_accurate_over_all_floats(target, tmp_path):
    magnitudes = np.concatenate([np.geomspace(1e-20, 1e3, 4000), [0, 88.7, 1e38, np.inf, np.nan]])
    n = Net()
    x = n.input(values=np.concatenate([magnitudes, -magnitudes]))
    n.returning(n.Exp(x), n.Tanh(x), n.Sigmoid(x), n.Relu(x), n.Max(0.0, x), n.Min(x, n.Neg(x)))
    wide = n.feeds[x].astype(np.float64)
    with np.errstate(all="ignore"):
        exact = [np.exp(wide), np.tanh(wide), 1 / (1 + np.exp(-wide))]
        exact += [np.maximum(wide, 0), np.maximum(wide, 0), -np.abs(wide)]
        for got, want in zip(n.compiled(tmp_path, target=target), exact, strict=True):
            np.testing.assert_allclose(got, want.astype(np.float32), rtol=2e-6, atol=1e-37)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_integers_and_casts(dtype, tmp_path):
    n = Net()
    x, y = n.input(3, 21, dtype=dtype), n.input(values=n.rng.integers(1, 9, 21), dtype=dtype)
    outputs = [getattr(n, name)(x, y) for name in BINARY] + [n.Abs(x)]
    floats = n.input(values=n.rng.uniform(0, 100, 13))
    outputs.append(n.Cast(floats, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))))
    for code in ("FLOAT", "BOOL", "INT8", "UINT8", "INT32", "INT64"):
        outputs.append(n.Cast(x, to=getattr(onnx.TensorProto, code)))
    outputs.append(n.Where(n.input(values=n.rng.integers(2, size=21), dtype="bool"), x, y))
    check(n.returning(*outputs), tmp_path, onnx_reference=True)


def test_integer_division_never_traps(tmp_path):
    n = Net()
    a = n.input(values=[7, -7, 7, -(2**31), 5], dtype="int32")
    n.returning(n.Div(a, n.input(values=[2, 2, 0, -1, -1], dtype="int32")))
    assert n.compiled(tmp_path, verify=True)[0].tolist() == [3, -3, 0, -(2**31), -5]


def test_shapes(tmp_path):
    n = Net(opset=18)
    x, ints = n.input(2, 3, 1, 20), np.int64
    batch = n.Unsqueeze(n.Gather(n.Shape(x), ints(0)), ints([0]))
    outputs = [
        n.Reshape(x, n.Concat(batch, n.Constant(value_ints=[-1]), axis=0)),
        n.Reshape(x, ints([0, -1, 4])),
        n.Shape(x, start=1, end=-1),
        *(n.Flatten(x, axis=axis) for axis in (0, -1, 4)),
        *(n.Squeeze(x), n.Squeeze(x, ints([-2])), n.Unsqueeze(x, ints([-1, 0]))),
        *(n.Transpose(x), n.Transpose(x, perm=[2, 0, 3, 1])),
        *(n.Concat(x, n.Relu(x), x, axis=axis) for axis in (0, 1, -1)),
        n.Add(n.Concat(x, x, axis=1), n.weights(6, 1, 1)),
        n.Pad(x, ints([1, 0, 2, 3, 0, 1, 0, 17]), 2.5),
        n.Pad(x, ints([0, -1, 0, -3, 0, 2, 0, -2])),
        n.Pad(x, ints([1, 2]), "", ints([-1])),
        n.Constant(value_float=1.5),
        x,
    ]
    check(n.returning(*outputs), tmp_path)


def test_reductions(tmp_path):
    n = Net(opset=18)
    x = n.input(2, 37, 3, 70)
    outputs = [n.GlobalAveragePool(x), n.GlobalMaxPool(x), n.Softmax(x), n.Softmax(x, axis=1)]
    for op in (n.ReduceMean, n.ReduceSum, n.ReduceMax):
        outputs += [op(x), op(x, np.int64([0, 2]), keepdims=0), op(x, np.int64([-1, 1]))]
    outputs += [n.ReduceSum(x, noop_with_empty_axes=1), n.ReduceMax(n.input(5, 1), np.int64([1]))]
    check(n.returning(*outputs), tmp_path)


def test_a_long_mean_keeps_its_precision(tmp_path):
    n = Net()
    n.returning(n.ReduceMean(n.input(values=np.full((1_000_000, 2), 0.1)), axes=[0]))
    np.testing.assert_allclose(n.compiled(tmp_path)[0], 0.1, rtol=3e-5)


@pytest.mark.parametrize("opset", [7, 10])
def test_attributes_of_old_opsets(opset, tmp_path):
    n = Net(opset=opset)
    x = n.input(2, 3, 1, 5)
    stats = [n.weights(3), n.weights(3), n.weights(3), np.abs(n.weights(3))]
    outputs = [n.Clip(x, min=0.0, max=0.4), n.Pad(x, pads=[0, 0, 1, 2] * 2, value=-1.0)]
    outputs += [n.Softmax(x), n.Squeeze(x, axes=[2]), n.Unsqueeze(x, axes=[1])]
    outputs += [n.ReduceSum(x, axes=[1]), n.Dropout(x, ratio=0.3)]
    check(n.returning(*outputs, n.BatchNormalization(x, *stats, epsilon=0.1)), tmp_path)


def test_the_newest_opset(tmp_path):
    n = Net(opset=onnx.defs.onnx_opset_version())
    y = n.Relu(n.Conv(n.input(1, 2, 6, 6), n.weights(4, 2, 3, 3)))
    n.returning(n.Reshape(n.Cast(y, to=onnx.TensorProto.FLOAT), np.int64([4, -1])))
    check(n, tmp_path, onnx_reference=True)


def test_matrix_products(tmp_path):
    n = Net()
    pairs = [((5,), (5,)), ((4, 5), (5,)), ((5,), (2, 5, 3)), ((2, 1, 4, 5), (3, 5, 17))]
    pairs += [((2, 3, 4, 5), (2, 1, 5, 9)), ((4, 5), (2, 5, 20)), ((2, 7, 33), (33, 2))]
    outputs = [n.MatMul(n.input(*a), w(*b)) for a, b in pairs for w in (n.weights, n.input)]
    keys = n.Transpose(n.input(2, 9, 3, 16), perm=[0, 2, 3, 1])
    outputs.append(n.MatMul(n.Transpose(n.input(2, 40, 3, 16), perm=[0, 2, 1, 3]), keys))
    outputs.append(
        n.Gemm(n.input(6, 4), n.input(9, 6), n.input(4, 1), transA=1, transB=1, beta=0.5)
    )
    outputs.append(n.Gemm(n.input(4, 6), n.weights(6, 9), alpha=-2.0))
    check(n.returning(*outputs), tmp_path)


def test_integer_convolution_with_zero_points(tmp_path):
    n = Net()
    x, w = (
        n.input(1, 4, 7, 7, dtype="uint8"),
        n.rng.integers(256, size=(6, 2, 3, 3), dtype=np.uint8),
    )
    check(
        n.returning(n.ConvInteger(x, w, np.uint8(131), np.uint8(7), pads=[1] * 4, group=2)),
        tmp_path,
    )


def window(rng, rank, dilated=True):
    kernel = rng.integers(1, 5, rank)
    attributes = {"kernel_shape": kernel.tolist(), "strides": rng.integers(1, 4, rank).tolist()}
    if rng.random() < 0.3:
        return {**attributes, "auto_pad": str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))}
    attributes["dilations"] = rng.integers(1, 3 if dilated else 2, rank).tolist()
    return {**attributes, "pads": rng.integers(0, np.tile(kernel, 2)).tolist()}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.quick_sample(1)
def test_windows(seed, tmp_path):
    n, outputs = Net(opset=22, seed=seed), []
    for _ in range(5):
        rank, groups, cin, cout = n.rng.integers(1, [3, 4, 6, 12]).tolist()
        size = n.rng.integers(8, 14, rank).tolist()
        x, attributes = n.input(2, groups * cin, *size), window(n.rng, rank)
        kernel = attributes["kernel_shape"]
        bias = n.weights(groups * cout)
        outputs.append(
            n.Conv(x, n.weights(groups * cout, cin, *kernel), bias, group=groups, **attributes)
        )
        extra = n.rng.integers(0, attributes["strides"]).tolist()
        weights = n.weights(groups * cin, cout, *kernel)
        outputs.append(
            n.ConvTranspose(x, weights, bias, group=groups, output_padding=extra, **attributes)
        )
        wanted = [
            (s - 1) * 2 + k + int(n.rng.integers(-3, 2)) for s, k in zip(size, kernel, strict=True)
        ]
        outputs.append(
            n.ConvTranspose(x, weights, group=groups, strides=[2] * rank, output_shape=wanted)
        )
        for ceil_mode in (0, 1):
            attributes = window(n.rng, rank)
            if "auto_pad" in attributes:  # ONNX Runtime pads by a negative amount otherwise
                attributes["strides"] = np.minimum(
                    attributes["strides"], attributes["kernel_shape"]
                ).tolist()
            outputs.append(n.MaxPool(x, ceil_mode=ceil_mode, **attributes))
            outputs.append(
                n.AveragePool(x, ceil_mode=ceil_mode, count_include_pad=seed % 2, **attributes)
            )
    check(n.returning(*outputs), tmp_path)
