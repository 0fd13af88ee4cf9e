"""`--max-error` and `--samples`, from the search to the library, against ONNX Runtime."""

import json
import math
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import tilewright
from support.fake import usual_seconds
from support.nets import Net, onnxruntime_outputs
from tilewright.compiler.precision.budget import ErrorBudget
from tilewright.graph.compare import relative_distance
from tilewright.search_space.cpu.scaled_tile import ScaledTile

ROWS, WIDTH = 48, 256


def two_branches(index_too=False):
    """A sum of two layers, of which `loud` makes nearly all of the result."""
    n = Net()
    x, y = n.input(ROWS, WIDTH, name="x"), n.input(ROWS, WIDTH, name="y")
    loud = n.MatMul(x, n.weights(WIDTH, WIDTH), output="loud")
    quiet = n.MatMul(y, n.weights(WIDTH, WIDTH) / 1000, output="quiet")
    total = n.Concat(loud, quiet, axis=1, output="total")
    return n.returning(n.ArgMax(total, axis=1) if index_too else total)


def draw(seed, mean=0):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal((ROWS, WIDTH), np.float32) + mean for name in "xy"}


def write_samples(folder, calls):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for at, inputs in enumerate(calls):
        np.savez(folder / f"{at}.npz", **inputs)
    return folder


@pytest.fixture
def model(tmp_path):
    return two_branches().save(tmp_path / "model.onnx")


@pytest.fixture
def samples(tmp_path):
    return write_samples(tmp_path / "samples", map(draw, range(8)))


@pytest.fixture
def narrow_is_faster(machine):
    """The scripted machine runs a narrow layer in half the time, and a coarser one faster still."""

    def seconds(schedule):
        products = getattr(schedule.template.task.op, "products", None)
        share = 0.5 + 4 / products.group if products else 1
        return 1e-3 * share + usual_seconds(schedule) / 100

    machine.seconds = machine.seconds_in_model = seconds


def compiled(model, **flags):
    return tilewright.compile(model, model.with_suffix(".so"), threads=2, **flags)


def formats(result):
    return {layer.layer: layer.format for layer in result.accuracy.layers}


def worst_error(model, calls):
    with tilewright.load(model.with_suffix(".so")) as library:
        pairs = [(library.run(x)["total"], onnxruntime_outputs(model, x)[0]) for x in calls]
    return max(relative_distance(*pair) for pair in pairs)


def test_the_library_keeps_the_budget_and_reports_its_real_error(model, samples, cli):
    flags = ["--max-error", 0.01, "--samples", samples, "-o", model.with_suffix(".so")]
    accuracy = json.loads(cli("compile", model, *flags, "--verify", "--json").out)["accuracy"]
    assert not any(layer["format"] == "float32" or layer["wide"] for layer in accuracy["layers"])
    assert accuracy["error"] == pytest.approx(worst_error(model, map(draw, range(8))), rel=0.01)
    assert 1e-5 < worst_error(model, map(draw, range(100, 108))) < 0.01
    assert tilewright.load(model.with_suffix(".so")).accuracy.error == accuracy["error"]
    printed = cli("compile", model, *flags).out
    assert f"Error: {accuracy['error']:.2g} at worst on 8 samples" in printed
    assert all(layer["layer"] in printed for layer in accuracy["layers"])


def test_only_the_sensitive_layer_stays_wide(model, samples):
    result = compiled(model, max_error=1e-5, samples=samples)
    assert [layer.layer for layer in result.accuracy.layers if layer.wide] == ["loud"]
    assert formats(result)["quiet"] != "float32"
    assert worst_error(model, map(draw, range(100, 104))) < 1e-5


def test_a_budget_that_only_float32_meets(model, samples, caplog):
    compiled(model)
    plain = tilewright.load(model.with_suffix(".so")).run(draw(0))["total"]
    result = compiled(model, max_error=1e-9, samples=samples, verify=True)
    assert (set(formats(result).values()), result.accuracy.error) == ({"float32"}, 0)
    assert "stays in float32: even the most exact mix" in caplog.text
    np.testing.assert_array_equal(tilewright.load(result.library).run(draw(0))["total"], plain)


def test_a_single_row_gets_narrow_weights_under_float32_arithmetic(tmp_path):
    n = Net()
    n.returning(n.MatMul(n.input(1, 1024, name="x"), n.weights(1024, 1024), output="total"))
    model = n.save(tmp_path / "model.onnx")
    calls = [{"x": draw(seed)["x"].reshape(-1, 1024)[:1]} for seed in range(12)]
    samples = write_samples(tmp_path / "samples", calls[:8])
    result = compiled(model, max_error=0.02, samples=samples, target="x86-64-v3")
    assert formats(result) == {"total": "int8 weights"}
    assert result.library.stat().st_size < model.stat().st_size / 3
    assert worst_error(model, calls[8:]) < 0.02


def test_float16_weights_get_narrow_products_and_do_not_grow(samples, tmp_path):
    n = Net()
    x, halves = n.input(ROWS, WIDTH, name="x"), n.weights(WIDTH, 2048).astype("float16")
    n.returning(
        n.MatMul(n.Add(x, n.input(ROWS, WIDTH, name="y")), n.Cast(halves, to=1), output="total")
    )
    model = n.save(tmp_path / "model.onnx")
    result = compiled(model, max_error=0.001, samples=samples, target="x86-64-v2")
    assert formats(result) == {"total": "int16"}
    assert result.library.stat().st_size < 1.2 * model.stat().st_size
    assert worst_error(model, [draw(30)]) < 0.001


def test_an_index_output_is_as_exact_as_the_floats_behind_it(samples, tmp_path):
    model = two_branches(index_too=True).save(tmp_path / "model.onnx")
    result = compiled(model, max_error=1e-5, samples=samples)
    assert (formats(result)["loud"], result.accuracy.error) == ("float32", 0)


def test_the_layers_before_an_index_that_the_model_looks_up_stay_exact(samples, tmp_path, caplog):
    n = Net()
    scores = n.MatMul(n.input(ROWS, WIDTH, name="x"), n.weights(WIDTH, WIDTH), output="scores")
    code = n.Gather(n.weights(WIDTH, WIDTH), n.ArgMax(scores, axis=1, keepdims=0))
    mixed = n.Add(code, n.input(ROWS, WIDTH, name="y"))
    n.returning(n.MatMul(mixed, n.weights(WIDTH, WIDTH), output="total"))
    chosen = formats(compiled(n.save(tmp_path / "model.onnx"), max_error=0.01, samples=samples))
    assert chosen["scores"] == "float32" != chosen["total"]
    assert "indices are computed from 1 layer" in caplog.text


def test_a_sample_with_a_damaged_header_gets_a_message(model, samples):
    content = (samples / "0.npz").read_bytes()
    (samples / "0.npz").write_bytes(content.replace(b"256), }", b"256,, (", 1))
    with pytest.raises(tilewright.InputError, match=r"0\.npz is damaged"):
        compiled(model, max_error=0.01, samples=samples)


def test_one_hard_sample_decides_in_either_half(tmp_path):
    """The layer's columns sum to zero, so a large mean adds to its error and not to its result."""
    n = Net()
    weights = n.weights(WIDTH, WIDTH)
    x = n.Add(n.input(ROWS, WIDTH, name="x"), n.input(ROWS, WIDTH, name="y"))
    n.returning(n.MatMul(x, weights - weights.mean(axis=0), output="total"))
    model = n.save(tmp_path / "model.onnx")
    for seed in range(3):
        calls = [*map(draw, range(5)), draw(50 + seed, mean=300)]
        compiled(model, max_error=0.01, samples=write_samples(tmp_path / "samples", calls))
        assert worst_error(model, calls) < 0.01


def test_the_margin_grows_with_the_spread_and_with_fewer_samples():
    def worst(errors):
        return ErrorBudget(0.01, (None,) * len(errors)).expected_worst(errors)

    assert worst([1.0] * 16) == pytest.approx(1.2)
    assert 1.2 < worst([0.7, 1.0] * 8) < worst([0.4, 1.0] * 8) < worst([0.4, 1.0] * 2)
    assert worst([0.0] + [1.0] * 15) < 4
    assert (worst([0.0] * 4), worst([1, 1, 1, math.inf])) == (0, math.inf)


@pytest.mark.usefixtures("narrow_is_faster")
def test_a_tuned_mix_is_compiled_only_when_it_is_asked_for(model, samples, tmp_path):
    log, budget = tmp_path / "log.db", {"max_error": 1e-5, "samples": samples}
    (mix,) = tilewright.tune(model, log, trials=12, threads=2, tuner="random", **budget).mixes
    tuned, untuned, single, wide = mix.points[:4]
    assert tuned.seconds <= untuned.seconds < single.seconds == wide.seconds
    assert single.label == "best single format: float32"
    result = compiled(model, tuning_log=log, strict=True, **budget)
    assert (result.accuracy.source, result.accuracy.layers) == ("tuned", mix.layers)
    assert result.accuracy.error == pytest.approx(tuned.error)
    plain = compiled(model, tuning_log=log, strict=True)
    assert plain.accuracy is None
    assert not any("rounded" in task.template for task in plain.tasks)
    other = compiled(model, tuning_log=log, max_error=0.01, samples=samples)
    assert other.accuracy.source == "logged times"


@pytest.mark.usefixtures("narrow_is_faster")
def test_samples_that_have_changed_since_tuning(model, samples, tmp_path, caplog):
    log, budget = tmp_path / "log.db", {"max_error": 1e-5, "samples": samples}
    tilewright.tune(model, log, trials=0, threads=2, **budget)
    write_samples(samples, map(draw, range(20, 26)))
    assert compiled(model, tuning_log=log, **budget).accuracy.source == "tuned"
    calls = [{"x": x["x"] / 1000, "y": x["y"] * 1000} for x in map(draw, range(6))]
    write_samples(samples, calls)
    result = compiled(model, tuning_log=log, strict=True, **budget)
    assert "samples have changed" in caplog.text
    assert formats(result)["quiet"] == "float32"
    assert worst_error(model, calls) < 1e-5


def test_formats_that_are_slower_on_this_machine_are_not_taken(model, samples, machine, tmp_path):
    machine.seconds_in_model = lambda s: 2e-3 if s.template.task.op.number_format else 1e-3
    log, budget = tmp_path / "log.db", {"max_error": 0.01, "samples": samples}
    tilewright.tune(model, log, trials=0, threads=2, **budget)
    assert set(formats(compiled(model, tuning_log=log, **budget)).values()) == {"float32"}


@pytest.mark.usefixtures("narrow_is_faster")
@pytest.mark.parametrize(
    "damage",
    ["'{'", """replace(alternative, '"int16', '"int3')""", "replace(alternative, '1e-05', '0.01')"],
)
def test_a_damaged_record_never_breaks_the_budget(damage, model, samples, tmp_path):
    log = tmp_path / "log.db"
    tilewright.tune(model, log, trials=0, threads=2, max_error=0.01, samples=samples)
    with closing(sqlite3.connect(log)) as database, database:
        database.execute("update choices set alternative = replace(alternative, '0.01,', '1e-05,')")
        if "0.01" not in damage:
            database.execute(f"update choices set alternative = {damage}")
    compiled(model, tuning_log=log, max_error=1e-5, samples=samples)
    assert worst_error(model, [draw(30)]) < 1e-5


def test_a_wrong_narrow_kernel_is_never_linked(model, samples, monkeypatch):
    add = ScaledTile.add
    monkeypatch.setattr(ScaledTile, "add", lambda *given: add(*given[:-1], given[-1] * 1.5))
    compiled(model, max_error=1e-4, samples=samples)
    assert worst_error(model, [draw(30)]) < 1e-4


@pytest.mark.parametrize("target", ["neoverse-n1", "znver5"])
def test_errors_for_another_cpu_are_measured_here(target, model, samples):
    result = compiled(model, max_error=0.1, samples=samples, target=target)
    assert set(formats(result).values()) == {"int8"}
    assert 1e-3 < result.accuracy.error < 0.1


def test_a_microcontroller_stays_in_float32(model, samples):
    flags = {"target": "cortex-m4", "max_error": 0.1, "samples": samples}
    result = tilewright.compile(model, model.with_suffix(".a"), **flags)
    assert (set(formats(result).values()), result.accuracy.error) == ({"float32"}, 0)


def test_verify_takes_the_samples_where_random_inputs_would_not_do(tmp_path):
    n = Net()
    model = n.returning(n.Log(n.Sub(n.input(4, 8, name="x"), 1e6))).save(tmp_path / "model.onnx")
    with pytest.raises(tilewright.TilewrightError, match="--samples"):
        compiled(model, verify=True)
    np.savez(tmp_path / "one.npz", x=np.full((4, 8), 2e6, np.float32))
    assert compiled(model, verify=True, samples=tmp_path / "one.npz").verified


BAD_SAMPLES = {
    "has no .npz file": [],
    "at least 4 different samples": [draw(0), draw(1), draw(2), draw(2)],
    "3.npz does not fit model.onnx. The input 'y' is missing": [
        *map(draw, range(3)),
        {"x": draw(3)["x"]},
    ],
    "has the shape [2, 256]": [{name: x[:2] for name, x in draw(0).items()}],
    "is float64": [{name: x.astype(float) for name, x in draw(0).items()}],
    "is NaN throughout": [*map(draw, range(4)), draw(4, mean=np.nan)],
}


@pytest.mark.parametrize("command", ["compile", "tune"])
@pytest.mark.parametrize("message", BAD_SAMPLES)
def test_bad_samples_get_one_message(message, command, model, tmp_path, cli):
    samples = write_samples(tmp_path / "samples", BAD_SAMPLES[message])
    output = tmp_path / ("m.so" if command == "compile" else "m.db")
    done = cli(command, model, "-o", output, "--max-error", 0.01, "--samples", samples)
    assert done.code == 2
    assert message in done.err
    assert not (tmp_path / "m.so").exists()


@pytest.mark.parametrize("command", ["compile", "tune"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-error", "0.01"], "needs --samples"),
        (["--max-error", "0.01", "--samples", "nowhere"], "no samples at nowhere"),
        *((["--max-error", x, "--samples", "."], "between 0 and 1") for x in ("0", "1", "nan")),
    ],
)
def test_a_bad_budget_gets_one_message(flags, message, command, model, tmp_path, cli):
    output = tmp_path / ("m.so" if command == "compile" else "m.db")
    done = cli(command, model, "-o", output, *flags)
    assert (done.code, message in done.err, output.exists()) == (2, True, False)
