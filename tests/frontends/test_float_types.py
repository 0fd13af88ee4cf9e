"""Values of float64, bfloat16 and the 8-bit floats, as inputs, outputs and between the two."""

import math
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilewright
from support import in_process
from support.cases.ranges import ints
from support.lite import Lite
from support.nets import Net, assert_same
from tilewright.cli.main import main
from tilewright.compiler.verify import Verification
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model
from tilewright.graph.tensor import FLOAT8S


def doubles(n, *shape):
    return n.input(*shape, dtype="float64")


def assert_same_doubles(results, expected):
    for at, (got, want) in enumerate(zip(results, expected, strict=True)):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), f"output {at}"
        bound = 1e-13 * np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, err_msg=f"output {at}")


def functions(n):
    x = doubles(n, 19)
    names = ("Exp", "Log", "Tanh", "Sigmoid", "Sin", "Sqrt", "Round", "Floor", "Softplus", "Selu")
    return [*(getattr(n, name)(x) for name in names), n.Pow(n.Abs(x), x), n.LeakyRelu(x)]


def comparisons_and_casts(n):
    x = n.input(dtype="float64", values=[1 + 2.0**-40, 1, 2.0**53 - 1, -3.9, 1e300, np.nan])
    whole = n.Cast(n.Slice(x, ints(0), ints(4)), to=TensorProto.INT64)
    outputs = [n.Greater(x, np.float64(1)), n.Max(x, np.float64(1 + 2.0**-45)), n.Clip(x)]
    return [*outputs, whole, n.Cast(whole, to=TensorProto.DOUBLE), n.Cast(x, to=TensorProto.FLOAT)]


def reductions(n):
    x = doubles(n, 3, 5, 21)
    kinds = ("Sum", "Mean", "Max", "Prod", "LogSumExp")
    outputs = [getattr(n, f"Reduce{kind}")(x, ints(1)) for kind in kinds]
    return [*outputs, n.Softmax(x), n.ArgMax(x), n.CumSum(x, ints(2)[0]), n.Transpose(x)]


def products(n):
    x, w = doubles(n, 13, 7), n.rng.normal(size=(37, 7))
    return [
        n.Relu(n.Gemm(x, w, n.rng.normal(size=37), transB=1)),
        n.Transpose(n.MatMul(doubles(n, 2, 1, 3, 13), n.MatMul(x, doubles(n, 3, 7, 9)))),
        n.MatMul(x, doubles(n, 7)),
    ]


def windows(n):
    x = doubles(n, 2, 4, 7, 6)
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
    return [
        n.Conv(x, n.rng.normal(size=(6, 2, 3, 2)), n.rng.normal(size=6), group=2, **window),
        n.ConvTranspose(x, doubles(n, 4, 3, 3, 2), output_padding=[1, 0], **window),
        n.Conv(doubles(n, 1, 3, 9), doubles(n, 3, 1, 4), group=3),
        n.AveragePool(x, kernel_shape=[2, 3], pads=[1, 1, 0, 1]),
    ]


@pytest.mark.parametrize("make", [functions, comparisons_and_casts, reductions, products, windows])
def test_float64_keeps_all_of_its_digits(make, tmp_path):
    n = Net(opset=18)
    path = n.returning(*make(n)).save(tmp_path / "net.onnx")
    with np.errstate(all="ignore"):
        expected = n.expected(onnx_reference=True)
    for level in (0, 3):
        assert_same_doubles(in_process.outputs(path, n.feeds, opt_level=level), expected)


def wide_layer(batch):
    n = Net()
    x = doubles(n, batch, 5)
    return n.returning(n.Erf(n.MatMul(x, n.rng.normal(size=(5, 3)))))


def test_a_float64_library_takes_ranges_and_is_verified(tmp_path):
    n = wide_layer("b")
    n.feeds["x0"] = x = n.rng.normal(size=(3, 5))
    weights = np.frombuffer(n.graph.initializer[0].raw_data).reshape(5, 3)
    results = n.compiled(tmp_path, input_shapes="x0:[1..4,5]", verify=True)
    assert_same_doubles(results, [np.vectorize(math.erf)(x @ weights)])


@pytest.mark.parametrize(("through_float32", "is_noticed"), [(False, True), (True, False)])
def test_verify_allows_float32_errors_only_behind_float32(through_float32, is_noticed, tmp_path):
    n = Net()
    y = n.Exp(n.input(9, dtype="float32" if through_float32 else "float64"))
    path = n.returning(n.Cast(y, to=TensorProto.DOUBLE, output="y")).save(tmp_path / "net.onnx")
    verification = Verification([load_model(path)], path)
    references = verification.references()
    results = [[{"y": run.outputs["y"] * (1 + 1e-8)} for run in own] for own in references]
    assert bool(verification.problem(references, results)) == is_noticed


@pytest.mark.parametrize("target", ["cuda-emulated", "cortex-m4"])
def test_a_target_without_float64_names_the_node(target, tmp_path):
    n = Net()
    wide = n.Cast(n.input(3), to=TensorProto.DOUBLE, output="wide")
    path = n.returning(n.Cast(n.Sqrt(wide), to=TensorProto.FLOAT)).save(tmp_path / "net.onnx")
    output = tmp_path / ("net.a" if target == "cortex-m4" else "net.so")
    with pytest.raises(InputError, match="does not support float64, which 'wide' has"):
        tilewright.compile(path, output, target=target)


def test_tflite_casts_to_float64_and_computes_nothing_in_it(tmp_path):
    m = Lite()
    m.returning(m.CAST(m.input(5, dtype="int32"), dtype="float64")).check(tmp_path)
    m = Lite()
    assert "ABS with float64 data" in m.refusal(tmp_path, m.ABS(m.input(5, dtype="float64")))


@pytest.mark.parametrize("dtype", ["bfloat16", *FLOAT8S])
def test_casts_are_right_at_every_code_and_between_the_codes(dtype, tmp_path):
    size = np.dtype(dtype).itemsize
    codes = np.arange(256**size).astype(f"u{size}").view(dtype)
    values = codes.astype(np.float32)
    with np.errstate(all="ignore"):
        ties = values[:-1] + np.diff(values) / 2
        near = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
        floats = np.concatenate([values, ties, *near, values * np.float32(1.04), values * 1024])
        expected = [values, floats.astype(dtype)]
    n, to = Net(opset=21), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    widened = n.Cast(n.input(dtype=dtype, values=codes), to=TensorProto.FLOAT)
    n.returning(widened, n.Cast(n.input(values=floats), to=to, saturate=0))
    results = in_process.outputs(n.save(tmp_path / "net.onnx"), n.feeds)
    for got, want in zip(results, expected, strict=True):
        assert got.dtype == want.dtype
        got, want = got.astype(np.float32), want.astype(np.float32)
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[got == 0]))


@pytest.fixture(scope="module")
def bfloat16_layer(tmp_path_factory):
    """A verified library, its input, and its exact result."""
    folder, n = tmp_path_factory.mktemp("bfloat16"), Net()
    x, w = (
        n.input(dtype="bfloat16", values=n.weights(2, 512)),
        n.weights(512, 512).astype("bfloat16"),
    )
    n.returning(n.Relu(n.MatMul(x, w), output="y")).compiled(folder, verify=True)
    exact = np.maximum(n.feeds[x].astype(float) @ w.astype(float), 0)
    return folder / "net.so", n.feeds[x], exact


def test_bfloat16_is_rounded_once_and_its_weights_take_two_bytes(bfloat16_layer):
    library, x, exact = bfloat16_layer
    with tilewright.load(library) as model:
        y = model.run({"x0": x})["y"]
    assert y.dtype == "bfloat16"
    np.testing.assert_allclose(y.astype(float), exact, rtol=2**-8, atol=1e-7)
    assert library.stat().st_size < 3 * 512 * 512


def test_run_reads_and_writes_bfloat16_as_raw_bytes(bfloat16_layer, tmp_path):
    (library, x, exact), files = bfloat16_layer, [tmp_path / "x.npz", tmp_path / "y.npz"]
    np.savez(files[0], x0=x)
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(library), "--inputs", str(files[0]), "--outputs", str(files[1])])
    y = np.load(files[1])["y"].view("bfloat16")
    np.testing.assert_allclose(y.astype(float), exact, rtol=2**-8, atol=1e-7)


def test_loading_bfloat16_without_ml_dtypes_says_what_to_install(bfloat16_layer):
    code = (
        "import sys; sys.modules['ml_dtypes'] = None; import tilewright as t; t.load(sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-c", code, bfloat16_layer[0]], capture_output=True)
    assert b"InputError" in done.stderr and b"pip install ml_dtypes" in done.stderr


def test_integer_powers_wrap_and_round_towards_zero(tmp_path):
    n = Net()
    pairs = [(3, 39), (-2, 5), (0, 0), (2, 64), (2, -1), (1, -7), (-1, -7), (-1, -8)]
    base, exponent = (n.input(dtype="int64", values=own) for own in zip(*pairs, strict=True))
    path = n.returning(n.Pow(base, exponent)).save(tmp_path / "net.onnx")
    assert in_process.outputs(path, n.feeds)[0].tolist() == [3**39, -32, 1, 0, 0, 1, -1, 1]


def test_a_table_of_doubles_may_have_the_length_of_a_range(tmp_path):
    n = Net()
    x = n.input("t", 2)
    length = n.Cast(n.Gather(n.Shape(x), np.int64(0)), to=TensorProto.DOUBLE)
    places = n.Unsqueeze(n.Range(np.float64(0), length, np.float64(1)), ints(1))
    angles = n.Mul(places, np.array([1e7 + 0.1, 0.01]))  # too large for a sine in float32
    n.returning(n.Mul(x, n.Cast(n.Sin(angles), to=TensorProto.FLOAT)))
    n.feeds[x] = n.weights(3, 2)
    assert_same(n.compiled(tmp_path, input_shapes="x0:[1..4,2]"), n.expected())


def test_float8_weights_with_one_scale_take_two_bytes(tmp_path):
    n = Net(opset=21)
    codes = (100 * n.weights(512, 512)).astype("float8_e4m3fn")
    n.returning(n.MatMul(n.input(2, 512), n.DequantizeLinear(codes, 0.03)))
    assert_same(n.compiled(tmp_path), n.expected())
    assert (tmp_path / "net.so").stat().st_size < 3 * 512 * 512
