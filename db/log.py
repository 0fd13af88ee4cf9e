"""Reading and writing the log. Every write is its own transaction."""

import json
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa

from tilewright.db import schema
from tilewright.db.connection import Database
from tilewright.db.records import ModelRecord, Outcome, Platform, TaskUse, Trial, Verdict
from tilewright.version import VERSION


def new_id() -> str:
    return str(uuid.uuid4())


def _now() -> int:
    return time.time_ns() // 1000


def _at(table: sa.Table, task_id: str, platform: Platform) -> list[sa.ColumnElement[bool]]:
    wanted = {"task_id": task_id, **asdict(platform)}
    return [table.c[name] == value for name, value in wanted.items()]


def _add_if_new(connection: sa.Connection, table: sa.Table, **row: object) -> None:
    same = [column == row[column.name] for column in table.primary_key]
    if connection.execute(sa.select(table).where(*same)).first() is None:
        connection.execute(table.insert().values(row))


class TuningLog:
    def __init__(self, path: Path, *, write: bool = False) -> None:
        self.database = Database(path, write=write)
        columns: dict[str, sa.ColumnElement[Any]] = dict(schema.trials.c.items())
        if self.database.revision == "0001":  # reading never migrates
            columns["slowdown"] = sa.null()
        self._trial = [columns[field.name] for field in fields(Trial)]
        self._outcome = [columns[name] for name in Outcome._fields]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.database.close()

    def rows(self, query: sa.Select[*tuple[Any, ...]]) -> Sequence[sa.Row[*tuple[Any, ...]]]:
        with self.database.transaction() as connection:
            return connection.execute(query).all()

    def machines(self) -> dict[str, str]:
        """Each machine's description, by its name."""
        return {row.id: row.description for row in self.rows(sa.select(schema.machines))}

    def platforms(self, task_ids: Sequence[str]) -> list[Platform]:
        """Where any of these tasks has a winner, the most recently tuned first."""
        v = schema.verdicts.c
        where = (v.machine_id, v.target, v.threads)
        query = sa.select(*where).where(v.task_id.in_(task_ids)).group_by(*where)
        return [
            Platform(*row) for row in self.rows(query.order_by(sa.func.max(v.created_at).desc()))
        ]

    def tuned(
        self, platform: Platform | None = None, most: int | None = None
    ) -> list[tuple[TaskUse, Platform]]:
        """The tasks that have a winner, on one platform or on any. The latest tuned is first."""
        v, t = schema.verdicts.c, schema.tasks.c
        columns = (t.id, t.key, t.title, v.machine_id, v.target, v.threads)
        query = (
            sa.select(*columns)
            .join_from(schema.verdicts, schema.tasks)
            .where(*(v[name] == x for name, x in (asdict(platform) if platform else {}).items()))
            .group_by(*columns)
            .order_by(sa.func.max(v.created_at).desc())
        )
        return [(TaskUse(*row[:3]), Platform(*row[3:])) for row in self.rows(query.limit(most))]

    def outcomes(self, task_id: str, platform: Platform, most: int | None = None) -> list[Outcome]:
        """Newest first."""
        query = sa.select(*self._outcome).where(*_at(schema.trials, task_id, platform))
        query = query.order_by(schema.trials.c.created_at.desc()).limit(most)
        return list(map(Outcome._make, self.rows(query)))

    def latest_trial(self, task_id: str, platform: Platform, code_hash: str) -> Trial | None:
        """The last trial of some machine code, if it has had one."""
        t = schema.trials.c
        query = sa.select(*self._trial).where(
            *_at(schema.trials, task_id, platform), t.code_hash == code_hash
        )
        rows = self.rows(query.order_by(t.created_at.desc()).limit(1))
        return Trial(*rows[0]) if rows else None

    def verdicts(
        self, task_id: str, platform: Platform, model_ids: Sequence[str] | None = ()
    ) -> list[Verdict]:
        """Newest first: those for the task by itself, and those from inside the given models.

        None stands for all models.
        """
        v = schema.verdicts.c
        query = (
            sa.select(*self._trial, v.seconds, v.fallback_seconds, v.model_id)
            .join_from(schema.verdicts, schema.trials, v.trial_id == schema.trials.c.id)
            .where(*_at(schema.verdicts, task_id, platform))
            .order_by(v.created_at.desc(), v.id.desc())
        )
        if model_ids is not None:
            query = query.where(v.model_id.is_(None) | v.model_id.in_(model_ids))
        return [Verdict(Trial(*row[:-3]), *row[-3:]) for row in self.rows(query)]

    def start_run(
        self,
        platform: Platform,
        machine: str,
        models: Sequence[ModelRecord],
        settings: Mapping[str, object],
    ) -> "Run":
        run = Run(new_id(), platform, self.database)
        with self.database.transaction(write=True) as link:
            _add_if_new(link, schema.machines, id=platform.machine_id, description=machine)
            about = {"release": VERSION, "settings": json.dumps(settings), "created_at": _now()}
            _add_if_new(link, schema.runs, id=run.id, **asdict(platform), **about)
            for model in models:
                about = {"content_hash": model.content_hash, "inputs": model.inputs}
                _add_if_new(link, schema.models, id=model.id, name=model.name, **about)
                _add_if_new(link, schema.run_models, run_id=run.id, model_id=model.id)
                for task in model.tasks:
                    _add_if_new(link, schema.tasks, id=task.id, key=task.key, title=task.title)
                    use = {"model_id": model.id, "task_id": task.id, "count": task.count}
                    _add_if_new(link, schema.model_tasks, **use)
        return run


@dataclass(frozen=True)
class Run:
    """One invocation of `tune`, which appends to the log."""

    id: str
    platform: Platform
    database: Database
    by_task: Mapping[str, Platform] = field(default_factory=dict)  # where that is another one

    def platform_of(self, task_id: str) -> Platform:
        return self.by_task.get(task_id, self.platform)

    def add_trial(self, trial: Trial) -> None:
        platform = self.platform_of(trial.task_id)
        row = {**asdict(trial), **asdict(platform), "run_id": self.id, "created_at": _now()}
        with self.database.transaction(write=True) as connection:
            connection.execute(schema.trials.insert(), row)

    def add_verdicts(self, verdicts: Sequence[Verdict], evidence: Mapping[str, object]) -> None:
        """The results of one race: for a task, or for all the tasks of a model at once."""
        shared = {"run_id": self.id, "evidence": json.dumps(evidence)}
        newest = sa.select(sa.func.max(schema.verdicts.c.created_at))
        with self.database.transaction(write=True) as connection:
            for verdict in verdicts:
                platform = self.platform_of(task_id := verdict.trial.task_id)
                last = connection.scalar(newest.where(*_at(schema.verdicts, task_id, platform)))
                row = {
                    "id": new_id(),
                    "task_id": task_id,
                    "model_id": verdict.model_id,
                    "trial_id": verdict.trial.id,
                    # The newest verdict wins, so a clock that was set back must not bury this one.
                    "created_at": max(_now(), last + 1 if isinstance(last, int) else 0),
                    "seconds": verdict.seconds,
                    "fallback_seconds": verdict.fallback_seconds,
                }
                connection.execute(schema.verdicts.insert(), {**shared, **asdict(platform), **row})
