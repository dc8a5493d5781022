"""The one loop that applies events.

Each step can be repeated, so the process may be killed between any two:
1. Parse the payloads.
2. In one transaction, store the rebuilt threads and their chunks, and post the chunks that changed to the outbox.
3. Embed what the outbox names, write it to the index, and clear the outbox.
4. Settle the ledger, drop the payloads, and acknowledge the events.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from itertools import accumulate

import msgspec
from sqlalchemy.exc import OperationalError

from harvestry import models
from harvestry.backends import Backends
from harvestry.errors import HarvestryError, describe
from harvestry.events import Event
from harvestry.payloads import Refusal, as_refusal
from harvestry.progress import Progress
from harvestry.records import Problem, digest
from harvestry.state import catalog, ledger
from harvestry.state.catalog import Generation
from harvestry.state.database import batches
from harvestry.text import language
from harvestry.workers import threads
from harvestry.workers.chunk import Chunker
from harvestry.workers.embed import embed
from harvestry.workers.entries import Parsed
from harvestry.workers.rebuild import rebuild
from harvestry.workers.sandbox import Sandbox

_BATCH_EVENTS, _BATCH_BYTES = 512, 4 << 20
_CHUNKS_A_WRITE = 4096
_SAMPLE = 100
# These say nothing about the item in hand, so they end the run and leave it pending.
_MACHINE_FAULTS = (OSError, OperationalError, MemoryError, HarvestryError)
_LOST = Refusal(Problem("", "failed", "its payload was lost; the next `harvestry sync` reads it again"), keep=True)

Outcome = Parsed | Refusal


class Worker:
    """Use it under the writer's lock, and close it before letting the lock go."""

    def __init__(self, backends: Backends, progress: Progress) -> None:
        self._backends, self._progress, self._database = backends, progress, backends.database
        self._parsing: dict[Event, Future[Parsed] | Outcome] = {}
        self._chunker: Chunker | None = None
        self._cleanup = ExitStack()
        self._sandbox = self._cleanup.enter_context(closing(Sandbox(backends.settings)))

    def close(self) -> None:
        self._cleanup.close()

    def drain(self) -> None:
        """Apply events until the log has none."""
        self.flush()
        while batch := self._batch(after=0):
            keys = self._start(batch)
            self._start(self._batch(after=batch[-1].offset))  # Parsed while this one is embedded.
            outcomes = {event: self._outcome(event) for event in keys}
            problems = self._apply(outcomes)
            self.flush()
            with self._database.write() as db:
                ledger.settle(db, {event: [_placed(keys[event], p) for p in problems[event]] for event in keys})
                ledger.reopen(db, [event.item for event, outcome in outcomes.items() if outcome is _LOST])
            for event in batch:
                self._backends.payloads.drop(event.payload)
                self._parsing.pop(event, None)
            self._backends.log.acknowledge(batch)
            self._progress.advance("indexing", len(batch), self._backends.log.backlog())

    def flush(self) -> None:
        """Make the index agree with the state about each chunk in the outbox."""
        with self._database.read() as db:
            generation, posted = catalog.live(db), catalog.posted(db)
        if not generation or not posted:
            return
        index = self._backends.index(generation)
        self._cleanup.callback(index.close)
        for ids in batches(posted, _CHUNKS_A_WRITE):
            with self._database.read() as db:
                chunks = catalog.load_chunks(db, generation, ids)
            model, new = self._backends.embedder(generation, bulk=True), list(chunks.values())
            index.write(new, embed(new, model, [index], self._progress), set(ids) - chunks.keys())
            with self._database.write() as db:
                catalog.delivered(db, ids)

    def _batch(self, after: int) -> list[Event]:
        events = self._backends.log.read(_BATCH_EVENTS, after)
        sizes = accumulate((event.size for event in events), initial=0)
        return [event for event, before in zip(events, sizes, strict=False) if before < _BATCH_BYTES]

    def _start(self, events: Sequence[Event]) -> dict[Event, str]:
        """Begin to parse those that still count, and return them with their keys."""
        with self._database.read() as db:
            keys = ledger.current(db, events)
        for event in keys:
            if event not in self._parsing:
                data = self._backends.payloads.get(event.payload) if event.digest else None
                if data is None:
                    self._parsing[event] = Parsed()
                elif digest(data) != event.digest:
                    self._parsing[event] = _LOST
                else:
                    self._parsing[event] = as_refusal(data) or self._sandbox.submit(data)
        return keys

    def _outcome(self, event: Event) -> Outcome:
        outcome = self._parsing[event]
        return outcome.result() if isinstance(outcome, Future) else outcome

    def _apply(self, outcomes: Mapping[Event, Outcome]) -> dict[Event, list[Problem]]:
        parsed = {
            event: Parsed([], [outcome.problem]) if isinstance(outcome, Refusal) else outcome
            for event, outcome in outcomes.items()
        }
        changed = {
            e: parsed[e] for e, outcome in outcomes.items() if not (isinstance(outcome, Refusal) and outcome.keep)
        }
        with self._database.read() as db:
            generation = catalog.live(db)
        if not generation and any(item.entries for item in changed.values()):
            generation = self._first_generation(list(changed.values()))
        problems = {event: item.problems for event, item in parsed.items()}
        return problems | self._store_or_blame(generation, changed) if generation else problems

    def _store_or_blame(self, generation: Generation, changed: dict[Event, Parsed]) -> dict[Event, list[Problem]]:
        """Halves a batch that fails, until the item at fault is alone. Returns those items' problems."""
        try:
            self._store(generation, changed)
        except _MACHINE_FAULTS:
            raise
        except Exception as error:
            if len(changed) > 1:
                halves = batches(changed.items(), (len(changed) + 1) // 2)
                return {e: p for half in halves for e, p in self._store_or_blame(generation, dict(half)).items()}
            self._store(generation, dict.fromkeys(changed, Parsed()))
            return {event: [Problem("", "failed", f"it could not be indexed: {describe(error)}")] for event in changed}
        return {}

    def _store(self, generation: Generation, changed: Mapping[Event, Parsed]) -> None:
        items = {event.item for event in changed}
        entries = [
            threads.Stored(event.source, event.item, number, entry)
            for event, parsed in changed.items()
            for number, entry in enumerate(parsed.entries)
        ]
        with self._database.read() as db:
            old = catalog.linked(db, items | {key for stored in entries for key in stored.keys()})  # noqa: SIM118
        entries += [kept for data in old.values() for kept in threads.decode_entries(data) if kept.item not in items]
        rebuilt = []
        for thread, keys in threads.group(entries):
            self._chunker = self._chunker or Chunker(self._backends.embedder(generation, bulk=True))
            chunker, source = self._chunker, thread[0].source
            chunks = [chunk for document in threads.documents(thread) for chunk in chunker.chunks(source, document)]
            keys |= {stored.item for stored in thread}
            rebuilt.append(catalog.Thread(thread[0].id, source, msgspec.msgpack.encode(thread), keys, chunks))
        with self._database.write() as db:
            catalog.replace(db, generation, list(old), rebuilt)

    def _first_generation(self, in_hand: Sequence[Parsed]) -> Generation:
        name = self._backends.settings.model
        if name == "auto":
            name = models.pick_preset(self._sample(in_hand))
            self._progress.notice(
                f"Chose the {name} model from a sample of the text; the setting `model` overrides it."
            )
        return rebuild(self._backends, models.resolve(name), self._progress)

    def _sample(self, in_hand: Sequence[Parsed]) -> Counter[str]:
        """The amount of text in each language, in items taken evenly from all that wait."""
        waiting = [event for event in self._backends.log.read(100_000) if event.size < _BATCH_BYTES]
        outcomes = map(self._outcome, self._start(waiting[:: len(waiting) // _SAMPLE + 1]))
        sample = [outcome for outcome in outcomes if isinstance(outcome, Parsed) and outcome.entries]
        languages: Counter[str] = Counter()
        for parsed in sample or in_hand:
            text = "\n".join(part.text for entry in parsed.entries for part in entry.passage.parts)
            step = max(1000, len(text) // 20)
            for start in range(0, len(text), step):
                languages[language(text[start : start + 1000])] += min(step, len(text[start : start + step]), 10_000)
        return languages


def _placed(key: str, problem: Problem) -> Problem:
    return Problem("/".join(filter(None, [key, problem.name])) or ".", problem.status, problem.reason)
