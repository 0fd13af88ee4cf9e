"""Tunes networks for a minute, for ten, and in adverse conditions, and races the libraries.

A log that is already in the folder is used again, so a run that was stopped can go on.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np

import poor
import tilewright
from tilewright.search_space.registry import BUILT_IN
from tilewright.tuner.job import TuneJob, run_tune

sys.path.append(str(Path(__file__).parent.parent))
from networks import NETWORKS

RUNS = {
    "minute": {"time": 60},
    "poor": {"time": 60, "prior": False, "registry": BUILT_IN.replacing_tunable(*poor.TEMPLATES)},
    "busy": {"time": 60},
    "long": {"time": 600},
}
PLAN = {
    "resnet18": list(RUNS),
    "resnet50": ["minute", "long"],
    "mobilenet_v2": ["minute", "busy", "long"],
}
RACE_SECONDS, LOADS = 18, 6


@contextmanager
def busy_now_and_then():
    """A process that spins for 2 to 6 s, and is then gone for as long."""
    over, rng = threading.Event(), random.Random(0)

    def disturb():
        while not over.wait(rng.uniform(2, 6)):
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
                over.wait(rng.uniform(2, 6))
                process.kill()

    thread = threading.Thread(target=disturb)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def tuned(model, run):
    """The log, and what the run said of itself."""
    log = model.with_name(f"{model.stem}-{run}.db")
    summary = log.with_suffix(".json")
    if not summary.exists():
        log.unlink(missing_ok=True)
        with busy_now_and_then() if run == "busy" else nullcontext():
            result = run_tune(TuneJob([model], log, seed=list(RUNS).index(run), **RUNS[run]))
        fields = ("trials", "seconds", "busy_seconds")
        summary.write_text(json.dumps({name: getattr(result, name) for name in fields}))
    return log, json.loads(summary.read_text())


def race(libraries):
    """Each library's time over the first one's: the median of many short rounds in random order.

    Where a library's memory happens to lie moves its time, so each is loaded several times.
    """
    rng, ratios = random.Random(0), {name: [] for name in libraries}
    for _ in range(LOADS):
        models = {name: tilewright.load(path) for name, path in libraries.items()}
        (spec,) = next(iter(models.values())).inputs
        feed = {spec.name: np.random.default_rng(0).standard_normal(spec.shape, np.float32)}
        end = time.monotonic() + RACE_SECONDS / LOADS
        while time.monotonic() < end:
            times = {
                name: _turn(models[name], feed) for name in rng.sample(list(models), len(models))
            }
            for name, own in ratios.items():
                own.append(times[name] / times[next(iter(libraries))])
    return {name: statistics.median(own) for name, own in ratios.items()}


def _turn(model, feed):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        model.run(feed)
        times.append(time.perf_counter() - start)
    return min(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the models, logs and libraries")
    parser.add_argument("--networks", nargs="+", default=list(PLAN), choices=PLAN)
    parser.add_argument("--runs", nargs="+", default=list(RUNS), choices=RUNS)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print("| network | run | trials | a second | busy for | time over untuned |")
    print("|---|---|---:|---:|---:|---:|")
    for name in arguments.networks:
        model = NETWORKS[name](1).save(arguments.folder / f"{name}.onnx")
        libraries, said = (
            {"untuned": tilewright.compile(model, model.with_suffix(".so")).library},
            {},
        )
        for run in (run for run in PLAN[name] if run in arguments.runs):
            log, said[run] = tuned(model, run)
            flags = {"tuning_log": log, "strict": True, "verify": True}
            libraries[run] = tilewright.compile(model, log.with_suffix(".so"), **flags).library
        ratios = race(libraries)
        for run, own in said.items():
            cells = [name, run, own["trials"], f"{own['trials'] / own['seconds']:.1f}"]
            cells += [f"{own['busy_seconds']:.0f} s", f"{ratios[run]:.3f}"]
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
