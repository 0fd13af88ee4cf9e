"""Decides for the tests whether the machine is busy, so that its real load does not."""

from dataclasses import replace

import pytest

from tilewright.cli.main import main
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.outcome import Timing
from tilewright.measure.timing.race import Race


class Load:
    """`busy` is a function that says so, or None for the truth."""

    def __init__(self, monkeypatch):
        self.busy, ask = (lambda: False), LocalRunner._ask

        def loaded(runner, limit, method, *arguments):
            if self.busy and method == "is_busy":
                return self.busy()
            answer = ask(runner, limit, method, *arguments)
            if self.busy and isinstance(answer, Timing | Race):
                return replace(answer, disturbed=self.busy())
            return answer

        monkeypatch.setattr(LocalRunner, "_ask", loaded)


if __name__ == "__main__":  # the command line, for a test that needs it in a process of its own
    Load(pytest.MonkeyPatch())
    main()
