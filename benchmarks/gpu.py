"""On a GPU: runs its tests, then tunes layers and networks and races them against PyTorch."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import engines
import tilewright
from networks import LAYERS, NETWORKS
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.assemble import Built
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.load import load_model
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.requests import TimeKernel
from tilewright.measure.timing.cold_cache import CacheState
from tilewright.search_space.space import Space

ROUNDS, SAMPLES = 9, 25
OURS = ("untuned", "tuned")


class Compiled:
    def __init__(self, model, result):
        self._model, self._path, self._result = tilewright.load(result.library), model, result
        self.shape = self._model.inputs[0].shape

    def run(self, x):
        return next(iter(self._model.run({"x": x}).values()))

    def only_kernel(self, target):
        (task,) = Workload.of(load_model(self._path), target=target).tasks
        (chosen,) = self._result.tasks
        schedule = Space(task, target).restore(chosen.template, chosen.knobs)
        return Built(schedule, schedule.build())


def kernel_times(racers, x):
    """As `take_turns` does, but between CUDA events, behind a kernel that holds the stream."""
    target = make_target("cuda")
    builds = {key: racers[key].only_kernel(target) for key in OURS}
    with LocalRunner(target, timeout=60, devices=[0]) as runner:

        def turn(key):
            if key in builds:
                return runner.call(TimeKernel(builds[key], CacheState(), check=False)).seconds
            return statistics.median(racers[key].kernel_seconds() for _ in range(SAMPLES))

        rounds = [list(map(turn, racers)) for _ in range(ROUNDS)]
    return dict(zip(racers, np.min(rounds, axis=0), strict=True))


def call_times(racers, x):
    return engines.take_turns({name: racer.run for name, racer in racers.items()}, x)


def selector(model, time, timer):
    """The seconds of PyTorch's faster layout, of the untuned library, and of the tuned one."""
    from torch_peer import LAYOUTS, TorchPeer

    log, racers = model.with_suffix(".db"), {}
    if failures := tilewright.tune(model, log, time=time, target="cuda").failures:
        print(f"{model.stem}: failed trials: {failures}", file=sys.stderr)
    for key, flags in zip(OURS, ({}, {"tuning_log": log, "strict": True}), strict=True):
        library = model.with_name(f"{key}.so")
        racers[key] = Compiled(model, tilewright.compile(model, library, target="cuda", **flags))
    x = np.random.default_rng(1).standard_normal(racers["tuned"].shape, np.float32)
    racers |= {layout: TorchPeer(model, x.shape, layout) for layout in LAYOUTS}
    expected = racers[LAYOUTS[0]].run(x)
    for key, racer in racers.items():
        if not np.abs(racer.run(x) - expected).max() <= 1e-4 * np.abs(expected).max():
            sys.exit(f"{model.stem}: {key} did not agree with PyTorch")
    times = timer(racers, x)
    return min(times[layout] for layout in LAYOUTS), *(times[key] for key in OURS)


def table(title, makers, time, timer):
    print(f"\n{title}, in microseconds.\n")
    engines.print_row("name", "PyTorch", *OURS, *(f"ratio {key}" for key in OURS))
    engines.print_row("---", *["---:"] * 5)
    ratios = []
    for name, make in makers.items():
        with tempfile.TemporaryDirectory() as folder:
            peer, *ours = selector(make(1).save(Path(folder, f"{name}.onnx")), time, timer)
        ratios.append([peer / own for own in ours])
        cells = [f"{seconds * 1e6:.1f}" for seconds in (peer, *ours)]
        engines.print_row(name, *cells, *(f"{ratio:.2f}" for ratio in ratios[-1]))
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    engines.print_row("geometric mean", "", "", "", *(f"{mean:.2f}" for mean in means))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="*", default=list(LAYERS), choices=LAYERS)
    parser.add_argument("--networks", nargs="*", default=list(NETWORKS), choices=NETWORKS)
    parser.add_argument("--layer-time", default="15s", help="of tuning, for each layer")
    parser.add_argument("--time", default="2m", help="of tuning, for each network")
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    try:
        gpu = make_target("cuda").machine
    except tilewright.InputError as error:
        sys.exit(str(error))
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu"]
    if not arguments.no_tests and subprocess.run(tests, cwd=Path(__file__).parents[1]).returncode:
        sys.exit("The GPU tests failed, so no time would count.")
    print(f"\n{gpu.model} ({gpu.core}), batch 1, float32. A ratio above 1 is a lead.")
    if layers := {name: LAYERS[name] for name in arguments.layers}:
        table("Layers: their kernels", layers, arguments.layer_time, kernel_times)
    if networks := {name: NETWORKS[name] for name in arguments.networks}:
        table("Networks: a call from Python, with its copies", networks, arguments.time, call_times)


if __name__ == "__main__":
    main()
