"""Connections, transactions and migrations."""

import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from sqlalchemy import (
    URL,
    Column,
    Connection,
    Row,
    Select,
    Table,
    create_engine,
    delete,
    event,
    insert,
    select,
    text,
)

from harvestry.errors import HarvestryError
from harvestry.state.schema import REVISION, meta

T = TypeVar("T")
_MOST_PARAMETERS = 5000


class Database:
    def __init__(self, file: Path) -> None:
        # Parameters hold harvested text, which must not reach an error message.
        self._engine = create_engine(
            URL.create("sqlite", database=str(file)), connect_args={"timeout": 600}, hide_parameters=True
        )
        event.listen(self._engine, "connect", _configure)
        if self._revision() != REVISION:
            with FileLock(file.with_suffix(".lock")):
                self._migrate()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One snapshot, which waits for no writer."""
        with self._engine.connect() as db:
            db.exec_driver_sql("BEGIN")
            yield db

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self._engine.begin() as db:
            db.exec_driver_sql("BEGIN IMMEDIATE")
            yield db

    def scrub(self) -> None:
        """Leave no deleted byte in the file or its write-ahead log."""
        with self._engine.connect() as db:
            db.exec_driver_sql("VACUUM")
            if db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]:
                raise HarvestryError("another program holds the state open; close it, then run `harvestry audit`")

    def close(self) -> None:
        self._engine.dispose()

    def _revision(self) -> str | None:
        with self.read() as db:
            if not self._engine.dialect.has_table(db, "alembic_version"):
                return None
            return db.execute(text("SELECT version_num FROM alembic_version")).scalar()

    def _migrate(self) -> None:
        # Alembic takes long to import, and most runs need none of it.
        from alembic import command, config

        if (self._revision() or "") > REVISION:
            raise HarvestryError("this home was written by a newer harvestry; upgrade harvestry to open it")
        with self._engine.connect() as db:
            db.exec_driver_sql("PRAGMA journal_mode=WAL")
        with self.write() as db:
            settings = config.Config(attributes={"connection": db})
            settings.set_main_option("script_location", "harvestry.state:migrations")
            command.upgrade(settings, "head")


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # `read` and `write` begin the transactions.
    connection.execute("PRAGMA secure_delete=ON")
    connection.execute("PRAGMA cache_size=-32000")


def batches(values: Iterable[T], size: int = _MOST_PARAMETERS) -> Iterator[list[T]]:
    listed = list(values)
    return (listed[start : start + size] for start in range(0, len(listed), size))


def select_in(
    db: Connection, query: Select[*tuple[Any, ...]], column: Column[Any], values: Iterable[Any]
) -> list[Row[*tuple[Any, ...]]]:
    return [row for batch in batches(values) for row in db.execute(query.where(column.in_(batch)))]


def delete_in(db: Connection, column: Column[Any], values: Iterable[Any]) -> None:
    for batch in batches(values):
        db.execute(delete(column.table).where(column.in_(batch)))


def insert_all(db: Connection, table: Table, rows: Collection[tuple[Any, ...]]) -> None:
    """Each row has the table's columns in their order."""
    if rows:
        names = table.columns.keys()
        db.execute(insert(table), [dict(zip(names, row, strict=True)) for row in rows])


def get_meta(db: Connection, key: str) -> str | None:
    return db.execute(select(meta.c.value).where(meta.c.key == key)).scalar()


def set_meta(db: Connection, key: str, value: str | None) -> None:
    delete_in(db, meta.c.key, [key])
    if value is not None:
        insert_all(db, meta, [(key, value)])


def count_up(db: Connection, key: str) -> int:
    value = int(get_meta(db, key) or 0) + 1
    set_meta(db, key, str(value))
    return value
