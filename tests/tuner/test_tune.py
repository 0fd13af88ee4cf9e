"""`tune`: its budgets, its strategies, and its promises."""

import fcntl
import json
import os
import signal

import pytest

import tilewright
from support import planted, processes
from support.nets import Net
from support.tuning import DENSE, WINNER, fault_of, kernels_of, one_layer, tune_planted
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.outcome import Failure
from tilewright.measure.requests import BuildKernel, MakeTestVectors, RaceKernels, TimeKernel
from tilewright.measure.timing.lock import lock_folder
from tilewright.measure.timing.race import FEWEST_ROUNDS
from tilewright.tuner.budget import parse_duration
from tilewright.tuner.scheduling import task_scheduler
from tilewright.tuner.strategies import NAMES

TRIED = "SELECT knobs FROM trials ORDER BY created_at"


def trial_count(sql, log):
    tables = sql(log, "SELECT name FROM sqlite_master") if log.exists() else []
    return sql(log, "SELECT count(*) FROM trials")[0][0] if ("trials",) in tables else 0


def test_failures_are_counted_kept_and_never_win(tmp_path, sql, cli):
    log = tmp_path / "log.db"
    result = tune_planted(log, planted.Planted)
    assert result.failures == {"wrong_result": 1, "crash": 1, "run_timeout": 1}
    assert (result.trials, result.stopped) == (4, "exhausted")
    assert sql(log, WINNER) == [('{"fault":"none"}',)]
    shown = cli("log", "show", log).out
    for text in ("1 wrong_result", "1 crash", "1 run_timeout", "such as: planted"):
        assert text in shown


def test_a_run_that_can_measure_nothing_fails(tmp_path, sql):
    with pytest.raises(tilewright.TilewrightError, match=r"No candidate.*wrong_result"):
        tune_planted(tmp_path / "log.db", planted.Broken)
    assert sql(tmp_path / "log.db", "SELECT status FROM trials") == [("wrong_result",)] * 2
    assert sql(tmp_path / "log.db", "SELECT * FROM verdicts") == []


def test_a_faster_candidate_wins_through_a_race(tmp_path, sql):
    log = tmp_path / "log.db"
    result = tune_planted(log, planted.SlowFallback)
    assert sql(log, WINNER) == [('{"fault":"none"}',)]
    assert sql(log, "SELECT is_fallback FROM trials ORDER BY created_at") == [(1,), (0,), (0,)]
    ((evidence,),) = sql(log, "SELECT evidence FROM verdicts ORDER BY created_at DESC LIMIT 1")
    assert len(json.loads(evidence)["races"][0]["challenger"]) >= FEWEST_ROUNDS
    assert result.tasks[0].best_seconds < result.tasks[0].fallback_seconds


def test_the_lowest_time_ever_seen_is_not_a_winner(tmp_path, sql):
    log = tmp_path / "log.db"
    tune_planted(log, planted.FastFallback)
    sql(log, "UPDATE trials SET seconds = 1e-9, slowdown = 1e-9 WHERE knobs LIKE '%longer%'")
    tune_planted(log, planted.FastFallback)
    assert sql(log, WINNER) == [('{"fault":"none"}',)]


@pytest.mark.real_workers
@pytest.mark.slow
def test_all_timing_holds_the_machine_lock(tmp_path, monkeypatch):
    timed, answer_of = set(), LocalRunner._answer

    def checked(runner, index, request, due):
        if not isinstance(request, BuildKernel | MakeTestVectors):
            lock = lock_folder() / "tilewright-timing.lock"
            with lock.open() as file, pytest.raises(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            timed.add(type(request).__name__)
        return answer_of(runner, index, request, due)

    monkeypatch.setattr(LocalRunner, "_answer", checked)
    tilewright.tune(one_layer(tmp_path), tmp_path / "log.db", trials=12)
    tune_planted(tmp_path / "log.db", planted.SlowFallback)
    assert timed >= {"MeasurePeak", "TimeKernel", "RaceKernels", "IsBusy", "ProfileModels"}


def test_each_trial_is_committed_before_the_next_is_timed(machine, tmp_path, sql):
    log, logged = tmp_path / "log.db", []

    def count(request):
        if isinstance(request, TimeKernel):
            logged.append(trial_count(sql, log))

    machine.failure = count
    tilewright.tune(output=log, op=DENSE, trials=9)
    assert logged == list(range(9))


@pytest.mark.parametrize("tuner", NAMES)
@pytest.mark.quick_sample(2)
def test_trials_add_to_the_log_and_never_repeat(tuner, model, tmp_path, sql):
    log = tmp_path / "log.db"
    for _ in range(2):
        result = tilewright.tune(model, log, trials=15, tuner=tuner)
        assert (result.trials, result.stopped, result.failures) == (15, "trials", {})
    assert sql(log, "SELECT count(*), count(DISTINCT task_id || code_hash) FROM trials") == [
        (30, 30)
    ]
    predicted = sql(log, "SELECT count(predicted_seconds) FROM trials")[0][0]
    assert (predicted > 0) == (tuner == "xgb")


def test_every_fallback_is_measured_and_a_repeated_layer_once(model, tmp_path):
    result = tilewright.tune(model, tmp_path / "log.db", time=0.001)
    assert [(task.count, task.trials) for task in result.tasks] == [(1, 1), (2, 1), (1, 1)]
    assert result.stopped == "time"
    tilewright.compile(model, tmp_path / "m.so", tuning_log=result.log, strict=True)


def test_the_budget_goes_where_the_time_is(machine, tmp_path):
    machine.generates_code = False
    ops = ["dense m=8 k=8 n=64", "dense m=256 k=256 n=256"]
    light, heavy = tilewright.tune(output=tmp_path / "log.db", op=ops, trials=20).tasks
    assert heavy.trials > 3 * light.trials


def test_the_time_limit_ends_a_hanging_candidate_without_blaming_it(tmp_path):
    result = tune_planted(tmp_path / "log.db", planted.Hanging, time=4, timeout="1h", tuner="grid")
    assert (result.stopped, result.trials, result.failures) == ("time", 1, {})
    assert 4 <= result.seconds < 6


def test_early_stopping_and_chosen_tasks(machine, model, tmp_path, cli):
    machine.seconds = lambda schedule: 1e-3  # nothing ever wins
    wanted = json.loads(cli("tasks", model, "--json").out)["tasks"][1]["id"]
    result = tilewright.tune(model, tmp_path / "log.db", early_stopping=5, tasks=wanted)
    assert ([task.id for task in result.tasks], result.stopped) == ([wanted], "converged")
    assert result.trials == 1 + 5


def test_with_no_budget_it_stops_by_itself(machine, tmp_path):
    machine.generates_code = False
    assert tilewright.tune(output=tmp_path / "log.db", op=DENSE).stopped == "converged"


def test_a_model_with_nothing_to_tune(tmp_path, cli):
    n = Net()
    model, log = n.returning(n.Relu(n.input(4))).save(tmp_path / "m.onnx"), tmp_path / "log.db"
    done = cli("tune", model, "-o", log)
    assert done.code == 0
    assert "nothing to tune" in done.err
    assert cli("compile", model, "-o", tmp_path / "m.so", "--tuning-log", log, "--strict").code == 0


def test_an_operator_given_as_text_serves_a_model(tmp_path):
    n = Net()
    n.returning(n.Relu(n.Gemm(n.input(9, 21), n.weights(19, 21), n.weights(19), transB=1)))
    log = tilewright.tune(output=tmp_path / "log.db", op=DENSE, trials=3).log
    n.check(tmp_path, levels=[3], tuning_log=log, strict=True)


@pytest.mark.parametrize(("how", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
@pytest.mark.slow
def test_a_killed_run_leaves_a_sound_log_and_resumes(how, code, model, tmp_path, sql):
    log = tmp_path / "log.db"
    words = ["-m", "support.load", "tune", model, "-o", log, "--time", "10m"]
    process = processes.start_python(*words)
    processes.wait_until(lambda: trial_count(sql, log) >= 10)
    before, workers = set(sql(log, "SELECT id FROM trials")), processes.children(process.pid)
    process.send_signal(how)
    _, err = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in err) == (code, False)
    assert workers
    processes.wait_until(lambda: not any(map(processes.status, workers)), 20)

    tilewright.compile(model, tmp_path / "m.so", tuning_log=log, strict=True, verify=True)
    assert sql(log, "PRAGMA integrity_check") == [("ok",)]
    kept = set(sql(log, "SELECT id FROM trials"))
    assert before <= kept
    tilewright.tune(model, log, trials=4)
    assert trial_count(sql, log) == len(kept) + 4
    assert sql(log, "SELECT count(*) FROM trials WHERE is_fallback") == [(3,)]


@pytest.mark.slow
def test_a_hanging_worker_dies_with_its_parent(tmp_path, sql):
    log = tmp_path / "log.db"
    script = f"""
from pathlib import Path
from support.planted import Hanging
from tilewright.search_space.registry import BUILT_IN
from tilewright.tuner.job import TuneJob, run_tune
registry = BUILT_IN.replacing_tunable(Hanging)
run_tune(TuneJob([], Path({str(log)!r}), [{DENSE!r}], timeout="1h", registry=registry))
"""
    process = processes.start_python("-c", script)
    processes.wait_until(lambda: trial_count(sql, log) == 1)
    workers = processes.children(process.pid)
    start = sum(map(processes.cpu_ticks, workers))
    processes.wait_until(lambda: sum(map(processes.cpu_ticks, workers)) > start + 150)
    process.kill()
    process.communicate()
    processes.wait_until(lambda: not any(map(processes.status, workers)), 20)


@pytest.mark.slow
def test_two_runs_write_one_log_while_compile_reads_it(model, tmp_path, sql):
    log = tmp_path / "log.db"
    words = ["-m", "tilewright", "tune", model, "-o", log, "--trials", 25, "--seed"]
    runs = [processes.start_python(*words, seed) for seed in (1, 2)]
    processes.wait_until(lambda: trial_count(sql, log) > 0)
    while any(run.poll() is None for run in runs):
        tilewright.compile(model, tmp_path / "m.so", tuning_log=log)
    assert [(run.communicate()[1].count("error"), run.returncode) for run in runs] == [(0, 0)] * 2
    assert sql(log, "SELECT count(*) FROM trials GROUP BY run_id") == [(25,), (25,)]


@pytest.mark.slow
def test_a_script_on_one_core_with_no_main_guard(model, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import os, tilewright
os.sched_setaffinity(0, {{{min(os.sched_getaffinity(0))}}})
result = tilewright.tune({str(model)!r}, {str(tmp_path / "log.db")!r}, trials=5)
print(result.threads, result.trials)
""")
    assert processes.python(script) == "1 5\n"


def test_a_run_ends_with_a_descent_from_its_winner(tmp_path, sql, monkeypatch):
    monkeypatch.setattr(task_scheduler, "PATIENCE", 0)  # the search proper gives up at once
    log = tmp_path / "log.db"
    assert tune_planted(log, planted.Slope).stopped == "converged"
    assert [json.loads(knobs)["delay"] for (knobs,) in sql(log, TRIED)] == list(range(11, -1, -1))


def test_the_last_of_a_budget_goes_to_the_neighbours_of_the_winner(machine, tmp_path, sql):
    machine.generates_code, machine.seconds = False, lambda schedule: 1e-3
    tilewright.tune(output=(log := tmp_path / "log.db"), op="dense m=96 k=96 n=96", trials=60)
    winner, *tried = (json.loads(knobs).items() for (knobs,) in sql(log, TRIED))
    is_neighbour = [len(knobs - winner) == 1 for knobs in tried]
    assert all(is_neighbour[-4:])
    assert sum(is_neighbour[:40]) < 20


def test_with_no_budget_a_layer_that_hardly_counts_is_left_early(machine, tmp_path, cli):
    n, machine.generates_code = Net(), False
    y = n.Gemm(n.Relu(n.Gemm(n.input(1, 2048), n.weights(2048, 1024))), n.weights(1024, 8))
    done = cli("tune", n.returning(y).save(tmp_path / "m.onnx"), "-o", tmp_path / "log.db")
    assert "more trials were unlikely to help" in done.out
    shown = json.loads(cli("log", "show", tmp_path / "log.db", "--json").out)["tasks"]
    heavy, light = (task["trials"] for task in sorted(shown, key=lambda t: -t["best_seconds"]))
    assert light < heavy > task_scheduler.PATIENCE


def test_a_task_that_keeps_gaining_gets_more_trials_than_one_that_does_not(machine, tmp_path):
    def seconds(schedule):
        """Each new schedule of the first task is a little faster than the one before."""
        gains = schedule.template.task.operands[0].shape[0] == 96
        return 1e-3 * (0.97 ** order.setdefault(schedule, len(order)) if gains else 1)

    order, machine.seconds, machine.generates_code = {}, seconds, False
    ops = ["dense m=96 k=96 n=96", "dense m=300 k=96 n=96"]
    gaining, steady = tilewright.tune(output=tmp_path / "log.db", op=ops, trials=80).tasks
    assert gaining.trials > steady.trials


def test_an_incumbent_that_crashes_does_not_take_its_rivals_with_it(machine, tmp_path, sql):
    def crash(request):
        if "dawdles" in map(fault_of, kernels_of(request)) and trial_count(sql, log):
            return Failure("crash", "planted")
        return None

    log, machine.failure = tmp_path / "log.db", crash
    assert tune_planted(log, planted.SlowFallback).failures == {"crash": 1}
    assert sql(log, "SELECT is_fallback FROM trials WHERE status = 'crash'") == [(1,)]
    assert sql(log, WINNER) == [('{"fault":"none"}',)]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("2m", 120), ("90 min", 5400), ("1h30m", 5400), (" 1.5H ", 5400), ("500ms", 0.5)],
)
def test_durations(text, seconds):
    assert parse_duration(text, "--time") == seconds


def test_a_run_does_not_override_the_winner_of_another(machine, tmp_path, sql):
    def overtaken(request):
        """Another run finds a winner after this one has read the log."""
        if isinstance(request, TimeKernel):
            machine.failure = lambda _: None
            tune_planted(log, planted.SlowFallback)

    log, machine.failure = tmp_path / "log.db", overtaken
    tune_planted(log, planted.SlowFallback, trials=0)
    assert sql(log, WINNER) == [('{"fault":"none"}',)]


def test_a_crash_in_a_race_is_counted_and_bars_the_candidate(machine, tmp_path, sql):
    log = tmp_path / "log.db"
    machine.failure = lambda r: isinstance(r, RaceKernels) and Failure("crash", "planted")
    assert tune_planted(log, planted.SlowFallback).failures == {"crash": 1}
    machine.failure = lambda _: None
    tune_planted(log, planted.SlowFallback)
    assert sql(log, "SELECT error FROM trials WHERE status = 'crash'") == [("when raced, planted",)]
    assert sql(log, WINNER) == [('{"fault":"dawdles"}',)]


def test_the_whole_model_overrules_a_task_and_compile_follows(
    machine, only_template, tmp_path, sql
):
    only_template(planted.SlowFallback)
    model, log = one_layer(tmp_path), tmp_path / "log.db"
    machine.seconds = lambda schedule: 1e-4  # by itself, the better candidate is only level
    (raced,) = tilewright.tune(model, log).models
    assert raced.best_seconds < raced.fallback_seconds
    assert sql(log, "SELECT count(*) FROM verdicts WHERE model_id IS NULL") == [(1,)]

    (task,) = tilewright.compile(model, tmp_path / "m.so", tuning_log=log, strict=True).tasks
    assert task.knobs == {"fault": "none"}
    other = tilewright.compile(one_layer(tmp_path, seed=1), tmp_path / "m.so", tuning_log=log)
    assert other.tasks[0].knobs == {"fault": "dawdles"}


@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_stale_verdict_for_a_model_is_renewed_whatever_the_budget(
    one_by_one, model, log, sql, tmp_path
):
    sql(log, "CREATE TABLE t AS SELECT * FROM trials")
    sql(log, "UPDATE t SET id = id || 'old', code_hash = 'old'")
    sql(log, "INSERT INTO trials SELECT * FROM t")
    sql(log, "UPDATE verdicts SET trial_id = trial_id || 'old' WHERE model_id IS NOT NULL")
    flags = {"tuning_log": log, "threads": 2}
    tasks = tilewright.compile(model, tmp_path / "m.so", **flags).tasks
    assert {task.schedule for task in tasks} == {"stale"}
    for chosen in [task.id for task in tasks] if one_by_one else [""]:
        tilewright.tune(model, log, time=0.001, threads=2, tasks=chosen)
    tilewright.compile(model, tmp_path / "m.so", strict=True, **flags)
    ((raced_in,),) = sql(log, "SELECT model_id FROM verdicts ORDER BY created_at DESC LIMIT 1")
    assert (raced_in is None) == one_by_one


def test_a_winner_that_loses_in_the_model_gives_way_to_the_untuned_one(
    machine, only_template, tmp_path, sql
):
    only_template(planted.FastFallback)
    # A candidate wins by itself. In the model it is slower, though by too little for the profile.
    machine.seconds = lambda s: {"none": 1e-4, "dawdles": 5e-5}.get(s.config["fault"], 1e-3)
    machine.seconds_in_model = lambda s: 1e-4 if s.config["fault"] == "none" else 1.005e-4
    tilewright.tune(one_layer(tmp_path), log := tmp_path / "log.db")
    winners = sql(log, WINNER.replace("LIMIT 1", ""))
    assert winners == [(f'{{"fault":"{fault}"}}',) for fault in ("none", "dawdles", "none")]


def test_direct_arithmetic_has_records_of_its_own(model, log, tmp_path, sql):
    flags = {"tuning_log": log, "threads": 2}
    before = tilewright.compile(model, tmp_path / "m.so", **flags).library.read_bytes()
    untuned = tilewright.compile(model, tmp_path / "m.so", winograd=False, **flags)
    assert "without --no-winograd" in untuned.tasks[1].reason
    tilewright.tune(model, log, trials=20, threads=2, winograd=False)
    tilewright.compile(model, tmp_path / "m.so", winograd=False, strict=True, **flags)
    used = sql(log, "SELECT DISTINCT template FROM trials WHERE target LIKE '%+direct'")
    assert ("conv.direct",) in used
    assert ("conv.winograd",) not in used
    assert tilewright.compile(model, tmp_path / "m.so", **flags).library.read_bytes() == before


def test_a_crash_of_the_incumbent_in_a_race_is_not_blamed_on_the_challenger(machine, tmp_path, sql):
    def crash(request):
        again = isinstance(request, TimeKernel) and not request.check
        return (again or isinstance(request, RaceKernels)) and Failure("crash", "planted")

    log, machine.failure = tmp_path / "log.db", crash
    tune_planted(log, planted.SlowFallback)
    assert sql(log, "SELECT is_fallback FROM trials WHERE status = 'crash'") == [(1,)]
    assert sql(log, WINNER) == [('{"fault":"none"}',)]
