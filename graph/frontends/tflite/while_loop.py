"""TFLite's WHILE, as a block that carries only what really goes from one iteration to the next.

A loop over the steps of a sequence has a known count. Its counters then follow from the block's
index, its output sequences are collected, and the products of its input rows are made beforehand.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.graph.builder import is_known
from tilewright.graph.control_flow import BlockBuilder
from tilewright.graph.frontends.common.diagnostics import Diagnostics
from tilewright.graph.frontends.onnx_op_builder import OnnxOpBuilder
from tilewright.graph.frontends.tflite.calls import convert_call, declared
from tilewright.graph.frontends.tflite.dynamic_slices import update_row
from tilewright.graph.frontends.tflite.file import ABSENT, OperatorCall
from tilewright.graph.frontends.tflite.loop_patterns import UPDATE_ROW, BodyPatterns
from tilewright.graph.frontends.tflite.quantisation import Value, in_form_of, node_of, with_node
from tilewright.graph.frontends.tflite.trip_count import LoopCounter, trip_count
from tilewright.graph.frontends.tflite.variables import assigned_by
from tilewright.graph.frontends.tflite.walk import (
    Handle,
    OperandRefused,
    StatefulOperator,
    SubgraphWalk,
)
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Input
from tilewright.graph.ops.control import ENDLESS
from tilewright.graph.tensor import TensorType, Unsupported, require, require_condition

STEP_NUMBER = LoopCounter(0, 1)
Arguments = Sequence[Value | Handle]


class _While:
    """The conversion of one call. Its values are known by their positions among its operands."""

    def __init__(self, walk: SubgraphWalk, call: OperatorCall) -> None:
        subgraphs, self._walk = walk.context.file.subgraphs, walk
        self._g, self._assigned = walk.builder(walk.name_of(call, "WHILE")), assigned_by(walk, call)
        self._condition = subgraphs[call.options["cond_subgraph_index"]]
        self._body = BodyPatterns(subgraphs[call.options["body_subgraph_index"]]).with_row_updates()
        self._patterns = BodyPatterns(self._body)
        self._firsts = [walk.value(at) for at in call.inputs]
        ends = list(zip(self._firsts, self._body.inputs, self._body.outputs, strict=True))
        # The first value of each operand that an iteration changes.
        self._changing = {
            at: walk.data(call.inputs[at]) for at, (_, old, new) in enumerate(ends) if old != new
        }
        self._counters = {at: own for at in self._changing if (own := self._counter(at))}
        self._count = self._trip_count()

    def results(self) -> Arguments:
        if self._count == 0:
            return self._firsts
        g, walk, body, is_counted = self._g, self._walk, self._body, self._count is not None
        if self._count is None:
            block = BlockBuilder(g, ENDLESS, self._holds(walk, self._firsts, walk.variables))
        else:
            block = BlockBuilder(g, self._count)
        counters, rows = (self._counters, self._collected_rows()) if is_counted else ({}, {})
        # What no iteration reads need not be carried, if there is at least one.
        read = {*body.outputs, *(at for call in body.calls for at in call.inputs)}
        stepped = [at for at in self._changing if at not in counters and at not in rows]
        carried = [at for at in stepped if body.inputs[at] in read or not is_counted]
        final = [at for at in stepped if at not in carried]

        def inside(x: Value, is_carried: bool) -> Value:
            return with_node(x, (block.carry if is_carried else block.capture)(node_of(x)))

        arguments = [
            x if isinstance(x, Handle) else inside(x, at in carried)
            for at, x in enumerate(self._firsts)
        ]
        for at, counter in counters.items():
            arguments[at] = counter.after(g, block.index, node_of(self._changing[at]))
        variables = {name: inside(x, name in self._assigned) for name, x in walk.variables.items()}
        wanted = (*(body.outputs[at] for at in stepped), *rows.values())
        inner = replace(walk, in_loop=True).entered(
            replace(body, outputs=wanted), arguments, variables
        )
        inner.values.update(self._step_rows(block, inner))
        inner.run()

        def made(at: int, tensor: int) -> Value:
            return in_form_of(g, inner.data(tensor), self._changing[at])

        nexts = {at: made(at, body.outputs[at]) for at in stepped}
        changed = [name for name in walk.variables if name in self._assigned]
        kept = [in_form_of(g, variables[name], walk.variables[name]) for name in changed]
        results = [node_of(nexts[at]) for at in final]
        results += [self._collected(block, at, made(at, row)) for at, row in rows.items()]
        condition = None
        if not is_counted:
            following = [nexts.get(at, x) for at, x in enumerate(arguments)]
            condition = self._holds(inner, following, variables)
        lasts, results = block.close(
            [node_of(x) for x in (*(nexts[at] for at in carried), *kept)],
            results,
            condition,
            ENDLESS if is_counted else walk.context.file.options.loop_limit,
        )

        for name, x in zip(changed, lasts[len(carried) :], strict=True):
            walk.variables[name] = with_node(walk.variables[name], x)
        nodes = dict(
            zip([*carried, *final, *rows], [*lasts[: len(carried)], *results], strict=True)
        )
        for at, counter in counters.items():
            nodes[at] = counter.after(g, block.count, node_of(self._changing[at]))
        after = {at: with_node(self._changing[at], x) for at, x in nodes.items()}
        return [after.get(at, x) for at, x in enumerate(self._firsts)]

    def _holds(
        self, walk: SubgraphWalk, arguments: Arguments, variables: Mapping[str, Value]
    ) -> Node:
        """The loop's condition for these values."""
        inner = replace(walk, in_loop=True).entered(self._condition, arguments, dict(variables))
        inner.run()
        if inner.variables != variables:
            raise Unsupported("a condition that assigns a variable")
        (result,) = self._condition.outputs
        return node_of(inner.data(result))

    def _counter(self, at: int) -> LoopCounter | None:
        first = self._changing[at]
        step = self._patterns.increment(self._body.outputs[at], self._body.inputs[at])
        if step is None or not (isinstance(first, Node) and first.size == 1 and is_known(first)):
            return None
        return LoopCounter(self._g.integers(first, "counter")[0], step)

    def _trip_count(self) -> int | None:
        """The number of iterations, from the condition on stand-ins for all that changes."""
        walk, g = self._walk, self._g

        def unknown(x: Value) -> Value:
            return with_node(x, g.apply(Input(TensorType(node_of(x).shape, node_of(x).dtype))))

        changing = {at: unknown(x) for at, x in self._changing.items()}
        arguments = [changing.get(at, _folded(g, x)) for at, x in enumerate(self._firsts)]
        variables = walk.variables | {
            name: unknown(walk.variables[name]) for name in self._assigned
        }
        # What is unsupported is listed when the condition is converted again, for the loop.
        silent = replace(walk.context, diagnostics=Diagnostics(walk.context.file.path))
        try:
            condition = self._holds(replace(walk, context=silent), arguments, variables)
        except OperandRefused:
            return None
        require_condition(condition.operand)
        counters = {node_of(changing[at]): own for at, own in self._counters.items()}
        return trip_count(condition, counters)

    def _is_step_number(self, tensor: int) -> bool:
        """Whether a tensor of the body is the index of the iteration."""
        inputs = self._body.inputs
        return any(inputs[at] == tensor for at, own in self._counters.items() if own == STEP_NUMBER)

    def _collected_rows(self) -> dict[int, int]:
        """For each sequence of which every iteration only writes its own row, that row's tensor."""
        body, rows = self._body, {}
        updates = {at: self._patterns.row_update(body.outputs[at]) for at in self._changing}
        needed = replace(self._walk, subgraph=body, values={}).needed_calls()
        reads = Counter([*body.outputs, *(at for _, call in needed for at in call.inputs)])
        for at, update in updates.items():
            if update and update.sequence == body.inputs[at] and self._is_step_number(update.index):
                is_private = reads[body.inputs[at]] == reads[body.outputs[at]] == 1
                if is_private and node_of(self._changing[at]).shape[0] == self._count:
                    rows[at] = update.row
        return rows

    def _collected(self, block: BlockBuilder, at: int, row: Value) -> Node:
        (count, *rest), x = node_of(self._changing[at]).shape, node_of(row)
        require(x.shape == (1, *rest), f"it puts a row of {list(x.shape)} into {[count, *rest]}")
        return block.collect(self._g.reshape(x, tuple(rest)), block.index, count)

    def _step_rows(self, block: BlockBuilder, inner: SubgraphWalk) -> dict[int, Value]:
        """The body's tensors that are one step's row of a sequence from outside, or its product."""
        g, tensors, sequences = self._g, self._body.tensors, dict[int, Value]()
        fixed = {
            self._body.inputs[at]: x
            for at, x in enumerate(self._firsts)
            if at not in self._changing and not isinstance(x, Handle)
        }
        scalars = {at for at, x in inner.values.items() if isinstance(x, Node) and not x.rank}
        for call in self._body.calls if self._count else ():
            result = call.outputs[0] if call.outputs else ABSENT
            source, index = self._patterns.gathered_row(result) or (ABSENT, ABSENT)
            if source in fixed and index in scalars and self._is_step_number(index):
                if node_of(fixed[source]).shape[0] == self._count:
                    sequences[result] = declared(g, fixed[source], tensors[result])
            elif call.operator == "FULLY_CONNECTED" and call.inputs[0] in sequences:
                weights = [at for at in call.inputs[1:] if at != ABSENT]
                if all(tensors[at].value is not None or at in fixed for at in weights):
                    known = {at: fixed.get(at) or inner.data(at) for at in weights}
                    sequences[result] = self._of_all_steps(call, sequences[call.inputs[0]], known)
        return {at: with_node(x, block.row(node_of(x), block.index)) for at, x in sequences.items()}

    def _of_all_steps(self, call: OperatorCall, x: Value, weights: Mapping[int, Value]) -> Value:
        """A FULLY_CONNECTED on the rows of all steps at once, with the steps on its first axis."""
        result, expansion = self._body.tensors[call.outputs[0]], self._walk.context.expansion
        (y,) = convert_call(call, [x, *map(weights.get, call.inputs[1:])], [result], expansion)
        if call.options["keep_num_dims"]:
            return y
        (rows, units), steps = node_of(y).shape, node_of(x).shape[0]
        return with_node(y, self._g.reshape(node_of(y), (steps, rows // steps, units)))


def _folded(g: OnnxOpBuilder, x: Value | Handle) -> Value | Handle:
    """A single number as a constant, if it is known."""
    is_number = isinstance(x, Node) and x.size == 1 and is_known(x)
    return g.constant(g.known(x, "a bound")) if isinstance(x, Node) and is_number else x


def _while(walk: SubgraphWalk, call: OperatorCall) -> list[Value | Handle]:
    g, tensors = walk.builder(walk.name_of(call, "WHILE")), walk.subgraph.tensors
    pairs = zip(_While(walk, call).results(), call.outputs, strict=True)
    return [y if isinstance(y, Handle) else declared(g, y, tensors[at]) for y, at in pairs]


def _update_row(walk: SubgraphWalk, call: OperatorCall) -> list[Value]:
    g, (x, row, index) = walk.builder(walk.name_of(call)), map(walk.data, call.inputs)
    y = update_row(g, node_of(x), node_of(in_form_of(g, row, x)), node_of(index))
    return [declared(g, with_node(x, y), walk.subgraph.tensors[call.outputs[0]])]


OPERATORS = {
    "WHILE": StatefulOperator(_while, limits="The values that it carries keep their shapes")
}
INTERNAL_OPERATORS = {UPDATE_ROW: StatefulOperator(_update_row)}
