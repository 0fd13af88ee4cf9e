"""The summary of a nightly job, as JSON, Markdown and HTML."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from tilewright.files import FileKind, replace_texts
from tilewright.nightly.gate import Outcome
from tilewright.nightly.manifest import ReleaseAccuracy
from tilewright.nightly.render import page_kind, render

WORST_FIRST = ("failed", "regression", "skipped", "published", "unchanged")
SUMMARIES = {
    "summary.md": FileKind.starting_with("a summary", r"# .*\s+Tilewright's night of "),
    "summary.html": page_kind("a summary", r"<h1>.*</h1>\s*<p.*>\s*Tilewright's night of "),
    "summary.json": FileKind.starting_with(
        "a summary", r'\{\s*"ok":\s*\w+,\s*"started_at":\s*".*",\s*"seconds":.*,\s*"interrupted"'
    ),
}


@dataclass(frozen=True)
class LibrarySummary:
    """What a job did with one library."""

    library: str
    name: str
    machine: str | None
    target: str | None
    threads: int | None
    outcome: Outcome
    reason: str
    seconds: float | None
    previous_seconds: float | None
    changed_tasks: tuple[str, ...]  # whose schedule is not that of the library published before
    accuracy: ReleaseAccuracy | None  # of tonight's library, under an error budget
    previous_accuracy: ReleaseAccuracy | None  # of the one published before


@dataclass(frozen=True)
class Summary:
    """The result of a nightly job, as `summary.json` holds it."""

    started_at: str
    seconds: float
    interrupted: bool
    log: str
    release: str | None
    report: str | None
    trials: int
    libraries: tuple[LibrarySummary, ...]
    errors: tuple[str, ...]
    notices: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.errors and all(x.outcome not in WORST_FIRST[:2] for x in self.libraries)

    @property
    def ranked(self) -> list[LibrarySummary]:
        return sorted(self.libraries, key=lambda library: WORST_FIRST.index(library.outcome))

    @property
    def headline(self) -> str:
        counts = Counter(library.outcome for library in self.ranked)
        parts = [f"{n} {'regressed' if x == 'regression' else x}" for x, n in counts.items()]
        start = "Interrupted: " if self.interrupted else "With errors: " if self.errors else ""
        return start + ", ".join(parts)

    @property
    def has_budgets(self) -> bool:
        return any(x.accuracy or x.previous_accuracy for x in self.libraries)

    def as_json(self) -> dict[str, object]:
        fields = asdict(self)
        for library in () if self.has_budgets else fields["libraries"]:
            del library["accuracy"], library["previous_accuracy"]
        return {"ok": self.ok, **fields}


def write_summaries(summary: Summary, folder: Path) -> None:
    texts = {name: render(name, night=summary) for name in ("summary.md", "summary.html")}
    texts["summary.json"] = json.dumps(summary.as_json(), indent=2) + "\n"
    replace_texts({folder / name: (SUMMARIES[name], text) for name, text in texts.items()})
