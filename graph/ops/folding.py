"""Evaluates an operator on constants, and keeps the result's compact form where it has one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.graph.ops.basic import Concat, Constant, Gather, Reshape, Slice, Transpose
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.encoded import Encoded, moved
from tilewright.graph.tensor import FLOAT8S, Array, Op, Shape

ONE, ZERO = np.ones((), np.float32), np.zeros((), np.float32)


def fold(op: Op, operands: Sequence[Constant]) -> Constant:
    value = np.asarray(op.evaluate(*(x.value for x in operands)))
    if op == Elementwise("cast", "float16") and value.size > 1:
        return Constant(value, _after_rounding(operands[0].encoded, value))
    if value.dtype != np.float32 or value.ndim == 0 or value.size == 0:
        return Constant(value)
    if isinstance(op, Elementwise):
        encoded = _after_arithmetic(op.function, operands, value.shape)
    else:
        encoded = _after_moving(op, operands)
    return Constant(value, encoded, widened=not encoded and _are_compact(operands))


def _are_compact(operands: Sequence[Constant]) -> bool:
    """Whether the file has one of the largest operands in 16 bits or fewer."""
    largest = max(x.value.size for x in operands)
    return any(
        x.encoded or x.widened or (x.value.itemsize <= 2 and x.value.dtype != bool)
        for x in operands
        if x.value.size == largest
    )


def _after_rounding(encoded: Encoded | None, halves: Array) -> Encoded | None:
    """The compact form of scaled integers after a cast to float16, unless that leaves its range."""
    if encoded is None or encoded.scales is None:
        return None
    candidates = (encoded, replace(encoded, half_precision=True))
    exact = halves.astype(np.float32)
    return next((own for own in candidates if np.array_equal(own.decoded, exact)), None)


def _after_moving(op: Op, operands: Sequence[Constant]) -> Encoded | None:
    count = 1 if isinstance(op, Gather) else len(operands)
    parts = [x.encoded for x in operands[:count] if x.encoded]
    if len(parts) < count or not isinstance(op, Reshape | Transpose | Slice | Gather | Concat):
        return None
    indices = [x.value for x in operands[count:]]
    return moved(lambda *arrays: op.evaluate(*arrays, *indices), parts)


def _after_arithmetic(function: str, operands: Sequence[Constant], shape: Shape) -> Encoded | None:
    """The compact form after a step of decoding: in one operator, or a cast, a sub and a mul."""
    if function == "mul" and not _unscaled_integers(operands[0]):
        operands = operands[::-1]
    first, *others = operands
    if first.value.shape != shape:
        return None
    is_byte = first.value.dtype in (np.int8, np.uint8)
    if function == "cast" and first.value.dtype.name in ("float16", "bfloat16"):
        return first.encoded or Encoded.of_floats(first.value)
    if function == "cast" and first.value.dtype.name in FLOAT8S:  # no kernel decodes these
        return Encoded.of_floats(first.value.astype(np.float32).astype(np.float16))
    if function == "cast" and is_byte:
        return Encoded.of_integers(first.value, ZERO, ONE)
    if function == "dequantise" and is_byte:
        return Encoded.of_integers(first.value, *(x.value for x in others))
    if function not in ("mul", "sub") or not (encoded := _unscaled_integers(first)):
        return None
    if function == "mul":
        return replace(encoded, scales=np.broadcast_to(others[0].value, shape))
    zeros = others[0].value + (ZERO if encoded.zeros is None else encoded.zeros)
    return Encoded.of_integers(encoded.values, zeros, ONE)


def _unscaled_integers(x: Constant) -> Encoded | None:
    """A constant's compact form, if that is integers whose scales are all 1."""
    scales = x.encoded.scales if x.encoded and not x.encoded.half_precision else None
    return x.encoded if scales is not None and np.all(scales == 1) else None
