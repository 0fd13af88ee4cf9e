"""Requantises in fixed point what ONNX defines in floats, for cores that are slow at those.

A result that is almost half way between two quantised values may get the other one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tilewright.graph.builder import Builder, is_known
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Reshape, Transpose
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.fixed_point import as_fraction
from tilewright.graph.ops.layers import Layer
from tilewright.graph.tensor import Array

NEAR = 0.01  # of a step: how far a bias may move in becoming a whole number
LARGEST_TERM = 2 * 255 * 255  # of a sum, with its share of the zero point
LONGEST = 16  # the most steps from a layer to its quantised result


@dataclass(frozen=True)
class _Line:
    """An affine function of a layer's sums, sums * slope + offset, clamped to two bounds."""

    sums: Node
    reach: int  # no sum is larger
    slope: Array
    offset: Array
    low: float = -np.inf
    high: float = np.inf


def requantise_in_integers(node: Node, sole: Callable[[Node], bool]) -> Node:
    if node.op != Elementwise("quantise", "uint8"):
        return node
    g, (x, zero) = Builder(node.name), node.inputs
    if zero.size > 1 or not is_known(zero) or not (line := _line(g, x, LONGEST)):
        return node
    if not ((line.slope > 0) & (line.slope < 0.5)).all() or line.sums.shape != node.shape:
        return node
    bias = np.rint(line.offset / line.slope)
    near = np.abs(bias * line.slope - line.offset) <= NEAR
    if not near.all() or np.abs(bias).max() + line.reach >= 2**31:
        return node

    fractions = np.array([as_fraction(slope) for slope in line.slope.flat])
    multipliers, exponents = fractions.T.reshape(2, *line.slope.shape)
    y = g.math("add", line.sums, g.constant(bias, "int32")) if bias.any() else line.sums
    shifts = np.maximum(-exponents, 1)
    y = g.math("rescale_once", y, g.constant(multipliers, "int32"), g.constant(shifts, "int32"))
    middle = int(g.known(zero, "zero").item())
    low, high = (int(np.clip(np.rint(end) + middle, 0, 255)) for end in (line.low, line.high))
    return g.cast(g.clamped(g.math("add", y, middle), low, high), "uint8")


def _line(g: Builder, x: Node, steps: int) -> _Line | None:
    """`x` as a clamped affine function of an integer layer's sums, or None if it is not one."""
    if x.op == Elementwise("cast", "float32"):
        ones, reach = np.ones((1,) * x.rank), _reach(x.inputs[0])
        return _Line(x.inputs[0], reach, ones, 0 * ones) if reach else None
    if not steps or not isinstance(x.op, Elementwise | Reshape | Transpose):
        return None
    moving = [operand for operand in x.inputs if not is_known(operand)]
    if len(moving) != 1 or not (line := _line(g, moving[0], steps - 1)):
        return None
    if not isinstance(x.op, Elementwise):
        return _moved(g, line, x.op)
    if line.sums.shape != x.shape:  # a constant spreads them
        return None
    if len(x.inputs) != 2 or (x.op.function == "div" and moving[0] is not x.inputs[0]):
        return None
    amount = g.known(x.inputs[moving[0] is x.inputs[0]], "operand").astype(np.float64)
    return _changed(line, x.op.function, amount) if np.isfinite(amount).all() else None


def _reach(sums: Node) -> int | None:
    """A bound on the magnitude of an integer layer's sums, or None for any other node."""
    if isinstance(sums.op, Layer):
        return LARGEST_TERM * sums.task.multiplies // sums.size if sums.dtype == "int32" else None
    if sums.op == Elementwise("add", "int32") and (bias := sums.inputs[1].value) is not None:
        reach = _reach(sums.inputs[0])
        return reach and reach + int(np.abs(bias.astype(np.int64)).max())
    return None


def _moved(g: Builder, line: _Line, op: Reshape | Transpose) -> _Line | None:
    sums, parts = g.apply(op, line.sums), (line.slope, line.offset)
    if isinstance(op, Transpose):
        slope, offset = (part.transpose(op.order) for part in parts)
    elif all(
        part.shape[-1:] == sums.shape[-1:] == (part.size,) or part.size == 1 for part in parts
    ):
        slope, offset = (part.reshape((1,) * (sums.rank - 1) + (-1,)) for part in parts)
    else:
        return None
    return replace(line, sums=sums, slope=slope, offset=offset)


def _changed(line: _Line, function: str, amount: Array) -> _Line | None:
    least, most = float(amount.min()), float(amount.max())
    if least != most and (function in ("min", "max") or np.isfinite([line.low, line.high]).any()):
        return None  # its bounds would differ between channels
    match function:
        case "add":
            low, high = line.low + least, line.high + least
            return replace(line, offset=line.offset + amount, low=low, high=high)
        case "mul" if least > 0:
            slope, offset = line.slope * amount, line.offset * amount
            return _Line(line.sums, line.reach, slope, offset, line.low * least, line.high * least)
        case "div" if least > 0:
            return _changed(line, "mul", 1 / amount)
        case "max":
            return replace(line, low=max(line.low, least), high=max(line.high, least))
        case "min":
            return replace(line, low=min(line.low, least), high=min(line.high, least))
    return None
