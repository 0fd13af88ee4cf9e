"""A nightly job's output folder, which the user may keep files in too."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from support.nights import write_dense, write_job
from support.paths import FIXTURES
from tilewright.nightly import manifest
from tilewright.nightly.release_store import ReleaseStore

RELEASED = FIXTURES / "output-1"


def publish(output, times=1):
    (entry,) = manifest.listed_entries(RELEASED)
    for _ in range(times):
        with ReleaseStore(output) as store:
            for name in ("so", "h"):
                shutil.copy(RELEASED / f"old.{name}", store.draft(f"a.{name}"))
            store.publish([replace(entry, library="a.so", header="a.h")])


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_users_folders_are_neither_pruned_nor_counted(tmp_path):
    releases = tmp_path / "releases"
    files = [write(releases / name / "manifest.json", "{}") for name in ("0002", "00004", "2025")]
    files.append(write(releases / "0003"))
    shutil.copytree(RELEASED, releases / "20260101")
    (releases / "0005").symlink_to("20260101")
    before = names(releases)
    publish(tmp_path, 8)
    assert all(path.exists() for path in files)
    assert names(releases / "20260101") == names(RELEASED)
    assert sorted({*names(releases)} - {*before}) == ["0007", "0008", "0009", "0010", "0011"]


def test_the_users_files_outlive_the_release_that_they_are_in(tmp_path):
    publish(tmp_path)
    for name in ("notes/today.txt", "helper.so", "a.h"):
        write(tmp_path / "current" / name)
    publish(tmp_path, 7)
    assert names(tmp_path / "releases") == ["0001", "0004", "0005", "0006", "0007", "0008"]
    assert names(tmp_path / "releases/0001") == ["a.h", "helper.so", "notes"]
    assert (tmp_path / "current/helper.so").read_text() == "mine"


@pytest.mark.parametrize("target", ["releases/0002", "releases/0099", "../saved"])
def test_a_night_goes_on_after_current_was_pointed_at_another_release(target, tmp_path):
    publish(output := tmp_path / "out", 3)
    shutil.copytree(output / "current", tmp_path / "saved")
    (output / "current").unlink()
    (output / "current").symlink_to(target)
    publish(output)
    assert (output / "current").readlink() == Path("releases/0004")
    assert names(tmp_path / "saved") == names(output / "current")


@pytest.mark.parametrize(
    ("file", "link"),
    [
        *((f"summary.{ending}", None) for ending in ("md", "html", "json")),
        ("report.html", None),
        ("releases", None),
        ("current", None),
        ("current/app.py", None),
        ("current/manifest.json", None),
        ("releases/0001/app.py", "releases/0001"),
        ("live/app.py", "live"),
    ],
)
def test_a_job_does_not_start_over_the_users_files(file, link, tmp_path, cli):
    write_dense(tmp_path / "a.onnx")
    path = write(tmp_path / "artifacts" / file, '{"ok": true}')
    if link:
        (tmp_path / "artifacts/current").symlink_to(link)
    done = cli("nightly", write_job(tmp_path, {"path": "a.onnx"}))
    assert (done.code, "did not write" in done.err, path.read_text()) == (2, True, '{"ok": true}')
    assert not (tmp_path / "tuning.db").exists()


def test_the_drafts_of_a_killed_job_are_cleared(tmp_path):
    write(tmp_path / ".tilewright-drafts/release/a.so", "half")
    write(tmp_path / f".tilewright-{'0' * 32}", "half")
    (tmp_path / f".tilewright-{'1' * 32}").symlink_to("releases/0001")
    shutil.copytree(RELEASED, tmp_path / ".drafts/release")
    shutil.copy(RELEASED / "old.so", tmp_path / ".drafts")
    write(tmp_path / ".drafts/letter.txt")
    publish(tmp_path)
    assert names(tmp_path) == [".drafts", ".lock", "current", "releases"]
    assert names(tmp_path / ".drafts") == ["letter.txt"]
