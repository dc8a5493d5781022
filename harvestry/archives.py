"""Zip archives and mbox files, which turn up both in folders and in attachments, and the rules for their members."""

import re
import zipfile
from collections.abc import Iterator
from typing import IO

from harvestry.errors import Skip

OUTLOOK_MAGIC = b"\xd0\xcf\x11\xe0"
MAX_DEPTH = 4
_MAX_RATIO = 200
_ALWAYS_FITS = 32 << 20
_LEAST_MEMBER = 1 << 10  # What a member costs however small, so that a million empty ones count too.
_LOCK = re.compile(r"~\$.*|.*\.(lock|lockb|lck)|.*-lock\.(json|yaml)|npm-shrinkwrap\.json|go\.sum", re.IGNORECASE)
_SYSTEM = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}


def unwanted(name: str) -> str | None:
    """The reason, where a name alone gives one."""
    if name.startswith(".") or name.lower() in _SYSTEM:
        return "it is hidden"
    return "it is a lock file" if _LOCK.fullmatch(name) else None


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Skip(f"it is over {limit >> 20} MB; raise the setting `max_file_mb`, then run `harvestry retry`")


class ZipBudget:
    """What one archive may unpack to, with all the archives inside it."""

    def __init__(self, packed: int) -> None:
        self._left = max(_ALWAYS_FITS, _MAX_RATIO * packed)

    def open(self, file: IO[bytes], depth: int) -> zipfile.ZipFile:
        """`zipfile` reads no member past its declared size, so the declared sizes can be trusted."""
        if depth >= MAX_DEPTH:
            raise ValueError(f"archives are nested more than {MAX_DEPTH} deep; unpack this one yourself")
        archive = zipfile.ZipFile(file)
        self._left -= sum(max(member.file_size, _LEAST_MEMBER) for member in archive.infolist())
        if self._left < 0:
            raise ValueError(
                f"it unpacks to over {_MAX_RATIO} times its size, as a zip bomb does; if it is sound, unpack it yourself"
            )
        return archive


def member_path(member: zipfile.ZipInfo) -> list[str]:
    name = member.filename
    # macOS and Linux write UTF-8 names without the flag that says so, and `zipfile` then assumes DOS's code page.
    if member.create_system == 3 and not member.flag_bits & 0x800:
        name = member.orig_filename.encode("cp437").decode(errors="backslashreplace")
    elif "/" not in name:
        name = name.replace("\\", "/")
    return [step for step in name.split("/") if step not in ("", ".", "..")]


def is_encrypted(member: zipfile.ZipInfo) -> bool:
    return bool(member.flag_bits & 1)


ENCRYPTED = "it is protected by a password; unpack it yourself"

# Many writers do not escape a body line that begins with "From ", so a separator must look like one in full.
_SEPARATOR = re.compile(rb"(?:\xef\xbb\xbf)?From (?:\S*\s*$|.{0,320}\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b.{0,30}\d:\d\d)")
HEADER = re.compile(rb"(?:\xef\xbb\xbf)?[!-9;-~]+:")
_ESCAPED = re.compile(rb"^>(>*From )", re.MULTILINE)


def starts_mbox(head: bytes) -> bool:
    first, _, rest = head.lstrip().partition(b"\n")
    return bool(_SEPARATOR.match(first) and HEADER.match(rest))


def split_mbox(file: IO[bytes], limit: int) -> Iterator[bytes]:
    """Each message, in flat memory. One that is over the limit comes cut short, though still over it."""
    message, separator = bytearray(), b""
    while line := file.readline(1 << 20):
        if separator and HEADER.match(line):
            yield from _finished(message, limit)
            message.clear()
        elif separator:
            message += separator
        separator = line if b"From " in line[:8] and _SEPARATOR.match(line) else b""
        if not separator and len(message) <= limit:
            message += line
    yield from _finished(message + separator, limit)


def _finished(message: bytearray, limit: int) -> Iterator[bytes]:
    if len(message) > limit:
        yield bytes(message)
    elif body := bytes(message).strip(b"\r\n"):
        yield _ESCAPED.sub(rb"\1", body) + b"\n"
