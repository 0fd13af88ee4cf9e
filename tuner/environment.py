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
from tilewright.compiler.workload import Workload
from tilewright.errors import InputError, TilewrightError, suggestion
from tilewright.formatting import counted
from tilewright.measure.cluster.membership import WorkerRegistry
from tilewright.measure.cluster.runner import ClusterRunner
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.runner import Runner
from tilewright.runtime.manifest import EMULATED

ELSEWHERE = "Tune on a machine that can, or make that a worker and pass --cluster."


@dataclass(frozen=True)
class TargetSpec:
    """A target as the user gave it."""

    name: str | None = None
    threads: int | None = None
    winograd: bool = True
    machine: str | None = None


class LocalEnvironment:
    """Measures on this machine."""

    def target(self, spec: TargetSpec, usual: str | None = None) -> Target:
        _refuse_untimeable(spec)
        gpu = visible_gpus()[0] if is_gpu_target(spec.name) else None
        target = make_target(spec.name, spec.threads, gpu or this_machine(), spec.winograd)
        if spec.machine not in (None, target.machine.name):
            raise InputError(
                f"This machine is {target.machine.name}, not {spec.machine}. "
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
    def runner(self, target: Target, timeout: float) -> Iterator[Runner]:
        """A runner for the target. It uses all the visible GPUs that are like the target's."""
        gpus = visible_gpus() if target.gpu else []
        devices = [ordinal for ordinal, gpu in enumerate(gpus) if gpu == target.machine]
        with LocalRunner(target, timeout, devices=devices) as runner, runner.working():
            yield runner


@dataclass(frozen=True)
class ClusterEnvironment:
    """Measures on the workers of a Dask cluster."""

    registry: WorkerRegistry

    def target(self, spec: TargetSpec, usual: str | None = None) -> Target:
        """The target on a worker. Of several kinds of machine, it prefers `usual`, then ours."""
        _refuse_untimeable(spec)
        workers = list(self.registry.workers.values())
        gpu = is_gpu_target(spec.name)
        kinds = {m.name: m for worker in workers for m in (worker.gpus if gpu else [worker.cpu])}
        machine = _chosen_kind(spec, kinds, usual)
        cores = [worker.cores for worker in workers if worker.cpu == machine] or [1]
        threads = read_target(spec.name).cores if spec.threads is None else spec.threads
        threads = max(multimode(cores)) if threads is None else threads
        target = make_target(spec.name, threads, machine, spec.winograd)
        if target.threads > max(cores):
            raise InputError(
                f"Cannot time {threads} threads: the workers on {machine.name} have at most "
                f"{counted(max(cores), 'core')}. Give fewer threads."
            )
        return target

    @contextmanager
    def runner(self, target: Target, timeout: float) -> Iterator[Runner]:
        runner = ClusterRunner(self.registry, target, timeout)
        if not runner.machine_count():
            raise TilewrightError(
                f"The cluster has no worker left for {target.machine.name}. Start one."
            )
        yield runner


Environment = LocalEnvironment | ClusterEnvironment


@contextmanager
def open_environment(cluster: str | None) -> Iterator[Environment]:
    if cluster is None:
        yield LocalEnvironment()
        return
    with WorkerRegistry(cluster) as registry:
        yield ClusterEnvironment(registry)


def require_extensions(target: Target, workload: Workload) -> None:
    """Refuses an integer model if the machine lacks extensions that the target promises."""
    integer = any(task.is_integer for task in workload.tasks)
    if integer and not (target.gpu or target.runs_on(target.machine)):
        raise InputError(
            f"The integer layers of {workload.model.name} would use {target.extensions[0]}, which "
            f"{target.machine.name} cannot run. {ELSEWHERE} Or use --target {target.isa.name}."
        )


def _refuse_untimeable(spec: TargetSpec) -> None:
    wanted = read_target(spec.name)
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


def _chosen_kind(spec: TargetSpec, kinds: dict[str, Machine], usual: str | None) -> Machine:
    listed = ", ".join(f"{name} ({kinds[name].model})" for name in sorted(kinds))
    if spec.machine and spec.machine not in kinds:
        raise InputError(
            f"The cluster has no machine {spec.machine!r} for this target."
            f"{suggestion(spec.machine, kinds)} It has: {listed or 'none'}."
        )
    able = [name for name in kinds if spec.machine in (None, name) and _runs(spec, kinds[name])]
    if not able:
        raise InputError(
            f"No worker can run {spec.name} code: the cluster has "
            f"{listed or 'none with both a GPU and pycuda'}. Add one, or choose another target."
        )
    able = [name for name in able if _on(spec, kinds[name]).runs_on(kinds[name])] or able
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


def _on(spec: TargetSpec, machine: Machine) -> Target:
    return make_target(spec.name, 1, machine)


def _runs(spec: TargetSpec, machine: Machine) -> bool:
    try:
        return _on(spec, machine).isa.runs_on(machine)
    except InputError:
        if is_gpu_target(spec.name):  # it is too old
            return False
        raise
