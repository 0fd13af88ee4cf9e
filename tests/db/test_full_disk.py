"""A disk that is really full: a small tmpfs, in a mount namespace of the test's own."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from support import processes
from support.nights import published, write_dense, write_job

MOUNT = 'mount -t tmpfs -o size=4m none "$0" && exec "$@"'


@pytest.fixture
def small_disk(tmp_path):
    """A process holds the namespace. Commands join it, and the test looks in through /proc."""
    (folder := tmp_path / "disk").mkdir()
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, folder, "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        with suppress(BrokenPipeError):
            holder.stdin.write(b"\n")
            holder.stdin.flush()
        if not holder.stdout.readline():
            pytest.skip("this system allows no mount namespace")

        def run(*words):
            enter = [
                "nsenter",
                f"--target={holder.pid}",
                "--user",
                "--mount",
                "--preserve-credentials",
            ]
            program = ["env", "-C", folder, sys.executable, *map(str, words)]
            return subprocess.run(
                [*enter, *program], env=processes.ENVIRONMENT, capture_output=True, text=True
            )

        yield Path(f"/proc/{holder.pid}/root{folder}"), run


def fill(folder, room=0):
    (filler := folder / "filler").unlink(missing_ok=True)
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    with filler.open("ab") as file:
        file.truncate(filler.stat().st_size - room)


@pytest.mark.slow
def test_a_full_disk_is_named_and_spoils_nothing(small_disk, log):
    folder, python = small_disk

    def command(*words):
        return python("-m", "support.load", *words)

    def trials():
        check = (
            "import sqlite3; print(*sqlite3.connect('tuning.db').execute('PRAGMA integrity_check'))"
        )
        assert python("-c", check).stdout == "('ok',)\n"
        shown = json.loads(command("log", "show", "tuning.db", "--json").stdout)
        return sum(task["trials"] for task in shown["tasks"])

    def refused(*words):
        done = command(*words)
        assert done.returncode == 1 and "Traceback" not in done.stderr, done
        assert "Make room" in done.stderr + done.stdout, done
        assert published(folder) == before

    write_dense(folder / "a.onnx")
    write_job(folder, {"path": "a.onnx", "threads": 1})
    assert command("nightly", "nightly.toml").returncode == 0
    write_dense(folder / "a.onnx", seed=1)
    before, count = published(folder), trials()

    fill(folder)
    refused("nightly", "nightly.toml")
    refused("log", "merge", log, "-o", "tuning.db")
    refused("log", "export", "tuning.db", "-o", "all.jsonl")
    assert trials() == count and not (folder / "all.jsonl").exists()

    fill(folder, room=72 << 10)  # it fills up in the middle of a run
    refused(
        "tune", "--op", "dense m=64 k=64 n=64", "-o", "tuning.db", "--tuner=random", "--trials=900"
    )
    assert trials() > count

    # The log has room elsewhere, and only the output has none.
    job = (folder / "nightly.toml").read_text()
    (folder / "nightly.toml").write_text(job.replace("tuning.db", str(log)))
    fill(folder, room=8 << 10)
    refused("nightly", "nightly.toml")

    (folder / "filler").unlink()
    assert command("nightly", "nightly.toml").returncode == 0
    assert published(folder)["a.so"] != before["a.so"]
