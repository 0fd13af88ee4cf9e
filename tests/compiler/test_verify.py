"""`--verify` and a nightly job pass a library only after comparing finite values."""

import numpy as np
import pytest

import tilewright
from support.nets import Net
from tilewright.compiler.references import reference_runs
from tilewright.compiler.verify import first_problem
from tilewright.graph.frontends.load import load_model
from tilewright.runtime.random_inputs import run_on_samples
from tilewright.search_space.schedule import Schedule


def behind_a_layer(n, x):
    return n.Conv(x, n.weights(8, 8, 3, 3), output="layer")


def image(n):
    return n.input(1, 8, 6, 6)


PICKY = {
    "logarithm": lambda n: behind_a_layer(n, n.Log(image(n))),
    "of a negative": lambda n: behind_a_layer(n, n.Sqrt(n.Neg(image(n)))),
    "above one": lambda n: behind_a_layer(n, n.Acosh(image(n))),
    "pixel values": lambda n: behind_a_layer(n, n.Log(n.Sub(image(n), 15.0))),
    "overflow": lambda n: behind_a_layer(n, n.Exp(n.Mul(image(n), 200.0))),
    "two domains": lambda n: behind_a_layer(n, n.Add(n.Log(image(n)), n.Log(n.Neg(image(n))))),
    "a count": lambda n: behind_a_layer(n, n.Log(n.Cast(n.input(1, 8, 6, 6, dtype="int32"), to=1))),
    "a narrow domain": lambda n: behind_a_layer(n, n.Asin(n.Div(n.Sub(image(n), 7.5), 2.5))),
    "a mask as divisor": lambda n: behind_a_layer(
        n, n.Div(image(n), n.Cast(n.input(1, 8, 6, 6, dtype="bool"), to=1))
    ),
    "hidden by ArgMax": lambda n: n.ArgMax(behind_a_layer(n, n.Log(image(n))), axis=1),
}


@pytest.mark.parametrize("name", PICKY)
@pytest.mark.quick_sample(4)
def test_a_wrong_layer_is_found_where_normal_inputs_give_nan(name, tmp_path, monkeypatch):
    n = Net()
    model = n.returning(PICKY[name](n)).save(tmp_path / "net.onnx")
    assert tilewright.compile(model, tmp_path / "net.so", verify=True).verified
    packed = Schedule.packed
    monkeypatch.setattr(
        Schedule, "packed", lambda self, at, weights: packed(self, at, weights[::-1])
    )
    with pytest.raises(tilewright.TilewrightError, match="The library is wrong"):
        tilewright.compile(model, tmp_path / "wrong.so", verify=True)


@pytest.mark.parametrize("dtype", ["int64", "float32"])
@pytest.mark.parametrize("penalty", [-1e4, float(np.finfo("f").min)])
def test_a_mask_does_not_hide_wrong_scores(dtype, penalty, tmp_path, monkeypatch):
    n = Net()
    scores = n.MatMul(n.input(16, 8), n.weights(8, 16))
    mask = n.Cast(n.input(1, 16, dtype=dtype), to=1)
    n.returning(n.Softmax(n.Add(scores, n.Mul(n.Sub(1.0, mask), penalty))))
    model = n.save(tmp_path / "n.onnx")
    assert tilewright.compile(model, tmp_path / "n.so", verify=True).verified
    packed = Schedule.packed
    monkeypatch.setattr(
        Schedule, "packed", lambda self, at, weights: packed(self, at, weights[::-1])
    )
    with pytest.raises(tilewright.TilewrightError, match="The library is wrong"):
        tilewright.compile(model, tmp_path / "wrong.so", verify=True)


def test_rounding_at_a_threshold_is_no_error_in_a_model_of_integers(tmp_path):
    n = Net()
    x = n.Div(n.Cast(n.input(1, 16, 96, 96, dtype="uint8"), to=1), 255.0)
    y = n.Conv(n.Relu(n.Conv(x, n.weights(32, 16, 3, 3))), n.weights(32, 32, 3, 3))
    n.returning(n.Cast(n.Mul(y, 255.0), to=6))
    assert tilewright.compile(n.save(tmp_path / "n.onnx"), tmp_path / "n.so", verify=True).verified


def test_nan_between_a_layer_and_an_arg_max_is_seen(tmp_path):
    n = Net()
    n.returning(n.ArgMax(n.Sqrt(n.Sub(n.Tanh(behind_a_layer(n, image(n))), 2.0), output="root")))
    with pytest.raises(tilewright.TilewrightError, match="'root' is NaN"):
        tilewright.compile(n.save(tmp_path / "n.onnx"), tmp_path / "n.so", verify=True)


@pytest.mark.parametrize("hidden", [False, True])
def test_a_model_that_is_never_finite_cannot_be_verified(hidden, tmp_path, cli):
    n = Net()
    y = behind_a_layer(n, n.Log(n.Neg(n.Exp(image(n)))))
    model = n.returning(n.Greater(y, 0.0) if hidden else y).save(tmp_path / "net.onnx")
    done = cli("compile", model, "-o", tmp_path / "net.so", "--verify")
    assert done.code == 1
    assert "is NaN or infinite" in " ".join(done.err.split())
    assert not (tmp_path / "net.so").exists()


def test_a_nightly_job_does_not_publish_what_it_cannot_verify(tmp_path, cli):
    n = Net()
    n.returning(behind_a_layer(n, n.Log(n.Neg(n.Exp(image(n)))))).save(tmp_path / "net.onnx")
    job = 'log = "t.db"\noutput = "out"\ntime = "20s"\ntrials = 0\n[[models]]\npath = "net.onnx"\n'
    (tmp_path / "job.toml").write_text(job)
    done = cli("nightly", tmp_path / "job.toml")
    assert done.code == 1
    assert "cannot be verified" in " ".join((done.out + done.err).split())
    assert not list(tmp_path.glob("out/**/*.so"))


def test_an_output_that_is_infinite_in_part_is_verified_on_the_rest(tmp_path):
    n = Net()
    n.returning(n.Add(n.input(4, 4), np.triu(np.full((4, 4), -np.inf, "f"), 1)))
    assert tilewright.compile(n.save(tmp_path / "n.onnx"), tmp_path / "n.so", verify=True).verified


def test_an_output_that_is_all_rounding_noise_verifies_nothing(tmp_path):
    n = Net()
    graph = load_model(
        n.returning(n.Sin(n.Mul(n.Exp(n.input(3)), 1e9))).save(tmp_path / "n.onnx")
    ).graph
    references = reference_runs(graph)
    garbage = [{name: x + 5 for name, x in run.outputs.items()} for run in references]
    with pytest.raises(tilewright.TilewrightError, match="rounding alone"):
        first_problem(references, garbage)


def test_a_model_is_timed_on_inputs_that_give_no_nan(tmp_path):
    n = Net()
    n.returning(PICKY["logarithm"](n)).compiled(tmp_path)
    _, results = run_on_samples(tilewright.load(tmp_path / "net.so"))
    assert np.isfinite(results["layer"]).all()
