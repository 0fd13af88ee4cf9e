"""ONNX's If. Only the branch that is taken runs, and a known condition leaves nothing of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from tilewright.graph.builder import is_known
from tilewright.graph.control_flow import BlockBuilder, either, negated
from tilewright.graph.frontends.common.diagnostics import Diagnostics
from tilewright.graph.frontends.onnx.converter import Converter
from tilewright.graph.frontends.onnx.structure import StructureCall, SubgraphFailed, is_container
from tilewright.graph.frontends.ranges.builder import PaddedBuilder
from tilewright.graph.frontends.ranges.tensor import PaddedTensor, axis_of_size, size_inputs_of
from tilewright.graph.model import Node
from tilewright.graph.ops.faults import Checked, Fault
from tilewright.graph.tensor import Unsupported, require, require_condition
from tilewright.notices import notices


@dataclass(frozen=True)
class _Result:
    """A branch's result after its block. A size that arose in the block is only a count there."""

    tensor: PaddedTensor
    counts: Mapping[int, Node]  # by axis


def convert_if(
    call: StructureCall,
    given: PaddedTensor,
    *,
    then_branch: onnx.GraphProto,
    else_branch: onnx.GraphProto,
) -> list[PaddedTensor]:
    g, condition = call.g, given.node
    require_condition(condition.operand)
    graphs = (then_branch, else_branch)
    require(all(len(x.output) == g.outputs for x in graphs), "its branch has other outputs than it")
    if is_known(condition):  # exporters write an If that asks about shapes
        return call.run(graphs[not g.known(condition, "a condition").item()], (), None)

    guards = (condition, negated(g, condition))
    results: dict[int, list[_Result]] = {}
    problems: list[Diagnostics] = []
    blocks: list[BlockBuilder] = []
    for at in (0, 1):
        try:
            with call.block(1, guards[at]) as block:
                results[at] = _branch_results(call, graphs[at], block)
            blocks.append(block)
        except SubgraphFailed as failed:
            problems += failed.problems
    if not problems:
        call.b.sizes.require_common(*blocks)
        return [_either(call.b, condition, *pair) for pair in zip(*results.values(), strict=True)]
    if not results or not (misfit := problems[0].only_misfit):
        raise SubgraphFailed(*problems)
    if size_inputs_of(condition):  # so that branch may well fit the sizes that take it
        raise Unsupported("a branch that does not fit every size")
    (at,) = results
    notices.warning(
        f"A call fails if it takes the {('else', 'then')[at]} branch of the If {g.name!r}, which "
        f"does not fit these input shapes: {misfit}."
    )
    return [
        PaddedTensor(g.apply(Checked(Fault.SHAPE_MISMATCH), y.node, guards[at]), y.axes)
        for y in call.run(graphs[at], (), None)
    ]


def _branch_results(
    call: StructureCall, graph: onnx.GraphProto, block: BlockBuilder
) -> list[_Result]:
    """Converts a branch in a block, and closes that."""
    inner = [_without_own_sizes(call.b, y) for y in call.run(graph, (), block)]
    leaving = [x for y in inner for x in (y.tensor.node, *y.counts.values())]
    final = dict(zip(leaving, block.close((), leaving)[1], strict=True))
    return [
        _Result(
            PaddedTensor(final[y.tensor.node], y.tensor.axes),
            {at: final[count] for at, count in y.counts.items()},
        )
        for y in inner
    ]


def _without_own_sizes(b: PaddedBuilder, y: PaddedTensor) -> _Result:
    if is_container(y):
        raise Unsupported("a condition computed at run time, and a sequence or an optional result")
    return _with_counts(b, _Result(y, {}), [b.sizes.arose_in_block(size) for size in y.dims])


def _with_counts(b: PaddedBuilder, result: _Result, chosen: Sequence[bool]) -> _Result:
    """The result with a count in place of its size, on each of the chosen axes."""
    y, counts = result.tensor, dict(result.counts)
    for at in (at for at, is_chosen in enumerate(chosen) if is_chosen and at not in counts):
        y, counts[at] = b.without_gaps(y, at), b.sizes.count(y.dims[at])
        y = PaddedTensor(y.node, y.axes_with(at, axis_of_size(y.node.shape[at])))
    return _Result(y, counts)


def _either(b: PaddedBuilder, condition: Node, first: _Result, second: _Result) -> PaddedTensor:
    """The result of the branch that ran. An axis on which they differ gets a size of its own."""
    x, y = first.tensor, second.tensor
    require(x.node.dtype == y.node.dtype, f"its branches give {x.node.dtype} and {y.node.dtype}")
    if x.node.rank != y.node.rank:
        ranks = f"{x.node.rank} and {y.node.rank}"
        raise Unsupported(f"branches that give {ranks} axes, and a condition computed at run time")
    differs = [
        at in first.counts or at in second.counts or size != y.dims[at]
        for at, size in enumerate(x.dims)
    ]
    first, second = (_with_counts(b, own, differs) for own in (first, second))
    x, y = first.tensor, second.tensor
    for at, is_counted in enumerate(differs):
        if is_counted:
            room = max(x.node.shape[at], y.node.shape[at])
            x, y = (b.with_room(own, at, room) for own in (x, y))
        else:
            y = b.rearranged(y, at, x.axes[at])
    chosen = PaddedTensor(either(b.g, condition, x.node, y.node), x.axes)
    for at, count in sorted(first.counts.items()):
        chosen = b.counted(chosen, at, either(b.g, condition, count, second.counts[at]))
    return chosen


CONVERTERS = {
    "If": Converter(
        convert_if,
        limits="If the condition is computed at run time, results are tensors of equal rank",
        is_structural=True,
    )
}
