"""A task's incumbent, and the races that replace it."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from tilewright.compiler.assemble import Built
from tilewright.compiler.choose import restore
from tilewright.db.records import Trial, Verdict, duration
from tilewright.measure.load_monitor import LoadMonitor
from tilewright.measure.outcome import Failure
from tilewright.measure.runner import Runner
from tilewright.measure.timing.race import Race
from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import NoSuchSchedule
from tilewright.tuner.cost_model.features import TuneContext
from tilewright.tuner.selection.candidates import Candidate, TopK
from tilewright.tuner.task_log import TaskLog

MOST_POSTPONED = 4
FAR_AHEAD = 0.8  # of the fallback's time; whoever beats that need not race the fallback


class TaskSelector:
    """All that races is called with the machine's lock held."""

    def __init__(
        self, context: TuneContext, runner: Runner, task_log: TaskLog, monitor: LoadMonitor
    ) -> None:
        self._space, self._cache = context.space, context.cache
        self._runner, self._task_log, self._monitor = runner, task_log, monitor
        self.verdict: Verdict | None = None
        self.fallback: Candidate | None = None
        self.incumbent: Candidate | None = None
        self.leaders = TopK()
        self.winners: dict[Schedule, Candidate] = {}  # from the log, and the fallback
        self.stale_models: set[str] = set()  # whose verdict was for code that has since changed
        self.postponed: list[Candidate] = []  # while the machine is busy
        self._before: dict[str, Verdict] = {}  # what stood for each model when the run began

    @property
    def slowdown(self) -> float:
        """The incumbent's time over the fallback's."""
        verdict = self.verdict
        return verdict.seconds / (verdict.fallback_seconds or verdict.seconds) if verdict else 1

    def enter(self, candidate: Candidate) -> None:
        """Before `open`: the fallback first, and then the leaders of earlier runs."""
        self.winners[candidate.built.schedule] = candidate
        self.fallback = self.winners.get(self._space.fallback)
        self.incumbent = self.incumbent or candidate

    def open(self, model_ids: Sequence[str]) -> None:
        runners = list(self.winners.values())
        for model_id in model_ids:
            if verdict := self._task_log.winner([model_id]):
                self._before[model_id] = verdict
                if verdict.model_id and self._is_stale(verdict.trial):
                    self.stale_models.add(model_id)
        self.sync_from_log()
        for candidate in runners:
            self.challenge(candidate)
        if self.verdict and self.stale_models and not self.postponed:
            self._task_log.run.add_verdicts(
                [self.verdict], {"races": []}
            )  # outdates the stale ones
        self._confirm()

    def challenge(self, challenger: Candidate) -> float | None:
        """Returns the challenger's slowdown, if a race gave one.

        It must beat the incumbent, and then the fallback too, so that a chain of narrow wins
        cannot end below where it began.
        """
        if self.incumbent is None:  # the fallback failed, so there is nobody to beat
            self._promote(challenger, challenger.trial.seconds or 0, None)
        incumbent, fallback = self.incumbent, self.fallback
        if incumbent is None or challenger == incumbent:
            return None
        if (race := self._race(incumbent, challenger)) is None:
            return None
        races, slowdown = [(incumbent, race)], race.ratio * self.slowdown
        if not race.won:
            return slowdown
        if challenger == fallback:
            slowdown = 1
        elif fallback and fallback != incumbent and self.slowdown > FAR_AHEAD:
            if (race := self._race(fallback, challenger)) is None:
                return None
            races, slowdown = [*races, (fallback, race)], race.ratio
            if slowdown >= 1:
                return slowdown
        if not self._monitor.is_idle() or self._would_supersede(challenger):
            self._postpone(challenger)
            return None
        seconds = statistics.median(race.challenger)
        self._promote(challenger, seconds, seconds / slowdown if fallback else None, races)
        return slowdown

    def hold_postponed(self) -> None:
        if self.postponed and not self._monitor.busy:
            waiting, self.postponed = self.postponed, []
            for challenger in waiting:
                self.challenge(challenger)
            self._confirm()

    def recheck(self, holder: Candidate | None) -> bool:
        """Runs the incumbent or the fallback by itself, to see whether a failure beside it was
        its own fault. If so, it loses its place.
        """
        result = holder and self._runner.retime(holder.built, self._cache)
        if holder is None or not isinstance(result, Failure):
            return False
        self._disqualify(holder, result, "timed again")
        if holder == self.fallback:
            self.fallback = None
        if holder == self.incumbent:
            self.incumbent, self.verdict = self.fallback, None
            self._confirm()
        return True

    def current(self, model_id: str) -> Candidate:
        """What `compile` would take for a model now."""
        verdict = self._task_log.winner([model_id])
        assert self.incumbent and verdict
        return self._of_record(verdict.trial) or self.incumbent

    def rollback_verdict(self, model_id: str) -> Verdict | None:
        """What stood for a model before this run, if the run has beaten it only narrowly.

        Among a model's other layers such a win can be a loss, which only a race there would show.
        A win of the fallback stands, since its margin is not kept and it is safe.
        """
        assert self.verdict
        seconds = self.verdict.fallback_seconds
        if self.fallback is None or self.fallback == self.incumbent or seconds is None:
            return None
        before = self._before.get(model_id) or Verdict(self.fallback.trial, seconds, seconds)
        now = self._task_log.winner([model_id])
        sound = {e.trial.code_hash for e in self.winners.values()}
        if now is None or now.model_id or now.trial.id == before.trial.id:
            return None
        if before.trial.code_hash not in sound or not duration(before.seconds):
            before = Verdict(self.fallback.trial, seconds, seconds)
        slowdown = before.seconds / (duration(before.fallback_seconds) or before.seconds)
        return replace(before, model_id=model_id) if self.slowdown > FAR_AHEAD * slowdown else None

    def sync_from_log(self) -> None:
        """Takes over the log's newest winner, which another run may have crowned meanwhile."""
        newest = self._task_log.winner()
        if newest is None or (self.verdict and newest.trial.id == self.verdict.trial.id):
            return
        candidate, seconds = self._of_record(newest.trial), duration(newest.seconds)
        if candidate and seconds and candidate.built.code.hash == newest.trial.code_hash:
            self.incumbent = candidate
            self.verdict = Verdict(newest.trial, seconds, duration(newest.fallback_seconds))

    def _confirm(self) -> None:
        """The first incumbent needs no race. But it must not bury an earlier winner that is still
        waiting for one, nor be written so early that a kill would have that effect.
        """
        waiting = self.postponed and self._task_log.winner()
        if self.incumbent and self.verdict is None and not waiting:
            seconds = self.incumbent.trial.seconds or 0
            self._promote(self.incumbent, seconds, seconds if self.fallback else None)

    def _race(self, rival: Candidate, challenger: Candidate) -> Race | None:
        if not self._monitor.busy:
            race = self._runner.race(rival.built, challenger.built, self._cache)
            if isinstance(race, Race) and not race.disturbed:
                return race
            if isinstance(race, Failure) and not self.recheck(rival):
                self._disqualify(challenger, race, "raced")
                return None
        self._postpone(challenger)
        return None

    def _postpone(self, challenger: Candidate) -> None:
        """The leaders of earlier runs all keep their place, and of the others the latest."""
        waiting = list(dict.fromkeys([*self.postponed, challenger]))
        earlier = [candidate for candidate in waiting if self._is_earlier(candidate)]
        self.postponed = earlier + [e for e in waiting if e not in earlier][-MOST_POSTPONED:]

    def _would_supersede(self, challenger: Candidate) -> bool:
        return not self._is_earlier(challenger) and any(map(self._is_earlier, self.postponed))

    def _is_earlier(self, candidate: Candidate) -> bool:
        return candidate in self.winners.values()

    def _is_stale(self, trial: Trial) -> bool:
        """Whether an upgrade has changed the code of a winner."""
        candidate = self._of_record(trial)
        return candidate is None or candidate.built.code.hash != trial.code_hash

    def _of_record(self, trial: Trial) -> Candidate | None:
        """The kernel that a winner's knobs give today, if it is known to be right."""
        try:
            schedule = restore(self._space, trial)
        except NoSuchSchedule:
            return None
        if self.incumbent and self.incumbent.built.schedule == schedule:
            return self.incumbent
        if schedule not in self.winners:
            (built,) = self._runner.build([schedule])
            if isinstance(built, Built) and built.code.hash == trial.code_hash:
                same_code = self._task_log.same_code(built)
                if duration((same_code or trial).seconds):
                    self.winners[schedule] = Candidate(built, trial)
        return self.winners.get(schedule)

    def _disqualify(self, candidate: Candidate, failure: Failure, when: str) -> None:
        """A kernel that passed its check and failed later gets a second trial that says so."""
        failure = Failure(failure.kind, f"when {when}, {failure.text}")
        self._task_log.add_trial(candidate.built.schedule, candidate.built, failure)
        self.leaders.remove(candidate)
        self.winners.pop(candidate.built.schedule, None)

    def _promote(
        self,
        winner: Candidate,
        seconds: float,
        fallback_seconds: float | None,
        races: Sequence[tuple[Candidate, Race]] = (),
    ) -> None:
        self.incumbent, self.verdict = winner, Verdict(winner.trial, seconds, fallback_seconds)
        evidence = [{"against": rival.trial.id, **race.rounds} for rival, race in races]
        self._task_log.run.add_verdicts([self.verdict], {"races": evidence})
