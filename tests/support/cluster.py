"""A real Dask scheduler and real workers, on loopback and with no dashboard.

Each worker imports this module as `c`, for the functions at its end.
"""

import fcntl
import json
import os
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from support import processes
from support.load import Load
from tilewright import TilewrightError
from tilewright.measure.cluster import agent
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.requests import BuildKernel, MakeTestVectors
from tilewright.measure.timing.lock import lock_folder

LOCAL = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class Cluster(ExitStack):
    def __init__(self, folder, *flags):
        super().__init__()
        self._folder, self._flags, self._started = folder, flags, 0
        found = folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", 0, "--scheduler-file", found)
        processes.wait_until(lambda: found.exists() and found.read_text().rstrip().endswith("}"))
        self.address = json.loads(found.read_text())["address"]

    def worker(self, *script, wait=True):
        """The lines of `script` run in it first."""
        preload = self._folder / f"preload_{self._started}.py"
        lines = ["def dask_setup(_):", "import support.cluster as c", "load = c.quiet()", *script]
        preload.write_text("\n    ".join(lines))
        process = self._start("worker", self.address, "--no-nanny", "--preload", preload)
        if wait:
            processes.wait_until(lambda: "Registered to" in process.output.read_text())
        return process

    def _start(self, *words):
        output, self._started = self._folder / f"{self._started}.txt", self._started + 1
        options = {"stdout": self.enter_context(output.open("w")), "stderr": subprocess.STDOUT}
        process = processes.start_python("-m", "dask", *words, *LOCAL, *self._flags, **options)
        self.enter_context(process)
        self.callback(process.kill)
        process.output = output
        return process


def quiet():
    return Load(pytest.MonkeyPatch())


def pretend(release=None, **fields):
    """Gives this worker another identity: a `host` of its own makes it a second machine."""
    real = agent.identify()
    if "model" in fields:
        fields["cpu"] = replace(real.cpu, model=fields.pop("model"))
    agent.identify = lambda: replace(real, **fields)
    if release:
        agent.release = lambda: release


def trace(path):
    """Notes each errand as it starts and ends: this process, the kind, and its candidates."""
    perform = agent.Agent.perform

    def traced(own, request):
        requests = getattr(request.call, "requests", ())
        tried = [[s.template.name, s.knobs_json] for r in requests for s in r.schedules]

        def note(event):
            with Path(path).open("a") as file:
                file.write(json.dumps([os.getpid(), event, tried]) + "\n")

        note("start")
        reply = perform(own, request)
        note("end")
        return reply

    agent.Agent.perform = traced


def insist_on_the_lock():
    """Whatever is timed while another `tune` could be at work fails."""
    answer_of = LocalRunner._answer

    def checked(runner, index, request, due):
        with (lock_folder() / "tilewright-timing.lock").open() as lock, suppress(BlockingIOError):
            if not isinstance(request, BuildKernel | MakeTestVectors):
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                raise TilewrightError(f"{type(request).__name__} ran without the machine's lock.")
        return answer_of(runner, index, request, due)

    LocalRunner._answer = checked
