"""ONNX Runtime's own operators, against its CPU kernels."""

import numpy as np
import onnxruntime
import pytest

import tilewright
from support import in_process
from support.cases import onnxruntime_operators as cases
from support.cases.onnxruntime_operators import HEADS, SIZE, own
from support.nets import Net, assert_same, onnxruntime_outputs, small_net
from tilewright.compiler.workload import Workload
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model, load_variants
from tilewright.graph.rewrites.in_place import updates_in_place

STATE = "past.*=present.*"


def kernels(workload):
    return [node.op.name for node in workload.graph.nodes if node.inputs]


def steps_allowed(name):
    return int(name.startswith("quantised"))  # a mean of codes can be a tie


@pytest.mark.parametrize("name", cases.CASES)
def test_the_imported_graph_matches(name, tmp_path):
    net = cases.CASES[name]()
    model = load_model(net.save(tmp_path / "net.onnx"))
    assert_same(model.graph.evaluate(net.feeds).values(), net.expected(), steps_allowed(name))
    if name in cases.ATTENTION:
        assert kernels(Workload.of(model)).count("attention") == 1


@pytest.mark.quick_sample(6)
@pytest.mark.parametrize("name", list(cases.CASES)[::2])
def test_the_kernels_match(name, tmp_path):
    net = cases.CASES[name]()
    results = in_process.outputs(net.save(tmp_path / "net.onnx"), net.feeds)
    assert_same(results, net.expected(), steps_allowed(name))


def test_every_output_of_a_node_on_float16_has_that_type(tmp_path):
    n = Net()
    x, skip = (n.input(2, 3, 16, dtype="float16") for _ in range(2))
    y, _, _, total = own(n, "SkipLayerNormalization", x, skip, np.ones(16, "float16"), count=4)
    graph = load_model(n.returning(y, total).save(tmp_path / "net.onnx")).graph
    for got, want in zip(graph.evaluate(n.feeds).values(), n.expected(), strict=True):
        np.testing.assert_allclose(got, want, atol=4e-3, strict=True)


REFUSED = {
    "Attention with do_rotary=1": lambda: cases.attention(do_rotary=1),
    "past_present_share_buffer=1": lambda: cases.attention(past_present_share_buffer=1),
    "another number of new keys": lambda: cases.multi_head(5, unidirectional=1),
    "packed keys and values": lambda: cases.single(
        "MultiHeadAttention", [(1, 4, 2, 3, 8)], num_heads=2
    ),
    "k_quant_type='PER_TENSOR'": lambda: cases.grouped([9], k_quant_type="PER_TENSOR"),
    "it has 13 keys, and not 11": lambda: cases.grouped([11], past=4),
    "RotaryEmbedding with scale=2": lambda: cases.rotary(scale=2.0),
    "activation='ScaledTanh'": lambda: cases.fused_conv(activation="ScaledTanh"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_done_is_refused_by_name(message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_model(REFUSED[message]().save(tmp_path / "net.onnx"))


def test_a_file_in_a_blocked_layout_says_how_to_save_it(tmp_path):
    n = Net()
    n.returning(n.ReorderInput(n.input(1, 16, 4, 4), domain="com.microsoft.nchwc"))
    with pytest.raises(InputError, match="ORT_ENABLE_EXTENDED"):
        load_model(n.save(tmp_path / "net.onnx"))


def test_a_file_that_a_session_saved_compiles(tmp_path):
    net, path, options = small_net(), tmp_path / "saved.onnx", onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(net.proto().SerializeToString(), options)
    assert b"FusedConv" in path.read_bytes()
    assert_same(in_process.outputs(path, net.feeds), net.expected())


def compiled(net, folder, **flags):
    path = net.save(folder / "net.onnx")
    return tilewright.load(tilewright.compile(path, folder / "net.so", **flags).library)


@pytest.mark.slow
def test_an_encoder_takes_ranges(tmp_path):
    net = cases.encoder()
    with compiled(net, tmp_path, input_shapes="ids:[1..3,2..12]") as model:
        for lengths in ([12, 5, 1], [2], [7, 7]):
            mask = np.int32(np.arange(max(lengths)) < np.c_[lengths])
            feeds = {"ids": net.rng.integers(11, size=mask.shape, dtype="int32"), "mask": mask}
            expected = onnxruntime_outputs(tmp_path / "net.onnx", feeds)
            assert_same(model.run(feeds).values(), expected)
        with pytest.raises(InputError, match="lies outside"):
            model.run(feeds | {"ids": -feeds["ids"]})


@pytest.mark.slow
def test_a_total_length_that_arrives_at_run_time_says_whether_a_cache_grows(tmp_path):
    net = cases.grouped([6, 3], tokens=1, past=5, pairs=8, known_total=False)
    *_, last_places, total = net.feeds
    with compiled(net, tmp_path) as model:
        for ends in ([6, 3], [2, 4]):
            net.feeds |= {last_places: np.int32(ends) - 1, total: np.int32([max(ends)])}
            assert_same(model.run(net.feeds).values(), net.expected())
        with pytest.raises(InputError):
            model.run(net.feeds | {total: np.int32([7])})


def _cache_shape(op_type, batch, length):
    return [2] * (op_type == "Attention") + [batch, HEADS, length, SIZE]


def _decoder_shapes(op_type, batch, length):
    cache = _cache_shape(op_type, batch, length)
    return {"ids": [batch, "1..3"], "mask": [batch, "1..12"], "past.0.k": cache}


@pytest.mark.parametrize("length", ["0..11", 12])
def test_a_grouped_cache_is_updated_in_place_and_its_layers_share_one_mask(length, tmp_path):
    path = cases.decoder("GroupQueryAttention").save(tmp_path / "net.onnx")
    for model in load_variants(path, _decoder_shapes("", 1, length), STATE):
        workload = Workload.of(model)
        assert all(updates_in_place(workload.graph, *tie) for tie in model.signature.state.items())
        first, second = (x for x in workload.graph.nodes if x.op.name == "attention")
        assert first.inputs[4] is second.inputs[4]  # after the three tensors and the scale


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op_type", "prompts", "length", "state"),
    [
        ("GroupQueryAttention", [3, 2], "0..11", STATE),
        ("GroupQueryAttention", [3], 12, STATE),
        ("GroupQueryAttention", [3, 1], "0..11", None),
        ("MultiHeadAttention", [3, 2], "0..11", STATE),
        ("Attention", [3], "0..11", STATE),
    ],
)
def test_a_decoder_converses(op_type, prompts, length, state, tmp_path):
    net, batch = cases.decoder(op_type), len(prompts)
    shapes = _decoder_shapes(op_type, batch, length)
    empty = np.zeros(_cache_shape(op_type, batch, length if length == 12 else 0), "float32")
    pasts = {name: empty for name in net.feeds if name.startswith("past")}
    mask = np.int64(np.arange(3) < np.c_[prompts])
    with compiled(net, tmp_path, input_shapes=shapes, state=state) as model:
        for tokens in (3, 1, 1, 2 if batch == 1 else 1, 1):
            if pasts["past.0.k"] is not empty:
                mask = np.pad(mask, ((0, 0), (0, tokens)), constant_values=1)
            feeds = {"ids": net.rng.integers(11, size=(batch, tokens)), "mask": mask}
            logits, *presents = onnxruntime_outputs(tmp_path / "net.onnx", feeds | pasts)
            if state and op_type == "GroupQueryAttention":  # a call that fails leaves the state
                with pytest.raises(InputError, match="lies outside"):
                    model.run(feeds | {"mask": 0 * mask})
            results = list(model.run(feeds if state else feeds | pasts).values())
            is_true = mask[:, -tokens:] > 0
            assert_same([results[0][is_true]], [logits[is_true]])
            if not state:  # the first layer's cache does not depend on the results of padding
                assert_same(results[1:3], presents[:2])
            pasts = dict(zip(pasts, presents, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("length", ["0..7", 8])
def test_a_cache_is_verified_when_the_total_length_is_an_input(length, tmp_path):
    n = Net(18)
    widths = {"q": 16, "k": 8, "v": 8}
    new = [n.input(1, "tokens", width, name=name) for name, width in widths.items()]
    pasts = [n.input(1, 1, "past", 8, name=f"past_{at}") for at in (1, 2)]
    lengths = n.input(1, name="last", dtype="int32"), n.input(name="total", dtype="int32")
    heads = {"num_heads": 2, "kv_num_heads": 1}
    outputs = own(n, "GroupQueryAttention", *new, *pasts, *lengths, output="y", count=3, **heads)
    calls, total = {}, 0
    for number, tokens in enumerate((2, 1, 1, 1)):
        total += tokens
        feeds = {
            x: n.rng.standard_normal((1, tokens, size), np.float32) for x, size in widths.items()
        }
        feeds |= {"last": np.int32([total - 1]), "total": np.int32(total)}
        calls |= {f"{number}/{name}": x for name, x in feeds.items()}
    np.savez(tmp_path / "talk.npz", **calls)
    result = tilewright.compile(
        n.returning(*outputs).save(tmp_path / "net.onnx"),
        tmp_path / "net.so",
        input_shapes=f"q:[1,1..2,16] past_1:[1,1,{length},8]",
        state="past_*=y_*",
        verify=True,
        samples=tmp_path / "talk.npz",
    )
    assert result.verified
