"""Prints the formats and errors of a model under an error budget."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.cli.output import print_table, say, table
from tilewright.formatting import counted, gain, seconds
from tilewright.runtime.manifest import Accuracy, LayerFormat

if TYPE_CHECKING:
    from tilewright.tuner.results import TunedMix

SOURCES = {
    "tuned": "as tuned",
    "logged times": "chosen from the log's times",
    "estimated times": "chosen from estimated times",
}


def print_accuracy(accuracy: Accuracy) -> None:
    if accuracy.layers:
        rows = [(layer.layer, layer.title, layer.format) for layer in accuracy.layers]
        print_table(table(["layer", "operator", "format"], rows))
        say(f"Formats, {SOURCES[accuracy.source]}: {_summary(accuracy.layers)}.")
    stand_in = ", on this CPU's kernels for the same formats" * accuracy.emulated
    say(
        f"Error: {accuracy.error:.2g} at worst on {counted(accuracy.samples, 'sample')}{stand_in}. "
        f"The budget is {accuracy.max_error:g}."
    )


def print_mix(mix: "TunedMix") -> None:
    say(f"Formats of {mix.name} within {mix.max_error:g}: {_summary(mix.layers) or 'none'}.")
    named = [point for point in mix.points if point.label]
    slowest = named[-1].seconds  # float32
    if slowest:
        rows = [
            (x.label, seconds(x.seconds), gain(x.seconds, slowest), f"{x.error:.2g}") for x in named
        ]
        print_table(table(["formats", ">time with the first kernels", ">speed-up", ">error"], rows))


def _summary(layers: Sequence[LayerFormat]) -> str:
    counts = Counter(layer.format for layer in layers).most_common()
    return ", ".join(f"{count} in {name}" for name, count in counts)
