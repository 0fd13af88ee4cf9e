"""`log prune`: deletes old trials that were neither winners nor near it."""

from dataclasses import dataclass

import sqlalchemy as sa

from tilewright.db import schema
from tilewright.db.address import Address
from tilewright.db.connection import Database
from tilewright.db.retention import is_last_failure, ranked_trials
from tilewright.db.run import now
from tilewright.errors import InputError, TilewrightError

DAY = 24 * 3600 * 10**6


@dataclass(frozen=True)
class Pruned:
    """The numbers of trials that pruning deleted and kept."""

    deleted: int
    kept: int


def prune(address: Address, keep: int, days: int, dry_run: bool = False) -> Pruned:
    """Deletes trials, except each task's `keep` fastest and those of the last `days`.

    It also keeps every trial that has a verdict, and any failure that is the latest trial of its
    code.
    """
    if keep < 1 or days < 0:
        raise InputError(
            "Pruning keeps at least one trial. Give --keep from 1, --keep-days from 0."
        )
    Database(address).close()  # writing would create a log that is missing
    t, count = schema.trials.c, sa.select(sa.func.count()).select_from(schema.trials)
    with Database(address, "read" if dry_run else "write") as database:
        ranked = ranked_trials(database.columns(schema.trials)["slowdown"])
        needless = sa.except_(
            sa.select(ranked.c.id).where(ranked.c.rank > min(keep, 2**31 - 1)),
            sa.select(schema.verdicts.c.trial_id),
            sa.select(t.id).where(is_last_failure()).correlate(None),
        )
        deletable = (t.id.in_(needless), t.created_at < max(0, now() - days * DAY))
        with database.transaction() if dry_run else database.bulk_transaction() as connection:
            total = connection.scalar(count) or 0
            if dry_run:
                deleted = connection.scalar(count.where(*deletable)) or 0
            else:
                deleted = connection.execute(schema.trials.delete().where(*deletable)).rowcount
        if deleted and not dry_run:
            try:
                database.shrink()
            except TilewrightError as error:
                raise TilewrightError(
                    f"{deleted:,} trials were deleted, but the file could not shrink. {error}"
                ) from None
    return Pruned(deleted, total - deleted)
