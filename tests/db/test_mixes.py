"""Error budgets in a log: what is shown of them, and what exports, merging and pruning keep."""

import base64
import json
import re
import shutil
from xml.etree import ElementTree

import pytest

import tilewright
from support.fake import FakeMachine, FakeRunner
from support.nights import int16_is_faster, write_deep_dense, write_samples
from tilewright.tuner import environment

LAYER = '"><img src=x onerror=alert(2)><script>$x^$'


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A log with two budgets. The mix for 0.002 changed when its samples got outliers."""
    folder, machine = tmp_path_factory.mktemp("mixes"), FakeMachine()
    model = write_deep_dense(folder / "a.onnx", LAYER)
    machine.seconds = machine.seconds_in_model = int16_is_faster
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(environment, "LocalRunner", lambda *x, **_: FakeRunner(machine, *x[:2]))
        for max_error, outlier in [(0.002, 0), (0.002, 400), (1e-6, 400)]:
            samples = write_samples(folder / "samples", outlier=outlier)
            budget = {"max_error": max_error, "samples": samples}
            tilewright.tune(model, folder / "log.db", trials=4, threads=1, **budget)
    return folder


@pytest.fixture
def log(tuned, tmp_path):
    return shutil.copy(tuned / "log.db", tmp_path / "log.db")


def report(cli, log):
    page = log.with_suffix(".html")
    assert cli("report", log, "-o", page).code == 0
    return page.read_text()


def test_log_show_has_a_line_for_each_budget_and_only_the_mixes_in_force(log, cli):
    shown, text = json.loads(cli("log", "show", log, "--json").out), cli("log", "show", log).out
    tight, loose = shown["budgets"]
    assert (tight["max_error"], tight["error"], loose["max_error"]) == (1e-6, 0, 0.002)
    assert re.search(rf"\na.onnx \(.* 0.002 +{loose['error']:.2g} +1 in int16/32", text)
    assert re.search(r"\na.onnx \(.* 1e-06 +0 +1 in float32\n", text)
    assert [model["name"] for model in shown["models"]] == ["a.onnx", "a.onnx (narrow formats)"]
    in_force = {task_id for model in shown["models"] for task_id in model["tasks"]}
    assert {task["id"] for task in shown["tasks"] if not task["superseded"]} == in_force
    assert {task["id"] for task in shown["tasks"] if task["id"] in text} == in_force
    assert text.count("Model: ") == 1 and "no longer in force" in text


def test_the_report_plots_each_budget_and_names_the_wide_layers(log, cli):
    page, shown = report(cli, log), json.loads(cli("log", "show", log, "--json").out)
    assert re.findall("<td><strong>(.*?)</strong>", page) == ["a.onnx", "a.onnx within 0.002"]
    assert all((task["id"] in page) != task["superseded"] for task in shown["tasks"])
    assert "1 layer stayed wide" in page and "No layer had to stay wide" in page
    assert "<script" not in page and "&lt;img src=x onerror=alert(2)&gt;" in page
    images = re.findall('base64,([^"]*)" alt="Time against error"', page)
    for image, budget in zip(images, shown["budgets"], strict=True):
        text = "".join(ElementTree.fromstring(base64.b64decode(image)).itertext())
        assert f"the budget: {budget['max_error']:g}" in text
        assert all(point["label"] in text for point in budget["points"])


@pytest.mark.parametrize("max_error", [0.002, 1e-6, None])
@pytest.mark.quick_sample(1)
def test_exports_merging_and_pruning_give_the_same_library(max_error, tuned, log, cli, tmp_path):
    def compiled(source):
        flags = ["--max-error", max_error, "--samples", tuned / "samples"] if max_error else []
        flags += ["--tuning-log", source, "--threads", 1, "--strict"]
        done = cli("compile", tuned / "a.onnx", "-o", tmp_path / "a.so", *flags)
        assert (done.code, done.err) == (0, "")
        return (tmp_path / "a.so").read_bytes()

    whole, best, merged = compiled(log), tmp_path / "best.jsonl", tmp_path / "merged.db"
    cli("log", "export", log, "--best", "-o", best)
    cli("log", "merge", best, "-o", merged)
    assert compiled(best) == compiled(merged) == whole
    cli("log", "merge", log, "-o", merged)  # which adds the superseded mix after its successor
    assert "Deleted 0" not in cli("log", "prune", merged, "--keep", 1, "--keep-days", 0).out
    assert compiled(merged) == whole


@pytest.mark.parametrize(
    "damage",
    [
        "alternative = '{'",
        "alternative = x'ff00'",
        "region = CAST(region AS BLOB)",
        "model_id = 'gone'",
        "alternative = json_set(alternative, '$.points', json('[]'))",
        "alternative = json_set(alternative, '$.max_error', -1)",
        "alternative = json_set(alternative, '$.max_error', 1e-320)",
        "alternative = json_set(alternative, '$.model_id', 'gone', '$.layers', json('[]'))",
        "alternative = json_set(alternative, '$.points[0].error', 1e308)",
        "alternative = json_set(alternative, '$.points[1].seconds', 1e308)",
        "alternative = json_set(alternative, '$.points[0].label', '$x^$ <b>')",
        "alternative = replace(alternative, '\"error\": 0.0}', '\"error\": NaN}')",
    ],
)
@pytest.mark.quick_sample(1)
def test_a_damaged_mix_breaks_nothing(damage, log, cli, sql, tmp_path):
    sql(log, f"UPDATE choices SET {damage} WHERE region = 'max-error 0.002'")
    assert "a.onnx within 1e-06" in report(cli, log)
    assert "1 in float32" in cli("log", "show", log).out
    assert "NaN" not in cli("log", "show", log, "--json").out
    assert cli("log", "export", log, "--best").code == 0
