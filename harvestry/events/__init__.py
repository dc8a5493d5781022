"""The event log, through which every change goes."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct


def payload_name(item: str, version: int) -> str:
    return f"{item}-{version}"


class Event(Struct, frozen=True):
    """A source item has changed. An event refers to the item's content, and never carries it."""

    item: str
    source: str
    version: int
    digest: str  # Of the payload. Empty where the item is gone.
    size: int = 0
    offset: int = 0  # Set by the log.

    @property
    def payload(self) -> str:
        return payload_name(self.item, self.version)


class EventLog(Protocol):
    def append(self, events: Sequence[Event]) -> None:
        """Return once the events are durable."""

    def read(self, limit: int, after: int = 0) -> list[Event]:
        """The oldest events past an offset that are not acknowledged. An item's events keep their order."""

    def acknowledge(self, events: Sequence[Event]) -> None:
        """The index holds these. Until then, they are delivered again."""

    def backlog(self) -> int:
        """The number of events that are not acknowledged."""
