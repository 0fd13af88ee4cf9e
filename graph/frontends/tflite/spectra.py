"""TFLite's Fourier transform, and the operators that take its complex result.

The value of a complex tensor is a node of floats with one more axis, for the real and the imaginary
part. Only the operators here may read one.
"""

import functools
from collections.abc import Sequence

from tilewright.graph.frontends.onnx.converter import only_float32
from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite import shapes
from tilewright.graph.frontends.tflite.file import OperatorCall, Tensor
from tilewright.graph.frontends.tflite.operator import Operator
from tilewright.graph.model import Node
from tilewright.graph.tensor import Unsupported, require

COMPLEX = "complex64"
RESHAPES = ("EXPAND_DIMS", "RESHAPE", "SQUEEZE")


def rfft2d(g: OnnxOpBuilder, x: Node, fft_length: Node) -> Node:
    only_float32(x)
    lengths = g.integers(fft_length, "fft_length")
    require(len(lengths) == 2 <= x.rank, f"its fft_length does not fit {list(x.shape)}")
    rows = g.onnx("DFT", g.reshape(x, (*x.shape, 1)), lengths[1:], (-2,), onesided=1)
    return rows if lengths[0] == x.shape[-2] == 1 else g.onnx("DFT", rows, lengths[:1], (-3,))


def _part(at: int, g: OnnxOpBuilder, z: Node) -> Node:
    return g.indexed(z, [..., at])


def _magnitude(g: OnnxOpBuilder, z: Node) -> Node:
    """As C's `hypot`, it squares only a ratio, which neither overflows nor loses small values."""
    parts = [g.math("abs", _part(at, g, z)) for at in (0, 1)]
    larger, smaller = g.math("max", *parts), g.math("min", *parts)
    ratio = g.math("where", g.math("equal", *parts), 1, g.math("div", smaller, larger))
    return g.math("mul", larger, g.math("sqrt", g.math("add", g.math("mul", ratio, ratio), 1)))


OPERATORS = {
    "COMPLEX_ABS": Operator(_magnitude),
    "IMAG": Operator(functools.partial(_part, 1)),
    "REAL": Operator(functools.partial(_part, 0)),
    "RFFT2D": Operator(rfft2d, limits="Its result may only be reshaped before one of these"),
}


def is_on_spectra(call: OperatorCall, tensors: Sequence[Tensor]) -> bool:
    """Whether `convert` is for this call."""
    reshapes = call.operator in RESHAPES and tensors[call.inputs[0]].dtype == COMPLEX
    return reshapes or call.operator in OPERATORS


def convert(
    g: OnnxOpBuilder, call: OperatorCall, operands: Sequence[object], tensors: Sequence[Tensor]
) -> Node:
    """The result of a call, given the values of its operands."""
    x, *others = nodes = [own for own in operands if isinstance(own, Node)]
    types = tensors[call.inputs[0]].dtype, tensors[call.outputs[0]].dtype
    takes = "float32" if call.operator == "RFFT2D" else COMPLEX
    gives = COMPLEX if call.operator in ("RFFT2D", *RESHAPES) else "float32"
    if types != (takes, gives) or len(nodes) < len(operands):
        raise Unsupported("an operand of {} and a result of {}".format(*types))
    if call.operator in OPERATORS:
        y = OPERATORS[call.operator].real(g, x, *others)
        assert isinstance(y, Node)
        return y
    reshape = shapes.OPERATORS[call.operator]
    options = {name: call.options[name] for name in reshape.options & call.options.keys()}
    like = reshape.real(g, _part(0, g, x), *others, **options)
    assert isinstance(like, Node)
    return g.reshape(x, (*like.shape, 2))
