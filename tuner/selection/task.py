"""Holds a task's incumbent, and replaces it by races."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tilewright.compiler.assemble import Built
from tilewright.compiler.choose import restore
from tilewright.db.records import Trial, Verdict, duration
from tilewright.measure.load_monitor import LoadMonitor
from tilewright.measure.outcome import Failure
from tilewright.measure.requests import RaceKernels, TimeKernel
from tilewright.measure.runner import Runner
from tilewright.measure.timing.race import Race
from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import NoSuchSchedule
from tilewright.tuner.cost_model.features import TuneContext
from tilewright.tuner.selection.candidates import Candidate, TopK
from tilewright.tuner.task_log import TaskLog

# A challenger that beats an incumbent with this slowdown or less need not race the fallback.
FAR_AHEAD = 0.8


class _MachineBusy(Exception):
    """Other programs kept a race from being held."""


class TaskSelector:
    """Chooses one task's winner, and writes its verdicts.

    The newest verdict overrides all older ones. So none is written while an earlier winner still
    waits for its race: that winner would be lost without ever having been beaten.
    """

    def __init__(
        self, context: TuneContext, runner: Runner, task_log: TaskLog, monitor: LoadMonitor
    ) -> None:
        self._space, self._cache = context.space, context.cache
        self._runner, self._task_log, self._monitor = runner, task_log, monitor
        self.verdict: Verdict | None = None
        self.fallback: Candidate | None = None
        self.incumbent: Candidate | None = None
        self.fastest = TopK()
        self.earlier: dict[Schedule, Candidate] = {}  # the fallback, and winners from the log
        self.unraced: list[Candidate] = []  # those of them that still wait for their race
        self.stale_models: set[str] = set()  # whose verdict was for code that has since changed
        self._before: dict[str, Verdict] = {}  # the verdict for each model when the run began

    @property
    def slowdown(self) -> float:
        """The incumbent's time over the fallback's."""
        verdict = self.verdict
        return verdict.seconds / (verdict.fallback_seconds or verdict.seconds) if verdict else 1

    def add_earlier(self, candidate: Candidate) -> None:
        """Takes the fallback, and then each earlier winner. It is called before `start`."""
        self.earlier[candidate.built.schedule] = candidate
        self.fallback = self.earlier.get(self._space.fallback)
        self.incumbent = self.incumbent or candidate

    def start(self, model_ids: Sequence[str]) -> None:
        """Settles the first incumbent: the log's winner, unless another earlier one beats it."""
        self.unraced = list(self.earlier.values())
        for model_id in model_ids:
            if verdict := self._task_log.winner([model_id]):
                self._before[model_id] = verdict
                if verdict.model_id and self._is_stale(verdict.trial):
                    self.stale_models.add(model_id)
        self.sync_from_log()
        logged = self.verdict
        if self.race_earlier() and self.stale_models and logged and self.verdict == logged:
            self._task_log.run.add_verdicts([logged], {"races": []})  # overrides the stale ones

    def race_earlier(self) -> bool:
        """Races the earlier winners that still wait. Returns False if the machine is too busy."""
        with suppress(_MachineBusy):
            while self.unraced:
                self._challenge(self.unraced[0])
                del self.unraced[0]
        self._confirm_incumbent()
        return not self.unraced

    def challenge(self, challenger: Candidate) -> float | None:
        """Races a new candidate, and promotes it if it wins. Returns its slowdown in that race.

        On a busy machine nothing is promoted. The next run races the fastest trial of the log.
        """
        with suppress(_MachineBusy):
            return self._challenge(challenger)
        return None

    def recheck(self, suspect: Candidate | None) -> bool:
        """Runs the incumbent or the fallback alone, and returns whether it fails.

        That tells whose fault a failure beside it was. If it fails, it loses its place.
        """
        if suspect is None:
            return False
        outcome = self._runner.call(TimeKernel(suspect.built, self._cache, check=False))
        if not isinstance(outcome, Failure):
            return False
        self._disqualify(suspect, outcome, "timed again")
        if suspect == self.fallback:
            self.fallback = None
        if suspect == self.incumbent:
            self.incumbent, self.verdict = self.fallback, None
            self._confirm_incumbent()
        return True

    def current_for(self, model_id: str) -> Candidate:
        """The candidate that `compile` would take for a model now."""
        verdict = self._task_log.winner([model_id])
        assert self.incumbent and verdict
        return self._candidate_of(verdict.trial) or self.incumbent

    def rollback_verdict(self, model_id: str) -> Verdict | None:
        """The verdict that a model had before this run, if the run has beaten it only narrowly.

        Among a model's other layers such a win can be a loss, which only a race there would show.
        A win of the fallback stands, since its margin is not kept and it is safe.
        """
        assert self.verdict
        seconds = self.verdict.fallback_seconds
        if self.fallback is None or self.fallback == self.incumbent or seconds is None:
            return None
        untuned = Verdict(self.fallback.trial, seconds, seconds)
        before, now = self._before.get(model_id, untuned), self._task_log.winner([model_id])
        if now is None or now.model_id or now.trial.id == before.trial.id:
            return None
        sound = {candidate.trial.code_hash for candidate in self.earlier.values()}
        if before.trial.code_hash not in sound or not duration(before.seconds):
            before = untuned
        slowdown = before.seconds / (duration(before.fallback_seconds) or before.seconds)
        return replace(before, model_id=model_id) if self.slowdown > FAR_AHEAD * slowdown else None

    def sync_from_log(self) -> None:
        """Takes the log's newest winner as the incumbent. Another run may have written it."""
        newest = self._task_log.winner()
        if newest is None or (self.verdict and newest.trial.id == self.verdict.trial.id):
            return
        candidate, seconds = self._candidate_of(newest.trial), duration(newest.seconds)
        if candidate and seconds and candidate.built.code.hash == newest.trial.code_hash:
            self.incumbent = candidate
            self.verdict = Verdict(newest.trial, seconds, duration(newest.fallback_seconds))

    def _challenge(self, challenger: Candidate) -> float | None:
        """Races the incumbent, then the fallback, so that narrow wins cannot add up to a loss."""
        if self.incumbent is None:  # the fallback failed, so there is nothing to race
            self._promote(challenger, challenger.trial.seconds or 0, None)
        if self.incumbent is None or challenger == self.incumbent:
            return None
        rivals, fallback = [self.incumbent], self.fallback
        if fallback and fallback not in (self.incumbent, challenger) and self.slowdown > FAR_AHEAD:
            rivals.append(fallback)
        races: list[tuple[Candidate, Race]] = []
        for rival in rivals:
            race = self._race(rival, challenger)
            if isinstance(race, Failure):
                if self.recheck(rival):
                    return self._challenge(challenger)
                self._disqualify(challenger, race, "raced")
                return None
            if rival == self.incumbent:
                slowdown, won = race.ratio * self.slowdown, race.won
            else:
                slowdown, won = race.ratio, race.ratio < 1
            if not won:
                return slowdown
            races.append((rival, race))
        slowdown = 1 if challenger == self.fallback else slowdown
        seconds = statistics.median(races[-1][1].challenger)
        self._promote(challenger, seconds, seconds / slowdown if self.fallback else None, races)
        return slowdown

    def _race(self, rival: Candidate, challenger: Candidate) -> Race | Failure:
        request = RaceKernels(rival.built, challenger.built, self._cache)
        race = self._monitor.undisturbed(lambda: self._runner.call(request))
        if race is None:
            raise _MachineBusy
        return race

    def _confirm_incumbent(self) -> None:
        """Writes a verdict, without a race, for an incumbent that has none yet."""
        if self.incumbent and not self.verdict and not (self.unraced and self._task_log.winner()):
            seconds = self.incumbent.trial.seconds or 0
            self._promote(self.incumbent, seconds, seconds if self.fallback else None)

    def _is_stale(self, trial: Trial) -> bool:
        """Whether an upgrade has changed the code of a winner."""
        candidate = self._candidate_of(trial)
        return candidate is None or candidate.built.code.hash != trial.code_hash

    def _candidate_of(self, trial: Trial) -> Candidate | None:
        """The kernel that a winner's knobs give today, if it is known to be right."""
        try:
            schedule = restore(self._space, trial)
        except NoSuchSchedule:
            return None
        if self.incumbent and self.incumbent.built.schedule == schedule:
            return self.incumbent
        if schedule not in self.earlier:
            (built,) = self._runner.build([schedule])
            if isinstance(built, Built) and built.code.hash == trial.code_hash:
                latest = self._task_log.same_code(built.code) or trial
                if duration(latest.seconds):
                    self.earlier[schedule] = Candidate(built, trial)
        return self.earlier.get(schedule)

    def _disqualify(self, candidate: Candidate, failure: Failure, when: str) -> None:
        """Logs a second, failed trial for a kernel that passed its check and failed later."""
        failure = Failure(failure.kind, f"when {when}, {failure.text}")
        self._task_log.add_trial(candidate.built.schedule, candidate.built, failure)
        self.fastest.remove(candidate)
        self.earlier.pop(candidate.built.schedule, None)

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
