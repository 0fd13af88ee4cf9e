"""Timing goes on until it is settled, and a busy machine crowns nobody."""

import itertools
import json
import os
import random
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import tilewright
from support import planted, processes
from support.nets import Net
from support.tuning import DENSE, WINNER, tune_planted
from tilewright.codegen.targets.target import make_target
from tilewright.measure import load_monitor
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.outcome import OutOfTime
from tilewright.measure.timing import contention
from tilewright.measure.timing.race import FEWEST_ROUNDS, TRIAL_ROUNDS, Race, compare, run_race
from tilewright.tuner import session
from tilewright.tuner.job import TuneJob, run_tune
from tilewright.tuner.scheduling import task_scheduler
from tilewright.tuner.selection.model import ModelSelector
from tilewright.tuner.selection.task import TaskSelector


def rounds(timer, speed, noise):
    """The mean length of a comparison on a simulated machine."""
    rng = random.Random(0)
    races = [
        timer(lambda: rng.lognormvariate(0, noise), lambda: speed * rng.lognormvariate(0, noise))
        for _ in range(200)
    ]
    return sum(len(race.challenger) for race in races) / len(races)


def test_a_trial_is_sampled_until_its_place_is_settled():
    assert rounds(compare, speed=2, noise=0.05) == 2
    assert rounds(compare, speed=1, noise=0.001) == 4
    assert rounds(compare, speed=1.2, noise=0.05) < 8
    assert 15 < rounds(compare, speed=1, noise=0.05) <= TRIAL_ROUNDS


def test_a_race_is_as_long_as_the_noise_demands():
    assert rounds(run_race, speed=0.9, noise=0.001) == FEWEST_ROUNDS
    assert rounds(run_race, speed=0.95, noise=0.05) > 2 * FEWEST_ROUNDS
    assert rounds(run_race, speed=1.5, noise=0.05) == 4


def test_programs_that_take_the_cores_are_noticed(load):
    load.busy = None
    with LocalRunner(make_target(), timeout=10, workers=1) as runner, ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            script = (
                f"import os\nos.sched_setaffinity(0, [{core}])\nprint(flush=True)\nwhile 1: pass"
            )
            process = stack.enter_context(processes.start_python("-c", script))
            stack.callback(process.kill)
            process.stdout.readline()
        assert sum(runner.is_busy() for _ in range(10)) >= 8
        stack.close()
        processes.wait_until(lambda: not runner.is_busy())


@pytest.mark.parametrize(("stolen", "disturbed"), [(0, False), (0.1, False), (0.4, True)])
def test_a_host_that_takes_the_cores_is_noticed(stolen, disturbed, tmp_path, monkeypatch):
    """Simulated: ten seconds pass, in which a core that is not ours is stolen from throughout."""

    def after(seconds):
        ticks = seconds / contention.TICK_SECONDS
        own = dict.fromkeys(os.sched_getaffinity(0), stolen * ticks)
        lines = [f"cpu{n} 1 2 3 4 5 6 7 {8 + t:.0f} 0 0" for n, t in {**own, 9999: ticks}.items()]
        contention.STATISTICS.write_text("\n".join([*lines, "ctxt 5"]))
        monkeypatch.setattr(contention, "time", SimpleNamespace(monotonic=lambda: seconds))

    monkeypatch.setattr(contention, "STATISTICS", tmp_path / "stat")
    after(0)
    counted = contention.ContentionMeter(threads=1)
    after(10)
    assert counted.disturbed() == disturbed


def test_a_model_that_runs_out_of_time_for_its_race_says_so(model, tmp_path, caplog, monkeypatch):
    def too_slow(*_):
        raise OutOfTime

    monkeypatch.setattr(LocalRunner, "profile", too_slow)
    assert tilewright.tune(model, tmp_path / "log.db", trials=16).models == ()
    assert "could not be raced whole (the time ran out)" in caplog.text


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(load_monitor, "PATIENCE_SECONDS", 0.2)


def test_a_busy_machine_crowns_nobody_and_says_so(load, impatient, tmp_path, sql, caplog):
    log, load.busy = tmp_path / "log.db", lambda: True
    result = tune_planted(log, planted.SlowFallback)
    assert (result.trials, result.busy_seconds > 0) == (3, True)
    assert caplog.text.count("The machine is busy") == 1
    assert sql(log, WINNER) == [('{"fault":"dawdles"}',)]
    assert sql(log, "SELECT slowdown FROM trials WHERE NOT is_fallback") == [(None,)] * 2

    load.busy = lambda: False  # nothing is lost: the next run tries them again
    assert [tune_planted(log, planted.SlowFallback).trials for _ in range(3)] == [2, 0, 0]
    assert sql(log, WINNER) == [('{"fault":"none"}',)]


def test_with_no_budget_it_gives_up_on_a_busy_machine_and_says_why(load, impatient, tmp_path, cli):
    load.busy = lambda: True
    assert "the machine stayed busy" in cli("tune", "--op", DENSE, "-o", tmp_path / "log.db").out


def test_a_busy_spell_is_sat_out(load, tmp_path, sql):
    log, period = tmp_path / "log.db", []

    def busy():
        """For a second, from just after the fallback has its verdict."""
        if not period and sql(log, "SELECT * FROM verdicts"):
            period.append(time.time())
        return bool(period) and time.time() < period[0] + 1

    load.busy = busy
    assert tune_planted(log, planted.SlowFallback, time=600).busy_seconds > 0.5
    assert sql(log, "SELECT count(slowdown) FROM trials") == [(3,)]
    for table in ("trials", "verdicts"):
        during = f"SELECT * FROM {table} WHERE created_at / 1e6 - ? BETWEEN 0 AND 1"
        assert sql(log, during, period[0]) == []


def test_passing_disturbances_get_no_mention(load, tmp_path, caplog):
    answers = itertools.cycle([True, True, *[False] * 6])
    load.busy = lambda: next(answers)
    assert tilewright.tune(output=tmp_path / "log.db", op=DENSE, trials=20).busy_seconds < 0.5
    assert "busy" not in caplog.text


def test_a_race_that_was_disturbed_is_run_again(load, tmp_path, sql, monkeypatch):
    log, races, real = tmp_path / "log.db", [], LocalRunner.race

    def race(*arguments):
        load.busy = lambda: not races
        races.append(real(*arguments))
        load.busy = lambda: False
        return races[-1]

    monkeypatch.setattr(LocalRunner, "race", race)
    tune_planted(log, planted.SlowFallback)
    assert [race.disturbed for race in races] == [True, False]
    assert json.dumps(races[0].challenger) not in str(sql(log, "SELECT evidence FROM verdicts"))


def test_a_busy_run_does_not_bury_a_stale_winner(load, impatient, tmp_path, sql):
    log = tmp_path / "log.db"
    for _ in range(3):
        tune_planted(log, planted.SlowFallback)
    sql(log, "UPDATE trials SET code_hash = 'old' WHERE knobs LIKE '%none%'")
    load.busy = lambda: True
    tune_planted(log, planted.SlowFallback)
    assert sql(log, WINNER) == [('{"fault":"none"}',)]


def test_a_stale_winner_keeps_its_place_through_a_long_busy_spell(
    load, impatient, tmp_path, sql, monkeypatch
):
    log = tmp_path / "log.db"
    tune_planted(log, planted.Slope, trials=0)
    sql(log, """UPDATE trials SET code_hash = 'old', knobs = '{"delay":0}', is_fallback = 0""")
    monkeypatch.setattr(
        task_scheduler, "TRIALS_PER_ROUND", 1
    )  # so that every trial is a batch's leader
    monkeypatch.setattr(
        LocalRunner,
        "race",
        lambda _, a, b, cache: Race(*[(1.0 + x.schedule.config["delay"],) * 20 for x in (a, b)]),
    )
    load.busy = lambda: sql(log, "SELECT count(*) FROM trials")[0][0] < 11
    tune_planted(log, planted.Slope, tuner="grid")
    assert sql(log, WINNER.replace("LIMIT 1", "")) == [('{"delay":0}',)] * 2


@pytest.fixture
def one_layer(tmp_path):
    n = Net()
    y = n.Softmax(n.Relu(n.Gemm(n.input(9, 21), n.weights(21, 19), n.weights(19))))
    return n.returning(y).save(tmp_path / "m.onnx")


@pytest.mark.parametrize(("ratio", "taken"), [(0.5, "none"), (0.9, "dawdles")])
def test_a_model_that_is_not_raced_whole_takes_only_clear_winners(
    ratio, taken, one_layer, load, impatient, tmp_path, sql, caplog, monkeypatch
):
    log, current = tmp_path / "log.db", TaskSelector.current
    job = TuneJob([one_layer], log, templates=[planted.SlowFallback])

    def then_busy(*arguments):
        load.busy = lambda: True
        return current(*arguments)

    def race(_, *contenders):
        faults = [built.schedule.config["fault"] for built in contenders[:2]]
        return Race(*[(ratio if fault == "none" else 1.0,) * 20 for fault in faults])

    monkeypatch.setattr(LocalRunner, "race", race)
    with monkeypatch.context() as patch:
        patch.setattr(TaskSelector, "current", then_busy)
        assert run_tune(job).models == ()
    assert "could not be raced whole (the machine was busy)" in caplog.text
    assert sql(log, WINNER) == [(f'{{"fault":"{taken}"}}',)]

    load.busy = lambda: False  # nothing is lost
    run_tune(job)
    assert sql(log, WINNER) == [('{"fault":"none"}',)]

    ratio = 2.0  # a winner that the fallback has beaten does not come back
    monkeypatch.setattr(TaskSelector, "current", then_busy)
    run_tune(job)
    assert sql(log, WINNER) == [('{"fault":"dawdles"}',)]


def test_after_a_busy_spell_the_models_race_has_time_for_another(model, tmp_path, monkeypatch):
    left = []
    monkeypatch.setattr(
        load_monitor.LoadMonitor, "longest_busy_period", property(lambda _: 60, lambda *_: 0), False
    )
    monkeypatch.setattr(session, "MOST_SPARE_SHARE", 0.95)
    monkeypatch.setattr(
        ModelSelector, "run", lambda _, end, fill: left.append(end - time.monotonic())
    )
    assert tilewright.tune(model, tmp_path / "log.db", time=110).stopped == "time"
    assert left[0] > 60


def test_a_model_tuned_on_a_busy_machine_compiles(load, impatient, model, tmp_path, cli):
    load.busy = lambda: True
    done = cli("tune", model, "-o", tmp_path / "log.db", "--trials", 8, "--json")
    assert (done.code, json.loads(done.out)["trials"]) == (0, 8)
    assert "The machine is busy" in done.err
    tilewright.compile(model, tmp_path / "m.so", tuning_log=tmp_path / "log.db", strict=True)
