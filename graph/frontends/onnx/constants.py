"""ONNX's operators whose results are known when compiling."""

import math

import numpy as np

from tilewright.graph.frontends.onnx.converter import Converter, Scope
from tilewright.graph.frontends.onnx.declared import dtype_name
from tilewright.graph.model import Node
from tilewright.graph.tensor import DTYPES, Array, Shape, Unsupported, ceil_div, require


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
    g.check_size(sizes)
    return g.constant(np.broadcast_to(fill.reshape(()), sizes))


def shape_of(g: Scope, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return g.constant(x.shape[start:end], "int64")


def range_(g: Scope, *bounds: Node) -> Node:
    alike = {(x.size, x.dtype) for x in bounds} == {(1, bounds[0].dtype)}
    require(alike and bounds[0].dtype != "bool", "its bounds are not single numbers of one type")
    start, limit, step = (g.known(x, "bounds").item() for x in bounds)
    require(step != 0 and math.isfinite(start + limit + step), "its range has no end")
    dtype = np.dtype(bounds[0].dtype)
    if dtype.kind == "f":  # in its own precision, or 0.3 / 0.1 would be more than 3
        count = math.ceil(min(dtype.type(limit - start) / dtype.type(step), 2.0**62))
    else:
        count = ceil_div(limit - start, step)
    g.check_constant((count,), "int64")  # as wide as the numbers are while they are computed
    return g.constant(start + step * np.arange(max(count, 0)), dtype.name)


def eye_like(g: Scope, x: Node, *, dtype: int | None = None, k: int = 0) -> Node:
    require(x.rank == 2, f"it needs a matrix, not {list(x.shape)}")
    name = x.dtype if dtype is None else dtype_name(dtype)
    if name not in DTYPES:
        raise Unsupported(f"{name} data")
    g.check_constant(x.shape, name)
    return g.constant(np.eye(x.shape[0], x.shape[1], k, name))


CONVERTERS = {
    "Constant": Converter(constant),
    "ConstantOfShape": Converter(constant_of_shape, size_operands=(0,)),
    "EyeLike": Converter(eye_like, takes_float16=True),
    "Range": Converter(range_, size_operands=(0, 1, 2)),
    "Shape": Converter(shape_of, takes_float16=True),
    "Size": Converter(lambda g, x: g.constant(x.size, "int64"), takes_float16=True),
}
