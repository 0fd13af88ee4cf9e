"""Shows a run of `tune`: a live table on a terminal, and plain lines anywhere else."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tilewright.cli.output import table, warn
from tilewright.formatting import counted, gain, seconds
from tilewright.tuner.results import Progress, TunedTask

REDRAW_SECONDS = 0.25
LINE_SECONDS = 10


def task_table(tasks: Sequence[TunedTask]) -> Table:
    rows = [
        (
            *(task.id, task.title, task.count, task.trials),
            *(seconds(task.best_seconds), gain(task.best_seconds, task.fallback_seconds)),
        )
        for task in tasks
    ]
    return table(["task", "operator", ">layers", ">trials", ">best", ">gain"], rows)


def totals(tasks: Sequence[TunedTask]) -> str:
    text = counted(sum(task.trials for task in tasks), "trial")
    if failed := sum(sum(task.failures.values()) for task in tasks):
        text += f" ({failed} failed)"
    best = sum(task.count * (task.best_seconds or 0) for task in tasks)
    fallback = sum(task.count * (task.fallback_seconds or task.best_seconds or 0) for task in tasks)
    if best:
        text += f"; the layers take {seconds(best)}, {gain(best, fallback)} over their fallbacks"
    return text


def _status(progress: Progress) -> str:
    text = totals(progress.tasks)
    if progress.seconds_left is not None:
        text += f"; {progress.seconds_left:.0f} s left"
    if progress.trials_left is not None:
        text += f"; {counted(progress.trials_left, 'trial')} left"
    return text


@contextmanager
def display() -> Iterator[Callable[[Progress], None]]:
    console = Console(stderr=True)
    if not sys.stderr.isatty() or console.is_dumb_terminal:
        yield _Lines()
        return
    # No refresh thread: it would draw while a kernel is timed.
    with Live(console=console, auto_refresh=False, transient=True) as live:
        yield _LiveTable(live)


class _Lines:
    """Prints a line for each new best time, and the totals every `LINE_SECONDS`."""

    def __init__(self) -> None:
        self._best: dict[str, float | None] = {}
        self._last = 0.0

    def __call__(self, progress: Progress) -> None:
        stamp = f"[{progress.seconds:6.1f} s]"
        for task in progress.tasks:
            if self._best.get(task.id) != task.best_seconds:
                self._best[task.id] = best = task.best_seconds
                warn(
                    f"{stamp} {task.id} {task.title}: {counted(task.trials, 'trial')}, "
                    f"best {seconds(best)}, gain {gain(best, task.fallback_seconds)}"
                )
        if progress.seconds - self._last >= LINE_SECONDS:
            self._last = progress.seconds
            warn(f"{stamp} {_status(progress)}")


class _LiveTable:
    """Redraws the table of tasks in place, at most every `REDRAW_SECONDS`."""

    def __init__(self, live: Live) -> None:
        self._live, self._last = live, -math.inf

    def __call__(self, progress: Progress) -> None:
        if progress.seconds - self._last < REDRAW_SECONDS:
            return
        self._last = progress.seconds
        # The status comes first, and the slowest tasks next, in case the window is too short.
        tasks = list(progress.tasks)
        if len(tasks) > self._live.console.height - 3:
            tasks.sort(key=lambda task: -task.count * (task.best_seconds or 0))
        self._live.update(Group(Text(_status(progress)), task_table(tasks)), refresh=True)
