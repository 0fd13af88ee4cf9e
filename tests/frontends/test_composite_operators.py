"""Functions, indexing, resizing, normalisations, recurrent layers and float16."""

import itertools
import math

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilewright
from support.cases.instruction_sets import RUNNABLE, check
from support.nets import Net, assert_same
from tilewright.codegen.ir import Type
from tilewright.codegen.llvm.instructions import literal
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.assemble import Assembler
from tilewright.compiler.workload import Workload
from tilewright.errors import InputError
from tilewright.graph.frontends.load import load_model
from tilewright.graph.ops.rowwise import Rowwise
from tilewright.measure.evaluate.model import TimingProgram
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.requests import ProfileModels

ints = np.int64


@pytest.mark.parametrize("target", RUNNABLE)
def test_functions_and_activations(target, tmp_path):
    n = Net(opset=22)
    x, row = n.input(3, 37), n.input(37)
    names = ["Log", "Erf", "Floor", "Ceil", "Round", "Sign", "Reciprocal", "IsNaN", "IsInf"]
    names += ["Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh"]
    names += ["Atanh", "Elu", "Selu", "Celu", "Gelu", "Mish", "Softplus", "Softsign", "Shrink"]
    outputs = [getattr(n, name)(x) for name in names]
    outputs += [n.Pow(x, power) for power in (2.0, 3.0, 0.5, -1.0, 0.0, 1.5, row)]
    outputs += [n.Mod(x, row, fmod=1), n.Gelu(x, approximate="tanh"), n.Mean(x, row, x)]
    outputs += [n.Sin(n.MatMul(x, n.weights(37, 20))), n.Erf(n.MatMul(x, n.weights(37, 20)))]
    check(n.returning(*outputs), tmp_path, target=target)


@pytest.mark.parametrize("target", RUNNABLE)
def test_series_are_accurate_over_all_floats(target, tmp_path):
    sizes = np.concatenate([np.geomspace(1e-44, 3e38, 9000), np.linspace(0, 6, 4000)])
    n = Net(opset=29)
    x = n.input(values=np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]))
    n.returning(n.Log(x), n.Erf(x), n.Elu(x), n.Softplus(x), n.Expm1(x), n.Log1p(x))
    wide = n.feeds[x].astype(np.float64)
    with np.errstate(all="ignore"):
        exact = [np.log(wide), np.vectorize(math.erf)(wide)]
        exact += [np.where(wide < 0, np.expm1(wide), wide), np.logaddexp(wide, 0)]
        exact = [x.astype(np.float32) for x in (*exact, np.expm1(wide), np.log1p(wide))]
    for got, want in zip(n.compiled(tmp_path, target=target), exact, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize("target", RUNNABLE)
def test_every_float16_is_cast_exactly(target, tmp_path):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = np.append(wide[:-1] / 2 + wide[1:] / 2, np.float32([65520, 1e30, 1e-30]))
        near = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        n = Net()
        widened = n.Cast(n.input(values=halves, dtype="float16"), to=TensorProto.FLOAT)
        n.returning(widened, n.Cast(n.input(values=near), to=TensorProto.FLOAT16))
        results = n.compiled(tmp_path, target=target)
        for got, want in zip(results, (wide, near.astype(np.float16)), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
            np.testing.assert_array_equal(*(np.signbit(x[want == 0]) for x in (got, want)))


def test_a_float16_model_rounds_only_at_its_outputs_and_casts(tmp_path):
    n = Net(opset=20)
    x, w = n.input(5, 40, dtype="float16"), n.weights(40, 24).astype(np.float16)
    y = n.Sub(n.Add(n.MatMul(x, w), np.float16(2048)), np.float16(2048))
    n.returning(
        y,
        n.Cast(n.Add(x, np.float16(2048)), to=TensorProto.FLOAT),
        n.IsInf(n.Mul(n.Add(x, np.float16(99)), np.float16(999))),
    )
    product, rounded, overflowed = n.compiled(tmp_path, verify=True)
    assert product.dtype == np.float16
    assert overflowed.all()
    np.testing.assert_allclose(product, n.feeds[x].astype(float) @ w, atol=2e-3, rtol=1e-3)
    np.testing.assert_array_equal(rounded, n.feeds[x] + np.float16(2048))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_logic_and_reductions(dtype, tmp_path):
    n = Net(opset=18)
    x = n.input(values=n.rng.integers(-99, 99, (3, 21)), dtype=dtype)
    y = n.input(values=n.rng.choice([-7, -2, 1, 3, 5], 21), dtype=dtype)
    outputs = [op(x, y) for op in (n.BitwiseAnd, n.BitwiseOr, n.BitwiseXor, n.Mod, n.Less)]
    outputs += [n.BitwiseNot(x), n.Sign(x), n.Mod(x, y, fmod=1), n.ReduceMin(x), n.ArgMax(x)]
    if dtype.startswith("u"):
        counts = n.input(values=np.arange(21) * 4, dtype=dtype)
        outputs += [n.BitShift(x, counts, direction=way) for way in ("LEFT", "RIGHT")]
    check(n.returning(*outputs), tmp_path, onnx_reference=True)


def test_indexing(tmp_path):
    n = Net(opset=18)
    x = n.input(4, 5, 37)
    image = n.Conv(n.input(1, 3, 9, 8), n.weights(20, 3, 3, 3))
    ids = n.input(values=[[3, -4, 0], [-1, 1, 1]], dtype="int32")
    outputs = [n.Gather(x, ids, axis=axis) for axis in (0, 1, -1)]
    outputs += [n.Gather(image, ids, axis=axis) for axis in (1, 2, 3)]
    outputs += [n.Gather(n.weights(4, 33), ids), n.Gather(x, ints(-1), axis=1)]
    for start, end, step in [
        (1, -1, 1),
        (-1, -99, -1),
        (-99, -999, -1),
        (2**62, 0, -2),
        (0, 99, 3),
    ]:
        bounds = [ints([start] * 2), ints([end] * 2), ints([1, -1]), ints([step] * 2)]
        outputs += [n.Slice(x, *bounds), n.Relu(n.Slice(image, *bounds))]
    outputs += [*n.Split(x, axis=2, num_outputs=3, count=3)]
    outputs += n.Split(image, ints([1, 16, 3]), axis=1, count=3)
    outputs += [n.Expand(n.input(5, 1), ints([2, 1, 19])), n.Tile(x, ints([2, 1, 3]))]
    outputs += [n.Pad(image, ints([0, 0, 2, 3, 0, 1, 4, 0]), mode=m) for m in ("reflect", "edge")]
    outputs += [n.DepthToSpace(image, blocksize=2, mode=mode) for mode in ("DCR", "CRD")]
    outputs += [n.SpaceToDepth(n.input(2, 3, 6, 9), blocksize=3), n.Trilu(x, ints(2), upper=0)]
    picks = n.input(values=n.rng.integers(-4, 4, (3, 5, 2)), dtype="int64")
    outputs += [n.GatherElements(x, picks, axis=2), n.GatherND(x, picks)]
    outputs += [n.CumSum(x, ints(2), exclusive=e, reverse=r) for e in (0, 1) for r in (0, 1)]
    outputs += [n.ArgMin(n.Round(x), axis=2, select_last_index=last) for last in (0, 1)]
    check(n.returning(*outputs), tmp_path)


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize("index", [5, -6, 2**32, 2**63 - 1, -(2**63)])
@pytest.mark.quick_sample(4)
def test_an_index_out_of_range_is_an_error_and_the_next_run_is_right(op, index, tmp_path):
    n = Net()
    ids = n.input(values=[[4, -5]], dtype="int64")
    n.returning(getattr(n, op)(n.input(5, 5), ids))
    library = tilewright.compile(
        n.save(tmp_path / "n.onnx"), tmp_path / "n.so", verify=True
    ).library
    with tilewright.load(library) as model:
        with pytest.raises(InputError, match="lies outside"):
            model.run({**n.feeds, ids: ints([[0, index]])})
        np.testing.assert_array_equal(*model.run(n.feeds).values(), *n.expected())


def test_a_model_with_indices_and_library_calls_runs_on_sample_inputs(cli, tmp_path):
    n = Net()
    n.returning(n.Sin(n.Gather(n.weights(2, 32), n.input(values=[0, 1, 1], dtype="int64"))))
    n.compiled(tmp_path, verify=True)
    assert cli("run", tmp_path / "net.so", "--print-time").code == 0
    target = make_target()
    program = Assembler(Workload.of(load_model(tmp_path / "net.onnx"), 0), target).without_weights(
        {}
    )
    with LocalRunner(target, timeout=10) as runner:
        (seconds,) = runner.call(ProfileModels([TimingProgram.of(program)], 0, 1))
    assert len(seconds) == 2


def test_an_if_on_shapes_takes_its_branch(tmp_path):
    def branch(op):
        node, result = helper.make_node(op, ["y"], [op]), helper.make_empty_tensor_value_info(op)
        return helper.make_graph([node], op, [], [result])

    n = Net()
    y = n.Relu(n.input(3, 4), output="y")
    sized = n.Equal(n.Size(n.input(5)), ints(5))
    branches = {"then_branch": branch("Neg"), "else_branch": branch("Exp")}
    check(n.returning(n.If(sized, **branches), n.If(n.Not(sized), **branches), y), tmp_path)


ORIGINS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
FILTERS = [
    {"nearest_mode": m} for m in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
]
FILTERS += [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "linear", "antialias": 1}]
FILTERS += [{"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1}]


@pytest.mark.parametrize("how", FILTERS, ids=lambda how: "-".join(map(str, how.values())))
@pytest.mark.quick_sample(3)
def test_resize(how, tmp_path):
    n = Net(opset=19)
    outputs = []
    for origin, _ in itertools.product(ORIGINS, range(3)):
        flags = {"coordinate_transformation_mode": origin, **how}
        x = n.input(1, 2, *n.rng.integers(2, 15, 2).tolist())
        outputs.append(n.Resize(x, "", "", ints([1, 2, *n.rng.integers(1, 30, 2)]), **flags))
        scales = np.float32([1, 1, *n.rng.choice([0.6, 0.7, 1, 1.1, 1.5, 2, 3], 2)])
        outputs.append(n.Resize(x, "", scales, **flags))
    n.returning(*outputs).check(tmp_path, levels=[3])


@pytest.mark.parametrize("opset", [7, 9, 10])
def test_resize_in_old_opsets(opset, tmp_path):
    n = Net(opset=opset)
    x, outputs = n.input(1, 2, 5, 7), []
    for mode in ("nearest", "linear"):
        scales = np.float32([1, 1, 2.5, 0.6 if opset == 10 else 3])
        if opset == 7:
            outputs.append(n.Upsample(x, mode=mode, scales=scales.tolist()))
        else:
            outputs.append((n.Resize if opset == 10 else n.Upsample)(x, scales, mode=mode))
    check(n.returning(*outputs), tmp_path)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.quick_sample(1)
def test_normalisations(target, tmp_path):
    n = Net(opset=21)
    x, outputs = n.Add(n.input(2, 6, 5, 70), 30.0), []
    outputs += n.LayerNormalization(x, n.weights(70), n.weights(70), count=3)
    outputs += [
        n.LayerNormalization(x, n.weights(70)),
        n.LayerNormalization(x, n.weights(5, 70), axis=2),
    ]
    outputs += [n.InstanceNormalization(x, n.weights(6), n.weights(6)), n.LRN(x, size=3, alpha=0.1)]
    outputs += [n.LogSoftmax(x), n.LogSoftmax(x, axis=1), n.Hardmax(x), n.LpNormalization(x, p=1)]
    outputs += [n.Softmax(n.input(300, length)) for length in (1, 2, 16, 33, 64)]
    outputs += [op(x, ints([1])) for op in (n.ReduceL2, n.ReduceLogSumExp, n.ReduceProd)]
    check(n.returning(*outputs), tmp_path, target=target)


def test_softmax_and_layer_norm_are_one_kernel_however_they_are_spelt(tmp_path):
    n = Net()
    x = n.input(2, 9, 50)
    centred = n.Sub(x, n.ReduceMean(x, axes=[-1]))
    spread = n.Sqrt(n.Add(n.ReduceMean(n.Pow(centred, 2.0), axes=[-1]), 1e-5))
    spelt = n.Add(n.Mul(n.Div(centred, spread), n.weights(50)), n.weights(50))
    whole = n.LayerNormalization(spelt, n.weights(50), n.weights(50))
    soft = n.Softmax(whole)
    check(n.returning(spelt, whole, soft, n.LogSoftmax(soft)), tmp_path)
    graph = Workload.of(load_model(tmp_path / "net.onnx")).graph
    assert [type(node.op) for node in graph.nodes if node.inputs] == [Rowwise] * 4


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.quick_sample(3)
def test_recurrent_layers(op, gates, direction, tmp_path):
    n, ways, lstm = Net(), 1 + (direction == "bidirectional"), op == "LSTM"
    x, flags = n.input(5, 3, 7), {"direction": direction, "hidden_size": 9, "count": 2 + lstm}
    weights = [4 * n.weights(ways, gates * 9, depth) for depth in (7, 9)]
    outputs = getattr(n, op)(x, *weights, **flags)
    more = [4 * n.weights(ways, gates * 18), n.input(values=[5, 0, 3], dtype="int32")]
    more += [n.input(ways, 3, 9)] + ([n.input(ways, 3, 9), 3 * n.weights(ways, 27)] if lstm else [])
    flags |= {"linear_before_reset": 1} if op == "GRU" else {}
    functions = {"RNN": ["Relu"], "GRU": ["Sigmoid", "Softsign"]}.get(
        op, ["Sigmoid", "Relu", "Tanh"]
    )
    outputs += getattr(n, op)(x, *weights, *more, clip=0.9, activations=functions * ways, **flags)
    check(n.returning(*outputs), tmp_path)


def test_means_are_exact_where_plain_sums_are_not(tmp_path):
    n = Net(opset=18)
    flat = n.LayerNormalization(
        n.input(values=np.full((2, 768), 3.3)), np.ones(768, np.float32), epsilon=1e-12
    )
    nothing = n.Slice(n.Shape(flat), ints([0]), ints([0]))
    n.returning(
        flat, n.ReduceMean(n.input(values=[2**30] * 4, dtype="int32")), n.ReduceProd(nothing)
    )
    for level in (0, 3):
        zeros, mean, product = n.compiled(tmp_path, opt_level=level)
        assert np.abs(zeros).max() < 1e-5
        assert (mean.tolist(), product.tolist()) == ([2**30], [1])


ONES = np.ones(2, np.float32)
REFUSALS = [
    (9, lambda n: n.BatchNormalization(n.input(2, 2), *[ONES] * 4, count=5)[0], "of training"),
    (
        18,
        lambda n: n.GroupNormalization(n.input(1, 2), ONES, ONES, num_groups=2),
        "before opset 21",
    ),
    (17, lambda n: n.Pow(ints([2, 2]), ints([1, -2, 1])), "cannot be broadcast"),
    (7, lambda n: n.Pad(n.input(2, dtype="int64"), pads=[1, 1], value=math.inf), "does not fit"),
    (7, lambda n: n.Clip(n.input(2, dtype="uint8"), min=-1.0), "does not fit"),
    (17, lambda n: n.Not(np.complex64(1)), "complex64 data"),
    (17, lambda n: n.Range(ints(0), ints(3), 0.5), "of one type"),
    (17, lambda n: n.Slice(n.input(4), ints([0, 1]), ints([3, 4]), ints([0, -1])), "twice"),
    (17, lambda n: n.Resize(n.input(2, 2), "", ONES, ints([4, 4])), "both scales and sizes"),
    (17, lambda n: n.GatherElements(n.input(3, 2), ints([[3, 0]])), r"outside \[3, 2\]"),
    (17, lambda n: n.Gather(n.input(3), ints(3)), r"outside \[3\]"),
    (17, lambda n: n.Einsum(n.input(3), "", equation="i,i"), "incomplete or not valid"),
    (17, lambda n: n.TopK(n.input(3, dtype="bool"), ints([1]), count=2)[0], "not valid"),
    (23, lambda n: n.Attention(*(n.input(1, 1, t, 4) for t in (3, 3, 5))), "one value for each"),
    (24, lambda n: n.Attention(*[n.input(1, 1, 3, 4)] * 3, n.input(3, 1)), "padded or broadcast"),
]


@pytest.mark.parametrize(("opset", "make", "words"), REFUSALS)
def test_what_cannot_be_right_is_refused(opset, make, words, tmp_path):
    n = Net(opset=opset)
    with pytest.raises(InputError, match=words):
        load_model(n.returning(make(n)).save(tmp_path / "net.onnx"))


def test_einsum(tmp_path):
    n, outputs, expected = Net(), [], []
    for equation, *shapes in [
        ("bqhd,bkhd->bhqk", (2, 5, 3, 4), (2, 6, 3, 4)),
        ("abc,cde->abde", (2, 3, 4), (4, 5, 6)),
        ("...ij, ...jk", (2, 1, 3, 4), (5, 4, 6)),
        ("i,j->ji", (3,), (4,)),
        ("i,i", (7,), (7,)),
        ("ij,jk,kl->il", (2, 3), (3, 4), (4, 5)),
        ("ijx,jk->k", (2, 1, 5), (3, 4)),
        ("bA", (2, 3)),
        ("i...j->...", (2, 3, 4, 5)),
    ]:
        names = [n.input(*shape) for shape in shapes]
        outputs.append(n.Einsum(*names, equation=equation))
        expected.append(np.asarray(np.einsum(equation, *(n.feeds[name] for name in names))))
    assert_same(n.returning(*outputs).compiled(tmp_path), expected)


def test_an_assignment_to_a_slice(tmp_path):
    n = Net()
    x = n.input(4, 3, 5)
    rows = n.ScatterND(x, ints([[-1], [1]]), n.input(2, 3, 5))
    places = ints([[[0, 2, 1], [3, 0, -2]]])
    n.returning(n.ScatterND(x, np.zeros((0, 1), ints), np.zeros((0, 3, 5), np.float32)))
    n.returning(rows, n.ScatterND(n.Relu(x), places, n.input(1, 2))).check(tmp_path)


def test_top_k_with_ties_and_the_ends_of_the_range(tmp_path):
    n = Net()
    floats = n.input(values=[[1, -np.inf, 3, 3, np.inf, -np.inf, 1], [0] * 7])
    whole = n.input(values=np.array([[2**63 - 1, -(2**63), 5]] * 3).T, dtype="int64")
    for largest in (0, 1):
        n.returning(*n.TopK(floats, ints([7]), largest=largest, count=2))
        n.returning(*n.TopK(whole, ints([3]), axis=0, largest=largest, count=2))
    n.returning(*n.TopK(n.input(2, 300, 3), ints([9]), axis=1, count=2)).check(tmp_path)


def test_top_k_ranks_nan_above_infinity(tmp_path):
    n = Net()
    x = n.input(values=[1, np.nan, np.inf, 3, np.nan])
    n.returning(*(n.TopK(x, ints([5]), largest=largest, count=2)[1] for largest in (0, 1)))
    assert_same(n.compiled(tmp_path), [ints([0, 3, 2, 1, 4]), ints([1, 4, 2, 3, 0])])


def test_grid_sample_at_infinity(tmp_path):
    n = Net(opset=20)
    x, grid = n.input(values=[[[[1, 2, 3]]]]), n.input(values=[[[[np.inf, 0], [-np.inf, 0]]]])
    n.returning(*(n.GridSample(x, grid, padding_mode=mode) for mode in ("zeros", "border")))
    assert_same(n.compiled(tmp_path), np.float32([[[[[0, 0]]]], [[[[3, 1]]]]]))


def test_grid_sample_reads_no_pixel_for_a_point_outside_the_image(tmp_path):
    n = Net(opset=20)
    x, grid = n.input(values=np.full((1, 1, 3, 3), np.inf)), n.input(values=[[[[-5, -5], [5, 5]]]])
    assert not n.returning(n.GridSample(x, grid)).compiled(tmp_path)[0].any()


def test_grid_sample_far_outside_the_image(tmp_path):
    n = Net(opset=20)
    x, grid = n.input(2, 3, 5, 8), n.Mul(n.input(2, 6, 7, 2), 3.0)
    settings = itertools.product(("nearest", "linear"), ("zeros", "border", "reflection"), (0, 1))
    for mode, padding, corners in settings:
        n.returning(n.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=corners))
    n.check(tmp_path)


def test_attention_on_rotated_heads_that_share_their_keys(tmp_path):
    n = Net(opset=23)
    tables = [n.weights(256, 4), n.weights(256, 4), n.input(2, 19, dtype="int64")]
    q, k = (
        n.RotaryEmbedding(n.input(2, 19, 8 * heads), *tables, num_heads=heads) for heads in (6, 2)
    )
    mask = n.input(values=n.rng.random((2, 1, 19, 19)) < 0.6, dtype="bool")
    heads = {"q_num_heads": 6, "kv_num_heads": 2}
    y = n.Attention(q, k, n.input(2, 19, 10), mask, is_causal=1, **heads)
    n.returning(y).check(tmp_path, onnx_reference=True)


def test_an_attention_mask_of_opset_23_is_broadcast_over_the_keys(tmp_path):
    n = Net(opset=23)
    operands = [n.input(1, 2, tokens, 4) for tokens in (3, 5, 5)]
    n.returning(n.Attention(*operands, n.input(values=np.ones((3, 1)), dtype="bool")))
    assert_same(*([y] for y in n.returning(n.Attention(*operands)).compiled(tmp_path)))


def test_attention_ignores_what_the_unused_part_of_a_cache_holds(tmp_path):
    n = Net(opset=24)
    q, k, v = (n.input(1, 2, tokens, 4) for tokens in (3, 5, 5))
    n.returning(n.Attention(q, k, v, "", "", "", n.input(values=[3], dtype="int64")))
    expected = n.expected(onnx_reference=True)
    n.feeds[k][:, :, 3:] = n.feeds[v][:, :, 3:] = np.nan
    assert_same(n.compiled(tmp_path), expected)


def test_softmax_computes_each_exponential_once(tmp_path):
    n = Net()
    n.returning(n.Softmax(n.input(5, 16))).compiled(tmp_path, dump_code="ll")
    log2_of_e = literal(np.log2(np.e), Type("float32"))  # by which an exponential starts
    assert (tmp_path / "net.ll").read_text().count(log2_of_e) == 1
