"""Cleaned content, its chunks, and the outbox that carries their changes to the index.

A thread here is a set of entries that are rebuilt together. Links say which items and keys lead to it.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, delete, func, select

from harvestry.records import Chunk
from harvestry.state.database import delete_in, get_meta, insert_all, select_in, set_meta
from harvestry.state.schema import chunks, items, links, outbox, problems, threads

_decode_chunk = msgspec.msgpack.Decoder(Chunk).decode


class Generation(Struct, frozen=True):
    """One build of the index, and the model that cut and embedded all of it."""

    number: int
    model: str
    weights: str  # A digest, which tells when a name has come to mean another model.


class Thread(Struct):
    id: str
    source: str
    entries: bytes
    keys: set[str]
    chunks: list[Chunk]


def live(db: Connection) -> Generation | None:
    stored = get_meta(db, "generation")
    return msgspec.json.decode(stored, type=Generation) if stored else None


def switch(db: Connection, generation: Generation | None) -> None:
    set_meta(db, "generation", msgspec.json.encode(generation).decode() if generation else None)
    keep_only(db, generation)
    db.execute(delete(outbox))


def keep_only(db: Connection, generation: Generation | None) -> None:
    db.execute(delete(chunks).where(chunks.c.generation != (generation.number if generation else 0)))


def linked(db: Connection, keys: Iterable[str]) -> dict[str, bytes]:
    """The entries of each thread that one of the keys leads to."""
    ids = {thread for (thread,) in select_in(db, select(links.c.thread), links.c.key, keys)}
    return {row.id: row.entries for row in select_in(db, select(threads.c.id, threads.c.entries), threads.c.id, ids)}


def replace(db: Connection, generation: Generation, old: Sequence[str], new: Sequence[Thread]) -> None:
    """Put threads in the place of others, and note in the outbox which chunks came and went."""
    query = select(chunks.c.id, chunks.c.generation)
    before = {id_ for id_, number in select_in(db, query, chunks.c.thread, old) if number == generation.number}
    for column in (threads.c.id, links.c.thread, chunks.c.thread):
        delete_in(db, column, old)
    insert_all(db, threads, [(t.id, t.source, len({c.document for c in t.chunks}), t.entries) for t in new])
    insert_all(db, links, [(key, thread.id) for thread in new for key in thread.keys])
    add_chunks(db, generation, [(thread.id, chunk) for thread in new for chunk in thread.chunks])
    post(db, before ^ {chunk.id for thread in new for chunk in thread.chunks})


def add_chunks(db: Connection, generation: Generation, new: Iterable[tuple[str, Chunk]]) -> None:
    encode = msgspec.msgpack.encode
    insert_all(db, chunks, [(c.id, generation.number, thread, c.source, c.language, encode(c)) for thread, c in new])


def load_chunks(db: Connection, generation: Generation, ids: Iterable[str]) -> dict[str, Chunk]:
    query = select(chunks.c.id, chunks.c.data).where(chunks.c.generation == generation.number)
    return {id_: _decode_chunk(data) for id_, data in select_in(db, query, chunks.c.id, ids)}


def chunk_ids(db: Connection, generation: Generation) -> set[str]:
    return set(db.scalars(select(chunks.c.id).where(chunks.c.generation == generation.number)))


def post(db: Connection, ids: set[str]) -> None:
    """The index may disagree with the state about these chunks."""
    delete_in(db, outbox.c.chunk, ids)
    insert_all(db, outbox, [(id_,) for id_ in ids])


def posted(db: Connection) -> list[str]:
    return list(db.scalars(select(outbox.c.chunk)))


def delivered(db: Connection, ids: Iterable[str]) -> None:
    delete_in(db, outbox.c.chunk, ids)


def thread_ids(db: Connection) -> list[str]:
    return list(db.scalars(select(threads.c.id)))


def load_threads(db: Connection, ids: Iterable[str]) -> Iterator[tuple[str, str, bytes]]:
    """(id, source, entries)"""
    query = select(threads.c.id, threads.c.source, threads.c.entries)
    return ((row.id, row.source, row.entries) for row in select_in(db, query, threads.c.id, ids))


def unaccounted(db: Connection) -> list[str]:
    """Items that are settled, yet have neither content nor a problem."""
    stored = select(links.c.key).join(threads, threads.c.id == links.c.thread)
    query = select(items.c.id).where(~items.c.pending, items.c.id.not_in(stored))
    return list(db.scalars(query.where(items.c.id.not_in(select(problems.c.item)))))


def without_chunks(db: Connection) -> int:
    """The number of threads that have documents, but no chunk."""
    query = select(func.count()).where(threads.c.documents > 0, threads.c.id.not_in(select(chunks.c.thread)))
    return db.execute(query).scalar_one()


def documents_by_source(db: Connection) -> dict[str, int]:
    query = select(threads.c.source, func.sum(threads.c.documents)).group_by(threads.c.source)
    return {source: int(count) for source, count in db.execute(query)}


def count_chunks(db: Connection, generation: Generation, by: Literal["source", "language"]) -> dict[str, int]:
    query = select(chunks.c[by], func.count()).where(chunks.c.generation == generation.number).group_by(chunks.c[by])
    return dict(db.execute(query).all())
