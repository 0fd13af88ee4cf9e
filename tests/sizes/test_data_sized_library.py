"""Libraries whose sizes depend on the data: their bounds, their faults, and every command."""

import json

import numpy as np
import pytest

import tilewright
from support.cases.data_sizes import CASES, INT64, integer, ints, picked, positive, positive_rows
from support.guarded_calls import PLAIN_RUN, answers
from support.nets import Net, assert_same, onnxruntime_outputs
from support.nights import outcomes, write_job
from tilewright.comparison import job as comparison_job
from tilewright.compiler import verify
from tilewright.compiler.precision import options
from tilewright.compiler.samples import samples_for
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.common.import_options import parse_options
from tilewright.graph.frontends.load import load_model
from tilewright.graph.ops.layers import Dense
from tilewright.measure.evaluate import libraries
from tilewright.measure.requests import ProfileModels

BAD_SIZE, OVER_BOUND, SHAPE_MISMATCH = 10, 13, 14
ONE, ZERO = np.int64(1), np.int64(0)


def write_filter(path):
    """A dense layer on those of 64 rows whose first value is positive."""
    n = Net(18)
    rows = positive_rows(n, n.input(64, 64, name="x"))
    return n.returning(n.MatMul(rows, n.weights(64, 64), output="y")).save(path)


def rows_with(count):
    x = np.random.default_rng(count).standard_normal((64, 64), np.float32)
    x[:, 0] = np.where(np.arange(64) * 5 % 64 < count, 1, -1)
    return {"x": x}


def write_samples(folder, *counts):
    folder.mkdir()
    for at, count in enumerate(counts):
        np.savez(folder / f"{at}.npz", **rows_with(count))
    return folder


def write_counter(path, limit):
    n = Net(18)
    return n.returning(n.Range(ZERO, limit(n), ONE, output="numbers")).save(path)


@pytest.fixture(scope="module")
def bounded_filter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filter")
    model = write_filter(folder / "model.onnx")
    result = tilewright.compile(model, folder / "model.so", size_bound="nonzero*=40", verify=True)
    return model, result


def test_c_gets_true_shapes_and_an_error_beyond_the_bound(bounded_filter):
    model, result = bounded_filter
    calls = [rows_with(count) for count in (0, 40, 41, 1, 64, 17)]
    _, found = answers(result.library, calls, by_data=True)
    for feeds, answer in zip(calls, found, strict=True):
        (expected,) = onnxruntime_outputs(model, feeds)
        if len(expected) > 40:
            assert answer[0] == OVER_BOUND
        else:
            assert_same(answer, [expected])
    _, ((status, problem),) = answers(result.library, calls[:1], PLAIN_RUN)
    assert status == BAD_SIZE and "'y' depends on the data" in problem


def test_python_gets_true_shapes_and_an_error_beyond_the_bound(bounded_filter):
    model, result = bounded_filter
    assert [(own.node, own.bound) for own in result.size_bounds] == [("nonzero2", 40)]
    with tilewright.load(result.library) as library:
        assert library.outputs[0].shape_text == "[0..40,64]"
        with pytest.raises(tilewright.InputError, match="higher --size-bound"):
            library.run(rows_with(41))
        for feeds in map(rows_with, (0, 40, 3)):
            assert_same(list(library.run(feeds).values()), onnxruntime_outputs(model, feeds))


def test_the_profile_counts_only_the_true_work(bounded_filter, cli, tmp_path):
    np.savez(tmp_path / "x.npz", **rows_with(10))
    ran = cli(
        "run", bounded_filter[1].library, "--inputs", tmp_path / "x.npz", "--profile", "--json"
    )
    (layer,) = (x for x in json.loads(ran.out)["profile"]["kernels"] if x["layer"] == "y")
    assert layer["gflops"] * layer["seconds"] * 1e9 == pytest.approx(2 * 10 * 64 * 64)


def test_a_sample_over_the_bound_is_named_with_its_fault(bounded_filter, tmp_path):
    (model, result), samples = bounded_filter, write_samples(tmp_path / "samples", 5, 50, 6, 7)
    flags = {"size_bound": "nonzero2=40", "samples": samples}
    for command in (
        lambda: tilewright.compare(model, result.library, samples=samples),
        lambda: tilewright.compile(model, tmp_path / "m.so", verify=True, **flags),
        lambda: tilewright.compile(model, tmp_path / "m.so", max_error=0.01, **flags),
    ):
        with pytest.raises(tilewright.InputError, match=r"1\.npz leads .* passes its bound"):
            command()


@pytest.mark.slow
def test_compare_takes_outputs_of_any_size(bounded_filter, tmp_path, monkeypatch):
    monkeypatch.setattr(comparison_job, "take_turns", lambda calls: dict.fromkeys(calls, 1.0))
    model, compiled = bounded_filter
    result = tilewright.compare(
        model, compiled.library, samples=write_samples(tmp_path / "s", 0, 9)
    )
    exact = [
        x for x in result.engines if x.status == "measured" and x.precision in (None, "float32")
    ]
    assert len(exact) > 1 and all(row.error < 1e-5 for row in exact)


def count_of(n, dtype="int64"):
    return n.input(name="count", dtype=dtype)


@pytest.mark.parametrize(
    ("limit", "size_bound", "bound"),
    [
        (lambda n: n.Min(count_of(n), np.int64(30)), None, 30),
        (lambda n: n.Min(count_of(n), np.int64(30)), 7, 30),
        (lambda n: n.Min(count_of(n), np.int64(30)), "num*=7", 7),
        (lambda n: n.Min(count_of(n), np.int64(30)), "numbers=99", 30),
        (lambda n: n.Cast(n.Ceil(n.Clip(count_of(n, "float32"), 1.0, 8.5)), to=INT64), None, 9),
        (lambda n: n.Cast(count_of(n, "uint8"), to=INT64), None, 255),
        (
            lambda n: n.ReduceSum(n.Cast(positive(n, n.input(9, 11)), to=INT64), keepdims=0),
            None,
            99,
        ),
        (lambda n: n.ArgMax(n.input(100), keepdims=0), None, 100),
        (count_of, 1, 1),
        (count_of, [12, "*=20"], 20),
    ],
)
def test_a_bound_comes_from_the_graph_or_the_user(limit, size_bound, bound, tmp_path):
    path = write_counter(tmp_path / "m.onnx", limit)
    model = load_model(path, options=parse_options(size_bound=size_bound))
    assert [symbol.bound for symbol in model.signature.data_symbols] == [bound]


def squeezing(n):
    return n.Squeeze(n.NonZero(n.input(9)))


def joining_state(n):
    x = n.input("rows", name="past")
    return n.Identity(picked(n, x, positive(n, x)), output="present")


@pytest.mark.parametrize(
    ("make", "flags", "message"),
    [
        (
            lambda n: n.Range(ZERO, count_of(n), ONE, output="frames"),
            {},
            "Range node 'frames'.*nothing in the model bounds it.*--size-bound \"frames=N\"",
        ),
        (squeezing, {}, "Squeeze node.*size of 'nonzero0'.*--stop-at"),
        (lambda n: n.NonZero(n.input(9)), {"size_bound": "nonzer0=3"}, "matches no.*'nonzero0'"),
        (lambda n: n.Relu(n.input(9)), {"size_bound": "*=3"}, "matches no node.*Leave it out"),
        (lambda n: n.NonZero(n.input(9)), {"target": "cuda-emulated"}, "the node 'nonzero0'"),
        (lambda n: n.NonZero(n.input(1, 9)), {"input_shapes": "x0:[2,9]"}, "may be a batch"),
        (lambda n: n.Range(ZERO, count_of(n), ONE), {"size_bound": 2**31 - 1}, "smaller --size-b"),
        (
            joining_state,
            {"state": "past=present", "input_shapes": "past:[0..9]"},
            "cannot be state",
        ),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_a_remedy(make, flags, message, tmp_path):
    n = Net(18)
    path = n.returning(make(n)).save(tmp_path / "m.onnx")
    with pytest.raises(tilewright.InputError, match=message):
        tilewright.compile(path, tmp_path / "m.so", **flags)


def test_sizes_that_are_known_when_compiling_leave_a_plain_library(tmp_path):
    n = Net(18)
    start = integer(n, "start")
    places = n.NonZero(np.array([0, 1, 1, 0, 2]))
    n.returning(n.Add(places, n.Range(start, n.Add(start, np.int64(3)), ONE)))
    assert load_model(n.save(tmp_path / "m.onnx")).signature is None
    n.check(tmp_path, levels=[3])


def test_equal_masks_have_one_size_and_layers_skip_its_padding(tmp_path):
    n = Net(18)
    x = n.input(50, 16)
    joined = n.Add(positive_rows(n, x), n.Sin(positive_rows(n, x)))
    n.returning(n.Gather(n.MatMul(joined, n.weights(16, 16)), integer(n, "index"), axis=0))
    model = load_model(n.save(tmp_path / "m.onnx"))
    (symbol,) = model.signature.data_symbols
    (layer,) = (x for x in Workload.of(model).graph.nodes if isinstance(x.op, Dense))
    assert [x.size for x in layer.task.extents] == [50] and layer.inputs[
        -1
    ].op.size.symbol == symbol


def test_a_run_whose_sizes_do_not_fit_fails_and_leaves_the_state(tmp_path):
    n = Net(18)
    x, y, total = (n.input(8, name=name) for name in ("x", "y", "total"))
    sums = n.Add(picked(n, x, positive(n, x)), picked(n, y, positive(n, y)))
    n.returning(n.Gather(sums, ints(2)), n.Add(total, n.ReduceSum(sums), output="next"))
    n.returning(n.Identity(total, output="before"))
    library = tilewright.compile(
        n.save(tmp_path / "m.onnx"), tmp_path / "model.so", state="total=next"
    )

    def feeds(*counts):
        return {k: np.float32(np.arange(8) < own) for k, own in zip("xy", counts, strict=True)}

    calls = [feeds(3, 3), feeds(4, 5), feeds(2, 2), feeds(8, 8)]
    _, (first, unequal, too_few, last) = answers(library.library, calls, PLAIN_RUN)
    assert unequal[0] == too_few[0] == SHAPE_MISMATCH
    assert [(own[0].item(), own[1][0]) for own in (first, last)] == [(2, 0), (2, 6)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["masks_on_ranges", "frames_from_durations"])
def test_every_variant_is_verified_and_right_from_c(name, tmp_path):
    case = CASES[name]()
    model, calls = case.net.save(tmp_path / "m.onnx"), list(case.inputs(20))
    result = tilewright.compile(
        model, tmp_path / "model.so", input_shapes=case.input_shapes, verify=True
    )
    assert result.variants > 1
    for feeds, answer in zip(calls, answers(result.library, calls, by_data=True)[1], strict=True):
        assert_same(answer, onnxruntime_outputs(model, feeds))


def test_verifying_finds_a_wrong_count_unless_rounding_explains_it(tmp_path):
    n = Net(18)
    mask = n.Greater(n.Exp(n.input(3, name="x")), float(np.exp(np.float32(1))))
    path = n.returning(n.NonZero(mask, output="y")).save(tmp_path / "m.onnx")
    np.savez(tmp_path / "0.npz", x=np.float32([3, 0, 0]))
    np.savez(tmp_path / "1.npz", x=np.float32([3, 1, 0]))
    variants = [load_model(path)]
    samples = samples_for(variants, tmp_path)
    verification = verify.Verification(variants, path, samples)
    one, two = [{"y": ints([0])}], [{"y": ints([0, 1])}]
    assert verification.problem(verification.references(), [one, two]) is None
    assert "[1, 2] and should be [1, 1]" in verification.problem(
        verification.references(), [two, one]
    )


def test_tuning_times_the_model_at_a_typical_count(tmp_path, machine):
    model, log = write_filter(tmp_path / "m.onnx"), tmp_path / "log.db"
    tilewright.tune(model, log, trials=6, tuner="random")
    (request,) = (r for r in machine.requests if isinstance(r, ProfileModels))
    assert all([16] in [x.tolist() for x in own.tables.values()] for own in request.variants)
    tilewright.compile(model, tmp_path / "m.so", tuning_log=log, strict=True)


@pytest.mark.slow
def test_an_error_budget_holds_at_any_count(tmp_path, monkeypatch):
    monkeypatch.setattr(options, "_estimate", lambda _, __, task: 1 - 0.9 * ("int16" in task.title))
    model, samples = (
        write_filter(tmp_path / "m.onnx"),
        write_samples(tmp_path / "s", *range(0, 65, 4)),
    )
    result = tilewright.compile(
        model, tmp_path / "m.so", max_error=0.01, samples=samples, verify=True
    )
    assert [layer.format for layer in result.accuracy.layers] == ["int16"]
    assert 1e-6 < result.accuracy.error < 0.01


@pytest.mark.slow
def test_a_nightly_job_publishes_such_a_library(tmp_path, cli, machine, monkeypatch):
    monkeypatch.setattr(libraries, "SECONDS", 0)
    write_filter(tmp_path / "m.onnx")
    job = write_job(tmp_path, {"path": "m.onnx", "threads": 1, "size_bound": "nonzero2=48"})
    assert cli("nightly", job).code == 0
    assert outcomes(tmp_path) == {"m.so": "published"}
