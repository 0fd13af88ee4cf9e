"""`run --profile`: where the time goes, and how far each kernel is from the machine's limits."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from tilewright.cli.output import print_table, say, table
from tilewright.codegen.targets.target import make_target
from tilewright.formatting import seconds
from tilewright.graph.tensor import Array
from tilewright.measure.evaluate.roofline import measure_limits
from tilewright.runtime.manifest import is_for_gpu
from tilewright.runtime.model import Model

PROFILE_SECONDS = 1.0
MIN_RUNS = 10


def profile(model: Model, feeds: Mapping[str, Array]) -> dict[str, Any]:
    kernels = model._manifest.kernels
    runs: list[Array] = []
    end = time.perf_counter() + PROFILE_SECONDS
    while len(runs) < MIN_RUNS or time.perf_counter() < end:
        runs.append(model._kernel_seconds(feeds))
    times = np.median(runs, axis=0).clip(1e-9).tolist()  # a GPU's clock may not have ticked
    name = model._manifest.target
    limits = None if is_for_gpu(name) else measure_limits(make_target(name, model.threads))
    rows = [
        {
            "layer": kernel.layer,
            "title": kernel.title,
            "schedule": kernel.schedule,
            "template": kernel.template,
            "seconds": kernel_seconds,
            "share": kernel_seconds / sum(times),
            "gflops": kernel.flops / kernel_seconds / 1e9,
            "share_of_peak": limits and kernel.flops / kernel_seconds / limits.flops_per_second,
            "share_of_bandwidth": limits
            and kernel.bytes / kernel_seconds / limits.bytes_per_second,
        }
        for kernel, kernel_seconds in zip(kernels, times, strict=True)
    ]
    known = asdict(limits) if limits else {"flops_per_second": None, "bytes_per_second": None}
    return {**known, "seconds": sum(times), "kernels": rows}


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def print_profile(result: Mapping[str, Any]) -> None:
    rows = [
        (
            *(row["layer"], row["title"], seconds(row["seconds"]), f"{row['share']:.1%}"),
            *((f"{row['gflops']:.0f}", _percent(row["share_of_peak"])) if row["gflops"] else "--"),
            _percent(row["share_of_bandwidth"]),
            f"{row['schedule']} {row['template']}" if row["schedule"] else "-",
        )
        for row in result["kernels"]
    ]
    headings = ["layer", "kernel", ">time", ">share", ">GFLOPS", ">of peak", ">of memory"]
    print()
    if result["flops_per_second"] is None:
        print_table(table([*headings[:5], "schedule"], [(*row[:5], row[-1]) for row in rows]))
        say(f"The kernels take {seconds(result['seconds'])}, besides copying inputs and outputs.")
        return
    print_table(table([*headings, "schedule"], rows))
    say(
        f"The kernels take {seconds(result['seconds'])}. Measured on these threads: a peak of "
        f"{result['flops_per_second'] / 1e9:.0f} GFLOPS, and "
        f"{result['bytes_per_second'] / 1e9:.0f} GB/s from memory."
    )
    say("Winograd can pass 100% of the peak, and data in the caches 100% of the memory's speed.")
