"""Weights that come compressed stay so, shared ones are stored once, and no value changes."""

import json
import random
from dataclasses import replace

import h5py
import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import tilewright
from support import in_process
from support.draws import draw_encoded
from support.lite import Lite
from support.nets import Net, assert_same
from tilewright.codegen.llvm.emit import assembly
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.assemble import Assembler
from tilewright.compiler.choose import choose_all
from tilewright.compiler.widened_weights import report_widened_weights
from tilewright.compiler.workload import Workload
from tilewright.errors import InputError
from tilewright.graph.builder import Builder
from tilewright.graph.frontends.load import LoadedModel, load_model
from tilewright.graph.model import Graph
from tilewright.graph.ops.basic import Gather, Input
from tilewright.graph.ops.compressed import Compressed, CompressedGather, Decompress, WeightFormat
from tilewright.graph.ops.layers import Dense
from tilewright.graph.rewrites.compression import with_decoded_weights, with_stored_weights
from tilewright.graph.tensor import TensorType, replaced
from tilewright.search_space.registry import BUILT_IN
from tilewright.search_space.space import Space

MICROSOFT = "com.microsoft"


class RuntimeNet(Net):
    """A net that may use ONNX Runtime's own operators."""

    def proto(self):
        model = super().proto()
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
        return model


def workload_of(net, folder, target=None):
    return Workload.of(load_model(net.save(folder / "net.onnx")), target=make_target(target))


def formats(workload):
    ops = (node.op for node in workload.graph.nodes)
    return [op.format for op in ops if isinstance(op, Compressed | CompressedGather)]


def stored_bytes(workload):
    target = workload.backend.target
    chosen = {task: choice.built for task, choice in choose_all(None, workload, target).items()}
    return sum(array.nbytes for array in Assembler(workload, target).program(chosen).weights)


def check(net, folder, storages, expected=None):
    """Checks a net's results and formats, and that its weights take no more than in the file."""
    workload = workload_of(net, folder)
    assert [own.storage for own in formats(workload)] == storages
    assert_same(in_process.run(workload, net.feeds), expected or net.expected())
    assert stored_bytes(workload) < 1.1 * (folder / "net.onnx").stat().st_size
    return workload


def codes(net, dtype, *shape):
    limits = ml_dtypes.iinfo(dtype := np.dtype(dtype))
    return net.rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(net, *shape):
    return np.asarray(net.rng.uniform(0.01, 0.02, shape), np.float32)


@pytest.mark.parametrize(
    ("dtype", "grid", "attributes", "has_zeros", "block"),
    [
        ("int8", (), {}, False, (70, 45)),
        ("uint8", (45,), {"axis": 1}, True, (70, 1)),
        ("int8", (70,), {"axis": 0}, False, (1, 45)),
        ("int4", (3, 45), {"axis": 0, "block_size": 32}, False, (32, 1)),
        ("uint4", (70, 2), {"axis": 1, "block_size": 32}, True, (1, 32)),
    ],
)
def test_dequantised_weights_keep_their_blocks(tmp_path, dtype, grid, attributes, has_zeros, block):
    n = Net(21)
    zeros = [codes(n, dtype, *grid)] * has_zeros
    w = n.DequantizeLinear(codes(n, dtype, 70, 45), scales(n, *grid), *zeros, **attributes)
    workload = check(n.returning(n.MatMul(n.input(3, 70), w)), tmp_path, [dtype.lstrip("u")])
    assert formats(workload)[0].block == block
    (task,) = workload.tasks
    assert BUILT_IN.read_task(task.key) == task


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_convolutions_stay_compressed_through_batch_norm(tmp_path, dtype):
    n = Net(21)

    def weights(*shape):
        if dtype == "int8":
            return n.DequantizeLinear(codes(n, dtype, *shape), scales(n, shape[0]), axis=0)
        return n.Cast(n.weights(*shape).astype(dtype), to=TensorProto.FLOAT)

    x = n.Conv(n.input(1, 16, 8, 8), weights(48, 16, 3, 3), pads=[1] * 4)
    x = n.BatchNormalization(x, *(scales(n, 48) for _ in range(4)))
    x = n.Conv(x, weights(48, 1, 5, 5), group=48)
    x = n.ConvTranspose(x, weights(48, 12, 3, 3), group=2, strides=[2, 2])
    x = n.Gemm(n.Flatten(x), weights(3, 24 * 81), transB=1, alpha=0.5)
    check(n.returning(x), tmp_path, [dtype] * 4)


def test_weights_that_are_decoded_step_by_step_stay_compressed(tmp_path):
    n = Net()
    w = n.Sub(n.Cast(codes(n, "uint8", 40, 64), to=TensorProto.FLOAT), 117.0)
    w = n.Mul(n.Cast(scales(n, 40, 1).astype("float16"), to=TensorProto.FLOAT), w)
    check(n.returning(n.MatMul(n.input(2, 64), n.Transpose(w))), tmp_path, ["int8"])


def test_a_large_constant_that_is_added_stays_compressed(tmp_path):
    n = Net()
    w, positions = (n.Cast(n.weights(rows, 70).astype("float16"), to=1) for rows in (32, 240))
    y = n.Add(n.MatMul(n.input(1, 240, 32), w), positions)
    check(n.returning(y), tmp_path, ["float16"] * 2)


def test_a_model_in_bfloat16_rounds_at_its_casts(tmp_path):
    n = Net()
    w, x = n.weights(64, 32).astype("bfloat16"), n.input(2, 64)
    y = n.Cast(n.MatMul(n.Cast(x, to=TensorProto.BFLOAT16), w), to=TensorProto.FLOAT)
    rounded = n.feeds[x].astype("bfloat16").astype("float32")
    check(n.returning(y), tmp_path, ["bfloat16"], [rounded @ w.astype("float32")])


def test_a_cast_to_bfloat16_rounds_ties_to_even_and_keeps_nan(tmp_path):
    n = Net()
    bits = np.uint32([0x3F808000, 0x3F818000, 0xBF808001, 0x7F7FFFFF, 0x7FFFFFFF, 0xFF800000])
    x = n.input(values=bits.view("float32"))
    n.returning(n.Cast(n.Cast(x, to=TensorProto.BFLOAT16), to=TensorProto.FLOAT))
    (got,) = in_process.outputs(n.save(tmp_path / "net.onnx"), n.feeds)
    np.testing.assert_array_equal(got, n.expected(onnx_reference=True)[0])


def n_bits(bits=4, zeros=None, dtype="float32", more=(), **attributes):
    """A MatMulNBits whose depth ends in a partial block."""
    n, depth, columns, blocks = RuntimeNet(21), 80, 40, 3
    given = {
        None: "",
        "packed": codes(n, "uint8", columns, -(-blocks * bits // 8)),
        "float": n.rng.uniform(6, 9, (columns, blocks)).astype(dtype),
    }[zeros]
    operands = codes(n, "uint8", columns, blocks, 4 * bits), scales(n, columns, 3).astype(dtype)
    settings = {"K": depth, "N": columns, "bits": bits, "block_size": 32, **attributes}
    x = n.input(1, 2, depth, dtype=dtype)
    return n.returning(n.MatMulNBits(x, *operands, given, *more, domain=MICROSOFT, **settings))


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, "packed")])
def test_matmul_n_bits(tmp_path, bits, zeros):
    net = n_bits(bits, zeros, more=("", np.arange(40, dtype="float32")))
    check(net, tmp_path, [f"int{bits}"])


def test_matmul_n_bits_in_float16(tmp_path):
    net = n_bits(dtype="float16")
    (got,), (want,) = in_process.run(workload_of(net, tmp_path), net.feeds), net.expected()
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got, want, atol=2e-3 * np.abs(want).max())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"N": 41}, r"its weights have the shape \[40, 3, 16\]"),
        ({"block_size": 0}, "block_size of 0"),
        ({"accuracy_level": 5}, "accuracy_level=5"),
        ({"weight_prepacked": 1}, "weight_prepacked=1"),
        ({"more": (np.arange(80, dtype="int32") % 3,)}, "g_idx that reorders"),
    ],
)
def test_what_matmul_n_bits_cannot_do_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        workload_of(n_bits(**settings), tmp_path)


@pytest.mark.parametrize(
    ("dtype", "has_zeros"), [("int4", True), ("uint8", False), ("uint8", True)]
)
def test_gather_block_quantized(tmp_path, dtype, has_zeros):
    n, packed = RuntimeNet(21), dtype == "uint8"
    table = codes(n, dtype, 50, 48 if packed else 96)
    zeros = [codes(n, dtype, 50, 2 if packed else 3)] * has_zeros
    indices = n.input(values=[[0, 49, -1], [7, 50, -51]], dtype="int64")
    y = n.GatherBlockQuantized(
        table, indices, scales(n, 50, 3), *zeros, block_size=32, domain=MICROSOFT
    )
    check(n.returning(y), tmp_path, ["int4"])


@pytest.mark.parametrize("seed", range(8))
def test_drawn_tables_are_decoded_to_the_bit(seed):
    rng, g, tied = random.Random(seed), Builder("table"), seed % 2
    size, length = rng.choice([301, 320]), rng.choice([57, 64, 70])
    table = draw_encoded(rng, Gather(0), (size, length))
    indices = g.apply(Input(TensorType((4,), "int32")))
    outputs = {"rows": g.gather(table, indices, 0)}
    if tied:
        outputs["logits"] = g.apply(Dense(), outputs["rows"], g.transpose(table, (1, 0)))
    workload = Workload.of(LoadedModel("table", "", Graph({"i": indices}, outputs)))
    assert len(formats(workload)) == 1 + tied
    picked = np.int32([0, -1, size - 9, 17])
    np.testing.assert_array_equal(in_process.run(workload, {"i": picked})[0], table.value[picked])


@pytest.mark.parametrize("form", ["transposed", "written twice", "float16", "int8"])
def test_tied_embeddings_are_stored_once(tmp_path, form):
    n = Net(21)
    values = n.weights(301, 64)
    if form == "int8":
        table = n.DequantizeLinear(codes(n, "int8", 301, 64), scales(n, 301), axis=0)
    else:
        table = n.Cast(values.astype(form if form == "float16" else "float32"), to=1)
    x = n.Tanh(n.Gather(table, n.input(values=[[3, 300, -2]], dtype="int64")))
    logits = n.MatMul(x, values.T.copy() if form == "written twice" else n.Transpose(table))
    storage = form if form in ("float16", "int8") else "float32"
    workload = check(n.returning(n.Mul(logits, 0.125)), tmp_path, [storage] * 2)
    assert stored_bytes(workload) < 1.1 * values.astype(storage).nbytes


def test_layers_with_the_same_weights_store_them_once(tmp_path):
    n = Net()
    matrix, kernel = n.Identity(n.weights(130, 128)), n.Identity(n.weights(48, 48, 3, 3))
    one = n.Relu(n.Gemm(n.input(1, 128), matrix, transB=1))
    many = n.Mul(n.Gemm(n.input(40, 128), matrix, transB=1), n.weights(130))
    images = [n.Conv(n.input(1, 48, size, size), kernel) for size in (3, 18)]
    workload = check(n.returning(one, many, *images), tmp_path, ["float32"] * 4)
    names = {Space(task, make_target()).fallback.template.name for task in workload.tasks}
    assert names == {"dense.compressed", "conv.compressed", "conv.winograd_compressed"}


def stored_as(net, storage, *shape, axis=0):
    """Weights that a file has in some storage. Int4 has blocks of 32 along the axis."""
    if storage == "int4":
        grid = replaced(shape, axis, -(-shape[axis] // 32))
        operands = codes(net, storage, *shape), scales(net, *grid)
        return net.DequantizeLinear(*operands, axis=axis, block_size=32)
    if storage == "int8":
        return net.DequantizeLinear(
            codes(net, storage, *shape), scales(net, shape[axis]), axis=axis
        )
    return net.Cast(net.weights(*shape).astype(storage), to=TensorProto.FLOAT)


@pytest.mark.parametrize(
    ("storage", "weights", "data"),
    [
        ("int4", (45, 70), (70, 5)),
        ("float16", (45, 70), (70,)),
        ("int8", (3, 9, 70), (2, 1, 70, 4)),
    ],
)
def test_weights_on_the_left_stay_compressed(tmp_path, storage, weights, data):
    n = Net(21)
    w = stored_as(n, storage, *weights, axis=1)
    check(n.returning(n.Relu(n.MatMul(w, n.input(*data)))), tmp_path, [storage])


@pytest.mark.parametrize("channels", [40, 71])
def test_blocks_that_do_not_divide_the_channels_start_anew_with_each_tap(tmp_path, channels):
    n = Net(21)
    y = n.Conv(n.input(1, channels, 5, 5), stored_as(n, "int4", 24, channels, 3, 3, axis=1))
    workload = check(n.returning(y), tmp_path, ["int4"])
    assert formats(workload) == [WeightFormat("int4", (32, 1), period=channels)]
    (task,) = workload.tasks
    assert BUILT_IN.read_task(task.key) == task


@pytest.mark.parametrize(
    ("storage", "form"),
    [("float32", "gemm"), ("float32", "left"), ("int4", "gemm"), ("int8", "left")],
)
def test_a_matrix_and_its_transpose_are_stored_once(tmp_path, storage, form):
    n = Net(21)
    w = stored_as(n, storage, 131, 141)
    other = n.Gemm(n.input(3, 141), w, transB=1) if form == "gemm" else n.MatMul(w, n.input(141, 3))
    workload = check(n.returning(n.Relu(other), n.MatMul(n.input(1, 131), w)), tmp_path, [storage])
    (packed,) = (task for task in workload.tasks if isinstance(task.op, Compressed))
    assert packed.operands[0].shape == (1, 131)  # the layer with fewer rows


@pytest.mark.parametrize("seed", range(6))
def test_drawn_matrices_are_decompressed_to_the_bit(seed):
    rng, g = random.Random(seed), Builder("matrix")
    matrix = draw_encoded(rng, Dense(), (rng.choice([129, 160]), rng.choice([131, 144])))
    identity = np.eye(matrix.shape[1])
    x = g.apply(Input(TensorType((1, matrix.shape[0]), "float32")))
    rows = g.apply(Input(TensorType(identity.shape, "float32")))
    outputs = {
        "transpose": g.apply(Dense(), rows, g.transpose(matrix, (1, 0))),
        "product": g.apply(Dense(), x, matrix),
    }
    model, host = LoadedModel("matrix", "", Graph({"x": x, "rows": rows}, outputs)), make_target()
    target = replace(host, isa=replace(host.isa, lanes=[4, 8, 16][seed % 3]))
    workload = Workload.of(model, target=target)
    assert any(isinstance(node.op, Decompress) for node in workload.graph.nodes)
    got, _ = in_process.run(workload, {"x": np.ones(x.shape), "rows": identity})
    np.testing.assert_array_equal(got, matrix.value.T)


@pytest.mark.parametrize("storage", ["float32", "float16", "int8"])
def test_scalar_factors_leave_weights_compressed_and_shared(tmp_path, storage):
    n = Net(21)
    table = stored_as(n, storage, 301, 64)
    x = n.Gather(n.Mul(3.0, table), n.input(values=[3, 300], dtype="int64"))
    logits = n.MatMul(x, n.Div(n.Transpose(n.Mul(table, 0.3)), -7.0))
    check(n.returning(logits), tmp_path, [storage] * 2)


def test_a_factor_that_keeps_a_sum_finite_stays_in_the_weights(tmp_path):
    n = Net()
    w = n.Mul(stored_as(n, "float16", 64, 32), 1e-30)
    n.returning(n.MatMul(n.input(values=np.full((1, 64), 3e38, np.float32)), w))
    workload = workload_of(n, tmp_path)
    assert not formats(workload)
    assert_same(in_process.run(workload, n.feeds), n.expected())


@pytest.mark.parametrize(("scale", "storage"), [(0.01, "int8"), (3e-7, "int8"), (520, "float16")])
def test_weights_with_float16_scales_are_rounded_as_the_model_says(tmp_path, scale, storage):
    n = Net(21)
    values, steps = codes(n, "int8", 64, 40), (scale * n.rng.uniform(1, 2, 40)).astype("float16")
    w = n.Cast(n.DequantizeLinear(values, steps, axis=1), to=TensorProto.FLOAT)
    n.returning(n.MatMul(n.input(values=np.eye(64, dtype="float32")), w))
    with np.errstate(all="ignore"):
        want = np.eye(64) @ (values * steps.astype("float32")).astype("float16")
        workload = workload_of(n, tmp_path)
    assert [own.storage for own in formats(workload)] == [storage]
    np.testing.assert_array_equal(in_process.run(workload, n.feeds)[0], want)
    (task,) = workload.tasks
    assert BUILT_IN.read_task(task.key) == task


def test_an_infinite_weight_that_is_not_folded_reaches_only_its_outputs(tmp_path):
    n = Net(21)
    w = n.DequantizeLinear(np.ones((1, 1, 2), "int8"), np.float32([np.inf, 1]), axis=2)
    n.returning(n.ConvTranspose(n.input(values=np.ones((1, 1, 4), "float32")), w))
    (got,) = in_process.outputs(n.save(tmp_path / "net.onnx"), n.feeds, opt_level=0)
    assert got.ravel().tolist() == [np.inf] * 4 + [1]


def notices_of(net, folder, caplog, target="x86-64-v3", level=3):
    wanted = make_target(target)
    workload = Workload.of(load_model(net.save(folder / "net.onnx")), level, wanted)
    caplog.clear()
    report_widened_weights(workload, choose_all(None, workload, wanted))
    return caplog.messages


def test_compile_gives_one_notice_of_the_weights_that_grow(tmp_path, caplog):
    n = Net(21)
    x, shape = n.input(1, 256), (256, 256)
    summed = n.Add(stored_as(n, "float16", *shape), n.weights(*shape))
    each_scaled = n.DequantizeLinear(codes(n, "int8", *shape), scales(n, *shape), block_size=1)
    x = n.MatMul(x, stored_as(n, "int8", *shape))
    x = n.MatMul(x, n.weights(*shape))
    first = n.MatMul(x, summed)
    x = n.MatMul(n.Mul(first, 0.5), each_scaled)
    picked = n.Gather(stored_as(n, "float16", *shape), n.input(values=[1], dtype="int64"), axis=1)
    tilewright.compile(n.returning(x, picked).save(tmp_path / "net.onnx"), tmp_path / "net.so")
    (notice,) = (text for text in caplog.messages if "compressed weights" in text)
    _, summed, blocks, gathered = notice.splitlines()
    assert summed.startswith(f"  - '{first}': float32, since the model does more")
    assert blocks.startswith(f"  - '{x}': float32, since their blocks")
    assert "first axis" in gathered


@pytest.mark.parametrize(
    ("dtype", "target", "reason"),
    [
        ("int8", "aarch64", "16 bits, since this CPU has no dot products"),
        ("int8", "x86-64-v3", None),
        ("int8", "znver5", None),
        ("int4", "znver5", "8 bits, since integer layers cannot"),
    ],
)
def test_integer_layers_say_when_their_weights_grow(tmp_path, caplog, dtype, target, reason):
    n, grid = Net(21), (np.float32(0.03), np.uint8(120))
    x = n.DequantizeLinear(n.QuantizeLinear(n.input(1, 256), *grid), *grid)
    n.returning(n.MatMul(x, n.DequantizeLinear(codes(n, dtype, 256, 256), scales(n))))
    found = notices_of(n, tmp_path, caplog, target)
    assert [reason in text for text in found] == [True] if reason else not found


def test_integer_layers_store_bytes_on_x86_without_vnni(tmp_path):
    n = Net(21)
    n.returning(
        n.MatMulInteger(
            n.input(values=codes(n, "uint8", 3, 131), dtype="uint8"), codes(n, "int8", 131, 192)
        )
    )
    workload = workload_of(n, tmp_path, "x86-64-v2")
    assert stored_bytes(workload) < 1.2 * 131 * 192


def test_level_0_says_that_it_unpacks_weights(tmp_path, caplog):
    n = Net(21)
    n.returning(n.MatMul(n.input(1, 256), stored_as(n, "int4", 256, 256)))
    (notice,) = notices_of(n, tmp_path, caplog, level=0)
    assert "-O 0 unpacks" in notice


def test_float32_weights_stay_so_even_if_fewer_bits_would_hold_them(tmp_path):
    n = Net()
    n.returning(n.MatMul(n.input(1, 256), np.ones((256, 256), np.float32)))
    assert not formats(workload_of(n, tmp_path))


def test_merged_layers_stay_compressed(tmp_path):
    n = Net()
    x = n.input(2, 64)
    n.returning(*(n.MatMul(x, n.Cast(n.weights(64, 24).astype("float16"), to=1)) for _ in "qk"))
    _, merged = workload_of(n, tmp_path).candidate_graphs
    assert [own.storage for own in formats(merged)] == ["float16"]
    assert_same(in_process.run(merged, n.feeds), n.expected())


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_tflite_weights_stay_compressed_through_dequantize(tmp_path, dtype):
    m = Lite()
    stored = m.weights(40, 64, dtype=dtype)
    m.returning(m.FULLY_CONNECTED(m.input(2, 64), m.DEQUANTIZE(stored, dtype="float32")))
    workload = Workload.of(load_model(m.save(tmp_path / "m.tflite")))
    assert [own.storage for own in formats(workload)] == [dtype]
    m.check(tmp_path, levels=(3,))


def test_keras_float16_weights_stay_compressed(tmp_path):
    kernel, x = Net().weights(64, 32).astype("float16"), Net(seed=1).weights(2, 64)
    dense = {"name": "dense", "units": 32, "use_bias": False, "batch_input_shape": x.shape}
    layers = [{"class_name": "Dense", "config": dense}]
    config = {"class_name": "Sequential", "config": {"name": "model", "layers": layers}}
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.attrs.update(keras_version="2.15.0", model_config=json.dumps(config))
        file["model_weights/dense/kernel"] = kernel
        file["model_weights"].attrs["layer_names"] = ["dense"]
        file["model_weights/dense"].attrs["weight_names"] = ["kernel"]
    workload = Workload.of(load_model(tmp_path / "model.h5"))
    assert [own.storage for own in formats(workload)] == ["float16"]
    assert_same(in_process.run(workload, {"dense_input": x}), [x @ kernel.astype("float32")])


@pytest.mark.parametrize("target", ["cuda:sm_90", "cortex-m4"])
def test_other_targets_get_float32_weights(tmp_path, target):
    net = n_bits()
    workload = workload_of(net, tmp_path, target)
    assert [task.op for task in workload.tasks] == [Dense()]
    assert_same(workload.graph.evaluate(net.feeds).values(), net.expected())


@pytest.mark.parametrize(
    ("target", "instruction", "features"),
    [("x86-64-v2", "pslld", ()), ("x86-64-v4", "vcvtph2ps", ("f16c",)), ("aarch64", "fcvtl", ())],
)
def test_float16_is_converted_by_what_the_target_has(tmp_path, target, instruction, features):
    n = Net()
    n.returning(n.MatMul(n.input(1, 64), n.Cast(n.weights(64, 32).astype("float16"), to=1)))
    (task,), wanted = workload_of(n, tmp_path, target).tasks, make_target(target)
    kernel = Space(task, wanted).fallback.kernel()
    text = assembly(kernel, wanted.isa)
    assert instruction in text and "hfsf" not in text and kernel.features == features


def dense_node(folder, weights):
    n = Net()
    n.returning(n.Relu(n.Add(n.MatMul(n.Transpose(n.input(70, 3)), weights), n.input(3, 20))))
    return n.feeds, workload_of(n, folder).graph


@pytest.mark.parametrize(("storage", "error"), [("float16", 2.0**-11), ("int8", 1 / 254)])
def test_weights_can_be_rounded_to_a_storage_and_decoded_again(tmp_path, storage, error):
    weights = Net().weights(70, 20)
    weights[:32, 0] = 0
    feeds, graph = dense_node(tmp_path, weights)
    (node,) = graph.outputs.values()
    rounded = with_stored_weights(node, storage)
    plain = with_decoded_weights(rounded)
    assert rounded.op.format.storage == storage and plain.task == node.task
    assert 0 < np.abs(plain.inputs[1].value - weights).max() <= error * np.abs(weights).max()
    results = [replace(graph, outputs={"y": y}).evaluate(feeds)["y"] for y in (rounded, plain)]
    np.testing.assert_array_equal(*results)
    cycles = [
        Space(x.task, make_target()).fallback.template.estimated_cycles() for x in (rounded, node)
    ]
    assert 0 < cycles[0] < cycles[1]


@pytest.mark.parametrize(("storage", "value"), [("float16", 7e4), ("int8", np.inf)])
def test_weights_that_a_storage_cannot_hold_are_not_rounded(tmp_path, storage, value):
    weights = Net().weights(70, 20)
    weights[5, 5] = value
    (node,) = dense_node(tmp_path, weights)[1].outputs.values()
    assert with_stored_weights(node, storage) is None
