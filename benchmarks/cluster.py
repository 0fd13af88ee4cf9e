"""How many machines one coordinator can keep busy, in a simulation on recorded timings.

It records a real run of ResNet-18 on one worker. Then the real coordinator, with its search and its
log, drives a real Dask scheduler and many Dask workers. Those build and time nothing: each sleeps
for as long as recorded trials of the same task took, and answers with their code and times.
"""

import argparse
import asyncio
import logging
import os
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from distributed import Scheduler, Worker

import tilewright
from networks import NETWORKS
from tilewright.measure.batch import MeasureResult
from tilewright.measure.cluster.agent import Reply
from tilewright.measure.cluster.calls import BatchCall, BuildCall, RequestCall
from tilewright.measure.cluster.dispatch import Dispatcher
from tilewright.measure.cluster.identity import identify, release
from tilewright.measure.outcome import Failure, Timing
from tilewright.measure.requests import RaceKernels, TimeKernel
from tilewright.measure.timing.race import FEWEST_ROUNDS, Race

LOCAL = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
NOISE = 0.03  # of each simulated ratio, so that there are false leaders to race
WINDOW = (0.3, 0.75)  # of the run, in which it does nothing but search


def record(model, folder, seconds):
    """For each task its trials, as (seconds, code, result); and the seconds of each race."""
    trials, races, run = defaultdict(list), [], Dispatcher.run

    def recording(dispatcher, call):
        start, answer = time.monotonic(), run(dispatcher, call)
        if isinstance(call, BatchCall):
            for got in (result for result in answer if isinstance(result.outcome, Timing)):
                task = call.requests[got.request].schedules[0].template.task
                trials[task.id].append((got.seconds, got.code, got.outcome))
        elif _is_race(call):
            races.append(time.monotonic() - start)
        return answer

    with cluster(folder, 1, None) as address, patch.object(Dispatcher, "run", recording):
        tilewright.tune(model, folder / "recorded.db", time=seconds, cluster=address)
    each = statistics.fmean(trial[0] for own in trials.values() for trial in own)
    count = sum(map(len, trials.values()))
    print(f"Recorded {count} trials of {each * 1e3:.0f} ms, and {len(races)} races.", flush=True)
    return trials, races


class Replay:
    """Stands in for the agent of one machine."""

    def __init__(self, identity, own_release, recording, diary):
        self.identity, self.release, self._diary = identity, own_release, diary
        self._trials, self._races = recording

    def perform(self, request):
        call, start = request.call, time.monotonic()
        answer, seconds, trials = self._answer(call)
        time.sleep(max(0, start + seconds - time.monotonic()))
        raced = _is_race(call)
        os.write(self._diary.fileno(), f"{start} {seconds} {trials} {raced}\n".encode())
        return Reply(answer)

    def _answer(self, call):
        match call:
            case BatchCall(requests):
                got = [x for at, request in enumerate(requests) for x in self._results(at, request)]
                return got, sum(result.seconds for result in got), len(got)
            case BuildCall(schedules):
                return list(map(self._code, schedules)), 0, 0
            case RequestCall(RaceKernels(incumbent, challenger)):
                times = [self._time(built.schedule) for built in (incumbent, challenger)]
                rounds = (tuple(_noisy(x) for _ in range(FEWEST_ROUNDS)) for x in times)
                return Race(*rounds), random.choice(self._races), 0
            case RequestCall(TimeKernel(built, _, baseline)):
                return self._timing(built.schedule, baseline), 0, 0
        return Failure("crash", "it is not simulated"), 0, 0

    def _results(self, position, request):
        for index, schedule in enumerate(request.schedules):
            timing, seconds = self._timing(schedule, request.baseline), self._recorded(schedule)[0]
            yield MeasureResult(position, index, self._code(schedule), timing, seconds)

    def _recorded(self, schedule):
        own = self._trials.get(schedule.template.task.id) or next(iter(self._trials.values()))
        return own[hash(schedule.knobs_json) % len(own)]

    def _code(self, schedule):
        code, mark = self._recorded(schedule)[1], schedule.knobs_json.encode()
        return replace(code, objects=(*code.objects, ("", mark)))

    def _time(self, schedule):
        return self._recorded(schedule)[2].seconds

    def _timing(self, schedule, baseline):
        ratio = baseline and _noisy(self._time(schedule) / self._time(baseline.schedule))
        return Timing(self._recorded(schedule)[2].samples, ratio)


def _is_race(call):
    return isinstance(call, RequestCall) and isinstance(call.request, RaceKernels)


def _noisy(value):
    return value * random.lognormvariate(0, NOISE)


async def serve(count, folder, simulated):
    """A scheduler and its workers in one process, which prints their address."""
    async with Scheduler(port=0, **LOCAL) as scheduler:
        workers = [
            await Worker(scheduler.address, nthreads=1, memory_limit=0, **LOCAL)
            for _ in range(count)
        ]
        if simulated:
            recording = pickle.loads((folder / "recording").read_bytes())
            diary, identity, own = (folder / "diary").open("w"), identify(), release()
            for worker in workers:
                machine = replace(identity, host=worker.address)
                worker.extensions["tilewright"] = Replay(machine, own, recording, diary)
        print(scheduler.address, flush=True)
        await asyncio.Event().wait()


@contextmanager
def cluster(folder, count, recording):
    (folder / "recording").write_bytes(pickle.dumps(recording))
    command = [
        sys.executable,
        __file__,
        "--serve",
        str(count),
        str(folder),
        "yes" * bool(recording),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def simulate(model, folder, recording, count, seconds, log):
    with cluster(folder, count, recording) as address:
        start = time.monotonic()
        tilewright.tune(model, log or folder / f"{count}.db", time=seconds, cluster=address)
    first, last = (start + share * seconds for share in WINDOW)
    busy = trials = races = 0
    for line in (folder / "diary").read_text().splitlines():
        began, took, own, raced = line.split()
        busy += max(0, min(last, float(began) + float(took)) - max(first, float(began)))
        if first <= float(began) < last:
            trials, races = trials + int(own), races + (raced == "True")
    print(
        f"{count} simulated machines: {busy / count / (last - first):.0%} busy, "
        f"{trials / (last - first):.0f} trials and {races / (last - first):.1f} races a second.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machines", type=int, nargs="*", default=[8, 32, 48, 64])
    parser.add_argument("--seconds", type=float, default=60, help="of each run")
    parser.add_argument("--log", help="a URL for the simulated runs; it gets made-up trials")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for name in ("distributed", "tilewright"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if arguments.serve:
        count, folder, simulated = arguments.serve
        return asyncio.run(serve(int(count), Path(folder), bool(simulated)))
    with tempfile.TemporaryDirectory() as name:
        model = NETWORKS["resnet18"](1).save((folder := Path(name)) / "resnet18.onnx")
        recording = record(model, folder, arguments.seconds)
        for count in arguments.machines:
            simulate(model, folder, recording, count, arguments.seconds, arguments.log)
    return None


if __name__ == "__main__":
    main()
