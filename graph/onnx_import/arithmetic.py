"""ONNX's elementwise operators and reductions, in terms of the graph's primitives."""

import functools
import math

from tilewright.graph.builder import axis_of
from tilewright.graph.model import Node
from tilewright.graph.onnx_import.converter import Converter, Scope, only_floats
from tilewright.graph.onnx_import.file import dtype_name
from tilewright.graph.ops import Reduce
from tilewright.graph.tensor import DTYPES, Shape, Unsupported, require


def _primitive(function: str, swapped: bool = False) -> Converter:
    return Converter(lambda g, *xs: g.math(function, *(xs[::-1] if swapped else xs)))


def _variadic(function: str) -> Converter:
    def convert(g: Scope, *operands: Node | None) -> Node:
        present = [x for x in operands if x]
        require(len(present) == len(operands), "one of its inputs has no name")
        return functools.reduce(lambda a, b: g.math(function, a, b), present)

    return Converter(convert)


def clip(
    g: Scope,
    x: Node,
    low: Node | None = None,
    high: Node | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Node:
    for function, bound in (("max", low or min), ("min", high or max)):
        if bound is not None:
            x = g.math(function, x, bound)
    return x


def prelu(g: Scope, x: Node, slope: Node | float) -> Node:
    return g.math("where", g.math("less", x, 0), g.math("mul", x, slope), x)


def hard_sigmoid(g: Scope, x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    only_floats(x)
    return clip(g, g.math("add", g.math("mul", x, alpha), beta), min=0, max=1)


def cast(g: Scope, x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    # `saturate` and `round_mode` concern only the 8-bit floats, which are refused.
    dtype = dtype_name(to)
    if dtype not in (*DTYPES, "float16", "float64") or x.dtype == "object":
        raise Unsupported(f"a cast from {x.dtype} to {dtype}")
    return g.cast(x, dtype)


def dropout(
    g: Scope,
    x: Node,
    rate: Node | None = None,
    training: Node | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> Node:
    if training and g.known(training, "training_mode").any():
        raise Unsupported("training_mode on")
    return x  # the rate and the seed matter only in training


def batch_norm(
    g: Scope,
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # matters only in training
    spatial: int = 1,
    training_mode: int = 0,
) -> Node:
    only_floats(x)
    channels = x.shape[1] if x.rank > 1 else 1
    for operand in (scale, bias, mean, variance):
        require(
            operand.shape == (channels,),
            f"its weights expect {operand.size} channels, but it gets {channels}",
        )
    factor = g.math("div", scale, g.math("sqrt", g.math("add", variance, epsilon)))
    shift = g.math("sub", bias, g.math("mul", mean, factor))
    shape = (channels, *(1,) * (x.rank - 2))
    return g.math("add", g.math("mul", x, g.reshape(factor, shape)), g.reshape(shift, shape))


def _reduction(function: str) -> Converter:
    def convert(
        g: Scope,
        x: Node,
        axes_input: Node | None = None,
        *,
        axes: Shape = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Node:
        only_floats(x)
        if axes_input:
            axes = g.integers(axes_input, "axes")
        if not x.rank or (not axes and noop_with_empty_axes):
            return x
        axes = tuple(sorted({axis_of(x, axis) for axis in axes or range(x.rank)}))
        y = g.apply(Reduce(function, axes), x)
        kept = tuple(size for axis, size in enumerate(y.shape) if keepdims or axis not in axes)
        return g.reshape(y, kept)

    return Converter(convert)


def _global_pool(function: str) -> Converter:
    def convert(g: Scope, x: Node) -> Node:
        only_floats(x)
        require(x.rank > 2, f"it needs an image, not {list(x.shape)}")
        return g.apply(Reduce(function, tuple(range(2, x.rank))), x)

    return Converter(convert)


def softmax(g: Scope, x: Node, *, axis: int | None = None) -> Node:
    only_floats(x)
    if g.opset >= 13:
        rows, axis = x, axis_of(x, -1 if axis is None else axis)
    else:  # older opsets treat all axes from `axis` on as one
        first = axis_of(x, 1 if axis is None else axis)
        rows, axis = g.reshape(x, (math.prod(x.shape[:first]), math.prod(x.shape[first:]))), 1
    powers = g.math("exp", g.math("sub", rows, g.apply(Reduce("max", (axis,)), rows)))
    return g.reshape(g.math("div", powers, g.apply(Reduce("sum", (axis,)), powers)), x.shape)


CONVERTERS = {
    "Abs": _primitive("abs"),
    "Add": _primitive("add"),
    "BatchNormalization": Converter(batch_norm, {"spatial": (1,), "training_mode": (0,)}),
    "Cast": Converter(cast),
    "Clip": Converter(clip),
    "Div": _primitive("div"),
    "Dropout": Converter(dropout),
    "Equal": _primitive("equal"),
    "Exp": _primitive("exp"),
    "GlobalAveragePool": _global_pool("mean"),
    "GlobalMaxPool": _global_pool("max"),
    "Greater": _primitive("less", swapped=True),
    "GreaterOrEqual": _primitive("less_equal", swapped=True),
    "HardSigmoid": Converter(hard_sigmoid),
    "HardSwish": Converter(lambda g, x: g.math("mul", x, hard_sigmoid(g, x, alpha=1 / 6))),
    "Identity": Converter(lambda g, x: x),
    "LeakyRelu": Converter(lambda g, x, *, alpha=0.01: prelu(g, x, alpha)),
    "Less": _primitive("less"),
    "LessOrEqual": _primitive("less_equal"),
    "Max": _variadic("max"),
    "Min": _variadic("min"),
    "Mul": _primitive("mul"),
    "Neg": _primitive("neg"),
    "PRelu": Converter(prelu),
    "ReduceMax": _reduction("max"),
    "ReduceMean": _reduction("mean"),
    "ReduceSum": _reduction("sum"),
    "Relu": Converter(lambda g, x: g.math("max", x, 0)),
    "Sigmoid": _primitive("sigmoid"),
    "Softmax": Converter(softmax),
    "Sqrt": _primitive("sqrt"),
    "Sub": _primitive("sub"),
    "Sum": _variadic("add"),
    "Tanh": _primitive("tanh"),
    "Where": _primitive("where"),
}
