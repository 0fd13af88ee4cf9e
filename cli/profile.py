"""`run --profile`: where the time goes, and how far each kernel is from the machine's limits."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from tilewright.cli.output import print_table, say, table
from tilewright.codegen.targets.target import make_target
from tilewright.formatting import counted, seconds
from tilewright.graph.tensor import Array
from tilewright.measure.evaluate.roofline import measure_limits
from tilewright.runtime.manifest import KernelInfo, is_for_gpu
from tilewright.runtime.model import Model

PROFILE_SECONDS = 1.0
MIN_RUNS = 10
MOST_ROWS = 15  # of repeated layers, in the short profile
# Each is an amount divided by a time, so a group has its kernels' mean, weighted by their times.
RATES = ("gflops", "share_of_peak", "share_of_bandwidth")

Entry = Mapping[str, Any]  # a kernel or a group of kernels, as `--json` gives it


def profile(model: Model, feeds: Mapping[str, Array]) -> dict[str, Any]:
    """Times each kernel of the variant that takes a call. With state, it is the first call."""
    runs: list[Array] = []
    end = time.perf_counter() + PROFILE_SECONDS
    while len(runs) < MIN_RUNS or time.perf_counter() < end:
        model.reset()
        each, sizes = model._profile(feeds)
        runs.append(each)
    ran = np.flatnonzero(~np.isnan(each))
    kernels = [_at_sizes(model._manifest.kernels[at], sizes) for at in ran]
    times = np.median(runs, axis=0)[ran].clip(1e-9).tolist()  # a GPU's clock may not have ticked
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
    return {
        **known,
        "seconds": sum(times),
        "kinds": _grouped(rows, lambda row: {"kind": _kind(row["title"])}),
        "groups": _grouped(
            rows, lambda row: {k: row[k] for k in ("title", "schedule", "template")}
        ),
        "kernels": rows,
    }


def _at_sizes(kernel: KernelInfo, sizes: Array) -> KernelInfo:
    """A kernel with only the work that is no padding, given the run-time sizes of its variant."""
    share = math.prod(int(sizes[at]) / padded for at, padded in kernel.bounds)
    moved = kernel.fixed_bytes + round(share * (kernel.bytes - kernel.fixed_bytes))
    return replace(kernel, flops=round(share * kernel.flops), bytes=moved)


def _kind(title: str) -> str:
    """A kernel's operator. Convolutions and pools are told apart by their window and grouping."""
    operator, _, *words = title.split()
    window = [word for word in words if re.fullmatch(r"k[\dx]+", word)]
    is_grouped = any(re.fullmatch(r"g\d+", word) for word in words)
    return " ".join([operator, *window, *["grouped"] * is_grouped])


def _grouped(rows: Sequence[Entry], common: Callable[[Entry], Entry]) -> list[Entry]:
    """The totals of the kernels that agree in the fields that `common` gives, heaviest first."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(common(row).items())].append(row)
    totals: list[Entry] = [{**dict(key), **_total(members)} for key, members in groups.items()]
    return sorted(totals, key=lambda total: -total["seconds"])


def _total(rows: Sequence[Entry]) -> Entry:
    whole = sum(row["seconds"] for row in rows)

    def mean(rate: str) -> float | None:
        if rows[0][rate] is None:
            return None
        return float(sum(row[rate] * row["seconds"] for row in rows) / whole)

    return {
        "layers": [row["layer"] for row in rows],
        "seconds": whole,
        "share": sum(row["share"] for row in rows),
        **{rate: mean(rate) for rate in RATES},
    }


def _figures(entry: Entry, has_limits: bool) -> list[str]:
    """The cells under the headings from `time` on."""
    computes = bool(entry["gflops"])
    cells = [seconds(entry["seconds"]), f"{entry['share']:.1%}"]
    cells.append(f"{entry['gflops']:.0f}" if computes else "-")
    if has_limits:
        cells.append(f"{entry['share_of_peak']:.0%}" if computes else "-")
        cells.append(f"{entry['share_of_bandwidth']:.0%}")
    return cells


def _schedule(entry: Entry) -> str:
    return f"{entry['schedule']} {entry['template']}" if entry["schedule"] else "-"


def print_profile(result: Entry, every_kernel: bool) -> None:
    """Prints the time by kind, and then by repeated layer or for every kernel in its order."""
    has_limits = result["flops_per_second"] is not None
    figures = [">time", ">share", ">GFLOPS", *[">of peak", ">of memory"] * has_limits]

    print()
    rows = [(x["kind"], len(x["layers"]), *_figures(x, has_limits)) for x in result["kinds"]]
    print_table(table(["kind", ">calls", *figures], rows))
    print()
    if every_kernel:
        rows = [
            (x["layer"], x["title"], *_figures(x, has_limits), _schedule(x))
            for x in result["kernels"]
        ]
        print_table(table(["layer", "kernel", *figures, "schedule"], rows))
    else:
        rows = [
            (x["layers"][0], x["title"], len(x["layers"]), *_figures(x, has_limits), _schedule(x))
            for x in result["groups"][:MOST_ROWS]
        ]
        print_table(table(["first layer", "kernel", ">calls", *figures, "schedule"], rows))
        if rest := result["groups"][MOST_ROWS:]:
            calls = counted(sum(len(x["layers"]) for x in rest), "more call")
            say(f"Not shown: {calls}, with {sum(x['share'] for x in rest):.1%} of the time.")
            say("--profile-all lists every call.")

    if not has_limits:
        say(f"The kernels take {seconds(result['seconds'])}, besides copying inputs and outputs.")
        return
    say(
        f"The kernels take {seconds(result['seconds'])}. Measured on these threads: a peak of "
        f"{result['flops_per_second'] / 1e9:.0f} GFLOPS, and "
        f"{result['bytes_per_second'] / 1e9:.0f} GB/s from memory."
    )
    say("Winograd can pass 100% of the peak, and data in the caches 100% of the memory's speed.")
