"""Search spaces that are the same on every machine."""

from tilewright.codegen.targets.host import Machine
from tilewright.codegen.targets.target import TargetKind, make_target
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.op_spec import model_of_op
from tilewright.measure.timing.cold_cache import CacheState
from tilewright.search_space.registry import BUILT_IN
from tilewright.search_space.space import Space
from tilewright.tuner.cost_model.features import TuneContext

CPU_TEMPLATES = BUILT_IN.tunable_templates(TargetKind.CPU)
FOR_VOLUMES = [
    template
    for template in CPU_TEMPLATES
    if template.name.startswith("conv.") and template.name != "conv.winograd_rounded"
]
GPU_TEMPLATES = BUILT_IN.tunable_templates(TargetKind.GPU)
MACHINE = Machine("A CPU", "generic", (), l1=32 << 10, l2=512 << 10, l3=32 << 20)


def task_of(op):
    (task,) = Workload.of(model_of_op(op)).tasks
    return task


def context_of(op, templates=CPU_TEMPLATES):
    return TuneContext(
        Space(
            task_of(op),
            make_target("x86-64-v3", 2, MACHINE),
            BUILT_IN.replacing_tunable(*templates),
        ),
        CacheState(),
    )


def generic_kernel(task, target):
    return Space(task, target).fallback.kernel()
