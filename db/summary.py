"""Summarises a log, for `log show`."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tilewright.db import schema
from tilewright.db.choices import LoggedChoice
from tilewright.db.log import TuningLog
from tilewright.db.mixes import NARROW_SUFFIX, MixPoint, MixRecord
from tilewright.db.records import Platform, decoded, duration
from tilewright.graph.ops import fast_math
from tilewright.notices import notices
from tilewright.runtime.manifest import LayerFormat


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
    superseded: bool  # whether only mixes of formats that are no longer in force run it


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
class BudgetSummary:
    """The formats in force for an error budget of one model on one platform."""

    model: str
    content_hash: str
    model_id: str
    mix_model_id: str  # of the model in these formats
    machine: str
    target: str
    threads: int
    max_error: float
    error: float
    layers: tuple[LayerFormat, ...]
    points: tuple[MixPoint, ...]  # the chosen mix first

    @property
    def platform(self) -> Platform:
        return Platform(self.machine, self.target, self.threads)

    @property
    def formats(self) -> dict[str, int]:
        return format_counts(self.layers)

    @property
    def wide_layers(self) -> list[LayerFormat]:
        return [layer for layer in self.layers if layer.wide]


@dataclass(frozen=True)
class LogSummary:
    """The summary of a log that `log show` prints."""

    runs: int
    machines: dict[str, object]
    models: tuple[dict[str, object], ...]
    tasks: tuple[TaskSummary, ...]
    regions: tuple[RegionSummary, ...]
    budgets: tuple[BudgetSummary, ...]  # the newest first


def summarise(log: TuningLog) -> LogSummary:
    uses: dict[str, dict[str, int]] = defaultdict(dict)
    u = schema.model_tasks.c
    for model_id, task_id, count in log.rows(sa.select(u.model_id, u.task_id, u["count"])):
        uses[model_id][task_id] = count
    rows = {row.id: row for row in log.rows(sa.select(schema.models))}
    budgets = tuple(filter(None, (_budget(choice, rows) for choice in log.budgets())))
    narrow = narrow_models(log)
    shown = rows.keys() - (narrow - {budget.mix_model_id for budget in budgets})
    models = tuple(
        {
            "name": m.name,
            "content_hash": m.content_hash,
            "inputs": decoded(m.inputs),
            "tasks": uses[m.id],
        }
        for m in rows.values()
        if m.id in shown
    )
    machines = {name: decoded(description) for name, description in log.machines().items()}
    ((runs,),) = log.rows(sa.select(sa.func.count()).select_from(schema.runs))
    tasks = _tasks(log, uses, narrow, budgets)
    return LogSummary(runs, machines, models, tuple(tasks), tuple(_regions(log)), budgets)


def narrow_models(log: TuningLog) -> set[str]:
    """The ids of the models that are mixes of another's formats, whether in force or not."""
    versions = defaultdict(list)
    for row in log.rows(sa.select(schema.models)):
        versions[row.content_hash, row.inputs].append(row)
    # A user's own model may have such a name too, but then its mixes have the suffix twice.
    return {
        row.id
        for own in versions.values()
        for row in sorted(own, key=lambda row: str(row.name).count(NARROW_SUFFIX))[1:]
        if str(row.name).endswith(NARROW_SUFFIX)
    }


def format_counts(layers: Iterable[LayerFormat]) -> dict[str, int]:
    """The number of layers in each format, the most common first."""
    return dict(Counter(layer.format for layer in layers).most_common())


def layers_in_formats(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} in {name}" for name, count in counts.items()) or "none"


def _budget(choice: LoggedChoice, models: Mapping[str, Any]) -> BudgetSummary | None:
    """The summary of a budget's row, or None and a notice if it is damaged."""
    record, model = MixRecord.of(choice.choice), models.get(choice.model_id)
    points = tuple(filter(_is_sound, record.points)) if record else ()
    has_chosen = record and points and points[0] is record.points[0]
    if not (model and record and has_chosen and 0 < record.max_error < 1):
        name = model.name if model else "a model"
        notices.warning(f"The record of {name}'s {choice.choice.title} is damaged. Tune it again.")
        return None
    return BudgetSummary(
        model=model.name,
        content_hash=model.content_hash,
        model_id=model.id,
        mix_model_id=record.model_id,
        machine=choice.platform.machine_id,
        target=choice.platform.target,
        threads=choice.platform.threads,
        max_error=record.max_error,
        error=points[0].error,
        layers=record.layers,
        points=points,
    )


def _rounds(key: str) -> bool:
    """Whether a task's key has rounded products or a cheaper function."""
    return '"op":"rounded"' in str(key) or f'"{fast_math.PREFIX}' in str(key)


def _is_sound(point: MixPoint) -> bool:
    return 0 <= point.seconds < math.inf and 0 <= point.error < math.inf


def _regions(log: TuningLog) -> Iterator[RegionSummary]:
    names = {row.id: row.name for row in log.rows(sa.select(schema.models))}
    for row in log.choices():
        choice, model = row.choice, names.get(row.model_id, "")
        where = (row.platform.machine_id, row.platform.target, row.platform.threads)
        yield RegionSummary(
            choice.region, choice.title, model, *where, choice.layers, choice.alternative
        )


def _tasks(
    log: TuningLog,
    uses: Mapping[str, Mapping[str, int]],
    narrow: Set[str],
    budgets: Sequence[BudgetSummary],
) -> list[TaskSummary]:
    names = {row.id: row.name for row in log.rows(sa.select(schema.models))}
    keys = log.rows(sa.select(schema.tasks.c.id, schema.tasks.c.key))
    # A mix's float32 task may also be that of a region's alternative, which no model lists.
    in_mixes = {task_id for model_id in narrow for task_id in uses.get(model_id, ())}
    in_mixes &= {task_id for task_id, key in keys if _rounds(key)}

    @functools.cache
    def in_force(platform: Platform) -> tuple[list[str] | None, set[str]]:
        """The ids of the models in force, with None for all, and of the superseded tasks."""
        mixes = {budget.mix_model_id for budget in budgets if budget.platform == platform}
        model_ids = names.keys() - (narrow - mixes)
        used = {task_id for model_id in model_ids for task_id in uses.get(model_id, ())}
        return sorted(model_ids) if narrow - mixes else None, in_mixes - used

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
        model_ids, superseded = in_force(platform.without_extension)
        winner = log.winner(task_id, platform, model_ids)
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
                superseded=task_id in superseded,
            )
        )
    return summaries
