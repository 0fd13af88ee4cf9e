"""What release c22ab8a stored opens whole, and its winners are still used.

That release wrote the fixture with `nightly job.toml` and `log export log.db -o log.jsonl`.
"""

import json
import shutil
from dataclasses import asdict

import numpy as np
import onnxruntime
import pytest

import tilewright
from support.paths import FIXTURES
from tilewright.codegen.targets.target import make_target
from tilewright.nightly.job_file import read_job
from tilewright.nightly.release_store import ReleaseStore
from tilewright.tuner.environment import TargetSpec

RELEASED = FIXTURES / "release-c22ab8a"
(ENTRY,) = json.loads((RELEASED / "output/current/manifest.json").read_text())["libraries"]
FLAGS = ("--target", "x86-64-v3", "--threads", 1, "--input-shapes", "x:[2,5,14,14]")

needs_the_target = pytest.mark.skipif(
    not make_target("x86-64-v3", 1).isa.runs_on(make_target(None, 1).machine),
    reason="this machine cannot run x86-64-v3",
)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "released", symlinks=True)


@pytest.fixture(params=["log", "export", "imported export", "upgraded log"])
def stored_log(request, folder, cli):
    """The released records, in each form in which a user may pass them."""
    if request.param == "imported export":
        assert cli("log", "import", folder / "log.jsonl", "-o", folder / "new.db").code == 0
        return folder / "new.db"
    if request.param == "upgraded log":
        assert cli("log", "upgrade", folder / "log.db").code == 0
    return folder / ("log.jsonl" if request.param == "export" else "log.db")


def test_every_row_and_field_is_read(stored_log, cli):
    _, *released = map(json.loads, (RELEASED / "log.jsonl").read_text().splitlines())
    _, *exported = map(json.loads, cli("log", "export", stored_log).out.splitlines())
    assert len(exported) == len(released) == 48
    # A later format may add fields.
    assert [old for old in released if not any(old.items() <= x.items() for x in exported)] == []


@pytest.mark.quick_sample(2)
def test_strict_compile_uses_the_stored_winners(stored_log, folder, cli):
    def compiled(*flags):
        done = cli("compile", folder / "model.onnx", "-o", folder / "m.so", "--json", *flags)
        assert done.code == 0, done.err
        return {task["id"]: task for task in json.loads(done.out)["tasks"]}

    tuned = compiled(*FLAGS, "--strict", "--tuning-log", stored_log, "--machine", ENTRY["machine"])
    assert tuned.keys() == ENTRY["schedules"].keys()
    for task_id, winner in ENTRY["schedules"].items():
        task = tuned[task_id]
        assert (task["schedule"], task["template"]) == ("tuned", winner["template"])
        assert winner["knobs"].items() <= task["knobs"].items()  # later knobs may be added
    assert any(
        task["knobs"] != tuned[task_id]["knobs"] for task_id, task in compiled(*FLAGS).items()
    )


def test_the_job_file_keeps_its_meaning(folder):
    job = read_job(folder / "job.toml")
    assert (job.log, job.output) == (folder / "log.db", folder / "output")
    assert (job.seconds, job.trials, job.timeout, job.cluster) == (180, 30, 30, None)
    (spec,) = job.library_specs
    assert (spec.library, spec.name, spec.model) == ("tiny-1t.so", "tiny", folder / "model.onnx")
    assert (spec.target, spec.input_shapes) == (TargetSpec("x86-64-v3", 1), [{"x": (2, 5, 14, 14)}])
    assert (spec.weight, spec.module.common_name) == (2, "tiny")


def test_the_output_folder_is_read_whole(folder, caplog):
    with ReleaseStore(folder / "output") as store:
        (entry,) = store.published.values()
    assert ENTRY.items() <= asdict(entry).items()
    assert caplog.messages == []


@needs_the_target
def test_the_library_computes_its_model():
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 5, 14, 14), np.float32)}
    (expected,) = onnxruntime.InferenceSession(RELEASED / "model.onnx").run(None, feeds)
    with tilewright.load(RELEASED / "output/current/tiny-1t.so") as model:
        np.testing.assert_allclose(model.run(feeds)["y"], expected, atol=1e-5)


@needs_the_target
def test_the_job_goes_on_from_its_log_and_output(folder, cli):
    job = folder / "job.toml"
    job.write_text(job.read_text().replace("trials = 30", "trials = 0"))
    done = cli("nightly", job, "--json")
    assert done.code == 0, done.out + done.err
    (library,) = json.loads(done.out)["libraries"]
    # A list of threads makes it a variant, which is published once more for its own prefix.
    assert (library["outcome"], "C symbols" in library["reason"]) == ("published", True)
    assert (folder / "output/current").resolve().name == "0002"
    assert (folder / "output/releases/0001/tiny-1t.so").exists()
