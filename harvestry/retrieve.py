"""Answers one search, from one snapshot of the state."""

from dataclasses import dataclass
from datetime import date, datetime, time
from functools import partial

from sqlalchemy import Connection

from harvestry import access
from harvestry.backends import Backends
from harvestry.errors import HarvestryError
from harvestry.indexer import Damaged
from harvestry.indexer.analysis import query_words
from harvestry.indexer.hits import Hit, cite, merged
from harvestry.indexer.search import Search
from harvestry.records import Kind
from harvestry.state import catalog, sources
from harvestry.text import one_line

MAX_HITS = 1000
MAX_QUERY = 10_000


@dataclass(frozen=True)
class Request:
    query: str
    k: int
    user: str | None
    rerank: bool
    source: str | None
    author: str | None
    kind: Kind | None
    since: date | None
    until: date | None


def answer(backends: Backends, request: Request) -> list[Hit]:
    if not 1 <= request.k <= MAX_HITS:
        raise HarvestryError(f"k is {request.k}; give a number from 1 to {MAX_HITS}")
    if len(request.query) > MAX_QUERY:
        raise HarvestryError(f"the query is over {MAX_QUERY} characters; shorten it")
    while True:
        with backends.database.read() as db:
            filter_, generation = _filter(db, request), catalog.live(db)
            try:
                return _hits(backends, db, generation, request, filter_) if generation else []
            except Damaged:
                with backends.database.read() as later:
                    if catalog.live(later) == generation:  # Otherwise a rebuild has just replaced it.
                        raise


def _hits(
    backends: Backends, db: Connection, generation: catalog.Generation, request: Request, filter_: access.Filter
) -> list[Hit]:
    if not (query := one_line(request.query)):
        return []
    reranker = backends.settings.reranker if request.rerank else "none"
    search = Search(
        backends.index(generation),
        backends.embedder(generation),
        None if reranker == "none" else backends.model(reranker, cross=True),
        partial(catalog.load_chunks, db, generation),
    )
    words, known = query_words(query), {source.id: source for source in sources.every(db)}
    hits = merged(search.rank(query, words, filter_, 3 * request.k))[: request.k]
    return [cite(pieces, score, known[pieces[0].source], words, filter_) for pieces, score in hits]


def _filter(db: Connection, request: Request) -> access.Filter:
    return access.Filter(
        principals=access.principals(request.user, partial(sources.held_by, db)),
        source=None if request.source is None else sources.named(db, request.source).id,
        author=request.author,
        kind=request.kind,
        since=_moment(request.since, time.min),
        until=_moment(request.until, time.max),
    )


def _moment(value: date | None, usual: time) -> int | None:
    if value is None:
        return None
    return access.seconds(value if isinstance(value, datetime) else datetime.combine(value, usual))
