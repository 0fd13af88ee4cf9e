"""Keras's normalisations and scalings."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.graph.builder import axis_of
from tilewright.graph.keras_import.converter import Kind, LayerScope, counted
from tilewright.graph.model import Node
from tilewright.graph.tensor import Shape, Unsupported, require

Axes = int | Shape | None
LEAST_DEVIATION, LEAST_SQUARE = 1e-7, 1e-12
SWITCHES = ("scale", "center")


def _axes(x: Node, axis: Axes) -> list[int]:
    return sorted({axis_of(x, a) for a in ([axis] if isinstance(axis, int) else axis or ())})


def _along(g: LayerScope, x: Node, axis: Axes, weights: Sequence[Node]) -> list[Node]:
    """In a shape that broadcasts against x."""
    shape = tuple(size if a in _axes(x, axis) else 1 for a, size in enumerate(x.shape))
    for w in weights:
        fits = w.size == math.prod(shape)
        require(fits, f"its weights expect {w.size} channels, but it gets {math.prod(shape)}")
    return [g.reshape(w, shape) for w in weights]


def _affine(g: LayerScope, x: Node, axis: Axes, scale: bool, center: bool) -> tuple[Node, Node]:
    own = iter(_along(g, x, axis, g.weights))
    return next(own) if scale else g.number(1, x.dtype), next(own) if center else g.number(
        0, x.dtype
    )


def batch_norm(
    g: LayerScope, x: Node, *, axis: Axes, epsilon: float, scale: bool = True, center: bool = True
) -> Node:
    gamma, beta = _affine(g, x, axis, scale, center)
    mean, variance = _along(g, x, axis, g.weights[-2:])
    factor = g.math("div", gamma, g.math("sqrt", g.math("add", variance, epsilon)))
    shift = g.math("sub", beta, g.math("mul", mean, factor))
    return g.math("add", g.math("mul", x, factor), shift)


def _standardised(g: LayerScope, x: Node, axes: list[int], epsilon: float) -> Node:
    order = (*(a for a in range(x.rank) if a not in axes), *axes)
    rows, one = g.transpose(x, order), g.number(1, x.dtype)
    y = g.onnx("LayerNormalization", rows, one, axis=-len(axes), epsilon=epsilon)
    return g.transpose(y, tuple(map(order.index, range(x.rank))))


def layer_norm(
    g: LayerScope, x: Node, *, axis: Axes, epsilon: float, scale: bool, center: bool
) -> Node:
    gamma, beta = _affine(g, x, axis, scale, center)
    return g.math("add", g.math("mul", _standardised(g, x, _axes(x, axis), epsilon), gamma), beta)


def group_norm(
    g: LayerScope, x: Node, *, groups: int, axis: int, epsilon: float, scale: bool, center: bool
) -> Node:
    gamma, beta = _affine(g, x, axis, scale, center)
    channels = x.shape[axis := axis_of(x, axis)]
    groups = channels if groups == -1 else groups
    parted = g.reshape(x, (*x.shape[:axis], groups, channels // groups, *x.shape[axis + 1 :]))
    y = _standardised(g, parted, [a for a in range(1, parted.rank) if a != axis], epsilon)
    return g.math("add", g.math("mul", g.reshape(y, x.shape), gamma), beta)


def unit_norm(g: LayerScope, x: Node, *, axis: Axes = -1) -> Node:
    squares = g.reduce("sum", g.math("mul", x, x), _axes(x, axis))
    return g.math("div", x, g.math("sqrt", g.math("max", squares, LEAST_SQUARE)))


def normalisation(
    g: LayerScope,
    x: Node,
    *,
    axis: Axes,
    mean: Any = None,
    variance: Any = None,
    invert: bool = False,
) -> Node:
    """Its statistics are settings, or else weights that `adapt` has found."""
    given = (
        g.weights[:2] if mean is None else [g.constant(own, "float32") for own in (mean, variance)]
    )
    centre, spread = (own if own.size == 1 else _along(g, x, axis, [own])[0] for own in given)
    deviation = g.math("max", g.math("sqrt", spread), LEAST_DEVIATION)
    if invert:
        return g.math("add", g.math("mul", x, deviation), centre)
    return g.math("div", g.math("sub", x, centre), deviation)


def rescaling(g: LayerScope, x: Node, *, scale: Any, offset: Any = 0) -> Node:
    y = g.math("add", g.math("mul", x, g.constant(scale, "float32")), g.constant(offset, "float32"))
    if y.shape != x.shape:
        raise Unsupported("factors for another axis than the last")
    return y


# Renormalisation has weights of its own, so that it is refused.
IN_TRAINING = ("momentum", "synchronized", "renorm_momentum", "virtual_batch_size", "fused")
LAYERS = {
    "BatchNormalization": Kind(batch_norm, counted(0, *SWITCHES), counted(2), ignored=IN_TRAINING),
    "GroupNormalization": Kind(group_norm, counted(0, *SWITCHES)),
    "LayerNormalization": Kind(layer_norm, counted(0, *SWITCHES)),
    "Normalization": Kind(normalisation, fixed=lambda settings: 3 * (settings.get("mean") is None)),
    "Rescaling": Kind(rescaling),
    "UnitNormalization": Kind(unit_norm),
}
