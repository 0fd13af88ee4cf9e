"""Reads a task's key back, for learning from records of operators that are not at hand."""

import json
from typing import Any

from tilewright.graph.ops.layers import Conv, ConvTranspose, Dense, Tunable, WindowAxis
from tilewright.graph.task import Operand, Task
from tilewright.graph.tensor import ShapeError

_CONVOLUTIONS = {kind.name: kind for kind in (Conv, ConvTranspose)}
_SIZES = ("shape", "layout", "within")
_PER_AXIS = ("stride", "dilation", "before", "after")


def task_without_epilogue(key: str) -> Task | None:
    """What `Task.without_epilogue` gives for a key. None if that is damaged or too new."""
    try:
        fields = json.loads(key)
        operands = tuple(map(_operand, fields["operands"]))
        task = Task(_op(fields, operands[1]), operands, _operand(fields["result"])).without_epilogue
        known = {"tail", "tail_operands", *json.loads(task.key)}
    except (ValueError, LookupError, TypeError, ArithmeticError, AttributeError, ShapeError):
        return None
    sound = all(size > 0 for operand in (*operands, task.result) for size in operand.shape)
    return task if sound and set(fields) <= known else None


def _operand(fields: dict[str, Any]) -> Operand:
    sizes = {name: tuple(map(int, fields[name])) for name in _SIZES if name in fields}
    given: dict[str, Any] = {"dtype": "float32", **fields, **sizes}
    return Operand(**given)


def _op(fields: dict[str, Any], weights: Operand) -> Tunable:
    if fields["op"] == Dense.name:
        return Dense()
    window = tuple(
        WindowAxis(
            kernel, **{name: int(fields[name][axis]) for name in _PER_AXIS if name in fields}
        )
        for axis, kernel in enumerate(weights.shape[2:])
    )
    return _CONVOLUTIONS[fields["op"]](window, int(fields.get("groups", 1)), "plain" in fields)
