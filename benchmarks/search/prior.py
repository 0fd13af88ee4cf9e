"""Trains the prior that ships with Tilewright, from the recordings that `record.py prior` makes."""

import argparse
import math
from pathlib import Path

from recording import FOLDER, load_all
from tilewright.measure.timing.cold_cache import CacheState
from tilewright.tuner.cost_model.features import TuneContext
from tilewright.tuner.cost_model.prior import SHIPPED, Prior
from tilewright.tuner.cost_model.replay_buffer import ReplayBuffer


def training_set_from(recordings):
    examples = ReplayBuffer(math.inf)
    for recording in recordings:
        context = TuneContext(recording.space, CacheState(recording.operator.passing_bytes))
        for schedule, time in recording.times(recording.drawn + recording.climbed).items():
            examples.add(context, schedule, time)
    return examples.training_set()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=[FOLDER / "prior"])
    parser.add_argument("--output", type=Path, default=SHIPPED)
    arguments = parser.parse_args()
    recordings = [recording for folder in arguments.folders for recording in load_all(folder)]
    if not recordings:
        parser.error("there are no recordings there; make some with record.py prior")
    training_set = training_set_from(recordings)
    Prior.train(training_set).save(arguments.output)
    size = arguments.output.stat().st_size >> 10
    print(
        f"{len(training_set.examples)} times of {len(recordings)} operators: a prior of {size} KiB."
    )


if __name__ == "__main__":
    main()
