"""Task ids, fallback knobs and machine code stay the same, so that stored logs keep their winners.

After a deliberate change, write the snapshot again with `make snapshot`, and tell users in the
changelog that their winners are stale.
"""

import tempfile
from pathlib import Path

import numpy as np
import pytest

from networks import NETWORKS
from support.nets import Net
from support.paths import FIXTURES
from support.spaces import MACHINE
from tilewright.codegen.targets.gpu import Gpu
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.assemble import Assembler
from tilewright.compiler.choose import choose_all
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.load import load_model

SNAPSHOT = FIXTURES / "snapshot"
TARGETS = ("x86-64-v3", "x86-64-v4", "aarch64", "cortex-m4", "cuda:sm_90")


def int8(batch):
    n = Net()

    def layer(op, x, *shape, **attributes):
        weights = n.rng.integers(-127, 128, shape).astype(np.int8)
        grids = (0.5, np.uint8(128)), (0.01, np.int8(0)), (2.0, np.uint8(100))
        return op(x, *grids[0], weights, *grids[1], *grids[2], **attributes)

    x = layer(n.QLinearConv, n.input(batch, 8, 20, 20, dtype="uint8"), 32, 8, 3, 3, pads=[1] * 4)
    x = layer(n.QLinearConv, x, 32, 1, 3, 3, group=32, strides=[2, 2])
    return n.returning(layer(n.QLinearMatMul, n.Flatten(x), 32 * 81, 12))


MODELS = {**NETWORKS, "int8": int8}
QUICK = ("dqn", "int8")


def describe(name, folder):
    """For each target, a line for each tunable task, and one with the code of all other kernels."""
    model, lines = load_model(MODELS[name](1).save(folder / "model.onnx")), []
    for target_name in TARGETS:
        target = make_target(target_name, 2, Gpu.typical(90) if "cuda" in target_name else MACHINE)
        workload = Workload.of(model, target=target)
        builds = {task: choice.built for task, choice in choose_all(None, workload, target).items()}
        for task, built in builds.items():
            knobs = " ".join(
                f"{key}={value}" for key, value in sorted(built.schedule.config.items())
            )
            template = built.schedule.template.name
            lines.append(f"{target_name} {task.id} {built.code.hash[:12]} {template} {knobs}")
        calls = Assembler(workload, target).without_weights(builds).calls
        others = {call.code.hash for call in calls} - {b.code.hash for b in builds.values()}
        lines.append(" ".join([target_name, "generic", *sorted(code[:12] for code in others)]))
    return lines


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in MODELS]
)
def test_tasks_fallbacks_and_code_are_unchanged(name, tmp_path):
    assert describe(name, tmp_path) == (SNAPSHOT / f"{name}.txt").read_text().splitlines()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for each in MODELS:
            (SNAPSHOT / f"{each}.txt").write_text("\n".join([*describe(each, Path(scratch)), ""]))
