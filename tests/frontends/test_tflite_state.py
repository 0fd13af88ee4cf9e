"""TFLite's variables and its LSTM, over streams of calls, against LiteRT's reference kernels."""

import numpy as np
import pytest

import tilewright
from support.lite import Lite, invoked
from support.nets import assert_same
from support.stateful_lite import lstm, published, streaming
from tilewright.graph.frontends.load import load_variants


def check_stream(path, calls, **flags):
    """Checks a library over these calls, and over the same ones again after a reset."""
    expected = invoked(path.read_bytes(), calls)
    with tilewright.load(tilewright.compile(path, **flags).library) as model:
        for _ in range(2):
            for feeds, wanted in zip(calls, expected, strict=True):
                assert_same(list(model.run(feeds).values()), wanted)
            model.reset()
    assert len({outputs[0].tobytes() for outputs in expected}) > 2


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.quick_sample(1)
def test_variables_start_at_their_first_values_and_are_kept(dtype, tmp_path):
    m = streaming(dtype)
    check_stream(m.save(tmp_path / "m.tflite"), m.stream(6), output=tmp_path / "m.so", verify=True)


def test_a_variable_that_is_only_read_is_no_state(tmp_path):
    (model,) = load_variants(streaming().save(tmp_path / "m.tflite"))
    assert list(model.signature.state) == [
        "variable/frames",
        "variable/count",
        "variable/(started)",
    ]


def test_a_variable_that_is_assigned_before_it_is_read_needs_no_first_value(tmp_path):
    m = Lite()
    m.assign("v", m.RELU(m.input(4)))
    m.agrees(tmp_path, m.read("v"))
    assert "gives no first value ('other')" in m.refusal(tmp_path, m.read("other"))


def test_a_model_with_variables_is_tuned_and_run(cli, tmp_path):
    path, log = streaming("int8").save(tmp_path / "m.tflite"), tmp_path / "log.db"
    tilewright.tune(path, log, trials=4)
    library = tilewright.compile(path, tmp_path / "m.so", tuning_log=log, strict=True).library
    assert "conv2d" in cli("run", library, "--profile").out


def test_the_batch_of_a_model_with_state_stays(tmp_path):
    path = lstm("float", batch=1).save(tmp_path / "m.tflite")
    name = next(iter(load_variants(path)[0].graph.inputs))
    with pytest.raises(tilewright.InputError, match="keeps 'lstm/t0' from call to call"):
        load_variants(path, {name: [3, 5, 6]}, state="lstm")


def test_a_variable_must_keep_its_shape(tmp_path):
    m = streaming()
    m.assign("frames", m.input(3))
    assert "'variable/frames', it changes from float32[1, 3, 1, 8] to" in m.refusal(tmp_path)


def test_a_subgraph_cannot_run_itself(tmp_path):
    m = Lite()
    m.CALL_ONCE(dtype="float32", count=0, init_subgraph_index=0)
    assert "subgraphs that run themselves" in m.refusal(tmp_path, m.RELU(m.input(4)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "state"), [(lambda: streaming("int8"), None), (lambda: lstm("integer"), "lstm")]
)
def test_compare_runs_each_sample_from_a_reset(build, state, tmp_path):
    m, samples = build(), tmp_path / "samples"
    samples.mkdir()
    for name in "ab":
        calls = enumerate(m.stream(3))
        np.savez(samples / name, **{f"{n}/{k}": x for n, feeds in calls for k, x in feeds.items()})
    path = m.save(tmp_path / "m.tflite")
    library = tilewright.compile(path, tmp_path / "m.so", state=state).library
    result = tilewright.compare(path, library, samples=samples)
    assert "reference" in result.reference
    assert result.engines[0].error == 0


def test_a_sparse_integer_layer_rounds_as_its_own_kernel_does(tmp_path):
    m = Lite("int8")
    x, w = m.input(500, 64), m.sparse(m.weights(32, 64), (1, 16))
    m.agrees(tmp_path, m.FULLY_CONNECTED(x, w, m.bias(32, x, w), grid=(0.01, 0)))


FEATURES = [(), ("coupled",), ("peepholes",), ("projection",), ("norm",)]
FEATURES += [("coupled", "peepholes", "projection", "norm")]


@pytest.mark.parametrize("features", FEATURES, ids="-".join)
@pytest.mark.parametrize("kind", ["float", "hybrid", "integer"])
def test_every_form_of_lstm(kind, features, tmp_path):
    lstm(kind, *features).agrees(tmp_path)
    options = {"cell_clip": 0.6, "proj_clip": 0.3, "asymmetric_quantize_inputs": True}
    lstm(kind, *features, time_major=True, **options).agrees(tmp_path)


@pytest.mark.parametrize("activation", [1, 2, 3])
def test_an_lstm_with_another_activation(activation, tmp_path):
    lstm("float", fused_activation_function=activation).agrees(tmp_path)


@pytest.mark.parametrize("cell_point", range(9, 16))
def test_an_integer_lstm_with_each_scale_of_its_cell(cell_point, tmp_path):
    lstm("integer", batch=16, steps=12, units=32, cell_point=cell_point).agrees(tmp_path)


@pytest.mark.parametrize("features", [FEATURES[0], FEATURES[-1]], ids="-".join)
@pytest.mark.parametrize("kind", ["integer", "hybrid"])
@pytest.mark.quick_sample(1)
def test_the_kernels_of_an_lstm(kind, features, tmp_path):
    lstm(kind, *features, units=20).check(tmp_path)


@pytest.mark.parametrize("kind", ["integer", "float"])
@pytest.mark.quick_sample(1)
def test_an_lstm_can_keep_its_state(kind, tmp_path):
    m, flags = lstm(kind), {"output": tmp_path / "m.so", "state": "lstm", "verify": True}
    check_stream(m.save(tmp_path / "m.tflite"), m.stream(4), **flags)


def test_only_an_lstm_has_that_state(tmp_path):
    with pytest.raises(tilewright.InputError, match="--state lstm is for TFLite's"):
        load_variants(streaming().save(tmp_path / "m.tflite"), state="lstm")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "state"), [("tflite_streaming_wake_word", None), ("tflite_lstm_int8", "lstm")]
)
def test_other_peoples_models_over_a_stream(name, state, tmp_path):
    path, calls = published(name, count=300)
    check_stream(path, calls, output=tmp_path / "m.so", state=state, verify=True)
