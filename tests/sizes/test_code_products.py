"""`MatMulNBits` at accuracy level 4 multiplies its codes by data that is rounded to int8."""

import random
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

import tilewright
from support import arm, in_process
from support.assembly import innermost_loops
from support.nets import Net, assert_same
from tilewright.codegen.elementwise.quantised import dot
from tilewright.codegen.llvm import intrinsics
from tilewright.codegen.llvm.code_products import CodeProducts
from tilewright.codegen.llvm.emit import assembly
from tilewright.codegen.targets.target import Target, make_target
from tilewright.compiler.workload import Workload
from tilewright.graph.compare import relative_distance
from tilewright.graph.frontends.load import load_model
from tilewright.search_space.registry import BUILT_IN
from tilewright.search_space.space import Space


class RuntimeNet(Net):
    def proto(self):
        model = super().proto()
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return model


def layer(data, bits=4, block=32, zeros=False, columns=43, level=4, code=None):
    """A net of one MatMulNBits. With `code`, all bytes of its weights are that but the first."""
    n, depth = RuntimeNet(21), data.shape[-1]
    blocks = -(-depth // block)
    weights = n.rng.integers(256, size=(columns, blocks, block * bits // 8), dtype="uint8")
    if code is not None:
        weights[:] = code
        weights.flat[0] = 255 - code
    scales = n.rng.uniform(-1, 1, (columns, blocks)).astype("float32")
    points = n.rng.integers(256, size=(columns, -(-blocks * bits // 8)), dtype="uint8")
    settings = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    operands = (n.input(values=data), weights, scales, *[points] * zeros)
    return n.returning(
        n.MatMulNBits(*operands, domain="com.microsoft", accuracy_level=level, **settings)
    )


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape).astype("float32")


def workload_of(net, folder, target=None):
    return Workload.of(load_model(net.save(folder / "net.onnx")), target=target or make_target())


def host_with(lanes):
    """Vectors of any width. Those wider than this CPU's run the emulation."""
    host = make_target()
    if lanes == host.lanes:
        return host
    return replace(host, isa=replace(host.isa, lanes=lanes), portable=True)


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "rows", "depth"),
    [(4, 32, False, 1, 96), (4, 16, True, 7, 70), (4, 128, False, 13, 200), (8, 64, True, 3, 130)],
)
def test_results_match_the_rounded_reference_and_are_as_exact_as_onnx_runtime(
    tmp_path, bits, block, zeros, rows, depth
):
    net = layer(normal(rows, depth), bits, block, zeros)
    workload = workload_of(net, tmp_path)
    (task,) = workload.tasks
    assert task.op.format.data_group == min(block, 32) and task.op.format.bits == bits
    assert BUILT_IN.read_task(task.key) == task
    got = in_process.run(workload, net.feeds)
    assert_same(got, workload.graph.evaluate(net.feeds).values())
    (exact,) = layer(normal(rows, depth), bits, block, zeros, level=1).expected()
    # Rounding a normal value to a 127th of its group's largest gives about this error.
    assert 1e-3 < relative_distance(got[0], exact) < 8e-3


@pytest.mark.parametrize("level", [0, 1, 2, 3])
def test_lower_accuracy_levels_round_nothing(tmp_path, level):
    net = layer(normal(2, 64), level=level)
    exact = layer(normal(2, 64), level=1).expected()
    assert_same(in_process.run(workload_of(net, tmp_path), net.feeds), exact)


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize(("bits", "code"), [(4, 0), (4, 255), (8, 0)])
def test_the_largest_sums_do_not_overflow(tmp_path, lanes, bits, code):
    signs = np.float32([[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [1, -1, 1, -1]])
    net = layer(np.tile(signs, 16), bits, code=code)
    got = in_process.run(workload_of(net, tmp_path, host_with(lanes)), net.feeds)
    assert_same(got, layer(np.tile(signs, 16), bits, level=1, code=code).expected())


@pytest.mark.parametrize(("bits", "zeros"), [(4, False), (8, False), (8, True)])
def test_the_unsigned_codes_for_vnni_give_the_same_results(tmp_path, monkeypatch, bits, zeros):
    """Any CPU can check them, with the emulation of that instruction which integer layers have."""
    monkeypatch.setattr(Target, "vnni", make_target().isa.features[:1])
    monkeypatch.setattr(
        CodeProducts, "code_dot", lambda _, value: intrinsics._emulated_dot(dot(*value.args, 4))
    )
    net = layer(normal(3, 80), bits, zeros=zeros)
    workload = workload_of(net, tmp_path)
    assert_same(in_process.run(workload, net.feeds), workload.graph.evaluate(net.feeds).values())


def test_a_row_affects_no_other_and_stays_non_finite(tmp_path):
    clean, data = normal(7, 80), normal(7, 80)
    data[1, 3], data[2, 79], data[3, 40], data[4], data[5, 0] = np.nan, np.inf, -np.inf, 0, 1e30
    net = layer(data)
    workload = workload_of(net, tmp_path)
    (got,), (usual,) = (in_process.run(workload, {"x0": x}) for x in (data, clean))
    np.testing.assert_array_equal(got[[0, 6]], usual[[0, 6]])
    assert not np.isfinite(got[1:4]).any() and not got[4].any() and np.isfinite(got[5]).all()


def test_the_weights_keep_their_bits_and_pack_alike_for_any_rows(tmp_path):
    packed, rng = set(), random.Random(0)
    for rows in (1, 40):
        (node,) = workload_of(layer(normal(rows, 256), columns=64), tmp_path).graph.outputs.values()
        space = Space(node.task, make_target())
        for schedule in (space.fallback, space.sample(rng), space.sample(rng)):
            packed.add(schedule.packed(1, node.inputs[1].value).tobytes())
    assert [len(content) for content in packed] == [256 * 64 // 2]


@pytest.mark.parametrize("bits", [4, 8])
def test_a_tied_table_is_read_exactly_from_the_layers_codes(tmp_path, bits):
    n, size, depth = RuntimeNet(21), 203, 96
    codes = n.rng.integers(256, size=(size, depth * bits // 8), dtype="uint8")
    scales = n.rng.uniform(-1, 1, (size, 3)).astype("float32")
    settings = {"bits": bits, "block_size": 32, "domain": "com.microsoft"}
    rows = n.GatherBlockQuantized(
        codes, n.input(values=[0, 9, 202], dtype="int64"), scales, **settings
    )
    by_block = codes.reshape(size, 3, -1)
    logits = n.MatMulNBits(rows, by_block, scales, K=depth, N=size, accuracy_level=4, **settings)
    workload = workload_of(n.returning(rows, logits), tmp_path)
    got = in_process.run(workload, n.feeds)
    np.testing.assert_array_equal(got[0], n.expected()[0])
    assert_same(got, workload.graph.evaluate(n.feeds).values())
    table, head = (x for x in workload.graph.nodes if hasattr(x.op, "format"))
    assert head.op.format.data_group == 32
    packed = [
        Space(x.task, make_target()).fallback.packed(at, x.inputs[at].value).tobytes()
        for at, x in enumerate((table, head))
    ]
    assert packed[0] == packed[1]


@pytest.mark.usefixtures("arm_linux")
@pytest.mark.parametrize("cpu", ["neoverse-n1", "cortex-a72"])
@pytest.mark.parametrize(("bits", "zeros"), [(4, False), (8, True)])
def test_arm_gives_the_same_results(tmp_path, cpu, bits, zeros):
    net = layer(normal(7, 80), bits, zeros=zeros)
    expected = list(workload_of(net, tmp_path).graph.evaluate(net.feeds).values())
    arm.check(net, tmp_path, cpu, expected)


def test_a_range_of_rows_gives_what_each_size_does(tmp_path):
    data = normal(20, 80)
    net = layer(data)
    (expected,) = workload_of(net, tmp_path).graph.evaluate(net.feeds).values()
    net.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    path, library = net.save(tmp_path / "open.onnx"), tmp_path / "open.so"
    tilewright.compile(path, library, input_shapes="x0:[1..20,80]")
    with tilewright.load(library) as model:
        for rows in (1, 2, 7, 13, 20):
            assert_same(model.run({"x0": data[:rows]}).values(), [expected[:rows]])


def test_verify_allows_the_rounding(tmp_path):
    path = layer(normal(3, 96)).save(tmp_path / "net.onnx")
    assert tilewright.compile(path, tmp_path / "net.so", verify=True).library.exists()


@pytest.mark.parametrize(
    ("name", "bits", "instruction"),
    [
        ("x86-64-v3", 4, "vpmaddubsw"),
        ("x86-64-v4", 8, "vpmaddubsw"),
        ("sapphirerapids", 4, "vpdpbusd"),
        ("neoverse-n1", 4, "sdot"),
        ("aarch64", 4, "mla"),
    ],
)
def test_the_inner_loop_has_the_targets_products_and_spills_nothing(
    tmp_path, name, bits, instruction
):
    target = make_target(name, 2)
    (task,) = workload_of(layer(normal(60, 128), bits, columns=192), tmp_path, target).tasks
    text = assembly(Space(task, target).fallback.kernel(), target.isa)
    loops = [loop for loop in innermost_loops(text) if instruction in " ".join(loop)]
    assert loops and not any("Spill" in line or "Reload" in line for own in loops for line in own)
