"""The ONNX operators that take ranges by a rule of their own.

They make a shape from sizes, or are too common to convert at several sizes, as the others are.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tilewright.graph.builder import axes_of, axis_of
from tilewright.graph.frontends.onnx import activations, arithmetic, signals
from tilewright.graph.frontends.onnx.converter import Converter, Scope, only_floats
from tilewright.graph.frontends.ranges.builder import PaddedBuilder
from tilewright.graph.frontends.ranges.operators import apply_padded
from tilewright.graph.frontends.ranges.slicing import progression_length, sliced_between
from tilewright.graph.frontends.ranges.tensor import (
    Axes,
    PaddedDigit,
    PaddedTensor,
    axis_of_digits,
    axis_of_size,
    is_padded,
)
from tilewright.graph.model import Node
from tilewright.graph.ops.layers import Dense
from tilewright.graph.ops.padded import Truncate
from tilewright.graph.sizes import (
    Dim,
    Dims,
    Size,
    bounds,
    depends_on_data,
    exact_quotient,
    product,
)
from tilewright.graph.tensor import Array, require


@dataclass(frozen=True)
class RangedCall:
    """One node of a file, with its operands as padded tensors."""

    b: PaddedBuilder
    g: Scope
    converter: Converter
    operands: Sequence[PaddedTensor | None]
    attributes: Mapping[str, Any]

    @property
    def is_padded(self) -> bool:
        return any(x and x.is_padded for x in self.operands)

    @property
    def nodes(self) -> list[Node | None]:
        return [x.node if x else None for x in self.operands]

    @cached_property
    def size_values(self) -> dict[int, Array]:
        """The values of the operands that hold run-time sizes, by position."""
        sizes = self.b.sizes
        return {
            at: np.asarray(sizes.values_of(x.node))
            for at, x in enumerate(self.operands)
            if x and not x.is_padded and sizes.depends_on_sizes(x.node)
        }

    def has(self, position: int) -> bool:
        return position < len(self.operands) and self.operands[position] is not None

    def operand(self, position: int) -> PaddedTensor:
        x = self.operands[position]
        require(x is not None, "one of its inputs has no name")
        assert x is not None
        return x

    def with_operand(self, position: int, x: PaddedTensor) -> "RangedCall":
        return replace(
            self, operands=[*self.operands[:position], x, *self.operands[position + 1 :]]
        )

    def dims(self, position: int, role: str) -> Dims:
        """The values of an operand that holds sizes or whole numbers."""
        x = self.operand(position)
        if x.is_padded:
            raise self.b.refusal(x.dims, f"the number of its {role} depends on the size")
        if (values := self.b.sizes.values_of(x.node)) is not None:
            return tuple(values.flat)
        return self.g.integers(x.node, role)

    def converted(
        self, axes: Axes | None = None, operands: Sequence[PaddedTensor | None] | None = None
    ) -> list[PaddedTensor]:
        """The results of the ordinary converter, which have these axes, or else fixed shapes."""
        nodes = [x.node if x else None for x in operands or self.operands]
        results = self.converter.results(self.g, nodes, self.attributes)
        return [self._result(y, axes) for y in results]

    def _result(self, y: Node, axes: Axes | None) -> PaddedTensor:
        if isinstance(y.op, Truncate) and y not in self.nodes:
            return self.b.counted(self._result(y.inputs[0], axes), y.op.axis, y.inputs[1])
        return PaddedTensor.fixed(y) if axes is None else PaddedTensor(y, axes)


Results = list[PaddedTensor] | None  # None leaves a node to the general method


def _elementwise(call: RangedCall) -> Results:
    present, axes = call.b.broadcast([x for x in call.operands if x])
    alike = iter(present)
    return call.converted(axes, [x and next(alike) for x in call.operands])


def _like_first(call: RangedCall) -> Results:
    return call.converted(call.operand(0).axes)


def _matmul(call: RangedCall) -> Results:
    pair = call.operand(0), call.operand(1)
    ranks = [x.node.rank for x in pair]
    if min(ranks) < 2:
        return None
    only_floats(*(x.node for x in pair))
    matrices = [call.b.with_axes(x, ((),) * (max(ranks) - x.node.rank) + x.axes) for x in pair]
    return [apply_padded(call.b, Dense(), matrices)]


def _matmul_n_bits(call: RangedCall) -> Results:
    data = call.operand(0)
    if not data.axes or is_padded(data.axes[-1]):
        return None
    call.b.sizes.layer_symbols.update(data.symbols)
    return call.converted((*data.axes[:-1], axis_of_size(call.attributes["N"])))


def _concat(call: RangedCall) -> Results:
    parts = [x for x in call.operands if x]
    first = next((x for x in parts if x.node.size), parts[0])
    return [call.b.concat(parts, axis_of(first.node, call.attributes["axis"]))]


def _scan(neutral: float, call: RangedCall) -> Results:
    """Its number of passes depends on the size, and those for the capacity serve every size."""
    x, given = call.operand(0), call.attributes.get("axis", 0)
    (axis,) = call.g.integers(call.operand(1).node, "axis") if call.has(1) else (given,)
    axis = axis_of(x.node, axis)
    x = call.b.without_gaps(x, axis)
    if call.attributes.get("reverse"):
        x = call.b.masked(x, axis, neutral)
    return call.converted(x.axes, [x, *call.operands[1:]])


def _pad(call: RangedCall) -> Results:
    """Pads by amounts that depend on the size, as to a multiple of a window."""
    if (mode := call.attributes.get("mode", "constant")) != "constant":
        return _pad_with_itself(call, mode)
    if 1 not in call.size_values:
        return None
    x, amounts, g = call.operand(0), call.dims(1, "pads"), call.g
    axes = g.integers(call.operand(3).node, "axes") if call.has(3) else range(x.node.rank)
    fill = call.operand(2).node if call.has(2) else g.constant(0, x.node.dtype)
    scalar = PaddedTensor.fixed(g.reshape(fill, ()))
    sides = zip(axes_of(x.node, axes), amounts[: len(axes)], amounts[len(axes) :], strict=True)
    for at, *own in sides:
        if min(bounds(amount)[0] for amount in own) < 0:
            x = call.b.padded_or_cropped(x, at, own[0], own[1], scalar.node)
            continue
        before, after = (call.b.expand(scalar, (*x.dims[:at], n, *x.dims[at + 1 :])) for n in own)
        x = call.b.concat([before, x, after], at)
    return [x]


def _pad_with_itself(call: RangedCall, mode: str) -> Results:
    """Pads by fixed amounts with elements that are counted from the two ends of an axis."""
    x, g, b = call.operand(0), call.g, call.b
    if 1 in call.size_values:
        return None
    amounts = g.integers(call.operand(1).node, "pads") if call.has(1) else call.attributes["pads"]
    axes = g.integers(call.operand(3).node, "axes") if call.has(3) else range(x.node.rank)
    if len(amounts) != 2 * len(axes) or min(amounts) < 0:
        return None
    sides = zip(axes_of(x.node, axes), amounts[: len(axes)], amounts[len(axes) :], strict=True)
    for at, before, after in sides:
        g.check_constant((before + after,), "int64")
        head, tail = {
            "edge": (np.full(before, 0), np.full(after, -1)),
            "reflect": (np.arange(before, 0, -1), -2 - np.arange(after)),
            "wrap": (np.arange(-before, 0), np.arange(after)),
        }[mode]
        if not is_padded(x.axes[at]):  # then a margin may be wider than the axis
            indices = np.pad(np.arange(x.node.shape[at]), (before, after), mode)  # type: ignore[call-overload]
            head, tail = indices[:before], indices[len(indices) - after :]
        first, last = (
            [b.gather(x, PaddedTensor.fixed(g.constant(own, "int64")), at)] if own.size else []
            for own in (head, tail)
        )
        x = b.concat([*first, x, *last], at)
    return [x]


def _stft(call: RangedCall) -> Results:
    """Each frame is transformed by itself, so those of the padded signal start with the true."""
    x = call.operand(0)
    step, window, length = (call.operand(at) if call.has(at) else None for at in (1, 2, 3))
    has_fixed_frames = (window or length) and not (window and window.is_padded)
    if not (step and has_fixed_frames) or x.node.rank < 2 or any(map(is_padded, x.axes[2:])):
        return None
    x = call.b.without_gaps(x, 1)
    y = call.converted(operands=[x, *call.operands[1:]])[0].node
    given = (own.node if own else None for own in (window, length))
    slide = signals.framing(call.g, x.node.shape[1], step.node, *given)
    call.b.require_at_most(slide.kernel, x.dims[1])
    call.b.sizes.layer_symbols.update(x.symbols)
    frames = PaddedDigit((x.dims[1] - slide.kernel) // slide.stride + 1, y.shape[1])
    return [PaddedTensor(y, (x.axes[0], axis_of_digits(frames), *map(axis_of_size, y.shape[2:])))]


def _holding(call: RangedCall, sizes: Dims | Dim) -> Results:
    return [PaddedTensor.fixed(call.b.sizes.node_of(call.g, np.array(sizes, object), "int64"))]


def _shape(call: RangedCall) -> Results:
    part = slice(call.attributes.get("start"), call.attributes.get("end"))
    return _holding(call, call.operand(0).dims[part])


def reshaped(call: RangedCall, sizes: Dims) -> PaddedTensor:
    """The first operand of a `Reshape` in a shape, which may have a 0 or a -1."""
    x, wanted = call.operand(0), list(sizes)
    for at, size in enumerate(wanted[: x.node.rank]):
        if size == 0 and not call.attributes.get("allowzero"):
            wanted[at] = x.dims[at]
    if wanted.count(-1) == 1:
        total, rest = product(x.dims), -product(wanted)
        missing = exact_quotient(total, rest)
        if missing is None and isinstance(rest, int) and rest > 0:
            missing = total // rest
        if missing is None and depends_on_data(total, rest):
            quotient = call.g.math("div", call.b.number(total), call.b.number(rest))
            missing = call.b.sizes.measured(call.g, quotient, most=bounds(total)[1])
        if missing is None:
            raise call.b.refusal((total, rest), f"it divides {total} by {rest}")
        wanted[wanted.index(-1)] = missing
    for size in wanted:
        call.b.require_at_most(0, size)
    return call.b.reshape(x, tuple(wanted))


def _expand(call: RangedCall) -> Results:
    return [call.b.expand(call.operand(0), call.dims(1, "sizes"))]


def _constant_of_shape(call: RangedCall) -> Results:
    fill = call.attributes.get("value", np.zeros(1, np.float32))
    scalar = PaddedTensor.fixed(call.g.constant(fill.reshape(())))
    return [call.b.expand(scalar, call.dims(0, "sizes"))]


def _range(call: RangedCall) -> Results:
    (start,), (stop,), (step,) = (call.dims(at, "bounds") for at in range(3))
    if isinstance(step, Size):
        raise call.b.refusal((step,), "its step depends on the size")
    require(step != 0, "its range has no end")
    g, dtype, length = call.g, call.operand(0).node.dtype, progression_length(start, stop, step)
    g.check_constant((bounds(length)[1],), "int64")
    offsets = step * np.arange(bounds(length)[1])
    if isinstance(start, int):
        node = g.constant(start + offsets, dtype)
    else:
        node = g.math("add", call.b.number(start, dtype), g.constant(offsets, dtype))
    if depends_on_data(length):
        return [call.b.truncated(PaddedTensor.fixed(node), 0, length)]
    return [PaddedTensor(node, (axis_of_size(length),))]


def _slice(call: RangedCall) -> Results:
    if call.has(2):
        return [sliced(call, call.dims(1, "starts"), call.dims(2, "ends"))]
    return [sliced(call, call.attributes["starts"], call.attributes["ends"])]


def sliced(
    call: RangedCall, starts: Sequence[Dim | Node], ends: Sequence[Dim | Node]
) -> PaddedTensor:
    """The result of a `Slice` with these bounds."""
    x, given = call.operand(0), call.attributes
    axes = call.g.integers(call.operand(3).node, "axes") if call.has(3) else given.get("axes")
    steps = call.g.integers(call.operand(4).node, "steps") if call.has(4) else (1,) * len(starts)
    require(0 not in steps, "one of its steps is zero")
    positions = axes_of(x.node, axes or range(len(starts)))
    for at, start, end, step in zip(positions, starts, ends, steps, strict=True):
        x = sliced_between(call.b, x, at, start, end, step)
    return x


RULES: Mapping[str, Callable[[RangedCall], Results]] = {
    **dict.fromkeys((*arithmetic.CONVERTERS, *activations.CONVERTERS), _elementwise),
    **dict.fromkeys(("CastLike", "Identity"), _like_first),
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "CumProd": partial(_scan, 1),
    "CumSum": partial(_scan, 0),
    "Expand": _expand,
    "LogCumSumExp": partial(_scan, -np.inf),
    "MatMul": _matmul,
    "MatMulNBits": _matmul_n_bits,
    "Pad": _pad,
    "Range": _range,
    "Reshape": lambda call: [reshaped(call, call.dims(1, "sizes"))],
    "STFT": _stft,
    "Shape": _shape,
    "Size": lambda call: _holding(call, product(call.operand(0).dims)),
    "Slice": _slice,
}
