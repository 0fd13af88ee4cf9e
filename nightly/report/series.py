"""The data of the charts. No query here reads more than an index or a sample of the trials."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from tilewright.db import schema
from tilewright.db.log import TuningLog
from tilewright.db.records import duration
from tilewright.db.run import at
from tilewright.nightly.report.tables import Section, TaskRow

MOST_STEPS = 24  # of one operator's progress
SAMPLED_TRIALS, SAMPLED_OPERATORS = 1000, 50
LATEST = 2**57  # microseconds, in the year 6536; a later date is damage


@dataclass(frozen=True)
class Point:
    """One night or run in a trend chart."""

    moment: datetime
    seconds: float
    level: float  # its time over the first night's, from races alone wherever there were any
    rejected_level: float | None = None  # of a regression that was not published


def progress(log: TuningLog, operator: TaskRow) -> list[tuple[int, float]]:
    """A point for each new winner: (trials so far, its time over the fallback's)."""
    v, t = schema.verdicts.c, schema.trials.c
    query = sa.select(v.created_at, v.seconds, v.fallback_seconds).order_by(v.created_at)
    query = query.where(*at(schema.verdicts, operator.id, operator.platform), v.model_id.is_(None))
    steps = [(x, a / b) for x, a, b in log.rows(query) if duration(a) and duration(b)]
    stride = len(steps) // MOST_STEPS + 1
    counted = sa.select(sa.func.count()).where(*at(schema.trials, operator.id, operator.platform))
    points, trials, since = [], 0, -1
    for moment, slowdown in steps[::-stride][::-1]:
        trials += log.rows(counted.where(t.created_at > since, t.created_at <= moment))[0][0]
        points.append((max(1, trials), slowdown))
        since = moment
    return [*points, (max(1, operator.trials), points[-1][1])] if points else []


def predictions(log: TuningLog, operators: Sequence[TaskRow]) -> list[tuple[float, float]]:
    """The measured and the predicted seconds of each operator's latest trials."""
    t, pairs, chosen = schema.trials.c, [], operators[:SAMPLED_OPERATORS]
    for operator in chosen:
        query = sa.select(t.seconds, t.predicted_seconds).order_by(t.created_at.desc())
        query = query.where(*at(schema.trials, operator.id, operator.platform))
        rows = log.rows(query.limit(SAMPLED_TRIALS // len(chosen)))
        pairs += [(a, b) for a, b in rows if duration(a) and duration(b)]
    return pairs


def library_times(log: TuningLog, section: Section) -> dict[str, list[Point]]:
    """The time of each nightly library's published version after each night, by library."""
    if not log.database.has(schema.nights):
        return {}
    n, lines = schema.nights.c, defaultdict[str, list[Point]](list)
    query = sa.select(schema.nights).where(*(n[k] == x for k, x in vars(section.platform).items()))
    for row in log.rows(query.where(n.created_at.between(0, LATEST)).order_by(n.created_at)):
        if duration(row.seconds):
            own = lines[row.library]
            own.append(_after(own[-1] if own else None, row))
    return lines


def _after(last: Point | None, night: Any) -> Point:
    """The point for a night, given the one before.

    A machine's speed drifts from night to night, so the level moves by the ratio in a race.
    """
    moment, previous = _moment(night.created_at), duration(night.previous_seconds)
    level = last.level if last else 1
    if night.outcome == "published":
        before = previous or (last.seconds if last else night.seconds)
        return Point(moment, night.seconds, level * night.seconds / before)
    rejected = (
        level * night.seconds / previous if previous and night.outcome == "regression" else None
    )
    return Point(moment, previous or night.seconds, level, rejected)


def layer_times(log: TuningLog, section: Section) -> dict[str, list[Point]]:
    """The sum of each model's winners' times at the end of each run, by model."""
    v, place = schema.verdicts.c, section.platform
    targets = {operator.id: operator.platform.target for operator in section.operators}
    query = sa.select(v.run_id, v.task_id, v.target, v.seconds, v.created_at).order_by(v.created_at)
    query = query.where(v.machine_id == place.machine_id, v.threads == place.threads)
    rows = log.rows(
        query.where(v.target.in_(set(targets.values())), v.created_at.between(0, LATEST))
    )
    lines = {}
    for model in section.models:
        latest, by_run = dict[str, float](), dict[str, tuple[int, float]]()
        for run_id, task_id, target, seconds, created_at in rows:
            if task_id in model.tasks and targets.get(task_id) == target and duration(seconds):
                latest[task_id] = seconds * model.tasks[task_id]
                if len(latest) == len(model.tasks):
                    by_run[run_id] = created_at, sum(latest.values())
        if ends := sorted(by_run.values()):
            points = [Point(_moment(end), total, total / ends[0][1]) for end, total in ends]
            lines[f"{model.name} {model.inputs}"] = points
    return lines


def _moment(microseconds: int) -> datetime:
    return datetime.fromtimestamp(microseconds / 1e6, UTC)
