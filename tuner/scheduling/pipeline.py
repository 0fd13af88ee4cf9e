"""Keeps the machines of a cluster busy: each batch in flight has a thread that waits for it."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from tilewright.compiler.assemble import Built
from tilewright.measure.batch import Delivery, Order, rejoined
from tilewright.measure.cluster.runner import ClusterPool
from tilewright.measure.timing.race import MARGIN
from tilewright.tuner.scheduling.task_scheduler import Batch
from tilewright.tuner.selection.candidates import Entrant
from tilewright.tuner.strategies.base import Proposal
from tilewright.tuner.task_tuner import Reading, TaskSearch

MOST_LANES = 1024
SPARE_SHARE = 0.25  # of batches that are ready for the next free machine
LOOK_SECONDS = 0.5  # for machines that have joined


class Lanes:
    def __init__(self, pool: ClusterPool, show: Callable[[], None]) -> None:
        self._pool, self._show = pool, show
        self._racing: dict[TaskSearch, Entrant | None] = {}  # each with the leader that is next

    def run(self, next_batch: Callable[[int], Batch | str]) -> str:
        """Until `next_batch` says why to stop, with nothing in flight that could change that."""
        running: set[Future[None]] = set()
        threads, deadline = ThreadPoolExecutor(MOST_LANES), self._pool.deadline
        try:
            while True:
                machines = max(1, len(self._pool.dispatcher.machines()))
                room = len(running) < int(machines * (1 + SPARE_SHARE))
                batch = next_batch(machines) if room else None
                if isinstance(batch, dict):
                    running.add(self._send(batch, threads))
                    continue
                if batch and not running:
                    return batch
                with self._pool.baton.passed():
                    done, running = wait(running, LOOK_SECONDS, FIRST_COMPLETED)
                for lane in done:
                    lane.result()
                self._show()
        finally:
            # The lanes stop waiting, and log what has already arrived.
            self._pool.deadline = -math.inf
            with self._pool.baton.passed():
                _join(threads)
            self._pool.deadline = deadline

    def _send(self, batch: Batch, threads: ThreadPoolExecutor) -> Future[None]:
        for search, proposals in batch.items():
            search.prospect.pending += len(proposals)
        orders = [search.order(proposals) for search, proposals in batch.items()]
        return threads.submit(self._lane, batch, orders, [s.contest.slowdown for s in batch])

    def _lane(self, batch: Batch, orders: Sequence[Order], scales: Sequence[float]) -> None:
        deliveries = self._pool.try_out(orders)
        with self._pool.baton.held():
            with next(iter(batch)).ledger.run.together():
                leaders = {
                    search: _take_in(search, batch[search], orders[at], delivery, scales[at])
                    for at, (search, delivery) in enumerate(zip(batch, deliveries, strict=False))
                    if delivery.codes
                }
            for search, proposals in batch.items():
                search.prospect.pending -= len(proposals)
            for search, leader in leaders.items():
                if leader or search.contest.postponed:
                    self._race(search, leader)

    def _race(self, search: TaskSearch, leader: Entrant | None) -> None:
        """A task has one race at a time. Of the leaders that turn up meanwhile, the best waits."""
        if search in self._racing:
            rivals = filter(None, (self._racing[search], leader))
            self._racing[search] = min(rivals, key=_slowdown, default=None)
            return
        while True:
            self._racing[search] = None
            search.hold_races(leader)
            leader = self._racing.pop(search)
            if leader is None or _slowdown(leader) > search.contest.slowdown * (1 - MARGIN):
                return


def _join(threads: ThreadPoolExecutor) -> None:
    """A second Ctrl-C must not leave a lane behind, to write to a log that is being closed."""
    try:
        threads.shutdown()
    except KeyboardInterrupt:
        _join(threads)
        raise


def _take_in(
    search: TaskSearch,
    proposals: Sequence[Proposal],
    order: Order,
    delivery: Delivery,
    scale: float,
) -> Entrant | None:
    builds = rejoined(order.schedules[: len(delivery.codes)], delivery.codes)
    early = {
        built.code.hash: Reading(result, order.rival, scale)
        for built, result in zip(builds, delivery.results, strict=True)
        if isinstance(built, Built)
    }
    leader = search.record(proposals[: len(builds)], builds, early)
    search.prospect.add_cost(delivery.seconds / len(builds))
    return leader


def _slowdown(entrant: Entrant) -> float:
    return entrant.trial.slowdown or math.inf
