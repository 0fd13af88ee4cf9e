"""The first schema. It is spelt out, so that later changes to schema.py leave it as it is."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

# A "?" marks a column that may be null. Those before the "|" form the primary key.
PLATFORM = "machine_id target threads:int created_at:big"
TABLES = {
    "machines": "id | description",
    "tasks": "id | key title",
    "models": "id | content_hash name inputs",
    "model_tasks": "model_id task_id | count:int",
    "runs": f"id | {PLATFORM} release settings",
    "run_models": "run_id model_id |",
    "trials": f"id | run_id task_id {PLATFORM} template template_version:int knobs "
    "is_fallback:bool code_hash? cache_state predicted_seconds:real? seconds:real? samples "
    "status error?",
    "verdicts": f"id | run_id task_id model_id? trial_id {PLATFORM} seconds:real "
    "fallback_seconds:real? evidence",
}
TYPES = {
    "": sa.Text,
    "int": sa.Integer,
    "big": sa.BigInteger,
    "real": sa.Double,
    "bool": sa.Boolean,
}


def _column(spec: str, key: bool) -> sa.Column[Any]:
    name, _, kind = spec.rstrip("?").partition(":")
    links = [sa.ForeignKey(f"{name.removesuffix('_id')}s.id")] if name.endswith("_id") else []
    return sa.Column(name, TYPES[kind], *links, primary_key=key, nullable=spec.endswith("?"))


def upgrade() -> None:
    for table, columns in TABLES.items():
        keys, others = (part.split() for part in columns.split("|"))
        op.create_table(table, *(_column(spec, spec in keys) for spec in keys + others))
    for table in ("trials", "verdicts"):
        index = ["task_id", "machine_id", "target", "threads", "created_at"]
        op.create_index(f"{table}_by_task", table, index)
