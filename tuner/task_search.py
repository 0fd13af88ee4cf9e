"""The search for one task: its trials, its incumbent, and the races that replace it."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

from tilewright.compiler.assemble import Built
from tilewright.compiler.choose import restore
from tilewright.db.log import Run, TuningLog, new_id
from tilewright.db.records import Trial, Verdict, decoded, duration
from tilewright.measure.bench import CacheState
from tilewright.measure.outcome import Failure, Timing
from tilewright.measure.pool import Pool
from tilewright.measure.race import MARGIN, Race
from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import NoSuchSchedule, Space
from tilewright.tuner.report import TunedTask
from tilewright.tuner.strategies.strategy import Proposal, Strategy

CLEARLY_SLOWER = 1.4  # times the incumbent; timing such a candidate any further is wasted
WARM_UP_TRIALS = 8


@dataclass(frozen=True)
class Entrant:
    """A schedule that is known to be right, and the trial that showed it."""

    built: Built
    trial: Trial


class TaskSearch:
    def __init__(
        self, space: Space, count: int, cache: CacheState, strategy: Strategy, pool: Pool, run: Run
    ) -> None:
        self.space, self.count, self.strategy = space, count, strategy
        self.trials = self.since_winner = 0
        self.exhausted = False
        self.failures: Counter[str] = Counter()
        self.last_failure: Failure | None = None
        self.verdict: Verdict | None = None
        self._cache, self._pool, self._run = cache, pool, run
        self._fallback: Entrant | None = None
        self._incumbent: Entrant | None = None
        self._by_code: dict[str, Trial] = {}
        self._earlier = 0
        self._scale = 0.0  # the incumbent's time on the scale that the strategy is told

    @property
    def priority(self) -> float:
        """The time at stake, over the effort so far. Fruitless trials count double."""
        stake = self.count * self.verdict.seconds if self.verdict else 0
        return stake / (WARM_UP_TRIALS + self._earlier + self.trials + self.since_winner)

    def report(self) -> TunedTask:
        task, verdict = self.space.task, self.verdict
        times = (verdict.seconds, verdict.fallback_seconds) if verdict else (None, None)
        return TunedTask(task.id, task.title, self.count, self.trials, dict(self.failures), *times)

    def resume(self, log: TuningLog) -> list[Schedule]:
        """Learns from the log. Returns what `open` needs: the fallback, then earlier leaders."""
        timed = {}
        for trial in log.trials(self.space.task.id, self._run.platform):
            with suppress(NoSuchSchedule):
                schedule = self.space.restore(trial.template, decoded(trial.knobs))
                seconds = duration(trial.seconds) if trial.status == "ok" else None
                if trial.template_version == schedule.template.version:
                    self.strategy.tell(schedule, seconds)
                    self._earlier += 1
                if seconds and trial.code_hash:
                    timed[schedule], self._by_code[trial.code_hash] = seconds, trial
        leaders = []
        for position, verdict in enumerate(log.verdicts(self.space.task.id, self._run.platform)):
            with suppress(NoSuchSchedule):
                leaders.append(restore(self.space, verdict.trial))
                sound = duration(verdict.seconds) and duration(verdict.fallback_seconds)
                self.verdict = verdict if position == 0 and sound else None
                break
        # A run that was killed may have timed a fast candidate and never raced it.
        leaders += sorted(timed, key=timed.__getitem__)[:1]
        return list(dict.fromkeys([self.space.fallback, *leaders]))

    def open(self, schedules: Sequence[Schedule], builds: Sequence[Built | Failure]) -> None:
        """Measures the fallback, and any leader whose code has changed, and names a winner."""
        entrants = [self._entrant(*pair) for pair in zip(schedules, builds, strict=True)]
        self._fallback, logged = entrants[0], self.verdict
        runners = [entrant for entrant in entrants if entrant]
        standing = [e for e in runners if logged and e.built.code.hash == logged.trial.code_hash]
        if not runners:
            self.verdict = None
            return
        self._incumbent = (standing or runners)[0]
        self._scale = self._incumbent.trial.seconds or 0
        self.verdict = logged if standing else None
        for entrant in runners:
            if entrant is not self._incumbent:
                self._challenge(entrant)
        # Only now, so that a kill before this point does not bury a stale winner under it.
        if self.verdict is None:
            self._crown(self._incumbent, self._scale, self._scale if self._fallback else None, [])

    def try_out(self, proposals: Sequence[Proposal], builds: Sequence[Built | Failure]) -> None:
        """Measures a batch, and races its fastest if that may win."""
        # The machine's speed drifts, so times are judged against the incumbent's of just now.
        now = self._pool.retime(self._incumbent.built, self._cache) if self._incumbent else None
        bar = now.seconds if isinstance(now, Timing) else self._scale or math.inf
        drift = self._scale / bar if self._incumbent else 1
        leader, to_beat = None, bar * (1 - MARGIN)
        for proposal, built in zip(proposals, builds, strict=True):
            if isinstance(built, Built) and built.code.hash in self._by_code:
                self.strategy.tell(proposal.schedule, self._by_code[built.code.hash].seconds)
                continue
            trial = self._measure(proposal, built, bar * CLEARLY_SLOWER)
            self.strategy.tell(proposal.schedule, trial.seconds and trial.seconds * drift)
            self.since_winner += 1
            if isinstance(built, Built) and trial.seconds and trial.seconds < to_beat:
                leader, to_beat = Entrant(built, trial), trial.seconds
        if leader and self._incumbent:
            self._challenge(leader)
        elif leader:  # the fallback failed, so there is nobody to beat
            self._scale = to_beat
            self._crown(leader, to_beat, None, [])

    def _entrant(self, schedule: Schedule, built: Built | Failure) -> Entrant | None:
        trial = self._by_code.get(built.code.hash) if isinstance(built, Built) else None
        if trial is None:
            trial = self._measure(Proposal(schedule), built, math.inf)
            self.strategy.tell(schedule, trial.seconds)
        return Entrant(built, trial) if isinstance(built, Built) and trial.seconds else None

    def _measure(self, proposal: Proposal, built: Built | Failure, cutoff: float) -> Trial:
        schedule = proposal.schedule
        result = (
            self._pool.measure(built, self._cache, cutoff) if isinstance(built, Built) else built
        )
        trial = Trial(
            id=new_id(),
            task_id=self.space.task.id,
            template=schedule.template.name,
            template_version=schedule.template.version,
            knobs=schedule.knobs_json,
            is_fallback=schedule == self.space.fallback,
            code_hash=built.code.hash if isinstance(built, Built) else None,
            cache_state=str(self._cache),
            predicted_seconds=proposal.predicted_seconds,
            seconds=result.seconds if isinstance(result, Timing) else None,
            samples=json.dumps(_rounded(result.samples) if isinstance(result, Timing) else []),
            status=result.kind if isinstance(result, Failure) else "ok",
            error=result.text if isinstance(result, Failure) else None,
        )
        self._run.add_trial(trial)
        self.trials += 1
        if trial.code_hash:
            self._by_code[trial.code_hash] = trial
        if isinstance(result, Failure):
            self.failures[result.kind] += 1
            self.last_failure = result
        return trial

    def _challenge(self, challenger: Entrant) -> None:
        """The challenger must beat the incumbent, and then the fallback too, so that a chain of
        narrow wins cannot end below where it began.
        """
        assert self._incumbent
        rivals = [self._incumbent]
        if self._fallback and self._fallback not in (self._incumbent, challenger):
            rivals.append(self._fallback)
        races: list[tuple[Entrant, Race]] = []
        for rival in rivals:
            race = self._pool.race(rival.built, challenger.built, self._cache)
            if isinstance(race, Failure) or not (race.ratio < 1 if races else race.won):
                return
            races.append((rival, race))
        self._scale *= races[0][1].ratio
        seconds = statistics.median(races[-1][1].challenger)
        ratio = 1 if challenger is self._fallback else races[-1][1].ratio
        self._crown(challenger, seconds, seconds / ratio if self._fallback else None, races)

    def _crown(
        self,
        winner: Entrant,
        seconds: float,
        fallback_seconds: float | None,
        races: Sequence[tuple[Entrant, Race]],
    ) -> None:
        evidence = [
            {"against": rival.trial.id, **{k: _rounded(v) for k, v in asdict(race).items()}}
            for rival, race in races
        ]
        self._incumbent, self.since_winner = winner, 0
        self.verdict = Verdict(winner.trial, seconds, fallback_seconds)
        self._run.add_verdict(self.verdict, {"races": evidence})


def _rounded(samples: Sequence[float]) -> list[float]:
    return [round(seconds, 9) for seconds in samples]
