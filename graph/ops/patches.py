"""The table that turns a convolution into a gather of each output pixel's window."""

import math

import numpy as np

from tilewright.graph.ops.layers import Conv, Convolution
from tilewright.graph.tensor import Array, Shape


def pixels_read(op: Convolution, size: Shape, output_size: Shape) -> Array:
    """The input pixel of each [*output pixel, *tap]. The one after the last stands for a zero."""
    rank = len(size)
    grids = np.indices((*output_size, *(slide.kernel for slide in op.window)), sparse=True)
    index, inside = np.zeros((), np.int64), np.ones((), bool)
    for slide, length, output, tap in zip(op.window, size, grids[:rank], grids[rank:], strict=True):
        if isinstance(op, Conv):
            at = output * slide.stride + tap * slide.dilation - slide.before
        else:
            at, between = np.divmod(output + slide.before - tap * slide.dilation, slide.stride)
            inside = inside & (between == 0)
        index, inside = index * length + at, inside & (at >= 0) & (at < length)
    return np.where(inside, index, math.prod(size))
