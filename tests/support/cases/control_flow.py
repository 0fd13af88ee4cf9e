"""ONNX models with branches, loops and sequences. Each takes `x`, and a number `n` to decide by."""

import numpy as np
from onnx import helper, numpy_helper

from support.nets import Net

ENDLESS = np.int64(2**63 - 1)


def subgraph(n, build, *types):
    """The nodes that `build` adds to a net, as a graph with inputs of these types.

    A type is a dtype, or "sequence". The weights stay in the outer graph.
    """
    first = len(n.graph.node)
    names = [f"{n.Constant(value_int=0)}_argument" for _ in types]
    outputs = [n.Identity(y) for y in build(*names)]
    inputs = []
    for name, own in zip(names, types, strict=True):
        if own == "sequence":
            inputs.append(helper.make_tensor_sequence_value_info(name, 1, None))
        else:
            code = helper.np_dtype_to_tensor_dtype(np.dtype(own))
            inputs.append(helper.make_tensor_value_info(name, code, None if "float" in own else []))
    results = map(helper.make_empty_tensor_value_info, outputs)
    graph = helper.make_graph(n.graph.node[first:], "body", inputs, results)
    for node in n.graph.node[first:]:  # stand-ins keep the names of later nodes distinct
        name = f"{node.output[0]}_unused"
        node.CopyFrom(
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(ENDLESS))
        )
    return graph


def branches(n, condition, then, otherwise, count=1):
    graphs = {"then_branch": subgraph(n, then), "else_branch": subgraph(n, otherwise)}
    return n.If(condition, count=count, **graphs)


def loop(n, most, condition, firsts, build, count, types=None):
    body = subgraph(n, build, "int64", "bool", *(types or ["float32"] * len(firsts)))
    return n.Loop(most, condition, *firsts, body=body, count=count)


def ints(*values):
    return np.array(values, np.int64)


def layers_in_branches(n, x, k):
    def layer(function):
        return lambda: [function(n.MatMul(x, n.weights(6, 20))), n.Neg(k)]

    return branches(n, n.Less(k, np.int64(2)), layer(n.Relu), layer(n.Tanh), 2)


def index_that_only_its_branch_may_use(n, x, k):
    picked = (lambda: [n.Gather(x, k, axis=2)], lambda: [n.ReduceMax(x, axes=[2], keepdims=0)])
    return branches(n, n.Less(k, np.int64(6)), *picked)


def size_that_only_its_branch_may_use(n, x, k):
    steps, table = n.Gather(n.Shape(x), np.int64(1)), n.weights(4, 6)

    def added(a):
        return n.Add(a, n.Gather(table, steps))

    (y,) = branches(n, n.Less(steps, np.int64(4)), lambda: [added(x)], lambda: [n.Neg(x)])
    return loop(n, n.Sub(np.int64(4), steps), "", [y], lambda i, on, a: [on, added(a)], 1)


def branches_of_two_sizes(n, x, k):
    cut = (lambda: [n.Slice(x, ints(1), ints(3), ints(2))], lambda: [n.Exp(x)])
    (y,) = branches(n, n.Less(k, np.int64(2)), *cut)
    return [y, n.ReduceMean(y, axes=[2])]


def size_that_arises_in_a_branch(n, x, k):
    def positive():
        flat = n.Reshape(x, ints(-1))
        return [n.Compress(flat, n.Greater(flat, n.Cast(k, to=1)), axis=0)]

    empty = np.zeros(0, np.float32)
    return branches(n, n.Equal(k, np.int64(1)), lambda: [empty], positive)


def branch_on_a_size_of_the_data(n, x, k):
    flat = n.Reshape(x, ints(-1))
    found = n.Compress(flat, n.Greater(flat, n.Cast(k, to=1)), axis=0)
    is_empty = n.Equal(n.ReduceProd(n.Shape(found), keepdims=0), np.int64(0))

    def scaled():
        return [n.Div(n.Slice(found, ints(0), ints(3)), n.Gather(found, np.int64(0)))]

    return branches(n, is_empty, lambda: [np.zeros(0, np.float32)], scaled)


def counted_loop(n, x, k):
    weights = n.weights(6, 6)

    def body(i, going, a, b):
        y = n.Tanh(n.Add(n.MatMul(a, weights), n.Cast(i, to=1)))
        return [going, b, y, n.Add(y, x)]

    return loop(n, np.int64(5), "", [x, n.Neg(x)], body, 3)


def count_at_run_time(n, x, k):
    def body(i, going, a, same):
        return [going, n.Add(a, same), same, n.Mul(a, a)]

    return loop(n, n.Min(n.Add(k, np.int64(1)), np.int64(6)), np.array(True), [x, x], body, 3)


def loop_with_a_condition(n, x, k):
    def body(i, going, a, left):
        left = n.Sub(left, np.int64(1))
        return [n.Greater(left, np.int64(0)), n.Mul(a, 1.5), left]

    start = n.Greater(k, np.int64(0))
    return loop(n, ENDLESS, start, [x, k], body, 2, ["float32", "int64"])


def loop_that_breaks(n, x, k):
    def body(i, going, a):
        return [n.Less(i, k), n.Sin(a), a, i]

    return loop(n, np.int64(4), np.array(True), [x], body, 3)


def nested(n, x, k):
    def outer(i, going, a):
        def repeated():
            return loop(n, i, "", [a], lambda j, on, b: [on, n.Add(n.Mul(b, 0.5), x)], 1)

        is_odd = n.Equal(n.Mod(i, np.int64(2)), np.int64(1))
        return [going, *branches(n, is_odd, repeated, lambda: [n.Cos(a)])]

    return loop(n, k, "", [x], outer, 1)


def growing_value(n, x, k):
    def body(i, going, a):
        return [going, n.Concat(a, n.Mul(x, n.Cast(i, to=1)), axis=2)]

    return loop(n, np.int64(3), "", [x], body, 1)


def growing_until_a_condition(n, x, k):
    """As a decoder, which reads all that it has written."""

    def body(i, going, a, b):
        row = n.Tanh(n.Add(n.ReduceMean(a, axes=[1]), n.Slice(b, ints(-1), ints(99), ints(1))))
        return [n.Less(i, k), n.Concat(a, row, axis=1), n.Concat(b, row, row, axis=1)]

    return loop(n, np.int64(6), n.Less(np.int64(0), k), [x, n.ReduceMax(x, axes=[1])], body, 2)


def shrinking_with_the_data(n, x, k):
    def body(i, going, a):
        return [going, n.Compress(a, n.Greater(a, n.ReduceMin(a)), axis=0)]

    return loop(n, n.Min(k, np.int64(4)), "", [n.Reshape(x, ints(-1))], body, 1)


def growing_with_the_data(n, x, k):
    flat = n.Reshape(x, ints(-1))

    def body(i, going, found):
        above = n.Compress(flat, n.Greater(flat, n.Cast(i, to=1)), axis=0)
        return [going, n.Concat(found, above, axis=0)]

    return loop(n, np.int64(3), "", [np.zeros(0, np.float32)], body, 1)


def list_with_a_first_item(n, x, k):
    def body(i, going, found, a):
        return [n.Less(i, k), n.SequenceInsert(found, a), n.Cos(a)]

    firsts, types = [n.SequenceConstruct(n.Neg(x)), x], ["sequence", "float32"]
    found, _ = loop(n, np.int64(5), n.Less(np.int64(0), k), firsts, body, 2, types)
    return [n.ConcatFromSequence(found, axis=2)]


def slice_at_the_index(n, x, k, count=5):
    def body(i, going, a):
        start = n.Unsqueeze(n.Mod(i, np.int64(6)), ints(0))
        return [going, n.Add(a, n.Slice(x, start, n.Add(start, ints(1)), ints(2)))]

    return loop(n, np.int64(count), "", [x], body, 1)


def many_slices_at_the_index(n, x, k):
    return slice_at_the_index(n, x, k, count=40)


def loop_over_a_length(n, x, k):
    def body(i, going, a):
        y = n.Add(a, n.Gather(x, i, axis=1))
        return [going, y, y]

    steps = n.Gather(n.Shape(x), np.int64(1))
    return loop(n, steps, np.array(True), [n.ReduceMax(x, axes=[1], keepdims=0)], body, 2)


def slices_over_a_length(n, x, k):
    """As TorchScript writes x[:, i:i+1] and x[:, :i+1]."""

    def body(i, going, a):
        start, end = (n.Unsqueeze(own, ints(0)) for own in (i, n.Add(i, np.int64(1))))
        row, prefix = (n.Slice(x, own, end, ints(1)) for own in (start, ints(0)))
        return [going, n.Add(n.Mul(a, row), n.ReduceMean(prefix, axes=[1]))]

    return loop(n, n.Gather(n.Shape(x), np.int64(1)), "", [n.ReduceMax(x, axes=[1])], body, 1)


def list_that_a_loop_fills(n, x, k):
    rows = n.SplitToSequence(x, axis=2, keepdims=0)

    def body(i, going, found):
        return [going, n.SequenceInsert(found, n.Exp(n.SequenceAt(rows, i)), np.int64(0))]

    (found,) = loop(n, n.SequenceLength(rows), "", [n.SequenceEmpty()], body, 1, ["sequence"])
    return [n.ConcatFromSequence(n.SequenceErase(found, np.int64(-2)), axis=-1, new_axis=1)]


def list_over_a_length(n, x, k):
    """As TorchScript writes `unbind` and `append`."""
    rows = n.SplitToSequence(x, np.int64(1), axis=1, keepdims=0)

    def body(i, going, found, total):
        total = n.Add(total, n.SequenceAt(rows, i))
        return [going, n.SequenceInsert(found, total), total]

    firsts = [n.SequenceEmpty(), n.SequenceAt(rows, np.int64(-1))]
    found, _ = loop(n, n.SequenceLength(rows), "", firsts, body, 2, ["sequence", "float32"])
    return [n.ConcatFromSequence(found, axis=-1, new_axis=own) for own in (0, 1)]


def sequences(n, x, k):
    parts = n.SplitToSequence(x, np.int64(4), axis=-1)
    body = subgraph(n, lambda a, b: [n.Mul(a, n.ReduceMax(b))], "float32", "float32")
    body.output[0].type.CopyFrom(body.input[0].type)
    mapped = n.SequenceMap(parts, x, body=body)
    listed = n.SequenceConstruct(x, n.Abs(x), n.Relu(x))
    maybe = n.Optional(n.SequenceAt(n.SplitToSequence(x, ints(1, 5), axis=2), np.int64(-1)))
    return [
        n.ConcatFromSequence(n.SequenceInsert(mapped, x), axis=2),
        n.SequenceAt(listed, n.Sub(n.Mod(k, np.int64(3)), np.int64(1))),
        n.Where(n.OptionalHasElement(maybe), n.OptionalGetElement(maybe), 0.0),
    ]


def scan_in_every_direction(n, x, k):
    def body(total, ahead, behind):
        y = n.Add(n.Mul(total, behind), ahead)
        return [y, y, n.Sub(ahead, total)]

    ways = {"scan_input_axes": [1, -2], "scan_input_directions": [0, 1]}
    ways |= {"scan_output_axes": [-1, 1], "scan_output_directions": [1, 0]}
    first, graph = n.ReduceMin(x, axes=[1], keepdims=0), subgraph(n, body, *["float32"] * 3)
    return n.Scan(first, x, n.Tanh(x), body=graph, num_scan_inputs=2, count=3, **ways)


def halves(n, x, k):
    def body(total, row):
        y = n.Max(total, row)
        return [y, branches(n, n.Less(k, np.int64(2)), lambda: [n.Neg(y)], lambda: [row])[0]]

    x, graph = n.Cast(x, to=10), subgraph(n, body, "float16", "float16")
    last, every = n.Scan(n.Gather(x, np.int64(0)), x, body=graph, num_scan_inputs=1, count=2)
    return [last, n.ConcatFromSequence(n.SplitToSequence(every, np.int64(4), axis=2), axis=2)]


def reversed_sequences(n, x, k):
    steps = n.Gather(n.Shape(x), np.int64(1))
    lengths = n.Min(
        n.Add(n.Range(np.int64(0), n.Gather(n.Shape(x), np.int64(0)), np.int64(1)), k), steps
    )
    return [n.ReverseSequence(x, lengths, batch_axis=0, time_axis=1)]


def recurrent_layers(n, x, k):
    def layer(kind, x, gates, inputs):
        weights = [n.weights(2, 5 * gates, own) for own in (inputs, 5)]
        flags = {"direction": "bidirectional", "hidden_size": 5, "count": 2}
        return kind(x, *weights, n.weights(2, 10 * gates), **flags)

    every, last = layer(n.LSTM, n.Transpose(x, perm=[1, 0, 2]), 4, 6)
    return [last, *layer(n.GRU, n.ReduceSum(every, ints(1), keepdims=0), 3, 5)]


CASES = [
    *(layers_in_branches, index_that_only_its_branch_may_use, branches_of_two_sizes),
    *(size_that_arises_in_a_branch, branch_on_a_size_of_the_data),
    *(counted_loop, count_at_run_time, loop_with_a_condition, loop_that_breaks, nested),
    *(growing_value, slice_at_the_index, many_slices_at_the_index, loop_over_a_length),
    *(list_that_a_loop_fills, sequences, scan_in_every_direction, halves, reversed_sequences),
    *(list_over_a_length, recurrent_layers, size_that_only_its_branch_may_use),
    *(growing_until_a_condition, shrinking_with_the_data, growing_with_the_data),
    *(list_with_a_first_item, slices_over_a_length),
]


def net_of(build, shape=(2, 4, 6)):
    n = Net()
    x, k = n.input(*shape, name="x"), n.input(name="n", dtype="int64", values=3)
    return n.returning(*build(n, x, k))
