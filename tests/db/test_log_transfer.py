"""`log export`, `import`, `merge` and `prune`."""

import json
import random
import shutil
from pathlib import Path

import pytest

import tilewright
from support.nets import Net
from support.paths import FIXTURES
from support.tuning import DENSE
from tilewright.codegen.targets.target import make_target
from tilewright.compiler.choose import choose_all
from tilewright.compiler.workload import Workload
from tilewright.db.address import log_address
from tilewright.db.log import TuningLog
from tilewright.db.records import Verdict
from tilewright.db.run import new_id
from tilewright.graph.frontends.load import load_model


@pytest.fixture
def export(log, cli, tmp_path):
    assert cli("log", "export", log, "-o", tmp_path / "all.jsonl").code == 0
    return tmp_path / "all.jsonl"


def added(done):
    return sum(json.loads(done.out)["added"].values())


def test_an_export_comes_back_whole_and_only_once(export, new_log, log, cli, sql):
    rows = len(export.read_text().splitlines()) - 1
    assert added(cli("log", "import", export, "-o", new_log, "--json")) == rows
    assert added(cli("log", "import", export, export, "-o", new_log, "--json")) == 0
    assert cli("log", "export", new_log).out == export.read_text()
    for table in ("machines", "tasks", "model_tasks", "runs", "trials", "verdicts"):
        assert set(sql(new_log, f"SELECT * FROM {table}")) == set(
            sql(log, f"SELECT * FROM {table}")
        )


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("log-*/log.*")), ids=lambda p: p.parent.name + p.suffix
)
def test_all_that_was_released_can_be_merged(path, new_log, cli):
    assert cli("log", "merge", path, "-o", new_log).code == 0
    shown = json.loads(cli("log", "show", new_log, "--json").out)
    recorded = json.loads(path.with_name("contents.json").read_text())
    assert {task["id"]: task["trials"] for task in shown["tasks"]} == recorded["trials"]


def test_more_tuning_only_adds_lines(export, log, model, cli):
    tilewright.tune(model, log, trials=4, threads=2, tuner="random")
    before, after = export.read_text().splitlines(), cli("log", "export", log).out.splitlines()
    assert [line for line in after if line in before] == before != after
    assert isinstance(json.loads(next(x for x in after if '"knobs"' in x))["knobs"], dict)


@pytest.mark.parametrize(
    "saved",
    [
        lambda lines: ("\ufeff" + "\r\n".join(lines)).encode(),
        lambda lines: "\r\n".join(lines).encode("utf-16"),
        lambda lines: "\n\n".join(["", *reversed(lines), *lines, " "]).encode(),
        lambda lines: "\n".join(lines).replace('"count":1', '"count":1.0').encode(),
    ],
    ids=["bom", "powershell", "shuffled", "numbers"],
)
def test_an_export_as_people_save_it(saved, export, new_log, cli):
    clean = export.read_text()
    export.write_bytes(saved(clean.splitlines()))
    assert cli("log", "import", export, "-o", new_log).code == 0
    assert cli("log", "export", new_log).out == clean


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda line: line[:-30], "cut short"),
        (lambda line: "<<<<<<< HEAD", "merge conflict"),
        (lambda line: "[1]", "not a JSON object"),
        (lambda line: line.replace('"verdicts"', '"verdict"'), "Did you mean 'verdicts'"),
        (lambda line: line.replace('"threads"', '"thread"'), "Did you mean 'threads'"),
        (lambda line: line.replace('"threads":2,', ""), "lacks 'threads'"),
        (lambda line: line.replace('"threads":2', '"threads":"2"'), "a whole number"),
        (lambda line: line.replace('"threads":2', '"threads":true'), "a whole number"),
        (lambda line: line.replace('"threads":2', f'"threads":{2**40}'), "a whole number"),
        (lambda line: json.dumps(json.loads(line) | {"seconds": float("nan")}), "a number"),
        (lambda line: line.replace('"trial_id":"', '"trial_id":"x'), "no line of 'trials'"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_imported(spoil, message, export, cli, tmp_path):
    *lines, last = export.read_text().splitlines()
    (bad := tmp_path / "bad.jsonl").write_text("\n".join([*lines, spoil(last)]))
    other = Path(shutil.copy(FIXTURES / "log-0002/log.db", tmp_path / "other.db"))
    for destination in (other, tmp_path / "new.db"):
        done = cli("log", "import", export, bad, "-o", destination)
        assert (done.code, f"bad.jsonl, line {len(lines) + 1}: " in done.err) == (2, True)
        assert message in done.err
    assert other.read_bytes() == (FIXTURES / "log-0002/log.db").read_bytes()
    assert not (tmp_path / "new.db").exists()


def test_a_merge_that_fails_half_way_adds_nothing(new_log, log, cli, sql, tmp_path):
    cli("log", "merge", FIXTURES / "log-0002/log.db", "-o", new_log)
    before = cli("log", "export", new_log).out
    shutil.copy(log, broken := tmp_path / "broken.db")
    sql(broken, "DROP TABLE nights")
    assert cli("log", "merge", log, broken, "-o", new_log).code == 2
    assert cli("log", "export", new_log).out == before


def test_no_log_or_export_is_overwritten_by_mistake(export, log, cli, tmp_path):
    shutil.copy(log, other := tmp_path / "other.db")
    before = [path.read_bytes() for path in (log, other, export)]
    assert "not an export" in cli("log", "export", log, "-o", other).err
    assert "overwrite an input" in cli("log", "export", log, "-o", log).err
    assert "log import" in cli("tune", "--op", DENSE, "-o", export).err
    assert "named like an export" in cli("log", "merge", log, "-o", export).err
    assert "Added nothing" in cli("log", "merge", log, "-o", log).out
    assert [path.read_bytes() for path in (log, other, export)] == before
    export.write_text('{"tilewright_log": "0099"}\n')
    assert "newer Tilewright" in cli("log", "show", export).err


@pytest.mark.parametrize("order", [1, -1])
def test_the_newest_verdict_wins_a_merge(order, log, new_log, cli, sql, tmp_path):
    shutil.copy(log, later := tmp_path / "later.db")
    sql(later, "UPDATE verdicts SET id = id || 'x', created_at = created_at + 1e9, seconds = 7.0")
    cli("log", "merge", *[log, later][::order], "-o", new_log)
    shown = json.loads(cli("log", "show", new_log, "--json").out)
    assert [task["best_seconds"] for task in shown["tasks"]] == [7.0] * 3


def test_a_winner_that_broke_is_exported_once_however_many_nights_it_won(log, cli, sql):
    def verdicts():
        return cli("log", "export", log, "--best").out.count('"table":"verdicts"')

    sql(log, "UPDATE trials SET status = 'crash'")
    before = verdicts()
    sql(log, "CREATE TABLE later AS SELECT * FROM verdicts")
    sql(log, "UPDATE later SET id = id || 'x', created_at = created_at + 1e9")
    sql(log, "INSERT INTO verdicts SELECT * FROM later")
    assert verdicts() == before > 0


def test_the_best_export_is_small_and_compiles_to_the_same_bytes(log, model, export, cli, tmp_path):
    cli("log", "export", log, "--best", "-o", best := tmp_path / "best.jsonl")
    assert best.stat().st_size < min(8000, export.stat().st_size / 2)
    libraries = [
        tilewright.compile(
            model, tmp_path / "m.so", tuning_log=x, threads=2, strict=True
        ).library.read_bytes()
        for x in (log, best)
    ]
    assert libraries[0] == libraries[1]
    for source in (best, export):  # the whole export fills in what the other leaves out
        cli("log", "import", source, "-o", tmp_path / "again.db")
    assert cli("log", "export", tmp_path / "again.db").out == export.read_text()


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """A log of one dense layer, and models with it and with near shapes that may borrow."""
    folder, workloads = tmp_path_factory.mktemp("layers"), []
    for rows in (24, 32, 40):
        n = Net()
        path = n.returning(n.MatMul(n.input(rows, 48), n.weights(48, 40))).save(
            folder / f"{rows}.onnx"
        )
        workloads.append(Workload.of(load_model(path)))
    tilewright.tune(
        [folder / "24.onnx", folder / "32.onnx"], folder / "log.db", trials=30, threads=1
    )
    return folder / "log.db", workloads


def scramble(log, sql, rng):
    """A random history: winners for all or for one model, stale ones, and later failures."""
    names = [row[1] for row in sql(log, "PRAGMA table_info(trials)")]
    trials = [dict(zip(names, row, strict=True)) for row in sql(log, "SELECT * FROM trials")]
    models = [None, None, *(row[0] for row in sql(log, "SELECT id FROM models"))]
    sql(log, "DELETE FROM verdicts")
    for at, trial in enumerate(rng.sample(trials, rng.choice([1, 8, 8]))):
        place = [trial[name] for name in ("machine_id", "target", "threads")]
        ids = [new_id(), trial["run_id"], trial["task_id"], rng.choice(models), trial["id"]]
        sql(log, "INSERT INTO verdicts VALUES (?,?,?,?,?,?,?,?,?,1.0,2.0,'{}')", *ids, *place, at)
        for later in range(rng.choice([0, 1, 1, 2])):
            status = rng.choice(["ok", "crash", "wrong_result", "run_timeout"])
            row = trial | {"id": new_id(), "status": status, "slowdown": 9.0}
            row["created_at"] += later + 1
            sql(log, f"INSERT INTO trials VALUES ({','.join('?' * len(row))})", *row.values())
        if rng.random() < 0.3:
            sql(log, "UPDATE trials SET code_hash = ? WHERE id = ?", new_id(), trial["id"])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.quick_sample(2)
def test_pruning_and_the_best_export_change_no_choice(seed, layers, new_log, cli, sql, tmp_path):
    def picks(address):
        with TuningLog(log_address(str(address))) as log:
            choices = [choose_all(log, workload, make_target(threads=1)) for workload in layers[1]]
        return [(c.status, c.reason, c.built.code.hash) for own in choices for c in own.values()]

    scramble(source := shutil.copy(layers[0], tmp_path), sql, random.Random(seed))
    cli("log", "merge", source, "-o", new_log)
    before = picks(new_log)
    cli("log", "export", new_log, "--best", "-o", tmp_path / "best.jsonl")
    assert picks(tmp_path / "best.jsonl") == before

    words = ("log", "prune", new_log, "--keep", 1, "--keep-days", 0, "--json")
    planned, done = json.loads(cli(*words, "--dry-run").out), json.loads(cli(*words).out)
    assert planned == done and done["deleted"] >= 15
    assert sql(new_log, "SELECT count(*) FROM trials") == [(done["kept"],)]
    assert picks(new_log) == before


def test_pruning_keeps_the_recent_and_the_fastest_and_frees_room(layers, cli, sql, tmp_path):
    log = Path(shutil.copy(layers[0], tmp_path))
    assert "Deleted 0 trials" in cli("log", "prune", log, "--keep", 1).out
    sql(
        log,
        "UPDATE trials SET created_at = created_at - 31 * 86400000000, error = hex(zeroblob(9000))",
    )
    fastest = "SELECT min(slowdown) FROM trials GROUP BY task_id"
    size, before = log.stat().st_size, sql(log, fastest)
    cli("log", "prune", log, "--keep", 2)
    assert sql(log, fastest) == before and log.stat().st_size < size * 0.7


def test_a_run_can_crown_a_trial_that_was_pruned_meanwhile(layers, new_log, cli, sql):
    cli("log", "merge", layers[0], "-o", new_log)
    with TuningLog(log_address(new_log), write=True) as log:
        task, platform = log.tuned()[0]
        trial = log.winner(task.id, platform).trial
        run = log.start_run(platform, "", [], {})
        sql(new_log, "DELETE FROM verdicts")
        sql(new_log, "DELETE FROM trials")
        run.add_verdicts([Verdict(trial, 1.0, 2.0)], {})
        assert log.winner(task.id, platform).trial == trial
