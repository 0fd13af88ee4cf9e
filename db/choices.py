"""Reads which alternative each region of a model's graph has been given."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from tilewright.db import schema
from tilewright.db.connection import Database
from tilewright.db.mixes import BUDGET_REGION
from tilewright.db.records import Platform, RegionChoice, decoded


@dataclass(frozen=True)
class LoggedChoice:
    """One row of the table `choices`."""

    id: str
    model_id: str
    platform: Platform
    choice: RegionChoice

    @property
    def is_mix(self) -> bool:
        """Whether it holds the formats for an error budget, and is not about a region."""
        return self.choice.region.startswith(BUDGET_REGION)


def choices_in_force(
    database: Database, connection: sa.Connection, where: Mapping[str, object]
) -> Iterator[LoggedChoice]:
    """The newest choice for each model, platform and region. `where` has values of columns."""
    if not database.has(schema.choices):
        return
    c, seen = schema.choices.c, set[object]()
    columns = (column for column in c if column.name != "evidence")
    query = sa.select(*columns).where(*(c[name] == value for name, value in where.items()))
    for row in connection.execute(query.order_by(c.created_at.desc(), c.id.desc())):
        platform = Platform(row.machine_id, row.target, row.threads)
        place = (row.model_id, platform, row.region)
        if place not in seen and isinstance(row.region, str):  # or else it is damaged
            seen.add(place)
            names = decoded(row.layers)
            layers = tuple(map(str, names)) if isinstance(names, list) else ()
            choice = RegionChoice(row.region, row.title, layers, row.alternative)
            yield LoggedChoice(row.id, row.model_id, platform, choice)
