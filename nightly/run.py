"""The whole of `nightly`."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from tilewright.files import check_replaceable
from tilewright.nightly.job_file import Job, flags_to_keys
from tilewright.nightly.pipeline import Pipeline, timestamp
from tilewright.nightly.release_store import ReleaseStore
from tilewright.nightly.render import REPORT_PAGE
from tilewright.nightly.signals import InterruptGuard
from tilewright.nightly.summary import SUMMARIES, Summary, write_summaries
from tilewright.notices import notices

REPORT = "report.html"


def run_nightly(job: Job, started: float, tell: Callable[[str], None]) -> Summary:
    """`started` is on the monotonic clock. Once the output is open, errors go into the summary."""
    started_at, report = timestamp(), None
    for name, kind in {**SUMMARIES, REPORT: REPORT_PAGE}.items():
        check_replaceable(job.output / name, kind)
    with _noting() as noted, ReleaseStore(job.output) as store, InterruptGuard() as stop:
        pipeline = Pipeline(job, store, tell)
        with pipeline.capturing_errors(), stop.allowed():
            pipeline.work(started)
        release = pipeline.publish()
        with pipeline.capturing_errors():
            pipeline.record()
        if pipeline.builds and not stop.asked:
            with pipeline.capturing_errors(), stop.allowed():
                from tilewright.nightly.report.page import write_report  # slow to import

                write_report(job.log, job.output / REPORT)
                report = REPORT
        summary = Summary(
            started_at=started_at,
            seconds=time.monotonic() - started,
            interrupted=stop.asked,
            log=str(job.log),
            release=release,
            report=report,
            trials=pipeline.rounds.trials,
            libraries=tuple(map(pipeline.summarise, job.library_specs)),
            errors=tuple(pipeline.errors),
            notices=tuple(noted),
        )
        with pipeline.capturing_errors():
            write_summaries(summary, job.output)
    return replace(summary, errors=tuple(pipeline.errors))


@contextmanager
def _noting() -> Iterator[dict[str, None]]:
    """Nobody watches a nightly job, so its notices go into the summary, each once."""
    noted: dict[str, None] = {}

    def note(record: logging.LogRecord) -> bool:
        record.msg, record.args = flags_to_keys(record.getMessage()), ()
        new = record.msg not in noted
        noted[record.msg] = None
        return new

    notices.addFilter(note)
    try:
        yield noted
    finally:
        notices.removeFilter(note)
