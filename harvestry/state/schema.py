"""The tables as they are today. A change here needs a migration, and a new `REVISION`."""

from sqlalchemy import BigInteger, Boolean, Column, Integer, LargeBinary, MetaData, String, Table, Text

REVISION = "0001"
Id = String(32)
metadata = MetaData()

meta = Table(
    "meta",
    metadata,
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

sources = Table(
    "sources",
    metadata,
    Column("id", Id, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("data", Text, nullable=False),
)

items = Table(
    "items",
    metadata,
    Column("id", Id, primary_key=True),
    Column("source", Id, nullable=False, index=True),
    Column("key", Text, nullable=False),
    Column("stamp", Text, nullable=False),
    Column("digest", Id, nullable=False),
    Column("version", BigInteger, nullable=False),
    Column("pending", Boolean, nullable=False, index=True),
)

problems = Table(
    "problems",
    metadata,
    Column("item", Id, nullable=False, index=True),
    Column("source", Id, nullable=False),
    Column("name", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("reason", Text, nullable=False),
)

cursors = Table(
    "cursors",
    metadata,
    Column("source", Id, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("stamp", Text, nullable=False),
)

events = Table(
    "events",
    metadata,
    Column("offset", Integer, primary_key=True),
    Column("item", Id, nullable=False),
    Column("source", Id, nullable=False),
    Column("version", BigInteger, nullable=False),
    Column("digest", Id, nullable=False),
    Column("size", BigInteger, nullable=False),
    sqlite_autoincrement=True,
)

threads = Table(
    "threads",
    metadata,
    Column("id", Id, primary_key=True),
    Column("source", Id, nullable=False, index=True),
    Column("documents", Integer, nullable=False),
    Column("entries", LargeBinary, nullable=False),
)

links = Table(
    "links",
    metadata,
    Column("key", Id, primary_key=True),
    Column("thread", Id, primary_key=True, index=True),
)

chunks = Table(
    "chunks",
    metadata,
    Column("id", Id, primary_key=True),
    Column("generation", Integer, primary_key=True),
    Column("thread", Id, nullable=False, index=True),
    Column("source", Id, nullable=False),
    Column("language", Text, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

outbox = Table("outbox", metadata, Column("chunk", Id, primary_key=True))

members = Table(
    "members",
    metadata,
    Column("source", Id, nullable=False),
    Column("origin", Text, nullable=False),
    Column("principal", Text, nullable=False),
    Column("member", Text, nullable=False, index=True),
)
