"""Adds each trial's time relative to its task's fallback."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

WHERE = ("task_id", "machine_id", "target", "threads")


def upgrade() -> None:
    op.add_column("trials", sa.Column("slowdown", sa.Double, nullable=True))
    # Earlier trials were timed by themselves, so the best that can be had is a plain quotient.
    names = (*WHERE, "is_fallback", "status", "seconds", "slowdown")
    trials, link = sa.table("trials", *map(sa.column, names)), op.get_bind()
    place = [trials.c[name] for name in WHERE]
    timed = (trials.c.status == "ok") & (trials.c.seconds > 0)
    fallbacks = sa.select(*place, sa.func.min(trials.c.seconds)).where(timed, trials.c.is_fallback)
    for *values, seconds in link.execute(fallbacks.group_by(*place)).all():
        same = [column == value for column, value in zip(place, values, strict=True)]
        link.execute(
            trials.update().where(timed, *same).values(slowdown=trials.c.seconds / seconds)
        )
