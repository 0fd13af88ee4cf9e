"""Finds what a run will measure on: this machine, or those of a cluster."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from statistics import multimode

from tilewright.codegen.targets.gpu import PRESENT
from tilewright.codegen.targets.gpu_discovery import visible_gpus
from tilewright.codegen.targets.host import Machine, require_hardware, this_machine
from tilewright.codegen.targets.parse import read_target
from tilewright.codegen.targets.target import Target, is_gpu_target, make_target, require_runnable
from tilewright.compiler.workload import Workload, is_integer
from tilewright.errors import InputError, TilewrightError, suggestion
from tilewright.formatting import counted
from tilewright.measure.cluster.membership import Roster
from tilewright.measure.cluster.runner import ClusterPool
from tilewright.measure.local.runner import Pool
from tilewright.measure.runner import Measurer, Turns
from tilewright.measure.timing.lock import MachineLock
from tilewright.runtime.manifest import EMULATED

ELSEWHERE = "Tune on a machine that can, or make that a worker and pass --cluster."


@dataclass(frozen=True)
class Wish:
    """A target as the user gave it."""

    name: str | None = None
    threads: int | None = None
    winograd: bool = True
    machine: str | None = None


@dataclass(frozen=True)
class Rig:
    target: Target
    pool: Measurer
    lock: Turns


class Here:
    def target(self, wish: Wish, usual: str | None = None) -> Target:
        _refuse_untimeable(wish)
        gpu = visible_gpus()[0] if is_gpu_target(wish.name) else None
        target = make_target(wish.name, wish.threads, gpu or this_machine(), wish.winograd)
        if wish.machine not in (None, target.machine.name):
            raise InputError(
                f"This machine is {target.machine.name}, not {wish.machine}. "
                "Tune there, or name a cluster that has one."
            )
        if not gpu:
            require_runnable(target, "Tuning", ELSEWHERE)
            require_hardware()
        elif importlib.util.find_spec("pycuda") is None:
            raise InputError(
                "Tuning for a GPU needs pycuda, which is not installed. Run "
                "`pip install '.[cuda]'` in Tilewright's folder, which takes the CUDA toolkit, or "
                "install conda-forge's pycuda. `compile` and `run` do not need it."
            )
        return target

    @contextmanager
    def rig(self, target: Target, timeout: float) -> Iterator[Rig]:
        """It has all the visible GPUs that are like the target's."""
        gpus = visible_gpus() if target.gpu else []
        devices = [ordinal for ordinal, gpu in enumerate(gpus) if gpu == target.machine]
        with MachineLock() as lock, Pool(target, timeout, devices=devices) as pool:
            pool.start(pool.size)  # the workers load while the models do
            yield Rig(target, pool, lock)


@dataclass(frozen=True)
class Cluster:
    roster: Roster

    def target(self, wish: Wish, usual: str | None = None) -> Target:
        """Of several kinds of machine that would do, it takes the `usual` one, or this one's."""
        _refuse_untimeable(wish)
        workers = list(self.roster.workers.values())
        gpu = is_gpu_target(wish.name)
        kinds = {m.name: m for worker in workers for m in (worker.gpus if gpu else [worker.cpu])}
        machine = _chosen_kind(wish, kinds, usual)
        cores = [worker.cores for worker in workers if worker.cpu == machine] or [1]
        threads = read_target(wish.name).cores if wish.threads is None else wish.threads
        threads = max(multimode(cores)) if threads is None else threads
        target = make_target(wish.name, threads, machine, wish.winograd)
        if target.threads > max(cores):
            raise InputError(
                f"Cannot time {threads} threads: the workers on {machine.name} have at most "
                f"{counted(max(cores), 'core')}. Give fewer threads."
            )
        return target

    @contextmanager
    def rig(self, target: Target, timeout: float) -> Iterator[Rig]:
        pool = ClusterPool(self.roster, target, timeout)
        if not pool.dispatcher.machines():
            raise TilewrightError(
                f"The cluster has no worker left for {target.machine.name}. Start one."
            )
        yield Rig(target, pool, pool.baton)


Site = Here | Cluster


@contextmanager
def open_site(cluster: str | None) -> Iterator[Site]:
    if cluster is None:
        yield Here()
        return
    with Roster(cluster) as roster:
        yield Cluster(roster)


def require_extensions(target: Target, workload: Workload) -> None:
    """Only integer kernels use them, so a float model can be tuned on a machine without."""
    if any(map(is_integer, workload.tasks)) and not (target.gpu or target.runs_on(target.machine)):
        raise InputError(
            f"The integer layers of {workload.model.name} would use {target.extensions[0]}, which "
            f"{target.machine.name} cannot run. {ELSEWHERE} Or use --target {target.isa.name}."
        )


def _refuse_untimeable(wish: Wish) -> None:
    wanted = read_target(wish.name)
    if wanted.bare:
        raise InputError(
            f"Cannot tune for {wanted.name}: this machine cannot run its code, and a "
            "microcontroller cannot join a --cluster. `compile` needs no log for it."
        )
    if wanted.name == EMULATED:
        raise InputError(
            f"Cannot tune for {EMULATED}: an emulator's times say nothing about a GPU. "
            f"Tune with --target {PRESENT} on a machine that has one."
        )


def _chosen_kind(wish: Wish, kinds: dict[str, Machine], usual: str | None) -> Machine:
    listed = ", ".join(f"{name} ({kinds[name].model})" for name in sorted(kinds))
    if wish.machine and wish.machine not in kinds:
        raise InputError(
            f"The cluster has no machine {wish.machine!r} for this target."
            f"{suggestion(wish.machine, kinds)} It has: {listed or 'none'}."
        )
    able = [name for name in kinds if wish.machine in (None, name) and _runs(wish, kinds[name])]
    if not able:
        raise InputError(
            f"No worker can run {wish.name} code: the cluster has "
            f"{listed or 'none with both a GPU and pycuda'}. Add one, or choose another target."
        )
    able = [name for name in able if _on(wish, kinds[name]).runs_on(kinds[name])] or able
    preferred = [usual]
    with suppress(InputError):  # the coordinator need not be of a kind that can be tuned for
        preferred.append(this_machine().name)
    for name in (*preferred, *(able if len(able) == 1 else ())):
        if name in able:
            return kinds[name]
    raise InputError(
        f"The cluster has several kinds of machine: {listed}. Choose one with --machine, or with "
        "the key `machine` in a job file."
    )


def _on(wish: Wish, machine: Machine) -> Target:
    return make_target(wish.name, 1, machine)


def _runs(wish: Wish, machine: Machine) -> bool:
    try:
        return _on(wish, machine).isa.runs_on(machine)
    except InputError:
        if is_gpu_target(wish.name):  # it is too old
            return False
        raise
