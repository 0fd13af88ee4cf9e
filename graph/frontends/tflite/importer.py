"""Turns a TFLite file into a graph, or into one list of all that is unsupported."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from tilewright.errors import InputError
from tilewright.graph.builder import Builder
from tilewright.graph.frontends.common.diagnostics import AGAIN, Diagnostics
from tilewright.graph.frontends.tflite import control, lstm, variables, while_loop
from tilewright.graph.frontends.tflite.file import TfliteFile
from tilewright.graph.frontends.tflite.quantisation import Value, node_of, stored
from tilewright.graph.frontends.tflite.variables import KeptVariables, assignments
from tilewright.graph.frontends.tflite.walk import (
    ImportContext,
    OperandRefused,
    SubgraphWalk,
    taken_in,
)
from tilewright.graph.model import Graph, Node
from tilewright.graph.tensor import Shape, ShapeError

STATEFUL_OPERATORS = {
    **control.OPERATORS,
    **lstm.OPERATORS,
    **variables.OPERATORS,
    **while_loop.OPERATORS,
}
_WALKED_OPERATORS = {**STATEFUL_OPERATORS, **while_loop.INTERNAL_OPERATORS}


class TfliteImporter:
    """Imports a file for any shapes. The variables that it changes become inputs and outputs."""

    def __init__(self, file: TfliteFile) -> None:
        self._file, self._initial = file, _initial_values(file)
        assigned = [name for name in assignments(file, file.calls, {}) if name in self._initial]
        if file.options.keeps_lstm_state:
            assigned += lstm.variable_tensors(file.main)
        self.state = KeptVariables({name: self._initial[name] for name in assigned})

    def graph(self, input_shapes: Mapping[str, Shape]) -> Graph:
        file, tensors, diagnostics = self._file, self._file.tensors, Diagnostics(self._file.path)
        inputs = {
            name: diagnostics.input(name, input_shapes[name], tensors[at].dtype)
            for name, at in file.inputs.items()
        }
        state = self.state.inputs(diagnostics, input_shapes)
        context = ImportContext(file, _WALKED_OPERATORS, diagnostics)
        walk = SubgraphWalk(context, file.main, {**self._initial, **self.state.at_start(state)})
        for name, at in file.inputs.items():
            walk.values[at] = None
            with diagnostics.converting("an input", name, "named"):
                walk.values[at] = (node := inputs[name]) and taken_in(node, tensors[at])
        self._refuse_name_clashes(diagnostics)
        self._refuse_shared_lstm_states(diagnostics)
        walk.run()
        # The state comes first, so that each variable is stored while its operands are at hand.
        outputs: dict[str, Node | None] = {}
        for name in state:
            with diagnostics.converting("variable", name, "named"):
                outputs[self.state.ties[name]] = self.state.next_value(name, state, walk.variables)
        for name, at in file.outputs.items():
            with diagnostics.converting("an output", name, "named"), suppress(OperandRefused):
                outputs[name] = stored(Builder(name), walk.data(at))
        return diagnostics.graph({**inputs, **state}, outputs)

    def _refuse_name_clashes(self, diagnostics: Diagnostics) -> None:
        for name, output in self.state.ties.items():
            if name in self._file.inputs or output in self._file.outputs:
                diagnostics.refuse("an input or output that is named like a variable", name)

    def _refuse_shared_lstm_states(self, diagnostics: Diagnostics) -> None:
        """Refuses a tensor that an LSTM changes in place while something else reads it too."""
        for subgraph in (self._file.main, *self._file.subgraphs.values()):
            operands = (at for call in subgraph.calls for at in call.inputs)
            reads = Counter([*subgraph.outputs, *operands])
            for at in lstm.state_operands(subgraph):
                if reads[at] > 1:
                    problem = "the state of an LSTM that is also used elsewhere"
                    diagnostics.refuse(problem, subgraph.tensors[at].name)


def _initial_values(file: TfliteFile) -> dict[str, Value]:
    """The value of each variable before the first call. It is known when compiling."""
    diagnostics, values = Diagnostics(file.path), dict[str, Value]()
    context = ImportContext(file, _WALKED_OPERATORS, diagnostics)
    for call in file.calls:
        if call.operator == "CALL_ONCE":
            SubgraphWalk(context, file.subgraphs[call.subgraphs[0]], values).run()
    if file.options.keeps_lstm_state:
        for name, tensor in lstm.variable_tensors(file.main).items():
            with diagnostics.converting("the state of an LSTM", tensor.name, "named"):
                values[name] = lstm.first_state(tensor)
    try:
        diagnostics.graph({}, {name: node_of(x) for name, x in values.items()})
    except ShapeError as error:
        raise InputError(f"{file.path}: {error}. {AGAIN}") from None
    return values
