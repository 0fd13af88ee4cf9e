"""Converts between targets and a log's platforms, and decides whose records a compile follows."""

from dataclasses import replace

from tilewright.codegen.targets.gpu import PRESENT, Architecture
from tilewright.codegen.targets.host import ANY_MODEL, Machine, this_machine
from tilewright.codegen.targets.parse import NATIVE, read_target
from tilewright.codegen.targets.target import Target, make_target, parse_machine
from tilewright.compiler.workload import Workload
from tilewright.db.log import TuningLog
from tilewright.db.records import DOTPROD, VNNI, Platform
from tilewright.errors import InputError, suggestion
from tilewright.graph.task import Task
from tilewright.notices import notices
from tilewright.runtime.manifest import is_for_gpu


def platform_of(target: Target, task: Task | None = None) -> Platform:
    """The platform that a target's records have, or those of one task on it.

    Direct arithmetic and extensions have winners of their own, so that no run undoes another's.
    """
    extension = _extension_of(target) if task and task.may_use_extensions else ""
    name = target.machine.name
    return Platform.of(name, target.isa.name, extension, not target.winograd, target.threads)


def target_of(platform: Platform, machine: Machine) -> Target:
    target = make_target(platform.isa, platform.threads, machine, not platform.is_direct)
    return replace(target, portable=not platform.extension)


def on_gpu(platform: Platform) -> bool:
    return is_for_gpu(platform.target)


def _extension_of(target: Target) -> str:
    return VNNI if target.vnni else DOTPROD if target.dot_product else ""


def choose_target(
    log: TuningLog,
    workload: Workload,
    here: Target,
    name: str | None,
    threads: int | None,
    machine: str | None,
) -> Target:
    """The target to compile for: `here`, unless another machine is named or alone fits `name`."""
    wanted = read_target(name)
    explicit = wanted.name not in (NATIVE, PRESENT)
    threads = None if here.gpu else threads or wanted.cores

    def fits(platform: Platform) -> bool:
        if here.emulated:  # it tries out the kernels of whatever GPU
            return on_gpu(platform)
        same = platform.isa == here.isa.name and platform.extension in ("", _extension_of(here))
        return same or not explicit

    fitting = [
        platform
        for platform in log.platforms([task.id for task in workload.tasks])
        if platform.is_direct != here.winograd
        and fits(platform)
        and threads in (None, platform.threads)
    ]
    if machine is None:
        others = sorted({platform.machine_id for platform in fitting})
        if explicit and not here.gpu:
            others = _likeliest(log, here, others)
        if not explicit or not others or here.machine.name in others:
            return here
        if len(others) > 1:
            raise InputError(
                f"The log has {'GPU' if here.emulated else name} records from several machines: "
                f"{', '.join(others)}. Choose one with --machine."
            )
        machine = others[0]
    described = logged_machine(log, machine)
    target = make_target(name, threads, described, here.winograd)
    if own := [platform for platform in fitting if platform.machine_id == machine]:
        # The float tasks of a model that was tuned with an extension do not say so.
        alike = [p for p in own if p.without_extension == own[0].without_extension]
        target = target_of(max(alike, key=lambda p: bool(p.extension)), described)
        if explicit and not here.gpu:
            target = replace(target, portable=True, promised=here.promised)
        if here.emulated and isinstance(target.isa, Architecture):
            target = replace(target, isa=replace(target.isa, host=here.host_isa))
    settings = "" if target.gpu else f", --threads {target.threads}"
    notices.warning(f"Using the records of {machine}: {target.isa.name}{settings}.")
    return target


def _likeliest(log: TuningLog, target: Target, names: list[str]) -> list[str]:
    """The machines that best stand for a named CPU: of its design, or this one, or any other.

    Those without its extensions come last, since only their float tasks are of use.
    """
    if target.machine.model != ANY_MODEL:
        return names
    machines = [logged_machine(log, name) for name in names]
    able = [machine for machine in machines if target.runs_on(machine)] or machines
    alike = [machine for machine in able if machine.core == target.machine.core]
    own = [machine for machine in able if machine == this_machine()]
    return [machine.name for machine in alike or own or able]


def logged_machine(log: TuningLog, name: str) -> Machine:
    known = log.machines()
    if name not in known:
        raise InputError(
            f"The log has no machine {name!r}.{suggestion(name, known)} "
            f"Its machines are: {', '.join(known) or 'none'}."
        )
    try:
        described = parse_machine(known[name])
    except (ValueError, LookupError, TypeError):
        described = None
    if described is None or described.name != name:
        raise InputError(f"The log's record of {name} is damaged. Restore the log from a copy.")
    return described
