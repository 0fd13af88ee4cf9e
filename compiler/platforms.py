"""Decides whose records a compile follows."""

from dataclasses import replace

from tilewright.codegen.targets.gpu import PRESENT, Architecture
from tilewright.codegen.targets.host import ANY_MODEL, Machine, this_machine
from tilewright.codegen.targets.parse import NATIVE, read_target
from tilewright.codegen.targets.target import Target, make_target, parse_machine
from tilewright.compiler.workload import (
    DIRECT,
    Workload,
    is_extended,
    mark_of,
    on_gpu,
    target_of,
    unextended,
)
from tilewright.db.log import TuningLog
from tilewright.db.records import Platform
from tilewright.errors import InputError, suggestion
from tilewright.notices import notices


def choose_target(
    log: TuningLog,
    workload: Workload,
    here: Target,
    name: str | None,
    threads: int | None,
    machine: str | None,
) -> Target:
    """This machine, unless another is named, or is the only one that fits an explicit target."""
    wanted = read_target(name)
    explicit = wanted.name not in (NATIVE, PRESENT)
    threads = None if here.gpu else threads or wanted.cores

    def fits(platform: Platform) -> bool:
        if here.emulated:  # it tries out the kernels of whatever GPU
            return on_gpu(platform)
        spellings = (here.isa.name, here.isa.name + mark_of(here))
        return not explicit or platform.target.removesuffix(DIRECT) in spellings

    fitting = [
        platform
        for platform in log.platforms([task.id for task in workload.tasks])
        if platform.target.endswith(DIRECT) != here.winograd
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
        twins = [p for p in own if unextended(p) == unextended(own[0])]
        target = target_of(max(twins, key=is_extended), described)
        if explicit and not here.gpu:
            target = replace(target, portable=True, promised=here.promised)
        if here.emulated and isinstance(target.isa, Architecture):
            target = replace(target, isa=replace(target.isa, host=here.host_isa))
    settings = "" if target.gpu else f", --threads {target.threads}"
    notices.warning(f"Using the records of {machine}: {target.isa.name}{settings}.")
    return target


def _likeliest(log: TuningLog, target: Target, names: list[str]) -> list[str]:
    """For a CPU that is not this one: machines of that design, or this one, or any other.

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
