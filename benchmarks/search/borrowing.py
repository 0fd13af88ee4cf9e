"""Times borrowed schedules against the fallbacks that they replace.

The lenders are the best schedules of the recorded operators. Each is lent to the same layer with
another tail, with about half the outputs, and with nearly twice as many.
"""

import re
import statistics
from collections import defaultdict
from dataclasses import replace

from recording import FOLDER, load_all
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.transfer import LEAST_GAIN
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.requests import TimeKernel
from tilewright.measure.timing.cold_cache import CacheState
from tilewright.search_space.space import NoSuchSchedule, Space

REPEATS = 5


def relatives(spec):
    def scaled(factor):
        def field(match):
            times = factor if match[1] == "m" else factor**0.5
            return f"{match[1]}={max(1, round(int(match[2]) * times))}"

        return re.sub(r"\b([hwm])=(\d+)", field, spec)

    epilogue = "tail=bias" if "residual" in spec else "tail=bias,residual,relu"
    found = {
        "another tail": f"{spec.split(' epilogue=')[0]} {epilogue}",
        "smaller": scaled(0.6),
        "larger": scaled(1.7),
    }
    return {kind: other for kind, other in found.items() if other != spec}


def ratios_of(recording, runner, target):
    times = {s: t for s, t in recording.times(recording.drawn + recording.climbed).items() if t}
    cache = CacheState(recording.operator.passing_bytes)

    def ratio(schedule, space):
        builds = runner.build([schedule, space.fallback])
        timings = [
            runner.call(TimeKernel(builds[0], cache, builds[1], check=False))
            for _ in range(REPEATS)
        ]
        return statistics.median(timing.ratio for timing in timings)

    # The lowest recorded time may be luck, or another machine's; a winner has to show its gain.
    home, best = Space(recording.operator.task(), target), min(times, key=times.get)
    if times[best] * LEAST_GAIN > 1:
        return
    if ratio(home.restore(best.template.name, best.config), home) * LEAST_GAIN > 1:
        return
    for kind, spec in relatives(recording.operator.spec).items():
        space = Space(replace(recording.operator, spec=spec).task(), target)
        try:
            yield kind, ratio(space.nearest(best.template.name, best.config), space)
        except NoSuchSchedule:
            continue


def main():
    found = defaultdict(list)
    recordings = load_all(FOLDER / "held_out") + load_all(FOLDER / "prior")
    for where in sorted({(r.target, r.operator.threads) for r in recordings}):
        target = make_target(*where)
        with LocalRunner(target, timeout=10) as runner, runner.working():
            for recording in (r for r in recordings if (r.target, r.operator.threads) == where):
                for kind, ratio in ratios_of(recording, runner, target):
                    found[kind].append(ratio)
    print(
        "| borrower | loans | time over the fallback's | over 2% faster | over 2% slower | worst |"
    )
    print("|---" + "|---:" * 5 + "|")
    for kind, own in found.items():
        counts = (sum(r < 0.98 for r in own), sum(r > 1.02 for r in own))
        cells = [
            kind,
            len(own),
            f"{statistics.geometric_mean(own):.3f}",
            *counts,
            f"{max(own):.2f}",
        ]
        print("| " + " | ".join(map(str, cells)) + " |")


if __name__ == "__main__":
    main()
