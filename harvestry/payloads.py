"""Raw items on their way from a harvester to a worker. They are not masked, so they are dropped once indexed."""

import re
from contextlib import suppress

import msgspec
from msgspec import Struct

from harvestry.records import Problem


class RawFile(Struct, tag=True):
    name: str
    uri: str
    audience: list[str]
    time: int
    data: bytes


class RawMail(Struct, tag=True):
    uri: str
    audience: list[str]  # Those who read it besides its sender and recipients.
    data: bytes
    draft: bool = False


class RawChat(Struct, tag=True):
    """A list of Slack messages of one conversation, as JSON."""

    channel: str
    title: str
    url: str
    principal: str
    names: dict[str, str]  # Of the users and public channels that the messages mention.
    addresses: dict[str, str]
    data: bytes


class Refusal(Struct, tag=True):
    """An item that the harvester did not read."""

    problem: Problem
    keep: bool = False  # The item may well be unchanged, so what is indexed of it stays.


Payload = RawFile | RawMail | RawChat | Refusal


def as_refusal(data: bytes) -> Refusal | None:
    """A refusal needs no parser."""
    try:
        return msgspec.msgpack.decode(data, type=Refusal)
    except msgspec.ValidationError:
        return None


class PayloadStore:
    def __init__(self, url: str) -> None:
        import fsspec  # Neither a search nor a parser needs it.

        self._files, self._root = fsspec.url_to_fs(url)
        self._files.makedirs(self._root, exist_ok=True)

    def put(self, name: str, data: bytes) -> None:
        self._files.pipe_file(f"{self._root}/{name}", data)

    def get(self, name: str) -> bytes:
        """Empty where there is no such payload."""
        try:
            return bytes(self._files.cat_file(f"{self._root}/{name}"))
        except FileNotFoundError:
            return b""

    def drop(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(f"{self._root}/{name}")

    def names(self) -> list[str]:
        names = (path.rpartition("/")[2] for path in self._files.ls(self._root, detail=False))
        return [name for name in names if re.fullmatch(r"[0-9a-f]{32}-\d+", name)]
