"""Integers that order as the values of any element type do, for the kernels that sort."""

import numpy as np

from tilewright.codegen import ir
from tilewright.codegen.ir import Value
from tilewright.codegen.view import Output, View


def key_dtype(dtype: str) -> str:
    return "int64" if np.dtype(dtype).itemsize == 8 else "int32"


def sort_key(x: Value, descending: bool) -> Value:
    """A signed integer that is smaller for a value that `ArgSort` puts earlier."""
    dtype = key_dtype(x.dtype)
    limits = np.iinfo(dtype)
    if x.dtype.startswith("float"):
        bits, infinity = ir.reinterpret(x, dtype), np.array(np.inf, x.dtype).view(dtype).item()
        magnitude = bits & limits.max
        key = ir.select(magnitude > infinity, limits.max, ir.select(bits < 0, 0 - magnitude, bits))
    elif x.dtype == f"u{dtype}":
        key = ir.binary("xor", ir.cast(x, dtype), limits.min)
    else:
        key = ir.cast(x, dtype)
    return ir.binary("xor", key, -1) if descending else key


def as_rows(source: View, output: Output, axis: int) -> tuple[View, Output]:
    """Views both tensors as [row, position along the axis]."""
    others = [at for at in range(len(source.shape)) if at != axis]
    order, groups = [*others, axis], (len(others), 1)
    return source.transposed(order).grouped(*groups), output.transposed(order).grouped(*groups)
