"""TFLite's operators on several tensors, element by element."""

import functools
from collections.abc import Callable

from tilewright.graph.model import Node
from tilewright.graph.spelling import Speller
from tilewright.graph.tflite_import.codes import Coded, Grid, rescaled
from tilewright.graph.tflite_import.operator import Operator
from tilewright.graph.tflite_import.plane import as_plane

SUM_BITS, SQUARE_BITS = 20, 7  # by which operands are widened before they get a common scale
AS_IN_ONNX = {
    "ADD_N": "Sum",
    "DIV": "Div",
    "EQUAL": "Equal",
    "FLOOR_MOD": "Mod",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "POW": "Pow",
}


def spelt(name: str, **attributes: object) -> Callable[..., Node]:
    return lambda g, *operands: g.onnx(name, *operands, **attributes)


def _aligned(g: Speller, a: Coded, b: Coded, bits: int) -> tuple[Node, Node, float]:
    """Both on one scale, which comes third."""
    common = 2 * float(max(a.grid.scale, b.grid.scale))
    x, y = (
        rescaled(g, g.math("mul", v.steps(g), 1 << bits), float(v.grid.scale) / common)
        for v in (a, b)
    )
    return x, y, common / (1 << bits)


def _integer_sum(function: str, g: Speller, grid: Grid, a: Coded, b: Coded) -> Node:
    def as_in_litert(a: Coded, b: Coded) -> Node:
        x, y, scale = _aligned(g, a, b, SUM_BITS)
        return rescaled(g, g.math(function, x, y), scale / float(grid.scale))

    slopes = [float(x.grid.scale) / float(grid.scale) for x in (a, b)]
    slopes[1] *= -1 if function == "sub" else 1
    return as_plane(g, as_in_litert, grid, (a, b), slopes) or as_in_litert(a, b)


def _integer_product(g: Speller, grid: Grid, a: Coded, b: Coded) -> Node:
    factor = a.grid.scale * b.grid.scale / grid.scale
    return rescaled(g, g.math("mul", a.steps(g), b.steps(g)), float(factor))


def squared_difference(g: Speller, a: Node, b: Node) -> Node:
    difference = g.math("sub", a, b)
    return g.math("mul", difference, difference)


def _integer_squared_difference(g: Speller, grid: Grid, a: Coded, b: Coded) -> Node:
    x, y, scale = _aligned(g, a, b, SQUARE_BITS)
    return rescaled(g, squared_difference(g, x, y), scale**2 / float(grid.scale))


def _integer_prelu(g: Speller, grid: Grid, x: Coded, slope: Coded) -> Node:
    steps, scale = x.steps(g), x.grid.scale
    sloped = g.math("mul", steps, slope.steps(g))
    below = rescaled(g, sloped, float(scale * slope.grid.scale / grid.scale))
    above = rescaled(g, steps, float(scale / grid.scale))
    return g.math("where", g.math("less", steps, 0), below, above)


def floor_div(g: Speller, a: Node, b: Node) -> Node:
    if a.dtype == "float32":
        return g.math("floor", g.math("div", a, b))
    return g.math("div", g.math("sub", a, g.onnx("Mod", a, b)), b)


def select(g: Speller, condition: Node, a: Node, b: Node) -> Node:
    """A list of conditions goes along the first axis."""
    return g.math(
        "where", g.reshape(condition, (*condition.shape, *[1] * (a.rank - condition.rank))), a, b
    )


OPERATORS = {
    **{name: Operator(spelt(twin)) for name, twin in AS_IN_ONNX.items()},
    "ADD": Operator(spelt("Add"), functools.partial(_integer_sum, "add")),
    "CAST": Operator(lambda g, x: x, casts=True),
    "FLOOR_DIV": Operator(floor_div),
    "MAXIMUM": Operator(spelt("Max"), moves=True),
    "MINIMUM": Operator(spelt("Min"), moves=True),
    "MUL": Operator(spelt("Mul"), _integer_product),
    "NOT_EQUAL": Operator(lambda g, a, b: g.onnx("Not", g.math("equal", a, b))),
    "PRELU": Operator(spelt("PRelu"), _integer_prelu),
    "SELECT": Operator(select, moves=True),
    "SELECT_V2": Operator(spelt("Where"), moves=True),
    "SQUARED_DIFFERENCE": Operator(squared_difference, _integer_squared_difference),
    "SUB": Operator(spelt("Sub"), functools.partial(_integer_sum, "sub")),
}
