"""No spelling of an address shows its password, or puts it in a file's name."""

import json
from pathlib import Path

import pytest

import tilewright
from support.nights import HEAD
from tilewright.db.address import log_address

SECRET = "Sekr3t"
DENSE = "dense m=2 k=3 n=4"
MALFORMED = [
    spelling.replace("PW", SECRET)
    for spelling in (
        "team:PW@127.0.0.1/db",
        "team:PW@127.0.0.1",
        "team:PW@127.0.0.1/tuning.db",
        "team:PW/x@127.0.0.1",
        "team:a PW b@127.0.0.1/db",
        "team:PW,x@127.0.0.1/db",
        "//team:PW@127.0.0.1/db",
        "postgresql//team:PW@127.0.0.1/db",
        "postgresql:team:PW@127.0.0.1/db",
        "postgresql:/team:PW@127.0.0.1/db",
        "postgresql:///team:PW@127.0.0.1/db",
        "postgresql;//team:PW@127.0.0.1/db",
        r"postgresql:\\team:PW@127.0.0.1\db",
        "'postgresql://team:PW@127.0.0.1/db'",
        "URL=postgresql://team:PW@127.0.0.1/db",
        "postgresql://team:PW/db",
        "postgresql://team:PW@127.0.0.1:port/db",
        "postgresql://127.0.0.1/db;password=PW",
        "postgresql://127.0.0.1/db&password=PW",
        "postgresql://127.0.0.1/db password=PW",
        "postgresql://127.0.0.1/db?sslmode=require?password=PW",
        "jdbc:postgresql://127.0.0.1/db?user=team&password=PW",
        "sqlite://team:PW@127.0.0.1/db",
        "sqlite:///team:PW@127.0.0.1",
        "tcp://team:PW@127.0.0.1:8786",
        "Host=127.0.0.1;Password=PW",
        "Server=127.0.0.1;UID=team;Pwd={a;PW}",
        "host=127.0.0.1 password = 'a PW'",
        '{"host": "127.0.0.1", "password": "PW"}',
        "postgresql://team;PW@127.0.0.1/db",
        "postgresql://team%3APW@127.0.0.1/db",
        "postgresql://team/PW@127.0.0.1",
        "postgresql://team@PW@127.0.0.1/db",
        "127.0.0.1:5432:db:team:PW",
    )
]
# Only where a log is expected can these be told from other text.
MALFORMED_LOGS = [
    spelling.replace("PW", SECRET)
    for spelling in (
        "team:PW",
        "team/PW@127.0.0.1",
        "team:PW%40127.0.0.1",
        "host=127.0.0.1;pass=PW",
        "postgresql://team PW@127.0.0.1/db",
    )
]


@pytest.fixture(autouse=True)
def _offline_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for connecting in ("db.connection.PostgresServer", "measure.cluster.membership.DaskClient"):
        monkeypatch.setattr(f"tilewright.{connecting}", lambda _: pytest.fail("It was accepted."))


def assert_refused_discreetly(done):
    assert (done.code, SECRET.lower() in (done.out + done.err).lower()) == (2, False), done
    assert {path.name for path in Path().iterdir()} <= {"job.toml"}


@pytest.mark.parametrize("address", MALFORMED + MALFORMED_LOGS)
def test_as_a_log(address, cli, model):
    for words in [
        ("log", "show", address),
        ("log", "export", address),
        ("log", "merge", "a.db", "-o", address),
        ("log", "prune", address),
        ("log", "upgrade", address),
        ("report", address, "-o", "report.html"),
        ("tune", "--op", DENSE, "--trials", 0, "-o", address),
        ("compile", model, "-o", "m.so", "--tuning-log", address),
    ]:
        assert_refused_discreetly(cli(*words))


@pytest.mark.parametrize("address", MALFORMED)
@pytest.mark.quick_sample(9)
def test_in_the_wrong_place(address, cli, model, library):
    tune = ("tune", "--op", DENSE, "-o", "log.db")
    for words in [
        (address,),
        (f"--log={address}",),
        ("log", address),
        ("log", "show", "log.db", address),
        ("log", "show", "log.db", *address.split()),
        ("log", "export", "log.db", "-o", address),
        ("report", "log.db", "-o", f"{address}.html"),
        ("nightly", address),
        ("tasks", address),
        ("run", address),
        ("run", library, "--outputs", address),
        ("compile", model, "-o", f"{address}.so"),
        *((*tune, flag, address) for flag in ("--cluster", "--target", "--trials", "--tasks")),
    ]:
        assert_refused_discreetly(cli(*words))


def test_a_usage_error_does_not_quote_a_url_with_a_user(cli):
    address = f"postgresql://team {SECRET}@127.0.0.1/db"
    for words in [("log", address), ("log", "show", "log.db", *address.split())]:
        assert_refused_discreetly(cli(*words))


@pytest.mark.parametrize("address", MALFORMED)
@pytest.mark.quick_sample(9)
def test_in_a_job_file(address, cli):
    text, model = json.dumps(address), '[[models]]\npath = "m.onnx"\n'
    for content in [
        HEAD.replace('"tuning.db"', text) + model,
        HEAD.replace('"tuning.db"', f"[{text}]") + model,
        HEAD.replace('"tuning.db"', f'{{user = "team", key = "{SECRET}"}}') + model,
        HEAD.replace('"tuning.db"', text[:-1]) + model,
        HEAD.replace('"artifacts"', text) + model,
        HEAD + model.replace('"m.onnx"', text),
        *(f"{HEAD}{key} = {text}\n{model}" for key in ("cluster", "trials", "timeout", text)),
        *(f"{HEAD}{model}{key} = {text}" for key in ("name", "machine", "targets")),
    ]:
        Path("job.toml").write_text(content)
        assert_refused_discreetly(cli("nightly", "job.toml"))


@pytest.mark.parametrize("address", MALFORMED)
def test_in_python_exceptions_and_their_causes(address, model):
    for call in [
        lambda: tilewright.tune(op=DENSE, output=address),
        lambda: tilewright.tune(op=DENSE, output=Path(address)),
        lambda: tilewright.tune(op=DENSE, cluster=address),
        lambda: tilewright.tune(op=DENSE, time=address),
        lambda: tilewright.tune(op=DENSE, trials=address),
        lambda: tilewright.compile(model, "m.so", tuning_log=address),
        lambda: tilewright.compile(model, "m.so", target=address),
        lambda: tilewright.compile(address, "m.so"),
        lambda: tilewright.load(address),
    ]:
        with pytest.raises(tilewright.InputError) as caught:
            call()
        error = caught.value
        while error:
            assert SECRET not in f"{error} {error!r}"
            error = error.__cause__ or error.__context__
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("key", ["password", "Password", "pwd", "sslpassword", "pasword"])
def test_a_server_is_shown_without_its_secret_settings(key):
    address = log_address(f"postgresql://team@db/tuning?sslmode=require&{key}=a%20{SECRET}")
    assert str(address) == f"postgresql://team@db/tuning?sslmode=require&{key}=***"


@pytest.mark.parametrize(
    "name", ["tuning", "my log", "2026-01-01T02:00.db", "net@v2.db", "lr=3/log.db", "a:b@c/log.db"]
)
def test_a_file_with_an_unusual_name_is_still_a_log(name):
    Path("a:b@c").mkdir()
    assert log_address(name) == Path(name)
