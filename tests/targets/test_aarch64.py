"""Libraries for 64-bit Arm, cross-compiled and run in QEMU."""

import json
import random
import re
import shlex
import subprocess
import sys

import pytest

import tilewright
from support import arm
from support.assembly import innermost_loops
from support.cases import hard
from support.cases import tflite as lite
from support.cases.quantised import classifier, quantised
from support.cases.random_graphs import drawn_net
from support.draws import only_task
from support.nets import Net, assert_same, onnxruntime_outputs, small_net
from tilewright.codegen.llvm.emit import assembly
from tilewright.codegen.targets.host import Machine
from tilewright.codegen.targets.isa import AARCH64
from tilewright.codegen.targets.target import make_target
from tilewright.compiler import choose
from tilewright.compiler.assemble import Built
from tilewright.compiler.platforms import platform_of
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.load import load_model
from tilewright.graph.frontends.op_spec import model_of_op
from tilewright.search_space.space import Space

WITH_DOT_PRODUCT, WITHOUT = CPUS = ("neoverse-n1", "cortex-a72")
LAYERS = ("convolutions", "depthwise", "transposed", "fully_connected", "batched_products")

pytestmark = pytest.mark.usefixtures("arm_linux")


@pytest.mark.parametrize("name", hard.NAMES)
def test_hard_cases(name, tmp_path):
    net, expected = hard.case(name)
    arm.check(net, tmp_path, CPUS[hard.NAMES.index(name) % 2], expected)


@pytest.mark.parametrize("seed", range(4))
def test_drawn_graphs(seed, tmp_path):
    net, expected = drawn_net(seed)
    arm.check(net, tmp_path, WITHOUT, expected)


def test_compressed_weights(tmp_path):
    n = Net(21)
    x = n.Conv(n.input(1, 16, 12, 12), n.Cast(n.weights(18, 16, 3, 3).astype("float16"), to=1))
    codes, scales = n.rng.integers(-8, 8, (1800, 21)), n.weights(57, 21)
    w = n.DequantizeLinear(codes.astype("int4"), scales, axis=0, block_size=32)
    n.returning(n.MatMul(n.Flatten(x), w), n.MatMul(n.input(20, 1800), w))
    arm.check(n, tmp_path, WITHOUT, n.expected())


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("name", [*LAYERS, "arithmetic", "softmax", "pools"])
def test_int8_operators_are_exact(name, cpu, tmp_path):
    arm.check(lite.built(f"{name}-int8"), tmp_path, cpu)


@pytest.mark.parametrize("cpu", CPUS)
def test_an_int8_model(cpu, tmp_path):
    net = classifier()
    model = quantised(net, tmp_path, per_channel=True)
    library = tilewright.compile(model, tmp_path / "here.so").library
    here = list(tilewright.load(library).run(net.feeds).values())
    there = arm.outputs(model, tmp_path, cpu, net.feeds, here)
    assert_same(there, here)
    (expected,) = onnxruntime_outputs(model, net.feeds)
    assert abs(there[0] - expected).max() <= 4 / 255 * abs(expected).max()


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
@pytest.mark.parametrize("name", LAYERS[:4])
def test_schedules_that_a_search_may_find(name, dtype, cpu, tmp_path, monkeypatch):
    rng = random.Random(name + dtype + cpu)

    def drawn(space, reason):
        schedule = space.sample(rng)
        return choose.ChosenKernel(Built(schedule, schedule.build()), "fallback", reason)

    monkeypatch.setattr(choose, "fall_back", drawn)
    arm.check(lite.built(f"{name}-{dtype}"), tmp_path, cpu)


def test_a_network_on_several_threads(model, tmp_path):
    net = small_net()
    expected = net.expected()
    tilewright.compile(model, tmp_path / "model.so", target=WITHOUT, threads=4)
    for threads in (1, 2, 3, 7):
        assert_same(arm.on_linux(tmp_path, WITHOUT, net.feeds, expected, threads), expected)


@pytest.mark.parametrize(
    "model",
    [m for m in hard.REAL if re.search("kws|mnist|resnet_int8", m.parent.name)],
    ids=lambda model: model.parent.name,
)
def test_other_peoples_models(model, tmp_path):
    results = arm.outputs(model, tmp_path, WITH_DOT_PRODUCT, *hard.feeds_and_expected(model))
    hard.assert_as_published(results, model)


def test_a_core_without_dot_products_gets_a_message(tmp_path):
    model = lite.built("fully_connected-int8").save(tmp_path / "net.tflite")
    result = tilewright.compile(model, tmp_path / "model.so", target=WITH_DOT_PRODUCT)
    assert (result.target, result.extensions) == ("aarch64", ("dotprod",))
    done = subprocess.run(arm.linux_command(tmp_path, WITHOUT), capture_output=True, text=True)
    assert done.returncode == 1
    assert "aarch64 with dotprod" in done.stderr


def test_the_workstation_says_why_it_cannot_load_one(model, tmp_path):
    library = tilewright.compile(model, tmp_path / "model.so", target=WITHOUT).library
    with pytest.raises(tilewright.InputError, match="aarch64"):
        tilewright.load(library)


def test_the_cross_extra_links_each_model_anew(tmp_path):
    """Its compiler has a cache, to which two models that differ only in weights look the same."""
    zig = shlex.join([sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-gnu"])
    for seed, compiler in enumerate([None, None, zig]):
        n = Net(seed=seed)
        n.returning(n.MatMul(n.input(3, 5), n.weights(5, 7)))
        arm.check(n, tmp_path, WITHOUT, cross_compiler=compiler)


@pytest.mark.parametrize(
    ("compiler", "words"), [("cc", "links for x86_64, not for aarch64"), ("gcc-9000", "is no")]
)
def test_a_compiler_that_will_not_do(compiler, words, cli, model, tmp_path):
    flags = ["--target", WITHOUT, "--cross-compiler", compiler]
    done = cli("compile", model, "-o", tmp_path / "model.so", *flags)
    assert (done.code, list(tmp_path.iterdir())) == (2, [])
    assert words in done.err


def sums_in(task, cpu, multiplication):
    """The innermost loops of a fallback that multiply, outside Winograd's transforms."""
    text = assembly(Space(task, make_target(cpu, 4)).fallback.kernel(), AARCH64)
    assert "x29, sp" not in text  # with no frame pointer, only sp leads to the stack
    loops = [
        (loop, [x for x in loop if re.match(multiplication, x)]) for loop in innermost_loops(text)
    ]
    return [(loop, products) for loop, products in loops if products]


def spills(loop):
    return [line for line in loop if "[sp" in line]


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(
    ("layer", "by_lane"),
    [
        ("dense m=128 k=768 n=3072", True),
        ("dense m=97 k=769 n=1009", True),
        ("conv2d h=56 w=56 cin=64 cout=256 kernel=1 tail=bias,relu", True),
        ("conv2d h=56 w=56 cin=64 cout=128 kernel=3 stride=2 pad=1", True),
        ("conv2d h=28 w=28 cin=128 cout=128 kernel=3 pad=1", True),
        ("conv2d_transpose h=8 w=8 cin=256 cout=128 kernel=2 stride=2", True),
        ("dense m=4096 k=512 n=1", False),
    ],
)
def test_inner_loops_multiply_whole_vectors_and_spill_nothing(layer, by_lane, cpu):
    operand = r"s\[\d\]" if by_lane else "4s"
    loops = sums_in(
        only_task(model_of_op(layer)), cpu, rf"fmla\tv\d+\.4s, v\d+\.4s, v\d+\.{operand}"
    )
    assert any(len(products) >= len(loop) / (2 if by_lane else 4) for loop, products in loops)
    assert [spills(loop) for loop, _ in loops if spills(loop)] == []


@pytest.mark.parametrize("kernel", [3, 7])
def test_an_unrolled_depthwise_window_multiplies_whole_vectors_and_spills_none(kernel):
    layer = f"conv2d h=56 w=56 cin=96 cout=96 groups=96 kernel={kernel} pad={kernel // 2}"
    fallback = Space(only_task(model_of_op(layer)), make_target(WITH_DOT_PRODUCT, 4)).fallback
    lines = re.findall(r"^\t([a-z].*)", assembly(fallback.kernel(), AARCH64), re.MULTILINE)
    assert sum(bool(re.match(r"fmla\tv\d+\.4s", line)) for line in lines) >= len(lines) / 3
    assert [line for line in spills(lines) if re.search(r"\bq\d", line)] == []


@pytest.mark.parametrize(("cpu", "product"), [(WITH_DOT_PRODUCT, "sdot"), (WITHOUT, "smlal")])
@pytest.mark.parametrize("rows", [None, 96])
def test_int8_loops_use_what_the_core_has_and_spill_nothing(rows, cpu, product, tmp_path):
    m = lite.Lite("int8")
    if rows:
        m.returning(m.FULLY_CONNECTED(m.input(rows, 256), m.weights(128, 256), None))
    else:
        m.returning(lite.conv(m, m.input(1, 28, 28, 64), 64, 64, (3, 3), lite.SAME))
    task = only_task(load_model(m.save(tmp_path / "net.tflite")))
    loops = sums_in(task, cpu, rf"{product}2?\tv\d+\.4s, .*\[\d\]")
    assert any(len(products) >= len(loop) / 2 for loop, products in loops)
    assert [spills(loop) for loop, _ in loops if spills(loop)] == []


DEVICE = Machine("Arm 0x41/0xd0c", "neoverse-n1", ("neon", "dotprod"), 64 << 10, 1 << 20, 8 << 20)


@pytest.fixture
def from_the_device(tmp_path, sql):
    """A model, and a log of it as the device would write one. Its times are made up."""
    m = lite.Lite("int8")
    floats = m.input(9, 40, dtype="float32"), m.weights(24, 40, dtype="float32")
    codes = lite.conv(m, m.input(1, 9, 9, 8), 8, 24, (3, 3), lite.SAME)
    model = m.returning(codes, m.FULLY_CONNECTED(*floats, None)).save(tmp_path / "net.tflite")
    log = tilewright.tune(model, tmp_path / "log.db", trials=0, threads=1).log
    target, knobs = make_target(None, 3, DEVICE), []
    sql(log, "INSERT INTO machines VALUES (?, ?)", DEVICE.name, DEVICE.description)
    for task in Workload.of(load_model(model)).tasks:
        space, platform = Space(task, target), platform_of(target, task)
        winner = next(space.steps(space.fallback))
        knobs.append(dict(winner.config))
        found = (winner.template.name, json.dumps(knobs[-1]), winner.build().hash, task.id)
        sql(
            log,
            "UPDATE trials SET template = ?, knobs = ?, code_hash = ? WHERE task_id = ?",
            *found,
        )
        for table in ("trials", "verdicts"):
            moved = f"UPDATE {table} SET machine_id = ?, target = ?, threads = ? WHERE task_id = ?"
            sql(log, moved, DEVICE.name, platform.target, platform.threads, task.id)
    return m, model, log, knobs


@pytest.mark.parametrize(
    "where",
    [{"target": WITH_DOT_PRODUCT}, {"target": "aarch64+dotprod"}, {"machine": DEVICE.name}],
    ids=str,
)
def test_a_log_from_the_device_compiles_on_the_workstation(where, from_the_device, tmp_path):
    m, model, log, knobs = from_the_device
    flags = {"tuning_log": log, "strict": True, "cross_compiler": arm.LINUX[1], **where}
    result = tilewright.compile(model, tmp_path / "model.so", **flags)
    assert (result.machine, result.threads, result.extensions) == (DEVICE.name, 3, ("dotprod",))
    assert [task.knobs for task in result.tasks] == knobs
    expected = m.expected()
    assert_same(arm.on_linux(tmp_path, WITH_DOT_PRODUCT, m.feeds, expected), expected)


def test_a_plainer_core_takes_only_the_records_that_it_can_run(from_the_device, tmp_path):
    m, model, log, _ = from_the_device
    result = tilewright.compile(model, tmp_path / "model.so", tuning_log=log, target=WITHOUT)
    assert sorted(task.schedule for task in result.tasks) == ["fallback", "tuned"]
    expected = m.expected()
    assert_same(arm.on_linux(tmp_path, WITHOUT, m.feeds, expected), expected)
