"""The log of one machine: a table beside the state."""

from collections.abc import Sequence

import msgspec
from sqlalchemy import func, insert, select

from harvestry.events import Event
from harvestry.state.database import Database, delete_in
from harvestry.state.schema import events as log


class TableLog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def append(self, events: Sequence[Event]) -> None:
        if events:
            with self._database.write() as db:
                db.execute(insert(log), [msgspec.structs.asdict(event) | {"offset": None} for event in events])

    def read(self, limit: int, after: int = 0) -> list[Event]:
        with self._database.read() as db:
            rows = db.execute(select(log).where(log.c.offset > after).order_by(log.c.offset).limit(limit))
            return [Event(**row) for row in rows.mappings()]

    def acknowledge(self, events: Sequence[Event]) -> None:
        with self._database.write() as db:
            delete_in(db, log.c.offset, [event.offset for event in events])

    def backlog(self) -> int:
        with self._database.read() as db:
            return db.execute(select(func.count()).select_from(log)).scalar_one()
