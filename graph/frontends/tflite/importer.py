"""Turns a TFLite file into a graph, or into one list of all that is unsupported."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.frontends.common.diagnostics import Diagnostics, well_formed
from tilewright.graph.frontends.onnx.expansion import Expansion
from tilewright.graph.frontends.tflite.calls import convert_call
from tilewright.graph.frontends.tflite.catalogue import OPERATORS
from tilewright.graph.frontends.tflite.file import ABSENT, OperatorCall, Tensor, TfliteFile
from tilewright.graph.frontends.tflite.quantisation import Quantisation, Value, from_stored, stored
from tilewright.graph.model import Graph, Node
from tilewright.graph.tensor import DTYPES, Shape, Unsupported, require

STATEFUL = ("UNIDIRECTIONAL_SEQUENCE_LSTM",)  # these write to their variable operands
HINTS = {
    "WHILE": " (for a recurrent layer, compile the Keras file)",
    **dict.fromkeys(
        ("ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE"),
        " (make the state an input and an output of the model)",
    ),
}


def import_tflite(file: TfliteFile, input_shapes: Mapping[str, Shape]) -> Graph:
    diagnostics, tensors = Diagnostics(file.path), file.tensors
    inputs = {
        name: diagnostics.input(name, input_shapes[name], tensors[at].dtype)
        for name, at in file.inputs.items()
    }
    values: dict[int, Value | None] = dict.fromkeys(file.inputs.values())

    def value(at: int) -> Value | None:
        """The value of a tensor, or None if it comes from something unsupported."""
        if at not in values:
            values[at] = _taken_in(_constant(tensors[at]), tensors[at])
        return values[at]

    for name, at in file.inputs.items():
        with diagnostics.converting("an input", name, "named"):
            values[at] = (node := inputs[name]) and _taken_in(node, tensors[at])
    for at in _shared_states(file):
        diagnostics.refuse("the state of an LSTM that is also used elsewhere", tensors[at].name)
    expansion = Expansion()
    for position, call in _needed(file):
        results = [tensors[at] for at in call.outputs]
        name = results[0].name if results else f"operator {position}"
        made: Sequence[Value | None] = [None] * len(results)
        if call.operator not in OPERATORS:
            diagnostics.refuse(f"the operator {call.operator}{HINTS.get(call.operator, '')}", name)
        else:
            with diagnostics.converting(call.operator, name), well_formed():
                operands = {at: value(at) for at in call.inputs if at != ABSENT}
                if all(operands.values()):
                    given = list(map(operands.get, call.inputs))
                    made = convert_call(call, given, results, expansion)
        values |= zip(call.outputs, made, strict=True)
    outputs: dict[str, Node | None] = dict.fromkeys(file.outputs)
    for name, at in file.outputs.items():
        with diagnostics.converting("an output", name, "named"):
            outputs[name] = stored(Builder(name), x) if (x := value(at)) else None
    return diagnostics.graph(inputs, outputs)


def _needed(file: TfliteFile) -> list[tuple[int, OperatorCall]]:
    """The calls that the outputs depend on, with their positions in the file.

    A call of an unknown operator may have other effects, so it is always kept.
    """
    calls, read = [], set(file.outputs.values())
    for position, call in reversed(list(enumerate(file.calls))):
        if read.intersection(call.outputs) or call.operator not in OPERATORS:
            calls.append((position, call))
            read.update(call.inputs)
    return calls[::-1]


def _shared_states(file: TfliteFile) -> list[int]:
    """The variables that one operator changes in place while something else reads them too."""
    reads = Counter([*file.outputs.values(), *(at for call in file.calls for at in call.inputs)])
    changed = {at for call in file.calls if call.operator in STATEFUL for at in call.inputs}
    return [at for at in sorted(changed - {ABSENT}) if file.tensors[at].is_state and reads[at] > 1]


def _constant(tensor: Tensor) -> Node:
    g = Builder(tensor.name)
    if tensor.unsupported or tensor.dtype not in DTYPES:
        raise Unsupported(tensor.unsupported or f"{tensor.dtype} data")
    if tensor.is_state:
        # LiteRT starts a variable at zero bytes, or at its zero point if that is signed.
        start = tensor.zero.item() if tensor.zero is not None and tensor.dtype == "int8" else 0
        return g.expand(g.number(start, tensor.dtype), tensor.shape)
    require(tensor.value is not None, f"it reads {tensor.name!r} before anything makes it")
    return g.constant(np.array(tensor.value))


def _taken_in(x: Node, tensor: Tensor) -> Value:
    return from_stored(Builder(tensor.name), x, Quantisation.of(tensor))
