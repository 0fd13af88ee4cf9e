"""Small TFLite models that together use every supported operator."""

import itertools

import numpy as np

from support.lite import SAME, VALID, Lite

FLOAT, SIGNED, ALL = ["float32"], ["float32", "int8"], ["float32", "int8", "uint8"]
CASES = {}


def case(dtypes):
    def register(build):
        CASES.update({f"{build.__name__}-{dtype}": (build, dtype) for dtype in dtypes})

    return register


def window(padding, strides=(1, 1), **more):
    return {"padding": padding, "stride_h": strides[0], "stride_w": strides[1], **more}


def conv(m, x, cin, cout, kernel, *sliding, **more):
    w = m.weights(cout, *kernel, cin, axis=0)
    return m.CONV_2D(x, w, m.bias(cout, x, w), **window(*sliding, **more))


@case(ALL)
def convolutions(m):
    x = m.input(2, 9, 10, 6)
    yield conv(m, x, 6, 19, (3, 3), SAME, fused_activation_function=1)
    yield conv(m, x, 6, 8, (4, 2), SAME, (2, 3), fused_activation_function=3)
    yield conv(m, x, 6, 3, (3, 2), SAME, dilation_h_factor=2, dilation_w_factor=3)
    yield conv(m, conv(m, x, 6, 32, (1, 1), VALID), 32, 5, (2, 3), VALID, (2, 1))
    yield conv(m, x, 3, 4, (3, 3), SAME, fused_activation_function=2)
    yield conv(m, m.input(1, 12, 11, 1), 1, 16, (5, 4), SAME, (2, 2))


@case(["int8"])
def tiles_that_stay_within_a_line(m):
    x = m.input(2, 3, 32, 8)
    yield conv(m, x, 8, 16, (3, 3), SAME)
    yield conv(m, x, 8, 32, (1, 3), SAME, (1, 2))
    yield conv(m, x, 8, 64, (2, 2), VALID, dilation_w_factor=2)
    w = m.weights(16, 3, 4, 8, axis=0)
    yield m.TRANSPOSE_CONV([2, 6, 63, 16], w, x, m.bias(16, x, w), **window(SAME, (2, 2)))


@case(["int8", "uint8"])
def results_that_start_at_zero(m):
    """Every code, under factors that make ties, and some that are too large for the shortcut."""
    values = np.arange(-128, 128).reshape(1, 16, 16, 1) + m.middle()
    x = m.input(values=values, grid=(1, m.middle()))
    w = m.tensor(m.dtype, [19, 1, 1, 1], np.arange(19).astype(m.dtype), (1, 0))
    bias = m.tensor("int32", [19], np.arange(19, dtype=np.int32), (1, 0))
    for scale in (1.3, 3, 4, 4.1, 8, 11, 64, 1e12):
        grid = (scale, m.middle() - 128)
        yield m.CONV_2D(x, w, bias, grid=grid, **window(SAME))


@case(ALL)
def depthwise(m):
    for channels, times, sliding in [
        (19, 1, window(SAME, (2, 2))),
        (32, 1, window(SAME, dilation_h_factor=2, fused_activation_function=3)),
        (3, 2, window(VALID)),
        (1, 8, window(SAME, (2, 1))),
    ]:
        x, w = m.input(1, 8, 9, channels), m.weights(1, 3, 3, channels * times, axis=3)
        bias = m.bias(channels * times, x, w)
        yield m.DEPTHWISE_CONV_2D(x, w, bias, depth_multiplier=times, **sliding)


@case(ALL)
def transposed(m):
    x = m.input(1, 4, 5, 7)
    for kernel, size, sliding in [
        ((3, 5), (8, 10), window(SAME, (2, 2))),
        ((3, 3), (7, 9), window(SAME, (2, 2), fused_activation_function=1)),
        ((4, 2), (14, 6), window(VALID, (3, 1))),
        ((1, 2), (8, 15), window(SAME, (2, 3))),
    ]:
        w = m.weights(5, *kernel, 7, axis=0)
        yield m.TRANSPOSE_CONV([1, *size, 5], w, x, m.bias(5, x, w), **sliding)


@case(ALL)
def fully_connected(m):
    x = m.input(20, 3, 38)
    for axis, keep, activation in [(None, False, 1), (0, True, 0)]:
        w = m.weights(210, 38, axis=axis)
        options = {"keep_num_dims": keep, "fused_activation_function": activation}
        yield m.FULLY_CONNECTED(x, w, m.bias(210, x, w), **options)
    yield m.FULLY_CONNECTED(x, m.weights(5, 114), None)
    if m.dtype != "float32":  # with ties, and with factors from below a half to over one
        x = m.input(values=np.arange(-100, 100)[:, None] + m.middle(), grid=(1, m.middle()))
        w = m.tensor(m.dtype, [3, 1], np.array([[1], [2], [3]], m.dtype), (1, 0))
        yield from (m.FULLY_CONNECTED(x, w, None, grid=(s, m.middle())) for s in (8, 2, 1.3, 0.4))


@case(SIGNED)
def batched_products(m):
    grid = (0.3, 5)
    yield m.BATCH_MATMUL(m.input(2, 3, 50, 8), m.input(3, 8, 60), grid=grid)
    yield m.BATCH_MATMUL(m.input(2, 8, 5), m.input(1, 6, 8), adj_x=True, adj_y=True, grid=grid)
    yield m.BATCH_MATMUL(m.input(2, 90, 8), m.weights(8, 60))


@case(FLOAT)
def smaller_weights(m):
    x = m.input(2, 6, 7, 8)
    for dtype in ("float16", "int8"):
        w = m.DEQUANTIZE(m.weights(9, 3, 3, 8, dtype=dtype, axis=0), dtype="float32")
        yield m.CONV_2D(x, w, m.bias(9, x, w), **window(SAME))


@case(FLOAT)
def hybrid_layers(m):
    x = m.input(2, 6, 7, 8)
    for axis in (0, None):
        w = m.weights(9, 3, 3, 8, dtype="int8", axis=axis)
        yield m.CONV_2D(x, w, m.bias(9, x, w), **window(SAME))
    w = m.weights(1, 3, 3, 8, dtype="int8", axis=3)
    yield m.DEPTHWISE_CONV_2D(x, w, m.bias(8, x, w), depth_multiplier=1, **window(SAME))
    for axis, asymmetric in itertools.product((0, None), (False, True)):
        w = m.weights(9, 56, dtype="int8", axis=axis)
        yield m.FULLY_CONNECTED(x, w, m.bias(9, x, w), asymmetric_quantize_inputs=asymmetric)
    w = m.weights(5, 3, 3, 8, dtype="int8", axis=0)
    yield m.TRANSPOSE_CONV([2, 12, 14, 5], w, x, dtype="float32", **window(SAME, (2, 2)))
    yield m.EMBEDDING_LOOKUP([2, 0, 2], m.weights(4, 6, dtype="int8"), dtype="float32")


@case(ALL)
def pools(m):
    x = m.input(1, 9, 8, 19)
    for pool, padding in itertools.product((m.MAX_POOL_2D, m.AVERAGE_POOL_2D), (SAME, VALID)):
        yield pool(x, grid=x, **window(padding, (2, 1), filter_height=3, filter_width=2))


@case(FLOAT)
def sparse_weights(m):
    x, image = m.input(3, 32), m.input(1, 4, 4, 8)
    for block in [(), (1, 4)]:
        yield m.FULLY_CONNECTED(x, m.sparse(m.weights(8, 32), block), m.constant(8))
    for dtype, block, listed in [("float16", (), (-1,)), ("int8", (2, 4), (-4, -1))]:
        w = m.DENSIFY(
            dense := m.sparse(m.weights(6, 3, 2, 8, dtype=dtype), block, listed), grid=dense
        )
        w = m.DEQUANTIZE(w, dtype="float32")
        yield m.CONV_2D(image, w, m.constant(6), padding=SAME, stride_h=1, stride_w=1)


@case(ALL)
def parts_at_run_time_places(m):
    x, at = m.input(5, 4, 6), m.input(values=[1, 9, -2], dtype="int32")
    for shape in [(1, 4, 6), (2, 4, 3), (5, 2, 6), (2, 2, 2), (5, 4, 6)]:
        yield m.DYNAMIC_UPDATE_SLICE(x, m.input(*shape, grid=x), at, grid=x)
    row = m.input(values=2, dtype="int32")
    start, stop = m.PACK(row, 1, 0, values_count=3), m.PACK(m.ADD(row, 1), 3, 6, values_count=3)
    yield m.SLICE(x, start, [2, -1, 6], grid=x)
    yield m.STRIDED_SLICE(x, start, stop, [1, 1, 1], shrink_axis_mask=1, grid=x)


@case(FLOAT)
def lstm(m):
    for time_major, clip in [(False, 0.0), (True, 0.4)]:
        weights = [m.weights(6, width) for width in (5, 6) for _ in range(4)]
        states = [m.tensor("float32", [4 if time_major else 3, 6], isVariable=True) for _ in "hc"]
        biases = [m.constant(6) for _ in range(4)]
        operands = [*weights, *[None] * 3, *biases, None, None, *states, *[None] * 4]
        options = {"fused_activation_function": 4, "cell_clip": clip, "time_major": time_major}
        yield m.UNIDIRECTIONAL_SEQUENCE_LSTM(m.input(3, 4, 5), *operands, **options)


@case(ALL)
def arithmetic(m):
    a, b, row = m.input(3, 40, 37), m.input(3, 40, 37), m.constant(37)
    for operator in (m.ADD, m.SUB, m.MUL):
        yield operator(a, b, fused_activation_function=1)
        yield operator(row, a)
    yield m.PRELU(a, m.constant(1, 37))
    twin = m.input(40, 1, grid=a)
    yield from (operator(a, twin, grid=a) for operator in (m.MAXIMUM, m.MINIMUM))


@case(SIGNED)
def squared_difference(m):
    yield m.SQUARED_DIFFERENCE(m.input(30, 37), m.input(30, 37), grid=(0.2, -128))


@case(["float32", "int32"])
def more_arithmetic(m):
    a, b = m.input(5, 7), m.input(values=[3, -2, 5, 1, -7, 2, 4])
    yield from (operator(a, b) for operator in (m.DIV, m.FLOOR_DIV, m.FLOOR_MOD))
    yield m.ADD_N(a, a, m.input(5, 7))
    yield m.POW(a, m.tensor(m.dtype, [], np.asarray(2, m.dtype)))
    tests = [m.EQUAL, m.NOT_EQUAL, m.LESS, m.LESS_EQUAL, m.GREATER, m.GREATER_EQUAL]
    yield from (answers := [test(a, b, dtype="bool") for test in tests])
    yield m.LOGICAL_OR(m.LOGICAL_AND(*answers[1:3]), m.LOGICAL_NOT(answers[5]))
    yield m.SELECT_V2(answers[2], a, b, dtype=m.dtype)
    yield m.SELECT(m.input(5, dtype="bool"), a, m.NEG(a), dtype=m.dtype)
    yield from (m.CAST(a, dtype=dtype) for dtype in ("int64", "bool"))
    yield from (reduction(answers[2], [1]) for reduction in (m.REDUCE_ANY, m.REDUCE_ALL))


def every_code(m):
    if m.dtype == "float32":
        return m.input(values=np.linspace(-7, 7, 57))
    return m.input(values=np.arange(-128, 128) + m.middle())


@case(ALL)
def activations(m):
    x, unit = every_code(m), (1 / 256, m.middle() - 128)
    yield from (operator(x) for operator in (m.RELU, m.RELU6, m.RELU_N1_TO_1, m.RELU_0_TO_1))
    yield from (m.HARD_SWISH(every_code(m)) for _ in range(3))
    yield from (m.LEAKY_RELU(x, alpha=0.17), m.GELU(x), m.GELU(x, approximate=True))
    yield from (m.LOGISTIC(x, grid=unit), m.TANH(x, grid=(1 / 128, m.middle())))


@case(SIGNED)
def functions(m):
    x = every_code(m)
    yield from (m.ABS(x), m.ELU(x), m.EXP(x))
    for scale in (0.0007, 0.013, 0.3):
        positive = m.input(
            values=np.arange(-127, 128) + 128 * (m.dtype == "float32"), grid=(scale, -128)
        )
        yield from (m.SQRT(positive), m.LOG(positive))
        yield m.RSQRT(positive, grid=(scale**-0.5 / 255, -128))


@case(FLOAT)
def float_functions(m):
    x = every_code(m)
    yield from (f(x) for f in (m.CEIL, m.FLOOR, m.ROUND, m.SIGN, m.SIN, m.COS, m.SQUARE))


@case(["int8", "uint8"])
def conversions(m):
    x = every_code(m)
    yield m.DEQUANTIZE(x, dtype="float32")
    ties = m.input(dtype="float32", values=np.arange(-300, 300) / 4)
    yield m.QUANTIZE(ties, dtype=m.dtype, grid=(0.5, 3))
    yield from (m.QUANTIZE(x, dtype=dtype) for dtype in ("int8", "uint8"))


@case(SIGNED)
def reductions(m):
    x = m.input(2, 7, 5, 90)
    for axes, keep in [([1, 2], True), ([1, 2], False), ([-1], False), ([0, 2, 2], True)]:
        yield m.MEAN(x, axes, keep_dims=keep, grid=(0.01, 4))
    yield from (m.MEAN(x, [1], grid=x), m.SUM(x, [2], grid=(0.1, -3)))
    yield from (m.REDUCE_MAX(x, [1], grid=x), m.REDUCE_MIN(x, [0, 3], grid=x, keep_dims=True))
    yield m.ARG_MAX(x, 3, dtype="int32", output_type=2)
    yield m.ARG_MIN(x, -3, dtype="int64", output_type=4)


@case(ALL)
def softmax(m):
    for classes, scale, beta in [
        (1, 0.1, 1),
        (2, 0.01, 1),
        (12, 0.05, 0.6),
        (9, 0.9, 1),
        (300, 0.02, 1),
    ]:
        x = m.input(90_000 // classes, classes, grid=(scale, 7))
        yield m.SOFTMAX(x, beta=beta, grid=(1 / 256, m.middle() - 128))


@case(ALL)
def normalisations(m):
    x = m.input(40, 12)
    yield m.LOG_SOFTMAX(x, grid=(1 / 16, m.middle() + 127))
    yield m.L2_NORMALIZATION(x, grid=(1 / 128, m.middle()))


@case(FLOAT)
def float_reductions(m):
    x = m.input(1, 3, 4, 9)
    yield from (m.CUMSUM(x, 3, exclusive=True), m.CUMSUM(x, 1, reverse=True), m.REDUCE_PROD(x, [2]))


def resized(m, operator):
    x = m.input(1, 5, 7, 6)
    for size, option in itertools.product(
        ([10, 14], [13, 4], [1, 9]), ({}, {"align_corners": True}, {"half_pixel_centers": True})
    ):
        yield operator(x, size, grid=x, **option)


@case(ALL)
def nearest(m):
    return resized(m, m.RESIZE_NEAREST_NEIGHBOR)


@case(ALL)
def bilinear(m):
    return resized(m, m.RESIZE_BILINEAR)


@case(ALL)
def layouts(m):
    x = m.input(2, 4, 6, 8)
    like, sides = {"grid": x, "dtype": m.dtype}, [[0, 0], [1, 2], [3, 0], [0, 1]]
    yield from (m.RESHAPE(x, [-1, 12], **like), m.RESHAPE(x, new_shape=[8, -1], **like))
    yield m.SQUEEZE(m.EXPAND_DIMS(x, -2, **like), squeeze_dims=[3], **like)
    yield from (m.TRANSPOSE(x, [2, 0, 3, 1], **like), m.TILE(x, [1, 2, 1, 3], **like))
    yield from (m.PAD(x, sides, **like), m.PADV2(x, sides, m.constant(1, grid=x), **like))
    yield from (m.MIRROR_PAD(x, sides, mode=mode, **like) for mode in (0, 1))
    yield m.CONCATENATION(x, m.input(2, 4, 1, 8, grid=x), axis=-2, **like)
    yield m.PACK(x, x, values_count=2, axis=-1, **like)
    yield from m.UNPACK(x, num=2, count=2, **like)
    yield from m.SPLIT(2, x, num_splits=3, count=3, **like)
    yield from m.SPLIT_V(x, [3, -1], 3, num_splits=2, count=2, **like)
    yield from (f(x, block_size=2, **like) for f in (m.DEPTH_TO_SPACE, m.SPACE_TO_DEPTH))
    yield (batch := m.SPACE_TO_BATCH_ND(x, [2, 3], [[1, 1], [2, 1]], **like))
    yield m.BATCH_TO_SPACE_ND(batch, [3, 2], [[0, 2], [1, 1]], **like)
    yield m.BROADCAST_TO(m.input(3, 1, grid=x), [2, 3, 5], **like)


@case(ALL)
def indexing(m):
    x = m.input(2, 4, 6, 8)
    like = {"grid": x, "dtype": m.dtype}
    yield from (m.SLICE(x, [1, 0, 2, 3], [1, -1, 3, -1], **like), m.REVERSE_V2(x, [2], **like))
    bounds = [1, -1, 1], [2, 0, 99], [1, -2, 2]
    for masks in [
        {},
        {"begin_mask": 5, "end_mask": 2},
        {"shrink_axis_mask": 1},
        {"ellipsis_mask": 1},
        {"new_axis_mask": 2, "shrink_axis_mask": 4},
    ]:
        yield m.STRIDED_SLICE(x, *bounds, **masks, **like)
    yield m.GATHER(x, m.input(dtype="int32", values=[[5, 0], [2, 2]]), axis=2, **like)
    yield m.GATHER_ND(x, [[1, 3], [0, 2]], **like)


@case(FLOAT)
def shapes(m):
    x = m.input(3, 5)
    shape = m.SHAPE(x, dtype="int32", out_type=2)
    yield m.ADD(m.FILL(shape, 2.5, dtype="float32"), m.ZEROS_LIKE(x))
    yield m.ADD(x, m.RANGE(1.0, 11.0, 2.0, dtype="float32"))


@case(FLOAT)
def volumes(m):
    x, w, options = m.input(2, 5, 4, 6, 3), m.weights(3, 2, 4, 3, 5), window(SAME, stride_d=2)
    yield (y := m.CONV_3D(x, w, m.constant(5), **options))
    yield m.CONV_3D_TRANSPOSE([2, 5, 4, 6, 3], w, y, m.constant(3), **options)


@case(FLOAT)
def spectra(m):
    z = m.RFFT2D(m.input(2, 5, 20), [4, 32], dtype="complex64")
    yield from (part(z, dtype="float32") for part in (m.COMPLEX_ABS, m.REAL, m.IMAG))


def built(name):
    build, dtype = CASES[name]
    m = Lite(dtype)
    return m.returning(*build(m))
