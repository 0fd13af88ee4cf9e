"""Whole nights."""

import hashlib
import json
import os
import shutil
import signal
from contextlib import suppress

import pytest

import tilewright
from support import planted, processes
from support.nights import outcomes, published, summary, write_dense, write_job
from support.paths import FIXTURES
from support.tuning import WINNER, fault_of, kernels_of
from tilewright.codegen import ir
from tilewright.codegen.targets.target import make_target
from tilewright.measure.outcome import Failure
from tilewright.measure.requests import RunLibrary
from tilewright.measure.timing.race import Race
from tilewright.nightly import gate, release_store, tuning
from tilewright.nightly.release_store import ReleaseStore
from tilewright.search_space.registry import BUILT_IN

A, B = {"path": "a.onnx", "threads": 1}, {"path": "b.onnx", "threads": 1}


@pytest.fixture
def folder(tmp_path, only_template):
    """With two models of one task, whose fallback is far slower than one other schedule."""
    only_template(planted.SlowFallback)
    write_dense(tmp_path / "a.onnx", seed=1)
    write_dense(tmp_path / "b.onnx", seed=2)
    return tmp_path


def plant(monkeypatch, stage):
    """Ends each generic kernel with one more stage, as a bad release might."""

    def spoilt(emit):
        def with_stage(template, b, config, inputs, output):
            emit(template, b, config, inputs, output)
            with b.parallel(1):
                stage(b, output.result.pointer)

        return with_stage

    for kind in BUILT_IN.replacing_tunable().templates:
        monkeypatch.setattr(kind, "emit", spoilt(kind.emit))


def dawdle(b, result):
    with b.loop(300_000):
        scratch = b.shared("float32", 1)
        b.store(scratch, ir.unary("sqrt", b.load(scratch)))


def miscount(b, result):
    b.store(result, b.load(result) + 0.01)


def crash(b, result):
    b.store(result + (1 << 45), b.load(result))


@pytest.mark.real_workers
@pytest.mark.slow
def test_three_nights(folder, cli, sql, monkeypatch):
    job, log = write_job(folder, A, B, trials=50), folder / "tuning.db"
    assert cli("nightly", job).code == 0
    assert outcomes(folder) == {"a.so": "published", "b.so": "published"}
    first = published(folder)
    assert list(first) == ["a.h", "a.so", "b.h", "b.so", "manifest.json"]
    for entry in json.loads(first["manifest.json"][0])["libraries"]:
        assert entry["sha256"] == hashlib.sha256(first[entry["library"]][0]).hexdigest()
        assert [x["knobs"] for x in entry["schedules"].values()] == [{"fault": "none"}]
    assert tilewright.load(folder / "artifacts/current/a.so").inputs[0].shape == (9, 21)

    done = cli("nightly", job, "--json")
    assert (done.code, json.loads(done.out)) == (0, summary(folder))
    assert outcomes(folder) == {"a.so": "unchanged", "b.so": "unchanged"}
    assert (published(folder), summary(folder)["release"]) == (first, None)
    # The fallback and the winner were measured again, and nothing else was left to try.
    assert sorted(row[0] for row in sql(log, "SELECT count(*) FROM trials GROUP BY knobs")) == [
        1,
        2,
        2,
    ]

    (folder / "a.onnx").write_bytes((folder / "a.onnx").read_bytes()[:500])
    plant(monkeypatch, dawdle)
    done = cli("nightly", job)
    assert (done.code, outcomes(folder)) == (1, {"a.so": "failed", "b.so": "regression"})
    assert published(folder) == first
    corrupt, slow = summary(folder)["libraries"]
    assert "a.onnx" in corrupt["reason"] and slow["seconds"] > slow["previous_seconds"]
    for text in (
        done.out,
        *((folder / f"artifacts/summary.{x}").read_text() for x in ("md", "html")),
    ):
        assert "1 failed, 1 regressed" in text and "a.onnx" in text and slow["reason"][12:] in text
    nights = sql(log, "SELECT outcome FROM nights WHERE library = 'b.so' ORDER BY created_at")
    assert nights == [("published",), ("unchanged",), ("regression",)]
    assert "Each published library" in (folder / "artifacts/report.html").read_text()


def test_what_is_faster_is_published_and_the_rest_is_kept(folder, cli):
    cli("nightly", write_job(folder, A, B))
    first = published(folder)
    assert cli("nightly", write_job(folder, A, trials=50)).code == 0
    (library,), second = summary(folder)["libraries"], published(folder)
    assert (library["outcome"], len(library["changed_tasks"])) == ("published", 1)
    assert second["a.so"] != first["a.so"] and second["b.so"] == first["b.so"]
    assert "no longer makes" in summary(folder)["notices"][0]
    assert (folder / "artifacts/releases/0001/a.so").read_bytes() == first["a.so"][0]


@pytest.mark.real_workers
@pytest.mark.slow
def test_a_changed_model_is_published_though_slower_but_never_if_wrong(folder, cli, monkeypatch):
    cli("nightly", job := write_job(folder, A))
    write_dense(folder / "a.onnx", seed=3)
    first = published(folder)
    for fault, reason in [(miscount, "In the output"), (crash, "Segmentation fault")]:
        with monkeypatch.context() as patch:
            plant(patch, fault)
            assert (cli("nightly", job).code, published(folder)) == (1, first)
        assert reason in summary(folder)["libraries"][0]["reason"]
    plant(monkeypatch, dawdle)
    assert (cli("nightly", job).code, outcomes(folder)) == (0, {"a.so": "published"})


@pytest.mark.slow
def test_a_published_library_that_is_wrong_or_altered_is_replaced(folder, cli, monkeypatch):
    with monkeypatch.context() as patch:
        plant(patch, miscount)
        patch.setattr(gate.Verification, "problem", lambda *_: None)
        cli("nightly", job := write_job(folder, A))
    assert "The one before is wrong" in cli("nightly", job).out
    right = published(folder)["a.so"][0]
    for name in ("a.so", "a.h", "manifest.json"):
        (folder / "artifacts/current" / name).write_bytes(b"")
        assert (cli("nightly", job).code, published(folder)["a.so"][0]) == (0, right)
        assert published(folder)[name][0]


def test_a_library_that_cannot_be_raced_here_is_not_replaced(folder, cli):
    cli("nightly", job := write_job(folder, A))
    manifest = folder / "artifacts/current/manifest.json"
    manifest.write_text(manifest.read_text().replace('"extensions": []', '"extensions": ["amx"]'))
    first = published(folder)
    done = cli("nightly", write_job(folder, A, trials=50))
    assert (done.code, "cannot run it" in done.out, published(folder)) == (1, True, first)
    assert "changed its threads" in cli("nightly", write_job(job.parent, A | {"threads": 2})).out


def test_an_option_of_the_import_publishes_again_unless_it_is_the_default(folder, cli):
    for limit, outcome in ((None, "published"), (100_000, "unchanged"), (7, "published")):
        done = cli("nightly", write_job(folder, A | ({"loop_limit": limit} if limit else {})))
        assert outcomes(folder) == {"a.so": outcome}
    assert "where the model is cut, or its bounds" in done.out


def test_a_new_prefix_is_not_blamed_on_the_job_file(folder, cli):
    cli("nightly", job := write_job(folder, A))
    manifest = folder / "artifacts/current/manifest.json"
    manifest.write_text(manifest.read_text().replace('_name": "model"', '_name": "older"'))
    assert "now have the prefix model." in cli("nightly", job).out


def involves_the_winner(request):
    return "none" in map(fault_of, kernels_of(request))


def test_an_incumbent_that_has_gone_wrong_is_replaced(folder, cli, sql, machine):
    cli("nightly", job := write_job(folder, A, trials=50))
    machine.failure = lambda request: involves_the_winner(request) and Failure("wrong_result", "")
    cli("nightly", job)
    assert sql(folder / "tuning.db", WINNER) == [('{"fault":"dawdles"}',)]


@pytest.mark.parametrize("failures", [2, 100])
@pytest.mark.slow
def test_a_winner_outlives_a_bad_night(failures, folder, cli, sql, machine):
    cli("nightly", write_job(folder, A, trials=50))
    left, job = iter(range(failures)), write_job(folder, A)

    def stall(request):
        stalls = involves_the_winner(request) and next(left, None) is not None
        return stalls and Failure("run_timeout", "planted")

    machine.failure = stall
    assert cli("nightly", job).code == (failures > 2)
    machine.failure = lambda request: None
    assert cli("nightly", job).code == 0
    assert sql(folder / "tuning.db", WINNER) == [('{"fault":"none"}',)]


@pytest.mark.slow
def test_nothing_but_a_real_change_spares_a_slower_library_its_race(
    folder, cli, machine, monkeypatch
):
    cli("nightly", write_job(folder, {"path": "a.onnx"}))
    first, calls = published(folder), iter(range(100))
    plant(monkeypatch, dawdle)

    def killed_once(request):
        return isinstance(request, RunLibrary) and next(calls) == 1 and Failure("crash", "planted")

    machine.failure = killed_once
    here = make_target()
    named = {"targets": here.name, "threads": here.threads, "machine": here.machine.name}
    cli("nightly", write_job(folder, {"path": "a.onnx", **named}))
    assert (outcomes(folder), published(folder)) == ({"a.so": "regression"}, first)


def test_a_night_on_fewer_cores_replaces_nothing(folder, cli, monkeypatch):
    for cores in (2, 1):
        monkeypatch.setattr(
            "tilewright.codegen.targets.target.usable_cores", lambda cores=cores: cores
        )
        done = cli("nightly", write_job(folder, {"path": "a.onnx"}))
    assert outcomes(folder) == {"a.so": "failed"} and "only 1 of its threads" in done.out


@pytest.mark.parametrize("lost", ["a.h", "manifest.json", "a.so"])
@pytest.mark.quick_sample(1)
def test_a_lost_file_costs_no_other(lost, folder, cli, monkeypatch):
    cli("nightly", job := write_job(folder, A, B))
    first, path = published(folder), folder / "artifacts/current" / lost
    (folder / "a.onnx").write_bytes(b"corrupt")
    write_dense(folder / "b.onnx", seed=3)
    if lost == "a.so":  # while the job runs
        monkeypatch.setattr(tuning.TuningPhase, "run", lambda *_: path.unlink())
    else:
        path.unlink()
    cli("nightly", job)
    assert outcomes(folder) == {"a.so": "failed", "b.so": "published"}
    assert published(folder).get("a.so") == (None if lost == "a.so" else first["a.so"])


def test_a_model_that_breaks_the_tuner_does_not_stop_the_others(folder, cli, monkeypatch):
    tune = tuning.tune_workloads

    def choking(job, weighted, *rest):
        assert all(model.variants[0].name != "a" for model in weighted), "planted"
        return tune(job, weighted, *rest)

    monkeypatch.setattr(tuning, "tune_workloads", choking)
    missing, far = {"path": "none.onnx"}, A | {"name": "gpu", "targets": "cuda-emulated"}
    assert cli("nightly", write_job(folder, A, B, missing, far, trials=50)).code == 1
    assert list(outcomes(folder).values()) == ["published", "published", "failed", "failed"]
    (error,) = summary(folder)["errors"]
    assert "a.so" in error and "planted" in error and summary(folder)["trials"] == 3


@pytest.mark.slow
def test_the_budget_follows_the_weights(tmp_path, cli, sql):
    for name, rows in [("a", 40), ("b", 41)]:
        write_dense(tmp_path / f"{name}.onnx", rows=rows)
    heavy = B | {"weight": 1000}
    assert cli("nightly", write_job(tmp_path, A, heavy, A | {"threads": [2]}, trials=24)).code == 0
    counts = "SELECT count(*) FROM trials JOIN tasks ON task_id = tasks.id GROUP BY threads, title"
    (minor,), (weighty,), (other_target,) = sql(tmp_path / "tuning.db", counts)
    assert weighty >= 16 and other_target == 1 and minor + weighty == 26


def test_shapes_and_threads_each_get_a_library(tmp_path, cli):
    write_dense(tmp_path / "a.onnx", rows="N")
    job = write_job(
        tmp_path, {"path": "a.onnx", "threads": [1, 2], "input_shapes": ["x:[1,21]", "x:[8,21]"]}
    )
    assert cli("nightly", job).code == 0
    for threads, rows in [(1, 1), (1, 8), (2, 1), (2, 8)]:
        model = tilewright.load(tmp_path / f"artifacts/current/a-{threads}t-{rows}x21.so")
        assert (model._manifest.threads, model.inputs[0].shape) == (threads, (rows, 21))


def race(*ratios):
    """Of twenty rounds for each load."""
    return Race((1.0,) * 60, tuple(ratio for ratio in ratios for _ in range(20)))


@pytest.mark.parametrize(
    ("ratios", "outcome"),
    [
        ((0.97, 0.98, 0.96), "published"),
        ((0.995, 0.995, 0.995), "unchanged"),
        ((0.9, 0.9, 1.0), "unchanged"),
        ((1.02, 1.02, 1.02), "unchanged"),
        ((1.2, 1.2, 1.0), "unchanged"),
        ((1.04, 1.05, 1.04), "regression"),
    ],
)
def test_a_difference_must_show_in_every_load(ratios, outcome):
    assert gate.decision_of(race(*ratios)).outcome == outcome


def test_a_busy_machine_publishes_no_rival(folder, cli, machine, monkeypatch):
    with monkeypatch.context() as patch:
        plant(patch, dawdle)
        cli("nightly", job := write_job(folder, A))
    machine.busy = lambda: True
    assert "too busy" in cli("nightly", job).out and outcomes(folder) == {"a.so": "unchanged"}


def test_messages_name_the_model_and_the_keys(tmp_path, cli):
    write_dense(tmp_path / "a.onnx", rows="N")
    job = write_job(tmp_path, A)
    job.write_text(job.read_text().replace("tuning.db", "logs/tuning.db"))
    assert cli("nightly", job).code == 0
    (notice,) = summary(tmp_path)["notices"]
    assert notice.startswith("a: ") and notice.endswith("with input_shapes.")


def test_a_second_job_does_not_start(folder, cli):
    with ReleaseStore(folder / "artifacts"):
        done = cli("nightly", write_job(folder, A))
    assert (done.code, "Another job" in done.err) == (1, True)
    assert not (folder / "tuning.db").exists() and not (folder / "artifacts/summary.json").exists()


def test_a_bad_log_is_in_the_summary(folder, cli):
    (folder / "tuning.db").write_text("notes")
    assert cli("nightly", write_job(folder, A)).code == 1
    assert "not a tuning log" in summary(folder)["errors"][0] and not summary(folder)["ok"]


@pytest.mark.slow
def test_sigterm_ends_it_cleanly_and_the_next_run_goes_on(model, tmp_path, sql, cli):
    job, log = write_job(tmp_path, {"path": str(model)}, trials=10**6), tmp_path / "tuning.db"
    night = processes.start_python("-m", "support.load", "nightly", job)
    assert any("Tuning for" in line for line in night.stderr)
    processes.wait_until(lambda: sql(log, "SELECT count(*) FROM trials")[0][0] > 10)
    workers = processes.children(night.pid)
    for pid in (*workers, night.pid):  # as systemd does, and in the worst order
        os.kill(pid, signal.SIGTERM)
    err = night.communicate(timeout=60)[1]
    assert (night.returncode, "Traceback" in err) == (130, False)
    assert summary(tmp_path)["interrupted"] and outcomes(tmp_path) == {"small.so": "skipped"}
    assert workers and not any(map(processes.status, workers))
    trials = set(sql(log, "SELECT id, status FROM trials"))
    assert {status for _, status in trials} == {"ok"}
    assert cli("nightly", write_job(tmp_path, {"path": str(model)})).code == 0
    assert trials < set(sql(log, "SELECT id, status FROM trials"))


def test_a_signal_publishes_what_has_passed_and_spares_the_switch(folder, cli, monkeypatch):
    decide, sync = gate.ReleaseGate.decide, release_store._sync

    def second_is_interrupted(own, fresh, before):
        if fresh.entry.name == "b":
            signal.raise_signal(signal.SIGTERM)
        return decide(own, fresh, before)

    monkeypatch.setattr(gate.ReleaseGate, "decide", second_is_interrupted)
    monkeypatch.setattr(
        release_store, "_sync", lambda p: signal.raise_signal(signal.SIGTERM) or sync(p)
    )
    assert cli("nightly", write_job(folder, A, B)).code == 130
    assert list(published(folder)) == ["a.h", "a.so", "manifest.json"]


class Killed(BaseException):
    """Nothing handles it."""


def test_a_kill_at_any_step_of_publishing_leaves_one_whole_release(folder, cli, monkeypatch):
    cli("nightly", write_job(folder, A, B))
    old, output = {name: x[0] for name, x in published(folder).items()}, folder / "artifacts"
    shutil.copytree(output, folder / "before", symlinks=True)
    seen = []
    for step in range(1, 100):
        shutil.rmtree(output)
        shutil.copytree(folder / "before", output, symlinks=True)
        with ReleaseStore(output) as open_, monkeypatch.context() as patch, suppress(Killed):
            for name in ("a.so", "a.h", "b.so", "b.h"):
                open_.draft(name).write_bytes(b"new")
            left = iter(range(step - 1))
            for name in ("link", "fsync", "rename", "replace", "symlink", "mkdir"):
                patch.setattr(os, name, dying(getattr(os, name), left))
            open_.publish(list(open_.published.values()))
            break
        now = {name: x[0] for name, x in published(folder).items()}
        assert now in (old, {**dict.fromkeys(old, b"new"), "manifest.json": old["manifest.json"]})
        seen.append(now == old)
    assert len(seen) > 10 and seen[0] and not seen[-1]


def dying(function, left):
    def call(*arguments, **keywords):
        if next(left, None) is None:
            raise Killed
        return function(*arguments, **keywords)

    return call


def test_a_released_output_is_carried_on_and_old_releases_go(folder, cli, monkeypatch):
    """It was copied with its link followed, as a CI cache may do."""
    released = FIXTURES / "output-1"
    shutil.copytree(released, folder / "artifacts/current")
    monkeypatch.setattr(release_store, "KEPT_RELEASES", 2)
    for seed in range(2):
        write_dense(folder / "a.onnx", seed)
        assert cli("nightly", write_job(folder, A)).code == 0
    assert published(folder)["old.so"][0] == (released / "old.so").read_bytes()
    assert sorted(path.name for path in (folder / "artifacts/releases").iterdir()) == [
        "0002",
        "0003",
    ]
