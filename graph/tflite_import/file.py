"""Reads all of a TFLite file at once, so that damage shows here and nowhere later."""

import hashlib
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from tilewright.errors import InputError
from tilewright.graph.importing import AGAIN, MALFORMED, check_node_count, distinct
from tilewright.graph.input_shapes import OpenShape
from tilewright.graph.tensor import DTYPES, Array, Shape, replaced

ABSENT = -1  # in place of an optional operand
_NO_FIELD = re.compile(r"^(_|GetRoot|Init$)|(HasIdentifier|AsNumpy|IsNone|Length)$")


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: Shape
    signature: OpenShape
    value: Array | None  # of a constant
    scale: Array | None  # shaped, like the zero point, to broadcast against it
    zero: Array | None
    is_state: bool
    is_sparse: bool


@dataclass(frozen=True)
class Call:
    operator: str
    inputs: Shape  # as positions among the tensors
    outputs: Shape
    options: Mapping[str, Any]


@dataclass(frozen=True)
class TfliteFile:
    """Its first subgraph, which is what LiteRT's `invoke` runs."""

    path: Path
    content_hash: str
    tensors: tuple[Tensor, ...]
    calls: tuple[Call, ...]
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]

    @property
    def input_shapes(self) -> dict[str, OpenShape | None]:
        return {name: self.tensors[at].signature for name, at in self.inputs.items()}


def read_tflite(path: Path) -> TfliteFile:
    content = path.read_bytes()
    try:
        model = tflite.Model.GetRootAs(content)
        _expect(model.SubgraphsLength() > 0)
        graph = model.Subgraphs(0)
        check_node_count(path, graph.OperatorsLength())
        tensors = tuple(_tensor(model, content, t) for t in _each(graph, "Tensors"))
        calls = tuple(_call(model, operator) for operator in _each(graph, "Operators"))
        ends = [_numbers(graph, "Inputs"), _numbers(graph, "Outputs")]
        made = [*ends, *(call.outputs for call in calls)]
        read = [at for call in calls for at in call.inputs if at != ABSENT]
        _expect(all(0 <= at < len(tensors) for own in (*made, read) for at in own))
        _expect(all(made[1:]))
    except InputError:
        raise
    except (*MALFORMED, struct.error):
        raise InputError(f"{path} is a truncated or damaged TFLite model. {AGAIN}") from None
    named = [
        dict(zip(distinct([tensors[at].name for at in own]), own, strict=True)) for own in ends
    ]
    return TfliteFile(path, hashlib.sha256(content).hexdigest(), tensors, calls, *named)


def _expect(condition: bool) -> None:
    if not condition:
        raise ValueError


def _each(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(at) for at in range(getattr(table, f"{field}Length")())]


def _array(table: Any, field: str) -> Array:
    absent = table is None or getattr(table, f"{field}IsNone")()
    return np.zeros(0, np.uint8) if absent else np.asarray(getattr(table, f"{field}AsNumpy")())


def _numbers(table: Any, field: str) -> Shape:
    return tuple(_array(table, field).tolist())


def _name_in(enumeration: type, number: int) -> str | None:
    return next((name for name, own in vars(enumeration).items() if own == number), None)


def _tensor(model: Any, content: bytes, tensor: Any) -> Tensor:
    dtype = (_name_in(tflite.TensorType, tensor.Type()) or f"type {tensor.Type()}").lower()
    shape, sparse = _numbers(tensor, "Shape"), tensor.Sparsity() is not None
    _expect(min(shape, default=0) >= 0 and tensor.Buffer() < max(1, model.BuffersLength()))
    buffer = model.Buffers(tensor.Buffer())
    data = _array(buffer, "Data")
    if buffer and buffer.Offset() > 1:  # large files keep their weights behind the tables
        data = np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    value = None
    if dtype in DTYPES and not sparse and (data.size or 0 in shape):
        value = (data != 0 if dtype == "bool" else data.view(dtype)).reshape(shape)
    signature = tuple(n if n > 0 else None for n in _numbers(tensor, "ShapeSignature") or shape)
    name, grid = (tensor.Name() or b"").decode(), _grid(tensor.Quantization(), dtype, shape)
    return Tensor(name, dtype, shape, signature, value, *grid, tensor.IsVariable(), sparse)


def _grid(quantisation: Any, dtype: str, shape: Shape) -> tuple[Array | None, Array | None]:
    """A bias has one too, but that follows from its layer's operands."""
    scale, zero = _array(quantisation, "Scale"), _array(quantisation, "ZeroPoint")
    if not scale.size or dtype not in ("int8", "uint8", "int16"):
        return None, None
    spread, limits = (1,) * len(shape), np.iinfo(dtype)
    if scale.size > 1:
        axis = quantisation.QuantizedDimension()
        spread = replaced(spread, axis, shape[axis])
    _expect(bool(np.isfinite(scale).all() and scale.min() >= 0))
    _expect(limits.min <= zero.min() and zero.max() <= limits.max)
    return scale.reshape(spread), np.broadcast_to(zero, scale.shape).reshape(spread)


def _call(model: Any, operator: Any) -> Call:
    _expect(operator.OpcodeIndex() < model.OperatorCodesLength())
    code = model.OperatorCodes(operator.OpcodeIndex())
    name = _name_in(tflite.BuiltinOperator, code.BuiltinCode()) or f"number {code.BuiltinCode()}"
    if name == "CUSTOM":
        name = f"{code.CustomCode().decode(errors='replace')} (custom)"
    return Call(
        name, _numbers(operator, "Inputs"), _numbers(operator, "Outputs"), _options(operator)
    )


def _options(operator: Any) -> dict[str, Any]:
    """Every field of its table, under the schema's name."""
    kind = _name_in(tflite.BuiltinOptions, operator.BuiltinOptionsType())
    table = operator.BuiltinOptions()
    if table is None or kind in (None, "NONE"):
        return {}
    options, found = getattr(tflite, str(kind))(), {}
    options.Init(table.Bytes, table.Pos)
    for field in dir(options):
        if not _NO_FIELD.search(field):
            listed = hasattr(options, f"{field}AsNumpy")
            plain = not listed and not hasattr(options, f"{field}Length")
            name = re.sub("(?<=.)(?=[A-Z])", "_", field).lower()
            found[name] = (
                _numbers(options, field) if listed else plain and getattr(options, field)()
            )
    return found
