"""The types and shapes that an ONNX file declares for its inputs and outputs."""

import onnx
from onnx import helper

from tilewright.graph.frontends.common.input_shapes import OpenShape


def dtype_name(code: int) -> str:
    try:
        return helper.tensor_dtype_to_np_dtype(code).name
    except KeyError:
        return "a type that is no known tensor"


def declared_dtype(value: onnx.ValueInfoProto) -> str | None:
    """The type of a value's elements, or None if the file does not give it."""
    code = value.type.tensor_type.elem_type
    is_tensor = value.type.WhichOneof("value") in (None, "tensor_type")
    return None if is_tensor and code == onnx.TensorProto.UNDEFINED else dtype_name(code)


def declared_shape(value: onnx.ValueInfoProto) -> OpenShape | None:
    """A value's shape, or None if the file does not even give its rank."""
    if not value.type.HasField("tensor_type"):
        return ()  # the importer refuses it for its type
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(map(_size, value.type.tensor_type.shape.dim))


def _size(axis: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """An axis's size, or else its name or None if the size is open.

    Some exporters write -1 for an open size. Zero is a size like any other.
    """
    if axis.HasField("dim_value") and axis.dim_value >= 0:
        return int(axis.dim_value)
    return axis.dim_param or None
