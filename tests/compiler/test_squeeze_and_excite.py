"""The pooling in two stages, and the gate that moves into the weights."""

import random
from dataclasses import replace

import numpy as np
import pytest

from support import in_process
from support.nets import Net, assert_same
from tilewright.codegen.targets.target import INSTRUCTION_SETS, make_target
from tilewright.compiler.workload import Workload
from tilewright.graph.compare import relative_distance
from tilewright.graph.frontends.load import load_model
from tilewright.graph.ops.layers import Dense
from tilewright.search_space.space import Space

each_width = pytest.mark.parametrize("isa", INSTRUCTION_SETS, ids=lambda isa: f"{isa.lanes}_lanes")
GATES = {
    "sigmoid": lambda n, x: n.Sigmoid(x),
    "hard": lambda n, x: n.HardSigmoid(x),
    "relu6": lambda n, x: n.Div(n.Clip(n.Add(x, 3.0), 0.0, 6.0), 6.0),
    "unbounded": lambda n, x: n.Relu(x),
}


def workload_of(net, folder, isa=None, target=None):
    """With `isa`, its tiles and vectors, which LLVM splits into those that this CPU has."""
    target = make_target(target)
    if isa:
        target = replace(target, isa=replace(target.isa, lanes=isa.lanes, registers=isa.registers))
    return Workload.of(load_model(net.save(folder / "net.onnx")), target=target)


def block(gate="sigmoid", batch=1, size=(9, 8), channels=12, outputs=5, weights=None, shown=False):
    n, ones = Net(), (1,) * len(size)
    x = n.Relu(n.Conv(n.input(batch, 3, *size), n.weights(channels, 3, *ones)))
    squeezed = n.Conv(n.GlobalAveragePool(x), n.weights(channels, channels, *ones))
    scaled = n.Mul(GATES[gate](n, squeezed), x)
    weights = n.weights(outputs, channels, *ones) if weights is None else weights
    return n.returning(n.Conv(scaled, weights, n.weights(outputs)), *[scaled] * shown)


def is_folded(workload):
    return any(isinstance(task.op, Dense) for task in workload.tasks)


@each_width
@pytest.mark.parametrize("gate", ["sigmoid", "hard", "relu6"])
def test_a_gate_moves_into_the_weights(gate, isa, tmp_path):
    rng = random.Random(f"{gate} {isa.lanes}")
    size = rng.choice([(rng.randint(90, 150),), (rng.randint(9, 14), rng.randint(10, 14))])
    net = block(gate, rng.choice([1, 2, 3]), size, rng.randint(2, 40), rng.randint(1, 20))
    workload = workload_of(net, tmp_path, isa)
    assert is_folded(workload)
    assert_same(in_process.run(workload, net.feeds), net.expected())


@pytest.mark.parametrize(
    "change",
    [
        {"gate": "unbounded"},
        {"outputs": 72},
        {"shown": True},
        {"weights": np.full((5, 12, 1, 1), np.inf, "float32")},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_gate_stays_where_moving_it_could_lose_or_overflow(change, tmp_path):
    assert not is_folded(workload_of(block(**change), tmp_path))


def test_the_gated_product_can_be_narrow(tmp_path):
    net = block(size=(12, 12), channels=32, outputs=16)
    workload = workload_of(net, tmp_path)
    at = next(i for i, node in enumerate(workload.graph.nodes) if isinstance(node.op, Dense))
    narrow = workload.with_formats({at: "int16"})
    assert narrow.graph.nodes[at].op.number_format == "int16"
    (got,), (expected,) = in_process.run(narrow, net.feeds), net.expected()
    assert 0 < relative_distance(got, expected) < 1e-3


@pytest.mark.slow
def test_a_gpu_computes_the_block(tmp_path):
    net = block(batch=2)
    assert_same(net.compiled(tmp_path, target="cuda-emulated"), net.expected())


def test_a_microcontroller_keeps_its_weights_in_flash(tmp_path):
    workload = workload_of(block(), tmp_path, target="cortex-m4")
    assert not any(isinstance(node.op, Dense) for node in workload.graph.nodes)


@each_width
@pytest.mark.parametrize("operator", ["ReduceMean", "ReduceMax"])
def test_a_large_image_is_pooled_in_bands(operator, isa, tmp_path):
    rng, n = random.Random(f"{operator} {isa.lanes}"), Net()
    channels = rng.choice([16, 37, 70])
    x = n.input(
        rng.choice([1, 2]), rng.randint(9, 23), rng.randint(5000, 9000) // channels, channels
    )
    n.feeds[x][0, -1, -1, 0] = np.nan
    n.returning(n.Neg(getattr(n, operator)(x, axes=[1, 2])))
    workload = workload_of(n, tmp_path, isa)
    space = Space(workload.graph.nodes[-1].task, workload.backend.target)
    assert space.fallback.template.name == "generic.global_pool"
    pooled = {"ReduceMean": np.mean, "ReduceMax": np.max}[operator]
    assert_same(in_process.run(workload, n.feeds), [-pooled(n.feeds[x], (1, 2), keepdims=True)])
