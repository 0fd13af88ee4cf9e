"""A new log does not cost the user a file that has the name of its journal."""

import pytest

from tilewright.db.sqlite import JOURNAL_STARTS, check_writable

TUNE = ("tune", "--op", "dense m=2 k=3 n=4", "--trials", 0, "-o")


@pytest.mark.parametrize("suffix", ["-wal", "-journal"])
@pytest.mark.parametrize("empty_log", [False, True])
def test_no_log_is_created_beside_a_foreign_journal(suffix, empty_log, cli, tmp_path):
    log, foreign = tmp_path / "new.db", tmp_path / f"new.db{suffix}"
    foreign.write_text("mine")
    if empty_log:
        log.touch()
    done = cli(*TUNE, log)
    assert (done.code, "Move that file away" in done.err) == (2, True)
    assert (foreign.read_text(), log.exists()) == ("mine", empty_log)


@pytest.mark.parametrize("start", JOURNAL_STARTS)
def test_the_journal_of_a_logs_first_commit_is_its_own(start, tmp_path):
    (tmp_path / "new.db").touch()
    (tmp_path / "new.db-journal").write_bytes(start + bytes(504))
    check_writable(tmp_path / "new.db")
