"""Keras's layers that join tensors."""

import functools
from collections.abc import Sequence
from typing import Any

from tilewright.graph.builder import axis_of
from tilewright.graph.frontends.keras.converter import Kind, LayerScope
from tilewright.graph.frontends.keras.dtypes import promoted
from tilewright.graph.frontends.keras.normalisations import unit_length
from tilewright.graph.frontends.onnx.layers import as_matrices
from tilewright.graph.model import Node
from tilewright.graph.tensor import Shape, Unsupported, require

FUNCTIONS = {"Add": "add", "Subtract": "sub", "Multiply": "mul", "Maximum": "max", "Minimum": "min"}


def combined(function: str, g: LayerScope, a: Any, b: Any) -> Node:
    """An elementwise function of two tensors or constants, in the type that Keras gives it."""
    if function == "pow":
        return g.onnx("Pow", *promoted(g, [a, b]))
    if function != "div":
        return g.math(function, *promoted(g, [a, b]))
    if g.dialect.version >= (3,):
        return g.math("div", *promoted(g, [a, b], "float32"))
    # Keras 2 leaves it to TensorFlow, which divides integers of 32 and 64 bits in float64.
    a, b = promoted(g, [a, b])
    wide = a.dtype in ("int32", "uint32", "int64", "uint64")
    quotient = g.math("div", *promoted(g, [a, b], "float32"))
    return g.as_declared(quotient, "float64" if wide else "float32")


def alike(g: LayerScope, parts: Sequence[Node]) -> Sequence[Node]:
    """Promotes tensors that are to be joined to one type."""
    return parts if len({x.dtype for x in parts}) == 1 else promoted(g, parts)


def merged(function: str, g: LayerScope, parts: Sequence[Node]) -> Node:
    """Combines tensors elementwise. Unlike NumPy's, its broadcasting lines up the batch axes."""
    rank = max(x.rank for x in parts)
    lined = [g.reshape(x, (x.shape[0], *[1] * (rank - x.rank), *x.shape[1:])) for x in parts]
    return functools.reduce(functools.partial(combined, function, g), lined)


def average(g: LayerScope, parts: Sequence[Node]) -> Node:
    return combined("div", g, merged("add", g, parts), len(parts))


def concatenate(g: LayerScope, parts: Node | Sequence[Node], *, axis: int = -1) -> Node:
    return parts if isinstance(parts, Node) else g.onnx("Concat", *alike(g, parts), axis=axis)


def dot(g: LayerScope, pair: Sequence[Node], *, axes: int | Shape, normalize: bool = False) -> Node:
    if max(x.rank for x in pair) > 3:
        raise Unsupported("more than three axes")
    matrices, kept = [], list[int]()
    pair = promoted(g, pair, "float32" if normalize else None)
    for x, axis in zip(pair, [axes] * 2 if isinstance(axes, int) else axes, strict=True):
        require((axis := axis_of(x, axis)) > 0, "it sums over the batch")
        x = unit_length(g, x, [axis], _least_square(g)) if normalize else x
        x = g.transpose(x, (0, 2, 1)) if (x.rank, axis) == (3, 1) else x
        matrices.append(x if x.rank == 3 else g.reshape(x, (x.shape[0], 1, x.shape[1])))
        kept += x.shape[1:-1]
    y = matrix_product(g, matrices[0], g.transpose(matrices[1], (0, 2, 1)))
    return g.reshape(y, (y.shape[0], *(kept or [1])))


def _least_square(g: LayerScope) -> float:
    """The floor under a sum of squares where `Dot` normalises."""
    if g.dialect.version < (3,):
        return 1e-12
    return 1e-7 if g.dialect.version < (3, 0, 5) else 1e-14


def matrix_product(g: LayerScope, a: Node, b: Node) -> Node:
    """Builds `a @ b` with NumPy's rules, for operands of one type."""

    def summed(left: Node, right: Node) -> Node:
        rows, columns = g.onnx("Unsqueeze", left, (-1,)), g.onnx("Unsqueeze", right, (-3,))
        return g.onnx("ReduceSum", g.math("mul", rows, columns), axes=(-2,), keepdims=False)

    if a.dtype == "float32":
        return g.onnx("MatMul", a, b)
    if a.dtype not in ("int32", "int64"):  # the type of their sum depends on Keras's backend
        raise Unsupported(f"{a.dtype} operands (cast to int32 or float32 first)")
    return as_matrices(g, a, b, summed)


LAYERS = {
    **{
        name: Kind(functools.partial(merged, function), any_type=True)
        for name, function in FUNCTIONS.items()
    },
    "Average": Kind(average, any_type=True),
    "Concatenate": Kind(concatenate, always_saved=("axis",), any_type=True),
    "Dot": Kind(dot, any_type=True, limits="Up to three axes"),
}
