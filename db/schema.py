"""The log's tables. docs/reference/log-format.md explains each column.

Ids are hashes or UUIDs, never counters, so two logs merge by a plain union.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
)

VERSION_TABLE = "tilewright_version"
REVISIONS = ("0001", "0002", "0003", "0004")  # oldest first
ADDED_IN = {
    "trials.slowdown": "0002",
    "model_tasks.layers": "0003",
    "nights": "0003",
    "choices": "0004",
}

metadata = MetaData()
_PLACE = ("task_id", "machine_id", "target", "threads", "created_at")


def _id() -> Column[str]:
    return Column("id", Text, primary_key=True)


def _text(name: str) -> Column[str]:
    return Column(name, Text, nullable=False)


def _link(table: str, *, key: bool = False, optional: bool = False) -> Column[str]:
    return Column(
        f"{table}_id", Text, ForeignKey(f"{table}s.id"), primary_key=key, nullable=optional
    )


def _platform() -> list[Column[str] | Column[int]]:
    return [
        _link("machine"),
        _text("target"),
        Column("threads", Integer, nullable=False),
        Column("created_at", BigInteger, nullable=False),
    ]


machines = Table("machines", metadata, _id(), _text("description"))
tasks = Table("tasks", metadata, _id(), _text("key"), _text("title"))
models = Table("models", metadata, _id(), _text("content_hash"), _text("name"), _text("inputs"))
model_tasks = Table(
    "model_tasks",
    metadata,
    _link("model", key=True),
    _link("task", key=True),
    Column("count", Integer, nullable=False),
    Column("layers", Text),
)
runs = Table("runs", metadata, _id(), *_platform(), _text("release"), _text("settings"))
run_models = Table("run_models", metadata, _link("run", key=True), _link("model", key=True))
trials = Table(
    "trials",
    metadata,
    _id(),
    _link("run"),
    _link("task"),
    *_platform(),
    _text("template"),
    Column("template_version", Integer, nullable=False),
    _text("knobs"),
    Column("is_fallback", Boolean, nullable=False),
    Column("code_hash", Text),
    _text("cache_state"),
    Column("predicted_seconds", Double),
    Column("seconds", Double),
    _text("samples"),
    _text("status"),
    Column("error", Text),
    Column("slowdown", Double),
    Index("trials_by_task", *_PLACE),
    Index("trials_by_code", "code_hash", *_PLACE),
)
verdicts = Table(
    "verdicts",
    metadata,
    _id(),
    _link("run"),
    _link("task"),
    _link("model", optional=True),
    _link("trial"),
    *_platform(),
    Column("seconds", Double, nullable=False),
    Column("fallback_seconds", Double),
    _text("evidence"),
    Index("verdicts_by_task", *_PLACE),
    Index("verdicts_by_trial", "trial_id"),
)
nights = Table(
    "nights",
    metadata,
    _id(),
    _link("model"),
    *_platform(),
    _text("library"),
    _text("outcome"),
    Column("seconds", Double, nullable=False),
    Column("previous_seconds", Double),
)
choices = Table(
    "choices",
    metadata,
    _id(),
    _link("run"),
    _link("model"),
    *_platform(),
    _text("region"),
    _text("title"),
    _text("layers"),
    _text("alternative"),
    _text("evidence"),
    Index("choices_by_model", "model_id", "machine_id", "target", "threads"),
)

# Each comes after those that it refers to.
TABLES = (machines, tasks, models, model_tasks, runs, run_models, trials, verdicts, nights, choices)
