"""Small models with open axes, each with the ranges to compile it for.

The axes are called b (batch), t (tokens) and p (past). Each case uses the shape arithmetic that
exporters write, and mixes elements along an open axis in some way that padding could spoil.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto

from support.nets import Net
from tilewright.graph.sizes import value_of

END = 2**63 - 1
CASES = {}


@dataclass(frozen=True)
class RangedCase:
    net: Net
    ranges: dict  # by the name of an axis

    @property
    def axes(self):
        return {
            x.name: [axis.dim_param or axis.dim_value for axis in x.type.tensor_type.shape.dim]
            for x in self.net.graph.input
        }

    @property
    def input_shapes(self):
        return {name: [self.ranges.get(x, x) for x in axes] for name, axes in self.axes.items()}

    def all_inputs(self, seed=0):
        """Yields seeded inputs of every size in the ranges. Integers are 0 or 1."""
        rng = np.random.default_rng(seed)
        for row in itertools.product(*self.ranges.values()):
            lengths, feeds = dict(zip(self.ranges, row, strict=True)), {}
            for name, axes in self.axes.items():
                shape, dtype = [lengths.get(x, x) for x in axes], self.net.feeds[name].dtype
                drawn = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(2, size=shape)
                feeds[name] = drawn.astype(dtype)
            yield feeds


def _lengths(variant, feeds):
    return variant.signature.lengths({name: x.shape for name, x in feeds.items()})


def fitting(variants, feeds):
    """The variants that take some inputs. There must be one."""
    found = [variant for variant in variants if _lengths(variant, feeds) is not None]
    assert found
    return found


def true_outputs(variant, feeds, graph=None, run=None):
    """A variant's outputs without their padding, by default from its NumPy reference.

    The inputs get padding that spoils any result that it reaches.
    """
    graph, lengths, given = graph or variant.graph, _lengths(variant, feeds), {}
    for name, array in feeds.items():
        harmful = np.nan if array.dtype.kind == "f" else 111
        given[name] = np.full(graph.inputs[name].shape, harmful, array.dtype)
        given[name][tuple(map(slice, array.shape))] = array
    given |= {name: ints(value_of(own, lengths)) for name, own in graph.sizes.items()}
    padded = run(given) if run else graph.evaluate(given).values()
    return [
        y[(..., *(slice(value_of(dim, lengths)) for dim in variant.signature.outputs[name]))]
        for name, y in zip(graph.outputs, padded, strict=True)
    ]


def case(opset=18, **ranges):
    def register(build):
        def make():
            net = Net(opset)
            outputs = build(net)
            net.returning(*([outputs] if isinstance(outputs, str) else outputs))
            spans = {axis: range(low, high + 1) for axis, (low, high) in ranges.items()}
            return RangedCase(net, spans)

        CASES[build.__name__] = make

    return register


def ints(*values):
    return np.array(values, np.int64)


def size(n, x, axis):
    return n.Shape(x, start=axis, end=axis + 1)


def count_to(n, stop, start=None):
    return n.Range(n.Squeeze(start) if start else np.int64(0), n.Squeeze(stop), np.int64(1))


def shape(n, *parts):
    return n.Concat(*(ints(x) if isinstance(x, int) else x for x in parts), axis=0)


def heads(n, x, count):
    split = n.Reshape(x, shape(n, size(n, x, 0), size(n, x, 1), count, -1))
    return n.Transpose(split, perm=[0, 2, 1, 3])


def attend(n, q, k, v, bias=None):
    scores = n.Mul(n.MatMul(q, n.Transpose(k, perm=[0, 1, 3, 2])), 0.5)
    mixed = n.MatMul(n.Softmax(n.Add(scores, bias) if bias else scores), v)
    return n.Reshape(n.Transpose(mixed, perm=[0, 2, 1, 3]), ints(0, 0, -1))


@case(b=(1, 3), t=(1, 18))
def encoder(n):
    ids, mask = (n.input("b", "t", dtype="int64") for _ in range(2))
    places = n.Slice(np.arange(40)[None], ints(0), size(n, ids, 1), ints(1))
    x = n.Add(n.Gather(n.weights(2, 16), ids), n.Gather(n.weights(40, 16), places))
    hidden = n.Sub(1.0, n.Cast(n.Unsqueeze(mask, ints(1, 2)), to=TensorProto.FLOAT))
    q, k, v = (heads(n, n.MatMul(x, n.weights(16, 16)), 2) for _ in range(3))
    x = n.Add(x, attend(n, q, k, v, n.Mul(hidden, -20.0)))
    x = n.LayerNormalization(x, n.weights(16), n.weights(16))
    return x, n.ReduceMean(x, ints(1), keepdims=0)


@case(t=(1, 10), p=(0, 6))
def decoder(n):
    x, keys, values = n.input(1, "t", 16), n.input(1, 1, "p", 8), n.input(1, 1, "p", 8)
    past, tokens = size(n, keys, 2), size(n, x, 1)
    total = n.Add(past, tokens)
    x = n.Add(x, n.Slice(n.weights(20, 16), past, total, ints(0)))
    rows = n.Unsqueeze(count_to(n, total, past), ints(1))
    bias = n.Where(n.LessOrEqual(count_to(n, total), rows), 0.0, -1e9)
    new = (heads(n, n.MatMul(x, n.weights(16, 8)), 1) for _ in range(2))
    cache = [n.Concat(old, own, axis=2) for old, own in zip((keys, values), new, strict=True)]
    k, v = (n.Expand(own, shape(n, 1, 2, total, 8)) for own in cache)
    y = attend(n, heads(n, n.MatMul(x, n.weights(16, 16)), 2), k, v, bias)
    return n.Gather(y, np.int64(-1), axis=1), *cache


@case(opset=23, b=(1, 2), t=(1, 9), p=(1, 3))
def attention_operator(n):
    q, k, v = (n.input("b", count, "t", 4) for count in (4, 2, 2))
    past = n.input("b", 2, "p", 4)
    return n.Attention(q, k, v, "", past, n.Neg(past), is_causal=1, count=3)


@case(b=(1, 3), t=(1, 6))
def merged_axes(n):
    x = n.input("b", "t", 4)
    rows = n.Gemm(n.Reshape(x, ints(-1, 4)), n.weights(4, 6), n.weights(6))
    back = n.Reshape(rows, shape(n, size(n, x, 0), size(n, x, 1), 6))
    numbers = n.Cast(count_to(n, size(n, rows, 0)), to=TensorProto.FLOAT)
    numbered = n.Add(rows, n.Unsqueeze(numbers, ints(1)))
    swapped = n.Reshape(x, shape(n, 2, size(n, x, 1), size(n, x, 0), 2))
    return back, numbered, swapped, n.Flatten(x), n.Softmax(rows, axis=0)


@case(b=(1, 3), t=(1, 6))
def reductions(n):
    x = n.input("b", "t", 3)
    kinds = ("Max", "Min", "Prod", "Sum", "Mean", "L2", "LogSumExp")
    return [
        *(getattr(n, f"Reduce{kind}")(x, ints(1)) for kind in kinds),
        n.ReduceMean(x),
        n.ReduceMean(n.Cast(n.Mul(x, 9.0), to=TensorProto.INT64), ints(0, 1)),
        n.ArgMax(x, axis=1),
        n.ArgMin(x, axis=0, select_last_index=1),
        n.LogSoftmax(x, axis=1),
        n.CumSum(x, np.int64(1)),
        n.CumSum(x, np.int64(1), reverse=1, exclusive=1),
        n.Einsum(x, x, equation="btc,btd->bcd"),
        n.InstanceNormalization(n.Transpose(x, perm=[0, 2, 1]), n.weights(3), n.weights(3)),
    ]


@case(t=(1, 20))
def slices(n):
    x = n.input("t", 2)
    bounds = [(-1, END, 1), (1, END, 1), (0, -1, 1), (-3, END, 1), (1, 9, 2), (-1, -END, -1)]
    half = n.Div(size(n, x, 0), ints(2))
    return [
        *(n.Slice(x, ints(a), ints(b), ints(0), ints(step)) for a, b, step in bounds),
        n.Slice(x, half, ints(END), ints(0)),
        n.Gather(x, n.Sub(size(n, x, 0), ints(1))),
        *n.Split(x, axis=1, num_outputs=2, count=2),
    ]


@case(b=(1, 2), t=(1, 5), p=(0, 3))
def joins(n):
    x, other = n.input("b", "t", 2), n.input("b", "p", 2)
    first = n.Expand(n.weights(1, 1, 2), shape(n, size(n, x, 0), 1, 1))
    ones = n.ConstantOfShape(n.Shape(x), value=onnx.numpy_helper.from_array(np.float32([1])))
    return [
        n.Concat(first, x, other, first, axis=1),
        n.Concat(x, ones, axis=0),
        n.Pad(x, ints(0, 1, 0, 0, 2, 0), np.float32(7)),
        n.Tile(x, ints(1, 2, 1)),
        n.Tile(n.weights(1, 2), shape(n, size(n, x, 1), 1)),
        n.Div(x, n.Cast(n.Size(x), to=TensorProto.FLOAT)),
        n.Shape(other),
    ]


@case(b=(1, 3), t=(2, 7))
def indexing(n):
    x, picks = n.input("b", "t"), n.input("b", 3, dtype="int64")
    pairs = n.Concat(n.Mul(picks, ints(0)), n.Neg(picks), axis=1)
    square = n.Mul(n.Unsqueeze(x, ints(1)), n.Unsqueeze(x, ints(2)))
    return [
        n.GatherElements(x, picks, axis=1),
        n.GatherND(x, n.Reshape(n.Gather(pairs, ints(0, 3), axis=1), ints(-1, 2))),
        n.Trilu(square, upper=0),
        *n.TopK(x, ints(2), count=2),
    ]


@case(b=(1, 2), t=(6, 24))
def convolutions_over_time(n):
    x = n.Relu(n.Conv(n.input("b", 3, "t"), n.weights(8, 3, 3), n.weights(8), pads=[1, 1]))
    x = n.Conv(x, n.weights(8, 1, 3), group=8, strides=[2], pads=[2, 1])
    pooled = n.MaxPool(x, kernel_shape=[3], strides=[2], pads=[1, 1])
    spread = n.ConvTranspose(pooled, n.weights(8, 2, 4), strides=[2], pads=[1, 1])
    return spread, n.AveragePool(x, kernel_shape=[2]), n.GlobalAveragePool(x)


@case(t=(4, 9), p=(4, 8))
def image_of_any_size(n):
    x = n.Relu(n.Conv(n.input(1, 8, "t", "p"), n.weights(8, 8, 3, 3), pads=[1] * 4))
    return n.Resize(n.Conv(x, n.weights(4, 8, 3, 3), pads=[1] * 4), "", np.float32([1, 1, 2, 2]))


@case(b=(1, 3), t=(8, 40))
def sizes_that_often_coincide(n):
    """At many lengths, the two pools have the size of each other, or that of the batch."""
    x = n.input("b", 2, "t")
    pooled = n.MaxPool(x, kernel_shape=[8], strides=[8])
    longer = n.MaxPool(x, kernel_shape=[8], strides=[8], pads=[0, 1])
    square = n.Mul(n.Unsqueeze(pooled, ints(2)), n.Unsqueeze(longer, ints(3)))
    doubled = n.Resize(pooled, "", np.float32([1, 1, 2]))
    return doubled, n.Flatten(pooled, axis=2), n.Resize(square, "", np.float32([1, 1, 2, 3]))


@case(b=(1, 2), t=(1, 24))
def truncated_and_padded(n):
    x = n.input("b", "t", 2)
    first, last = (n.Slice(x, ints(a), ints(b), ints(1)) for a, b in ((0, 6), (-4, END)))
    missing = n.Mod(n.Sub(ints(4), n.Mod(size(n, x, 1), ints(4))), ints(4))
    windows = n.Reshape(n.Pad(x, shape(n, 0, 0, 0, 0, missing, 0)), ints(0, -1, 8))
    return n.ReduceMean(first, ints(1)), n.Transpose(last), n.ReduceSum(windows, ints(2))


@case(b=(1, 2), t=(1, 9))
def padded_or_cropped_to_one_length(n):
    x = n.input("b", "t", 16)  # rows so long that a kernel skips them one by one
    y = n.Pad(x, shape(n, 0, 0, 0, 0, n.Sub(ints(6), size(n, x, 1)), 0), np.float32(7))
    return y, n.Conv(n.Transpose(y, perm=[0, 2, 1]), n.weights(4, 16, 3))


@case(p=(0, 20))
def reductions_of_nothing(n):
    x = n.input(2, "p")
    return n.ReduceMean(x, ints(1)), n.ReduceSum(x, ints(1)), n.ReduceMax(x, ints(1))


@case(b=(1, 18))
def batch_of_images(n):
    x = n.Relu(n.Conv(n.input("b", 3, 6, 6), n.weights(8, 3, 3, 3), pads=[1] * 4))
    x = n.Resize(x, "", "", shape(n, size(n, x, 0), 8, 4, 4), mode="linear")
    return n.Gemm(n.Flatten(n.MaxPool(x, kernel_shape=[2, 2])), n.weights(5, 72), transB=1)


@case(b=(1, 18))
def batch_of_sequences(n):
    return n.GRU(n.input(3, "b", 2), n.weights(1, 12, 2), n.weights(1, 12, 4), hidden_size=4)


@case(b=(1, 3), t=(1, 6))
def dynamic_quantisation(n):
    codes, scale, zero = n.DynamicQuantizeLinear(n.input("b", "t", 8), count=3)
    sums = n.MatMulInteger(codes, n.rng.integers(-60, 60, (8, 8)).astype(np.int8), zero)
    return n.Mul(n.Cast(sums, to=TensorProto.FLOAT), scale)


@case(t=(1, 4))
def few_steps_of_a_recurrent_layer(n):
    return n.RNN(n.input("t", 1, 2), n.weights(1, 3, 2), n.weights(1, 3, 3), hidden_size=3)
