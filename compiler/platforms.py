"""Decides whose records a compile follows."""

from tilewright.codegen.machine import Machine
from tilewright.codegen.target import Target, make_target
from tilewright.compiler.workload import DIRECT, VNNI, Workload, but_for_vnni, notices, target_of
from tilewright.db.log import TuningLog
from tilewright.errors import InputError, suggestion


def choose_target(
    log: TuningLog,
    workload: Workload,
    here: Target,
    name: str | None,
    threads: int | None,
    machine: str | None,
) -> Target:
    """This machine, unless another is named, or is the only one that fits an explicit target."""
    explicit = name not in (None, "native")
    fitting = [
        platform
        for platform in log.platforms([task.id for task in workload.tasks])
        if platform.target.endswith(DIRECT) != here.winograd
        and (not explicit or platform.target.removesuffix(DIRECT) == name)
        and threads in (None, platform.threads)
    ]
    if machine is None:
        others = sorted({platform.machine_id for platform in fitting})
        if not explicit or not others or here.machine.name in others:
            return here
        if len(others) > 1:
            raise InputError(
                f"The log has {name} records from several machines: {', '.join(others)}. "
                "Choose one with --machine."
            )
        machine = others[0]
    known = log.machines()
    if machine not in known:
        raise InputError(
            f"The log has no machine {machine!r}.{suggestion(machine, known)} "
            f"Its machines are: {', '.join(known) or 'none'}."
        )
    try:
        described = Machine.parse(known[machine])
    except (ValueError, LookupError, TypeError):
        described = None
    if described is None or described.name != machine:
        raise InputError(f"The log's record of {machine} is damaged. Restore the log from a copy.")
    if own := [platform for platform in fitting if platform.machine_id == machine]:
        # The float tasks of a model that was tuned with VNNI do not say so.
        twins = [p for p in own if but_for_vnni(p) == but_for_vnni(own[0])]
        target = target_of(max(twins, key=lambda p: VNNI in p.target), described)
    else:
        target = make_target(name, threads, described, here.winograd)
    notices.warning(
        f"Using the records of {machine}: {target.isa.name}, --threads {target.threads}."
    )
    return target
