"""The search for one task: its trials, its incumbent, and the races that replace it."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

from tilewright.compiler.assemble import Built
from tilewright.compiler.choose import restore
from tilewright.db.records import Trial, Verdict, duration
from tilewright.measure.bench import CacheState
from tilewright.measure.outcome import Failure, Timing
from tilewright.measure.pool import Pool
from tilewright.measure.race import MARGIN, Race
from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import NoSuchSchedule, Space
from tilewright.tuner.leaders import Entrant, Leaders
from tilewright.tuner.ledger import Ledger
from tilewright.tuner.report import TunedTask
from tilewright.tuner.strategies.strategy import Proposal, Strategy

CLEARLY_SLOWER = 1.4  # times the incumbent; timing such a candidate any further is wasted
WARM_UP_TRIALS = 8


class TaskSearch:
    """`open`, `try_out` and `standing` are called with the machine's lock held."""

    def __init__(
        self,
        space: Space,
        count: int,
        cache: CacheState,
        strategy: Strategy,
        pool: Pool,
        ledger: Ledger,
    ) -> None:
        self.space, self.count, self.strategy, self.ledger = space, count, strategy, ledger
        self.since_winner = 0
        self.exhausted = False
        self.verdict: Verdict | None = None
        self.fallback: Entrant | None = None
        self.incumbent: Entrant | None = None
        self.leaders = Leaders()
        self.winners: dict[Schedule, Entrant] = {}  # from the log, and the fallback
        self.stale_models: set[str] = set()  # whose verdict was for code that has since changed
        self._cache, self._pool = cache, pool
        self._scale = 0.0  # the incumbent's time on the scale that the strategy is told

    @property
    def priority(self) -> float:
        """The time at stake, over the effort so far. Fruitless trials count double."""
        stake = self.count * self.verdict.seconds if self.verdict else 0
        return stake / (WARM_UP_TRIALS + len(self.strategy.known) + self.since_winner)

    def report(self) -> TunedTask:
        task, verdict, ledger = self.space.task, self.verdict, self.ledger
        times = (verdict.seconds, verdict.fallback_seconds) if verdict else (None, None)
        return TunedTask(
            task.id, task.title, self.count, ledger.trials, dict(ledger.failures), *times
        )

    def resume(self, model_ids: Sequence[str]) -> list[Schedule]:
        """Learns from the log. Returns what `open` needs: the fallback, then earlier leaders."""
        history = self.ledger.history()
        for schedule, seconds in history.items():
            self.strategy.tell(schedule, seconds)
        leaders = [self.space.fallback]
        for scope in ([], *([model_id] for model_id in model_ids)):
            for verdict in self.ledger.verdicts(scope):
                with suppress(NoSuchSchedule):
                    leaders.append(restore(self.space, verdict.trial))
                    break
        # A run that was killed may have timed a fast candidate and never raced it.
        timed = {schedule: seconds for schedule, seconds in history.items() if seconds}
        leaders += sorted(timed, key=timed.__getitem__)[:1]
        return list(dict.fromkeys(leaders))

    def open(
        self,
        schedules: Sequence[Schedule],
        builds: Sequence[Built | Failure],
        model_ids: Sequence[str],
    ) -> None:
        """Measures the fallback, and any leader whose code has changed, and names a winner."""
        for schedule, built in zip(schedules, builds, strict=True):
            if entrant := self._entrant(schedule, built):
                self.winners[schedule] = entrant
        self.fallback, runners = self.winners.get(self.space.fallback), list(self.winners.values())
        for model_id in model_ids:
            for verdict in self.ledger.verdicts([model_id])[:1]:
                if verdict.model_id and self._is_stale(verdict.trial):
                    self.stale_models.add(model_id)
        self._catch_up()
        if self.incumbent is None and runners:
            self.incumbent, self._scale = runners[0], runners[0].trial.seconds or 0
        for entrant in runners:
            if entrant != self.incumbent:
                self._challenge(entrant)
        # Only now, so that a kill before this point does not bury a stale winner under it.
        if self.incumbent and self.verdict is None:
            self._crown(self.incumbent, self._scale, self._scale if self.fallback else None)
        elif self.verdict and self.stale_models:  # said again, it outdates the stale verdicts
            self.ledger.run.add_verdicts([self.verdict], {"races": []})

    def try_out(self, proposals: Sequence[Proposal], builds: Sequence[Built | Failure]) -> None:
        """Measures a batch, and races its fastest if that may win."""
        self._catch_up()
        # The machine's speed drifts, so times are judged against the incumbent's of just now.
        bar = self._incumbent_now()
        drift = self._scale / bar if self.incumbent else 1
        leader, to_beat = None, bar * (1 - MARGIN)
        for proposal, built in zip(proposals, builds, strict=True):
            if twin := self.ledger.twin(built):
                self.strategy.tell(proposal.schedule, twin.seconds)
                continue
            trial = self._measure(proposal, built, bar * CLEARLY_SLOWER)
            self.strategy.tell(proposal.schedule, trial.seconds and trial.seconds * drift)
            self.since_winner += 1
            if isinstance(built, Built) and trial.seconds:
                self.leaders.add(entrant := Entrant(built, trial), trial.seconds * drift)
                if trial.seconds < to_beat:
                    leader, to_beat = entrant, trial.seconds
        if leader and self.incumbent:
            self._challenge(leader)
        elif leader:  # the fallback failed, so there is nobody to beat
            self._scale = to_beat
            self._crown(leader, to_beat, None)

    def standing(self, model_id: str) -> Entrant:
        """What `compile` would take for a model now."""
        assert self.incumbent
        return self._of_record(self.ledger.verdicts([model_id])[0].trial) or self.incumbent

    def _is_stale(self, trial: Trial) -> bool:
        """Whether an upgrade has changed the code of a winner."""
        entrant = self._of_record(trial)
        return entrant is None or entrant.built.code.hash != trial.code_hash

    def _catch_up(self) -> None:
        """Takes over the log's newest winner, which another run may have crowned meanwhile."""
        newest = next(iter(self.ledger.verdicts()), None)
        if newest is None or (self.verdict and newest.trial.id == self.verdict.trial.id):
            return
        entrant, seconds = self._of_record(newest.trial), duration(newest.seconds)
        if entrant and seconds and entrant.built.code.hash == newest.trial.code_hash:
            self.incumbent, self._scale = entrant, entrant.trial.seconds or seconds
            self.verdict = Verdict(newest.trial, seconds, duration(newest.fallback_seconds))

    def _of_record(self, trial: Trial) -> Entrant | None:
        """The kernel that a winner's knobs give today, if it is known to be right."""
        try:
            schedule = restore(self.space, trial)
        except NoSuchSchedule:
            return None
        if self.incumbent and self.incumbent.built.schedule == schedule:
            return self.incumbent
        if schedule not in self.winners:
            (built,) = self._pool.build([schedule])
            if isinstance(built, Built) and built.code.hash == trial.code_hash:
                twin = self.ledger.twin(built)
                if duration((twin or trial).seconds):
                    self.winners[schedule] = Entrant(built, trial)
        return self.winners.get(schedule)

    def _entrant(self, schedule: Schedule, built: Built | Failure) -> Entrant | None:
        trial = self.ledger.twin(built)
        if trial is None or not trial.seconds:
            trial = self._measure(Proposal(schedule), built, math.inf)
            self.strategy.tell(schedule, trial.seconds)
        return Entrant(built, trial) if isinstance(built, Built) and trial.seconds else None

    def _measure(self, proposal: Proposal, built: Built | Failure, cutoff: float) -> Trial:
        result = (
            self._pool.measure(built, self._cache, cutoff) if isinstance(built, Built) else built
        )
        return self.ledger.add_trial(proposal, built, self._cache, result)

    def _incumbent_now(self) -> float:
        if self.incumbent is None:
            return math.inf
        result = self._pool.retime(self.incumbent.built, self._cache)
        if isinstance(result, Timing):
            return result.seconds
        self._disqualify(self.incumbent, result, "timed again")
        if self.fallback and self.fallback != self.incumbent:
            self._scale = self.fallback.trial.seconds or self._scale
            self._crown(self.fallback, self._scale, self._scale)
        return self._scale

    def _disqualify(self, entrant: Entrant, failure: Failure, when: str) -> None:
        """A kernel that passed its check and failed later gets a second trial that says so."""
        failure = Failure(failure.kind, f"when {when}, {failure.text}")
        self.ledger.add_trial(Proposal(entrant.built.schedule), entrant.built, self._cache, failure)
        self.leaders.remove(entrant)
        if entrant is not self.fallback:
            self.winners.pop(entrant.built.schedule, None)

    def _challenge(self, challenger: Entrant) -> None:
        """The challenger must beat the incumbent, and then the fallback too, so that a chain of
        narrow wins cannot end below where it began.
        """
        assert self.incumbent
        rivals = [self.incumbent]
        if self.fallback and self.fallback not in (self.incumbent, challenger):
            rivals.append(self.fallback)
        races: list[tuple[Entrant, Race]] = []
        for rival in rivals:
            race = self._pool.race(rival.built, challenger.built, self._cache)
            if isinstance(race, Failure):
                self._disqualify(challenger, race, "raced")
            if isinstance(race, Failure) or not (race.ratio < 1 if races else race.won):
                return
            races.append((rival, race))
        self._scale *= races[0][1].ratio
        seconds = statistics.median(races[-1][1].challenger)
        ratio = 1 if challenger == self.fallback else races[-1][1].ratio
        self._crown(challenger, seconds, seconds / ratio if self.fallback else None, races)

    def _crown(
        self,
        winner: Entrant,
        seconds: float,
        fallback_seconds: float | None,
        races: Sequence[tuple[Entrant, Race]] = (),
    ) -> None:
        self.incumbent, self.since_winner = winner, 0
        self.verdict = Verdict(winner.trial, seconds, fallback_seconds)
        evidence = [{"against": rival.trial.id, **asdict(race)} for rival, race in races]
        self.ledger.run.add_verdicts([self.verdict], {"races": evidence})
