"""ONNX's quantised operators, and models as ONNX Runtime's quantiser writes them."""

import numpy as np
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import tilewright
from support.cases.quantised import classifier, quantised
from support.nets import Net, assert_same, onnxruntime_outputs
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.workload import Workload
from tilewright.errors import InputError, TilewrightError
from tilewright.graph.frontends.load import load_model
from tilewright.search_space.schedule import Schedule


def outputs(path, feeds, **flags):
    library = tilewright.compile(path, path.with_suffix(".so"), **flags).library
    with tilewright.load(library) as loaded:
        return list(loaded.run(feeds).values())


def data_types(path):
    return [task.operands[0].dtype for task in Workload.of(load_model(path)).tasks]


@pytest.mark.parametrize("form", QuantFormat)
@pytest.mark.parametrize(
    ("data", "weights", "per_channel"),
    [("QUInt8", "QInt8", True), ("QInt8", "QInt8", False), ("QUInt8", "QUInt8", False)],
)
@pytest.mark.quick_sample(2)
def test_static_quantisation(form, data, weights, per_channel, tmp_path):
    net, types = (
        classifier(),
        {"activation_type": QuantType[data], "weight_type": QuantType[weights]},
    )
    # Without VNNI, ONNX Runtime's own sums of uint8 times int8 saturate unless weights have 7 bits.
    types["reduce_range"] = (form, data, weights) == (QuantFormat.QOperator, "QUInt8", "QInt8")
    path = quantised(net, tmp_path, quant_format=form, per_channel=per_channel, **types)
    (expected,) = onnxruntime_outputs(path, net.feeds)
    plain, fused = (outputs(path, net.feeds, opt_level=level, verify=True) for level in (0, 3))
    assert_same(plain, fused)
    assert np.abs(fused[0] - expected).max() <= 2 / 255 * np.ptp([*expected.flat, 0])
    # Its other form leaves a transposed convolution in floats.
    assert data_types(path).count("float32") == (form == QuantFormat.QOperator)


def test_dynamic_quantisation(tmp_path):
    n, path = Net(), tmp_path / "codes.onnx"
    image = n.Conv(n.input(1, 5, 9, 9), n.weights(7, 5, 3, 3), n.weights(7), pads=[1] * 4)
    n.returning(image, n.MatMul(n.input(2, 11, 70), n.weights(70, 33)))
    quantization.quantize_dynamic(
        n.save(tmp_path / "float.onnx"), path, weight_type=QuantType.QUInt8
    )
    assert_same(outputs(path, n.feeds), onnxruntime_outputs(path, n.feeds))
    assert "float32" not in data_types(path)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_ties_go_to_even_and_the_ends_saturate(dtype, tmp_path):
    n = Net(opset=21)
    x = n.input(values=[*np.arange(-700, 700) / 4, 1e9, -1e9, 3e38, np.inf, -np.inf])
    codes = n.QuantizeLinear(x, 0.5, np.asarray(3, dtype))
    n.returning(codes, n.DequantizeLinear(codes, 0.25, np.asarray(7, dtype))).check(tmp_path)


def test_weights_alone_are_folded_into_floats(tmp_path):
    n = Net()
    codes, scales = n.rng.integers(-127, 128, (9, 6), np.int8), np.float32([1, 2, 3, 4, 5, 6]) / 99
    n.returning(n.MatMul(n.input(4, 9), n.DequantizeLinear(codes, scales))).check(tmp_path)
    assert data_types(tmp_path / "net.onnx") == ["float32"]


def test_scales_that_differ_within_a_sum_keep_a_layer_in_floats(tmp_path):
    n = Net()
    x = n.DequantizeLinear(n.input(4, 6, dtype="uint8"), 0.1, np.uint8(9))
    codes, scales = n.rng.integers(-127, 128, (6, 6), np.int8), np.float32([1, 2, 3, 4, 5, 6]) / 99
    n.returning(n.MatMul(x, n.DequantizeLinear(codes, scales, axis=0))).check(tmp_path)


def test_calibrating_again_changes_no_task(tmp_path):
    def ids(spread):
        net = classifier()
        net.feeds = {name: spread * x + spread / 2 for name, x in net.feeds.items()}
        path = quantised(net, tmp_path, activation_type=QuantType.QUInt8)
        return [task.id for task in Workload.of(load_model(path)).tasks]

    assert ids(1.0) == ids(3.0)


def test_sums_that_could_pass_32_bits_stay_in_floats(tmp_path):
    n, full = Net(), np.full((40_000, 2), 255, np.uint8)
    x = n.DequantizeLinear(n.input(values=full.T, dtype="uint8"), 1 / 255)
    n.returning(n.MatMul(x, n.DequantizeLinear(full, 1 / 255))).check(tmp_path)


def test_scales_and_biases_of_other_shapes(tmp_path):
    n, zero = Net(), np.zeros((2, 1, 5), np.int8)
    a, b = n.input(2, 3, 4, dtype="uint8"), n.rng.integers(-9, 9, (2, 4, 5), np.int8)
    scales = np.float32(2.0 ** n.rng.integers(-3, 0, zero.shape))
    y = n.QLinearMatMul(a, 1.0, np.uint8(128), b, scales, zero, 4.0, np.uint8(128))
    n.returning(y, *n.DynamicQuantizeLinear(n.input(values=2.5), count=3))
    sums = (n.feeds[a] - 128.0) @ (b * scales)
    codes, *scalars = n.compiled(tmp_path)
    assert np.array_equal(codes, (np.rint(sums / 4) + 128).clip(0, 255))
    assert [x.shape for x in scalars] == [()] * 3


def test_a_zero_point_may_not_change_within_a_sum(tmp_path):
    n = Net()
    a, b = n.input(3, 4, dtype="uint8"), np.ones((4, 4), np.int8)
    with pytest.raises(InputError, match=r"zero points \[1, 4\] do not fit"):
        n.returning(n.MatMulInteger(a, b, np.uint8([[1, 2, 3, 4]]))).compiled(tmp_path)


def test_verify_stays_strict_where_only_weights_are_quantised(tmp_path, monkeypatch):
    n = Net()
    weights = n.DequantizeLinear(n.QuantizeLinear(np.abs(n.weights(9, 6)), 0.01), 0.01)
    n.returning(n.MatMul(n.input(4, 9), weights))
    monkeypatch.setattr(
        Schedule,
        "packed",
        lambda self, at, w: self.template.pack(self.config, at, w * np.float32(1.002)),
    )
    with pytest.raises(TilewrightError, match="library is wrong"):
        n.compiled(tmp_path, verify=True)


@pytest.mark.skipif(not make_target().vnni, reason="this CPU has no VNNI")
def test_winners_with_and_without_vnni_are_kept_apart(tmp_path):
    path, log = (
        quantised(classifier(), tmp_path, quant_format=QuantFormat.QOperator),
        tmp_path / "log.db",
    )
    named, flags = make_target().isa.name, {"tuning_log": log, "strict": True}
    machine = tilewright.tune(path, log, trials=0).machine
    with pytest.raises(TilewrightError, match="tuned for VNNI, with no --target"):
        tilewright.compile(path, tmp_path / "net.so", target=named, **flags)
    tilewright.tune(path, log, trials=0, target=named)
    for where in (
        {},
        {"machine": machine},
        {"target": named},
        {"target": named, "machine": machine},
    ):
        result = tilewright.compile(path, tmp_path / "net.so", **where, **flags)
        assert result.extensions == (() if "target" in where else make_target().vnni)


def test_verify_allows_what_a_flipped_code_spreads_to(tmp_path):
    n, path = Net(), tmp_path / "codes.onnx"
    # Tokens, as noise on a float input would show the spread by itself.
    tokens = n.Gather(n.weights(8, 96), n.input(600, dtype="int64"))
    x = n.Add(tokens, n.weights(600, 96))
    for _ in range(12):
        x = n.LayerNormalization(n.Tanh(n.MatMul(x, 3 * n.weights(96, 96))), np.ones(96, "float32"))
    quantization.quantize_dynamic(n.returning(x).save(tmp_path / "float.onnx"), path)
    assert tilewright.compile(path, tmp_path / "net.so", verify=True).verified
