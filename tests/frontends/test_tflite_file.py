"""TFLite's format, and the corners of its operators on floats and integers, against LiteRT."""

import itertools

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from support.lite import SAME, Lite
from tilewright.graph.frontends.tflite.catalogue import OPERATORS
from tilewright.graph.frontends.tflite.file import read_tflite

STEP = {"padding": SAME, "stride_h": 1, "stride_w": 1}
TANH = schema.ActivationFunctionType.TANH


@pytest.mark.parametrize("field", ["deprecatedBuiltinCode", "builtinCode"])
def test_an_operator_code_may_be_in_either_field(field, tmp_path):
    m = Lite()
    m.returning(m.MUL(m.input(4), m.input(4)), m.TANH(m.input(4)))
    for code in m.model.operatorCodes:
        setattr(code, field, 0)
    m.agrees(tmp_path)


def test_the_larger_of_two_operator_codes_counts(tmp_path):
    m = Lite()
    a, b = m.input(4), m.input(4)
    m.returning(m.MUL(a, b), m.SUB(a, b))
    m.model.operatorCodes[0].builtinCode = schema.BuiltinOperator.GELU
    m.graph.operators[0].inputs = [a]
    m.model.operatorCodes[1].builtinCode = schema.BuiltinOperator.MUL
    m.agrees(tmp_path)


def test_an_operator_without_outputs_is_refused_by_name(tmp_path):
    m = Lite()
    x = m.input(4)
    m.HASHTABLE_IMPORT(m.tensor("resource"), x, x, count=0)
    message = m.refusal(tmp_path, m.RELU(x))
    assert "the operator HASHTABLE_IMPORT" in message
    assert "damaged" not in message


def test_a_model_without_outputs_says_so(tmp_path):
    m = Lite()
    m.RELU(m.input(4))
    assert "has no outputs" in m.refusal(tmp_path)


@pytest.mark.parametrize("table", [None, schema.DivOptionsT(fusedActivationFunction=1)])
def test_an_absent_or_foreign_table_gives_the_default_options(table, tmp_path):
    m = Lite()
    x = m.input(1, 3, 4, 2)
    m.returning(m.ADD(x, x), m.LEAKY_RELU(x), m.SOFTMAX(x), m.CUMSUM(x, 1), m.SUM(x, [1]))
    m.returning(m.RESIZE_BILINEAR(x, [5, 5]), m.RESIZE_NEAREST_NEIGHBOR(x, [5, 5]))
    m.returning(m.STRIDED_SLICE(x, [0, 1], [1, 3], [1, 1]))
    m.returning(m.LOCAL_RESPONSE_NORMALIZATION(x))
    for operator in m.graph.operators:
        operator.builtinOptions = table
        operator.builtinOptionsType = schema.BuiltinOptions.DivOptions if table else 0
    m.agrees(tmp_path)


def test_the_table_of_every_operator_with_options_is_known(tmp_path):
    m = Lite()
    x = m.input(4)
    m.returning(*(getattr(m, name)(x) for name in OPERATORS if "custom" not in name))
    for call in read_tflite(m.save(tmp_path / "net.tflite")).calls:
        assert OPERATORS[call.operator].options <= call.options.keys(), call.operator


def test_an_option_from_a_newer_schema_is_refused(tmp_path):
    m = Lite()
    y = m.FULLY_CONNECTED(m.input(2, 4), m.weights(3, 4), None, quant_spec=[1, 2, 3])
    assert "FULLY_CONNECTED with an option from a newer schema" in m.refusal(tmp_path, y)


def test_the_type_in_the_options_must_be_the_declared_one(tmp_path):
    m = Lite()
    y = m.ARG_MAX(m.input(2, 4), 1, dtype="int64", output_type=schema.TensorType.INT32)
    assert "it gives int32, and the file says int64" in m.refusal(tmp_path, y)


def test_buffers_that_are_padded_or_lie_behind_the_tables(tmp_path):
    m = Lite()
    x = m.input(4)
    m.returning(*(m.ADD(x, m.constant(4)) for _ in range(3)))
    _, padded, behind, both = m.model.buffers
    padded.data = np.append(padded.data, np.ones(7, np.uint8))
    epilogue, behind.data = behind.data.tobytes(), None
    for buffer in (behind, both):
        buffer.offset, buffer.size = 4096, len(epilogue)
    whole = m.content().ljust(4096, b"\0") + epilogue
    m.content = lambda: whole
    m.agrees(tmp_path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensor: setattr(tensor, "externalBuffer", 1), "weights in another file"),
        (lambda tensor: setattr(tensor.quantization, "zeroPoint", [300]), "does not fit in int8"),
        (lambda tensor: setattr(tensor.quantization, "scale", [np.inf]), "not finite"),
        (lambda tensor: setattr(tensor.quantization, "detailsType", 2), "scales by block"),
        (lambda tensor: setattr(tensor, "type", schema.TensorType.UINT16), "16 bits"),
    ],
)
def test_kinds_of_tensor_that_are_refused(change, words, tmp_path):
    m = Lite()
    w = m.tensor("int8", [4], np.zeros(8, np.int8))
    change(m.graph.tensors[w])
    assert words in m.refusal(tmp_path, m.DEQUANTIZE(w, dtype="float32"))


def test_sizes_come_from_the_shape_and_not_its_signature(tmp_path):
    m = Lite()
    m.agrees(tmp_path, m.RELU(m.input(2, 5, shapeSignature=[1, 3])))


def test_an_axis_of_size_zero_is_not_an_open_one(tmp_path):
    m = Lite()
    assert "has no elements" in m.refusal(tmp_path, m.RELU(m.input(0, 5)))


def test_tensors_of_one_name_stay_apart(tmp_path):
    m = Lite()
    x = m.input(4)
    outputs = m.NEG(x), m.ABS(x)
    for at in outputs:
        m.graph.tensors[at].name = "y"
    m.agrees(tmp_path, *outputs)


def test_a_signed_variable_starts_at_its_zero_point(tmp_path):
    m = Lite("int8")
    state = m.tensor("int8", [4], grid=(0.1, 9), isVariable=True)
    m.agrees(tmp_path, m.ADD(m.input(4), state))


def lstm(m, states):
    weights = [m.weights(6, width) for width in (5, 6) for _ in range(4)]
    operands = [*weights, *[None] * 3, *(m.constant(6) for _ in range(4)), None, None, *states]
    options = {"fused_activation_function": TANH, "proj_clip": 0.1}
    return m.UNIDIRECTIONAL_SEQUENCE_LSTM(m.input(3, 4, 5), *operands, **options)


def test_the_state_of_an_lstm_is_its_own(tmp_path):
    m = Lite()
    states = [m.tensor("float32", [3, 6], isVariable=True) for _ in "hc"]
    m.agrees(tmp_path, lstm(m, states))
    assert "the state of an LSTM that is also used" in m.refusal(tmp_path, m.RELU(states[0]))


def test_the_state_of_an_lstm_can_be_an_input(tmp_path):
    m = Lite()
    y = lstm(m, [m.input(3, 6, isVariable=True) for _ in "hc"])
    m.agrees(tmp_path, y)


def test_only_a_fully_connected_layer_applies_a_fused_tanh(tmp_path):
    m = Lite()
    x, w, tanh = m.input(1, 4, 4, 3), m.weights(2, 3, 3, 3), {"fused_activation_function": TANH}
    m.returning(m.CONV_2D(x, w, m.constant(2), **STEP, **tanh), m.ADD(x, x, **tanh))
    m.returning(m.MAX_POOL_2D(x, filter_height=2, filter_width=2, **STEP, **tanh))
    m.agrees(tmp_path, m.FULLY_CONNECTED(x, m.weights(5, 12, dtype="int8"), None, **tanh))


def test_casts_of_floats_beyond_the_range(tmp_path):
    m = Lite()
    small = [-70_000.5, -300.5, -1.5, -0.5, 0.9, 127.5, 255.9, 256, 40_000, 2**31 - 128]
    x = m.input(values=[*small, 2**31, -3e9, 5e9, 1e30, np.inf, -np.inf, np.nan])
    dtypes = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
    m.returning(*(m.CAST(x, dtype=dtype) for dtype in dtypes))
    m.check(tmp_path, levels=[3])


def test_floor_division_near_whole_numbers_and_limits(tmp_path):
    m = Lite()
    a, b = m.input(values=np.arange(-50, 50)[:, None] / 10), m.input(values=[0.1, -0.1, 0.7])
    m.returning(m.FLOOR_DIV(a, b))
    for dtype in ("int16", "int32"):
        limits = np.iinfo(dtype)
        a = m.input(values=[[limits.min + 1], [limits.max], [5]], dtype=dtype)
        m.returning(m.FLOOR_DIV(a, m.input(values=[7, -7, 30_000, -30_000], dtype=dtype)))
    m.check(tmp_path, levels=[3])


def test_a_position_passes_over_nan(tmp_path):
    m = Lite()
    x = m.input(values=list(itertools.product([np.nan, 1, -np.inf, np.inf], repeat=3)))
    m.returning(*(f(x, 1, dtype="int32", output_type=2) for f in (m.ARG_MAX, m.ARG_MIN)))
    m.check(tmp_path, levels=[3])


def test_a_range_of_floats_adds_up_its_steps(tmp_path):
    m = Lite()
    m.returning(
        m.RANGE(1.0, 2000.0, 0.1, dtype="float32"), m.RANGE(5.0, -3.0, -0.7, dtype="float32")
    )
    for got, want in zip(m.evaluated(tmp_path), m.expected(), strict=True):
        np.testing.assert_array_equal(got, want)


def test_float16_is_rounded_after_each_operator(tmp_path):
    m = Lite("float16")
    a, b = m.input(200), m.input(200)
    m.returning(m.MUL(m.ADD(a, b), b), m.RESHAPE(a, [2, -1]))
    for got, want in zip(m.compiled(tmp_path), m.expected(), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_reshape_takes_its_option_before_an_operand_of_int64(tmp_path):
    m = Lite()
    shape = m.tensor("int64", [2], np.int64([3, 4]))
    m.agrees(tmp_path, m.RESHAPE(m.input(2, 6), shape, new_shape=[4, 3]))


@pytest.mark.parametrize(
    ("masks", "words"),
    [
        ({"shrink_axis_mask": 1}, "a stride below 1"),
        ({"new_axis_mask": 4}, "more entries than its bounds"),
        ({"ellipsis_mask": 3}, "more than one ellipsis"),
    ],
)
def test_slices_that_have_no_meaning_are_refused(masks, words, tmp_path):
    m = Lite()
    y = m.STRIDED_SLICE(m.input(4, 5, 6), [2, 0], [0, 3], [-1, 1], **masks)
    assert words in m.refusal(tmp_path, y)


def test_the_operations_of_all_operators_add_up_to_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("tilewright.graph.frontends.onnx.expansion.MAX_OPERATIONS", 100)
    m = Lite()
    x = m.input(4)
    for _ in range(101):
        x = m.NEG(x)
    assert "limit of 100 operations" in m.refusal(tmp_path, x)
