"""One task's part of the log, during a run."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tilewright.compiler.assemble import Built
from tilewright.db.log import Run, TuningLog, new_id
from tilewright.db.records import Trial, Verdict, decoded, duration
from tilewright.measure.bench import CacheState
from tilewright.measure.outcome import Failure, Timing
from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import NoSuchSchedule, Space
from tilewright.tuner.strategies.strategy import Proposal


class Ledger:
    def __init__(self, space: Space, log: TuningLog, run: Run) -> None:
        self.run, self._space, self._log = run, space, log
        self.trials = 0  # of this run, like the failures
        self.failures: Counter[str] = Counter()
        self.last_failure: Failure | None = None
        self._by_code: dict[str, Trial] = {}

    def history(self) -> dict[Schedule, float | None]:
        """The latest time of each schedule that earlier runs tried, or None where it failed."""
        times = {}
        for trial in self._log.trials(self._space.task.id, self.run.platform):
            with suppress(NoSuchSchedule):
                schedule = self._space.restore(trial.template, decoded(trial.knobs))
                seconds = duration(trial.seconds) if trial.status == "ok" else None
                if trial.template_version == schedule.template.version:
                    times[schedule] = seconds
                if trial.code_hash:
                    self._by_code[trial.code_hash] = replace(trial, seconds=seconds)
        return times

    def verdicts(self, model_ids: Sequence[str] = ()) -> list[Verdict]:
        return self._log.verdicts(self._space.task.id, self.run.platform, model_ids)

    def twin(self, built: Built | Failure) -> Trial | None:
        """The latest trial of the very same machine code."""
        return self._by_code.get(built.code.hash) if isinstance(built, Built) else None

    def add_trial(
        self,
        proposal: Proposal,
        built: Built | Failure,
        cache: CacheState,
        result: Timing | Failure,
    ) -> Trial:
        schedule, samples = proposal.schedule, result.samples if isinstance(result, Timing) else ()
        trial = Trial(
            id=new_id(),
            task_id=self._space.task.id,
            template=schedule.template.name,
            template_version=schedule.template.version,
            knobs=schedule.knobs_json,
            is_fallback=schedule == self._space.fallback,
            code_hash=built.code.hash if isinstance(built, Built) else None,
            cache_state=str(cache),
            predicted_seconds=proposal.predicted_seconds,
            seconds=result.seconds if isinstance(result, Timing) else None,
            samples=json.dumps([round(seconds, 9) for seconds in samples]),
            status=result.kind if isinstance(result, Failure) else "ok",
            error=result.text if isinstance(result, Failure) else None,
        )
        self.run.add_trial(trial)
        self.trials += 1
        if trial.code_hash:
            self._by_code[trial.code_hash] = trial
        if isinstance(result, Failure):
            self.failures[result.kind] += 1
            self.last_failure = result
        return trial
