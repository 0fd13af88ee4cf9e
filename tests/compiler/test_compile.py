"""`compile`: which records it follows, what it says about them, and what it writes."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tilewright
from support import processes
from support.nets import Net, small_net
from tilewright.codegen.elementwise import primitives
from tilewright.codegen.targets.host import this_machine
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.memory import plan_memory
from tilewright.compiler.workload import Workload
from tilewright.graph.frontends.load import load_model
from tilewright.graph.rewrites import optimise
from tilewright.search_space.cpu.dense_tiled import TiledDense
from tilewright.search_space.space import Space

DENSE = "task_id IN (SELECT id FROM tasks WHERE title LIKE 'dense%')"


@pytest.fixture
def compile_with(model, log, tmp_path):
    def run(**flags):
        flags = {"tuning_log": log, "threads": 2, **flags}
        return tilewright.compile(model, tmp_path / "m.so", **flags)

    return run


def statuses(result):
    return [task.schedule for task in result.tasks]


def crown(sql, log, **knobs):
    """Adds a newest verdict for the dense layer, as `dense.tiled` with these knobs."""
    sql(log, f"CREATE TABLE t AS SELECT * FROM trials WHERE is_fallback AND {DENSE} LIMIT 1")
    sql(
        log,
        f"CREATE TABLE v AS SELECT * FROM verdicts WHERE {DENSE} ORDER BY created_at DESC LIMIT 1",
    )
    name, changed = (
        json.dumps(knobs),
        {**json.loads(sql(log, "SELECT knobs FROM t")[0][0]), **knobs},
    )
    sql(
        log,
        "UPDATE t SET id = ?, knobs = ?, template = 'dense.tiled', is_fallback = 0, "
        "code_hash = 'old'",
        name,
        json.dumps(changed),
    )
    sql(log, "UPDATE v SET id = ?1, trial_id = ?1, created_at = created_at + 1", name)
    for table, draft in (("trials", "t"), ("verdicts", "v")):
        sql(log, f"INSERT INTO {table} SELECT * FROM {draft}")
        sql(log, f"DROP TABLE {draft}")


def test_a_tuned_model_follows_the_newest_verdicts(compile_with, log, cli):
    result = compile_with(strict=True, verify=True)
    assert statuses(result) == ["tuned"] * 3
    winners = {
        t["id"]: t["knobs"] for t in json.loads(cli("log", "show", log, "--json").out)["tasks"]
    }
    assert {task.id: task.knobs for task in result.tasks} == winners


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"tuning_log": None}, "no tuning log"),
        ({"threads": 3}, "tuned for --threads 2"),
        ({"target": "x86-64-v2"}, "tuned for --target x86-64-v"),
        ({"input_shapes": "image:[3,3,24,24]"}, "no record"),
        ({"opt_level": 1}, "-O 3"),
    ],
)
def test_each_untuned_task_has_its_reason(flags, reason, compile_with, tmp_path):
    with pytest.raises(tilewright.TilewrightError, match=f"(?s)are not tuned.*{reason}"):
        compile_with(strict=True, **flags)
    assert not (tmp_path / "m.so").exists()
    for task in compile_with(**flags).tasks:
        assert task.schedule == "fallback"
        assert reason in task.reason


@pytest.mark.parametrize(
    "damage",
    [
        "knobs = '{\"rows\": '",
        "knobs = x'ff00fe'",
        "knobs = '[1]'",
        "knobs = json_set(knobs, '$.rows', 4096)",
        "knobs = json_set(knobs, '$.rows', 1.0)",
        "knobs = json_set(knobs, '$.threads', json('[2]'))",
        "template = 'dense.gone'",
        "status = 'wrong_result'",
    ],
)
@pytest.mark.quick_sample(3)
def test_a_corrupt_record_gives_way_to_the_fallback(damage, compile_with, model, log, sql, cli):
    sql(log, f"UPDATE trials SET {damage} WHERE {DENSE}")
    result = compile_with(verify=True)
    assert statuses(result) == ["tuned", "tuned", "fallback"]
    assert "no longer builds" in result.tasks[2].reason
    assert cli("log", "show", log).code == 0
    tilewright.tune(model, log, trials=0, threads=2, tuner="random")
    assert statuses(compile_with()) == ["tuned"] * 3


def test_a_record_that_no_longer_builds_gives_way_to_the_next_best(
    compile_with, log, sql, monkeypatch, caplog
):
    crown(sql, log, unroll=3)
    crown(sql, log, unroll=8)
    emit = TiledDense.emit
    monkeypatch.setattr(
        TiledDense,
        "emit",
        lambda self, b, c, *rest: 1 / (c["unroll"] - 8) and emit(self, b, c, *rest),
    )
    assert compile_with(verify=True).tasks[2].knobs["unroll"] == 3
    assert "using the next best" in caplog.text


def test_a_stale_winner_is_used_reported_and_measured_first(compile_with, model, log, sql):
    crown(sql, log, unroll=3, order="rows", prefetch="ahead")
    task = compile_with(verify=True).tasks[2]
    assert (task.schedule, task.knobs["unroll"]) == ("stale", 3)
    with pytest.raises(tilewright.TilewrightError, match="other code"):
        compile_with(strict=True)
    sql(log, f"DELETE FROM trials WHERE {DENSE} AND NOT is_fallback AND code_hash != 'old'")
    assert tilewright.tune(model, log, trials=0, threads=2).trials == 1
    ((knobs,),) = sql(log, "SELECT knobs FROM trials ORDER BY created_at DESC LIMIT 1")
    assert json.loads(knobs) == task.knobs
    assert statuses(compile_with()) == ["tuned"] * 3


def move_records(sql, log, model_name, keep=False):
    """Makes the log look as if another kind of machine had written it."""
    other = replace(this_machine(), model=model_name, l2=3 << 20)
    sql(log, "INSERT INTO machines VALUES (?, ?)", other.name, other.description)
    sql(log, "CREATE TABLE v AS SELECT * FROM verdicts")
    sql(log, "UPDATE v SET machine_id = ?1, id = id || ?1", other.name)
    sql(log, "DELETE FROM verdicts WHERE NOT ?", keep)
    sql(log, "INSERT INTO verdicts SELECT * FROM v")
    sql(log, "DROP TABLE v")
    sql(log, "UPDATE trials SET machine_id = ?", other.name)
    return other.name


def test_another_machines_records_count_only_when_asked_for(compile_with, log, sql):
    target = compile_with().target
    other = move_records(sql, log, "Another CPU")
    unasked = compile_with()
    assert statuses(unasked) == ["fallback"] * 3
    assert f"--machine {other}" in unasked.tasks[0].reason
    for flags in ({"machine": other}, {"target": target}):
        result = compile_with(threads=None, strict=True, **flags)
        assert (result.machine, result.threads) == (other, 2)
    move_records(sql, log, "A third CPU", keep=True)
    with pytest.raises(tilewright.InputError, match="Choose one with --machine"):
        compile_with(target=target)
    with pytest.raises(tilewright.InputError, match=f"no machine 'laptop'.*{other}"):
        compile_with(machine="laptop")


def test_a_read_only_log_is_read_and_left_alone(model, log, tmp_path):
    before = log.read_bytes()
    log.chmod(0o444)
    library = model.parent / "from_read_only.so"
    words = [sys.executable, "-m", "tilewright", "compile", model, "-o", library, "--threads", "2"]
    if os.geteuid() == 0:  # root may write anyway, unless it gives that right up
        words = ["setpriv", "--bounding-set", "-dac_override", *words]
    tmp_path.chmod(0o555)
    done = subprocess.run([*words, "--tuning-log", log, "--strict"], capture_output=True, text=True)
    tmp_path.chmod(0o755)
    if done.stderr.startswith("setpriv"):
        pytest.skip("this sandbox does not let root give up a right")
    assert done.returncode == 0, done.stderr
    assert (log.read_bytes(), list(tmp_path.iterdir())) == (before, [log])


def test_the_same_inputs_give_the_same_bytes(compile_with, model, log, tmp_path):
    first = compile_with().library.read_bytes()
    n = Net()
    n.returning(n.Tanh(n.MatMul(n.input(3, 5), n.weights(5, 7)))).compiled(
        tmp_path, target="x86-64-v2"
    )
    assert compile_with().library.read_bytes() == first
    elsewhere = tmp_path / "other name.so"
    words = ["compile", model, "-o", elsewhere, "--tuning-log", log, "--threads", 2]
    processes.python("-m", "tilewright", *words)
    assert elsewhere.read_bytes() == first


def test_verify_catches_a_wrong_library_and_keeps_the_old_one(compile_with, monkeypatch):
    old = compile_with().library
    before = old.read_bytes()
    monkeypatch.setitem(primitives.FUNCTIONS, "max", lambda a, b: a)
    with pytest.raises(tilewright.TilewrightError, match=r"is wrong.*'logits'"):
        compile_with(verify=True)
    assert old.read_bytes() == before


def test_dumps(compile_with):
    ir, ll, asm = (path.read_text() for path in compile_with(dump_code="ir,ll,asm").dumps)
    assert "in parallel(" in ir
    assert "@llvm.fmuladd" in ll
    assert "ret" in asm
    assert all("Conv 'stem'" in text for text in (ir, ll, asm))


def test_values_that_are_not_alive_together_share_memory(tmp_path):
    graph = optimise(load_model(small_net().save(tmp_path / "m.onnx")).graph)
    assert plan_memory(graph).arena_bytes == 2 * (24 * 24 * 16 * 4)


def test_external_data(tmp_path):
    n = small_net()
    (tmp_path / "data").mkdir()
    options = {"save_as_external_data": True, "size_threshold": 0, "location": "data/weights.bin"}
    external = tilewright.compile(n.save(tmp_path / "a.onnx", **options), tmp_path / "a.so")
    inline = tilewright.compile(n.save(tmp_path / "b.onnx"), tmp_path / "b.so")
    assert (tmp_path / "a.onnx").stat().st_size < 2000
    assert external.library.read_bytes() == inline.library.read_bytes()


def test_a_header_of_the_users_own_is_not_replaced(compile_with, tmp_path):
    (tmp_path / "m.h").write_text("precious")
    with pytest.raises(tilewright.InputError, match="did not write"):
        compile_with()
    assert (tmp_path / "m.h").read_text() == "precious"


def test_verify_allows_for_rounding_beside_a_pole(tmp_path):
    n = Net()
    n.returning(n.Div(1.0, n.MatMul(n.input(300, 500), n.weights(500, 300))))
    assert tilewright.compile(n.save(tmp_path / "m.onnx"), tmp_path / "m.so", verify=True).verified


def test_python_arguments(compile_with):
    assert (
        compile_with(threads=np.int64(2), input_shapes={"image": np.array([1, 3, 24, 24])}).threads
        == 2
    )
    for flags in ({"threads": True}, {"threads": 2.0}, {"input_shapes": [1, 3]}, {"tuning_log": 5}):
        with pytest.raises(tilewright.InputError):
            compile_with(**flags)


def test_code_that_has_since_failed_its_check_is_not_shipped(compile_with, model, log, sql):
    crown(sql, log, unroll=3, order="rows", prefetch="ahead")
    stale = compile_with().tasks[2]
    workload = Workload.of(load_model(model))
    code = (
        Space(list(workload.tasks)[2], make_target(threads=2))
        .restore(stale.template, stale.knobs)
        .build()
    )
    sql(log, "CREATE TABLE t AS SELECT * FROM trials WHERE code_hash = 'old'")
    sql(log, "UPDATE t SET id = 'again', code_hash = ?, status = 'wrong_result'", code.hash)
    sql(log, "UPDATE t SET created_at = created_at * 2")
    sql(log, "INSERT INTO trials SELECT * FROM t")
    assert compile_with().tasks[2].knobs != stale.knobs
