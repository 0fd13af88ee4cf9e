"""The search for one task: what to try, and what comes of it."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tilewright.compiler.assemble import Built
from tilewright.compiler.choose import restore
from tilewright.db.records import Outcome, Trial, decoded, duration
from tilewright.measure.batch import MeasureRequest
from tilewright.measure.evaluate.base import CacheState
from tilewright.measure.load_monitor import LoadMonitor
from tilewright.measure.outcome import Failure, Timing
from tilewright.measure.runner import Runner
from tilewright.measure.timing.race import MARGIN
from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import NoSuchSchedule
from tilewright.tuner.cost_model.features import TuneContext
from tilewright.tuner.gain import GainEstimate
from tilewright.tuner.results import TunedTask
from tilewright.tuner.selection.candidates import Candidate
from tilewright.tuner.selection.task import TaskSelector
from tilewright.tuner.strategies.base import Proposal, Strategy
from tilewright.tuner.task_log import TaskLog
from tilewright.tuner.warm_start import sample_history

RETRIED = 8  # of the candidates that looked fastest on a busy machine
ATTEMPTS = 3


@dataclass(frozen=True)
class RelativeTiming:
    """On a cluster, the incumbent may have changed by the time that a result is back."""

    result: Timing | Failure
    rival: Built | None = None
    scale: float = 1  # the rival's slowdown


Prefetched = dict[str, RelativeTiming]  # by the hash of the code
Timer = Callable[[Built, CacheState, Built | None], Timing | Failure]


class TaskTuner:
    """`open` and `try_out` are called with the machine's lock held."""

    def __init__(
        self,
        context: TuneContext,
        count: int,
        strategy: Strategy,
        runner: Runner,
        task_log: TaskLog,
        monitor: LoadMonitor,
    ) -> None:
        self.space, self.count, self.task_log = context.space, count, task_log
        self.weight = float(count)  # how much its time matters
        self.selector, self.gain_estimate = (
            TaskSelector(context, runner, task_log, monitor),
            GainEstimate(),
        )
        self.siblings: list[TaskTuner] = []  # they differ from it only in their tails
        self.hints: list[Schedule] = []  # from the log, to be tried first
        self._cache, self._strategy = context.cache, strategy
        self._runner, self._monitor = runner, monitor
        self._seconds = 0.0  # of the fallback, lately

    def expected_gain(self, more: int = 0, usual: float = 0) -> float:
        """The seconds of model time that one trial should save, after `more` others.

        `usual` is the share of their time that the run's tasks have saved so far.
        """
        shared = sum(sibling.gain_estimate.effort for sibling in self.siblings) / 2
        waiting = [t for s, t in self._siblings_winners() if self._strategy.is_untried(s)]
        known = self.selector.slowdown - min(waiting) if waiting and not more else 0
        hoped = self.selector.slowdown * self.gain_estimate.gain(more + shared, usual)
        return self.weight * self._seconds * max(known, hoped)

    def report(self) -> TunedTask:
        task, verdict, task_log = self.space.task, self.selector.verdict, self.task_log
        times = (verdict.seconds, verdict.fallback_seconds) if verdict else (None, None)
        return TunedTask(
            task.id, task.title, self.count, task_log.trials, dict(task_log.failures), *times
        )

    def resume(self, model_ids: Sequence[str], recalled: int) -> list[Schedule]:
        """Learns from the log. Returns what `open` needs: the fallback, then earlier leaders."""
        versions = {name: template.version for name, template in self.space.templates.items()}
        current = [
            o for o in self.task_log.history() if versions.get(o.template) == o.template_version
        ]
        outcomes = list(filter(is_informative, current))
        self.hints += self._fastest(o for o in current if not is_informative(o))
        results = sample_history(self.space, outcomes, recalled)
        self._strategy.resume(((o.template, o.knobs) for o in outcomes), results)
        self.gain_estimate.earlier = len(outcomes)
        leaders = [self.space.fallback]
        for scope in ([], *([model_id] for model_id in model_ids)):
            for verdict in self.task_log.verdicts(scope):
                with suppress(NoSuchSchedule):
                    leaders.append(restore(self.space, verdict.trial))
                    break
        # A run that was killed may have timed a fast candidate and never raced it.
        leaders += [schedule for schedule, slowdown in results.items() if slowdown][:1]
        return list(dict.fromkeys(leaders))

    def failed_winners(self) -> list[Schedule]:
        """Recent winners that have since crashed or hung, which may have been bad luck."""
        schedules = []
        for trial in self.task_log.recent_winners():
            with suppress(NoSuchSchedule):
                if trial.status in ("crash", "run_timeout"):
                    schedules.append(self.space.restore(trial.template, decoded(trial.knobs)))
        return schedules

    def open(
        self,
        schedules: Sequence[Schedule],
        builds: Sequence[Built | Failure],
        model_ids: Sequence[str],
        again: bool = False,
    ) -> None:
        """Measures what `resume` gave, if it is new or `again`, and settles the incumbent."""
        for schedule, built in zip(schedules, builds, strict=True):
            trial = self.task_log.same_code(built)
            if again or trial is None or not trial.seconds:
                early = (
                    self._measure_with_retries(built) if again and isinstance(built, Built) else {}
                )
                trial, _ = self._measure(Proposal(schedule), built, early)
            self._strategy.mark(schedule)
            if isinstance(built, Built) and trial.seconds:
                self._seconds = self._seconds or trial.seconds
                self.selector.enter(Candidate(built, trial))
        self.selector.open(model_ids)

    def propose(self, count: int, descend: bool) -> list[Proposal]:
        """What won elsewhere comes first. With `descend`, the incumbent's neighbours come next."""
        proposals = self._strategy.follow([*dict(self._siblings_winners()), *self.hints], count)
        if descend:
            proposals += self.descent(count - len(proposals))
        return proposals + (self._strategy.ask(left) if (left := count - len(proposals)) else [])

    def descent(self, count: int) -> list[Proposal]:
        """Untried schedules that are one step from the incumbent."""
        centre = self.selector.incumbent
        steps = self.space.steps(centre.built.schedule) if centre and count else ()
        return self._strategy.follow(steps, count)

    def order(self, proposals: Sequence[Proposal]) -> MeasureRequest:
        return MeasureRequest(
            [proposal.schedule for proposal in proposals], self._cache, self._rival
        )

    def try_out(self, proposals: Sequence[Proposal], builds: Sequence[Built | Failure]) -> None:
        """Measures a batch, and races its fastest if that may win."""
        self.selector.sync_from_log()
        self.hold_races(self.record(proposals, builds, {}))

    def record(
        self, proposals: Sequence[Proposal], builds: Sequence[Built | Failure], early: Prefetched
    ) -> Candidate | None:
        """Measures those that `early` lacks, and logs all. Returns the fastest, if it may win."""
        leader, to_beat = None, math.inf
        for at, (proposal, built) in enumerate(zip(proposals, builds, strict=True)):
            if same_code := self._settled(built):
                self._learn(proposal.schedule, same_code)
                continue
            self._measure_ahead(builds[at:], early)
            trial, ratio = self._measure(proposal, built, early)
            self.gain_estimate.add_trial(wasted=not is_informative(trial))
            if isinstance(built, Built) and trial.seconds:
                if trial.slowdown:
                    self.selector.leaders.add(Candidate(built, trial), trial.slowdown)
                if ratio is None or ratio < min(to_beat, 1 - MARGIN):
                    leader, to_beat = Candidate(built, trial), ratio or to_beat
        return leader

    def hold_races(self, leader: Candidate | None = None) -> None:
        selector = self.selector
        selector.sync_from_log()
        incumbent, before = selector.incumbent, selector.slowdown
        selector.hold_postponed()
        if leader and (slowdown := selector.challenge(leader)):
            # The fastest of a batch was probably lucky, and a race's figure is not.
            self._strategy.tell(leader.built.schedule, slowdown)
            selector.leaders.add(leader, slowdown)
        if selector.incumbent != incumbent:
            self.gain_estimate.add_winner(1 - selector.slowdown / before)

    def _settled(self, built: Built | Failure) -> Trial | None:
        """The trial of the same code, if that makes another needless."""
        same_code = self.task_log.same_code(built)
        return same_code if same_code and is_informative(same_code) else None

    def _measure(
        self, proposal: Proposal, built: Built | Failure, early: Prefetched
    ) -> tuple[Trial, float | None]:
        """Also gives its time over the incumbent's, however rough that is."""
        reading = self._timed(built, early) if isinstance(built, Built) else RelativeTiming(built)
        predicted = (proposal.predicted_slowdown or 0) * self._seconds or None
        result, ratio, slowdown = reading.result, None, None
        if isinstance(result, Timing):
            ratio = result.ratio and result.ratio * (reading.scale / self.selector.slowdown)
            if ratio is None or not (result.disturbed or self._monitor.busy):
                slowdown = (result.ratio or 1) * reading.scale
                self._seconds += (result.seconds / slowdown - self._seconds) / (4 if ratio else 1)
        trial = self.task_log.add_trial(proposal.schedule, built, result, slowdown, predicted)
        self._learn(proposal.schedule, trial)
        return trial, ratio

    def _measure_with_retries(self, built: Built) -> Prefetched:
        """A winner must not lose its title because the system once stalled or killed a worker."""
        for _ in range(ATTEMPTS):
            reading = self._read(self._runner.measure, built)
            if not _is_unclear(reading.result):
                break
        return {built.code.hash: reading}

    def _measure_ahead(self, builds: Sequence[Built | Failure], early: Prefetched) -> None:
        """With several GPUs, the candidates after the next are measured along with it."""
        if self._runner.device_count == 1 or early:
            return
        fresh = {
            built.code.hash: built
            for built in builds
            if isinstance(built, Built) and not self._settled(built)
        }
        if group := list(fresh.values())[: self._runner.device_count]:
            results = self._runner.measure_each(group, self._cache, self._rival)
            for code, result in zip(fresh, results, strict=False):
                early[code] = RelativeTiming(result, self._rival, self.selector.slowdown)

    def _timed(self, built: Built, early: Prefetched) -> RelativeTiming:
        reading = early.pop(built.code.hash, None) or self._read(self._runner.measure, built)
        unclear = _is_unclear(reading.result)
        if unclear and (
            self.selector.recheck(self.selector.incumbent) or reading.rival is not self._rival
        ):
            early.clear()  # they were timed beside it
            reading = self._read(self._runner.measure, built)
        unsteady = isinstance(reading.result, Timing) and (
            reading.result.disturbed or self._monitor.busy
        )
        return (
            self._read(self._runner.retime, built) if unsteady and self._monitor.wait() else reading
        )

    def _read(self, timer: Timer, built: Built) -> RelativeTiming:
        rival, scale = self._rival, self.selector.slowdown
        return RelativeTiming(timer(built, self._cache, rival), rival, scale)

    @property
    def _rival(self) -> Built | None:
        return self.selector.incumbent.built if self.selector.incumbent else None

    def _learn(self, schedule: Schedule, trial: Trial) -> None:
        if is_informative(trial):
            self._strategy.tell(schedule, trial.slowdown)

    def _siblings_winners(self) -> Iterator[tuple[Schedule, float]]:
        """Each with its slowdown there."""
        for selector in (sibling.selector for sibling in self.siblings):
            if selector.incumbent and self._strategy.learns:
                won = selector.incumbent.built.schedule
                yield (
                    Schedule(self.space.templates[won.template.name], won.config),
                    selector.slowdown,
                )

    def _fastest(self, rough: Iterable[Outcome]) -> Iterator[Schedule]:
        for outcome in heapq.nsmallest(RETRIED, rough, lambda o: duration(o.seconds) or math.inf):
            with suppress(NoSuchSchedule):
                yield self.space.restore(outcome.template, decoded(outcome.knobs))


def _is_unclear(result: Timing | Failure) -> bool:
    """A crash or a hang may be the rival's fault, or the machine's."""
    return isinstance(result, Failure) and result.kind != "wrong_result"


def is_informative(trial: Trial | Outcome) -> bool:
    """False if it was timed on a busy machine, which is as good as not tried."""
    return trial.status != "ok" or duration(trial.slowdown) is not None
