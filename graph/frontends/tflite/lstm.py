"""TFLite's UNIDIRECTIONAL_SEQUENCE_LSTM: its operands, its state and its loop over the steps."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.graph.builder import Builder
from tilewright.graph.control_flow import scan
from tilewright.graph.frontends.common.diagnostics import distinct
from tilewright.graph.frontends.tflite.calls import check_understood
from tilewright.graph.frontends.tflite.file import ABSENT, OperatorCall, Subgraph, Tensor
from tilewright.graph.frontends.tflite.float_lstm import FloatCell
from tilewright.graph.frontends.tflite.integer_lstm import IntegerCell
from tilewright.graph.frontends.tflite.lstm_weights import (
    STATES,
    LstmOperand,
    LstmWeights,
    padded_operands,
)
from tilewright.graph.frontends.tflite.quantisation import (
    Quantisation,
    QuantisedTensor,
    Value,
    node_of,
    stored,
)
from tilewright.graph.frontends.tflite.walk import StatefulOperator, SubgraphWalk, constant_of
from tilewright.graph.integer_layers import unsigned
from tilewright.graph.model import Node
from tilewright.graph.signature import LSTM_PREFIX
from tilewright.graph.tensor import Unsupported, require

NAME = "UNIDIRECTIONAL_SEQUENCE_LSTM"
OPTIONS = {"fused_activation_function", "cell_clip", "proj_clip", "time_major"}
OPTIONS |= {"asymmetric_quantize_inputs"}


def state_operands(subgraph: Subgraph) -> list[int]:
    """The variable tensors that the LSTMs of a subgraph change in place."""
    found = (at for call in subgraph.calls if call.operator == NAME for at in call.inputs[STATES])
    return [at for at in dict.fromkeys(found) if at != ABSENT and subgraph.tensors[at].is_state]


def variable_tensors(subgraph: Subgraph) -> dict[str, Tensor]:
    """The LSTMs' variable tensors that are no inputs, each by the name that it has as state."""
    return {name: subgraph.tensors[at] for at, name in _state_names(subgraph).items()}


def _state_names(subgraph: Subgraph) -> dict[int, str]:
    own = [at for at in state_operands(subgraph) if at not in subgraph.inputs]
    names = distinct([LSTM_PREFIX + subgraph.tensors[at].name for at in own])
    return dict(zip(own, names, strict=True))


def first_state(tensor: Tensor) -> Node:
    """A variable tensor before the first step, in the form that a cell takes."""
    return unsigned(Builder(tensor.name), constant_of(tensor))


def _lstm(walk: SubgraphWalk, call: OperatorCall) -> list[Value]:
    check_understood(call, OPTIONS)
    is_main = walk.subgraph.calls is walk.context.file.calls
    if walk.in_loop or (walk.context.file.options.keeps_lstm_state and not is_main):
        raise Unsupported("a state that it keeps inside a loop or a branch")
    g, positions = walk.builder(walk.name_of(call)), padded_operands(call.inputs)
    weights = LstmWeights.of([None if at == ABSENT else _operand(walk, at) for at in positions])
    cell = _cell(walk, call, weights)

    order = (0, 1, 2) if call.options["time_major"] else (1, 0, 2)
    x = g.transpose(node_of(walk.data(positions[0])), order)
    steps, batch, features = x.shape
    given = cell.from_input(g.reshape(x, (steps * batch, features)))
    given = replace(g.reshape(given, (steps, batch, given.shape[1])), layout="TN")
    names = [_state_names(walk.subgraph).get(at) if is_main else None for at in positions[STATES]]
    sizes = weights.outputs, weights.units
    states = [
        _state(walk, at, name, (batch, size))
        for at, name, size in zip(positions[STATES], names, sizes, strict=True)
    ]

    def step(last: Sequence[Node], rows: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        following = cell.step(rows[0], *last)
        return following, following[:1]

    lasts, (y,) = scan(g, step, states, [given])
    for kept, last in zip(names, lasts, strict=True):
        if kept in walk.variables:
            walk.variables[kept] = g.reshape(last, node_of(walk.variables[kept]).shape)
    result = walk.subgraph.tensors[call.outputs[0]]
    y, grid = g.transpose(y, order), Quantisation.of(result)
    require(bool(grid) == (y.dtype != "float32"), "only one of its data and its result has a scale")
    return [QuantisedTensor(y, grid) if grid else y]


def _operand(walk: SubgraphWalk, at: int) -> LstmOperand:
    tensor = walk.subgraph.tensors[at]
    if at in walk.values:
        return LstmOperand(stored(walk.builder(tensor.name), walk.data(at)), tensor)
    return LstmOperand(constant_of(tensor), tensor)  # which may be int16 with a scale


def _cell(walk: SubgraphWalk, call: OperatorCall, weights: LstmWeights) -> FloatCell | IntegerCell:
    g, options = walk.builder(walk.name_of(call)), call.options
    tensors, clips = walk.subgraph.tensors, (options["cell_clip"], options["proj_clip"])
    x, h, c = (tensors[at] for at in (call.inputs[0], *call.inputs[STATES]))
    if x.dtype == "float32":
        activation = options["fused_activation_function"]
        return FloatCell(g, weights, activation, *clips, options["asymmetric_quantize_inputs"])
    intermediates = [tensors[at] for at in call.intermediates]
    return IntegerCell(g, weights, x, h, c, tensors[call.outputs[0]], intermediates, *clips)


def _state(walk: SubgraphWalk, at: int, name: str | None, shape: tuple[int, int]) -> Node:
    """The output or the cell before the first step."""
    tensor = walk.subgraph.tensors[at]
    g = walk.builder(tensor.name)
    require(at != ABSENT and tensor.is_state, "its state is no variable")
    if name in walk.variables:
        return g.reshape(node_of(walk.variables[name]), shape)
    if at in walk.subgraph.inputs:
        return g.reshape(node_of(walk.data(at)), shape)
    return g.expand(first_state(replace(tensor, shape=())), shape)  # for a batch of any size


OPERATORS = {
    NAME: StatefulOperator(
        _lstm,
        limits="In floats, with int8 weights, or in int8 with an int16 cell. Its state is zero at "
        "the start of every run, unless `--state lstm` keeps it",
    )
}
