"""ONNX's normalisations, softmax among them."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tilewright.graph.builder import axis_of
from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_floats
from tilewright.graph.frontends.onnx.reductions import position_of
from tilewright.graph.model import Node
from tilewright.graph.tensor import Shape, Unsupported, require

STASH = {"stash_type": (1,)}  # the type of the statistics: float32


def _per_channel(g: Scope, x: Node, *operands: Node) -> list[Node]:
    only_floats(x)
    channels = x.shape[1] if x.rank > 1 else 1
    for operand in operands:
        require(
            operand.shape == (channels,),
            f"its weights expect {operand.size} channels, but it gets {channels}",
        )
    return [g.reshape(operand, (channels, *(1,) * (x.rank - 2))) for operand in operands]


def scaled(g: Scope, x: Node, scale: Node, bias: Node | None) -> Node:
    y = g.math("mul", x, scale)
    y = g.math("add", y, bias) if bias else y
    require(y.shape == x.shape, f"its weights are larger than its input {list(x.shape)}")
    return y


def inverse_rms(g: Scope, x: Node, axes: Iterable[int], epsilon: float) -> Node:
    only_floats(x)
    power = g.reduce("mean", g.math("mul", x, x), axes)
    return g.math("div", 1, g.math("sqrt", g.math("add", power, epsilon)))


def _centred(g: Scope, x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    """Returns the mean, and x minus the mean.

    A second pass removes the mean's rounding error, which is all that a constant row would leave.
    """
    only_floats(x)
    mean = g.reduce("mean", x, axes)
    rough = g.math("sub", x, mean)
    return mean, g.math("sub", rough, g.reduce("mean", rough, axes))


def _standardised(g: Scope, x: Node, first: int, epsilon: float) -> list[Node]:
    """Standardises x over the axes from `first` on.

    Returns the result, the mean, and one over the standard deviation.
    """
    mean, centred = _centred(g, x, range(first, x.rank))
    factor = inverse_rms(g, centred, range(first, x.rank), epsilon)
    return [g.math("mul", centred, factor), mean, factor]


def batch_norm(
    g: Scope,
    x: Node,
    *weights: Node,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # matters only in training
    spatial: int = 1,
    training_mode: int = 0,
) -> Node:
    if g.outputs > 1:
        raise Unsupported("the outputs of training")  # before opset 14, those switch it on
    scale, bias, mean, variance = _per_channel(g, x, *weights)
    factor = g.math("div", scale, g.math("sqrt", g.math("add", variance, epsilon)))
    shift = g.math("sub", bias, g.math("mul", mean, factor))
    return replace(g.math("add", g.math("mul", x, factor), shift), layout="NC")


def layer_norm(
    g: Scope,
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    y, *statistics = _standardised(g, x, axis_of(x, axis), epsilon)
    return [scaled(g, y, scale, bias), *(g.cast(own, "float32") for own in statistics)]


def rms_norm(
    g: Scope, x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    factor = inverse_rms(g, x, range(axis_of(x, axis), x.rank), epsilon)
    return scaled(g, g.math("mul", x, factor), scale, None)


def instance_norm(g: Scope, x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    return scaled(g, _standardised(g, x, 2, epsilon)[0], *_per_channel(g, x, scale, bias))


def group_norm(
    g: Scope, x: Node, *weights: Node, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    fits = x.rank > 1 and num_groups > 0 and x.shape[1] % num_groups == 0
    require(fits, f"the channels of {list(x.shape)} do not form {num_groups} groups")
    groups = g.reshape(x, (x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups))
    y = g.reshape(_standardised(g, groups, 2, epsilon)[0], x.shape)
    return scaled(g, y, *_per_channel(g, x, *weights))


def mean_variance_norm(
    g: Scope, x: Node, *, axes: Shape = (0, 2, 3), epsilon: float = 1e-9
) -> Node:
    axes = axes or tuple(range(x.rank))
    _, centred = _centred(g, x, axes)
    deviation = g.math("sqrt", g.reduce("mean", g.math("mul", centred, centred), axes))
    return g.math("div", centred, g.math("add", deviation, epsilon))


def lp_norm(g: Scope, x: Node, *, axis: int = -1, p: int = 2) -> Node:
    only_floats(x)
    total = g.reduce("sum", g.math("abs", x) if p == 1 else g.math("mul", x, x), [axis])
    norm = total if p == 1 else g.math("sqrt", total)
    return g.math("where", g.math("equal", norm, 0), 0, g.math("div", x, norm))


def local_response_norm(
    g: Scope, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    only_floats(x)
    require(x.rank > 1 and size > 0, f"a window of {size} channels does not fit {list(x.shape)}")
    channels = x.shape[1]
    reach = [min(side, channels - 1) for side in ((size - 1) // 2, size // 2)]
    squares = g.padded(g.math("mul", x, x), 1, *reach)
    windows = [g.sliced(squares, {1: range(at, at + channels)}) for at in range(sum(reach) + 1)]
    total = functools.reduce(functools.partial(g.math, "add"), windows)
    base = g.math("add", g.math("mul", total, alpha / size), bias)
    return g.math("mul", x, g.math("exp", g.math("mul", g.math("log", base), -beta)))


def softmax(g: Scope, x: Node, axis: int) -> Node:
    powers = g.math("exp", g.math("sub", x, g.reduce("max", x, [axis])))
    return g.math("div", powers, g.reduce("sum", powers, [axis]))


def _log_softmax(g: Scope, x: Node, axis: int) -> Node:
    """The logarithm of a softmax. The largest term, 1, is summed apart from the small ones.

    Added to it they would vanish, and a probability near 1 would have the logarithm 0.
    """
    lowered = g.math("sub", x, g.reduce("max", x, [axis]))
    is_largest = g.math("equal", lowered, 0)
    small = g.reduce("sum", g.math("where", is_largest, 0, g.math("exp", lowered)), [axis])
    ones = g.math("where", is_largest, g.number(1, x.dtype), 0)  # faster than a cast
    ties = g.math("sub", g.reduce("sum", ones, [axis]), 1)
    return g.math("sub", lowered, g.math("log1p", g.math("add", small, ties)))


def _hardmax(g: Scope, x: Node, axis: int) -> Node:
    top = position_of("max", g, x, axis=axis)
    return g.cast(g.math("equal", top, g.coordinates(x, axis)), x.dtype)


def _along_rows(function: Callable[[Scope, Node, int], Node]) -> Converter:
    def convert(g: Scope, x: Node, *, axis: int | None = None) -> Node:
        only_floats(x)
        if g.opset >= 13:
            return function(g, x, axis_of(x, -1 if axis is None else axis))
        first = axis_of(x, 1 if axis is None else axis)  # all axes from here on count as one
        rows = g.reshape(x, (math.prod(x.shape[:first]), math.prod(x.shape[first:])))
        return g.reshape(function(g, rows, 1), x.shape)

    return Converter(convert)


CONVERTERS = {
    "BatchNormalization": Converter(batch_norm, {"spatial": (1,), "training_mode": (0,)}),
    "GroupNormalization": Converter(group_norm, STASH, since=21),
    "Hardmax": _along_rows(_hardmax),
    "InstanceNormalization": Converter(instance_norm),
    "LayerNormalization": Converter(layer_norm, STASH),
    "LogSoftmax": _along_rows(_log_softmax),
    "LpNormalization": Converter(lp_norm, {"p": (1, 2)}),
    "LRN": Converter(local_response_norm),
    "MeanVarianceNormalization": Converter(mean_variance_norm),
    "RMSNormalization": Converter(rms_norm, STASH),
    "Softmax": _along_rows(softmax),
}
