"""A log that a team shares: on a server, with several writers, and with a password."""

import json
import shutil

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import tilewright
from support import processes
from support.paths import FIXTURES
from support.postgres import PASSWORD, Postgres
from support.tuning import DENSE
from tilewright.db import schema
from tilewright.db.address import log_address
from tilewright.db.connection import Database, migrate
from tilewright.db.log import TuningLog
from tilewright.db.records import Platform

WRITER = """
import sys
from tilewright.db.address import log_address
from tilewright.db.log import TuningLog
from tilewright.db.records import ModelRecord, Platform, TaskUse, Trial, Verdict

address, me = sys.argv[1:]
print(flush=True)
input()
with TuningLog(log_address(address), write=True) as log:
    tasks = [TaskUse(name, "{}", name) for name in "ab"][:: 1 if int(me) % 2 else -1]
    run = log.start_run(Platform("m", "t", 1), "{}", [ModelRecord("m", "", "", "{}", tasks)], {})
    for n in range(150):
        timed = (None, "warm", None, 1.0, "[]", "ok", None)
        run.add_trial(trial := Trial(f"{me}-{n}", "a", "t", 1, "{}", False, *timed))
        if n % 10 == 0:
            run.add_verdicts([Verdict(trial, 1.0, 1.0)], {})
"""


@pytest.mark.slow
def test_four_writers_create_one_log_and_lose_nothing(new_log, sql):
    writers = [processes.start_python("-c", WRITER, new_log, me, stdin=-1) for me in range(4)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    assert [writer.communicate(timeout=200)[1] for writer in writers] == [""] * 4
    ids = [row[0] for row in sql(new_log, "SELECT id FROM trials ORDER BY created_at")]
    assert sorted(ids) == sorted(f"{me}-{n}" for me in range(4) for n in range(150))
    assert sql(new_log, "SELECT count(*), count(DISTINCT created_at) FROM verdicts") == [(60, 60)]


@pytest.mark.slow
def test_four_runs_of_tune_lose_nothing(new_log, model, sql, tmp_path):
    words = ("-m", "support.load", "tune", model, "-o", new_log, "--trials", 8, "--json")
    runs = [processes.start_python(*words, "--tuner", "random", "--seed", n) for n in range(4)]
    done = [run.communicate(timeout=300) for run in runs]
    assert [run.returncode for run in runs] == [0] * 4, done
    trials = sum(json.loads(out)["trials"] for out, _ in done)
    assert sql(new_log, "SELECT count(*), count(DISTINCT run_id) FROM trials") == [(trials, 4)]
    tilewright.compile(model, tmp_path / "m.so", tuning_log=new_log, strict=True, verify=True)


def test_every_command_takes_a_url_and_keeps_its_password(server, model, cli, tmp_path):
    url, job = server.new_database(), tmp_path / "job.toml"
    job.write_text(f'log=" {url}"\noutput="out"\ntime="1h"\ntrials=0\n[[models]]\npath="{model}"')
    for words in [
        ("tune", model, "-o", url, "--trials", 6),
        ("tune", model, "-o", url, "--trials", 0, "--json"),
        ("compile", model, "-o", tmp_path / "m.so", "--tuning-log", url, "--strict"),
        ("nightly", job),
        ("report", url, "-o", tmp_path / "report.html"),
        ("log", "show", url),
        ("log", "export", url, "-o", tmp_path / "all.jsonl"),
        ("log", "export", url, "--best"),
        ("log", "import", tmp_path / "all.jsonl", "-o", url, "--json"),
        ("log", "merge", url, "-o", tmp_path / "copy.db"),
        ("log", "merge", url, tmp_path / "copy.db", "-o", url),
        ("log", "prune", url),
        ("log", "upgrade", url),
    ]:
        done = cli(*words)
        assert (done.code, PASSWORD in done.out + done.err) == (0, False), (words, done)
    written = [path for path in tmp_path.rglob("*") if path.is_file() and path != job]
    assert [path for path in written if PASSWORD.encode() in path.read_bytes()] == []
    result = tilewright.tune(op=DENSE, output=sa.make_url(url), trials=0)
    assert result.log == url.replace(PASSWORD, "***")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "log show postgresql://team:{password}x@{host}/postgres",
            "password authentication failed",
        ),
        ("log show postgres://team:{password}@{host}/absent", "does not exist"),
        ("log show postgresql://team@{host}/postgres?password={password}", "holds no tuning log"),
        ("log show postgresql://team:x@{password}@{host}/postgres", "as %40"),
        ("log show postgresql://team@{host}/postgres?password=x@{password}", "as %40"),
        ("log show jdbc:postgresql://{host}/postgres?password={password}", "neither a path"),
        ("log show password={password}", "neither a path"),
        ("log show postgresql://team:{password}/postgres", "Cannot read the log's URL"),
        ("log show postgresql:/team:{password}@{host}/postgres", "lost a slash"),
        ("log show postgresql+nodriver://team:{password}@{host}/postgres", "[postgres]"),
        ("log show postgresql://team:{password}@{host}/postgres?colour=red", "colour"),
        ("log show mysql://team:{password}@{host}/postgres", "PostgreSQL URL"),
        ("log show log.db postgresql://team:{password}@{host}/postgres", "extra argument"),
        ("tasks postgresql://team:{password}@{host}/postgres", "does not exist"),
        ("report log.db -o postgresql://team:{password}@{host}/postgres", "looks like a URL"),
    ],
)
def test_no_error_shows_the_password(words, message, server, cli):
    done = cli(*words.format(password=PASSWORD, host=f"127.0.0.1:{server.port}").split())
    assert done.code in (1, 2) and message in done.err
    assert PASSWORD not in done.err + done.out


def test_a_sqlite_url_is_its_file(log, cli):
    assert cli("log", "show", f"sqlite:///{log}").out == cli("log", "show", log).out != ""


def test_a_servers_log_is_upgraded_only_on_request(server, cli, log, sql):
    url = server.new_database()
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection:
        migrate(connection, "0001")
    engine.dispose()
    refused = cli("log", "merge", log, "-o", url)
    assert (refused.code, "log upgrade" in refused.err) == (2, True)
    assert cli("log", "show", url).code == 0
    assert sql(url, "SELECT * FROM tilewright_version") == [("0001",)]

    newest = schema.REVISIONS[-1]
    assert json.loads(cli("log", "upgrade", url, "--json").out) == {
        "before": "0001",
        "after": newest,
    }
    assert "already" in cli("log", "upgrade", url).out
    assert cli("log", "merge", log, "-o", url).code == 0
    with Database(log_address(url)) as database, database.transaction() as connection:
        options = {"version_table": schema.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, schema.metadata) == []


@pytest.mark.parametrize("revision", schema.REVISIONS[:-1])
def test_a_file_is_upgraded_and_a_missing_one_is_not_made(revision, tmp_path, cli):
    old = shutil.copy(FIXTURES / f"log-{revision}/log.db", tmp_path)
    before = cli("log", "export", old).out
    assert f"from the format {revision}" in cli("log", "upgrade", old).out
    assert cli("log", "export", old).out == before
    for command in ("upgrade", "prune"):
        assert cli("log", command, tmp_path / "none.db").code == 2
    assert not (tmp_path / "none.db").exists()


def test_another_programs_database_is_left_alone(server, cli, sql):
    sql(url := server.new_database(), "CREATE TABLE runs (name text)")
    done = cli("tune", "--op", DENSE, "-o", url)
    assert (done.code, "empty database" in done.err) == (2, True)
    words = ("tune", "--op", DENSE, "--trials", 0, "-o", f"{url}?options=-csearch_path%3Dtuning")
    assert "Create the schema" in cli(*words).err
    sql(url, "CREATE SCHEMA tuning")
    assert (cli(*words).code, sql(url, "SELECT count(*) FROM tuning.trials")) == (0, [(1,)])


def test_a_writer_outlives_a_restart_of_the_server(server):
    with Postgres() as own, TuningLog(log_address(own.new_database()), write=True) as log:
        own.stop()
        with pytest.raises(tilewright.TilewrightError, match="that the server is running"):
            log.machines()
        own.start()
        log.start_run(Platform("a\0b", "t", 1), "{}", [], {})
        assert list(log.machines()) == ["a\ufffdb"]
