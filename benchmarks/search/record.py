"""Records operators' spaces on this machine, for `replay.py` and `prior.py`.

An operator that already has a recording in the folder is skipped.
"""

import argparse
import random
import statistics
import time
from pathlib import Path

from operators import ATTENTION_FOR_THE_PRIOR, HELD_OUT, for_the_prior
from recording import FOLDER, SUFFIX, Recording
from tilewright.codegen.targets.target import INSTRUCTION_SETS, make_target
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.outcome import Failure
from tilewright.measure.requests import TimeKernel
from tilewright.measure.timing.cold_cache import CacheState
from tilewright.search_space.schedule import Schedule
from tilewright.search_space.space import Space

BATCH, LEADERS = 16, 6
NEAR, MOST_NEAR = 1.1, 70  # those this near the best are timed again
PRIOR_OPERATORS, NARROWER_EVERY = 104, 9


class Recorder:
    """Times each distinct kernel in turns with the fallback."""

    def __init__(self, space, cache, runner):
        self.space, self.cache, self.runner, self.rng = space, cache, runner, random.Random(0)
        (self.anchor,) = runner.build([space.fallback])
        self.times, self.builds, self.seen, self.codes = {}, {}, set(), set()

    def add(self, count, draw):
        """Returns the schedules that were new."""
        before = len(self.times)
        while (missing := before + count - len(self.times)) > 0:
            drawn = dict.fromkeys(draw() for _ in range(20 * BATCH))
            fresh = [s for s in drawn if s and s not in self.seen][: min(BATCH, missing)]
            if not fresh:
                break
            self.seen.update(fresh)
            for schedule, built in zip(fresh, self.runner.build(fresh), strict=True):
                if isinstance(built, Failure):
                    self.times[schedule] = None
                elif built.code.hash not in self.codes:
                    self.codes.add(built.code.hash)
                    self.builds[schedule] = built
                    self.times[schedule] = self._ratio(built, check=True)
        return list(self.times)[before:]

    def leaders(self, count):
        return sorted(filter(self.times.get, self.times), key=self.times.get)[:count]

    def near_a_leader(self):
        return self.space.neighbour(self.rng.choice(self.leaders(LEADERS)), self.rng)

    def settle(self, passes):
        """A low time may be luck, so the leaders' first times give way to new ones."""
        settled = set()
        for _ in range(3):
            best, leaders = self.times[self.leaders(1)[0]], self.leaders(MOST_NEAR)
            again = {s: [] for s in leaders if self.times[s] < best * NEAR and s not in settled}
            for _ in range(passes):
                for schedule, ratios in again.items():
                    ratios.append(self._ratio(self.builds[schedule], check=False))
            self.times |= {s: all(own) and statistics.median(own) for s, own in again.items()}
            settled |= set(again)

    def rows(self, schedules):
        return [
            [s.template.name, s.config, round(self.times[s], 4) if self.times[s] else None]
            for s in schedules
        ]

    def _ratio(self, built, check):
        request = TimeKernel(built, self.cache, self.anchor, check)
        while not isinstance(timing := self.runner.call(request), Failure):
            if not timing.disturbed:
                return timing.ratio
            time.sleep(0.05)
        return None


def record(name, operator, target, runner, drawn, climbed, passes):
    space = Space(operator.task(), target)
    recorder = Recorder(space, CacheState(operator.passing_bytes), runner)
    fallbacks = [Schedule(template, template.fallback()) for template in space.templates.values()]
    start = recorder.add(len(fallbacks), lambda: recorder.rng.choice(fallbacks))
    sample = recorder.add(drawn, lambda: space.sample(recorder.rng))
    climb = start + recorder.add(climbed, recorder.near_a_leader)
    if passes:
        recorder.settle(passes)
    where = (target.machine.description, target.isa.name)
    return Recording(name, operator, *where, recorder.rows(sample), recorder.rows(climb))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=["held_out", "prior"])
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--seed", type=int, default=0, help="picks the operators for the prior")
    parser.add_argument("--only", default="", help="records the operators with this in their name")
    arguments = parser.parse_args()
    held_out, folder = arguments.group == "held_out", arguments.folder / arguments.group
    operators = HELD_OUT
    if not held_out:
        operators = for_the_prior(PRIOR_OPERATORS, arguments.seed) | ATTENTION_FOR_THE_PRIOR
    sizes = (420, 112, 9) if held_out else (56, 80, 0)
    native = INSTRUCTION_SETS.index(make_target().isa)
    for index, (name, operator) in enumerate(operators.items(), 1):
        if arguments.only not in name or (folder / (name + SUFFIX)).exists():
            continue
        # Some use narrower vectors, so that the prior does not take one width for granted.
        narrower = not held_out and index % NARROWER_EVERY == 0
        isa = INSTRUCTION_SETS[min(native + narrower, len(INSTRUCTION_SETS) - 1)]
        target, start = make_target(isa.name, operator.threads), time.monotonic()
        with LocalRunner(target, timeout=10) as runner, runner.working():
            recording = record(name, operator, target, runner, *sizes)
        recording.save(folder)
        parts = (recording.drawn, recording.climbed)
        best = " and ".join(f"{min(row[2] or 99 for row in rows):.3f}" for rows in parts)
        print(
            f"{name}: {sum(map(len, parts))} kernels in {time.monotonic() - start:.0f} s; "
            f"the best drawn and climbed take {best} of the fallback's time",
            flush=True,
        )


if __name__ == "__main__":
    main()
