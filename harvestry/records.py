"""The values that pass between the stages."""

from hashlib import blake2b
from typing import Literal

import msgspec
from msgspec import Struct


def digest(*values: object) -> str:
    """An id of fixed length that depends on the values alone."""
    return blake2b(msgspec.msgpack.encode(values), digest_size=16).hexdigest()


class Part(Struct, omit_defaults=True):
    """A message, section, page, slide, sheet or cue."""

    text: str
    link: str = ""  # From a reader, a fragment such as "page=2" or "t=754". The whole URI once stored.
    heading: str = ""  # The headings above the text, outermost first, joined by " > ".
    author: str = ""
    address: str = ""  # The author's e-mail address.
    time: int | None = None  # Seconds since 1970.
    alone: bool = False  # Shares no chunk with the part before it, as a page does not.


class Content(Struct):
    """What a reader finds in one file."""

    parts: list[Part]
    title: str = ""  # The file's own title. Where it has none, its name serves.
    gaps: list[str] = []  # What the file holds but could not be read, each with its cure.


class Problem(Struct, frozen=True):
    """Something in a source that is not in the index, and why."""

    name: str
    status: Literal["skipped", "failed"]
    reason: str
