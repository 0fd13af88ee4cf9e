"""Runs `compile`: plans a model against a log, and writes its library and header."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tilewright.codegen.ir import Kernel
from tilewright.codegen.ir.printer import to_text
from tilewright.codegen.link.header import ModuleName, header
from tilewright.codegen.link.library import check_module_name
from tilewright.codegen.link.program import Call
from tilewright.codegen.link.static import Footprint
from tilewright.codegen.llvm.emit import assembly, llvm_text
from tilewright.codegen.targets.parse import read_target
from tilewright.codegen.targets.target import Target, make_target, require_runnable
from tilewright.compiler.assemble import Assembler
from tilewright.compiler.backend import Backend, LinkRequest
from tilewright.compiler.choose import ChosenKernel, Status, choose_all, choose_graph
from tilewright.compiler.outputs import DUMPS, HEADER
from tilewright.compiler.platforms import choose_target, logged_machine
from tilewright.compiler.precision.budget import ErrorBudget, check_budget, samples_for
from tilewright.compiler.precision.choose import choose_mix
from tilewright.compiler.verify import Verification
from tilewright.compiler.widened_weights import report_widened_weights
from tilewright.compiler.workload import Workload
from tilewright.db.address import Address, file_of
from tilewright.db.log import TuningLog
from tilewright.db.records import RegionChoice
from tilewright.errors import InputError, TilewrightError
from tilewright.files import check_destination, check_replaceable, replace_texts, replacing
from tilewright.graph.frontends.common.input_shapes import Shapes
from tilewright.graph.frontends.load import load_model
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Gather, Slice
from tilewright.graph.rewrites import MAX_LEVEL
from tilewright.graph.task import Task
from tilewright.notices import notices
from tilewright.runtime.manifest import Accuracy, KernelInfo
from tilewright.runtime.samples import Sample

DUMP_SUFFIXES = {"ir": ".ir", "ll": ".ll", "asm": ".s"}


@dataclass(frozen=True)
class CompileJob:
    """The settings of one `compile`."""

    model: Path
    output: Path
    tuning_log: Address | None = None
    target: str | None = None
    threads: int | None = None
    input_shapes: str | Shapes | None = None
    state: str | Sequence[str] | Mapping[str, str] | None = None
    machine: str | None = None
    opt_level: int = MAX_LEVEL
    strict: bool = False
    verify: bool = False
    module_name: str = "model"
    dump_code: Sequence[str] = ()
    winograd: bool = True
    cross_compiler: str | None = None
    max_error: float | None = None
    samples: Path | None = None
    variant: str = ""  # what tells it from the other libraries that a nightly job makes of a model

    @property
    def module(self) -> ModuleName:
        return ModuleName(self.module_name, self.variant)


@dataclass(frozen=True)
class CompiledTask:
    """A task, and the schedule that it was compiled with."""

    id: str
    title: str
    layers: tuple[str, ...]
    schedule: Status
    reason: str | None
    template: str
    knobs: dict[str, int | str]


@dataclass(frozen=True)
class CompileResult:
    """The files that `compile` wrote, and what went into them."""

    library: Path
    header: Path
    dumps: tuple[Path, ...]
    machine: str
    target: str
    threads: int
    verified: bool
    tasks: tuple[CompiledTask, ...]
    extensions: tuple[str, ...] = ()  # of the instruction set, that the library also needs
    memory: Footprint | None = None  # for a microcontroller
    regions: tuple[RegionChoice, ...] = ()
    accuracy: Accuracy | None = None  # under an error budget


@dataclass(frozen=True)
class CompilePlan:
    """All that is decided about a library before it is linked."""

    workload: Workload
    target: Target
    choices: Mapping[Task, ChosenKernel]
    samples: Sequence[Sample] = ()
    accuracy: Accuracy | None = None

    @property
    def verification(self) -> Verification:
        max_error = self.accuracy.max_error if self.accuracy and self.workload.formats else None
        return Verification(self.workload.model.graph, self.samples, max_error)


def run_compile(job: CompileJob) -> CompileResult:
    _check(job)
    return write_library(job, [_plan(job)])


def plan_library(
    job: CompileJob, log: TuningLog | None, workload: Workload, target: Target
) -> CompilePlan:
    """Chooses a workload's graph, its formats if the job has an error budget, and its kernels."""
    samples = samples_for(workload.model, job.samples) if job.samples else []
    workload = choose_graph(log, workload, target)
    if job.max_error is None:
        return CompilePlan(workload, target, choose_all(log, workload, target), samples)
    mix = choose_mix(log, workload, target, ErrorBudget.of(job.max_error, samples), job.strict)
    return CompilePlan(mix.workload, target, mix.kernels, samples, mix.accuracy)


def write_library(job: CompileJob, plans: Sequence[CompilePlan]) -> CompileResult:
    """Links the plans of a model's variants, narrowest first, and writes all of the job's files."""
    (plan,) = plans
    workload, target, choices = plan.workload, plan.target, plan.choices
    in_float32 = workload.in_float32 or workload
    header_path, dump_paths = _companions(job)
    tasks = tuple(_reported(task, choice, workload) for task, choice in choices.items())
    if job.strict:
        # A task with a generic kernel needs no record, so that a log stays complete when its
        # operator gains a template with knobs.
        needed = {t.id for t in choices if not workload.registry.has_generic(t.op, target.kind)}
        _require_tuned([task for task in tasks if task.id in needed])
    backend = Backend.of(target)
    compiler = backend.find_compiler(job.cross_compiler)
    check_replaceable(header_path, HEADER)
    check_replaceable(job.output, backend.library)
    for kind, path in dump_paths.items():
        check_replaceable(path, DUMPS[kind])
    chosen = {task: choice.built for task, choice in choices.items()}
    assembler = Assembler(workload, target)
    program = assembler.program(chosen)
    report_widened_weights(workload, choices)
    extensions = tuple(sorted({name for call in program.calls for name in call.code.features}))
    if job.verify:
        require_runnable(target, "--verify", backend.verify_remedy, extensions)
    texts = {
        path: (DUMPS[kind], _dump(kind, assembler.kernels(chosen), backend))
        for kind, path in dump_paths.items()
    }
    library_id = _library_id(job, in_float32, target)
    steps = zip(assembler.steps, program.calls, strict=True)
    listed = [_listed(step, call, choices.get(step.task)) for step, call in steps]
    verification = plan.verification if job.verify else None

    with replacing(job.output, backend.library) as library:  # nothing is replaced until all is done
        request = LinkRequest(program, job.module, listed, compiler, verification, plan.accuracy)
        memory = backend.link(request, library)
        library.flush()
        arena_bytes = memory.arena if memory else None
        texts[header_path] = HEADER, header(program, job.module, library_id, arena_bytes)
        replace_texts(texts)
    files = (job.output, header_path, (*dump_paths.values(),))
    where = (target.machine.name, target.name, target.threads)
    return CompileResult(
        *files, *where, job.verify, tasks, extensions, memory, in_float32.choices, plan.accuracy
    )


def _check(job: CompileJob) -> None:
    """Refuses bad settings before any work."""
    if job.opt_level not in range(MAX_LEVEL + 1):
        raise InputError(f"There is no level -O {job.opt_level}. Give 0 to {MAX_LEVEL}.")
    if job.machine and not job.tuning_log:
        raise InputError("--machine names a machine in a log. Pass --tuning-log too.")
    for kind in job.dump_code:
        if kind not in DUMP_SUFFIXES:
            raise InputError(f"Cannot dump {kind!r}. Choose from {', '.join(DUMP_SUFFIXES)}.")
    check_budget(job.max_error, job.samples)
    if job.samples and job.max_error is None and not job.verify:
        notices.warning("--samples has no effect without --max-error or --verify.")
    check_module_name(job.module_name)
    check_destination(job.output, job.model, file_of(job.tuning_log))
    wanted = read_target(job.target)
    if wanted.bare and job.strict:
        raise InputError("--strict asks for tuned tasks, and a microcontroller has none. Drop it.")
    kind, suffix = ("static", ".a") if wanted.bare else ("shared", ".so")
    if job.output.suffix != suffix:
        raise InputError(
            f"{job.output} is to be a {kind} library, as the target is {wanted.name}. "
            f"End its name in {suffix}."
        )
    header_path, dump_paths = _companions(job)
    for path in (header_path, *dump_paths.values()):
        check_destination(path, job.model, file_of(job.tuning_log))


def _companions(job: CompileJob) -> tuple[Path, dict[str, Path]]:
    """The paths of the header and of the dumps."""
    dump_paths = {kind: job.output.with_suffix(DUMP_SUFFIXES[kind]) for kind in job.dump_code}
    return job.output.with_suffix(".h"), dump_paths


def _library_id(job: CompileJob, workload: Workload, target: Target) -> str:
    """A hash that tells this library's header from another's. Tuning again does not change it."""
    parts = (job.output.name, job.module.name, workload.model_id, target.name, target.threads)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _plan(job: CompileJob) -> CompilePlan:
    with ExitStack() as stack:
        log = stack.enter_context(TuningLog(job.tuning_log)) if job.tuning_log else None
        machine = logged_machine(log, job.machine) if log and job.machine else None
        target = make_target(job.target, job.threads, machine, job.winograd)
        workload = Workload.of(load_model(job.model, job.input_shapes), job.opt_level, target)
        if log:
            target = choose_target(log, workload, target, job.target, job.threads, job.machine)
        return plan_library(job, log, workload, target)


def _reported(task: Task, choice: ChosenKernel, workload: Workload) -> CompiledTask:
    schedule = choice.built.schedule
    how = (choice.status, choice.reason, schedule.template.name, dict(schedule.config))
    return CompiledTask(task.id, task.title, workload.layers(task), *how)


def _listed(step: Node, call: Call, choice: ChosenKernel | None) -> KernelInfo:
    task, stages = step.task, len(call.code.launches)
    moved = sum(operand.nbytes for operand in (*task.inputs, task.result))
    if isinstance(task.op, Gather | Slice):  # they read no more than they give
        moved -= max(0, task.operands[0].size - task.result.size) * task.operands[0].itemsize
    if choice is None:
        return KernelInfo(step.name, task.title, stages, 0, moved, None, None)
    schedule = choice.built.schedule
    moved += sum(size - task.operands[at].nbytes for at, size in schedule.packed_bytes.items())
    how = (choice.status, schedule.template.name)
    return KernelInfo(step.name, task.title, stages, 2 * task.multiplies, moved, *how)


def _require_tuned(tasks: Sequence[CompiledTask]) -> None:
    if untuned := [task for task in tasks if task.schedule != "tuned"]:
        lines = [f"--strict: {len(untuned)} of {len(tasks)} tasks are not tuned."]
        lines += [f"  - {task.id} {task.title}: {task.reason}" for task in untuned]
        raise TilewrightError("\n".join([*lines, "Tune them, or compile without --strict."]))


def _dump(kind: str, kernels: Mapping[str, Kernel], backend: Backend) -> str:
    parts, target, comment = [], backend.target, backend.assembly_comment
    for title, kernel in kernels.items():
        if kind == "ll":
            parts.append(f"; {title}\n{llvm_text(kernel, target.isa)}\n")
        else:
            text = to_text(kernel) if kind == "ir" else assembly(kernel, target.isa)
            parts.append(f"{comment if kind == 'asm' else '#'} {title}\n{text}")
    return "\n".join(parts)
