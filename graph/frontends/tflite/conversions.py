"""TFLite's operators that change a tensor's type, or its scale and zero point."""

import numpy as np

from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.operator import Operator
from tilewright.graph.frontends.tflite.quantisation import Quantisation, QuantisedTensor, rescaled
from tilewright.graph.model import Node
from tilewright.graph.tensor import INTEGERS, Unsupported


def _cast(g: OnnxOpBuilder, x: Node, dtype: str) -> Node:
    """Casts as LiteRT does: a float saturates at an integer's limits, and NaN is the largest."""
    if x.dtype != "float32" or dtype not in INTEGERS:
        return g.cast(x, dtype)
    limits = np.iinfo(dtype)
    # One more than the largest integer is a power of two, which a float holds exactly.
    fits = g.math("less", x, float(limits.max + 1))
    inside = g.math("where", fits, g.math("max", x, float(limits.min)), 0)
    return g.math("where", fits, g.cast(inside, dtype), limits.max)


def _floats(g: OnnxOpBuilder, x: Node) -> Node:
    if x.dtype != "float32":
        raise Unsupported(f"{x.dtype} data that is not codes of 8 bits with a scale")
    return x


def _requantised(g: OnnxOpBuilder, grid: Quantisation, x: QuantisedTensor) -> Node:
    if x.grid.scale == grid.scale:
        return x.steps(g)
    return rescaled(g, x.steps(g), float(x.grid.scale) / float(grid.scale))


CAST = Operator(lambda g, x: x, ignores_scales=True, cast=_cast)
DEQUANTIZE = Operator(_floats, from_quantised=lambda g, x: x.decoded(g))
QUANTIZE = Operator(_floats, _requantised, quantises=True)
