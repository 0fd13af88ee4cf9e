"""Reads the table of options of one TFLite operator."""

import re
import struct
from typing import Any

import tflite
from flatbuffers import flexbuffers

POST_PROCESS = "TFLite_Detection_PostProcess (custom)"

_NO_FIELD = re.compile(r"^(_|GetRoot|Init$)|(HasIdentifier|AsNumpy|IsNone|Length)$")
_EMPTY_TABLE = struct.pack("<HHi", 4, 4, 4), 4  # its bytes, and its position in them
_DEPRECATED_FIELDS = {"ResizeBilinearOptions": 2}  # they have a slot, but no accessor
_REDUCTIONS = ("MEAN", "SUM", *(f"REDUCE_{kind}" for kind in ("ALL", "ANY", "MAX", "MIN", "PROD")))
# By operator, in capitals and without underscores.
_TABLES = {
    name.removesuffix("Options").upper(): name
    for name in vars(tflite.BuiltinOptions)
    if name.endswith("Options")
}
_TABLES |= dict.fromkeys(("AVERAGEPOOL2D", "MAXPOOL2D"), "Pool2DOptions")
_TABLES |= {name.replace("_", ""): "ReducerOptions" for name in _REDUCTIONS}
_TABLES |= dict.fromkeys(("RANDOMSTANDARDNORMAL", "RANDOMUNIFORM"), "RandomOptions")
_TABLES["CONV3DTRANSPOSE"] = "Conv3DOptions"
_TABLES["L2NORMALIZATION"] = "L2NormOptions"


def read_options(name: str, operator: Any) -> dict[str, Any]:
    """Every option that the operator called `name` has, under the schema's name for it.

    As in LiteRT, a table that is absent, or is of another operator's type, gives the defaults.
    """
    if name == POST_PROCESS:
        return _custom_options(operator)
    if name == "STABLEHLO_COMPOSITE":
        return {"decomposition_subgraph_index": _decomposition(operator)}
    kind = _TABLES.get(name.replace("_", ""))
    if kind is None:
        return {}
    table = operator.BuiltinOptions()
    present = table and operator.BuiltinOptionsType() == getattr(tflite.BuiltinOptions, kind)
    options = getattr(tflite, kind)()
    options.Init(*((table.Bytes, table.Pos) if present else _EMPTY_TABLE))
    found = {
        re.sub("(?<=.)(?=[A-Z])", "_", field).lower(): _field(options, field)
        for field in dir(options)
        if not _NO_FIELD.search(field)
    }
    # The schema grows. An option that is newer than our copy of it must not pass unnoticed.
    known = len(found) + _DEPRECATED_FIELDS.get(kind, 0)
    if any(slot >= known for slot in _used_slots(options._tab)):
        found["an option from a newer schema"] = True
    return found


def _custom_options(operator: Any) -> dict[str, Any]:
    """The entries of a FlexBuffers map. Anything but a number counts only as being there.

    Those whose names start with an underscore are TensorFlow's notes for its converter.
    """
    if not operator.CustomOptionsLength():
        return {}
    entries = flexbuffers.GetRoot(operator.CustomOptionsAsNumpy().tobytes()).AsMap
    found = {key.AsKey: entries[key.AsKey] for key in entries.Keys}
    return {
        name: x.Value if x.IsNumeric or x.IsBool else True
        for name, x in found.items()
        if not (name.startswith("_") or x.IsNull)
    }


def _decomposition(operator: Any) -> int:
    """The subgraph that defines a composite. Its other options only let a backend replace that."""
    if operator.BuiltinOptions2Type() != tflite.BuiltinOptions2.StableHLOCompositeOptions:
        raise ValueError
    table, options = operator.BuiltinOptions2(), tflite.StableHLOCompositeOptions()
    options.Init(table.Bytes, table.Pos)
    return int(options.DecompositionSubgraphIndex())


def _field(options: Any, field: str) -> object:
    if hasattr(options, f"{field}AsNumpy"):
        absent = getattr(options, f"{field}IsNone")()
        return () if absent else tuple(getattr(options, f"{field}AsNumpy")().tolist())
    return not hasattr(options, f"{field}Length") and getattr(options, field)()


def _used_slots(table: Any) -> list[int]:
    """The numbers of the fields that a FlatBuffers table holds."""
    vtable = table.Pos - struct.unpack_from("<i", table.Bytes, table.Pos)[0]
    (size,) = struct.unpack_from("<H", table.Bytes, vtable)
    offsets = struct.unpack_from(f"<{size // 2}H", table.Bytes, vtable)[2:]
    return [slot for slot, offset in enumerate(offsets) if offset]
