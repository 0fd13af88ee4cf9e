"""The log's format, which every later release must read."""

import json
import shutil
import socket
import sqlite3
from dataclasses import replace
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

import tilewright
from support import processes
from support.paths import FIXTURES
from tilewright.db import migrations, schema
from tilewright.db.log import TuningLog
from tilewright.db.records import Platform

RELEASED = sorted(FIXTURES.glob("log-*"))


def test_the_migrations_give_the_schema(log):
    with TuningLog(log) as opened, opened.database.transaction() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": schema.VERSION_TABLE}
        )
        assert compare_metadata(context, schema.metadata) == []
    revisions = ScriptDirectory(str(Path(migrations.__file__).parent)).walk_revisions()
    assert [script.revision for script in revisions] == list(reversed(schema.REVISIONS))
    assert [folder.name for folder in RELEASED] == [f"log-{name}" for name in schema.REVISIONS]


def test_sqlite_gets_its_settings_by_keyword_as_python_3_15_demands(log, monkeypatch):
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda path, /, **settings: connect(path, **settings))
    with TuningLog(log) as opened:
        assert len(opened.machines()) == 1


def test_what_a_run_records(log, sql):
    assert sql(log, "SELECT count FROM model_tasks ORDER BY count") == [(1,), (1,), (2,)]
    assert sql(log, "SELECT name, length(content_hash) FROM models") == [("small.onnx", 64)]
    assert sql(log, "PRAGMA foreign_key_check") == []
    for samples, seconds, code_hash in sql(log, "SELECT samples, seconds, code_hash FROM trials"):
        assert min(json.loads(samples)) - 1e-9 <= seconds <= max(json.loads(samples)) + 1e-9
        assert len(code_hash) == 32
    ((description,),) = sql(log, "SELECT description FROM machines")
    assert set(json.loads(description)) == {"model", "core", "features", "l1", "l2", "l3"}
    assert f'"{socket.gethostname()}"' not in description


def test_a_clock_set_back_does_not_bury_a_verdict(log, sql):
    sql(log, "UPDATE verdicts SET created_at = created_at * 2")
    task, *where = sql(log, "SELECT task_id, machine_id, target, threads FROM verdicts")[0]
    with TuningLog(log, write=True) as opened:
        platform = Platform(*where)
        verdict = replace(opened.verdicts(task, platform)[0], seconds=123.0)
        opened.start_run(platform, "", [], {}).add_verdicts([verdict], {})
        assert opened.verdicts(task, platform)[0] == verdict


def test_a_commit_that_was_killed_half_way_is_undone(log, model, tmp_path):
    script = f"""
import os, sqlite3
link = sqlite3.connect({str(log)!r})
link.execute("PRAGMA cache_size = 1")
link.execute("DELETE FROM verdicts")
link.execute("UPDATE trials SET error = zeroblob(100000)")
os._exit(0)
"""
    processes.python("-c", script)
    assert (tmp_path / "log.db-journal").exists()
    tilewright.compile(model, tmp_path / "m.so", tuning_log=log, threads=2, strict=True)


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_a_released_log_is_read_whole_and_can_grow(folder, tmp_path, cli, sql):
    log = Path(shutil.copy(folder / "log.db", tmp_path))
    model, recorded = folder / "model.onnx", json.loads((folder / "contents.json").read_text())
    shown = json.loads(cli("log", "show", log, "--json").out)
    assert {task["id"]: task["trials"] for task in shown["tasks"]} == recorded["trials"]

    def compiled():
        flags = {"tuning_log": log, "machine": recorded["machine"], "verify": True}
        return tilewright.compile(model, tmp_path / "m.so", **flags).tasks

    # The ids show that keys are unchanged. Knobs that are newer than the log may be added.
    for task in compiled():
        template, knobs = recorded["winners"][task.id]
        assert task.schedule in ("tuned", "stale")
        assert (task.template, task.knobs | knobs) == (template, task.knobs)
    assert log.read_bytes() == (folder / "log.db").read_bytes()

    before = set(sql(log, "SELECT id, knobs, samples FROM trials"))
    tilewright.tune(model, log, trials=1, threads=1, tuner="random")
    assert before < set(sql(log, "SELECT id, knobs, samples FROM trials"))
    after = compiled()  # a new race may have changed an alternative, and with it the tasks
    assert {task.id for task in after} <= recorded["trials"].keys()
    assert {task.schedule for task in after} <= {"tuned", "stale"}


def test_migration_relates_each_earlier_time_to_its_fallback(tmp_path, sql):
    log = Path(shutil.copy(FIXTURES / "log-0001" / "log.db", tmp_path))
    before = sql(log, "SELECT * FROM trials ORDER BY id")
    with TuningLog(log, write=True):
        after = sql(log, "SELECT * FROM trials ORDER BY id")
    assert [row[:-1] for row in after] == before
    fallbacks = dict(sql(log, "SELECT task_id, seconds FROM trials WHERE is_fallback"))
    for task_id, seconds, slowdown in sql(log, "SELECT task_id, seconds, slowdown FROM trials"):
        assert slowdown == seconds / fallbacks[task_id]
