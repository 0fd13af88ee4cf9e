"""How near large layers come to the arithmetic peak of a target, on one thread."""

import argparse
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np

import engines
import tilewright
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.choose import choose_all
from tilewright.compiler.job import CompileJob, CompilePlan, write_library
from tilewright.compiler.workload import Workload
from tilewright.db.log import TuningLog
from tilewright.graph.frontends.op_spec import model_of_op
from tilewright.measure.evaluate.roofline import measure_peak

LAYERS = (
    "dense m=512 k=512 n=512",
    "dense m=128 k=768 n=3072",
    "dense m=1024 k=1024 n=1024",
    "conv2d h=56 w=56 cin=64 cout=64 kernel=3 pad=1",
    "conv2d h=56 w=56 cin=64 cout=128 kernel=3 stride=2 pad=1",
    "conv2d h=28 w=28 cin=128 cout=128 kernel=3 pad=1",
    "conv2d h=14 w=14 cin=256 cout=256 kernel=3 pad=1",
    "conv2d h=56 w=56 cin=64 cout=256 kernel=1",
    "conv2d h=14 w=14 cin=1024 cout=256 kernel=1",
)
ROUNDS, CALLS = 60, 8


def race(layer, name, seconds, folder):
    """The peak, and the float operations a second of each call without a log and with one."""
    target = make_target(name, 1, winograd=False)
    workload, path = Workload.of(model_of_op(layer)), folder / "log.db"
    tilewright.tune([], path, op=layer, time=seconds, target=name, threads=1, winograd=False)
    racers = {}
    with TuningLog(path) as log:
        for label, records in (("untuned", None), ("tuned", log)):
            job = CompileJob(folder, folder / f"{label}.so")
            write_library(
                job, [CompilePlan(workload, target, choose_all(records, workload, target))]
            )
            racers[label] = engines.tilewright_engine(job.output, 1)
    (task,) = workload.tasks
    x = np.random.default_rng(0).standard_normal(task.operands[0].shape, np.float32)
    peak, times = 0.0, {label: [] for label in racers}
    for _ in range(ROUNDS):
        peak = max(peak, measure_peak(target))
        for label, run in racers.items():
            times[label] += timeit.repeat(partial(run, x), number=1, repeat=CALLS)
    return peak, [2 * task.multiplies / np.array(own) for own in times.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=LAYERS, help="as for `tune --op`")
    parser.add_argument("--target", default="x86-64-v3")
    parser.add_argument("--time", default="10s", help="of tuning for each layer")
    options = parser.parse_args()
    engines.print_row("layer", "peak, GFLOPS", "untuned", "tuned", "tuned, median")
    engines.print_row("---", *["---:"] * 4)
    for layer in options.layers:
        with tempfile.TemporaryDirectory() as folder:
            peak, (untuned, tuned) = race(layer, options.target, options.time, Path(folder))
        # The peak is the fastest of its runs, so a layer's fastest call is its like.
        speeds = untuned.max(), tuned.max(), np.median(tuned)
        engines.print_row(f"`{layer}`", f"{peak / 1e9:.0f}", *(f"{x / peak:.0%}" for x in speeds))


if __name__ == "__main__":
    main()
