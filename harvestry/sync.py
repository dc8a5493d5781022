"""Runs a harvest: compares what it finds with the ledger, appends the changes to the log, and waits for them."""

import time
from collections.abc import Container, Iterable
from contextlib import closing

import msgspec
from filelock import Timeout

from harvestry.backends import Backends
from harvestry.errors import HarvestryError
from harvestry.events import Event
from harvestry.harvesters import Change, Cursor, Found, Kept, Roster, folder
from harvestry.payloads import Refusal
from harvestry.progress import Progress
from harvestry.records import Source, digest
from harvestry.state import ledger, sources
from harvestry.state.database import count_up
from harvestry.workers.loop import Worker

_BATCH_ITEMS, _BATCH_BYTES = 1000, 16 << 20
# The harvest pauses at this backlog, so that the unmasked payloads on disk stay few.
_BACKLOG_ITEMS, _BACKLOG_BYTES = 50_000, 512 << 20


def settle(backends: Backends, progress: Progress, source: str) -> None:
    """Return once a source has nothing pending. Whoever holds the writer's lock does the work."""
    told = False
    while True:
        try:
            with backends.writer_lock().acquire(timeout=0.1), closing(Worker(backends, progress)) as worker:
                return worker.drain()
        except Timeout:
            with backends.database.read() as db:
                if source not in ledger.pending_by_source(db):
                    return None
            if not told:
                progress.notice("Another harvestry process is indexing; waiting for it.")
                told = True


def _under(key: str, containers: Container[str]) -> bool:
    while key not in containers:
        if not key:
            return False
        key = key.rpartition("/")[0]
    return True


class _Harvest:
    def __init__(self, backends: Backends, source: Source, progress: Progress) -> None:
        self._backends, self._source, self._progress = backends, source, progress
        with backends.database.write() as db:
            self._version = count_up(db, "version")
            self._known = ledger.known(db, source.id)
            self._old_cursors = ledger.take_cursors(db, source.id)
        self._seen: set[str] = set()
        self._kept: set[str] = set()  # Nothing at or below these keys is deleted.
        self._unread: set[str] = set()
        self._rosters: set[str] = set()
        self._cursors: dict[str, str] = {}
        self._changes: list[tuple[str, str, Event]] = []
        self._payloads: dict[str, bytes] = {}
        self._stamps: dict[str, str] = {}
        self._in_hand = self._backlog_items = self._backlog_bytes = 0

    def run(self, full: bool) -> None:
        stamps = {} if full else {key: stamp for key, (stamp, _) in self._known.items()} | self._old_cursors
        backends = self._backends
        listed = self._take(folder.harvest(self._source, stamps, backends.settings.max_file_mb << 20, backends.home))
        if not listed and self._known.keys() - self._seen:
            raise HarvestryError(
                f"{self._source.location} has turned empty, as an unmounted share does; nothing was deleted. "
                f"If it is meant to be empty, run `harvestry remove {self._source.name}`"
            )
        for key in self._known.keys() - self._seen:
            if not _under(key, self._kept):
                self._change(key, "", b"")
        self._append()
        with backends.database.write() as db:
            for origin in sources.origins(db, self._source.id):
                if origin not in self._rosters and not _under(origin, self._kept):
                    sources.set_members(db, self._source.id, origin, [])
            whole = {
                key: stamp for key, stamp in self._cursors.items() if not any(_under(u, {key}) for u in self._unread)
            }
            ledger.save_cursors(db, self._source.id, whole)

    def _take(self, changes: Iterable[Change]) -> bool:
        """Returns whether the source holds anything."""
        count, listed = 0, False
        for count, change in enumerate(changes, 1):
            listed |= not change.incidental if isinstance(change, Found) else not isinstance(change, Cursor)
            match change:
                case Found():
                    self._found(change)
                case Kept(key) if key in self._old_cursors:
                    self._kept.add(key)
                    self._cursors[key] = self._old_cursors[key]
                case Kept(key):
                    self._seen.add(key)
                case Cursor(key, stamp):
                    self._cursors[key] = stamp
                case Roster(key, granted):
                    self._rosters.add(key)
                    with self._backends.database.write() as db:
                        sources.set_members(db, self._source.id, key, granted)
            if count % _BATCH_ITEMS == 0:
                self._progress.advance("reading", _BATCH_ITEMS, None)
        self._progress.advance("reading", count % _BATCH_ITEMS, 0)
        return listed

    def _found(self, found: Found) -> None:
        if isinstance(found.payload, Refusal) and found.payload.keep:
            self._kept.add(found.key)
            self._unread.add(found.key)
        if found.key in self._seen:
            return
        self._seen.add(found.key)
        data = msgspec.msgpack.encode(found.payload)
        stamp, known = self._known.get(found.key, ("", ""))
        if known != digest(data):
            self._change(found.key, found.stamp, data)
        elif stamp != found.stamp:
            self._stamps[digest(self._source.id, found.key)] = found.stamp

    def _change(self, key: str, stamp: str, data: bytes) -> None:
        event = Event(
            digest(self._source.id, key), self._source.id, self._version, digest(data) if data else "", len(data)
        )
        self._changes.append((key, stamp, event))
        if data:
            self._payloads[event.payload] = data
        self._in_hand += len(data)
        if len(self._changes) >= _BATCH_ITEMS or self._in_hand >= _BATCH_BYTES:
            self._append()
        if self._backlog_items >= _BACKLOG_ITEMS or self._backlog_bytes >= _BACKLOG_BYTES:
            settle(self._backends, self._progress, self._source.id)
            self._backlog_items = self._backlog_bytes = 0

    def _append(self) -> None:
        """The ledger first: a payload is then never without a row that leads to it, nor an event without both."""
        with self._backends.database.write() as db:
            ledger.announce(db, self._changes)
            ledger.restamp(db, self._stamps)
        for name, data in self._payloads.items():
            self._backends.payloads.put(name, data)
        self._backends.log.append([event for _, _, event in self._changes])
        self._backlog_items += len(self._changes)
        self._backlog_bytes += self._in_hand
        self._changes, self._payloads, self._stamps, self._in_hand = [], {}, {}, 0


def sync(backends: Backends, source_id: str, progress: Progress, *, full: bool = False) -> None:
    """Returns when the source is searchable."""
    with backends.source_lock(source_id):
        with backends.database.read() as db:
            source = sources.by_id(db, source_id)
        if not source:
            return
        try:
            _Harvest(backends, source, progress).run(full)
            settle(backends, progress, source.id)
            sweep(backends)
            source.synced, source.error = int(time.time()), ""
        except HarvestryError as error:
            source.error = str(error)
            raise
        finally:
            with backends.database.write() as db:
                sources.save(db, source)


def sweep(backends: Backends) -> None:
    """Drop the payloads that killed runs left behind."""
    names = backends.payloads.names()  # Listed first, since a payload is written after its row.
    with backends.database.read() as db:
        stray = set(names) - ledger.pending_payloads(db)
    for name in stray:
        backends.payloads.drop(name)
