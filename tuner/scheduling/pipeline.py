"""Keeps the machines of a cluster busy: each batch in flight has a thread that waits for it."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from tilewright.compiler.assemble import Built
from tilewright.measure.batch import MeasureRequest, MeasureResult, rejoined
from tilewright.measure.cluster.runner import ClusterRunner
from tilewright.measure.timing.race import MARGIN
from tilewright.tuner.scheduling.task_scheduler import Batch
from tilewright.tuner.selection.candidates import Candidate
from tilewright.tuner.strategies.base import Proposal
from tilewright.tuner.task_tuner import RelativeTiming, TaskTuner

MOST_LANES = 1024
SPARE_SHARE = 0.25  # of batches that are ready for the next free machine
LOOK_SECONDS = 0.5  # for machines that have joined


class BatchPipeline:
    def __init__(self, runner: ClusterRunner, show: Callable[[], None]) -> None:
        self._runner, self._show = runner, show
        self._racing: dict[TaskTuner, Candidate | None] = {}  # each with the leader that is next

    def run(self, next_batch: Callable[[int], Batch | str]) -> str:
        """Until `next_batch` says why to stop, with nothing in flight that could change that."""
        running: set[Future[None]] = set()
        threads, deadline = ThreadPoolExecutor(MOST_LANES), self._runner.deadline
        try:
            while True:
                machines = max(1, len(self._runner.dispatcher.machines()))
                room = len(running) < int(machines * (1 + SPARE_SHARE))
                batch = next_batch(machines) if room else None
                if isinstance(batch, dict):
                    running.add(self._send(batch, threads))
                    continue
                if batch and not running:
                    return batch
                with self._runner.coordinator_lock.passed():
                    done, running = wait(running, LOOK_SECONDS, FIRST_COMPLETED)
                for lane in done:
                    lane.result()
                self._show()
        finally:
            # The lanes stop waiting, and log what has already arrived.
            self._runner.deadline = -math.inf
            with self._runner.coordinator_lock.passed():
                _join(threads)
            self._runner.deadline = deadline

    def _send(self, batch: Batch, threads: ThreadPoolExecutor) -> Future[None]:
        for search, proposals in batch.items():
            search.gain_estimate.pending += len(proposals)
        orders = [search.order(proposals) for search, proposals in batch.items()]
        return threads.submit(self._lane, batch, orders, [s.selector.slowdown for s in batch])

    def _lane(
        self, batch: Batch, orders: Sequence[MeasureRequest], scales: Sequence[float]
    ) -> None:
        deliveries = self._runner.try_out(orders)
        with self._runner.coordinator_lock.held():
            with next(iter(batch)).task_log.run.together():
                leaders = {
                    search: _take_in(search, batch[search], orders[at], delivery, scales[at])
                    for at, (search, delivery) in enumerate(zip(batch, deliveries, strict=False))
                    if delivery.codes
                }
            for search, proposals in batch.items():
                search.gain_estimate.pending -= len(proposals)
            for search, leader in leaders.items():
                if leader or search.selector.postponed:
                    self._race(search, leader)

    def _race(self, search: TaskTuner, leader: Candidate | None) -> None:
        """A task has one race at a time. Of the leaders that turn up meanwhile, the best waits."""
        if search in self._racing:
            rivals = filter(None, (self._racing[search], leader))
            self._racing[search] = min(rivals, key=_slowdown, default=None)
            return
        while True:
            self._racing[search] = None
            search.hold_races(leader)
            leader = self._racing.pop(search)
            if leader is None or _slowdown(leader) > search.selector.slowdown * (1 - MARGIN):
                return


def _join(threads: ThreadPoolExecutor) -> None:
    """A second Ctrl-C must not leave a lane behind, to write to a log that is being closed."""
    try:
        threads.shutdown()
    except KeyboardInterrupt:
        _join(threads)
        raise


def _take_in(
    search: TaskTuner,
    proposals: Sequence[Proposal],
    order: MeasureRequest,
    delivery: MeasureResult,
    scale: float,
) -> Candidate | None:
    builds = rejoined(order.schedules[: len(delivery.codes)], delivery.codes)
    early = {
        built.code.hash: RelativeTiming(result, order.rival, scale)
        for built, result in zip(builds, delivery.results, strict=True)
        if isinstance(built, Built)
    }
    leader = search.record(proposals[: len(builds)], builds, early)
    search.gain_estimate.add_cost(delivery.seconds / len(builds))
    return leader


def _slowdown(candidate: Candidate) -> float:
    return candidate.trial.slowdown or math.inf
