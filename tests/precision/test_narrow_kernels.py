"""Kernels with narrow products and cheaper functions, on values at the edges of their ranges."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest

from support import arm, in_process
from support.nets import Net
from support.spaces import MACHINE, task_of
from tilewright.codegen.llvm.emit import assembly
from tilewright.codegen.targets.host import Machine
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.choose import choose_all
from tilewright.compiler.job import CompileJob, CompilePlan, write_library
from tilewright.compiler.platforms import platform_of
from tilewright.compiler.precision.options import find_options
from tilewright.compiler.workload import Workload
from tilewright.graph.compare import relative_distance
from tilewright.graph.frontends.load import load_model
from tilewright.graph.frontends.op_spec import model_of_op
from tilewright.graph.ops.rounded import Rounded
from tilewright.graph.ops.rounding import LONGEST_GROUP
from tilewright.graph.rewrites.number_formats import FORMATS
from tilewright.search_space.space import Space

# What each may be off by on ordinary data. All of them run on any CPU, if only by emulation.
ERRORS = {"int16": 5e-4, "int16/32": 1.5e-4, "bfloat16": 5e-3, "int8": 3e-2, "int8/128": 2e-2}
each_format = pytest.mark.parametrize("name", ["int16", "int16/32", "bfloat16", "int8/128"])


def in_format(net, folder, name, target=None):
    """The net with a format wherever that suits it."""
    workload = Workload.of(load_model(net.save(folder / "net.onnx")), target=target)
    nodes = enumerate(workload.graph.nodes)
    formats = {at: name for at, node in nodes if node.inputs and FORMATS[name].applied_to(node)}
    assert formats
    return workload.with_formats(formats)


def result(net, folder, name):
    (only,) = in_process.run(in_format(net, folder, name), net.feeds)
    return only


def product(data, weights, constant=True):
    n, weights = Net(), np.float32(weights)
    x = n.input(values=data)
    return n.returning(n.MatMul(x, weights if constant else n.input(values=weights)))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("constant", [True, False], ids=["weights", "attention"])
@pytest.mark.parametrize("name", ["int16", "int8"])
def test_the_deepest_sums_do_not_overflow(name, constant, tmp_path):
    """A row and a column that point the same way give the largest sum that their lengths allow."""
    depth = 5 * LONGEST_GROUP
    directions = np.stack([np.ones(depth), np.sign(normal(depth)), normal(depth), np.eye(depth)[7]])
    directions = np.concatenate([directions, -directions])
    got = result(product(directions, directions.T, constant), tmp_path, name)
    assert relative_distance(got, directions @ directions.T) < ERRORS[name]


@each_format
@pytest.mark.parametrize("constant", [True, False], ids=["weights", "attention"])
def test_every_row_has_a_scale_of_its_own(name, constant, tmp_path):
    sizes = np.array([1, 0, 1e-30, 1e-22, 1e-12, 1e15, 1e22, 1e36, 0, 1])[:, None]
    data, weights = normal(10, 150) * sizes, normal(150, 21, seed=1) / 16
    weights[:, 3] = 0
    got, exact = result(product(data, weights, constant), tmp_path, name), data @ weights
    assert max(map(relative_distance, got, exact)) < ERRORS[name]
    assert not got[:, 3].any()


@each_format
def test_the_largest_float_is_not_clipped_or_made_infinite(name, tmp_path):
    data = np.zeros((2, 40))
    data[:, :2] = np.finfo("float32").max * np.array([[1, -1], [-1, 0]])
    weights = normal(40, 8) / 16
    assert relative_distance(result(product(data, weights), tmp_path, name), data @ weights) < 0.02


@each_format
def test_an_outlier_or_a_nan_reaches_only_its_own_sample(name, tmp_path):
    data, weights = normal(7, 200), normal(200, 24, seed=1)
    clean = result(product(data, weights), tmp_path, name)
    data[1, 5], data[2, 199], data[3, 64], data[4, 0] = 1e9, np.nan, np.inf, -np.inf
    got = result(product(data, weights), tmp_path, name)
    np.testing.assert_array_equal(got[[0, 5, 6]], clean[[0, 5, 6]])
    assert relative_distance(got[1], data[1] @ weights) < ERRORS[name]
    assert not np.isfinite(got[2:5]).any()


@each_format
def test_a_relu_does_not_hide_an_infinite_input(name, tmp_path):
    n, data = Net(), normal(3, 64)
    data[1, 3] = np.inf
    n.returning(n.Relu(n.MatMul(n.input(values=data), n.input(values=normal(64, 16)))))
    assert not np.isfinite(result(n, tmp_path, name)[~np.isfinite(n.expected()[0])]).any()


@each_format
def test_a_nan_among_run_time_weights_stays_in_its_column(name, tmp_path):
    weights = normal(50, 20)
    weights[3, 2], weights[49, 19] = np.nan, np.inf
    got = result(product(normal(4, 50), weights, constant=False), tmp_path, name)
    np.testing.assert_array_equal(np.isfinite(got), np.tile(np.isfinite(weights).all(0), (4, 1)))


def convolution(image):
    n = Net()
    return n.returning(n.Conv(n.input(values=image), n.weights(24, 32, 3, 3), pads=[1] * 4))


@pytest.mark.parametrize("name", ["int16", "int8", "int16 winograd-4", "float32 winograd-6"])
def test_a_bad_pixel_reaches_only_the_windows_that_hold_it(name, tmp_path):
    image = normal(2, 32, 13, 13)
    image[0, 4, 2, 2], image[0, 9, 9, 9], image[1, :, :6] = np.nan, 1e7, 0
    net = convolution(image)
    got, (exact,) = result(net, tmp_path, name), net.expected()
    pixels = (x.transpose(0, 2, 3, 1).reshape(-1, 24) for x in (got, exact))
    assert max(map(relative_distance, *pixels)) < (0.05 if name == "int8" else 0.005)


FUNCTIONS = {
    "Exp": np.exp,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_cheaper_functions_are_close_and_keep_their_limits(function, tmp_path):
    edges = [0, 1e-20, -1e-20, 88.7, 89, -1e4, 1e4, np.inf, -np.inf, np.nan]
    n, x = Net(), np.float32([*np.linspace(-80, 80, 4001), *np.linspace(-6, 6, 2000), *edges])
    n.returning(getattr(n, function)(n.input(values=x)))
    with np.errstate(over="ignore"):
        exact = FUNCTIONS[function](x.astype(float)).astype("float32")
    got = result(n, tmp_path, "fast-math")
    np.testing.assert_allclose(got, exact, rtol=8e-5)
    assert np.nanmin(exact) <= np.nanmin(got) <= np.nanmax(got) <= np.nanmax(exact)


def offered(target, op="dense m=256 k=512 n=512"):
    (own,) = find_options(Workload.of(model_of_op(op), target=target), target)[0].values()
    return set(own)


@pytest.mark.parametrize(
    ("cpu", "wanted", "unwanted"),
    [
        ("x86-64-v3", {"int16"}, {"int8", "bfloat16"}),
        ("alderlake", {"int16", "int8"}, {"bfloat16"}),
        ("sapphirerapids", {"int16", "int8"}, {"bfloat16"}),
        ("znver5", {"int16", "int8", "bfloat16"}, set()),
        ("neoverse-n1", {"int8"}, {"bfloat16"}),
        ("cortex-a72", set(), {"int8", "bfloat16"}),
    ],
)
def test_a_format_is_offered_only_where_it_can_win(cpu, wanted, unwanted):
    formats = offered(make_target(cpu, 2))
    assert wanted <= formats
    assert not unwanted & formats


@pytest.mark.parametrize(
    ("cpu", "name", "instruction"),
    [
        ("x86-64-v3", "int16", "vpmaddwd"),
        ("alderlake", "int16/128", "vpdpwssd"),
        ("cascadelake", "int16", "vpdpwssd"),
        ("cascadelake", "int8/128", "vpdpbusd"),
        ("znver5", "bfloat16", "vdpbf16ps"),
        ("neoverse-n1", "int8/128", "sdot"),
    ],
)
def test_the_inner_loop_is_mostly_products(cpu, name, instruction):
    target, task = make_target(cpu, 2), task_of("dense m=240 k=512 n=768")
    schedule = Space(replace(task, op=Rounded(task.op, FORMATS[name].products)), target).fallback
    blocks = re.split(r"\n\.LBB\w+:|\n\t(?:jne|b\.ne)\t", assembly(schedule.kernel(), target.isa))
    loop = max(blocks, key=lambda block: block.count(instruction))
    products = math.prod(schedule.config[knob] for knob in ("rows", "vectors", "unroll"))
    assert loop.count(instruction) == products
    assert len(re.findall(r"%rsp|\[sp", loop)) <= products / 20


def test_bfloat16_does_not_rename_a_machine():
    before = replace(MACHINE, core="znver5", features=make_target("znver5").machine.features)
    with_it, without = (replace(before, unnamed_features=x) for x in (("avx512bf16",), ()))
    assert with_it.name == without.name == before.name == "znver5-88499be9"
    assert Machine.parse(with_it.description) == with_it
    targets = [make_target(None, 2, machine) for machine in (with_it, without)]
    assert platform_of(targets[0]) == platform_of(targets[1])
    assert ["bfloat16" in offered(target) for target in targets] == [True, False]


@pytest.mark.usefixtures("arm_linux")
@pytest.mark.parametrize(("cpu", "name"), [("cortex-a72", "int16/32"), ("neoverse-n1", "int8")])
def test_arm_rounds_as_this_machine_does(cpu, name, tmp_path):
    n = Net()
    x = n.Conv(n.input(1, 37, 6, 7), n.weights(21, 37, 3, 3), pads=[1] * 4)
    n.returning(x, n.MatMul(n.input(2, 9, 70), n.input(2, 70, 11)))
    here = in_process.run(in_format(n, tmp_path, name), n.feeds)
    target = make_target(cpu, 2)
    workload = in_format(n, tmp_path, name, target)
    job = CompileJob(tmp_path / "net.onnx", tmp_path / "model.so", cross_compiler=arm.LINUX[1])
    write_library(job, [CompilePlan(workload, target, choose_all(None, workload, target))])
    there = arm.on_linux(tmp_path, cpu, n.feeds, here)
    assert max(map(relative_distance, there, here)) < 1e-5
    assert 1e-5 < max(map(relative_distance, there, n.expected())) < ERRORS[name]
