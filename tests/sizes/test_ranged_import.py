"""Importing with ranges: the padded graphs' reference results, and what is refused."""

import numpy as np
import pytest

from support.cases.ranges import CASES, END, fitting, ints, shape, size, true_outputs
from support.lite import SAME, Lite
from support.nets import Net, assert_same, onnxruntime_outputs
from tilewright.errors import InputError
from tilewright.graph.frontends.common.input_shapes import parse_shape_sets
from tilewright.graph.frontends.load import load_model, load_variants
from tilewright.graph.sizes import Size, Symbol, exact_quotient, larger, smaller, value_of


@pytest.mark.parametrize("name", CASES)
def test_every_variant_gives_the_unpadded_results_for_all_of_its_sizes(name, tmp_path):
    case = CASES[name]()
    variants = load_variants(case.net.save(tmp_path / "net.onnx"), case.input_shapes)
    content = case.net.proto().SerializeToString()
    for feeds in case.all_inputs():
        expected = onnxruntime_outputs(content, feeds)
        for variant in fitting(variants, feeds):
            assert_same(true_outputs(variant, feeds), expected)


def test_arithmetic_on_sizes_agrees_with_that_on_numbers():
    a, b = Size.of(Symbol("a", 0, 9)), Size.of(Symbol("b", 1, 5))
    formulas = [
        lambda a, b: (a + b) * (a - 2) * 3,
        lambda a, b: (3 * a - 7) // 2 + (a * b + 1) // 4,
        lambda a, b: smaller(a, 2 * b) - larger(4 - a, b // 2),
        lambda a, b: exact_quotient((a + b) * b * 6, 2 * b),
    ]
    for formula in formulas:
        for x, y in np.ndindex(10, 5):
            assert value_of(formula(a, b), {"a": x, "b": y + 1}) == formula(x, y + 1)
    assert (a + b - a, smaller(a, 9), exact_quotient(a + 1, b)) == (b, a, None)


def test_naming_an_input_again_starts_another_set():
    sets = parse_shape_sets(["a:[1, 2 .. 5]", "b:[0]", {"a": [range(1, 4), "3..3"]}])
    assert sets == [{"a": (1, range(2, 6)), "b": (0,)}, {"a": (range(1, 4), 3)}]


@pytest.mark.parametrize("text", ["a:[5..2]", "a:[1..]", "a:[..4]", "a:[-1..4]", "a:[1..2..3]"])
def test_a_malformed_range_is_refused(text):
    with pytest.raises(InputError, match="ranges from a smaller to a larger one"):
        parse_shape_sets(text)


REFUSED = {
    "fixed reshape": (lambda n, x: n.Reshape(x, ints(8, 20), output="culprit"), "length of 1"),
    "windows": (lambda n, x: n.Reshape(x, ints(1, -1, 16), output="culprit"), "length of 1"),
    "fixed weights": (lambda n, x: n.MatMul(x, n.weights(40, 3), output="culprit"), "length of 1"),
    "short table": (
        lambda n, x: n.Add(
            x, n.Slice(n.weights(30), ints(0), size(n, x, 2), ints(0)), output="culprit"
        ),
        "length of 31",
    ),
    "reflection": (
        lambda n, x: n.Pad(x, ints(0, 0, 0, 0, 0, 1), mode="reflect", output="culprit"),
        "length of 1",
    ),
    "strided same padding": (
        lambda n, x: n.Conv(
            x, n.weights(2, 4, 3), strides=[2], auto_pad="SAME_UPPER", output="culprit"
        ),
        "padding",
    ),
    "squeeze of any axis": (lambda n, x: n.Squeeze(x, output="culprit"), "another kind of shape"),
    "too few to take": (
        lambda n, x: n.TopK(x, ints(3), output="culprit", count=2)[0],
        "cannot take 3",
    ),
    "bound of either sign": (
        lambda n, x: n.Slice(
            x, n.Sub(size(n, x, 2), ints(9)), ints(END), ints(2), output="culprit"
        ),
        "counts from the end",
    ),
    "resize to one size": (
        lambda n, x: n.Resize(x, "", "", shape(n, 1, 4, 8), output="culprit"),
        "",
    ),
}
LEAST_STARTS = {
    "reflection": 2,
    "squeeze of any axis": 2,
    "too few to take": 3,
    "bound of either sign": 9,
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_axis_that_cannot_have_a_range_is_refused_with_the_node_and_a_remedy(name, tmp_path):
    (build, cause), net = REFUSED[name], Net(18)
    path = net.returning(build(net, net.input(1, 4, "t"))).save(tmp_path / "net.onnx")
    with pytest.raises(InputError) as refusal:
        load_variants(path, "x0:[1,4,1..40]")
    remedy = f"range {LEAST_STARTS[name]}..40" if name in LEAST_STARTS else "repeat --input-shapes"
    for part in ("'culprit'", "the axis 't' cannot have a range", cause, remedy):
        assert part in str(refusal.value)


@pytest.mark.parametrize(("layers", "least"), [(1, 10), (2, 20), (3, 40), (4, 80)])
def test_a_range_that_starts_too_low_is_refused_with_the_least_start(layers, least, tmp_path):
    net = Net(18)
    y = net.input("b", 4, "t")
    for taps, stride in [(10, 5), (3, 2), (3, 2), (3, 2)][:layers]:
        y = net.Conv(y, net.weights(4, 4, taps), strides=[stride])
    path = net.returning(y).save(tmp_path / "net.onnx")
    for start in (1, least - 1):
        with pytest.raises(InputError, match=rf"'t' to be at least {least}, .* {least}\.\.120 in"):
            load_variants(path, f"x0:[1..2,4,{start}..120]")
    assert load_variants(path, f"x0:[1..2,4,{least}..120]")


def test_axes_that_must_be_equal_share_one_range(tmp_path):
    net = Net()
    path = net.returning(net.Add(net.input(None, 2), net.input("n", 2))).save(tmp_path / "net.onnx")
    variants = load_variants(path, "x0:[1..40,2] x1:[1..30,2]")
    taken = {
        sizes: any(
            v.signature.lengths({"x0": (sizes[0], 2), "x1": (sizes[1], 2)}) is not None
            for v in variants
        )
        for sizes in [(1, 1), (30, 30), (31, 31), (3, 4)]
    }
    assert taken == {(1, 1): True, (30, 30): True, (31, 31): False, (3, 4): False}


def test_a_batch_that_the_file_fixes_keeps_its_samples_apart(tmp_path):
    net = Net()
    y = net.Softmax(net.Reshape(net.input(1, 2, 3), ints(1, -1)))
    widest = load_variants(net.returning(y).save(tmp_path / "net.onnx"), "x0:[1..40,2,3]")[-1]
    x = net.rng.normal(size=(5, 2, 3)).astype(np.float32)
    powers = np.exp(x.reshape(5, 6))
    assert_same(true_outputs(widest, {"x0": x}), [powers / powers.sum(axis=1, keepdims=True)])


@pytest.mark.parametrize(
    ("shapes", "state", "message"),
    [
        ("0..5", "old", "Write one input and one output"),
        ("0..5", "o*=new", "as many \\*"),
        ("0..5", "new=old", "No input matches 'new'"),
        ("0..5", "old=neu", "no output. Did you mean 'new'"),
        ("0..5", ["old=new", "old=sum"], "both 'new' and 'sum'"),
        ("0..5", ["old=new", "x=new"], "several inputs"),
        ("0..5", "old=sum", "cannot be the next value"),
        ("3", "old=new", "give that axis a range"),
    ],
)
def test_state_that_does_not_fit_is_refused(shapes, state, message, tmp_path):
    net = Net()
    joined = net.Concat(
        net.input("p", 2, name="old"), net.input(1, 2, name="x"), axis=0, output="new"
    )
    net.returning(joined, net.ReduceSum(joined, keepdims=0, output="sum"))
    with pytest.raises(InputError, match=message):
        load_variants(net.save(tmp_path / "net.onnx"), f"old:[{shapes},2]", state)


def test_a_keras_model_takes_a_range_of_batches(keras_files):
    path = keras_files / "keras3/images.keras"
    feeds = dict(np.load(path.with_suffix(".inputs.npz")))
    variants = load_variants(path, {name: ["1..40", *x.shape[1:]] for name, x in feeds.items()})
    assert_same(
        true_outputs(variants[-1], feeds),
        list(np.load(path.with_suffix(".expected.npz")).values()),
    )


def convolved_sequence(folder, stride):
    m = Lite()
    options = {"padding": SAME, "stride_h": 1, "stride_w": stride}
    options |= {"dilation_h_factor": 1, "dilation_w_factor": 1}
    y = m.CONV_2D(m.input(1, 1, 8, 3), m.constant(4, 1, 4, 3), m.constant(4), **options)
    return m.returning(y).save(folder / "net.tflite")


def test_a_tflite_model_takes_a_range_of_lengths(tmp_path):
    path = convolved_sequence(tmp_path, stride=1)
    widest = load_variants(path, "t0:[1,1,1..40,3]")[-1]
    for length in (1, 2, 17):
        feeds = {"t0": np.random.default_rng(0).normal(size=(1, 1, length, 3)).astype(np.float32)}
        fixed = load_model(path, {"t0": feeds["t0"].shape}).graph
        assert_same(true_outputs(widest, feeds), list(fixed.evaluate(feeds).values()))


def test_a_tflite_window_whose_padding_depends_on_the_length_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"'t0\[2\]' cannot have a range"):
        load_variants(convolved_sequence(tmp_path, stride=3), "t0:[1,1,1..40,3]")


def test_sets_that_grow_a_state_by_different_amounts_give_it_one_capacity(tmp_path):
    net = Net()
    net.Concat(net.input("p", 2, name="old"), net.input("t", 2, name="x"), axis=0, output="new")
    path = net.returning("new").save(tmp_path / "net.onnx")
    sets = ["x:[1,2] old:[0..12,2]", "x:[4,2] old:[0..12,2]"]
    variants = load_variants(path, sets, "old=new")
    shapes = [x.shape for v in variants for x in (v.graph.inputs["old"], v.graph.outputs["new"])]
    assert shapes == [(16, 2)] * 4
