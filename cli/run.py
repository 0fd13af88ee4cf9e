"""`tilewright run`."""

import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilewright.cli.arrays import arrays_kind, write_arrays
from tilewright.cli.options import AsJson
from tilewright.cli.output import print_json, print_table, say, table, warn
from tilewright.files import check_destination, check_replaceable
from tilewright.formatting import counted, seconds
from tilewright.graph.compare import as_computed
from tilewright.graph.tensor import Array
from tilewright.runtime.manifest import EMULATED, TensorInfo, describe_sets, is_for_gpu
from tilewright.runtime.model import Model
from tilewright.runtime.random_inputs import run_on_samples
from tilewright.runtime.samples import read_arrays

TIMING_SECONDS = 1.0
MIN_RUNS = 10


def run(
    library: Annotated[Path, Argument(help="A library from `compile`.", show_default=False)],
    inputs: Annotated[
        Path | None, Option(help="An .npz file of arrays by name. Default: random data.")
    ] = None,
    outputs: Annotated[Path | None, Option(help="Write the results to this .npz file.")] = None,
    print_time: Annotated[bool, Option("--print-time", help="Time it for a second.")] = False,
    with_profile: Annotated[
        bool, Option("--profile", help="Show where the time goes, against the machine's limits.")
    ] = False,
    every_kernel: Annotated[
        bool, Option("--profile-all", help="The profile, with every kernel in the order it runs.")
    ] = False,
    threads: Annotated[
        int | None, Option(help="Default: those it was compiled for, up to the usable cores.")
    ] = None,
    seed: Annotated[int, Option(help="Of the random numbers that the model itself draws.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Run a compiled library."""
    with_profile |= every_kernel
    if outputs:
        check_destination(outputs, library, inputs)
    with Model(library, threads) as model:
        model.seed(seed)
        if inputs:
            feeds = read_arrays(inputs)
            results = model.run(feeds)
        else:
            warn("No --inputs were given, so the inputs are seeded random numbers.")
            feeds, results = run_on_samples(model)
            if model._manifest.sizes:
                shapes = [TensorInfo(name, x.shape, x.dtype.name) for name, x in feeds.items()]
                warn(f"Their shapes are {describe_sets([shapes])}.")
        if outputs:
            check_replaceable(outputs, arrays_kind(results))
        if model._manifest.target == EMULATED and (print_time or with_profile):
            warn("These are an emulator's times. They say nothing about a GPU.")
        timing = _time(model, feeds) if print_time else None
        kernels = None
        if with_profile:
            from tilewright.cli.profile import print_profile, profile

            kernels = profile(model, feeds)
    if outputs:
        write_arrays(outputs, results)
    if as_json:
        listed = [{"name": k, "shape": x.shape, "dtype": x.dtype.name} for k, x in results.items()]
        print_json(
            {"outputs": listed, "threads": model.threads, "time": timing, "profile": kernels}
        )
        return
    rows = [(name, x.dtype, list(x.shape), *_extremes(x)) for name, x in results.items()]
    print_table(table(["output", "dtype", "shape", ">min", ">max"], rows))
    if kernels:
        print_profile(kernels, every_kernel)
    if timing:
        figures = [f"{key} {seconds(timing[f'{key}_seconds'])}" for key in ("median", "min", "max")]
        runs = counted(int(timing["runs"]), "run")
        target = model._manifest.target
        where = target if is_for_gpu(target) else counted(model.threads, "thread")
        say(f"Time: {', '.join(figures)} ({runs} on {where}).")


def _extremes(array: Array) -> tuple[str, str]:
    array = as_computed(array)
    return (f"{array.min():.6g}", f"{array.max():.6g}") if array.size else ("-", "-")


def _time(model: Model, feeds: Mapping[str, Array]) -> dict[str, float]:
    """Times a call. With state, it is always the first after a reset."""
    times: list[float] = []
    end = time.perf_counter() + TIMING_SECONDS
    while len(times) < MIN_RUNS or time.perf_counter() < end:
        model.reset()
        start = time.perf_counter()
        model.run(feeds)
        times.append(time.perf_counter() - start)
    return {
        "median_seconds": statistics.median(times),
        "min_seconds": min(times),
        "max_seconds": max(times),
        "runs": len(times),
    }
