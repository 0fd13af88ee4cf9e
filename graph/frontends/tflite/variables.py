"""Resource variables, and the state that keeps them from one call to the next."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.graph.builder import Builder
from tilewright.graph.frontends.common.diagnostics import Diagnostics
from tilewright.graph.frontends.tflite.calls import declared
from tilewright.graph.frontends.tflite.file import OperatorCall, TfliteFile
from tilewright.graph.frontends.tflite.quantisation import Value, in_form_of, node_of, with_node
from tilewright.graph.frontends.tflite.walk import Handle, StatefulOperator, SubgraphWalk
from tilewright.graph.model import Node
from tilewright.graph.signature import VARIABLE_PREFIX
from tilewright.graph.tensor import Array, Shape, Unsupported, require

STARTED = f"{VARIABLE_PREFIX}(started)"


def variable_of(call: OperatorCall) -> str:
    """The name of the variable that a VAR_HANDLE refers to, in any subgraph."""
    container, name = (
        (call.options[field] or b"").decode(errors="backslashreplace")
        for field in ("container", "shared_name")
    )
    return VARIABLE_PREFIX + (f"{container}::{name}" if container else name)


def _named_by(walk: SubgraphWalk, at: int) -> str:
    handle = walk.value(at)
    require(isinstance(handle, Handle), "its first operand is no variable")
    assert isinstance(handle, Handle)
    return handle.variable


def _read(walk: SubgraphWalk, call: OperatorCall) -> list[Value]:
    name, result = _named_by(walk, call.inputs[0]), walk.subgraph.tensors[call.outputs[0]]
    if name not in walk.variables:
        shown = name.removeprefix(VARIABLE_PREFIX)
        raise Unsupported(f"a variable that the file gives no first value ({shown!r})")
    return [declared(walk.builder(result.name), walk.variables[name], result)]


def _assign(walk: SubgraphWalk, call: OperatorCall) -> list[Value]:
    walk.variables[_named_by(walk, call.inputs[0])] = walk.data(call.inputs[1])
    return []


def _call_once(walk: SubgraphWalk, call: OperatorCall) -> list[Value]:
    """Does nothing, since its subgraph has given the variables their values before the walk."""
    calls = walk.context.file.calls
    if call not in calls or any(map(_may_use_variables, calls[: calls.index(call)])):
        raise Unsupported("a place in another subgraph, or behind a use of a variable")
    return []


def _may_use_variables(call: OperatorCall) -> bool:
    return call.operator != "CALL_ONCE" and bool(call.subgraphs or "VARIABLE" in call.operator)


def assigned_by(walk: SubgraphWalk, call: OperatorCall) -> list[str]:
    """The variables with a value so far that the subgraphs of a call may assign."""
    handles = {at: x.variable for at, x in walk.values.items() if isinstance(x, Handle)}
    found = set(assignments(walk.context.file, [call], handles))
    return [name for name in walk.variables if name in found]


def assignments(
    file: TfliteFile, calls: Iterable[OperatorCall], handles: Mapping[int, str]
) -> Iterator[str]:
    """Yields the variable of each assignment that some calls may make, also in their subgraphs.

    `handles` has the variables that tensors refer to at the start.
    """
    known = dict(handles)
    for call in calls:
        passed = call.inputs[call.operator == "IF" :]  # its first operand is the condition
        if call.operator == "VAR_HANDLE":
            known |= dict.fromkeys(call.outputs, variable_of(call))
        elif call.operator == "ASSIGN_VARIABLE":
            yield from (known[at] for at in call.inputs[:1] if at in known)
        elif call.operator != "CALL_ONCE":
            for subgraph in map(file.subgraphs.__getitem__, call.subgraphs):
                yield from assignments(
                    file, subgraph.calls, _passed(known, passed, subgraph.inputs)
                )
        if call.operator == "WHILE":  # the only other operator that gives handles
            known |= _passed(known, passed, call.outputs)


def _passed(handles: Mapping[int, str], sources: Shape, targets: Shape) -> dict[int, str]:
    pairs = zip(sources, targets, strict=False)
    return {target: handles[source] for source, target in pairs if source in handles}


@dataclass(frozen=True)
class KeptVariables:
    """The variables that are a library's state, each with the value that it starts from.

    All state is zeros after a reset. So if a variable starts at anything else, a further flag in
    the state tells whether a call has been made, and until then its first value is read instead.
    """

    initial: Mapping[str, Value]

    @property
    def shapes(self) -> dict[str, Shape]:
        """The inputs that the state adds to the graph."""
        return {name: x.shape for name, x in self._first_values.items()}

    @property
    def ties(self) -> dict[str, str]:
        """The output that gives each of those its next value."""
        return {name: f"{name} (next)" for name in self._first_values}

    def inputs(self, diagnostics: Diagnostics, shapes: Mapping[str, Shape]) -> dict[str, Node]:
        nodes = {
            name: diagnostics.input(name, shapes[name], x.dtype.name)
            for name, x in self._first_values.items()
        }
        return {name: x for name, x in nodes.items() if x}

    def at_start(self, inputs: Mapping[str, Node]) -> dict[str, Value]:
        """The value of each variable when a call begins."""
        values = dict(self.initial)
        for name in self.initial.keys() & inputs.keys():
            g, x, first = Builder(name), inputs[name], self._first_values[name]
            if _is_not_zeros(first):
                is_uniform = first.tobytes() == first.flat[0].tobytes() * first.size
                stored = g.constant(first.flat[0] if is_uniform else first)
                x = g.math("where", g.reshape(inputs[STARTED], ()), x, stored)
            values[name] = with_node(self.initial[name], x)
        return values

    def next_value(self, name: str, inputs: Mapping[str, Node], last: Mapping[str, Value]) -> Node:
        """The output for one of `inputs`, given the `last` value of each variable."""
        g = Builder(name)
        if name == STARTED:
            return g.constant([True])
        x, y = inputs[name], node_of(in_form_of(g, last[name], self.initial[name]))
        require(
            (x.shape, x.dtype) == (y.shape, y.dtype),
            f"it changes from {x.dtype}{list(x.shape)} to {y.dtype}{list(y.shape)}, and a "
            "variable must keep its shape and type",
        )
        return y

    @cached_property
    def _first_values(self) -> dict[str, Array]:
        values = {
            name: Builder(name).known(node_of(x), "a first value")
            for name, x in self.initial.items()
        }
        needs_flag = any(map(_is_not_zeros, values.values()))
        return {**values, STARTED: np.zeros(1, bool)} if needs_flag else values


def _is_not_zeros(x: Array) -> bool:
    return bool(np.frombuffer(x.tobytes(), np.uint8).any())


OPERATORS = {
    "ASSIGN_VARIABLE": StatefulOperator(_assign),
    "CALL_ONCE": StatefulOperator(_call_once),
    "READ_VARIABLE": StatefulOperator(_read),
    "VAR_HANDLE": StatefulOperator(lambda walk, call: [Handle(variable_of(call))]),
}
