"""Which TFLite operators apply scales and which ignore them, and how each one rounds."""

import itertools

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import QuantizationParametersT

from support.lite import SAME, VALID, Lite

BYTES = ["int8", "uint8"]
STEP = {"padding": SAME, "stride_h": 1, "stride_w": 1}
SIDES = [[0, 0], [1, 2], [3, 0], [0, 1]]
CODES = np.arange(-128, 128)


def copying_operators(m):
    """Every tensor here has a random grid of its own."""
    x, other, like = m.input(2, 4, 6, 8), m.input(2, 4, 6, 8), {"dtype": m.dtype}
    yield from (m.RESHAPE(x, [-1, 12]), m.SQUEEZE(m.input(1, 9)), m.TRANSPOSE(x, [2, 0, 3, 1]))
    yield from (m.TILE(x, [1, 2, 1, 1]), m.BROADCAST_TO(m.input(3, 1), [2, 3, 5]))
    yield from (m.PAD(x, SIDES), m.PADV2(x, SIDES), m.PADV2(x, SIDES, None))
    yield from m.SPLIT(2, x, num_splits=3, count=3)
    yield from m.SPLIT_V(x, [3, -1], 3, num_splits=2, count=2)
    yield from (f(x, block_size=2) for f in (m.DEPTH_TO_SPACE, m.SPACE_TO_DEPTH))
    yield from (m.SLICE(x, [1, 0, 2, 3], [1, -1, 3, -1]), m.STRIDED_SLICE(x, [0], [1], [1]))
    yield from (m.GATHER(x, [1, 0]), m.GATHER_ND(x, [[1, 3]]), m.REVERSE_V2(x, [2]))
    yield from (m.EMBEDDING_LOOKUP([2, 0], m.constant(3, 9)), m.RESIZE_NEAREST_NEIGHBOR(x, [5, 9]))
    yield from (m.MAXIMUM(x, other), m.MINIMUM(x, other))
    condition = m.input(2, 4, 6, 8, dtype="bool")
    yield from (f(condition, x, other, **like) for f in (m.SELECT, m.SELECT_V2))


@pytest.mark.parametrize("dtype", BYTES)
def test_operators_that_move_data_copy_its_codes(dtype, tmp_path):
    m = Lite(dtype)
    x, window = m.input(1, 6, 5, 3), {"filter_height": 2, "filter_width": 3, **STEP}
    pools = [
        f(x, fused_activation_function=1, **window) for f in (m.MAX_POOL_2D, m.AVERAGE_POOL_2D)
    ]
    moved = [*copying_operators(m), *pools]
    # Each result is also decoded, to see that it got its own grid.
    m.agrees(tmp_path, *moved, *(m.DEQUANTIZE(y, dtype="float32") for y in moved))


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_codes_are_copied_from_and_to_tensors_without_a_scale(dtype, side, tmp_path):
    m = Lite(dtype)
    m.returning(*copying_operators(m))
    for at in getattr(m.graph, side):
        m.graph.tensors[at].quantization = None
    m.agrees(tmp_path)


@pytest.mark.parametrize("dtype", BYTES)
def test_a_cast_ignores_scales(dtype, tmp_path):
    m = Lite(dtype)
    x = m.input(values=CODES + m.middle())
    casts = [m.CAST(x, dtype=other) for other in ("float32", "int32", "bool", *BYTES)]
    whole = m.input(values=np.arange(-300, 300), dtype="int32")
    m.agrees(tmp_path, *casts, m.CAST(whole, dtype=dtype))


def test_integer_arithmetic_ignores_scales(tmp_path):
    m = Lite("int8")
    a, b = m.input(values=CODES[1:, None]), m.input(values=CODES[CODES != 0])
    m.agrees(tmp_path, m.NEG(a), m.FLOOR_DIV(a, b), m.FLOOR_MOD(a, b))


def test_a_position_is_that_of_the_largest_code(tmp_path):
    m = Lite("int8")
    inputs = m.input(9, 3, grid=(0, 0)), m.input(3, 3, grid=([9, 1, 0.1], 0))
    m.agrees(tmp_path, *(m.ARG_MAX(x, 0, dtype="int32", output_type=2) for x in inputs))


def test_scales_on_floats_and_wide_integers_mean_nothing(tmp_path):
    m = Lite()
    outputs = []
    for dtype in ("float32", "int32"):
        x = m.input(2, 6, dtype=dtype)
        outputs += [m.ADD(x, x), m.RESHAPE(x, [12]), m.CAST(x, dtype="int64")]
    for at, tensor in enumerate(m.graph.tensors):
        tensor.quantization = QuantizationParametersT(scale=[0.1 * (at + 1)], zeroPoint=[at])
    m.agrees(tmp_path, *outputs)


def test_an_unsigned_concatenation_requantises(tmp_path):
    m = Lite("uint8")
    parts = [m.input(values=CODES + 128, grid=(n / 100, 17 * n)) for n in range(1, 10)]
    m.returning(*(m.CONCATENATION(*parts, grid=(scale, 90)) for scale in (0.02, 0.06, 0.1)))
    m.check(tmp_path, levels=[3])


@pytest.mark.parametrize("operator", ["CONCATENATION", "PACK"])
def test_scales_that_litert_requires_to_agree(operator, tmp_path):
    m = Lite("int8")
    message = m.refusal(tmp_path, getattr(m, operator)(m.input(4), m.input(4)))
    assert f"{operator} with an operand whose scale or zero point is not" in message


@pytest.mark.parametrize("dtype", [*BYTES, "int16"])
@pytest.mark.parametrize("operator", ["RELU", "LEAKY_RELU", "DIV", "MEAN", "SUM", "DEQUANTIZE"])
def test_kernels_that_need_a_scale_refuse_data_without_one(operator, dtype, tmp_path):
    m = Lite(dtype)
    x = m.input(4)
    more = {"DIV": [x], "MEAN": [[0]], "SUM": [[0]]}.get(operator, [])
    y = getattr(m, operator)(x, *more, dtype="float32" if operator == "DEQUANTIZE" else dtype)
    for tensor in m.graph.tensors:
        tensor.quantization = None
    assert f"{operator} with {dtype} data that" in m.refusal(tmp_path, y)


@pytest.mark.parametrize("operator", ["ADD", "MAXIMUM", "FLOOR_MOD", "LESS"])
@pytest.mark.parametrize(
    ("dtype", "declared"), [("int8", "uint8"), ("int8", "float32"), ("float32", "int8")]
)
def test_a_result_of_another_type_is_refused(operator, dtype, declared, tmp_path):
    m = Lite(dtype)
    message = m.refusal(tmp_path, getattr(m, operator)(m.input(4), m.input(4), dtype=declared))
    assert operator in message
    assert declared in message


@pytest.mark.parametrize("dtype", BYTES)
def test_comparisons_round_their_operands_first(dtype, tmp_path):
    m = Lite(dtype)
    tests = [m.EQUAL, m.NOT_EQUAL, m.LESS, m.LESS_EQUAL, m.GREATER, m.GREATER_EQUAL]
    for first, second in [(0.031, 0.047), (0.001, 0.001), (0.9, 0.02)]:
        a = m.input(values=CODES[:, None] + m.middle(), grid=(first, 9))
        b = m.input(values=CODES + m.middle(), grid=(second, 30))
        m.returning(*(test(a, b, dtype="bool") for test in tests))
    m.agrees(tmp_path)


@pytest.mark.parametrize("dtype", BYTES)
def test_quotients_of_all_pairs_of_codes(dtype, tmp_path):
    """LiteRT's kernel shifts by more than 31 bits for some quotients that round to zero."""
    m, divisors, exact = Lite(dtype), CODES[CODES != 5], []
    for scales in [(0.0625, 0.5, 0.02), (0.03, 0.04, 0.013), (0.5, 0.02, 0.1)]:
        a = m.input(values=CODES[:, None] + m.middle(), grid=(scales[0], m.middle()))
        b = m.input(values=divisors + m.middle(), grid=(scales[1], 5 + m.middle()))
        m.returning(m.DIV(a, b, grid=(scales[2], m.middle())))
        exact.append(CODES[:, None] * scales[0] / ((divisors - 5) * scales[1]) / scales[2])
    for got, want, steps in zip(m.compiled(tmp_path), m.expected(), exact, strict=True):
        np.testing.assert_array_equal(got, np.where(np.abs(steps) < 0.499, m.middle(), want))


def test_a_quantised_product_rounds_after_each_factor(tmp_path):
    m = Lite("int8")
    x = m.input(30, 2, 3, 4, grid=(0.01, 4))
    m.returning(*(m.REDUCE_PROD(x, axes, grid=(0.003, -9)) for axes in ([2, 1], [3], [-1, 1])))
    m.check(tmp_path, levels=[3])


@pytest.mark.parametrize("dtype", BYTES)
def test_normalisations_of_short_and_long_rows(dtype, tmp_path):
    m = Lite(dtype)
    for length, scale in [(1, 0.1), (2, 0.004), (7, 0.06), (20, 0.26), (300, 0.02), (20_000, 0.7)]:
        x = m.input(40_000 // length, length, grid=(scale, m.middle() - 100))
        m.returning(m.L2_NORMALIZATION(x, grid=(1 / 128, m.middle())))
        m.returning(m.LOG_SOFTMAX(x, grid=(1 / 16, m.middle() + 127)))
        m.returning(m.SOFTMAX(x, beta=1.0, grid=(1 / 256, m.middle() - 128)))
    m.agrees(tmp_path)


def test_a_sum_of_powers_beyond_int32(tmp_path):
    """LiteRT's reference kernels overflow here, so the results are the exact ones."""
    m, classes = Lite("int8"), 10_000
    x = m.input(values=np.zeros((2, classes)))
    m.returning(m.LOG_SOFTMAX(x, grid=(1 / 16, 127)), m.SOFTMAX(x, beta=1.0, grid=(1 / 256, -128)))
    logarithms, shares = m.compiled(tmp_path)
    assert (logarithms == 127 - round(16 * np.log(classes))).all()
    assert (shares == -128).all()


def test_an_unsigned_softmax_ignores_the_grid_of_its_result(tmp_path):
    m = Lite("uint8")
    m.agrees(tmp_path, m.SOFTMAX(m.input(20, 5), beta=1.0, grid=(1 / 255, 3)))


@pytest.mark.parametrize("dtype", BYTES)
def test_tables_at_ties(dtype, tmp_path):
    m = Lite(dtype)
    for before, after in itertools.product((0.03, 0.07, 0.09), (0.02, 0.06, 0.1)):
        x = m.input(values=CODES + m.middle(), grid=(before, m.middle() - 128))
        m.returning(*(f(x, grid=(after, m.middle() - 128)) for f in (m.GELU, m.RELU)))
    m.agrees(tmp_path)


def test_factors_of_scales_are_worked_out_in_float64(tmp_path):
    """With round scales many results are near a tie, where the last bits of the factor decide."""
    m = Lite("int8")
    for before, after in itertools.product((0.01, 0.03, 0.05, 0.25, 0.3), (0.02, 0.04, 0.06, 0.2)):
        x = m.input(values=np.tile(CODES, (9, 1)), grid=(before, 3))
        other, like = m.input(9, 256, grid=(0.1, 0)), {"grid": (after, -7)}
        m.returning(m.ABS(x, **like), m.RELU_N1_TO_1(x, **like), m.LEAKY_RELU(x, alpha=0.3, **like))
        m.returning(m.MUL(x, other, **like), m.PRELU(x, other, **like))
    m.agrees(tmp_path)


@pytest.mark.parametrize("dtype", BYTES)
def test_a_fully_connected_layer_rounds_exact_ties_away_from_zero(dtype, tmp_path):
    m = Lite(dtype)
    x = m.input(values=CODES[:, None] + m.middle(), grid=(0.5, m.middle()))
    w = m.tensor(dtype, [3, 1], np.array([[1], [3], [5]], dtype), (1, 0))
    m.returning(*(m.FULLY_CONNECTED(x, w, None, grid=(n, m.middle())) for n in range(1, 30)))
    m.agrees(tmp_path)


def test_most_signed_layers_ignore_the_zero_point_of_their_weights(tmp_path):
    m = Lite("int8")
    x = m.input(1, 4, 4, 6)

    def weights(*shape, axis):
        w = m.weights(*shape, axis=axis)
        m.graph.tensors[w].quantization.zeroPoint += 7
        return w

    for axis in (None, 0):
        w = weights(1, 3, 3, 6, axis=axis if axis is None else 3)
        m.returning(m.DEPTHWISE_CONV_2D(x, w, m.bias(6, x, w), **STEP))
        m.returning(m.TRANSPOSE_CONV([1, 4, 4, 5], weights(5, 3, 3, 6, axis=axis), x, **STEP))
        m.returning(m.FULLY_CONNECTED(x, weights(5, 6, axis=axis), None))
    m.agrees(tmp_path)


def test_weights_that_litert_would_misread_are_refused(tmp_path):
    m = Lite("int8")
    x = m.input(3, 8)
    mixed = m.FULLY_CONNECTED(x, m.weights(5, 8, dtype="uint8"), None)
    message = m.refusal(tmp_path, mixed, m.BATCH_MATMUL(x, m.weights(8, 5, axis=1)))
    assert "FULLY_CONNECTED with an operand of uint8 and a result of int8" in message
    assert "BATCH_MATMUL with quantised data, and weights that have a scale for each" in message


@pytest.mark.parametrize("lowest", [-127, -128])
def test_float_data_is_quantised_with_ties_away_from_zero(lowest, tmp_path):
    m = Lite()
    halves = m.rng.integers(-254, 255, (2, 5, 5, 8)) / 2
    halves[..., :2] = lowest, 127
    x = m.input(values=halves)
    for axis, asymmetric in itertools.product((None, 0), (False, True)):
        w = m.weights(6, 8, dtype="int8", axis=axis)
        m.returning(m.FULLY_CONNECTED(x, w, None, asymmetric_quantize_inputs=asymmetric))
    m.agrees(tmp_path)


def test_equal_scales_of_channels_count_as_one_unless_there_are_groups(tmp_path):
    m = Lite()
    x = m.input(2, 5, 5, 8)
    for depth in (8, 4):
        w = m.weights(6, 3, 3, depth, dtype="int8", axis=0)
        m.graph.tensors[w].quantization.scale[:] = 0.01
        m.returning(m.CONV_2D(x, w, m.bias(6, x, w), **STEP | {"padding": VALID}))
    m.agrees(tmp_path)


def test_an_unsigned_table_of_embeddings_is_read_as_signed(tmp_path):
    m = Lite()
    table = m.constant(4, 9, dtype="uint8", grid=(0.1, 0))
    m.agrees(tmp_path, m.EMBEDDING_LOOKUP([3, 0], table, dtype="float32"))
