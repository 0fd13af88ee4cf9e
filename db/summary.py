"""Summarises a log, for `log show`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import sqlalchemy as sa

from tilewright.db import schema
from tilewright.db.log import TuningLog
from tilewright.db.records import Platform, decoded, duration


@dataclass(frozen=True)
class Failures:
    """The failed trials of one kind, with the text of one."""

    kind: str
    count: int
    example: str


@dataclass(frozen=True)
class TaskSummary:
    """The trials and the winner of one task on one platform."""

    id: str
    title: str
    machine: str
    target: str
    threads: int
    trials: int
    failures: tuple[Failures, ...]
    template: str | None
    knobs: object
    raced_in: str | None  # the model that the winner holds for, if it is not for all
    best_seconds: float | None
    fallback_seconds: float | None


@dataclass(frozen=True)
class RegionSummary:
    """The alternative in force for a region of one model on one platform."""

    id: str
    title: str
    model: str
    machine: str
    target: str
    threads: int
    layers: tuple[str, ...]
    alternative: str


@dataclass(frozen=True)
class LogSummary:
    """The summary of a log that `log show` prints."""

    runs: int
    machines: dict[str, object]
    models: tuple[dict[str, object], ...]
    tasks: tuple[TaskSummary, ...]
    regions: tuple[RegionSummary, ...]


def summarise(log: TuningLog) -> LogSummary:
    uses: dict[str, dict[str, int]] = defaultdict(dict)
    u = schema.model_tasks.c
    for model_id, task_id, count in log.rows(sa.select(u.model_id, u.task_id, u["count"])):
        uses[model_id][task_id] = count
    models = tuple(
        {
            "name": m.name,
            "content_hash": m.content_hash,
            "inputs": decoded(m.inputs),
            "tasks": uses[m.id],
        }
        for m in log.rows(sa.select(schema.models))
    )
    machines = {name: decoded(description) for name, description in log.machines().items()}
    ((runs,),) = log.rows(sa.select(sa.func.count()).select_from(schema.runs))
    return LogSummary(runs, machines, models, tuple(_tasks(log)), tuple(_regions(log)))


def _regions(log: TuningLog) -> Iterator[RegionSummary]:
    names = {row.id: row.name for row in log.rows(sa.select(schema.models))}
    for row in log.choices():
        choice, model = row.choice, names.get(row.model_id, "")
        where = (row.platform.machine_id, row.platform.target, row.platform.threads)
        yield RegionSummary(
            choice.region, choice.title, model, *where, choice.layers, choice.alternative
        )


def _tasks(log: TuningLog) -> list[TaskSummary]:
    names = {row.id: row.name for row in log.rows(sa.select(schema.models))}
    t = schema.trials.c
    titles = {row.id: row.title for row in log.rows(sa.select(schema.tasks))}
    # Two queries, since the index alone gives the counts, and few trials fail.
    place = (t.task_id, t.machine_id, t.target, t.threads)
    counts = log.rows(sa.select(*place, sa.func.count()).group_by(*place))
    failed = sa.select(*place, t.status, sa.func.count(), sa.func.max(t.error))
    failures: dict[tuple[object, ...], list[Failures]] = defaultdict(list)
    for row in log.rows(
        failed.where(t.status != "ok").group_by(t.status, *place).order_by(t.status)
    ):
        failures[row[:4]].append(Failures(*row[4:]))

    summaries = []
    for task_id, *where, trials in sorted(counts, key=lambda row: (*row[1:4], row[0])):
        platform = Platform(*where)
        winner = log.winner(task_id, platform, None)
        summaries.append(
            TaskSummary(
                task_id,
                titles.get(task_id, ""),
                platform.machine_id,
                platform.target,
                platform.threads,
                trials=trials,
                failures=tuple(failures[task_id, *where]),
                template=winner.trial.template if winner else None,
                knobs=decoded(winner.trial.knobs) if winner else None,
                raced_in=names.get(winner.model_id) if winner else None,
                best_seconds=duration(winner.seconds) if winner else None,
                fallback_seconds=duration(winner.fallback_seconds) if winner else None,
            )
        )
    return summaries
