"""A model's own files, from a folder or the hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import file_digest
from pathlib import Path
from typing import Any

from harvestry.errors import HarvestryError, describe


@contextmanager
def fetching(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client raises errors of several libraries.
        raise HarvestryError(
            f"cannot get the model {name} ({describe(error)[:160]}); check the name and the way to huggingface.co, "
            "or set HARVESTRY_MODEL and HARVESTRY_RERANKER to folders"
        ) from error


def fetch(name: str, patterns: list[str]) -> Path:
    """A folder that holds those of the model's files that match."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    with fetching(name):
        return Path(snapshot_download(name, allow_patterns=patterns))


def fetch_weights(name: str) -> Path:
    return fetch(name, ["*.json", "model.safetensors"])


def read_json(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.exists() else {}


def weights_digest(folder: Path) -> str:
    """Of the first file of weights, which either runtime finds."""
    for file in [*folder.glob("model.safetensors"), *sorted(folder.rglob("*.safetensors")), *folder.rglob("*.bin")]:
        with file.open("rb") as weights:
            return file_digest(weights, "sha256").hexdigest()[:32]
    return ""
