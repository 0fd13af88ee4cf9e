"""Tunes dense layers that share an input, and shows what the race between their graphs found."""

import argparse
import functools
import json
import operator
import sqlite3
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

import tilewright
from networks import Sheet

# The rows and the features of the input, and the widths of the layers that read it.
CASES = {
    "eight narrow heads": (64, 256, [2] * 8),
    "a recurrent cell's gates": (1, 128, [128] * 4),
    "queries, keys and values": (128, 384, [384] * 3),
}


def merged_over_apart(log):
    """The median ratio in the race between the graphs, or None if they did not race."""
    with closing(sqlite3.connect(log)) as link:
        rows = link.execute("SELECT evidence FROM choices").fetchall()
    for race in (race for (evidence,) in rows for race in json.loads(evidence)["races"]):
        if isinstance(race["against"], dict):
            return statistics.median(map(operator.truediv, race["challenger"], race["incumbent"]))
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", default="15s", help="of tuning, for each case")
    time = parser.parse_args().time
    print("| layers | input | widths | merged over apart | chosen |\n|---|---|---|---:|---|")
    for name, (rows, features, widths) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            x, log = Sheet().input(rows, features), Path(scratch, "log.db")
            # Each has an activation of its own, so that the model needs the results one by one.
            layers = [x.dense(width).then("Tanh") for width in widths]
            model = functools.reduce(operator.add, layers).save(Path(scratch, "model.onnx"))
            tilewright.tune(model, log, time=time)
            flags = {"tuning_log": log, "strict": True, "verify": True}
            (region,) = tilewright.compile(model, model.with_suffix(".so"), **flags).regions
            ratio = merged_over_apart(log)
        shape, raced = f"{rows}x{features}", f"{ratio:.2f}" if ratio else "not raced"
        print(
            f"| {name} | {shape} | {len(widths)} of {widths[0]} | {raced} | {region.alternative} |"
        )


if __name__ == "__main__":
    main()
