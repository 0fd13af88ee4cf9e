"""Nightly jobs and `compare` take libraries with ranges, several sets of sizes, and state."""

import json

import pytest

import tilewright
from support.nights import outcomes, summary, write_job
from support.sized_models import (
    CACHED,
    write_caching_decoder,
    write_pooling_encoder,
    write_sized_samples,
)
from tilewright.comparison import job as comparison_job
from tilewright.measure.evaluate import libraries
from tilewright.measure.requests import RaceLibraries
from tilewright.nightly.job_file import read_job


def test_a_list_gives_several_libraries_and_a_list_within_it_one(tmp_path):
    shapes = ["x:[1,4]", "x:[1..8,4]", ["x:[1,4]", "x:[2,6]"]]
    job = read_job(write_job(tmp_path, {"path": "m.onnx", "input_shapes": shapes}))
    assert [(spec.library, spec.module.name) for spec in job.library_specs] == [
        ("m-1x4.so", "model_1x4"),
        ("m-1to8x4.so", "model_1to8x4"),
        ("m-1x4+2x6.so", "model_1x4_2x6"),
    ]
    assert job.library_specs[2].input_shapes == [{"x": (1, 4)}, {"x": (2, 6)}]


def test_state_that_cannot_be_read_is_refused_before_the_job_starts(tmp_path):
    with pytest.raises(tilewright.InputError, match="model 1: Cannot read 'past' as state"):
        read_job(write_job(tmp_path, {"path": "m.onnx", "state": "past"}))


def test_a_library_with_state_is_checked_timed_and_published(tmp_path, cli, machine, monkeypatch):
    monkeypatch.setattr(libraries, "SECONDS", 0)
    write_caching_decoder(tmp_path / "m.onnx")
    model = {"path": "m.onnx", "threads": 1, **CACHED}
    assert cli("nightly", write_job(tmp_path, model)).code == 0
    (entry,) = json.loads((tmp_path / "artifacts/current/manifest.json").read_text())["libraries"]
    assert entry["inputs"] == {"x": [1, 4, 64], "past": [1, 11, 64]}
    assert [own["x"] for own in entry["variants"]] == [[1, 1, 64], [1, "1..4", 64]]
    assert entry["state"] == {"past": "present"}
    (race,) = (r for r in machine.requests if isinstance(r, RaceLibraries))
    assert [[x["x"].shape[1] for x in calls] for calls in race.inputs] == [[3, 1]]

    cli("nightly", tmp_path / "nightly.toml")
    assert outcomes(tmp_path) == {"m.so": "unchanged"}
    shorter = model | {"input_shapes": "x:[1,2..4,64] past:[1,0..11,64]"}
    cli("nightly", write_job(tmp_path, shorter))
    assert summary(tmp_path)["libraries"][0]["reason"] == "The input shapes have changed."


def test_compare_takes_samples_of_any_size_in_the_range(tmp_path, monkeypatch):
    monkeypatch.setattr(comparison_job, "take_turns", lambda calls: dict.fromkeys(calls, 1.0))
    model = write_pooling_encoder(tmp_path / "m.onnx")
    library = tilewright.compile(model, tmp_path / "m.so", input_shapes="x:[1,1..6,64]").library
    for samples, tokens in ((write_sized_samples(tmp_path / "samples", 3, 1, 5), 3), (None, 6)):
        result = tilewright.compare(model, library, samples=samples)
        exact = [row for row in result.engines if row.precision in (None, "float32")]
        assert all(row.error < 1e-5 for row in exact if row.status != "not installed")
        assert result.timed_shapes == ({"x": (1, tokens, 64)},)
    with pytest.raises(tilewright.InputError, match=r"0\.npz does not fit.*1\.\.6"):
        tilewright.compare(model, library, samples=write_sized_samples(tmp_path / "long", 7))
