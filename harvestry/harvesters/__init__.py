"""Harvesters: each is a generator of changes that knows no destination.

A harvest is a complete listing. What it neither finds nor says to keep is deleted, but only if it ends without
an error. Keys are paths: what lies inside an archive or a mailbox has that container's key as a prefix.
"""

from dataclasses import dataclass
from typing import Literal

from harvestry.payloads import Payload, Refusal
from harvestry.records import Problem


@dataclass(slots=True)
class Found:
    key: str
    stamp: str  # Cheap to get, and differs whenever the content may. Empty where there is no such thing.
    payload: Payload
    incidental: bool = False  # A source that holds only such items, hidden files for one, is empty.


@dataclass(slots=True)
class Kept:
    """An item or container, with all inside it, has the stamp that it had."""

    key: str


@dataclass(slots=True)
class Cursor:
    """All that is inside a container has been listed, as of this stamp."""

    key: str
    stamp: str


@dataclass(slots=True)
class Roster:
    """All the (principal, member) pairs that one container gives."""

    key: str
    granted: list[tuple[str, str]]


Change = Found | Kept | Cursor | Roster


def refused(key: str, status: Literal["skipped", "failed"], reason: str, *, incidental: bool = False) -> Found:
    """A failure says nothing about the content, so what is indexed at and below the key stays."""
    return Found(key, "", Refusal(Problem("", status, reason), keep=status == "failed"), incidental)
