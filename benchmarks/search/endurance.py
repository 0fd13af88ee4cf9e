"""Shows memory and open files over a long run, and what choosing costs with a long log."""

import argparse
import os
import random
import sqlite3
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import patch

from tilewright.codegen.targets.target import make_target
from tilewright.compiler.workload import Workload
from tilewright.db.run import new_id
from tilewright.graph.frontends.load import load_model
from tilewright.search_space.space import Space
from tilewright.tuner import job
from tilewright.tuner.scheduling.task_scheduler import TaskScheduler
from tilewright.tuner.strategies.evolutionary import EvolutionarySearch
from tilewright.tuner.task_tuner import TaskTuner

sys.path.append(str(Path(__file__).parent.parent))
from networks import NETWORKS

# Small, so that the trials go by quickly, and enough of them for 20,000 trials on one thread.
OPS = [
    *(f"dense m={m} k={k} n={n}" for m in (1, 2) for k in (64, 96, 192) for n in (32, 64, 96)),
    "conv2d h=1 w=2 cin=64 cout=32 kernel=1 tail=bias,relu",
]


def usage(pid):
    """Resident MiB, open files and mappings."""
    folder = Path("/proc", str(pid))
    pages = int((folder / "statm").read_text().split()[1])
    files, maps = list((folder / "fd").iterdir()), (folder / "maps").read_text().splitlines()
    return pages * os.sysconf("SC_PAGE_SIZE") >> 20, len(files), len(maps)


def watch_memory(folder, trials):
    marks = list(range(trials // 10, trials + 1, trials // 10))
    print("| trials | MiB of tune | of its workers | open files | mappings |\n" + "|---:" * 5 + "|")

    def on_progress(progress):
        if marks and sum(task.trials for task in progress.tasks) >= marks[0]:
            workers = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
            own, *others = [usage(pid) for pid in ("self", *workers)]
            totals = [sum(figures) for figures in zip(own, *others, strict=True)]
            print(
                f"| {marks.pop(0)} | {own[0]} | {totals[0] - own[0]} | {totals[1]} | {totals[2]} |",
                flush=True,
            )

    result = job.run_tune(job.TuneJob([], folder / "log.db", OPS, trials=trials), on_progress)
    if result.trials < trials:
        sys.exit(f"It stopped after {result.trials} trials ({result.stopped}). Add operators.")


def fill(log, model, records):
    """Simulated records: real schedules of the model's tasks, with random times."""
    job.run_tune(job.TuneJob([model], log, trials=0))
    tasks, rng = Workload.of(load_model(model, None)).tasks, random.Random(0)
    with closing(sqlite3.connect(log)) as link, link:
        link.row_factory = sqlite3.Row
        for task in tasks:
            space = Space(task, make_target())
            real = dict(
                link.execute("SELECT * FROM trials WHERE task_id = ?", [task.id]).fetchone()
            )
            insert = f"INSERT INTO trials VALUES ({', '.join(':' + name for name in real)})"
            for _ in range(records // len(tasks)):
                schedule, slowdown = space.sample(rng), rng.uniform(1.1, 4)
                row = {"id": new_id(), "code_hash": new_id(), "is_fallback": False}
                row |= {"template": schedule.template.name, "knobs": schedule.knobs_json}
                row |= {"slowdown": slowdown, "seconds": slowdown * real["seconds"]}
                link.execute(insert, real | row)


def time_choosing(folder, records):
    """Counts imports, reading the log, features, training, prediction and evolution."""
    model, log = NETWORKS["resnet18"](1).save(folder / "resnet18.onnx"), folder / "log.db"
    if records:
        fill(log, model, records)
    spent, depth = [], []

    def timed(function):
        def wrapper(*arguments):
            depth.append(time.monotonic())
            result, start = function(*arguments), depth.pop()
            spent.append(0 if depth else time.monotonic() - start)
            return result

        return wrapper

    parts = [
        (job, "_task_tuners"),
        (TaskTuner, "resume"),
        (TaskScheduler, "next_proposals"),
        (EvolutionarySearch, "tell"),
    ]
    with ExitStack() as stack:
        for owner, name in parts:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        result = job.run_tune(job.TuneJob([model], log, time=60))
    print(
        f"With {records} records, choosing took {sum(spent) / result.seconds:.1%} of "
        f"{result.seconds:.0f} s, in which {result.trials} trials ran."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--trials", type=int, help="watch memory over so many")
    what.add_argument("--records", type=int, help="tune for a minute with so many in the log")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.trials:
            watch_memory(Path(folder), arguments.trials)
        else:
            time_choosing(Path(folder), arguments.records)


if __name__ == "__main__":
    main()
