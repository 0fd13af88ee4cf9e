"""What a model does between its layers: `keras.ops` in Keras 3, and TensorFlow's in Keras 2."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.graph.frontends.keras.activations import activated
from tilewright.graph.frontends.keras.converter import Kind, LayerScope, always, never
from tilewright.graph.frontends.keras.dtypes import common_dtype, promoted
from tilewright.graph.frontends.keras.merges import alike, combined, concatenate, matrix_product
from tilewright.graph.model import Node
from tilewright.graph.tensor import Shape, Unsupported, require

Axes = int | Shape | None

# Keras 3 widens small integers before it sums them.
SUMMED_AS = {
    "bool": "int32",
    "int8": "int32",
    "int16": "int32",
    "uint8": "uint32",
    "uint16": "uint32",
}


def _listed(axis: Axes) -> Shape:
    return () if axis is None else tuple(np.ravel(axis).tolist())


def binary(function: str, g: LayerScope, *operands: Any, y: Any = None) -> Node:
    given = [x for x in (*operands, y) if x is not None]
    require(len(given) == 2, f"it has {len(given)} operands, and the built-in one has two")
    return combined(function, g, *given)


def bias_add(g: LayerScope, x: Node, *, bias: Any, data_format: str | None = None) -> Node:
    if data_format and data_format.startswith("NC"):
        raise Unsupported(f"data_format={data_format}")
    return binary("add", g, x, bias)


def reduced(
    function: str, g: LayerScope, x: Node, *, axis: Axes = None, keepdims: bool = False
) -> Node:
    if g.dialect.version >= (3,) and function != "ReduceMax":
        x = g.cast(x, "float32" if function == "ReduceMean" else SUMMED_AS.get(x.dtype, x.dtype))
    # Only None stands for all axes. An empty list reduces none.
    axes = tuple(range(x.rank)) if axis is None else _listed(axis)
    return g.onnx(function, x, axes=axes, keepdims=keepdims, noop_with_empty_axes=True)


def largest(
    g: LayerScope, x: Node, *, axis: Axes = None, keepdims: bool = False, initial: Any = None
) -> Node:
    y = reduced("ReduceMax", g, x, axis=axis, keepdims=keepdims)
    return y if initial is None else combined("max", g, y, initial)


def squeeze(g: LayerScope, x: Node, *, axis: Axes = None) -> Node:
    # TensorFlow takes an empty list for all axes of size 1, and Keras's other backends for none.
    if axis is not None and not _listed(axis) and 1 in x.shape and g.dialect.version >= (3,):
        raise Unsupported("axis=(), on which Keras's backends disagree (name the axes)")
    return g.onnx("Squeeze", x, axes=_listed(axis))


def item(g: LayerScope, x: Node, index: Any = None, *, slice_spec: Any = None) -> Node:
    def entry(saved: Any) -> Any:
        match saved:
            case {"class_name": "__ellipsis__"}:
                return ...
            case {"class_name": "__slice__", "config": ends} | ({"start": _} as ends):
                return slice(ends["start"], ends["stop"], ends["step"])
            case bool():
                raise Unsupported("an index that is a boolean")
            case int() | None:
                return saved
        raise Unsupported("an index that is a tensor")

    given = slice_spec if index is None else index
    return g.indexed(x, list(map(entry, given if isinstance(given, list) else [given])))


def reshape(g: LayerScope, x: Node, *, shape: Shape = (), newshape: Shape = ()) -> Node:
    return g.onnx("Reshape", x, _listed(shape or newshape))


def transpose(g: LayerScope, x: Node, *, perm: Axes = None, axes: Axes = None) -> Node:
    return g.onnx("Transpose", x, perm=tuple(axis % x.rank for axis in _listed(perm or axes)))


def stack(g: LayerScope, parts: Node | Sequence[Node], *, axis: int = 0) -> Node:
    return g.stacked([parts] if isinstance(parts, Node) else alike(g, parts), axis)


def clip(
    g: LayerScope,
    x: Node,
    *,
    x_min: Any = None,
    x_max: Any = None,
    clip_value_min: Any = None,
    clip_value_max: Any = None,
) -> Node:
    low, high = (x_min, x_max) if g.dialect.version >= (3,) else (clip_value_min, clip_value_max)
    steps = [step for step in (("max", low), ("min", high)) if step[1] is not None]
    # Where the bounds cross, TensorFlow lets the lower one win.
    if len(steps) == 2 and (
        isinstance(low, Node) or isinstance(high, Node) or np.any(np.greater(low, high))
    ):
        steps.reverse()
    for function, bound in steps:
        if x.dtype != "float32" and common_dtype(g, [x, bound]) != x.dtype:
            raise Unsupported(f"bounds that are not {x.dtype} like its input (cast first)")
        x = g.math(function, *promoted(g, [x, bound], x.dtype))
    return x


def matmul(g: LayerScope, *pair: Node, b: Node | None = None, transpose_b: bool = False) -> Node:
    left, right = promoted(g, [x for x in (*pair, b) if x is not None])
    swapped = (*range(right.rank - 2), right.rank - 1, right.rank - 2)
    return matrix_product(g, left, g.transpose(right, swapped) if transpose_b else right)


def cast(g: LayerScope, x: Node, *, dtype: str) -> Node:
    return g.cast(x, np.dtype(dtype).name)


def _unary(function: str) -> Callable[..., Node]:
    return lambda g, x: g.math(function, x)


def _of_floats(function: str) -> Callable[..., Node]:
    return lambda g, x: g.math(function, g.cast(x, "float32"))


def _activation(name: str) -> Callable[..., Node]:
    return lambda g, x: activated(g, x, name)


# By their names in Keras 3, and then in TensorFlow.
OPERATIONS: dict[str, Callable[..., Node]] = {
    "Absolute math.abs": _unary("abs"),
    "Add math.add __operators__.add": functools.partial(binary, "add"),
    "Cast cast": cast,
    "Clip clip_by_value": clip,
    "Concatenate concat": lambda g, parts, *, axis=0: concatenate(g, parts, axis=axis),
    "Divide math.divide": functools.partial(binary, "div"),
    "Exp math.exp": _of_floats("exp"),
    "ExpandDims expand_dims": lambda g, x, *, axis: g.onnx("Unsqueeze", x, _listed(axis)),
    "GetItem __operators__.getitem": item,
    "Log math.log": _of_floats("log"),
    "Matmul linalg.matmul": matmul,
    "Max math.reduce_max": largest,
    "Maximum math.maximum": functools.partial(binary, "max"),
    "Mean math.reduce_mean": functools.partial(reduced, "ReduceMean"),
    "Minimum math.minimum": functools.partial(binary, "min"),
    "Multiply math.multiply": functools.partial(binary, "mul"),
    "Negative math.negative": _unary("neg"),
    "Power math.pow": functools.partial(binary, "pow"),
    "Relu nn.relu": _activation("relu"),
    "Relu6 nn.relu6": _activation("relu6"),
    "Reshape reshape": reshape,
    "Sigmoid math.sigmoid": _activation("sigmoid"),
    "Silu nn.silu": lambda g, x, *, beta=1: g.onnx("Swish", g.cast(x, "float32"), alpha=beta),
    "Sqrt math.sqrt": _of_floats("sqrt"),
    "Square math.square": lambda g, x: g.math("mul", x, x),
    "Squeeze compat.v1.squeeze": squeeze,
    "Stack stack": stack,
    "Subtract math.subtract": functools.partial(binary, "sub"),
    "Sum math.reduce_sum": functools.partial(reduced, "ReduceSum"),
    "Tanh math.tanh": _activation("tanh"),
    "Transpose compat.v1.transpose": transpose,
    "TrueDivide math.truediv": functools.partial(binary, "div"),
    "nn.bias_add": bias_add,
}
LAYERS = {
    f"{'ops' if name[0].isupper() else 'tf'}.{name}": Kind(
        convert,
        ignored=("function",),
        any_type=True,
        own_dtype=always if convert is cast else never,
    )
    for names, convert in OPERATIONS.items()
    for name in names.split()
}
