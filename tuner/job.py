"""The whole of `tune`."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic

from tilewright.codegen.targets.target import Target
from tilewright.compiler.transfer import Lenders
from tilewright.compiler.workload import Workload, notices, on_gpu, platform_of
from tilewright.db.address import Address, file_of
from tilewright.db.log import TuningLog
from tilewright.db.run import Run
from tilewright.errors import InputError, TilewrightError, suggestion
from tilewright.files import check_destination
from tilewright.formatting import counted
from tilewright.graph.frontends.common.input_shapes import Shapes
from tilewright.graph.frontends.load import load_models
from tilewright.graph.frontends.op_spec import model_of_op
from tilewright.graph.task import Task
from tilewright.measure.cluster.runner import ClusterPool
from tilewright.measure.evaluate.base import CacheState
from tilewright.measure.load_monitor import Watch
from tilewright.measure.local.runner import Pool
from tilewright.measure.runner import Measurer
from tilewright.search_space.space import Space, Templates
from tilewright.tuner.budget import Budget, parse_duration
from tilewright.tuner.cost_model.features import Situation
from tilewright.tuner.cost_model.overhead import COORDINATORS_SHARE, SHARE, Allowance
from tilewright.tuner.environment import Rig, Wish, open_site, require_extensions
from tilewright.tuner.results import Progress, TuneResult
from tilewright.tuner.selection.model import Finale
from tilewright.tuner.session import Session
from tilewright.tuner.strategies import LEARNERS, NAMES, strategy_maker
from tilewright.tuner.task_log import Ledger
from tilewright.tuner.task_tuner import TaskSearch
from tilewright.tuner.warm_start import elsewhere

MOST_PASSING_BYTES = 256 << 20  # enough to empty any cache
MOST_HINTS = 4  # winners of near shapes that a task tries first

OnProgress = Callable[[Progress], None]


@dataclass(frozen=True)
class TuneJob:
    models: Sequence[Path]
    output: Address
    ops: Sequence[str] = ()
    time: str | float | None = None
    trials: int | None = None
    tuner: str = "xgb"
    early_stopping: int | None = None
    timeout: str | float = "10s"
    tasks: Sequence[str] = ()
    seed: int = 0
    target: str | None = None
    threads: int | None = None
    input_shapes: str | Shapes | None = None
    winograd: bool = True
    started: float = field(default_factory=monotonic)
    templates: Templates = ()  # by default, those of the target
    prior: bool = True
    cluster: str | None = None
    machine: str | None = None
    remeasure: bool = False  # the fallbacks and winners that the log already has


def run_tune(job: TuneJob, on_progress: OnProgress = lambda _: None) -> TuneResult:
    _check(job)
    with open_site(job.cluster) as site:
        target = site.target(Wish(job.target, job.threads, job.winograd, job.machine))
        with site.rig(target, parse_duration(job.timeout, "--timeout")) as rig:
            if isinstance(rig.pool, ClusterPool):
                machines = counted(len(rig.pool.dispatcher.machines()), "machine")
                notices.warning(f"Measuring on {machines} of the kind {target.machine.name}.")
            models = [*load_models(job.models, job.input_shapes), *map(model_of_op, job.ops)]
            rewritten = (Workload.of(model, target=target) for model in models)
            workloads = {workload.record.id: workload for workload in rewritten}.values()
            for workload in workloads:
                require_extensions(target, workload)
            return tune_workloads(job, [(w, 1) for w in workloads], rig, on_progress)


def tune_workloads(
    job: TuneJob, weighted: Sequence[tuple[Workload, float]], rig: Rig, on_progress: OnProgress
) -> TuneResult:
    """Each workload comes with how much its time matters. The job's models are not read."""
    workloads, budget = [workload for workload, _ in weighted], _budget(job)
    target, pool, lock = rig.target, rig.pool, rig.lock
    counts = _chosen_tasks(workloads, job.tasks)
    if isinstance(pool, Pool):
        pool.open_devices()
    with TuningLog(job.output, write=True) as log:
        run = _start_run(job, workloads, rig, log)
        run = replace(run, by_task={task.id: platform_of(target, task) for task in counts})
        situations = {_situation(job, t, workloads, target): n for t, n in counts.items()}
        watch = Watch(pool, lock, budget)
        searches = _searches(job, situations, log, run, pool, watch)
        for search in searches:
            search.weight = sum(w.tasks[search.space.task] * weight for w, weight in weighted)
        contests = {search.space.task: search.contest for search in searches}
        finales = [Finale(w, contests, target, run, pool, lock, watch) for w in workloads]
        session = Session(searches, finales, budget, pool, lock, watch, on_progress, job.remeasure)
        try:
            stopped, raced = session.run()
        finally:
            pool.deadline = math.inf
    _judge(searches, job.output)
    return TuneResult(
        log=file_of(job.output) or str(job.output),
        machine=target.machine.name,
        target=target.isa.name,
        threads=target.threads,
        trials=sum(search.ledger.trials for search in searches),
        failures=dict(sum((search.ledger.failures for search in searches), Counter())),
        seconds=monotonic() - job.started,
        stopped=stopped,
        tasks=tuple(search.report() for search in searches),
        models=tuple(raced),
        busy_seconds=watch.busy_seconds,
    )


def _start_run(job: TuneJob, workloads: Sequence[Workload], rig: Rig, log: TuningLog) -> Run:
    settings = {"tuner": job.tuner, "seed": job.seed, "timeout": rig.pool.timeout}
    settings |= {"time": _budget(job).seconds, "trials": job.trials}
    if not rig.target.gpu and any(workload.tasks for workload in workloads):
        with rig.lock.alone():
            settings["peak_flops"] = rig.pool.peak()
    records, machine = [workload.record for workload in workloads], rig.target.machine
    return log.start_run(platform_of(rig.target), machine.description, records, settings)


def _searches(
    job: TuneJob,
    counts: Mapping[Situation, int],
    log: TuningLog,
    run: Run,
    pool: Measurer,
    watch: Watch,
) -> list[TaskSearch]:
    # Importing XGBoost takes a while, so a run that will propose nothing does without.
    tuner, prior = job.tuner if counts and job.trials != 0 else "random", None
    if job.prior and tuner in LEARNERS and not on_gpu(run.platform):  # it knows only CPUs
        from tilewright.tuner.cost_model.prior import Prior

        prior = Prior.load()
    earlier = elsewhere(log, run.platform, [situation.space.task.id for situation in counts])
    allowance = Allowance(SHARE if isinstance(pool, Pool) else COORDINATORS_SHARE)
    make_strategy = strategy_maker(tuner, job.seed, prior, earlier, allowance)
    searches = [
        TaskSearch(
            situation, count, make_strategy(situation), pool, Ledger(situation, log, run), watch
        )
        for situation, count in counts.items()
    ]
    lenders = functools.cache(functools.partial(Lenders, log))
    for search in searches:
        bare, loans = search.space.task.bare, lenders(search.ledger.platform).loans(search.space)
        search.siblings = [s for s in searches if s is not search and s.space.task.bare == bare]
        search.hints = [loan.schedule for loan in itertools.islice(loans, MOST_HINTS)]
    return searches


def _check(job: TuneJob) -> None:
    if not job.models and not job.ops:
        raise InputError('Nothing to tune. Give a model file, or --op "dense m=128 k=768 n=3072".')
    if job.tuner not in NAMES:
        raise InputError(
            f"There is no tuner {job.tuner!r}.{suggestion(job.tuner, NAMES)} "
            f"The tuners are {', '.join(NAMES)}."
        )
    if job.trials is not None and job.trials < 0:
        raise InputError(f"Cannot run {job.trials} trials. Give 0 or more.")
    if job.early_stopping is not None and job.early_stopping < 1:
        raise InputError(f"Cannot stop after {job.early_stopping} trials. Give 1 or more.")
    if path := file_of(job.output):
        check_destination(path, *job.models)
    parse_duration(job.timeout, "--timeout")
    _budget(job)


def _budget(job: TuneJob) -> Budget:
    seconds = None if job.time is None else parse_duration(job.time, "--time")
    return Budget(job.started, seconds, job.trials, job.early_stopping)


def _chosen_tasks(workloads: Sequence[Workload], ids: Sequence[str]) -> dict[Task, int]:
    counts = sum((workload.tasks for workload in workloads), Counter())
    known = [task.id for task in counts]
    for wanted in ids:
        if wanted not in known:
            raise InputError(
                f"There is no task {wanted!r}.{suggestion(wanted, known)} "
                "`tilewright tasks MODEL` lists the ids."
            )
    return {task: count for task, count in counts.items() if not ids or task.id in ids}


def _situation(
    job: TuneJob, task: Task, workloads: Sequence[Workload], target: Target
) -> Situation:
    """The caches are as in the largest model that runs the task."""
    passing = max(workload.weight_bytes for workload in workloads if task in workload.tasks)
    cold = task.operands[1].constant and passing > max(
        target.machine.l2, 2 * task.operands[1].nbytes
    )
    cache = CacheState(min(passing, MOST_PASSING_BYTES) if cold else 0)
    return Situation(Space(task, target, job.templates), cache)


def _judge(searches: Sequence[TaskSearch], log: Address) -> None:
    if not searches:
        notices.warning("There is nothing to tune: no convolution and no dense layer.")
    lost = [
        (s.space.task.id, s.ledger.last_failure)
        for s in searches
        if s.ledger.last_failure and not s.contest.verdict
    ]
    if lost and len(lost) == len(searches):
        failure = lost[0][1]
        raise TilewrightError(
            f"No candidate could be measured. The last failed with {failure.kind}: {failure.text}. "
            f"`tilewright log show {log}` has the rest."
        )
    for task_id, failure in lost:
        notices.warning(f"Task {task_id} stays untuned. {failure.kind}: {failure.text}.")
