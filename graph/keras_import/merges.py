"""Keras's layers that join tensors."""

import functools
from collections.abc import Sequence

from tilewright.graph.builder import axis_of
from tilewright.graph.keras_import.converter import Kind, LayerScope
from tilewright.graph.keras_import.normalisations import unit_norm
from tilewright.graph.model import Node
from tilewright.graph.tensor import Shape, Unsupported, require

FUNCTIONS = {"Add": "add", "Subtract": "sub", "Multiply": "mul", "Maximum": "max", "Minimum": "min"}


def combined(function: str, g: LayerScope, parts: Sequence[Node]) -> Node:
    """Integers of one type keep it, except in a division."""
    return functools.reduce(
        functools.partial(g.math, function), _alike(g, parts, function == "div")
    )


def _alike(g: LayerScope, parts: Sequence[Node], floats: bool = False) -> Sequence[Node]:
    dtypes = {x.dtype for x in parts}
    if floats or "float32" in dtypes:
        return [g.cast(x, "float32") for x in parts]
    if len(dtypes) > 1:
        raise Unsupported("integers of several types")
    return parts


def merged(function: str, g: LayerScope, parts: Sequence[Node]) -> Node:
    """Unlike NumPy, it lines up the batch axes."""
    rank = max(x.rank for x in parts)
    lined = [g.reshape(x, (x.shape[0], *[1] * (rank - x.rank), *x.shape[1:])) for x in parts]
    return combined(function, g, lined)


def average(g: LayerScope, parts: Sequence[Node]) -> Node:
    return g.math("div", merged("add", g, parts), len(parts))


def concatenate(g: LayerScope, parts: Node | Sequence[Node], *, axis: int = -1) -> Node:
    return parts if isinstance(parts, Node) else g.onnx("Concat", *_alike(g, parts), axis=axis)


def dot(g: LayerScope, pair: Sequence[Node], *, axes: int | Shape, normalize: bool = False) -> Node:
    if max(x.rank for x in pair) > 3:
        raise Unsupported("more than three axes")
    matrices, kept = [], list[int]()
    for x, axis in zip(pair, [axes] * 2 if isinstance(axes, int) else axes, strict=True):
        require((axis := axis_of(x, axis)) > 0, "it sums over the batch")
        x = unit_norm(g, x, axis=axis) if normalize else x
        x = g.transpose(x, (0, 2, 1)) if (x.rank, axis) == (3, 1) else x
        matrices.append(x if x.rank == 3 else g.reshape(x, (x.shape[0], 1, x.shape[1])))
        kept += x.shape[1:-1]
    y = g.onnx("MatMul", matrices[0], g.transpose(matrices[1], (0, 2, 1)))
    return g.reshape(y, (y.shape[0], *(kept or [1])))


LAYERS = {
    **{
        name: Kind(functools.partial(merged, function), moves=True)
        for name, function in FUNCTIONS.items()
    },
    "Average": Kind(average),
    "Concatenate": Kind(concatenate, moves=True),
    "Dot": Kind(dot, limits="Up to three axes"),
}
