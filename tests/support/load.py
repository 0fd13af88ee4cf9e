"""Tells real workers whether the machine is busy, so that its real load decides no test."""

from dataclasses import replace

import pytest

from tilewright.cli.main import main
from tilewright.measure.local.runner import LocalRunner
from tilewright.measure.outcome import Timing
from tilewright.measure.requests import IsBusy
from tilewright.measure.timing.race import Race


class Load:
    """`busy` is a function that says so, or None for the truth."""

    def __init__(self, monkeypatch):
        self.busy, answer_of = (lambda: False), LocalRunner._answer

        def under_load(runner, index, request, due):
            answer = answer_of(runner, index, request, due)
            if self.busy and isinstance(request, IsBusy) and isinstance(answer, bool):
                return self.busy()
            if self.busy and isinstance(answer, Timing | Race):
                return replace(answer, disturbed=self.busy())
            return answer

        monkeypatch.setattr(LocalRunner, "_answer", under_load)


if __name__ == "__main__":  # the command line, for a test that needs it in a process of its own
    Load(pytest.MonkeyPatch())
    main()
