"""Timing goes on until it is settled, and nobody wins on a busy machine."""

import itertools
import json
import os
import random
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import tilewright
from support import planted, processes
from support.fake import usual_seconds
from support.tuning import DENSE, WINNER, one_layer, tune_planted
from tilewright.codegen.targets.target import make_target
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.outcome import OutOfTime
from tilewright.measure.requests import ProfileModels, RaceKernels, RaceModels, TimeKernel
from tilewright.measure.timing import contention
from tilewright.measure.timing.race import FEWEST_ROUNDS, TRIAL_ROUNDS, compare, run_race
from tilewright.tuner.scheduling import task_scheduler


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


@pytest.mark.slow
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


@pytest.mark.parametrize(("waited", "disturbed"), [(0, False), (1, False), (4, True)])
def test_time_on_a_run_queue_counts_as_a_disturbance(waited, disturbed, tmp_path, monkeypatch):
    """Simulated: ten seconds pass, for some of which a thread waits for a core."""

    def after(seconds, waiting):
        (tmp_path / "1/schedstat").write_text(f"5 {waiting * 10**9} 7")
        monkeypatch.setattr(contention, "time", SimpleNamespace(monotonic=lambda: seconds))

    (tmp_path / "1").mkdir()
    monkeypatch.setattr(contention, "THREADS", tmp_path)
    monkeypatch.setattr(contention, "STATISTICS", tmp_path / "none")
    after(0, 100)
    meter = contention.ContentionMeter(threads=1)
    after(10, 100 + waited)
    assert meter.disturbed() == disturbed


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


def test_a_model_that_runs_out_of_time_for_its_race_says_so(machine, model, tmp_path, caplog):
    def too_slow(request):
        if isinstance(request, ProfileModels):
            raise OutOfTime

    machine.failure, machine.generates_code = too_slow, False
    assert tilewright.tune(model, tmp_path / "log.db", trials=16).models == ()
    assert "could not be raced whole (the time ran out)" in caplog.text


def test_nobody_wins_on_a_busy_machine_and_it_says_so(machine, tmp_path, sql, caplog):
    log, machine.busy = tmp_path / "log.db", lambda: True
    result = tune_planted(log, planted.SlowFallback)
    assert (result.trials, result.busy_seconds > 0) == (3, True)
    assert caplog.text.count("The machine is busy") == 1
    assert sql(log, WINNER) == [('{"fault":"dawdles"}',)]
    assert sql(log, "SELECT slowdown FROM trials WHERE NOT is_fallback") == [(None,)] * 2

    machine.busy = lambda: False  # nothing is lost: the next run tries them again
    assert [tune_planted(log, planted.SlowFallback).trials for _ in range(2)] == [2, 0]
    assert sql(log, WINNER) == [('{"fault":"none"}',)]


def test_with_no_budget_it_gives_up_on_a_busy_machine_and_says_why(machine, tmp_path, cli):
    machine.busy, machine.generates_code = lambda: True, False
    assert "the machine stayed busy" in cli("tune", "--op", DENSE, "-o", tmp_path / "log.db").out


def test_a_busy_period_is_waited_out(machine, tmp_path, sql):
    log, machine.busy = tmp_path / "log.db", lambda: 0.06 < machine.elapsed < 30
    assert tune_planted(log, planted.SlowFallback, time=600).busy_seconds == pytest.approx(30, 0.05)
    assert sql(log, "SELECT count(slowdown) FROM trials") == [(3,)]
    assert sql(log, WINNER) == [('{"fault":"none"}',)]
    repeated = [r for r in machine.requests if isinstance(r, TimeKernel) and not r.check]
    assert len(repeated) == 1


def test_passing_disturbances_get_no_mention(machine, tmp_path, caplog):
    answers = itertools.cycle([True, True, *[False] * 6])
    machine.busy, machine.generates_code = lambda: next(answers), False
    assert tilewright.tune(output=tmp_path / "log.db", op=DENSE, trials=20).busy_seconds == 0
    assert "busy" not in caplog.text


def races(machine):
    return [request for request in machine.requests if isinstance(request, RaceKernels)]


def test_a_race_that_was_disturbed_is_run_again(machine, tmp_path, sql):
    def disturbed():
        return machine.requests[-1:] == races(machine) != []

    machine.busy = disturbed
    machine.seconds = lambda schedule: 7 * usual_seconds(schedule) ** (1 + disturbed())
    tune_planted(log := tmp_path / "log.db", planted.SlowFallback)
    assert len(races(machine)) == 2
    ((seconds,),) = sql(log, "SELECT seconds FROM verdicts ORDER BY created_at DESC LIMIT 1")
    assert seconds == pytest.approx(7e-6)


def test_a_win_that_a_busy_machine_prevented_comes_in_the_next_run(machine, tmp_path, sql):
    log, machine.busy = tmp_path / "log.db", lambda: bool(races(machine))
    tune_planted(log, planted.SlowFallback)
    assert sql(log, WINNER) == [('{"fault":"dawdles"}',)]
    machine.busy = lambda: False
    assert tune_planted(log, planted.SlowFallback, trials=0).trials == 0
    assert sql(log, WINNER) == [('{"fault":"none"}',)]


def test_a_busy_run_does_not_override_a_stale_winner(machine, tmp_path, sql):
    tune_planted(log := tmp_path / "log.db", planted.SlowFallback)
    sql(log, "UPDATE trials SET code_hash = 'old' WHERE knobs LIKE '%none%'")
    machine.busy = lambda: True
    tune_planted(log, planted.SlowFallback)
    assert sql(log, WINNER) == [('{"fault":"none"}',)]


def test_a_stale_winner_keeps_its_place_through_a_long_busy_period(
    machine, tmp_path, sql, monkeypatch
):
    tune_planted(log := tmp_path / "log.db", planted.Slope, trials=0)
    sql(log, """UPDATE trials SET code_hash = 'old', knobs = '{"delay":0}', is_fallback = 0""")
    monkeypatch.setattr(task_scheduler, "TRIALS_PER_ROUND", 1)  # so that each trial may challenge
    machine.busy = lambda: sql(log, "SELECT count(*) FROM trials")[0][0] < 11
    tune_planted(log, planted.Slope, tuner="grid")
    assert sql(log, WINNER.replace("LIMIT 1", "")) == [('{"delay":0}',)] * 2


@pytest.mark.parametrize(("ratio", "taken"), [(0.5, "none"), (0.9, "dawdles")])
def test_a_model_that_is_not_raced_whole_takes_only_clear_winners(
    ratio, taken, machine, only_template, tmp_path, sql, caplog
):
    def tune(busy_in_the_end):
        machine.requests.clear()
        machine.busy = lambda: busy_in_the_end and RaceModels in map(type, machine.requests)
        return tilewright.tune(one_layer(tmp_path), log)

    only_template(planted.SlowFallback)
    log = tmp_path / "log.db"
    machine.seconds = lambda s: {"none": ratio, "dawdles": 1}.get(s.config["fault"], 3) * 1e-4
    assert tune(busy_in_the_end=True).models == ()
    assert "could not be raced whole (the machine was busy)" in caplog.text
    assert sql(log, WINNER) == [(f'{{"fault":"{taken}"}}',)]

    tune(busy_in_the_end=False)  # nothing is lost
    assert sql(log, WINNER) == [('{"fault":"none"}',)]

    ratio = 2.0  # a winner that the fallback has beaten does not come back
    tune(busy_in_the_end=True)
    assert sql(log, WINNER) == [('{"fault":"dawdles"}',)]


def test_after_a_busy_period_the_models_race_can_wait_out_another(machine, model, tmp_path):
    periods = [(1, 2.5)]

    def busy():
        if len(periods) == 1 and isinstance(machine.requests[-1], RaceModels):
            periods.append((machine.elapsed, machine.elapsed + 1.5))
        return any(start <= machine.elapsed < end for start, end in periods)

    machine.busy, machine.generates_code = busy, False
    result = tilewright.tune(model, tmp_path / "log.db", time=16, tuner="random")
    assert (result.stopped, len(periods), len(result.models)) == ("time", 2, 1)


def test_a_model_tuned_on_a_busy_machine_compiles(machine, model, tmp_path, cli):
    machine.busy = lambda: True
    done = cli("tune", model, "-o", tmp_path / "log.db", "--trials", 8, "--json")
    assert (done.code, json.loads(done.out)["trials"]) == (0, 8)
    assert "The machine is busy" in done.err
    tilewright.compile(model, tmp_path / "m.so", tuning_log=tmp_path / "log.db", strict=True)
