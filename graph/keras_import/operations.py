"""What a model does between its layers: `keras.ops` in Keras 3, and TensorFlow's in Keras 2."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.graph.keras_import.activations import activated
from tilewright.graph.keras_import.converter import Kind, LayerScope
from tilewright.graph.keras_import.merges import combined, concatenate
from tilewright.graph.model import Node
from tilewright.graph.onnx_import.converter import only_floats
from tilewright.graph.tensor import Shape, Unsupported

Axes = int | Shape | None


def _listed(axis: Axes) -> Shape:
    return () if axis is None else tuple(np.ravel(axis).tolist())


def binary(function: str, g: LayerScope, *operands: Any, y: Any = None) -> Node:
    given = [x for x in (*operands, y) if x is not None]
    dtype = next(x.dtype for x in given if isinstance(x, Node))
    whole = all(isinstance(x, Node) or np.asarray(x).dtype.kind == "i" for x in given)
    nodes = [
        x if isinstance(x, Node) else g.constant(x, dtype if whole else "float32") for x in given
    ]
    return g.onnx("Pow", *nodes) if function == "pow" else combined(function, g, nodes)


def bias_add(g: LayerScope, x: Node, *, bias: Any, data_format: str | None = None) -> Node:
    if data_format and data_format.startswith("NC"):
        raise Unsupported(f"data_format={data_format}")
    return binary("add", g, x, bias)


def reduced(
    function: str, g: LayerScope, x: Node, *, axis: Axes = None, keepdims: bool = False
) -> Node:
    only_floats(x)
    return g.onnx(function, x, axes=_listed(axis), keepdims=keepdims)


def item(g: LayerScope, x: Node, index: Any = None, *, slice_spec: Any = None) -> Node:
    def entry(saved: Any) -> Any:
        match saved:
            case {"class_name": "__ellipsis__"}:
                return ...
            case {"class_name": "__slice__", "config": ends} | ({"start": _} as ends):
                return slice(ends["start"], ends["stop"], ends["step"])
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
    return g.stacked([parts] if isinstance(parts, Node) else parts, axis)


def clip(
    g: LayerScope,
    x: Node,
    *,
    x_min: float | None = None,
    x_max: float | None = None,
    clip_value_min: float | None = None,
    clip_value_max: float | None = None,
) -> Node:
    x = g.onnx("Clip", x, min=x_min, max=x_max)
    return g.onnx("Clip", x, min=clip_value_min, max=clip_value_max)


def matmul(g: LayerScope, *pair: Node, b: Node | None = None, transpose_b: bool = False) -> Node:
    left, right = filter(None, (*pair, b))
    swapped = (*range(right.rank - 2), right.rank - 1, right.rank - 2)
    return g.onnx("MatMul", left, g.transpose(right, swapped) if transpose_b else right)


def _unary(function: str) -> Callable[..., Node]:
    return lambda g, x: g.math(function, x)


def _activation(name: str) -> Callable[..., Node]:
    return lambda g, x: activated(g, x, name)


# By their names in Keras 3, and then in TensorFlow.
OPERATIONS: dict[str, Callable[..., Node]] = {
    "Absolute math.abs": _unary("abs"),
    "Add math.add __operators__.add": functools.partial(binary, "add"),
    "Cast cast": lambda g, x, *, dtype: g.cast(x, np.dtype(dtype).name),
    "Clip clip_by_value": clip,
    "Concatenate concat": lambda g, parts, *, axis=0: concatenate(g, parts, axis=axis),
    "Divide math.divide": functools.partial(binary, "div"),
    "Exp math.exp": _unary("exp"),
    "ExpandDims expand_dims": lambda g, x, *, axis: g.onnx("Unsqueeze", x, _listed(axis)),
    "GetItem __operators__.getitem": item,
    "Log math.log": _unary("log"),
    "Matmul linalg.matmul": matmul,
    "Max math.reduce_max": functools.partial(reduced, "ReduceMax"),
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
    "Silu nn.silu": _activation("silu"),
    "Sqrt math.sqrt": _unary("sqrt"),
    "Square math.square": lambda g, x: g.math("mul", x, x),
    "Squeeze compat.v1.squeeze": lambda g, x, *, axis=None: g.onnx(
        "Squeeze", x, axes=_listed(axis)
    ),
    "Stack stack": stack,
    "Subtract math.subtract": functools.partial(binary, "sub"),
    "Sum math.reduce_sum": functools.partial(reduced, "ReduceSum"),
    "Tanh math.tanh": _activation("tanh"),
    "Transpose compat.v1.transpose": transpose,
    "TrueDivide math.truediv": functools.partial(binary, "div"),
    "nn.bias_add": bias_add,
}
LAYERS = {
    f"{'ops' if name[0].isupper() else 'tf'}.{name}": Kind(convert, moves=True)
    for names, convert in OPERATIONS.items()
    for name in names.split()
}
