"""ONNX's operators that make constants, or arrange data without arithmetic."""

import math

import numpy as np

from tilewright.graph.builder import axis_of
from tilewright.graph.model import Node
from tilewright.graph.onnx_import.converter import Converter, Scope
from tilewright.graph.ops import Concat, Input, Pad
from tilewright.graph.tensor import Array, Shape, ShapeError, TensorType, require


def constant(
    g: Scope,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
    value_int: int | None = None,
    value_ints: Shape | None = None,
) -> Node:
    forms = [(value, None), (value_float, "float32"), (value_floats, "float32")]
    forms += [(value_int, "int64"), (value_ints, "int64")]
    given = [g.constant(data, dtype) for data, dtype in forms if data is not None]
    require(len(given) == 1, f"it has {len(given)} values in place of one")
    return given[0]


def constant_of_shape(g: Scope, shape: Node, *, value: Array | None = None) -> Node:
    fill = np.zeros(1, np.float32) if value is None else value
    sizes = g.integers(shape, "shape")
    require(fill.size == 1 and min(sizes, default=0) >= 0, "its value or its shape is not valid")
    g.apply(Input(TensorType(sizes, fill.dtype.name)))  # checks the limit on size
    return g.constant(np.broadcast_to(fill.reshape(()), sizes))


def shape_of(g: Scope, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return g.constant(x.shape[start:end], "int64")


def gather(g: Scope, x: Node, indices: Node, *, axis: int = 0) -> Node:
    """On constants only, which is how exporters pick sizes out of a shape."""
    data = g.known(x, "data")
    chosen = np.reshape(np.asarray(g.integers(indices, "indices"), np.int64), indices.shape)
    try:
        return g.constant(np.take(data, chosen, axis_of(x, axis)))
    except IndexError:
        raise ShapeError(f"an index lies outside {list(x.shape)}") from None


def reshape(g: Scope, x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    wanted = g.integers(shape, "shape")
    sizes = [
        x.shape[axis] if size == 0 and not allowzero and axis < x.rank else size
        for axis, size in enumerate(wanted)
    ]
    rest = -math.prod(sizes)
    if sizes.count(-1) == 1 and rest > 0 and x.size % rest == 0:
        sizes[sizes.index(-1)] = x.size // rest
    return g.reshape(x, tuple(sizes))


def flatten(g: Scope, x: Node, *, axis: int = 1) -> Node:
    cut = x.rank if axis == x.rank else axis_of(x, axis)
    return g.reshape(x, (math.prod(x.shape[:cut]), math.prod(x.shape[cut:])))


def squeeze(g: Scope, x: Node, axes_input: Node | None = None, *, axes: Shape = ()) -> Node:
    named = g.integers(axes_input, "axes") if axes_input else axes
    gone = {axis_of(x, a) for a in named} or {a for a, size in enumerate(x.shape) if size == 1}
    return g.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in gone))


def unsqueeze(g: Scope, x: Node, axes_input: Node | None = None, *, axes: Shape = ()) -> Node:
    named = g.integers(axes_input, "axes") if axes_input else axes
    sizes = list(x.shape)
    for axis in sorted(axis_of(x, a, x.rank + len(named)) for a in named):
        sizes.insert(axis, 1)
    return g.reshape(x, tuple(sizes))


def transpose(g: Scope, x: Node, *, perm: Shape = ()) -> Node:
    return g.transpose(x, perm or tuple(reversed(range(x.rank))))


def concat(g: Scope, *operands: Node | None, axis: int) -> Node:
    parts = [x for x in operands if x and x.size]
    require(bool(parts), "it has nothing to join")
    return parts[0] if len(parts) == 1 else g.apply(Concat(axis_of(parts[0], axis)), *parts)


def pad(
    g: Scope,
    x: Node,
    pads_input: Node | None = None,
    fill: Node | None = None,
    axes_input: Node | None = None,
    *,
    mode: str = "constant",
    pads: Shape = (),
    value: float = 0,
) -> Node:
    if pads_input:
        pads = g.integers(pads_input, "pads")
    if fill and fill.size:
        require((fill.size, fill.dtype) == (1, x.dtype), f"its value is not one {x.dtype}")
        value = g.known(fill, "value").item()
    axes = g.integers(axes_input, "axes") if axes_input else range(x.rank)
    require(len(pads) == 2 * len(axes), f"its pads {list(pads)} do not fit {list(x.shape)}")
    before, after = [0] * x.rank, [0] * x.rank
    for position, axis in enumerate(axis_of(x, a) for a in axes):
        before[axis], after[axis] = pads[position], pads[position + len(axes)]
    return g.apply(Pad(tuple(before), tuple(after), value), x) if any(pads) else x


CONVERTERS = {
    "Concat": Converter(concat),
    "Constant": Converter(constant),
    "ConstantOfShape": Converter(constant_of_shape),
    "Flatten": Converter(flatten),
    "Gather": Converter(gather),
    "Pad": Converter(pad, {"mode": ("constant",)}),
    "Reshape": Converter(reshape),
    "Shape": Converter(shape_of),
    "Squeeze": Converter(squeeze),
    "Transpose": Converter(transpose),
    "Unsqueeze": Converter(unsqueeze),
}
