"""ONNX Runtime's operators on weights that are quantised in blocks, to 8 bits or fewer."""

import math
from dataclasses import replace

import numpy as np

from tilewright.graph.builder import axis_of
from tilewright.graph.frontends.onnx import layers
from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_float32
from tilewright.graph.frontends.onnx.quantisation import NIBBLES
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Constant
from tilewright.graph.ops.compressed import LONGEST_DATA_GROUP
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.folding import fold
from tilewright.graph.tensor import Array, Shape, Unsupported, ceil_div, replaced, require

BITS = (2, 4, 8)
INT8_LEVEL = 4  # the `accuracy_level` that allows a layer's input to be rounded to int8


def _unpacked(packed: Array, bits: int) -> Array:
    """Splits each byte along the last axis into its numbers, the lowest bits first."""
    numbers = [(packed >> shift) & np.uint8(2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(numbers, axis=-1).reshape(*packed.shape[:-1], -1)


def _shaped(g: Scope, x: Node, role: str, shape: Shape) -> Array:
    """A constant operand in its shape. Files also have it with fewer axes."""
    fits = x.size == np.prod(shape)
    require(fits, f"its {role} have the shape {list(x.shape)} in place of {list(shape)}")
    return g.known(x, role).reshape(shape)


def _packed_zeros(g: Scope, zeros: Node, shape: Shape, bits: int) -> Array:
    """Zero points of a shape, from bytes in which each row along the last axis starts anew."""
    packed = _shaped(g, zeros, "zero points", (*shape[:-1], ceil_div(shape[-1] * bits, 8)))
    return _unpacked(packed, bits)[..., : shape[-1]]


def _dequantised(
    g: Scope, codes: Array, zeros: Array, scales: Array, axis: int, block_size: int
) -> Node:
    """The float32 constant of codes that have a zero point and a scale for each block."""
    g.check_constant(codes.shape, "float32")
    blocks = np.arange(codes.shape[axis]) // block_size
    spread = [x.take(blocks, axis) if x.ndim else x for x in (zeros, scales)]
    return g.apply(fold(Elementwise("dequantise", "float32"), [*map(Constant, (codes, *spread))]))


def _allowing_rounded_data(g: Scope, weights: Node, group: int) -> Node:
    """Integer weights whose product may round its data to int8, with a scale for each group."""
    assert isinstance(weights.op, Constant) and weights.op.encoded
    return g.apply(replace(weights.op, encoded=replace(weights.op.encoded, data_group=group)))


def matmul_n_bits(
    g: Scope,
    a: Node,
    b: Node,
    scales: Node,
    zeros: Node | None = None,
    group_indices: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the least accuracy that `a` may be rounded to
    weight_prepacked: int = 0,
) -> Node:
    only_float32(a, scales)
    require(b.dtype == "uint8", f"its weights are {b.dtype}, not uint8")
    require(min(K, N) > 0, f"it has K={K} and N={N}")
    require(block_size > 0 and block_size % 8 == 0, f"it has a block_size of {block_size}")
    blocks = ceil_div(K, block_size)
    packed = _shaped(g, b, "weights", (N, blocks * block_size * bits // 8))
    if group_indices:
        groups = g.known(group_indices, "g_idx").ravel()[:K]
        if not np.array_equal(groups, np.arange(K) // block_size):
            raise Unsupported("a g_idx that reorders its blocks")
    if zeros is None:
        zero_points = np.array(2 ** (bits - 1), np.uint8)
    elif zeros.dtype == "uint8":
        zero_points = _packed_zeros(g, zeros, (N, blocks), bits)
    else:
        only_float32(zeros)
        zero_points = _shaped(g, zeros, "zero points", (N, blocks))
    steps = _shaped(g, scales, "scales", (N, blocks))
    key = (b, K, N, bits, block_size, steps.tobytes(), zero_points.tobytes())
    if key not in g.decoded:
        codes = _unpacked(packed, bits)[:, :K]
        g.decoded[key] = _dequantised(g, codes, zero_points, steps, 1, block_size)
    weights = g.decoded[key]
    if accuracy_level == INT8_LEVEL:
        weights = _allowing_rounded_data(g, weights, math.gcd(block_size, LONGEST_DATA_GROUP))
    y = layers.matmul(g, a, g.transpose(weights, (1, 0)))
    require(bias is None or bias.shape == (N,), f"its bias does not have {N} values")
    return g.math("add", y, bias) if bias else y


def gather_block_quantized(
    g: Scope,
    data: Node,
    indices: Node,
    scales: Node,
    zeros: Node | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    """Picks slices of a quantised table. An index out of range picks zeros."""
    only_float32(scales)
    if data.dtype not in ("uint8", *NIBBLES):
        raise Unsupported(f"{data.dtype} data")
    require(block_size > 0, f"it has a block_size of {block_size}")
    require(zeros is None or zeros.dtype == data.dtype, "its zero points have another type")
    require(indices.dtype.startswith("int"), f"its indices are {indices.dtype}, not integers")
    axis, along = axis_of(data, gather_axis), axis_of(data, quantize_axis)
    is_packed, given = data.dtype == "uint8", g.known(data, "a table")
    if is_packed and along != data.rank - 1:
        raise Unsupported("uint8 data whose blocks do not lie along its last axis")
    codes = _unpacked(given, bits) if is_packed else given.astype(NIBBLES[data.dtype])
    shape = replaced(codes.shape, along, ceil_div(codes.shape[along], block_size))
    if zeros is None:
        zero_points = np.array(2 ** (bits - 1) * is_packed, codes.dtype)
    elif is_packed:
        zero_points = _packed_zeros(g, zeros, shape, bits)
    else:
        zero_points = _shaped(g, zeros, "zero points", shape).astype(codes.dtype)
    steps = _shaped(g, scales, "scales", shape)
    table = _dequantised(g, codes, zero_points, steps, along, block_size)

    size = table.shape[axis]
    clamped = g.clamped(indices, -size, size - 1)
    inside = g.math("equal", clamped, indices)
    inside = g.reshape(inside, replaced((1,) * table.rank, axis, *indices.shape))
    return g.math("where", inside, g.gather(table, clamped, axis), 0)


CONVERTERS = {
    "GatherBlockQuantized": Converter(gather_block_quantized, {"bits": BITS}, "Integer tables"),
    "MatMulNBits": Converter(
        matmul_n_bits,
        {"bits": BITS, "accuracy_level": (0, 1, 2, 3, 4), "weight_prepacked": (0,)},
        "Constant weights",
    ),
}
