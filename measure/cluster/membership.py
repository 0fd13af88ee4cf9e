"""Keeps track of the workers as they join and leave."""

import pickle
import threading
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from tilewright.errors import TilewrightError
from tilewright.formatting import counted
from tilewright.measure.cluster import agent
from tilewright.measure.cluster.client import DaskClient, Lost, Pending
from tilewright.measure.cluster.identity import Identity, release
from tilewright.notices import notices

POLL_SECONDS = 0.25
EMPTY_SECONDS = 4  # for workers that were started together with the command
INTRODUCTION_SECONDS = 30


class WorkerRegistry:
    """The usable workers of a cluster, kept up to date by a background thread.

    Only that thread replaces `workers`. Other threads only read it.
    """

    def __init__(self, address: str) -> None:
        self.client, self.release = DaskClient(address), release()
        self.workers: Mapping[str, Identity] = {}  # the usable ones, by address
        self._refused: dict[str, str] = {}  # the others, each with the reason
        self._asked: dict[str, Pending] = {}
        self._problem: TilewrightError | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._monitor, name="worker-registry", daemon=True)

    def __enter__(self) -> Self:
        try:
            self._first_look()
        except BaseException:
            self.client.close()
            raise
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self.client.close()

    @property
    def _refusals(self) -> str:
        counts = Counter(self._refused.values())
        return " ".join(f"{counted(n, 'worker')}: {reason}" for reason, n in counts.items())

    def check(self) -> None:
        if self._problem:
            raise self._problem

    def _refuse(self, worker: str, reason: str) -> None:
        """Excludes a worker until it has left and joined again."""
        self._refused[worker] = reason
        if self._thread.is_alive():
            notices.warning(f"The worker {worker} is not used. {reason}")

    def _first_look(self) -> None:
        start = time.monotonic()
        while True:
            self._look()
            patience = INTRODUCTION_SECONDS if self._asked else EMPTY_SECONDS
            if time.monotonic() > start + patience:
                break
            if (self.workers or self._refused) and not self._asked:
                break
            time.sleep(POLL_SECONDS / 5)
        if self.workers and self._refused:
            notices.warning(f"Some workers are not used. {self._refusals}")
        if not self.workers:
            address = self.client.address
            why = f"Start one with `dask worker {address}` where Tilewright is installed."
            if self._asked:
                why = f"{counted(len(self._asked), 'worker')} did not answer. Try again when idle."
            raise TilewrightError(
                f"The cluster at {address} has no worker to use. {self._refusals or why}"
            )

    def _monitor(self) -> None:
        try:
            while not self._closing.wait(POLL_SECONDS):
                self._look()
        except TilewrightError as error:
            self._problem = error

    def _look(self) -> None:
        present = self.client.workers()
        self.workers = {w: x for w, x in self.workers.items() if w in present}
        self._refused = {w: reason for w, reason in self._refused.items() if w in present}
        unknown = present - {*self.workers, *self._refused, *self._asked}
        self._asked |= {worker: self.client.call(worker, agent.introduce) for worker in unknown}
        for worker, pending in list(self._asked.items()):
            if worker not in present or pending.done.is_set():
                with suppress(Lost, TimeoutError):  # it is asked again, if it is still there
                    if worker in present:
                        self._admit(worker, pending)
                self._asked.pop(worker).abandon()

    def _admit(self, worker: str, introduction: Pending) -> None:
        remedy = f"Install Tilewright {self.release} there, and restart the worker."
        try:
            theirs, identity = introduction.result()
        except (Lost, TimeoutError):
            raise
        except ImportError as error:
            return self._refuse(worker, f"It lacks this Tilewright ({error}). {remedy}")
        except Exception as error:
            return self._refuse(worker, f"It cannot run Tilewright: {str(error).rstrip('.')}.")
        if theirs != self.release:
            return self._refuse(worker, f"It has Tilewright {theirs}. {remedy}")
        self.workers = {**self.workers, worker: pickle.loads(identity)}
        return None
