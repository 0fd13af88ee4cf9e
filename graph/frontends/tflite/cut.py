"""Cuts a TFLite file at named tensors, which keep their types and their scales."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tilewright.graph.frontends.common.dataflow import Dataflow, FileNode
from tilewright.graph.frontends.tflite.file import ABSENT, OperatorCall, Subgraph, TfliteFile
from tilewright.graph.frontends.tflite.variables import variable_of

LAYER_WORDS = ("CONV", "FULLY_CONNECTED", "BATCH_MATMUL", "LSTM", "RNN")


def _tensor_names(file: TfliteFile) -> list[str]:
    """A name for each tensor. Where several have one name, each gets its position after a #."""
    counts = Counter(tensor.name for tensor in file.tensors)
    ends = {at: name for name, at in (*[*file.outputs.items()][::-1], *file.inputs.items())}
    return [
        ends.get(at) or (x.name if x.name and counts[x.name] == 1 else f"{x.name}#{at}")
        for at, x in enumerate(file.tensors)
    ]


def _subgraphs_run_by(file: TfliteFile, call: OperatorCall) -> Iterator[Subgraph]:
    for number in call.subgraphs:
        yield (subgraph := file.subgraphs[number])
        for inner in subgraph.calls:
            yield from _subgraphs_run_by(file, inner)


def dataflow_of(file: TfliteFile) -> Dataflow:
    names, subgraphs = _tensor_names(file), (file.main, *file.subgraphs.values())
    handle_calls = [x for own in subgraphs for x in own.calls if x.operator == "VAR_HANDLE"]
    variables = frozenset(map(variable_of, handle_calls))
    handles = {at: variable_of(x) for x in file.calls if x in handle_calls for at in x.outputs}

    def touched(call: OperatorCall, inner: list[OperatorCall], operator: str) -> list[str]:
        """The variables that a call may read or assign, by itself or in a subgraph."""
        if call.operator == operator and call.inputs and call.inputs[0] in handles:
            return [handles[call.inputs[0]]]
        return list(variables) if any(x.operator == operator for x in (call, *inner)) else []

    nodes = []
    for position, call in enumerate(file.calls):
        reached = list(_subgraphs_run_by(file, call))
        inner = [x for own in reached for x in own.calls]
        results = [file.tensors[at].name for at in call.outputs[:1]] or [f"operator {position}"]
        results += [
            own.tensors[x.outputs[0]].name for own in reached for x in own.calls if x.outputs
        ]
        operands = [names[at] for at in call.inputs if at != ABSENT]
        nodes.append(
            FileNode(
                frozenset(results),
                (*operands, *touched(call, inner, "READ_VARIABLE")),
                (*(names[at] for at in call.outputs), *touched(call, inner, "ASSIGN_VARIABLE")),
                layers=sum(any(word in x.operator for word in LAYER_WORDS) for x in (call, *inner)),
                reads_only_shapes=call.operator in ("SHAPE", "RANK"),
            )
        )
    inputs, outputs = (
        tuple(names[at] for at in own.values()) for own in (file.inputs, file.outputs)
    )
    return Dataflow(nodes, inputs, outputs, variables)


def cut_tflite(file: TfliteFile) -> TfliteFile:
    """The part of a file that its options ask for."""
    part = dataflow_of(file).chosen_part(file.path, file.options)
    positions = {name: at for at, name in enumerate(_tensor_names(file))}
    inputs, tensors = {name: positions[name] for name in part.inputs}, list(file.tensors)

    def result(at: int) -> int:
        """A call that is kept for another result must not replace a new input."""
        if at not in inputs.values():
            return at
        tensors.append(tensors[at])
        return len(tensors) - 1

    kept = (file.calls[at] for at in sorted(part.nodes))
    calls = tuple(replace(call, outputs=tuple(map(result, call.outputs))) for call in kept)
    outputs = {y: positions[y] for y in part.outputs} if file.options.stop_at else file.outputs
    return replace(file, tensors=tuple(tensors), calls=calls, inputs=inputs, outputs=outputs)
