"""The stages of a run: every fallback first, then the search, then a race inside each model."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tilewright.compiler.workload import Workload
from tilewright.db.run import Run
from tilewright.measure.batch import Batch
from tilewright.measure.load_monitor import LoadMonitor
from tilewright.measure.outcome import OutOfTime
from tilewright.measure.runner import Runner
from tilewright.notices import notices
from tilewright.tuner.budget import Budget
from tilewright.tuner.results import Progress, StopReason, TunedModel
from tilewright.tuner.scheduling.pipeline import BatchPipeline
from tilewright.tuner.scheduling.task_scheduler import TaskScheduler
from tilewright.tuner.scheduling.weights import WeightedLibrary, workload_weights
from tilewright.tuner.selection.model import LEAST_RUNS, WANTED_RUNS, ModelSelector
from tilewright.tuner.task_tuner import TaskTuner
from tilewright.tuner.warm_start import MOST_OF_ONE_TASK, OWN_RESULTS

LEAST_MODEL_RACE_SHARE, MOST_MODEL_RACE_SHARE = 0.04, 0.2  # of the time
MOST_VARIANTS_RACE_SHARE = 0.35  # for a library of several variants, each of which has a race
# The models' races get time to wait out so many busy periods, up to a share of the time.
BUSY_PERIODS, MOST_SPARE_SHARE = 2, 0.2
GRACE_SECONDS = 0.7  # past the deadline, for the batch in hand and its race


@dataclass(frozen=True)
class Session:
    """One run of the tuner over some tasks, and the models that they belong to."""

    tuners: Sequence[TaskTuner]
    libraries: Sequence[WeightedLibrary]
    model_selectors: Mapping[Workload, ModelSelector]  # of all their variants
    budget: Budget
    runner: Runner
    monitor: LoadMonitor
    log_run: Run
    on_progress: Callable[[Progress], None]
    remeasure: bool = False  # the fallbacks and winners that the log already has

    @property
    def trials(self) -> int:
        return sum(tuner.task_log.trials for tuner in self.tuners)

    def run(self) -> tuple[StopReason, list[TunedModel]]:
        """Returns why the search stopped, and what came of the whole models."""
        self._measure_fallbacks()
        self.runner.deadline, stopped = self.budget.deadline + GRACE_SECONDS, StopReason.TIME
        total = self.budget.seconds_left(self.runner.now())
        with suppress(OutOfTime):
            stopped = self._search(total)
            for tuner in self.tuners:
                if tuner.selector.unraced:
                    tuner.race()
        use_all_time = stopped == StopReason.TIME and not self._spare_seconds(total)
        return stopped, list(self._race_models(total, use_all_time))

    def _measure_fallbacks(self) -> None:
        """Gives each task an incumbent: its fallback, or a winner from the log."""
        self._show_progress()
        model_ids = [workload.model_id for workload in self.model_selectors]
        sample_size = min(MOST_OF_ONE_TASK, OWN_RESULTS // max(1, len(self.tuners)) + 1)
        schedules = {tuner: tuner.resume(model_ids, sample_size) for tuner in self.tuners}
        if self.remeasure:
            for tuner, own in schedules.items():
                own += [s for s in dict.fromkeys(tuner.failed_winners()) if s not in own]
        builds = iter(self.runner.build([s for own in schedules.values() for s in own]))
        for tuner, own in schedules.items():
            tuner.start(own, list(itertools.islice(builds, len(own))), model_ids, self.remeasure)
            self._show_progress()

    def _search(self, total: float | None) -> StopReason:
        """Measures batches until the budget or the tasks give a reason to stop."""
        scheduler = self._scheduler()
        pipeline, stopped = BatchPipeline(self.log_run), StopReason.TIME

        def next_batch() -> Batch | None:
            nonlocal stopped
            self._show_progress()
            # Models get faster as the search goes on, and with them their races.
            racing = sum(self._race_seconds(total).values())
            now, end = self.runner.now(), self.budget.deadline - racing - self._spare_seconds(total)
            begun = self.trials + sum(tuner.gain_estimate.pending for tuner in self.tuners)
            if now >= end:
                stopped = StopReason.TIME
            elif (trials := self.budget.trials_left(begun)) <= 0:
                stopped = StopReason.TRIALS
            elif scheduler.has_wasted_enough and self.monitor.busy:
                stopped = StopReason.BUSY
            else:
                spent, machines = (
                    self.budget.spent_share(begun, now, end),
                    self.runner.machine_count(),
                )
                if proposals := scheduler.next_proposals(trials, end - now, spent, machines):
                    return pipeline.batch(proposals)
                stopped = StopReason.EXHAUSTED if scheduler.exhausted else StopReason.CONVERGED
            return None

        self.runner.measure_batches(next_batch)
        return stopped

    def _scheduler(self) -> TaskScheduler:
        """Weighs each task by the models that run it, and returns a scheduler for the promising."""
        selectors = self.model_selectors
        seconds = {workload: selector.model_seconds for workload, selector in selectors.items()}
        weights = workload_weights(self.libraries, seconds)
        wanted = {task for selector in selectors.values() for task in selector.promising_tasks()}
        smallest = {}
        for tuner in self.tuners:
            owners = [w for w in selectors if tuner.space.task in w.all_tasks]
            tuner.weight = sum(w.all_tasks[tuner.space.task] * weights[w] for w in owners)
            if tuner.space.task in wanted:
                smallest[tuner] = min(seconds[w] * weights[w] for w in owners)
        return TaskScheduler(smallest, self.budget, self.runner.builders)

    def _race_models(self, total: float | None, use_all_time: bool) -> Iterator[TunedModel]:
        shares = self._race_seconds(total)
        for workload, selector in self.model_selectors.items():
            share = shares.pop(workload, 0)
            # Like a fallback, a winner whose code has changed is measured whatever the budget.
            if (stale := selector.can_race and selector.has_stale_verdict()) or share:
                self.runner.deadline = math.inf if stale else self.budget.deadline + GRACE_SECONDS
                if result := selector.run(
                    self.budget.deadline - sum(shares.values()), use_all_time
                ):
                    yield result
            elif selector.can_race and self.budget.trials != 0:
                if workload.lengths:  # its tasks won at one size, and may lose at the others
                    selector.undo_narrow_wins()
                name = workload.name
                notices.warning(f"There is too little time to race {name} whole. Give more --time.")

    def _race_seconds(self, total: float | None) -> dict[Workload, float]:
        """The seconds out of `total` for each workload that will be raced whole."""
        racers = {w: selector for w, selector in self.model_selectors.items() if selector.can_race}
        each = math.inf if total is None else total / max(1, len(racers))
        shares: dict[Workload, float] = {}
        for library in self.libraries:
            own = [racers[w] for w in library.variants if w in racers and w not in shares]
            shares |= self._divided(own, each) if own else {}
        return shares

    def _divided(self, variants: Sequence[ModelSelector], each: float) -> dict[Workload, float]:
        """The seconds for racing a library's variants, each of which has `each` of the run.

        Their times differ widely, so they pool their shares. The fastest are served first.
        """
        share = MOST_MODEL_RACE_SHARE if len(variants) == 1 else MOST_VARIANTS_RACE_SHARE
        most = left = len(variants) * each * share
        least = 0 if each == math.inf else each * LEAST_MODEL_RACE_SHARE
        wanted = {}
        for selector in sorted(variants, key=lambda selector: selector.run_seconds):
            left -= selector.seconds_for(LEAST_RUNS)
            if (self.budget.trials != 0 and left >= 0) or selector.has_stale_verdict():
                seconds = selector.seconds_for(WANTED_RUNS) + selector.graph_race_seconds
                wanted[selector.workload] = max(least, seconds)
        needed = sum(wanted.values())
        return {workload: own * min(1, most / needed) for workload, own in wanted.items()}

    def _spare_seconds(self, total: float | None) -> float:
        """How much earlier the models' races begin, on a machine that is busy now and then."""
        if total is None or not any(self._race_seconds(total).values()):
            return 0
        return min(BUSY_PERIODS * self.monitor.longest_busy_period, MOST_SPARE_SHARE * total)

    def _show_progress(self) -> None:
        """Reports progress. That happens only between timings, so a display never disturbs one."""
        budget, tasks = self.budget, tuple(tuner.report() for tuner in self.tuners)
        trials_left = None if budget.trials is None else max(0, budget.trials - self.trials)
        now = self.runner.now()
        self.on_progress(
            Progress(tasks, now - budget.started, budget.seconds_left(now), trials_left)
        )
