"""Models with sizes that depend on the data, each with seeded inputs to run it on."""

from dataclasses import dataclass, field

import numpy as np

from support.cases.control_flow import loop
from support.nets import Net

INT64 = 7  # in ONNX's numbering
END = 2**63 - 1
CASES = {}


@dataclass
class Case:
    """A model. `integers` has the values to try for each input that is a size or a bound."""

    net: Net
    integers: dict = field(default_factory=dict)
    ranges: dict = field(default_factory=dict)  # by the name of an axis
    size_bound: object = None

    @property
    def _shapes(self):
        return {
            x.name: [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim]
            for x in self.net.graph.input
        }

    @property
    def input_shapes(self):
        shapes = {k: [self.ranges.get(n, n) for n in own] for k, own in self._shapes.items()}
        return shapes if self.ranges else None

    def inputs(self, count=12):
        """Floats of which none, all and then any share are positive."""
        rng = np.random.default_rng(0)
        for run in range(max([count, *map(len, self.integers.values())])):
            lengths = {name: int(rng.choice(own)) for name, own in self.ranges.items()}
            shift, feeds = [-9, 9, *rng.normal(size=run)][run], {}
            for name, shape in self._shapes.items():
                values = rng.normal(shift, size=[lengths.get(n, n) for n in shape])
                if own := self.integers.get(name):
                    values = np.reshape(own[run % len(own)], shape)
                feeds[name] = np.asarray(values).astype(self.net.feeds[name].dtype)
            yield feeds


def case(function):
    CASES[function.__name__] = lambda: function(Net(18))
    return function


def ints(*values):
    return np.array(values, np.int64)


def positive(n, x):
    return n.Greater(x, 0.0)


def picked(n, x, mask):
    """PyTorch's x[mask]."""
    return n.GatherND(x, n.Transpose(n.NonZero(mask)))


def positive_rows(n, x):
    return picked(n, x, positive(n, n.Gather(x, np.int64(0), axis=1)))


def integer(n, name, *shape):
    return n.input(*shape, name=name, dtype="int64")


@case
def non_zero(n):
    shapes = [(70,), (3, 37), (2, 5, 3, 1), (1,), (1, 1)]
    masks = [positive(n, n.input(*shape)) for shape in shapes]
    return Case(n.returning(*map(n.NonZero, masks), n.NonZero(n.Relu(n.input(4, 40)))))


@case
def compress(n):
    x, mask = n.input(6, 9), positive(n, n.input(8))
    along = (n.Compress(x, mask, axis=axis) for axis in (0, -1))
    return Case(n.returning(*along, n.Compress(x, mask), n.Compress(x, np.array([0, 1, 1], bool))))


@case
def layers_on_picked_rows(n):
    rows = positive_rows(n, n.input(20, 8))
    hidden = n.Softmax(n.Relu(n.Add(n.MatMul(rows, n.weights(8, 16)), n.weights(16))))
    return Case(n.returning(hidden, n.MatMul(n.Transpose(rows), hidden), n.Shape(hidden)))


@case
def reductions_of_picked_rows(n):
    rows = positive_rows(n, n.input(20, 3))
    reducers = (n.ReduceSum, n.ReduceMax, n.ReduceMin, n.ReduceProd, n.ReduceL2)
    scanned = n.CumSum(rows, np.int64(0)), n.Softmax(rows, axis=0)
    return Case(n.returning(*(reduce(rows, ints(0)) for reduce in reducers), *scanned))


@case
def moves_of_picked_rows(n):
    rows = positive_rows(n, n.input(12, 4))
    cuts = [(0, 5, 1), (1, END, 1), (0, -1, 1), (-3, END, 1), (END, -END, -1), (1, END, 3)]
    slices = [n.Slice(rows, ints(a), ints(b), ints(0), ints(step)) for a, b, step in cuts]
    columns = [n.Squeeze(x, ints(1)) for x in n.Split(rows, axis=1, num_outputs=4, count=4)]
    reshaped = n.Reshape(rows, ints(-1, 2)), n.Flatten(n.Transpose(rows), axis=0)
    return Case(n.returning(*slices, columns[2], *reshaped, n.Tile(rows, ints(2, 1))))


@case
def joined_lists(n):
    parts = [positive_rows(n, n.input(4 + at, 2)) for at in range(6)]
    joined = n.Concat(*parts, n.weights(1, 2), axis=0)
    return Case(n.returning(positive_rows(n, joined), n.Gather(joined, ints(-1, 0))))


@case
def assignment_by_mask(n):
    x, y = n.input(5, 7), n.input(35)
    places = n.Transpose(n.NonZero(positive(n, x)))
    count = n.Slice(n.Shape(places), ints(0), ints(1))
    from_list = n.ScatterND(x, places, n.Slice(y, ints(0), count))
    # The counts of these two masks are equal, but only a run shows that.
    other = n.Not(n.LessOrEqual(x, 0.0))
    doubled = n.ScatterND(x, places, n.Add(picked(n, x, other), picked(n, x, positive(n, x))))
    return Case(n.returning(from_list, doubled))


@case
def masks_on_ranges(n):
    x = n.input("b", "t", 3)
    mask = positive(n, n.ReduceSum(x, ints(2), keepdims=0))
    flat = n.Compress(x, n.Reshape(positive(n, x), ints(-1)))
    outputs = n.NonZero(mask), n.MatMul(picked(n, x, mask), n.weights(3, 5)), flat
    return Case(n.returning(*outputs), ranges={"b": range(1, 3), "t": range(1, 20)})


@case
def unique_values(n):
    x = n.Floor(n.input(5, 8))
    return Case(n.returning(*n.Unique(x, count=4), *n.Unique(x, count=4, sorted=0)))


@case
def unique_slices(n):
    x = n.Cast(positive(n, n.input(2, 14, 1)), to=INT64)
    return Case(n.returning(*n.Unique(x, count=4, axis=1), *n.Unique(x, count=4, axis=1, sorted=0)))


@case
def unique_of_padded(n):
    x = n.Round(n.input("b", "t"))
    kept = picked(n, x, positive(n, x))
    outputs = *n.Unique(kept, count=4, sorted=0), *n.Unique(n.Sign(x), count=4, axis=1)
    return Case(n.returning(*outputs), ranges={"b": range(1, 4), "t": range(1, 9)})


@case
def ranges_of_numbers(n):
    a, b, step = (integer(n, name) for name in ("a", "b", "step"))
    floats = [n.Mul(n.Cast(x, to=1), 0.75) for x in (a, b, step)]
    outputs = (
        *(n.Range(np.int64(0), b, np.int64(1)), n.Range(b, a, np.int64(-2))),
        *(n.Range(a, b, step), n.Range(*floats), n.Range(a, n.Add(a, np.int64(3)), np.int64(1))),
    )
    integers = {"a": [0, -4, 9, 3], "b": [7, 0, -5, 3, 11], "step": [1, 3, -2]}
    return Case(n.returning(*outputs), integers, size_bound=20)


@case
def slices(n):
    x, i, j = n.input(3, 10), integer(n, "i", 1), integer(n, "j", 1)
    cuts = [(ints(0), j, 1), (i, ints(END), 1), (i, j, 2), (j, i, -1), (i, n.Add(i, ints(4)), 1)]
    cuts.append((i, j, END))
    outputs = [n.Slice(x, a, b, ints(1), ints(step)) for a, b, step in cuts]
    integers = {"i": [0, 3, 8, -2, -6, 12, -30], "j": [10, 4, 0, -1, 99, -11]}
    return Case(n.returning(*outputs), integers)


@case
def window_of_a_table(n):
    x, start = n.input("t", 4), integer(n, "start", 1)
    end = n.Add(start, n.Shape(x, end=1))
    y = n.Add(x, n.Slice(n.weights(40, 4), start, end))
    return Case(n.returning(y), {"start": [0, 5, 31]}, {"t": range(1, 10)})


@case
def slices_of_a_fixed_length(n):
    """What follows them needs that length, or broadcasts it."""
    x, i = n.input(10, 1, 3), integer(n, "i", 1)
    one, four = (n.Slice(x, i, n.Add(i, ints(length))) for length in (1, 4))
    outputs = (
        *(n.Squeeze(one, ints(0)), n.Mul(one, x), n.Mul(four, one), n.Expand(one, ints(5, 2, 3))),
        n.Gemm(n.weights(2, 4), n.Squeeze(four, ints(1))),
        n.Resize(four, "", np.float32([1.5, 1, 1]), mode="linear"),
        n.Conv(n.Transpose(four, perm=[1, 2, 0]), n.weights(2, 3, 3)),
    )
    return Case(n.returning(*outputs), {"i": [0, 3, 6, -7]})


@case
def filled_and_repeated(n):
    x, count = n.input(1, 3), integer(n, "count", 1)
    shape = n.Concat(count, ints(3), axis=0)
    repeated = n.Expand(x, shape), n.Tile(x, n.Concat(count, count, axis=0))
    kept = n.Expand(
        n.input(2, 3), n.Concat(n.Sub(n.Min(count, ints(1)), ints(-1)), ints(1), axis=0)
    )
    outputs = n.ConstantOfShape(shape), *repeated, kept
    return Case(n.returning(*outputs), {"count": [2, 0, 6, 1]}, size_bound=6)


@case
def reshapes(n):
    x, shape, rows = n.input(4, 6), integer(n, "shape", 2), integer(n, "rows", 1)
    outputs = (
        n.Reshape(x, shape),
        n.Reshape(x, n.Concat(rows, ints(-1), axis=0)),
        n.Reshape(x, n.Concat(ints(2), integer(n, "only", 1), axis=0)),
    )
    shapes = [[3, 8], [-1, 2], [0, -1], [24, 1]]
    integers = {"shape": shapes, "rows": [[2], [0], [12]], "only": [[12], [-1]]}
    return Case(n.returning(*outputs), integers, size_bound=24)


@case
def frames_from_durations(n):
    """As in a speech synthesiser: each token lasts for some frames, on which convolutions run."""
    x = n.input(1, 4, "t")
    durations = n.Ceil(n.Mul(n.Sigmoid(n.ReduceMean(x, ints(1))), 3.0))
    total = n.Cast(n.Clip(n.ReduceSum(durations, keepdims=0), 1.0), to=INT64)
    frames = n.Unsqueeze(n.Cast(n.Range(np.int64(0), total, np.int64(1)), to=1), ints(1))
    ends = n.CumSum(durations, np.int64(-1))
    path = n.And(n.Less(frames, ends), n.GreaterOrEqual(frames, n.Sub(ends, durations)))
    y = n.MatMul(x, n.Transpose(n.Cast(path, to=1), perm=[0, 2, 1]))
    y = n.Relu(n.Conv(y, n.weights(8, 4, 3), pads=[1, 1]))
    y = n.ConvTranspose(y, n.weights(8, 2, 4), strides=[2], pads=[1, 1])
    return Case(n.returning(y), ranges={"t": range(1, 17)})


@case
def splits(n):
    """A part may be empty, whether its size follows from a count or is given."""
    x = n.input(9, 3)
    rows = n.Concat(n.weights(1, 3), positive_rows(n, x), axis=0)
    rest = n.Sub(n.Shape(rows, end=1), ints(1))
    ends = n.Split(rows, n.Concat(ints(1), rest, axis=0), count=2)
    given = n.Split(x, integer(n, "sizes", 3), count=3)
    sizes = [[2, 3, 4], [0, 9, 0], [9, 0, 0], [0, 0, 9], [1, 1, 7]]
    return Case(n.returning(*ends, *given), {"sizes": sizes})


@case
def list_that_a_loop_shortens(n):
    """As in a suppression that is written by hand: each iteration keeps some of what is left."""

    def body(i, going, left):
        first, rest = n.Gather(left, np.int64(0)), n.Slice(left, ints(1), ints(END), ints(0))
        left = picked(n, rest, n.Greater(n.Abs(n.Sub(rest, first)), 0.4))
        return [n.Greater(n.Size(left), np.int64(1)), left, first]

    return Case(n.returning(*loop(n, np.int64(40), np.array(True), [n.input(20)], body, 2)))


def list_that_a_loop_extends(n, count):
    x = n.input(5, 3)

    def body(i, going, found):
        rows = positive_rows(n, n.Sub(x, n.Cast(i, to=1)))
        return [going, n.Concat(found, rows, axis=0)]

    (found,) = loop(n, count, np.array(True), [np.zeros((0, 3), np.float32)], body, 1)
    return n.returning(found, n.Softmax(found, axis=0))


@case
def list_that_a_short_loop_extends(n):
    return Case(list_that_a_loop_extends(n, np.int64(3)))


@case
def list_that_any_loop_extends(n):
    net = list_that_a_loop_extends(n, integer(n, "count"))
    return Case(net, {"count": [2, 4, 0, 1, 3]}, size_bound=20)


@case
def padded_or_cropped_to_a_fixed_length(n):
    rows = positive_rows(n, n.input(12, 3))
    missing = n.Sub(ints(8), n.Shape(rows, end=1))
    fixed = n.Pad(rows, n.Concat(ints(0, 0), missing, ints(0), axis=0), 0.5)
    line = n.Unsqueeze(n.Transpose(fixed), ints(0))
    return Case(n.returning(fixed, n.Conv(line, n.weights(4, 3, 3))))


@case
def rows_that_were_flattened(n):
    """With no rows, every column is padding. A sum over the rows, or a longer list, is not."""
    size = n.Unsqueeze(n.Size(positive_rows(n, n.input(13, 16))), ints(0))
    flat = n.Slice(n.input(13 * 16), ints(0), size)
    rows = n.Reshape(n.Sin(flat), ints(-1, 16))
    longer = n.Concat(rows, n.input(2, 16), axis=0)
    return Case(n.returning(n.Cos(n.ReduceSum(rows, ints(0))), n.Cos(longer)))
