"""`--start-at` and `--stop-at`, and the refusals that say where to cut."""

import json
import re
import shlex
import zipfile

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilewright
from support.lite import Lite
from support.nets import Net, assert_same
from tilewright.compiler.workload import Workload
from tilewright.errors import InputError
from tilewright.graph.frontends.common.import_options import parse_options
from tilewright.graph.frontends.load import load_model, load_variants

UNKNOWN = {"domain": "example"}


def part(path, input_shapes=None, **cut):
    return load_model(path, input_shapes, parse_options(**cut)).graph


def refusal(path, input_shapes=None, state=None, **cut):
    with pytest.raises(InputError) as refused:
        load_variants(path, input_shapes, state, parse_options(**cut))
    return str(refused.value)


def offered(message):
    """The flags of each cut that a refusal offers."""
    return [shlex.split(line) for line in re.findall(r"(?m)^  (--.*)$", message)]


def classifier(first="Abs", last="Neg", batch=2):
    """Three layers of 24, 120 and 40 multiply-adds for each sample, between two further nodes."""
    n = Net()
    domains = [UNKNOWN if name == "Mystery" else {} for name in (first, last)]
    x = n.input(batch, 2, name="x")
    x = getattr(n, first)(x, output="pre:0", **domains[0])
    hidden = n.Relu(n.MatMul(x, n.weights(2, 12)), output="hidden")
    left, right = n.Split(n.MatMul(hidden, n.weights(12, 10)), axis=1, count=2, output="half")
    scores = n.MatMul(n.Concat(right, left, axis=1), n.weights(10, 4), output="the scores")
    return n.returning(getattr(n, last)(scores, output="y", **domains[1]))


def values_in(net, *names):
    """What ONNX Runtime computes for some tensors of a model."""
    del net.graph.output[:]
    return dict(zip(names, net.returning(*names).expected(), strict=True))


@pytest.mark.parametrize(
    ("start_at", "stop_at", "inputs"),
    [
        (None, "hidden, the scores", ["x"]),
        ("hidden", None, ["hidden"]),
        ("hidden", "half_1", ["hidden"]),
        ("half", None, ["x", "half"]),
        (["half", "half_1"], "the scores", ["half", "half_1"]),
    ],
)
def test_an_onnx_model_is_cut_at_its_tensors(start_at, stop_at, inputs, tmp_path):
    net = classifier()
    graph = part(net.save(tmp_path / "net.onnx"), start_at=start_at, stop_at=stop_at)
    outputs = list(parse_options(stop_at=stop_at or "y").stop_at)
    assert (list(graph.inputs), list(graph.outputs)) == (inputs, outputs)
    values = values_in(net, "hidden", "half", "half_1", "the scores", "y") | net.feeds
    results = graph.evaluate({name: values[name] for name in inputs})
    assert_same(results.values(), [values[name] for name in outputs])


def test_a_node_that_is_kept_does_not_replace_a_tensor_to_start_at(tmp_path):
    n = Net()
    left, right = n.Split(n.input(4, name="x"), count=2, output="half")
    graph = part(n.returning(n.Add(left, right)).save(tmp_path / "net.onnx"), start_at="half")
    (y,) = graph.evaluate({"x": np.float32([1, 2, 3, 4]), "half": np.float32([10, 20])}).values()
    assert y.tolist() == [13, 24]


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (None, "[1, 12]"),
        ("x:[5,2]", "[5, 12]"),
        ("hidden:[3,12]", "[3, 12]"),
        ("x:[2..6,2]", "[6, 12]"),
    ],
)
def test_a_new_input_follows_the_shapes_of_the_old_ones(shapes, expected, tmp_path):
    path = classifier(batch="batch").save(tmp_path / "net.onnx")
    model = load_variants(path, shapes, options=parse_options("hidden"))[-1]
    assert str(list(model.graph.inputs["hidden"].shape)) == expected
    assert (model.signature is not None) == (".." in (shapes or ""))


@pytest.mark.slow
def test_a_cut_with_ranges_is_verified_and_compare_says_what_it_needs(tmp_path):
    path = classifier(batch="batch").save(tmp_path / "net.onnx")
    flags = {"start_at": "hidden", "stop_at": "half", "input_shapes": "hidden:[1..3,12]"}
    result = tilewright.compile(path, tmp_path / "net.so", verify=True, **flags)
    assert result.verified
    with pytest.raises(InputError, match="needs a file that is cut at the same tensors"):
        tilewright.compare(path, result.library)


def test_a_type_that_the_file_lacks_is_that_which_its_reader_needs(tmp_path):
    n = Net()
    ids = n.Tokenise(n.input(3, dtype="uint8"), output="ids", **UNKNOWN)
    path = n.returning(n.Gather(n.weights(5, 2), ids)).save(tmp_path / "net.onnx")
    assert '--input-shapes "ids:[...]"' in refusal(path, start_at="ids")
    model = load_model(path, "ids:[4]", parse_options("ids"))
    assert model.graph.inputs["ids"].dtype == "int64"
    assert "does not give the type of 'ids'; using int64" in model.notices[0]


@pytest.mark.parametrize(
    ("cut", "words"),
    [
        ({"stop_at": "hiden"}, "no tensor 'hiden' for --stop-at. Did you mean 'hidden'?"),
        ({"start_at": "first"}, "the name of a node, or of one inside it. Cut at 'pre:0'"),
        ({"start_at": "half", "stop_at": "hidden"}, "no output of the cut model depends on 'half'"),
        ({"stop_at": " , "}, "--stop-at takes the names of tensors"),
    ],
)
def test_a_name_that_does_not_suit_is_refused(cut, words, tmp_path):
    net = classifier()
    net.graph.node[0].name = "first"
    assert words in refusal(net.save(tmp_path / "net.onnx"), **cut)


@pytest.mark.parametrize(
    "given", [{"size_bound": x} for x in (0, "a=b", "=3", [1, 2], True)] + [{"loop_limit": -1}]
)
def test_a_bound_must_be_one_positive_number(given):
    with pytest.raises(InputError, match=r"--size-bound|--loop-limit"):
        parse_options(**given)


def test_only_options_that_differ_from_their_defaults_change_a_model_in_a_log(tmp_path):
    path = classifier().save(tmp_path / "net.onnx")
    given = [{}, {"loop_limit": 100_000}, {"loop_limit": 9}, {"size_bound": 9}, {"stop_at": "half"}]
    ids = [Workload.of(load_model(path, None, parse_options(**own))).model_id for own in given]
    assert ids[0] == ids[1]
    assert len(set(ids)) == len(ids) - 1


@pytest.mark.parametrize(
    ("first", "last", "flags", "work"),
    [
        ("Abs", "Mystery", ["--stop-at", "the scores"], "100% .* lie before"),
        ("Mystery", "Neg", ["--start-at", "pre:0"], "100% .* lie after"),
        ("Mystery", "Mystery", ["--start-at", "pre:0", "--stop-at", "the scores"], "lie between"),
    ],
)
@pytest.mark.quick_sample(1)
def test_the_flags_of_a_refusal_can_be_pasted(first, last, flags, work, cli, tmp_path):
    net = classifier(first, last)
    net.graph.value_info.append(helper.make_tensor_value_info("pre:0", TensorProto.FLOAT, [2, 2]))
    command = ["compile", net.save(tmp_path / "net.onnx"), "-o", tmp_path / "net.so"]
    refused = cli(*command)
    assert refused.code == 2
    assert offered(refused.err) == [flags]
    assert re.search(work, refused.err)
    assert cli(*command, *flags).code == 0
    values = values_in(twin := classifier(), "pre:0", "the scores", "y") | twin.feeds
    with tilewright.load(tmp_path / "net.so") as model:
        results = model.run({x.name: values[x.name] for x in model.inputs})
    assert_same(results.values(), [values[name] for name in results])


def _with_a_node_inside(tmp_path, op_type, **attributes):
    net = classifier()
    net.graph.node[2].CopyFrom(
        helper.make_node(op_type, net.graph.node[2].input, ["hidden"], **attributes)
    )
    return net.save(tmp_path / "net.onnx")


def test_a_node_in_the_middle_gives_two_cuts_with_their_shares(tmp_path):
    message = refusal(_with_a_node_inside(tmp_path, "LpNormalization", p=3))
    assert offered(message) == [["--stop-at", "matmul1"], ["--start-at", "hidden"]]
    assert re.findall(r"(\d+)% of the multiply-adds", message) == ["13", "87"]


def test_layers_are_counted_where_sizes_are_unknown(tmp_path):
    message = refusal(_with_a_node_inside(tmp_path, "Mystery", **UNKNOWN))
    assert "By count, 1 of the 3 convolutions and matrix products lie before" in message
    assert "add --input-shapes 'hidden:[...]'" in message


def test_an_open_first_axis_of_a_new_input_is_not_taken_for_a_batch(tmp_path):
    n = Net()
    found = n.Mystery(n.input(4), output="found", **UNKNOWN)
    n.graph.value_info.append(helper.make_tensor_value_info(found, TensorProto.FLOAT, ["hits", 4]))
    path = n.returning(n.Neg(found)).save(tmp_path / "net.onnx")
    assert '--input-shapes "found:[?,4]"' in refusal(path, start_at=found)


def test_a_cut_behind_a_node_repeats_no_layer_before_it(tmp_path):
    n = Net()
    x = n.MatMul(n.input(2, 4), n.weights(4, 4), output="residual")
    y = n.Add(n.LpNormalization(x, p=3, output="normed"), x)
    path = n.returning(n.MatMul(y, n.weights(4, 4))).save(tmp_path / "net.onnx")
    assert offered(refusal(path))[1] == ["--start-at", "residual,normed"]


def test_an_input_that_is_cut_off_still_gives_its_sizes_to_others(tmp_path):
    n = Net()
    x, mask = (n.input("batch", "tokens", name=name) for name in ("x", "mask"))
    path = n.returning(n.Mul(n.Neg(x, output="start"), mask)).save(tmp_path / "net.onnx")
    graph = part(path, "x:[2,7]", start_at="start")
    assert {name: x.shape for name, x in graph.inputs.items()} == {"mask": (2, 7), "start": (2, 7)}


def test_a_cut_moves_past_what_only_its_import_shows(tmp_path):
    """The strings come from the refused node, and cannot be an input either."""
    n = Net(opset=20)
    text = n.StringNormalizer(n.input(3, dtype="object", values=["1", "2", "3"]))
    number = n.Cast(text, to=TensorProto.FLOAT, output="number")
    n.graph.value_info.append(helper.make_tensor_value_info(text, TensorProto.STRING, [3]))
    n.returning(n.MatMul(number, n.weights(3, 2)))
    assert offered(refusal(n.save(tmp_path / "net.onnx"))) == [["--start-at", "number"]]


def test_advice_leaves_out_shapes_and_says_which_flags_no_longer_fit(tmp_path):
    n = Net()
    h = n.input(2, 3, name="h")
    y = n.MatMul(h, n.weights(3, 3), output="y")
    n.returning(n.Mystery(y, n.Shape(h), output="next", **UNKNOWN))
    message = refusal(n.save(tmp_path / "net.onnx"), state="h=next")
    assert offered(message) == [["--stop-at", "y"]]
    assert "Leave out --state." in message


def _lite(unknown):
    m = Lite("int8")
    x = m.input(2, 6)
    codes = m.CUSTOM(x) if unknown else m.RELU(x)
    m.graph.tensors[codes].shape = [2, 6]
    w = m.weights(4, 6)
    scores = m.FULLY_CONNECTED(codes, w, m.bias(4, codes, w))
    return m, f"t{codes}", scores


def test_a_tflite_cut_keeps_the_stored_types(tmp_path):
    m, name, scores = _lite(unknown=True)
    m.returning(m.CUSTOM(scores))
    for code in m.model.operatorCodes[::2]:
        code.customCode = "Mystery"
    path = m.save(tmp_path / "net.tflite")
    assert offered(refusal(path)) == [["--start-at", name, "--stop-at", f"t{scores}"]]
    graph = part(path, start_at=name, stop_at=f"t{scores}")
    twin, _, _ = _lite(unknown=False)
    codes, expected = twin.returning(int(name[1:]), scores).expected()
    assert graph.inputs[name].dtype == "int8"
    assert_same(graph.evaluate({name: codes}).values(), [expected])


def test_a_tflite_cut_keeps_just_the_variables_that_it_reads(tmp_path):
    m = Lite()
    first = m.subgraph()
    for name in "ab":
        first.assign(name, first.tensor("float32", [2], np.zeros(2, "float32")))
    m.CALL_ONCE(dtype="float32", count=0, init_subgraph_index=first.index)
    m.assign("a", stop := m.ADD(m.input(2), m.read("a")))
    m.assign("b", y := m.ADD(stop, m.read("b")))
    path = m.returning(y).save(tmp_path / "net.tflite")
    assert len(load_model(path).signature.state) == 2
    tilewright.compile(path, tmp_path / "net.so", stop_at=f"t{stop}")
    with tilewright.load(tmp_path / "net.so") as model:
        (x,) = m.feeds.values()
        assert len(model.state) == 1
        assert_same([model.run(m.feeds)[f"t{stop}"] for _ in range(2)], [x, 2 * x])


@pytest.mark.parametrize(
    "dialect", ["keras2/{}.h5", "keras2/{}.keras", "keras3/{}.h5", "keras3/{}.keras"]
)
def test_the_two_parts_of_a_keras_model_give_its_result(dialect, keras_files):
    path = keras_files / dialect.format("chain")
    feeds = dict(np.load(path.with_suffix(".inputs.npz")))
    shapes = {name: x.shape for name, x in feeds.items()}
    name = re.search(r"Did you mean '(.*)'", refusal(path, stop_at="flaten"))[1]
    features = part(path, shapes, stop_at=name).evaluate(feeds)
    results = part(path, shapes, start_at=name).evaluate(features)
    assert_same(results.values(), np.load(path.with_suffix(".expected.npz")).values())


def test_a_custom_keras_layer_is_cut_off(keras_files, tmp_path):
    original, path = keras_files / "keras3/chain.keras", tmp_path / "custom.keras"
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(path, "w") as copy:
        config = json.loads(source.read("config.json"))
        custom = config["config"]["layers"][4]
        custom["module"] = "mine"
        for name in source.namelist():
            copy.writestr(name, json.dumps(config) if name == "config.json" else source.read(name))
    name = custom["config"]["name"]
    assert offered(refusal(path)) == [["--start-at", name]]
    ((old_input, x),) = np.load(original.with_suffix(".inputs.npz")).items()
    results = part(path, {old_input: x.shape}, start_at=name).evaluate({name: x})
    assert_same(results.values(), np.load(original.with_suffix(".expected.npz")).values())


def test_a_keras_cut_does_not_drop_a_mask(keras_files):
    assert "may carry a mask" in refusal(keras_files / "keras3/refused.keras", start_at="twice")
