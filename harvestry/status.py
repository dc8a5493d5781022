"""What the home holds, and what it lacks."""

from collections import Counter

from msgspec import Struct
from sqlalchemy import Connection

from harvestry import models
from harvestry.records import Problem
from harvestry.settings import Settings
from harvestry.state import catalog, ledger, sources
from harvestry.state.database import get_meta


class Counts(Struct):
    documents: int
    chunks: int
    pending: int
    skipped: int
    failed: int


class SourceStatus(Counts):
    name: str
    error: str  # Why its last sync stopped.


class SourceProblem(Problem, frozen=True):
    source: str


class Status(Counts):
    sources: dict[str, SourceStatus]
    model: str | None
    advice: list[str]


def wanted_model(db: Connection, settings: Settings) -> str | None:
    """The model that a rebuilt index would have: that of the setting, or the preset that suits the text."""
    if not (generation := catalog.live(db)):
        return None
    if settings.model != "auto":
        return models.resolve(settings.model)
    if generation.model not in models.PRESETS.values():
        return generation.model
    languages = Counter(catalog.count_chunks(db, generation, "language"))
    return models.PRESETS[models.pick_preset(languages, current=models.label(generation.model))]


def status(db: Connection, settings: Settings) -> Status:
    generation, wanted = catalog.live(db), wanted_model(db, settings)
    columns = [
        catalog.documents_by_source(db),
        catalog.count_chunks(db, generation, "source") if generation else {},
        ledger.pending_by_source(db),
        ledger.problems_by_source(db, "skipped"),
        ledger.problems_by_source(db, "failed"),
    ]
    by_source = {}
    for source in sources.every(db):
        documents, chunks, pending, skipped, failed = (column.get(source.id, 0) for column in columns)
        by_source[source.name] = SourceStatus(documents, chunks, pending, skipped, failed, source.name, source.error)
    advice = [
        f"{source.name} has work left; if no harvest is running, run `harvestry sync`."
        for source in sources.every(db)
        if by_source[source.name].pending or not (source.synced or source.error)
    ]
    if generation and wanted and wanted != generation.model:
        why = "The text now suits" if settings.model == "auto" else "The settings name"
        advice.append(f"{why} the {models.label(wanted)} model; run `harvestry reindex` to switch to it.")
    if get_meta(db, "purge"):
        advice.append("A removed source's text is still on disk; run `harvestry audit` to erase it.")
    documents, chunks, pending, skipped, failed = (sum(column.values()) for column in columns)
    model = models.label(generation.model) if generation else None
    return Status(documents, chunks, pending, skipped, failed, by_source, model, advice)


def problems(db: Connection) -> list[SourceProblem]:
    return [
        SourceProblem(problem.name, problem.status, problem.reason, source.name)
        for source in sources.every(db)
        for problem in ledger.problems_of(db, source.id)
    ]
