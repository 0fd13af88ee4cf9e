"""TFLite's operators that change a tensor's type, or the grid of its codes."""

import numpy as np

from tilewright.graph.model import Node
from tilewright.graph.spelling import Speller
from tilewright.graph.tensor import Unsupported
from tilewright.graph.tflite_import.codes import Coded, Grid, rescaled
from tilewright.graph.tflite_import.operator import Operator

SATURATING = ("uint8", "int16", "int32")  # LiteRT clamps a float that it casts to one of these
WRAPPING = ("int8", "uint16")  # to these it casts as C does, which goes by way of int32


def _cast(g: Speller, x: Node, dtype: str) -> Node:
    """As in LiteRT, a float beyond the range of an integer type has a definite result."""
    if x.dtype != "float32" or dtype not in (*SATURATING, *WRAPPING):
        return g.cast(x, dtype)
    limits = np.iinfo(dtype if dtype in SATURATING else "int32")
    # The largest int32 is no float32, so the float below it is the last one that can be cast.
    highest = min(limits.max, float(np.nextafter(np.float32(2**31), np.float32(0))))
    inside = g.math("where", g.math("equal", x, x), x, 0)
    y = g.cast(g.onnx("Clip", inside, min=limits.min, max=highest), "int32")
    if dtype == "int32":
        y = g.math("where", g.math("less_equal", x, highest), y, limits.max)
    return g.cast(y, dtype)


def _floats(g: Speller, x: Node) -> Node:
    if x.dtype != "float32":
        raise Unsupported(f"{x.dtype} data that is not codes of 8 bits with a scale")
    return x


def _requantised(g: Speller, grid: Grid, x: Coded) -> Node:
    if x.grid.scale == grid.scale:
        return x.steps(g)
    return rescaled(g, x.steps(g), float(x.grid.scale) / float(grid.scale))


CAST = Operator(lambda g, x: x, ignores_scales=True, cast=_cast)
DEQUANTIZE = Operator(_floats, from_codes=lambda g, x: x.decoded(g))
QUANTIZE = Operator(_floats, _requantised, quantises=True)
