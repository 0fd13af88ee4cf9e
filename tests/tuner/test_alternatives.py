"""Dense layers that share an input, merged or apart: how that is chosen, stored and compiled."""

import json

import numpy as np
import pytest

import tilewright
from support import in_process
from support.cases.whole_models import encoder
from support.nets import Net, assert_same
from support.nights import outcomes, write_job
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.load import load_model
from tilewright.measure.outcome import Failure
from tilewright.measure.requests import RaceModels

MERGED_WIDTH = 9


def heads():
    n = Net()
    x = n.Relu(n.MatMul(n.input(6, 40), n.weights(40, 32)))
    outputs = [
        n.Tanh(n.Gemm(x, n.weights(32, width), n.weights(width), output=f"head{width}"))
        for width in (2, 3, 4)
    ]
    return n.returning(*outputs)


def two_regions():
    """The second reads the first, and a layer of the first is an output as well."""
    n = Net()
    x = n.input(3, 5, 8)
    a, b = n.MatMul(x, n.weights(8, 6)), n.MatMul(x, n.weights(8, 6))
    y = n.Mul(n.Sigmoid(a), b)
    c, d = (n.Gemm(n.Flatten(y), n.weights(width, 30), transB=1) for width in (1, 17))
    return n.returning(n.Concat(c, d, axis=1), b)


def recurrent():
    """A gated cell that its exporter has unrolled, with a product for each gate."""
    n = Net()
    h, gate, update = n.input(2, 5), n.weights(5, 5), n.weights(5, 5)
    for _ in range(6):
        h = n.Mul(n.Sigmoid(n.MatMul(h, gate)), n.Tanh(n.MatMul(h, update)))
    return n.returning(h)


@pytest.mark.parametrize("build", [heads, encoder, two_regions, recurrent])
def test_every_variant_gives_what_onnx_runtime_does(build, tmp_path):
    net = build()
    workload = Workload.of(load_model(net.save(tmp_path / "m.onnx")), target=make_target())
    assert len({frozenset(variant.tasks) for variant in workload.candidate_graphs}) > 1
    for variant in workload.candidate_graphs:
        assert_same(in_process.run(variant, net.feeds), net.expected())


def projections(batch=2, tokens=9, heads=3):
    """Attention whose keys have no bias, and whose values are wider than its queries."""
    n = Net()
    x = n.input(batch, tokens, 10)

    def by_head(size, order, biased=True):
        y = n.MatMul(x, n.weights(10, heads * size))
        y = n.Add(n.weights(heads * size), y) if biased else y
        return n.Transpose(n.Reshape(y, np.int64([batch, tokens, heads, size])), perm=order)

    scores = n.MatMul(by_head(4, [0, 2, 1, 3]), by_head(4, [0, 2, 3, 1], biased=False))
    return n.returning(n.MatMul(n.Softmax(scores), by_head(7, [0, 2, 1, 3])))


@pytest.mark.parametrize(("batch", "heads"), [(1, 1), (2, 3)])
def test_merged_projections_add_their_biases_and_are_read_in_place(batch, heads, tmp_path):
    net = projections(batch, heads=heads)
    workload = Workload.of(load_model(net.save(tmp_path / "m.onnx")), target=make_target())
    merged = workload.with_alternatives({region.id: "merged" for region in workload.regions})
    kernels = [node.op.name for node in merged.graph.nodes if node.inputs]
    assert [name for name in kernels if name != "reshape"] == ["dense", "attention"]
    assert_same(in_process.run(merged, net.feeds), net.expected())


def test_the_steps_of_a_recurrent_layer_share_their_merged_weights(tmp_path):
    apart, *others = Workload.of(load_model(recurrent().save(tmp_path / "m.onnx"))).candidate_graphs
    assert all(other.weight_bytes < 1.5 * apart.weight_bytes for other in others)


def test_layers_with_weights_that_arrive_at_run_time_are_no_region(tmp_path):
    n = Net()
    x = n.input(4, 8)
    n.returning(n.MatMul(x, n.weights(8, 3)), n.MatMul(x, n.input(8, 3)))
    assert Workload.of(load_model(n.save(tmp_path / "m.onnx"))).regions == ()


def script(machine, merged, in_model=None):
    """Each layer takes a millisecond, except the merged one."""

    def seconds(own):
        return lambda s: 1e-3 * (own if s.template.task.result.shape[-1] == MERGED_WIDTH else 1)

    machine.seconds, machine.seconds_in_model = seconds(merged), seconds(in_model or merged)


@pytest.fixture
def path(tmp_path):
    return heads().save(tmp_path / "heads.onnx")


def tune(path, name="log.db"):
    return tilewright.tune(path, path.with_name(name), trials=12, tuner="random", threads=1)


def compiled_form(path, log):
    """The alternative that `compile --strict` takes. The library must be right."""
    result = tilewright.compile(
        path, path.with_suffix(".so"), tuning_log=log, threads=1, strict=True
    )
    with tilewright.load(result.library) as loaded:
        assert_same(list(loaded.run(heads().feeds).values()), heads().expected())
    (region,) = result.regions
    assert region.layers == ("head2", "head3", "head4")
    assert len(result.tasks) == {"merged": 2, "apart": 4}[region.alternative]
    return region.alternative


@pytest.mark.parametrize(("in_model", "form"), [(1.5, "merged"), (2.98, "apart"), (4, "apart")])
def test_the_race_of_the_whole_model_decides(in_model, form, path, machine):
    script(machine, merged=1.5, in_model=in_model)
    assert compiled_form(path, tune(path).log) == form


def test_a_later_race_can_undo_the_choice(path, machine):
    for merged, form in [(1.5, "merged"), (4, "apart"), (1.5, "merged")]:
        script(machine, merged=1.5, in_model=merged)
        assert compiled_form(path, tune(path).log) == form


def test_an_alternative_that_is_far_behind_gets_no_trials_and_no_race(path, machine):
    script(machine, merged=10)
    (merged,) = (task for task in tune(path).tasks if "-> 9" in task.title)
    assert merged.trials == 1
    assert not any(isinstance(request, RaceModels) for request in machine.requests)


def test_a_race_that_fails_changes_no_choice(path, machine):
    script(machine, merged=1.5)
    tune(path)
    script(machine, merged=1.5, in_model=4)
    machine.failure = lambda request: isinstance(request, RaceModels) and Failure("crash", "")
    assert compiled_form(path, tune(path).log) == "merged"


def test_it_holds_for_one_model_and_one_platform(path, machine):
    script(machine, merged=1.5)
    log, library = tune(path).log, path.with_suffix(".so")
    retrained = heads()
    retrained.graph.initializer[0].raw_data = np.ones((40, 32), np.float32).tobytes()
    other = retrained.save(path.with_name("other.onnx"))
    for result in (
        tilewright.compile(path, library, tuning_log=log, threads=2),
        tilewright.compile(other, library, tuning_log=log, threads=1, strict=True),
        tilewright.compile(path, library),
    ):
        assert result.regions[0].alternative == "apart"


def test_an_alternative_of_a_later_release_gives_the_default(path, machine, sql):
    script(machine, merged=1.5)
    sql(log := tune(path).log, "UPDATE choices SET alternative = 'folded', layers = '{'")
    assert compiled_form(path, log) == "apart"


def test_a_logged_combination_with_a_task_of_its_own_is_tuned(tmp_path, sql):
    n = Net()
    inputs = [n.input(4, depth) for depth in (8, 9, 10)]
    for _ in range(2):
        a, b, c = (n.MatMul(x, n.weights(n.feeds[x].shape[1], 4)) for x in inputs)
        n.returning(n.Relu(n.Add(n.Mul(a, b), c)))
    log = tune(path := n.save(tmp_path / "m.onnx")).log
    sql(log, "UPDATE choices SET alternative = iif(title LIKE '%4x10%', 'apart', 'merged')")
    flags = {"tuning_log": log, "threads": 1, "strict": True}
    with pytest.raises(tilewright.TilewrightError, match="not tuned"):
        n.compiled(tmp_path, **flags)
    tilewright.tune(path, log, trials=0, threads=1)
    assert_same(n.compiled(tmp_path, **flags), n.expected())


def test_export_merge_prune_and_the_report_carry_it(path, machine, cli, new_log, tmp_path):
    script(machine, merged=1.5, in_model=4)
    older = tune(path, "older.db").log
    script(machine, merged=1.5)
    log = tune(path).log
    for flags in ([], ["--best"]):
        cli("log", "export", log, "-o", export := tmp_path / "log.jsonl", *flags)
        assert compiled_form(path, export) == "merged"
    assert cli("log", "merge", export, older, "-o", new_log).code == 0
    assert cli("log", "prune", new_log, "--keep", 1, "--keep-days", 0).code == 0
    assert compiled_form(path, new_log) == "merged"

    (region,) = json.loads(cli("log", "show", new_log, "--json").out)["regions"]
    assert (region["model"], region["alternative"]) == ("heads.onnx", "merged")
    assert "'dense 6x32 -> 2, 3, 4' runs merged" in cli("log", "show", new_log).out
    cli("report", new_log, "-o", tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text()
    assert "<strong>merged</strong>" in report and "Nothing has been tuned" not in report


def test_a_nightly_job_compiles_the_chosen_graph(path, machine, cli, tmp_path):
    script(machine, merged=1.5)
    job = write_job(tmp_path, {"path": path.name, "threads": 1}, trials=12)
    assert (cli("nightly", job).code, outcomes(tmp_path)) == (0, {"heads.so": "published"})
    (entry,) = json.loads((tmp_path / "artifacts/current/manifest.json").read_text())["libraries"]
    assert len(entry["schedules"]) == 2


@pytest.mark.real_workers
def test_real_workers_race_both_graphs(path, sql):
    log = tune(path).log
    ((alternative, evidence),) = sql(log, "SELECT alternative, evidence FROM choices")
    assert "merged" in json.loads(evidence)["races"][0]["against"].values()
    assert compiled_form(path, log) == alternative
