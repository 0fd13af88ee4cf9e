"""ONNX's activation functions, in terms of the graph's primitives."""

import math

from tilewright.graph.builder import Builder
from tilewright.graph.frontends.onnx.arithmetic import primitive
from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_floats
from tilewright.graph.model import Node
from tilewright.graph.tensor import FLOATS, Unsupported, require

SELU_ALPHA, SELU_GAMMA = 1.6732632, 1.050701


def clip(
    g: Builder,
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


def clip_node(
    g: Scope,
    x: Node,
    low: Node | None = None,
    high: Node | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Node:
    """ONNX's Clip. A bound that is left out is the largest finite number, so no infinity stays."""
    if x.dtype in FLOATS and math.isfinite(g.largest_float):
        min = -g.largest_float if min is None else min
        max = g.largest_float if max is None else max
    return clip(g, x, low, high, min=min, max=max)


def prelu(g: Builder, x: Node, slope: Node | float) -> Node:
    return g.math("where", g.math("less", x, 0), g.math("mul", x, slope), x)


def hard_sigmoid(g: Builder, x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    only_floats(x)
    return clip(g, g.math("add", g.math("mul", x, alpha), beta), min=0, max=1)


def elu(g: Builder, x: Node, *, alpha: float = 1.0) -> Node:
    return g.math("where", g.math("less", x, 0), g.math("mul", g.math("expm1", x), alpha), x)


def selu(g: Scope, x: Node, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Node:
    return g.math("mul", elu(g, x, alpha=alpha), gamma)


def celu(g: Scope, x: Node, *, alpha: float = 1.0) -> Node:
    require(alpha != 0, "its alpha is zero")
    below = g.math("mul", g.math("expm1", g.math("div", x, alpha)), alpha)
    return g.math("where", g.math("less", x, 0), below, x)


def gelu(g: Scope, x: Node, *, approximate: str = "none") -> Node:
    if approximate == "tanh":
        cubic = g.math("mul", x, g.math("add", g.math("mul", g.math("mul", x, x), 0.044715), 1))
        curve = g.math("tanh", g.math("mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = g.math("erf", g.math("mul", x, math.sqrt(0.5)))
    return g.math("mul", g.math("mul", x, 0.5), g.math("add", curve, 1))


def softplus(g: Builder, x: Node) -> Node:
    small = g.math("exp", g.math("neg", g.math("abs", x)))  # unlike exp(x), it cannot overflow
    return g.math("add", g.math("max", x, 0), g.math("log1p", small))


def softsign(g: Builder, x: Node) -> Node:
    return g.math("div", x, g.math("add", g.math("abs", x), 1))


def shrink(g: Scope, x: Node, *, bias: float = 0.0, lambd: float = 0.5) -> Node:
    only_floats(x)
    above = g.math("where", g.math("less", lambd, x), g.math("sub", x, bias), 0)
    return g.math("where", g.math("less", x, -lambd), g.math("add", x, bias), above)


def swish(g: Scope, x: Node, *, alpha: float = 1.0) -> Node:
    return g.math("mul", x, g.math("sigmoid", x if alpha == 1 else g.math("mul", x, alpha)))


def dropout(
    g: Scope,
    x: Node,
    rate: Node | None = None,
    training: Node | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> list[Node]:
    is_training = training and g.known(training, "training_mode").any()
    if is_training and (not rate or g.known(rate, "ratio").any()):
        raise Unsupported("training_mode on, and a ratio other than 0")
    # The seed matters only in training. The mask of older opsets is unspecified.
    return [x, g.expand(g.constant(True), x.shape)] if g.outputs > 1 and g.opset >= 12 else [x]


CONVERTERS = {
    "Celu": Converter(celu),
    "Clip": Converter(clip_node),
    "Dropout": Converter(dropout, limits="In training mode, only a ratio of 0"),
    "Elu": Converter(elu),
    "Gelu": Converter(gelu, {"approximate": ("none", "tanh")}),
    "HardSigmoid": Converter(hard_sigmoid),
    "HardSwish": Converter(lambda g, x: g.math("mul", x, hard_sigmoid(g, x, alpha=1 / 6))),
    "LeakyRelu": Converter(lambda g, x, *, alpha=0.01: prelu(g, x, alpha)),
    "Mish": Converter(lambda g, x: g.math("mul", x, g.math("tanh", softplus(g, x)))),
    "PRelu": Converter(prelu),
    "Relu": Converter(lambda g, x: g.math("max", x, 0)),
    "Selu": Converter(selu),
    "Shrink": Converter(shrink, limits="Floats"),
    "Sigmoid": primitive("sigmoid"),
    "Softplus": Converter(softplus),
    "Softsign": Converter(softsign),
    "Swish": Converter(swish),
    "Tanh": primitive("tanh"),
    "ThresholdedRelu": Converter(
        lambda g, x, *, alpha=1.0: g.math("where", g.math("less", alpha, x), x, 0)
    ),
}
