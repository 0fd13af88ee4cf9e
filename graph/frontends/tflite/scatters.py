"""TFLite's operators that combine updates by their index."""

from functools import partial

import numpy as np

from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.operator import Operator
from tilewright.graph.model import Node
from tilewright.graph.ops.scatter import Scatter
from tilewright.graph.tensor import require

LIMIT = "Not on a GPU"


def scatter_nd(g: OnnxOpBuilder, indices: Node, updates: Node, shape: Node) -> Node:
    sizes = g.integers(shape, "shape")
    require(min(sizes, default=0) > 0, f"its shape is {list(sizes)}")
    indices = g.invalid_if_negative(indices, max(sizes))
    zeros = g.expand(g.constant(0, updates.dtype), sizes)
    return g.onnx("ScatterND", zeros, indices, updates, reduction="add")


def by_segment(reduction: str, g: OnnxOpBuilder, x: Node, segments: Node, count: Node) -> Node:
    """Combines the rows of each segment. A row with a negative segment is left out."""
    (total,), inner = g.integers(count, "number of segments"), x.shape[segments.rank :]
    require(x.shape[: segments.rank] == segments.shape, "its segments do not fit its data")
    require(total > 0, f"it has {total} segments")
    limits = np.finfo(x.dtype) if x.dtype.startswith("float") else np.iinfo(x.dtype)
    empty = {"add": 0, "mul": 1, "min": limits.max, "max": limits.min}[reduction]
    start = g.expand(g.constant(empty, x.dtype), (total, *inner))
    are_used = g.math("less_equal", 0, g.reshape(segments, (segments.size,)))
    listed = g.reshape(segments, (segments.size, 1)), g.reshape(x, (segments.size, *inner))
    return g.apply(Scatter((0,), reduction=reduction), start, *listed, are_used)


def segment_sum(g: OnnxOpBuilder, x: Node, segments: Node) -> Node:
    """The last segment decides the result's size."""
    count = g.constant(g.known(segments, "segments").max() + 1)
    return by_segment("add", g, x, segments, count)


OPERATORS = {
    "SCATTER_ND": Operator(scatter_nd, limits=LIMIT),
    "SEGMENT_SUM": Operator(segment_sum, limits=f"Constant segments. {LIMIT}"),
    "UNSORTED_SEGMENT_MAX": Operator(partial(by_segment, "max"), limits=LIMIT),
    "UNSORTED_SEGMENT_MIN": Operator(partial(by_segment, "min"), limits=LIMIT),
    "UNSORTED_SEGMENT_PROD": Operator(partial(by_segment, "mul"), limits=LIMIT),
    "UNSORTED_SEGMENT_SUM": Operator(partial(by_segment, "add"), limits=LIMIT),
}
