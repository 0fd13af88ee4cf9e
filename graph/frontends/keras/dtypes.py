"""Keras's rules for types: a layer's dtype policy, and the promotion of mixed operands."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.graph.frontends.keras.config import KerasLayer
from tilewright.graph.frontends.keras.converter import LayerScope
from tilewright.graph.model import Node
from tilewright.graph.tensor import INTEGERS, Unsupported

FLOATS = ("float16", "float32", "float64")  # from narrow to wide
WHOLE = (*INTEGERS, "bool")
TENSOR_TYPES = ("float32", "float16", *WHOLE)  # no float64, since every layer computes in float32


def policy_name(layer: KerasLayer) -> str | None:
    """The name of the layer's dtype policy, or None if it follows its input, as in old files."""
    match layer.settings.get("dtype"):
        case None | "_infer" | {"config": {"name": "_infer"}}:
            return None
        case {"config": {"mode": str(mode), "source_name": str(source)}}:
            return f"{mode}_from_{source}"
        case {"config": {"name": str(name)}} | {"class_name": str(name)} | str(name):
            return name
        case other:
            return str(other)


def compute_dtype(layer: KerasLayer) -> str | None:
    """The type that the layer's policy gives its results.

    Float32, which holds all values of bfloat16, takes that type's place.
    """
    if (name := policy_name(layer)) is None:
        return None
    dtype = name.rpartition("_from_")[2].removeprefix("mixed_")
    return "float32" if dtype == "bfloat16" else dtype


def input_dtype(layer: KerasLayer) -> str:
    """The type of an input layer. Under a mixed policy, it is that of the weights."""
    name = policy_name(layer) or "float32"
    return "float32" if name.startswith("mixed_") else name


def widest_float(operands: Sequence[Any]) -> str:
    """The float type that results from these tensors and constants, or float32 if none has one."""
    dtypes = [x.dtype for x in operands if isinstance(x, Node) and x.dtype in FLOATS]
    for x in operands:
        if isinstance(x, np.ndarray) and x.dtype.kind == "f":
            # Only on TensorFlow does a float64 array make the result float64.
            dtypes.append("float16" if x.dtype == np.float16 else "float32")
    return max(dtypes, key=FLOATS.index, default="float32")


def promoted(g: LayerScope, operands: Sequence[Any], dtype: str | None = None) -> list[Node]:
    """Tensors and constants as nodes of one type, which is their common one by default."""
    dtype = dtype or common_dtype(g, operands)
    return [g.cast(x, dtype) if isinstance(x, Node) else _constant(g, x, dtype) for x in operands]


def common_dtype(g: LayerScope, operands: Sequence[Any]) -> str:
    """The type in which Keras combines tensors and constants. All floats count as float32.

    In Keras 3 an array has a say in it like a tensor, and a Python integer has none. In Keras 2
    every constant takes the tensor's type.
    """
    version = g.dialect.version
    if version < (3,):
        operands = [x for x in operands if isinstance(x, Node)]
    dtypes = [np.dtype(x.dtype) if isinstance(x, Node) else np.asarray(x).dtype for x in operands]
    if any(dtype.kind not in "biu" for dtype in dtypes):
        return "float32"
    if version < (3,) and len(set(dtypes)) > 1:
        raise Unsupported("integers of several types")
    deciding = [dtype for x, dtype in zip(operands, dtypes, strict=True) if not isinstance(x, int)]
    common = np.result_type(*deciding).name
    if common == "bool" and any(dtype.kind != "b" for dtype in dtypes):
        return "int32"
    if common == "float64":  # no integer holds both uint64 and a signed type
        return "float32"
    if common == "uint64" and (3, 12) <= version < (3, 16):
        return "uint32"
    if common == "int64" and version >= (3, 16) and np.int64 not in deciding:
        return "int32"
    return common


def _constant(g: LayerScope, value: Any, dtype: str) -> Node:
    converted = np.asarray(value).astype(dtype)
    if dtype in WHOLE and np.any(converted != value):
        # Depending on its version and backend, Keras changes such a number or fails.
        raise Unsupported(f"a constant that does not fit in {dtype} (cast the tensor first)")
    return g.constant(converted)
