"""A batch that the file fixes and `--input-shapes` changes gives each sample its own result."""

import numpy as np
import pytest

import tilewright
from support.lite import Lite
from support.nets import Net, assert_same, onnxruntime_outputs
from tilewright.errors import InputError
from tilewright.graph.frontends.formats import read_model
from tilewright.graph.frontends.load import load_model
from tilewright.graph.rewrites import optimise

i64 = np.int64


def batch_of(n, x):
    return n.Shape(x, end=1)


def resized(n, batch=1, mode="nearest"):
    fine = n.Conv(n.input(batch, 3, 8, 8), n.weights(4, 3, 1, 1))
    coarse = n.Conv(fine, n.weights(4, 4, 1, 1), strides=[2, 2])
    return n.Add(fine, n.Resize(coarse, "", "", i64([batch, 4, 8, 8]), mode=mode))


def picked(n, batch=1):
    """Its gather has the samples' offsets in its indices."""
    return n.GatherElements(n.input(batch, 4), i64([[3, 0]] * batch), axis=1)


def flattened(n, batch=1):
    return n.Softmax(n.Reshape(n.input(batch, 3, 2, 2), i64([batch, -1])))


def attention(n, first, tokens=5):
    """The heads are merged with the batch, whose size is `first` in the reshapes."""
    x = n.MatMul(n.input(1, 5, 8), n.weights(8, 8))
    heads = n.Transpose(n.Reshape(x, i64([first, tokens, 2, 4])), perm=[0, 2, 1, 3])
    q = n.Reshape(heads, i64([2 * first if first > 0 else -1, tokens, 4]))
    y = n.MatMul(n.Softmax(n.MatMul(q, n.Transpose(q, perm=[0, 2, 1]))), q)
    return n.Reshape(y, i64([first, 2, tokens, 4]))


def class_token(n):
    x = n.Concat(n.weights(1, 1, 4), n.input(1, 3, 4), axis=1)
    return n.Gather(n.MatMul(x, n.weights(4, 2)), i64(1), axis=1)


def recurrent(n):
    steps = n.Transpose(n.input(1, 3, 4), perm=[1, 0, 2])
    weights = n.weights(1, 8, 4), n.weights(1, 8, 2)
    y = n.LSTM(steps, *weights, "", "", n.weights(1, 1, 2), hidden_size=2)
    return n.Transpose(n.Squeeze(y, i64([1])), perm=[1, 0, 2])


def without_the_batch_axis(n):
    x = n.Reshape(n.input(1, 3, 4), i64([3, 4]))
    x = n.Pad(n.Slice(x, i64([2]), i64([0]), i64([0]), i64([-1])), i64([1, 0, 0, 0]))
    y = n.MatMul(n.Transpose(x), n.Concat(n.Gather(x, i64([2, 1])), n.weights(1, 4), axis=0))
    return n.Unsqueeze(n.Add(n.ReduceMean(y, axes=[0]), n.weights(2, 4)), i64([0]))


def looked_up(n, own_table):
    indices = n.Reshape(n.input(values=[[2, -1]], dtype="int64"), i64([2]))
    table = n.Reshape(n.input(1, 2, 3), i64([2, 3])) if own_table else n.weights(2, 3)
    return n.Unsqueeze(n.Gather(table, indices, axis=1), i64([0]))


def divided_by_the_batch(n):
    x = n.input(1, 4)
    return n.Div(x, n.Cast(batch_of(n, x), to=1))


def numbered(n):
    x = n.input(1, 4)
    numbers = n.Range(i64(0), n.Squeeze(batch_of(n, x)), i64(1))
    return n.Add(x, n.Unsqueeze(n.Cast(numbers, to=1), i64([1])))


def normalised_as_a_whole(n):
    x = n.input(1, 3, 4)
    return n.Sub(x, n.ReduceMean(x))


def best_two(n):
    return n.TopK(n.input(1, 6), i64([2]), count=2)[0]


def quantised_dynamically(n):
    codes, scale, zero = n.DynamicQuantizeLinear(n.input(1, 3, 4), count=3)
    sums = n.MatMulInteger(codes, np.arange(8, dtype=np.int8).reshape(4, 2), zero)
    return n.Mul(n.Cast(sums, to=1), scale)


ONE_SAMPLE_BUILT_IN = {
    "resize": resized,
    "linear resize": lambda n: resized(n, mode="linear"),
    "softmax of all": flattened,
    "flat output": lambda n: n.Reshape(n.input(1, 3, 2), i64([1, -1])),
    "boxes": lambda n: n.Reshape(n.input(1, 3, 8), i64([1, -1, 4])),
    "no batch in the output": lambda n: n.Softmax(n.Reshape(n.input(1, 3), i64([-1]))),
    "attention": lambda n: attention(n, 1),
    "slice": lambda n: n.Slice(n.input(1, 4), i64([0, 1]), i64([1, 3])),
    "class token": class_token,
    "recurrent state": recurrent,
    "squeezed": without_the_batch_axis,
    "shared table": lambda n: looked_up(n, own_table=False),
    "own table": lambda n: looked_up(n, own_table=True),
    "size as a value": divided_by_the_batch,
    "sample's number": numbered,
    "mean of all": normalised_as_a_whole,
    "scalar": lambda n: n.ReduceMax(n.input(1, 3), keepdims=0),
    "elements": picked,
    "top k": best_two,
    "dynamic quantisation": quantised_dynamically,
}


def samples(n, count):
    """Feeds for `count` samples that all differ."""

    def drawn(x):
        shape = (count, *x.shape[1:])
        values = n.rng.normal(size=shape) if x.dtype.kind == "f" else n.rng.integers(-3, 3, shape)
        return values.astype(x.dtype)

    return {name: drawn(x) for name, x in n.feeds.items()}


def each_alone(n, feeds, count):
    """ONNX Runtime's first output for each sample, with the file's batch filled by that sample."""
    model, results = n.proto().SerializeToString(), []
    batch = len(n.feeds["x0"])
    for i in range(count):
        own = {name: x[[i % len(x)] * batch] for name, x in feeds.items()}
        y = onnxruntime_outputs(model, own)[0]
        results.append(y[:1] if y.shape[:1] == (batch,) else y[None])
    return [np.concatenate(results)]


def shapes_of(feeds):
    return {name: x.shape for name, x in feeds.items()}


def evaluated(n, feeds, folder):
    graph = load_model(n.save(folder / "net.onnx"), shapes_of(feeds)).graph
    return list(graph.evaluate(feeds).values())


@pytest.mark.parametrize("build", ONE_SAMPLE_BUILT_IN.values(), ids=ONE_SAMPLE_BUILT_IN)
@pytest.mark.quick_sample(7)
def test_each_sample_gets_the_result_that_it_gets_alone(build, tmp_path):
    n = Net()
    n.returning(build(n))
    for count in (2, 3, 4):
        feeds = samples(n, count)
        expected = each_alone(n, feeds, count)
        assert_same(evaluated(n, feeds, tmp_path), expected)
    flags = {"input_shapes": shapes_of(feeds), "threads": 1}
    library = tilewright.compile(tmp_path / "net.onnx", tmp_path / "net.so", **flags).library
    with tilewright.load(library) as loaded:
        assert_same(list(loaded.run(feeds).values()), expected)


@pytest.mark.parametrize("build", [resized, flattened, picked])
@pytest.mark.parametrize("count", [1, 3, 4])
def test_a_file_with_a_batch_of_two(build, count, tmp_path):
    n = Net()
    n.returning(build(n, batch=2))
    feeds = samples(n, count)
    assert_same(evaluated(n, feeds, tmp_path), each_alone(n, feeds, count))


def test_a_tflite_file_with_the_batch_in_a_reshape(tmp_path):
    m = Lite()
    m.returning(m.SOFTMAX(m.RESHAPE(m.input(1, 2, 3), np.int32([1, -1])), beta=1.0))
    batch, expected = np.random.default_rng(0).normal(size=(3, 2, 3)).astype(np.float32), []
    for sample in batch:
        m.feeds["t0"] = sample[None]
        expected += m.expected()
    m.feeds["t0"] = batch
    assert_same(m.compiled(tmp_path, input_shapes="t0:[3,2,3]"), [np.concatenate(expected)])


def test_an_input_that_is_not_raised_is_shared_by_all_samples(tmp_path):
    n = Net()
    n.returning(n.Softmax(n.Concat(flattened(n), n.input(1, 2), axis=1)))
    feeds = {**samples(n, 3), "x1": n.feeds["x1"]}
    assert_same(evaluated(n, feeds, tmp_path), each_alone(n, feeds, 3))


def test_an_index_out_of_range_does_not_reach_another_sample(tmp_path):
    n = Net()
    n.returning(looked_up(n, own_table=True))
    feeds = {**samples(n, 2), "x0": i64([[0, 3], [0, 0]])}
    flags = {"input_shapes": shapes_of(feeds)}
    library = tilewright.compile(n.save(tmp_path / "n.onnx"), tmp_path / "n.so", **flags).library
    with tilewright.load(library) as loaded, pytest.raises(InputError, match="index"):
        loaded.run(feeds)


def expanded_token(n):
    x = n.input(1, 3, 4)
    token = n.Expand(n.weights(1, 1, 4), n.Concat(batch_of(n, x), i64([1, 4]), axis=0))
    return n.MatMul(n.Concat(token, x, axis=1), n.weights(4, 2))


def tokens_first(n):
    x = n.Reshape(n.Transpose(n.input(1, 3, 4), perm=[1, 0, 2]), i64([-1, 4]))
    return n.Reshape(n.Gemm(x, n.weights(4, 2)), i64([3, -1, 2]))


def time_major(n, steps=3):
    weights = n.weights(1, 2, 4), n.weights(1, 2, 2)
    return n.RNN(n.input(steps, 1, 4), *weights, hidden_size=2, output="steps")


def with_state(n):
    x, weights = (
        n.Transpose(n.input(1, 3, 4), perm=[1, 0, 2]),
        (n.weights(1, 2, 4), n.weights(1, 2, 2)),
    )
    return n.RNN(x, *weights, "", "", n.input(1, 1, 2), hidden_size=2, count=2)[1]


def similarities(n):
    return n.Gemm(n.input(1, 4), n.input(1, 4), transB=1, output="pairs")


def squeezed_head(n):
    return n.Relu(n.Add(n.MatMul(n.Squeeze(n.input(1, 4, 1)), n.weights(4, 3)), n.weights(3)))


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (lambda n: attention(n, -1), "x0:[4,5,8]"),
        (expanded_token, "x0:[4,3,4]"),
        (tokens_first, "x0:[4,3,4]"),
        (squeezed_head, "x0:[4,4,1]"),
        (with_state, "x0:[4,3,4] x1:[1,4,2]"),
        (similarities, "x0:[4,4] x1:[3,4]"),
        (time_major, "x0:[3,4,4]"),
        (time_major, "x0:[7,1,4]"),
        (lambda n: n.MatMul(n.input(8, 4), n.weights(4, 2)), "x0:[5,4]"),
        (lambda n: n.Softmax(n.input(8)), "x0:[5]"),
        (lambda n: n.Softmax(n.input("batch", 3), axis=0), "x0:[4,3]"),
    ],
)
def test_a_graph_that_is_right_at_the_new_size_keeps_its_tasks(build, shapes, tmp_path):
    n = Net()
    path = n.returning(build(n)).save(tmp_path / "net.onnx")
    graph = load_model(path, shapes).graph
    plain = read_model(path).graph({name: x.shape for name, x in graph.inputs.items()})
    assert [(x.task.title, x.task.inputs, x.shape) for x in optimise(graph).nodes if x.inputs] == [
        (x.task.title, x.task.inputs, x.shape) for x in optimise(plain).nodes if x.inputs
    ]


def flat_steps(n):
    return n.Softmax(n.Reshape(n.input(3, 1, 4), i64([3, 1, -1])), output="all")


def picked_differently(n):
    return n.GatherElements(n.input(2, 3), i64([[0], [1]]), axis=1, output="pick")


def weights_as_input(n):
    y = n.Conv(n.input(1, 2, 4, 4), n.input(1, 2, 1, 1), output="filter")
    return n.Reshape(y, i64([1, -1]))


@pytest.mark.parametrize(
    ("build", "shapes", "node"),
    [
        (lambda n: n.Softmax(n.input(1, 3), axis=0), "x0:[4,3]", "softmax0"),
        (lambda n: n.CumSum(n.input(1, 3), i64(0)), "x0:[4,3]", "cumsum0"),
        (lambda n: n.Concat(n.weights(1, 3), n.input(1, 3), axis=0), "x0:[4,3]", "concat0"),
        (lambda n: n.Pad(n.input(1, 3), i64([1, 0, 0, 0])), "x0:[4,3]", "pad0"),
        (lambda n: n.Gemm(*[n.input(1, 3)] * 2, transA=1), "x0:[4,3]", "gemm0"),
        (lambda n: n.Slice(n.input(1, 3), i64([-1]), i64([99])), "x0:[4,3]", "slice0"),
        (lambda n: n.Gather(n.input(2, 3), i64([1, 0])), "x0:[4,3]", "gather0"),
        (picked_differently, "x0:[4,3]", "pick"),
        (lambda n: n.Mul(n.input(2, 3), n.weights(2, 1)), "x0:[1,3]", "mul0"),
        (lambda n: n.Reshape(n.input(1, 6), i64([2, 1, 3])), "x0:[4,6]", "reshape0"),
        (lambda n: time_major(n, steps=1), "x0:[4,1,4]", "steps"),
        (flat_steps, "x0:[3,4,4]", "all"),
        (lambda n: n.Softmax(n.input(3, 1)), "x0:[3,4]", "softmax0"),
        (weights_as_input, "x0:[4,2,4,4] x1:[4,2,1,1]", "filter"),
        (lambda n: n.Concat(n.input(1, 3), n.input(1, 3), axis=0), "x0:[4,3] x1:[2,3]", "concat0"),
    ],
)
def test_a_model_that_would_mix_its_samples_is_refused_at_the_node(build, shapes, node, tmp_path):
    n = Net()
    path = n.returning(build(n)).save(tmp_path / "net.onnx")
    with pytest.raises(InputError, match=f"cannot become .* node '{node}'.* export the model"):
        load_model(path, shapes)


def last_state(n, x, *states):
    weights = n.weights(1, 6, 3), n.weights(1, 6, 2)
    return n.GRU(x, *weights, "", "", *states, hidden_size=2, count=2)[1]


def centred(n, x):
    return n.Sub(x, n.ReduceMean(x, output="mean"))


AROUND_A_RECURRENT_LAYER = {
    "mean": lambda n, x: last_state(n, centred(n, x)),
    "all": lambda n, x: n.Softmax(n.Reshape(last_state(n, x), i64([1, -1])), output="all"),
    "first": lambda n, x: n.Gather(last_state(n, x), i64(0), axis=1, output="first"),
    "gru0": lambda n, x: last_state(n, x, np.zeros((1, 1, 2), np.float32)),
}


def assert_refused(n, y, shapes, node, folder):
    path = n.returning(y).save(folder / "net.onnx")
    with pytest.raises(InputError, match=f"cannot become .* node '{node}'.* export the model"):
        load_model(path, shapes)


@pytest.mark.parametrize("node", AROUND_A_RECURRENT_LAYER)
@pytest.mark.parametrize(("in_file", "steps"), [("T", 7), ("T", 1), (7, 7), (1, 1), (5, 7)])
def test_a_batch_on_the_second_axis_is_checked_for_any_steps(node, in_file, steps, tmp_path):
    n = Net()
    y = AROUND_A_RECURRENT_LAYER[node](n, n.input(in_file, 1, 3))
    assert_refused(n, y, f"x0:[{steps},3,3]", node, tmp_path)


@pytest.mark.parametrize(
    "tail",
    [
        lambda n, h: n.Reshape(h, i64([2, -1]), output="tail"),
        lambda n, h: n.Slice(h, i64([0, 0, 0]), i64([1, 2, 1]), output="tail"),
    ],
)
def test_a_batch_of_two_on_the_second_axis_is_checked(tail, tmp_path):
    n = Net()
    assert_refused(n, tail(n, last_state(n, n.input(5, 2, 3))), "x0:[5,4,3]", "tail", tmp_path)


@pytest.mark.parametrize(
    "layer",
    [
        lambda n, x: n.Conv(x, n.weights(2, 1, 3)),
        lambda n, x: n.MaxPool(x, kernel_shape=[2]),
        lambda n, x: n.BatchNormalization(x, *[np.ones(1, np.float32)] * 4),
    ],
)
def test_a_layer_shows_that_mono_waveforms_are_a_batch_and_not_steps(layer, tmp_path):
    n = Net()
    assert_refused(n, layer(n, centred(n, n.input(2, 1, 8))), "x0:[4,1,8]", "mean", tmp_path)


@pytest.mark.parametrize(("steps", "batch"), [(1, 1), (5, 1), (5, 2)])
@pytest.mark.parametrize("count", [1, 3])
def test_each_sequence_gets_the_state_that_it_gets_alone(steps, batch, count, tmp_path):
    n = Net()
    n.returning(last_state(n, n.input(steps, batch, 3), n.input(1, batch, 2)))
    shapes = {"x0": (steps, count, 3), "x1": (1, count, 2)}
    feeds = {name: n.rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    model, alone = n.proto().SerializeToString(), []
    for i in range(count):
        own = {name: x[:, [i] * batch] for name, x in feeds.items()}
        alone.append(onnxruntime_outputs(model, own)[0][:, :1])
    assert_same(evaluated(n, feeds, tmp_path), [np.concatenate(alone, axis=1)])


def mean_of_frames(n):
    frames = n.Reshape(n.input(1, 4, 2, 5), i64([-1, 2, 5]))
    return n.ReduceMean(n.Conv(frames, n.weights(3, 2, 3)), axes=[0])


def masked_steps(n):
    x, mask = n.input(5, 2, 3), n.Softmax(n.input(5, 2), axis=0)
    return last_state(n, n.Mul(x, n.Unsqueeze(mask, i64([2]))))


def normalised_steps(n):
    rows = n.Reshape(n.input(5, 1, 3), i64([-1, 3]))
    return n.Softmax(n.BatchNormalization(rows, *[np.ones(3, np.float32)] * 4), axis=0)


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (mean_of_frames, {"x0": (1, 6, 2, 5)}),
        (masked_steps, {"x0": (7, 2, 3), "x1": (7, 2)}),
        (normalised_steps, {"x0": (7, 1, 3)}),
        (lambda n: last_state(n, centred(n, n.input(5, 2, 3))), {"x0": (7, 2, 3)}),
    ],
)
def test_steps_and_frames_change_without_a_check(build, shapes, tmp_path):
    n = Net()
    n.returning(build(n))
    feeds = {name: n.rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    model = n.proto()
    for spec in model.graph.input:
        spec.type.tensor_type.ClearField("shape")
    expected = onnxruntime_outputs(model.SerializeToString(), feeds)
    assert_same(evaluated(n, feeds, tmp_path), expected)
