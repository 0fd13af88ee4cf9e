"""Compares the strategies on the recordings of operators that the prior never saw."""

import argparse
import functools
import math
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from recording import FOLDER, SUFFIX, Recording
from replayed import CLOSE, candidates, replay, trials_needed
from tilewright.codegen.targets.cores import usable_cores
from tilewright.tuner.cost_model.prior import Prior
from tilewright.tuner.strategies import LEARNERS, NAMES

COLOURS = {"xgb": "#1f5f9c", "optuna": "#d9822b", "random": "#6b6b6b", "grid": "#8e5ea2"}
SHOWN = 128  # trials
# Each strategy with the prior, and then without. It makes no difference to the other two.
RUNS = [(tuner, prior) for tuner in NAMES for prior in (True, False)[tuner not in LEARNERS :]]


def replay_all(path, seeds):
    recording, prior = Recording.load(path), Prior.load()
    times = candidates(recording)
    curves = {
        (tuner, primed): [
            replay(
                recording,
                times,
                tuner,
                seed,
                prior if primed else None,
                SHOWN if tuner in LEARNERS else math.inf,
            )
            for seed in range(seeds if tuner != "grid" else 1)
        ]
        for tuner, primed in RUNS
    }
    best = min(filter(None, times.values()))
    close = sum(time <= best * CLOSE for time in times.values() if time)
    return recording.name, f"{close} of {len(times)}", 1 / best, curves


def median_needed(curves):
    count = statistics.median(map(trials_needed, curves))
    return f"{count:g}" if count < math.inf else f"over {SHOWN}"


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def draw(pooled, path):
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for panel, primed in zip(figure.subplots(1, 2, sharey=True), (True, False), strict=True):
        for tuner in NAMES:
            needed = np.array(
                [trials_needed(c) for c in pooled[tuner, primed and tuner in LEARNERS]]
            )
            trials = np.arange(1, SHOWN + 1)
            share = [100 * np.mean(needed <= count) for count in trials]
            panel.step(trials, share, where="post", color=COLOURS[tuner], label=tuner)
        panel.set_xscale("log", base=2)
        panel.set_xticks([1 << n for n in range(8)], [str(1 << n) for n in range(8)])
        panel.set(
            title="With the prior" if primed else "Without it", xlabel="Trials", ylim=(0, 101)
        )
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    figure.axes[0].set_ylabel("Replays within 3% of the best, in %")
    panel.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=FOLDER / "held_out")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--chart", type=Path, help="a picture to write")
    arguments = parser.parse_args()
    names = [t if primed or t not in LEARNERS else f"{t}, no prior" for t, primed in RUNS]
    print_row("operator", "within 3%", "fallback", *names)
    print_row("---", *["---:"] * (len(RUNS) + 2))
    pooled, paths = {run: [] for run in RUNS}, sorted(arguments.folder.glob("*" + SUFFIX))
    with ProcessPoolExecutor(usable_cores()) as processes:
        job = functools.partial(replay_all, seeds=arguments.seeds)
        for name, close, fallback, curves in processes.map(job, paths):
            print_row(name, close, f"{fallback:.2f}", *map(median_needed, curves.values()))
            for run, own in curves.items():
                pooled[run] += own
    print_row("**all**", "", "", *map(median_needed, pooled.values()))
    if arguments.chart:
        draw(pooled, arguments.chart)


if __name__ == "__main__":
    main()
