"""An error budget holds in every variant and over successive calls, on one copy of the weights."""

import numpy as np
import pytest

import tilewright
from support.nets import Net, onnxruntime_outputs
from support.nights import int16_is_faster
from support.sized_models import (
    CACHED,
    write_caching_decoder,
    write_pooling_encoder,
    write_sized_samples,
)
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.choose import choose_all
from tilewright.compiler.job import CompileJob, CompilePlan, write_library
from tilewright.compiler.precision import options
from tilewright.compiler.workload import Workload
from tilewright.db.log import TuningLog
from tilewright.db.summary import summarise
from tilewright.graph.compare import relative_distance
from tilewright.graph.frontends.load import load_model, load_variants
from tilewright.graph.ops.basic import Slice


@pytest.fixture(autouse=True)
def only_int16_is_faster(monkeypatch):
    """Estimates under which every CPU takes the same formats."""

    def estimate(target, registry, task):
        return 1e-5 if "int16" in task.title.split() else 1e-4

    monkeypatch.setattr(options, "_estimate", estimate)
    monkeypatch.setattr(options, "MOST_SLOWDOWN", 0.5)


def test_every_size_keeps_the_budget_and_sees_no_padding(tmp_path):
    model, lengths = write_pooling_encoder(tmp_path / "m.onnx"), (3, 4, 5, 6)
    samples = write_sized_samples(tmp_path / "samples", *lengths)
    flags = {"input_shapes": "x:[1..2,1..6,64]", "max_error": 0.01, "samples": samples}
    result = tilewright.compile(model, tmp_path / "m.so", verify=True, **flags)
    assert {layer.format for layer in result.accuracy.layers} == {"int16"}
    assert len(result.tasks) > 2 and all("int16" in task.title for task in result.tasks)

    def error(x):
        (expected,) = onnxruntime_outputs(model.read_bytes(), {"x": x})
        return relative_distance(library.run({"x": x})["y"], expected)

    with tilewright.load(result.library) as library:
        errors = [error(np.load(path)["x"]) for path in samples.iterdir()]
        assert result.accuracy.error == pytest.approx(max(errors), rel=0.05)
        for shape in [(1, 1), (1, 2), (2, 3)]:
            library.run({"x": np.full((shape[0], 6, 64), 1e30, np.float32)})
            assert 1e-6 < error(np.random.default_rng(1).standard_normal((*shape, 64), "f")) < 0.01


def test_a_variant_that_no_sample_reaches_can_hold_the_formats_back(tmp_path):
    n = Net()
    weights = n.weights(64, 64)
    weights[0] = 0  # so an outlier in that channel adds only to the error
    y = n.MatMul(n.input(1, "tokens", 64, name="x"), weights)
    model = n.returning(y).save(tmp_path / "m.onnx")
    (samples := tmp_path / "samples").mkdir()
    for at, x in enumerate(np.random.default_rng(0).standard_normal((4, 1, 6, 64), np.float32)):
        x[0, 0] *= 1e-3  # the first token is inexact, and too small to matter beside the others
        x[0, 0, 0] = 1
        np.savez(samples / f"{at}.npz", x=x)

    def formats(tokens):
        flags = {"input_shapes": f"x:[1,{tokens},64]", "max_error": 0.002, "samples": samples}
        (layer,) = tilewright.compile(model, tmp_path / "m.so", **flags).accuracy.layers
        return layer.format

    assert (formats("2..6"), formats("1..6")) == ("int16", "float32")


def test_the_error_of_a_conversation_is_that_of_the_library_on_its_own_state(tmp_path, machine):
    machine.seconds = machine.seconds_in_model = int16_is_faster
    model, log = write_caching_decoder(tmp_path / "m.onnx"), tmp_path / "log.db"
    samples = write_sized_samples(tmp_path / "samples", [4, 1, 1], [2, 1], [3, 3, 1], [1, 1, 4])
    flags = CACHED | {"max_error": 0.01, "samples": samples}
    tuned = tilewright.tune(model, log, trials=0, **flags)
    result = tilewright.compile(model, tmp_path / "m.so", tuning_log=log, strict=True, **flags)
    assert result.accuracy.source == "tuned"
    assert all("int16" in task.title for task in result.tasks)
    with TuningLog(log) as opened:
        assert len(summarise(opened).budgets) == len(tuned.mixes) == result.variants
    compared = tilewright.compare(model, result.library, samples=samples)
    assert compared.engines[0].error == pytest.approx(result.accuracy.error, rel=0.05)


def test_a_slice_has_no_functions_to_make_cheaper(tmp_path):
    n = Net()
    n.returning(n.Slice(n.input(4, 6), [1], [5], [1]))
    (output,) = load_model(n.save(tmp_path / "m.onnx")).graph.outputs.values()
    assert isinstance(output.op, Slice) and output.task.functions == []


def convolution(n):
    x = n.Sigmoid(n.input(1, 16, "length", 5, name="x"))  # which would turn any padding non-zero
    return n.Conv(x, n.weights(16, 16, 3, 3), pads=[1] * 4)


def run_time_weights(n):
    x = n.Sigmoid(n.input(1, 16, "length", 16, name="x"))
    return n.MatMul(n.Transpose(x, perm=[0, 1, 3, 2]), x)


def attention(n):
    x = n.input(1, 16, "length", 16, name="x")
    return n.MatMul(n.Softmax(n.MatMul(n.Mul(x, 0.1), n.Transpose(x, perm=[0, 1, 3, 2]))), x)


@pytest.mark.parametrize("layer", [convolution, run_time_weights, attention])
def test_a_scale_that_is_found_at_run_time_ignores_padding(layer, tmp_path):
    n, target = Net(), make_target(threads=1)
    model = n.returning(layer(n)).save(tmp_path / "m.onnx")
    width = n.feeds["x"].shape[-1]
    widest = load_variants(model, f"x:[1,16,1..24,{width}]")[-1]
    workload = Workload.of(widest, target=target)
    offered, _ = options.find_options(workload, target)
    narrowed = workload.with_formats({at: "int16" for at, own in offered.items() if "int16" in own})
    assert narrowed.formats
    job = CompileJob(model, tmp_path / "m.so")
    write_library(job, [CompilePlan(narrowed, target, choose_all(None, narrowed, target))])
    x, results = n.rng.standard_normal((1, 16, 11, width), np.float32), []
    with tilewright.load(job.output) as library:
        for before in (-1e18, 0.1, 1e18, np.nan):
            library.run({"x": np.full((1, 16, 24, width), before, np.float32)})
            results += library.run({"x": x}).values()
    (expected,) = onnxruntime_outputs(model.read_bytes(), {"x": x})
    assert 1e-6 < relative_distance(results[0], expected) < 1e-3
    assert all(np.array_equal(y, results[0]) for y in results)
