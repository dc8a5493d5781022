"""Search a company's Slack, mail and folders, true to their permissions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from harvestry.api import Harvestry
    from harvestry.errors import HarvestryError
    from harvestry.indexer.hits import Hit
    from harvestry.progress import Progress

__all__ = ["Harvestry", "HarvestryError", "Hit", "Progress"]


def __getattr__(name: str) -> Any:
    # Imported on demand, so that `--help` and the parser's process do not load the whole product.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("harvestry.api"), name)
