"""The first schema."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Integer, LargeBinary, String, Text

revision = "0001"
down_revision = None


def _table(name: str, primary: list[str], indexed: list[str], /, **types: Any) -> None:
    columns: list[Column[Any]] = [
        Column(
            column,
            kind,
            nullable=False,
            primary_key=column in primary,
            index=column in indexed,
            unique=(name, column) == ("sources", "name"),
        )
        for column, kind in types.items()
    ]
    op.create_table(name, *columns, sqlite_autoincrement=name == "events")


def upgrade() -> None:
    Id, Big = String(32), BigInteger
    _table("meta", ["key"], [], key=Text, value=Text)
    _table("sources", ["id"], [], id=Id, name=Text, data=Text)
    ledger = {"id": Id, "source": Id, "key": Text, "stamp": Text, "digest": Id, "version": Big, "pending": Boolean}
    _table("items", ["id"], ["source", "pending"], **ledger)
    _table("problems", [], ["item"], item=Id, source=Id, name=Text, status=Text, reason=Text)
    _table("cursors", ["source", "key"], [], source=Id, key=Text, stamp=Text)
    _table("events", ["offset"], [], offset=Integer, item=Id, source=Id, version=Big, digest=Id, size=Big)
    _table("threads", ["id"], ["source"], id=Id, source=Id, documents=Integer, entries=LargeBinary)
    _table("links", ["key", "thread"], ["thread"], key=Id, thread=Id)
    chunks = {"id": Id, "generation": Integer, "thread": Id, "source": Id, "language": Text, "data": LargeBinary}
    _table("chunks", ["id", "generation"], ["thread"], **chunks)
    _table("outbox", ["chunk"], [], chunk=Id)
    _table("members", [], ["member"], source=Id, origin=Text, principal=Text, member=Text)
