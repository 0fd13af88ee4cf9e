"""A model after its rewrites, and the tasks that it needs."""

import hashlib
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.codegen.targets.host import Machine
from tilewright.codegen.targets.target import Target, make_target
from tilewright.db.records import ModelRecord, Platform, TaskUse
from tilewright.errors import InputError
from tilewright.graph.frontends.load import LoadedModel
from tilewright.graph.model import Graph
from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Tunable
from tilewright.graph.rewrites import MAX_LEVEL, optimise
from tilewright.graph.task import Task
from tilewright.notices import notices
from tilewright.runtime.manifest import is_for_gpu
from tilewright.search_space.cuda.support import unsupported

DIRECT = "+direct"  # ends the target in the records of --no-winograd
# One of these follows the instruction set in those of integer tasks that may use it.
VNNI, DOTPROD = "+vnni", "+dotprod"


@dataclass(frozen=True)
class Workload:
    model: LoadedModel
    graph: Graph

    @staticmethod
    def of(model: LoadedModel, level: int = MAX_LEVEL, target: Target | None = None) -> "Workload":
        """Without a target, it is for any CPU."""
        for notice in model.notices:
            notices.warning(notice)
        alignment, bare = (target.alignment, target.bare) if target else (1, False)
        graph = optimise(model.graph, level, alignment, bare)
        if bare:
            _mention_floats(graph if level == MAX_LEVEL else optimise(model.graph, bare=True))
        if target and target.gpu:
            _require_gpu_kernels(graph)
        return Workload(model, graph)

    @cached_property
    def tasks(self) -> Counter[Task]:
        """The distinct tunable tasks in the order that they run, and how often each does."""
        return Counter(node.task for node in self.graph.nodes if isinstance(node.op, Tunable))

    def layers(self, task: Task) -> tuple[str, ...]:
        return tuple(node.name for node in self.graph.nodes if node.task == task)

    @property
    def weight_bytes(self) -> int:
        return sum(node.value.nbytes for node in self.graph.nodes if node.value is not None)

    @cached_property
    def record(self) -> ModelRecord:
        inputs = json.dumps({name: node.shape for name, node in self.graph.inputs.items()})
        content_hash = self.model.content_hash
        identity = hashlib.sha256((content_hash + inputs).encode()).hexdigest()[:32]
        uses = tuple(
            TaskUse(task.id, task.key, task.title, n, self.layers(task))
            for task, n in self.tasks.items()
        )
        name = self.model.name.encode(errors="replace").decode()  # a file name may be any bytes
        return ModelRecord(identity, content_hash, name, inputs, uses)


def _require_gpu_kernels(graph: Graph) -> None:
    layers = defaultdict(list)
    for node in graph.nodes:
        if missing := unsupported(node.task):
            layers[missing].append(node.name)
    if layers:
        lines = [f"  - {what}, in {', '.join(map(repr, own[:3]))}" for what, own in layers.items()]
        head, remedy = "The GPU target has no kernel for:", "Compile this model for the CPU."
        raise InputError("\n".join([head, *lines, remedy]))


def _mention_floats(graph: Graph) -> None:
    """Of integer layers whose sums become floats."""
    to_float = Elementwise("cast", "float32")
    names = [
        node.name
        for node in graph.nodes
        if isinstance(node.op, Tunable) and is_integer(node.task)
        if any(step.op == to_float for step in node.task.epilogue)
    ]
    if names:
        notices.warning(
            f"Floats are used to scale the sums of {', '.join(map(repr, names[:3]))}"
            f"{' and more' * (len(names) > 3)}. To avoid that, a layer needs under 16,000 terms "
            "in a sum, and an output quantised in fixed steps, over twice those of its sums."
        )


def is_integer(task: Task) -> bool:
    return task.operands[0].dtype != "float32"


def platform_of(target: Target, task: Task | None = None) -> Platform:
    """Direct arithmetic and extensions have winners of their own, so no run undoes another's."""
    integer = bool(task and is_integer(task))
    name = target.isa.name + mark_of(target) * integer + DIRECT * (not target.winograd)
    return Platform(target.machine.name, name, target.threads)


def mark_of(target: Target) -> str:
    return VNNI if target.vnni else DOTPROD if target.dot_product else ""


def is_extended(platform: Platform) -> bool:
    return platform != unextended(platform)


def unextended(platform: Platform) -> Platform:
    return replace(platform, target=platform.target.replace(VNNI, "").replace(DOTPROD, ""))


def isa_of(platform: Platform) -> str:
    return platform.target.partition("+")[0]


def on_gpu(platform: Platform) -> bool:
    return is_for_gpu(platform.target)


def target_of(platform: Platform, machine: Machine) -> Target:
    winograd = not platform.target.endswith(DIRECT)
    target = make_target(isa_of(platform), platform.threads, machine, winograd)
    return replace(target, portable=not is_extended(platform))
