"""`tilewright compare`."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tilewright.cli.options import AsJson
from tilewright.cli.output import print_json, print_table, say, table
from tilewright.comparison.job import INSTALL, CompareJob, run_compare
from tilewright.comparison.results import CompareResult, EngineResult, OutputError
from tilewright.formatting import counted, gain, seconds
from tilewright.runtime.dtypes import is_float


def compare(
    model: Annotated[Path, Argument(help="An ONNX or TFLite file.", show_default=False)],
    library: Annotated[Path, Argument(help="Its library, from `compile`.", show_default=False)],
    samples: Annotated[
        Path | None, Option(help="A folder of .npz files of inputs, or one. Default: random data.")
    ] = None,
    threads: Annotated[
        int | None, Option(help="For all engines. Default: the library's, up to the usable cores.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare a library's error and time with other engines'."""
    result = run_compare(CompareJob(model, library, samples, threads))
    if as_json:
        print_json(asdict(result, dict_factory=_without_infinities))
    else:
        _print(result)


def _without_infinities(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """The fields of a dataclass, with None for infinity, which JSON does not have."""
    return {name: None if value == math.inf else value for name, value in fields}


def _print(result: CompareResult) -> None:
    headings = ["engine", "version", "floats", ">error", ">time", ">relative time"]
    print_table(table(headings, [_cells(row, result) for row in result.engines]))
    inputs = counted(result.samples, "sample") if result.samples else "random inputs"
    say(
        f"The error is the worst relative L2 distance from {result.reference}, "
        f"on {inputs}. Each engine was given {counted(result.threads, 'thread')}."
    )
    if calls := result.timed_shapes:
        shapes = " ".join(f"{name}:{list(shape)}" for name, shape in calls[0].items())
        later = f", and {counted(len(calls) - 1, 'call')} after it" * (len(calls) > 1)
        say(f"The time is that of a call with {shapes.replace(', ', ',')}{later}.")
    if result.max_error:
        say(f"The library was compiled with an error budget of {result.max_error:g}.")
    for row in result.engines:
        name = row.name if row.precision in (None, "float32") else f"{row.name} in {row.precision}"
        if row.status == "not installed":
            say(f"To add {name}, run {INSTALL}.")
        elif row.status == "failed":
            say(f"{name} {row.reason}")
        elif row.error == math.inf:
            for output in row.outputs:
                say(f"{name}: the output {output.name!r} {_difference(output)}.")


def _cells(row: EngineResult, result: CompareResult) -> list[str]:
    if row.error is None:
        error = str(row.status)
    elif (row.name, row.precision) == (result.reference, "float32"):
        error = "reference"
    else:
        error = _error(row.error)
    ratio = gain(result.engines[0].seconds, row.seconds)
    return [row.name, row.version or "-", row.precision or "-", error, seconds(row.seconds), ratio]


def _error(error: float) -> str:
    return "differs" if error == math.inf else f"{error:.1e}" if error else "0"


def _difference(output: OutputError) -> str:
    """How an output differs from the reference's, as the rest of a sentence."""
    if math.isfinite(output.error):
        return f"has an error of {_error(output.error)}" if output.error else "is equal"
    share = f"{output.unequal:,} of {counted(output.values, 'value')}"
    if output.dtype == "bool":
        return f"differs in {share}"
    if not is_float(output.dtype):
        return f"differs in {share}, by up to {output.largest_difference:,.0f}"
    if output.unequal:
        return f"differs in {share}, where it or the reference is NaN or infinite"
    return "is not zero on a sample where the reference is zero throughout"
