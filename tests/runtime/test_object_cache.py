"""The cache of object files, which must never change what is linked."""

import pytest

from tilewright.codegen.link import linker
from tilewright.codegen.link.object_cache import cached


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "tilewright"


def test_an_entry_is_made_once_for_each_key(folder):
    results = [cached(b"a", lambda: b"1"), cached(b"a", lambda: b"2"), cached(b"b", lambda: b"3")]
    assert results == [b"1", b"1", b"3"]


@pytest.mark.parametrize("kept", [0, 10, -1])
def test_an_entry_that_is_cut_short_is_made_again(kept, folder):
    cached(b"key", lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:kept])
    assert cached(b"key", lambda: b"second") == cached(b"key", lambda: b"third") == b"second"


def test_a_folder_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file of the user's")
    assert (cached(b"key", lambda: b"1"), cached(b"key", lambda: b"2")) == (b"1", b"2")
    assert folder.read_text() == "a file of the user's"


def test_a_compiler_that_has_changed_behind_its_name_gets_a_new_entry(folder, tmp_path):
    compiler, real = tmp_path / "cc", " ".join(linker.find_compiler())
    counts = []
    for flags in ("", "", "-DUPGRADED"):
        compiler.write_text(f'#!/bin/sh\nexec {real} {flags} "$@"\n')
        compiler.chmod(0o755)
        linker._object_file.__wrapped__((str(compiler),), "pool.c")
        counts.append(len(list(folder.iterdir())))
    assert counts == [1, 1, 2]
