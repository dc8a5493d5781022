"""The ledger: every source item, the version that counts, and what became of it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Literal

from sqlalchemy import Connection, bindparam, delete, func, select, update

from harvestry.events import Event, payload_name
from harvestry.records import Problem
from harvestry.state.database import batches, delete_in, insert_all, select_in
from harvestry.state.schema import cursors, items, problems


def known(db: Connection, source: str) -> dict[str, tuple[str, str]]:
    """The stamp and digest of each key. A pending item has neither, since its event may never have been written."""
    query = select(items.c.key, items.c.stamp, items.c.digest, items.c.pending).where(items.c.source == source)
    return {key: ("", "") if pending else (stamp, digest) for key, stamp, digest, pending in db.execute(query)}


def announce(db: Connection, changes: Sequence[tuple[str, str, Event]]) -> None:
    """Enter (key, stamp, event) as pending. From here on, any older event of these items loses."""
    delete_in(db, items.c.id, [event.item for _, _, event in changes])
    insert_all(db, items, [(e.item, e.source, key, stamp, e.digest, e.version, True) for key, stamp, e in changes])


def restamp(db: Connection, stamps: Mapping[str, str]) -> None:
    if stamps:
        change = update(items).where(items.c.id == bindparam("item")).values(stamp=bindparam("new"))
        db.execute(change, [{"item": item, "new": stamp} for item, stamp in stamps.items()])


def current(db: Connection, events: Sequence[Event]) -> dict[Event, str]:
    """The events that still count, with their items' keys."""
    query = select(items.c.id, items.c.version, items.c.key).where(items.c.pending)
    keys = {(item, version): key for item, version, key in select_in(db, query, items.c.id, [e.item for e in events])}
    return {event: keys[event.item, event.version] for event in events if (event.item, event.version) in keys}


def settle(db: Connection, outcomes: Mapping[Event, Sequence[Problem]]) -> None:
    """The index holds these events."""
    events = list(current(db, list(outcomes)))
    delete_in(db, problems.c.item, [event.item for event in events])
    insert_all(db, problems, [(e.item, e.source, p.name, p.status, p.reason) for e in events for p in outcomes[e]])
    delete_in(db, items.c.id, [event.item for event in events if not event.digest])
    for batch in batches(event.item for event in events):
        db.execute(update(items).where(items.c.id.in_(batch)).values(pending=False))


def reopen(db: Connection, ids: Iterable[str]) -> set[str]:
    """Make the next harvest read these items again, and the containers that they lie in. Returns their sources."""
    ids, containers = list(ids), defaultdict[str, set[str]](set)
    for source, key in select_in(db, select(items.c.source, items.c.key), items.c.id, ids):
        containers[source].update(accumulate(key.split("/"), "{}/{}".format))
    for batch in batches(ids):
        db.execute(update(items).where(items.c.id.in_(batch)).values(stamp="", digest=""))
    for source, keys in containers.items():
        save_cursors(db, source, {key: stamp for key, stamp in take_cursors(db, source).items() if key not in keys})
    return set(containers)


def take_cursors(db: Connection, source: str) -> dict[str, str]:
    """Remove and return a source's cursors, so that a harvest that dies leaves none ahead of its data."""
    taken = db.execute(delete(cursors).where(cursors.c.source == source).returning(cursors.c.key, cursors.c.stamp))
    return dict(taken.all())


def save_cursors(db: Connection, source: str, stamps: Mapping[str, str]) -> None:
    insert_all(db, cursors, [(source, key, stamp) for key, stamp in stamps.items()])


def pending_by_source(db: Connection) -> dict[str, int]:
    query = select(items.c.source, func.count()).where(items.c.pending).group_by(items.c.source)
    return dict(db.execute(query).all())


def pending_payloads(db: Connection) -> set[str]:
    return {payload_name(*row) for row in db.execute(select(items.c.id, items.c.version).where(items.c.pending))}


def problems_by_source(db: Connection, status: Literal["skipped", "failed"]) -> dict[str, int]:
    query = select(problems.c.source, func.count()).where(problems.c.status == status).group_by(problems.c.source)
    return dict(db.execute(query).all())


def problems_of(db: Connection, source: str) -> list[Problem]:
    query = select(problems.c.name, problems.c.status, problems.c.reason).where(problems.c.source == source)
    return [Problem(*row) for row in db.execute(query.order_by(problems.c.status, problems.c.name))]


def troubled(db: Connection) -> list[str]:
    """The items that were skipped or have failed, in whole or in part."""
    return list(db.scalars(select(problems.c.item).distinct()))
