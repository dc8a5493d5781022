"""A home, and the back ends and models that its settings pick."""

import shutil
import threading
from functools import cached_property
from pathlib import Path

from filelock import BaseFileLock, FileLock

from harvestry import models
from harvestry.errors import HarvestryError
from harvestry.events import EventLog
from harvestry.events.embedded import TableLog
from harvestry.indexer import Index
from harvestry.indexer.embedded import EmbeddedIndex
from harvestry.payloads import PayloadStore
from harvestry.settings import Settings
from harvestry.state.catalog import Generation
from harvestry.state.database import Database


class Backends:
    def __init__(self, home: Path, settings: Settings) -> None:
        if not (home / "state.db").exists():
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            home.chmod(0o700)
        self.home, self.settings = home, settings
        self.database = Database(home / "state.db")
        self.log: EventLog = TableLog(self.database)
        self._index: tuple[int, Index] | None = None
        self._models: dict[tuple[str, bool, bool], models.Model] = {}
        self._loading = threading.Lock()

    @cached_property
    def payloads(self) -> PayloadStore:
        return PayloadStore(str(self.home / "payloads"))

    def writer_lock(self) -> BaseFileLock:
        """Whoever holds it drains the log, and alone writes to the index."""
        return FileLock(self.home / "locks" / "writer")

    def source_lock(self, source: str) -> BaseFileLock:
        """One harvest of a source at a time, so that a later version is always read later."""
        return FileLock(self.home / "locks" / source)

    def index(self, generation: Generation) -> Index:
        opened = self._index
        if not opened or opened[0] != generation.number:
            opened = self._index = (generation.number, EmbeddedIndex(self._indexes / str(generation.number)))
        return opened[1]

    def new_index(self, generation: Generation) -> Index:
        return EmbeddedIndex(self._indexes / str(generation.number), create=True)

    def drop_indexes(self, keep: Generation | None) -> None:
        for folder in self._indexes.glob("*"):
            if folder.name.isdigit() and not (keep and folder.name == str(keep.number)):
                shutil.rmtree(folder)

    def model(self, name: str, *, cross: bool = False, bulk: bool = False) -> models.Model:
        key = (models.resolve(name), cross, bulk and models.has_gpu(self.settings))
        with self._loading:
            if key not in self._models:
                self._models[key] = models.load(key[0], self.settings, cross=cross, on_gpu=key[2])
            return self._models[key]

    def embedder(self, generation: Generation, *, bulk: bool = False) -> models.Model:
        model = self.model(generation.model, bulk=bulk)
        if model.weights != generation.weights:
            raise HarvestryError(f"{generation.model} has changed since the index was built; run `harvestry reindex`")
        return model

    def forget_models(self) -> None:
        self._models = {}

    def close(self) -> None:
        self._index = None
        self.forget_models()
        self.database.close()

    @property
    def _indexes(self) -> Path:
        return self.home / "index"
