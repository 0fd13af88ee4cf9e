"""`compare`: its figures, its rows for engines that are missing or fail, and its refusals."""

import json
import math
import os
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright
from support import processes
from support.lite import Lite
from support.nets import Net
from tilewright.comparison import job, timing
from tilewright.comparison.engines import LiteRt, OnnxRuntime, OpenVino
from tilewright.comparison.output_errors import output_errors


@pytest.fixture(autouse=True)
def _short_rounds(monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(job, "take_turns", partial(timing.take_turns, rounds=1, seconds=0))


def classifier(factor=1.0, rows=1):
    n = Net()
    scores = n.MatMul(n.input(rows, 8, name="x"), n.weights(8, 5) * factor, output="scores")
    return n.returning(scores, n.ArgMax(scores, axis=1, output="label"))


def compiled(model, **flags):
    return model, tilewright.compile(model, model.with_suffix(".so"), threads=1, **flags).library


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The classifier's file and library."""
    return compiled(classifier().save(tmp_path_factory.mktemp("compare") / "net.onnx"))


@pytest.fixture
def samples(tmp_path):
    (folder := tmp_path / "samples").mkdir()
    for seed in range(3):
        x = np.random.default_rng(seed).standard_normal((1, 8), np.float32)
        np.savez(folder / f"{seed}.npz", x=x)
    return folder


@pytest.fixture
def compared(cli):
    """The JSON of a comparison, with `rows` for those in float32 by name, and with its notices."""

    def run(*words):
        done = cli("compare", *words, "--json")
        assert done.code == 0, done.err
        result = json.loads(done.out, parse_constant=pytest.fail)
        rows = {x["name"]: x for x in result["engines"] if x["precision"] in (None, "float32")}
        return SimpleNamespace(**result, rows=rows, notices=done.err)

    return run


@pytest.fixture
def refusal(cli):
    def run(*words):
        done = cli("compare", *words)
        assert (done.code, done.out, done.err.count("error: ")) == (2, "", 1)
        return done.err

    return run


def test_each_engine_gets_an_error_and_a_time(compared, pair, samples):
    result = compared(*pair, "--samples", samples)
    assert (result.reference, result.samples, result.threads) == ("ONNX Runtime", 3, 1)
    assert list(result.rows) == ["Tilewright", "ONNX Runtime", "OpenVINO"]
    assert all(row["error"] < 1e-5 and row["seconds"] > 0 for row in result.rows.values())
    assert result.notices == ""


def test_the_python_function(pair, samples):
    result = tilewright.compare(*map(str, pair), samples=str(samples / "0.npz"), threads=2)
    assert (result.samples, result.threads, result.engines[0].name) == (1, 2, "Tilewright")
    assert result.engines[0].error < 1e-5
    with pytest.raises(tilewright.InputError, match="samples is a list"):
        tilewright.compare(*pair, samples=[])


def test_the_error_is_the_distance_from_the_model_file(compared, pair, samples, tmp_path):
    model = classifier(factor=1.25).save(tmp_path / "scaled.onnx")
    result = compared(model, pair[1], "--samples", samples)
    assert result.rows["Tilewright"]["error"] == pytest.approx(0.25 / 1.25, rel=1e-4)
    assert result.rows["OpenVINO"]["error"] < 1e-5


def test_other_weights_and_unequal_integers_are_explained(cli, compared, pair, samples, tmp_path):
    words = classifier(factor=-1.0).save(tmp_path / "other.onnx"), pair[1], "--samples", samples
    result = compared(*words)
    own = result.rows["Tilewright"]
    assert (own["status"], own["error"]) == ("measured", None)
    assert [(y["error"], y["unequal"]) for y in own["outputs"]] == [
        (pytest.approx(2), 0),
        (None, 3),
    ]
    assert "a model with other weights" in result.notices
    text = cli("compare", *words).out
    assert "differs" in text.splitlines()[1]
    assert "Tilewright: the output 'label' differs in 3 of 3 values, by up to" in text


def test_the_worst_sample_counts_and_nan_must_match():
    expected = [{"y": np.float32([3, 4, np.nan])}] * 2
    near = [{"y": np.float32([3, 4, np.nan])}, {"y": np.float32([3, 5, np.nan])}]
    (y,) = output_errors(near, expected)
    assert (y.error, y.values, y.unequal, y.largest_difference) == (0.2, 6, 0, 1)
    (y,) = output_errors([near[0], {"y": np.float32([3, 4, 0])}], expected)
    assert (y.error, y.unequal) == (math.inf, 1)


def test_random_inputs_and_other_threads(compared, pair, monkeypatch):
    given, original = [], OnnxRuntime.__init__
    monkeypatch.setattr(OnnxRuntime, "__init__", lambda *a: given.append(a[2]) or original(*a))
    result = compared(*pair, "--threads", 2)
    assert (result.samples, result.threads, given) == (0, 2, [2])
    assert "seeded random" in result.notices


@pytest.mark.parametrize("default", ["float32", "bfloat16"])
def test_openvino_is_shown_again_in_a_narrower_default(default, compared, pair, monkeypatch):
    monkeypatch.setattr(OpenVino, "default_precision", default)
    shown = [x["precision"] for x in compared(*pair).engines if x["name"] == "OpenVINO"]
    assert shown == list(dict.fromkeys(["float32", default]))


def test_engines_that_are_not_installed(cli, refusal, pair, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    text = cli("compare", *pair).out
    assert "not installed" in text and "distance from OpenVINO" in text
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert "neither is installed. Run `pip install '.[compare]'`" in refusal(*pair)


def test_an_engine_that_cannot_load_the_model_has_a_row(compared, pair, tmp_path):
    model = classifier().proto()
    model.ir_version = 99
    (path := tmp_path / "future.onnx").write_bytes(model.SerializeToString())
    result = compared(path, pair[1])
    failed = result.rows["ONNX Runtime"]
    assert (failed["status"], failed["seconds"], result.reference) == ("failed", None, "OpenVINO")
    assert "IR version" in failed["reason"]


@pytest.mark.parametrize("rows", ["batch", 1])
def test_engines_get_the_shapes_of_the_library(rows, compared, tmp_path):
    external = {"save_as_external_data": True, "size_threshold": 0}
    model = classifier(rows=rows).save(tmp_path / "net.onnx", **external)
    result = compared(*compiled(model, input_shapes="x:[3,8]"))
    assert [row["outputs"][0]["values"] for row in result.rows.values()] == [15] * 3
    assert all(row["error"] < 1e-5 for row in result.rows.values())
    assert ("other sizes" in result.notices) == (rows == 1)


def test_tflite_tensors_that_share_a_name(compared, tmp_path):
    m = Lite()
    a, b = m.input(2, 4), m.input(2, 4)
    difference = m.SUB(a, b)
    m.returning(m.TANH(b), difference, difference).graph.inputs.reverse()
    for tensor in m.graph.tensors:
        tensor.name = "same"
    result = compared(*compiled(m.save(tmp_path / "net.bin")))
    own = result.rows["Tilewright"]
    assert [y["name"] for y in own["outputs"]] == ["same", "same_1", "same_2"]
    assert result.reference == "LiteRT" and own["error"] < 1e-5


def test_an_lstm_starts_from_zero_in_each_call(tmp_path):
    m = Lite()
    weights = [m.weights(6, size) for size in (5, 6) for _ in range(4)]
    biases = [m.constant(6) for _ in range(4)]
    states = [m.tensor("float32", (3, 6), isVariable=True) for _ in range(2)]
    operands = [*weights, *[None] * 3, *biases, None, None, *states, *[None] * 4]
    x = m.input(3, 4, 5)
    m.returning(m.UNIDIRECTIONAL_SEQUENCE_LSTM(x, *operands, fused_activation_function=4))
    run, inputs = LiteRt(m.save(tmp_path / "lstm.tflite"), 1).prepare(), list(m.feeds.values())
    for _ in range(2):
        np.testing.assert_allclose(run(inputs)[0], m.expected()[0], atol=1e-5)


def test_quantised_tflite_is_measured_from_the_reference_kernels(compared, tmp_path):
    m = Lite("int8")
    x, w = m.input(4, 32), m.weights(16, 32)
    m.returning(m.FULLY_CONNECTED(x, w, m.bias(16, x, w)))
    before = processes.children(os.getpid())
    result = compared(*compiled(m.save(tmp_path / "net.tflite")))
    assert result.reference == job.REFERENCE_KERNELS
    assert result.rows["Tilewright"]["error"] == 0
    assert result.rows[result.reference]["seconds"] is None and result.rows["LiteRT"]["seconds"]
    assert set(processes.children(os.getpid())) <= set(before)


def test_reference_kernels_that_abort_leave_the_other_engines(compared, tmp_path):
    m = Lite("int8")
    m.returning(m.SOFTMAX(m.input(1, 2000, grid=(1e-3, 0)), beta=1.0, grid=(1 / 256, -128)))
    result = compared(*compiled(m.save(tmp_path / "net.tflite")))
    assert "the process ended" in result.rows[job.REFERENCE_KERNELS]["reason"]
    assert result.reference == "LiteRT"


def test_a_library_of_another_model(refusal, pair, library, tmp_path):
    message = refusal(pair[0], library)
    assert "was not compiled from" in message
    assert "the inputs are 'x' in the model, and 'image' in the library" in message

    def other(width, columns):
        n = Net()
        y = n.MatMul(n.input(1, width, name="x"), n.weights(width, columns), output="scores")
        return n.returning(y, n.ArgMax(y, axis=1, output="label")).save(tmp_path / "other.onnx")

    assert "'scores' is float32 [1, 6] in the model" in refusal(other(8, 6), pair[1])
    assert "'x' is float32 [1, 9] in the model" in refusal(other(9, 5), pair[1])


def test_bad_files(refusal, pair, keras_files, tmp_path):
    model, library = pair
    assert "Export the model to ONNX" in refusal(next(keras_files.rglob("*.keras")), library)
    assert "Give the model first" in refusal(library, model)
    assert "does not exist" in refusal(tmp_path / "none.onnx", library)
    (cut := tmp_path / "cut.onnx").write_bytes(model.read_bytes()[:100])
    assert "No engine can run" in refusal(cut, library)
    np.savez(sample := tmp_path / "wrong.npz", x=np.ones(3, np.float32))
    assert "wrong.npz does not fit" in refusal(*pair, "--samples", sample)


def test_engines_take_turns_and_the_best_round_counts(monkeypatch):
    order, clock = [], SimpleNamespace(now=0)
    fake = SimpleNamespace(perf_counter=lambda: clock.now, sleep=lambda _: order.append("pause"))
    monkeypatch.setattr(timing, "time", fake)

    def call(name, durations):
        order.append(name)
        clock.now += durations.pop(0)

    calls = {"a": partial(call, "a", [3, 2]), "b": partial(call, "b", [4, 5])}
    assert timing.take_turns(calls, rounds=2) == {"a": 2, "b": 4}
    assert order == ["pause", "a", "pause", "b"] * 2


@pytest.mark.slow
def test_no_telemetry_no_files_at_home_and_no_importers(pair, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setitem(processes.ENVIRONMENT, "HOME", str(home))
    for name in ("ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME", "CI"):
        monkeypatch.delitem(processes.ENVIRONMENT, name, raising=False)
    script = (
        "import os, sys, pathlib; from tilewright.comparison.job import CompareJob, run_compare;"
        "result = run_compare(CompareJob(*map(pathlib.Path, sys.argv[1:])));"
        "assert all(row.seconds for row in result.engines);"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], *sys.modules)"
    )
    disabled, *modules = processes.python("-c", script, *pair).split()
    assert disabled == "1" and "openvino" in modules
    assert [x for x in modules if x.startswith(("openvino_tele", "tilewright.graph.front"))] == []
    assert list(home.iterdir()) == []
