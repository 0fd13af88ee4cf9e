"""Nights with an error budget: what is published, and what must not stay so."""

import json
import shutil

import numpy as np
import pytest

import tilewright
from support.nights import (
    int16_is_faster,
    outcomes,
    published,
    summary,
    write_deep_dense,
    write_job,
    write_samples,
)
from tilewright.graph.compare import relative_error
from tilewright.graph.frontends.load import load_model
from tilewright.measure.requests import RaceLibraries, RunLibrary
from tilewright.measure.timing.race import Race
from tilewright.nightly import gate, tuning
from tilewright.tuner.selection.formats import FormatSelector

EXACT = {"path": "a.onnx", "threads": 1, "samples": "samples"}
LOOSE, TIGHT = EXACT | {"max_error": 0.002}, EXACT | {"max_error": 0.0002}


@pytest.fixture
def night(tmp_path, cli, machine):
    """Runs a job, in whose race tonight's library takes `ratio` of the published one's time."""
    write_deep_dense(tmp_path / "a.onnx")
    write_samples(tmp_path / "samples")
    machine.seconds = machine.seconds_in_model = int16_is_faster

    def run(*models, ratio=2.0, trials=0):
        race = Race((1.0,) * 60, (ratio,) * 60)
        machine.failure = lambda request: isinstance(request, RaceLibraries) and race
        machine.requests.clear()
        return cli("nightly", write_job(tmp_path, *models, trials=trials))

    return run


def entries(folder):
    listed = json.loads(published(folder)["manifest.json"][0])["libraries"]
    return {entry["library"]: entry for entry in listed}


def measured_error(folder, library="a.so"):
    graph = load_model(folder / "a.onnx").graph
    samples = [dict(np.load(path)) for path in (folder / "samples").iterdir()]
    with tilewright.load(folder / "artifacts/current" / library) as model:
        return max(relative_error(model.run(x), graph.evaluate(x)) for x in samples)


@pytest.mark.slow
def test_each_budget_of_a_model_is_kept_and_recorded(night, tmp_path, machine, monkeypatch):
    monkeypatch.setattr(gate, "INPUTS_AT_ONCE", 3)
    done = night(LOOSE, TIGHT | {"name": "tight"}, EXACT | {"name": "exact"})
    assert (done.code, summary(tmp_path)["notices"]) == (0, [])
    listed, pages = entries(tmp_path), [done.out]
    pages += [(tmp_path / f"artifacts/summary.{x}").read_text() for x in ("md", "html")]
    assert "accuracy" not in listed["exact.so"] and measured_error(tmp_path, "exact.so") < 1e-5
    for library, budget in zip(summary(tmp_path)["libraries"], (0.002, 0.0002), strict=False):
        accuracy = listed[library["library"]]["accuracy"]
        assert accuracy == library["accuracy"] and accuracy["max_error"] == budget
        error = measured_error(tmp_path, library["library"])
        assert budget / 10 < error == pytest.approx(accuracy["error"], rel=0.02)
        assert all(f"{accuracy['error']:.2g} of {budget}" in page for page in pages)
    samples = {np.load(path)["x"].tobytes() for path in (tmp_path / "samples").iterdir()}
    checked = [x for r in machine.requests if isinstance(r, RunLibrary) for (x,) in r.inputs]
    raced = [x for r in machine.requests if isinstance(r, RaceLibraries) for (x,) in r.inputs]
    assert (len(checked), len(raced)) == (3 * 8, 3)
    assert {x["x"].tobytes() for x in checked + raced} == samples


def test_a_library_that_may_round_too_much_gives_way_to_a_slower_one(night, tmp_path):
    night(LOOSE)
    for stricter, most in [(TIGHT, 0.0002), (EXACT, 1e-5)]:
        assert measured_error(tmp_path) > most
        done = night(stricter)
        assert (done.code, outcomes(tmp_path)) == (0, {"a.so": "published"})
        assert "the job file asks for" in done.out and measured_error(tmp_path) < most


@pytest.mark.slow
def test_a_looser_budget_must_win_its_race(night, tmp_path):
    night(EXACT)
    assert "accuracy" not in summary(tmp_path)["libraries"][0]
    for model in (TIGHT, LOOSE):
        before = published(tmp_path)
        night(model, ratio=1.0)
        assert (outcomes(tmp_path), published(tmp_path)) == ({"a.so": "unchanged"}, before)
        night(model, ratio=0.5)
        assert entries(tmp_path)["a.so"]["accuracy"]["max_error"] == model["max_error"]
        assert summary(tmp_path)["libraries"][0]["changed_tasks"]


@pytest.mark.slow
def test_a_rollback_to_a_looser_budget_lasts_one_night(night, tmp_path):
    night(LOOSE)
    night(TIGHT)
    (current := tmp_path / "artifacts/current").unlink()
    current.symlink_to("releases/0001")
    assert night(TIGHT).code == 0 and measured_error(tmp_path) < 0.0002


@pytest.mark.parametrize(
    ("outlier", "replaced"), [(205, "not safely within"), (400, "over the budget"), (0, None)]
)
@pytest.mark.quick_sample(1)
def test_the_published_library_must_suit_new_samples(outlier, replaced, night, tmp_path):
    night(LOOSE)
    before = published(tmp_path)
    write_samples(tmp_path / "samples", seed=1, outlier=outlier)
    done = night(LOOSE, ratio=1.0)
    assert (done.code, published(tmp_path) == before) == (0, not replaced)
    assert (replaced or "unchanged") in done.out and measured_error(tmp_path) < 0.002 / 1.2


@pytest.mark.slow
def test_a_library_that_cannot_be_replaced_does_not_pass_for_fine(night, tmp_path, monkeypatch):
    night(LOOSE)
    before = published(tmp_path)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(tuning.TuningPhase, "run", interrupt)
        assert (night(LOOSE).code, outcomes(tmp_path)) == (130, {"a.so": "skipped"})
        assert (night(TIGHT).code, outcomes(tmp_path)) == (1, {"a.so": "failed"})
        write_samples(tmp_path / "samples", seed=1)
        assert "chosen on other samples" in night(LOOSE).out
    shutil.rmtree(tmp_path / "samples")
    done = night(TIGHT)
    assert "There are no samples" in done.out and "max_error of 0.002, and the job" in done.out
    assert (done.code, published(tmp_path)) == (1, before)


def test_bad_samples_fail_only_their_own_library(night, tmp_path):
    np.savez(tmp_path / "short.npz", x=np.zeros((2, 128), np.float32))
    few, unfit = {"name": "few", "samples": "samples/0.npz"}, {"name": "b", "samples": "short.npz"}
    night(LOOSE | few, EXACT | unfit, EXACT | {"samples": "samples/0.npz"})
    few, unfit, fine = summary(tmp_path)["libraries"]
    assert "at least 4" in few["reason"] and "does not fit" in unfit["reason"]
    assert fine["outcome"] == "published"


@pytest.mark.slow
def test_formats_are_chosen_at_most_once_a_night_and_again_only_if_there_is_time(
    night, monkeypatch
):
    def times_chosen():
        assert night(LOOSE, trials=1).code == 0
        return len(chosen)

    chosen, profile = [], FormatSelector._profile
    monkeypatch.setattr(FormatSelector, "_profile", lambda *x: chosen.append(1) or profile(*x))
    assert (times_chosen(), times_chosen()) == (1, 2)
    monkeypatch.setattr(tuning, "CHOOSING_SECONDS", 1800)
    assert times_chosen() == 2
