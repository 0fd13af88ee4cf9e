"""ONNX's branches, loops and sequences in compiled libraries, against ONNX Runtime."""

import numpy as np
import pytest

import tilewright
from support import arm, in_process
from support.cases import control_flow as cases
from support.cases.control_flow import branches, ints, loop, net_of, subgraph
from support.nets import Net, assert_same, onnxruntime_outputs
from tilewright.graph.frontends.load import load_variants

NUMBERS = (0, 1, 3, 9)


def library(n, folder, **flags):
    path = n.save(folder / "net.onnx")
    return tilewright.load(tilewright.compile(path, folder / "net.so", **flags).library)


def check(n, model, shapes):
    content = n.proto().SerializeToString()
    for shape, number in zip(shapes, NUMBERS, strict=True):
        feeds = {"x": n.rng.normal(size=shape).astype(np.float32), "n": np.array(number)}
        assert_same(list(model.run(feeds).values()), onnxruntime_outputs(content, feeds))


@pytest.mark.parametrize("build", cases.CASES)
def test_it_agrees_with_onnx_runtime(build, tmp_path):
    n = net_of(build)
    for number in (1, 3):
        n.feeds["n"] = np.array(number)
        n.check(tmp_path, levels=[number // 3 * 3])


@pytest.mark.slow
@pytest.mark.parametrize("build", cases.CASES)
def test_so_does_a_verified_library_with_ranges(build, tmp_path):
    n = net_of(build, ("batch", "steps", 6))
    with library(n, tmp_path, input_shapes="x:[1..3,1..7,6]", verify=True) as model:
        check(n, model, [(3, 7, 6), (1, 1, 6), (2, 5, 6), (3, 2, 6)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "target"), [(cases.nested, "cortex-m4"), (cases.scan_in_every_direction, "cortex-m4")]
)
def test_a_microcontroller_follows_the_jumps(build, target, tmp_path):
    n = net_of(build)
    n.feeds["n"] = np.array(6)
    arm.check(n, tmp_path, target)


@pytest.mark.slow
def test_a_gpu_unrolls_what_it_can_and_refuses_the_rest(tmp_path):
    n = net_of(cases.recurrent_layers)
    assert_same(n.compiled(tmp_path, target="cuda-emulated"), n.expected())
    with pytest.raises(tilewright.InputError, match="a branch, or a loop"):
        net_of(cases.nested).compiled(tmp_path, target="cuda-emulated")


def test_a_loop_stops_at_its_limit(tmp_path):
    n = net_of(cases.loop_with_a_condition)
    with library(n, tmp_path, loop_limit=9) as model:
        with pytest.raises(tilewright.InputError, match="did not end within its limit"):
            model.run(n.feeds | {"n": np.array(10)})
        check(n, model, [(2, 4, 6)] * 4)


def test_the_outputs_of_a_loop_without_a_count_need_a_bound(tmp_path):
    n = net_of(lambda n, x, k: loop(n, k, "", [], lambda i, on: [on, n.Mul(i, i)], 1))
    with pytest.raises(tilewright.InputError, match="--size-bound"):
        library(n, tmp_path)
    with library(n, tmp_path, size_bound=5) as model:
        for count in (-1, 0, 5):
            (squares,) = model.run(n.feeds | {"n": np.array(count)}).values()
            assert squares.tolist() == [i * i for i in range(count)]
        with pytest.raises(tilewright.InputError, match="passed its bound"):
            model.run(n.feeds | {"n": np.array(6)})


def test_a_branch_for_other_shapes_fails_only_when_it_is_taken(tmp_path, caplog):
    def build(n, x, k):
        products = [lambda rows=rows: [n.MatMul(x, n.weights(rows, 3))] for rows in (6, 5)]
        return branches(n, n.Less(k, np.int64(10)), *products)

    n = net_of(build, ("batch", "steps", "width"))
    with library(n, tmp_path, input_shapes="x:[2,4,6]") as model:
        assert "else branch" in caplog.text
        check(n, model, [(2, 4, 6)] * 4)
        with pytest.raises(tilewright.InputError, match="meant for other sizes"):
            model.run({"x": np.zeros((2, 4, 6), np.float32), "n": np.array(10)})
    with pytest.raises(tilewright.InputError, match="at the MatMul node"):
        library(n, tmp_path, input_shapes="x:[2,4,7]")


@pytest.mark.parametrize("build", [cases.layers_in_branches, cases.loop_with_a_condition])
def test_a_fixed_batch_cannot_change_through_a_condition(build, tmp_path):
    n = net_of(build, (1, 4, 6))
    with pytest.raises(tilewright.InputError, match="cannot be followed through the branch or"):
        in_process.outputs(n.save(tmp_path / "net.onnx"), {}, input_shapes="x:[3,4,6]")


def test_a_branch_gives_the_state_from_before_its_update(tmp_path):
    n = Net()
    state, k = n.input(3, 8, name="state"), n.input(name="n", dtype="int64", values=0)
    rows = n.Reshape(k, ints(1, 1)), np.ones((1, 8), np.float32)
    updated = n.ScatterND(state, *rows, output="next")
    (y,) = branches(n, n.Less(k, np.int64(2)), lambda: [state], lambda: [n.Neg(updated)])
    with library(n.returning(y, updated), tmp_path, state="state=next") as model:
        firsts = [model.run({"n": np.array(at)})[y][:, 0].tolist() for at in range(3)]
    assert firsts == [[0, 0, 0], [1, 0, 0], [-1, -1, -1]]


@pytest.mark.parametrize(("other", "are_tied"), [("Sub", True), ("Concat", False)])
def test_only_what_both_branches_need_of_the_sizes_is_always_required(other, are_tied, tmp_path):
    n = Net()
    x, y, k = n.input("a", 4, name="x"), n.input("b", 4, name="y"), n.input(1, dtype="bool")
    flags = {"axis": 0} if other == "Concat" else {}
    results = branches(n, k, lambda: [n.Add(x, y)], lambda: [getattr(n, other)(y, x, **flags)])
    path = n.returning(*results).save(tmp_path / "net.onnx")
    widest = load_variants(path, "x:[2..30,4] y:[2..30,4]")[-1]
    assert (widest.signature.inputs["x"] == widest.signature.inputs["y"]) == are_tied


def test_each_iteration_draws_other_numbers(tmp_path):
    def build(n, x, k):
        return loop(n, np.int64(4), "", [], lambda i, on: [on, n.RandomUniform(shape=[8])], 1)

    n = net_of(build)
    (drawn,) = n.compiled(tmp_path)
    assert len(np.unique(drawn)) == drawn.size == 32


@pytest.mark.parametrize("doubles", [False, True])
def test_a_value_that_grows_needs_a_bound_unless_the_loop_shows_one(doubles, tmp_path):
    def build(n, x, k):
        most = n.Min(k, np.int64(4)) if doubles else k
        return loop(
            n, most, "", [x], lambda i, on, a: [on, n.Concat(a, a if doubles else x, axis=0)], 1
        )

    n = net_of(build)
    with pytest.raises(tilewright.InputError, match="--size-bound"):
        library(n, tmp_path)
    with library(n, tmp_path, size_bound=8) as model:
        with pytest.raises(tilewright.InputError, match="passed its bound"):
            model.run(n.feeds | {"n": np.array(4)})
        for count in (0, 2):
            n.feeds["n"] = np.array(count)
            assert_same(list(model.run(n.feeds).values()), n.expected())


def gains_an_axis(n, x, k):
    return loop(n, k, "", [x], lambda i, on, a: [on, n.Unsqueeze(a, ints(0))], 1)


def list_of_unknown_length(n, x, k):
    def body(i, on, found):
        return [on, n.SequenceInsert(found, x, np.int64(0))]

    (found,) = loop(n, k, "", [n.SequenceEmpty()], body, 1, ["sequence"])
    return [n.ConcatFromSequence(found, axis=0)]


def two_ranks(n, x, k):
    return branches(n, n.Less(k, k), lambda: [x], lambda: [n.Reshape(x, ints(-1))])


def unknown_in_a_body(n, x, k):
    body = subgraph(n, lambda a: [n.Unheard(a)], "float32")
    return [n.Scan(x, body=body, num_scan_inputs=1)]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (gains_an_axis, "Loop with a carried value whose number of axes changes"),
        (list_of_unknown_length, "Loop with a sequence or an optional that changes"),
        (two_ranks, "If with branches that give 3 and 1 axes"),
        (unknown_in_a_body, "the operator Unheard"),
        (lambda n, x, k: [n.SequenceConstruct(x)], "a sequence or an optional as an output"),
        (lambda n, x, k: [n.Relu(n.SequenceConstruct(x))], "takes a sequence"),
        (lambda n, x, k: [n.SequenceAt(n.SequenceConstruct(x), np.int64(1))], "no position 1"),
    ],
)
def test_what_is_refused(build, message, tmp_path):
    n = net_of(build)
    with pytest.raises(tilewright.InputError, match=message):
        in_process.outputs(n.save(tmp_path / "net.onnx"), n.feeds)
