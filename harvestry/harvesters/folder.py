"""Walks a folder, an archive or one file, and hands the Slack exports and mail in it to their harvesters."""

import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from harvestry import access
from harvestry.archives import ZipBudget, unwanted
from harvestry.errors import HarvestryError, Skip, describe
from harvestry.harvesters import Change, Cursor, Found, Kept, Roster, mail, refused, slack
from harvestry.harvesters.ignore import Ignores
from harvestry.harvesters.tree import DiskNode, Node, ZipNode
from harvestry.payloads import RawFile
from harvestry.records import Source, digest
from harvestry.workers.readers import skip_reason

MAX_DEPTH = 100
_UNREADABLE = (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class _Place:
    """What holds for everything in a folder."""

    ignores: Ignores
    files: list[str]  # The audience of a file.
    mail: list[str]  # Who reads a mail besides its sender and recipients.
    export: slack.Export | None = None
    channel: slack.Channel | None = None
    budget: ZipBudget | None = None
    archives: int = 0


def harvest(source: Source, stamps: Mapping[str, str], limit: int, home: Path) -> Iterator[Change]:
    """`stamps` are those of the last harvest. An empty root yields nothing, not even its hidden files."""
    try:
        path = Path(source.location).resolve(strict=True)
        root = DiskNode(str(path), path.stat(), None)
        children = root.children() if root.is_folder else {}
        is_maildir = mail.is_maildir(children)
        if is_maildir:
            children = {name: node for top in children.values() for name, node in _mail_in(top).items()}
        is_mailbox = is_maildir or root.suffix == "mbox" or not (root.is_folder or root.oddity or not mail.form(root))
    except OSError as error:
        raise HarvestryError(
            f"cannot read {source.location} ({describe(error)}); nothing was deleted. Check the path and its mount"
        ) from error
    if any(not unwanted(name) for name in children) or (not root.is_folder and (root.size or root.oddity)):
        files = [access.OPERATOR, access.shared(source.id)]
        mailbox = [*(files if is_mailbox else [access.OPERATOR]), access.owner(source.id)]
        yield from _Walk(source, stamps, limit, home).visit(
            root, _Place(Ignores.excluding(source.exclude), files, mailbox)
        )


def _mail_in(node: Node) -> dict[str, Node]:
    return node.children() if node.is_folder else {}


class _Walk:
    def __init__(self, source: Source, stamps: Mapping[str, str], limit: int, home: Path) -> None:
        self._source, self._stamps, self._limit, self._home = source, stamps, limit, str(home.resolve())

    def visit(self, node: Node, place: _Place) -> Iterator[Change]:
        try:
            if node.oddity:
                raise Skip(node.oddity)
            if isinstance(node, DiskNode) and node.path == self._home:
                raise Skip("it is harvestry's own home")
            yield from self._folder(node, place) if node.is_folder else self._file(node, place)
        except Skip as skip:
            yield refused(node.key, "skipped", str(skip))
        except _UNREADABLE as error:
            yield refused(node.key, "failed", describe(error))

    def _folder(self, folder: Node, place: _Place) -> Iterator[Change]:
        if folder.key.count("/") >= MAX_DEPTH:
            raise Skip(f"it lies over {MAX_DEPTH} folders deep; add it as a source of its own")
        children = folder.children()
        place = replace(place, ignores=place.ignores.in_folder(folder, children, self._limit))
        is_export = not place.channel and slack.is_export(children)
        if is_export:
            outer = place.export if "/teams/" in f"/{folder.key}" else None
            export = slack.Export(self._source, folder, outer, self._limit)
            yield Roster(folder.key, list(export.granted()))
            # A stray file in an export may come from any conversation, so `--share` must not open it.
            place = replace(place, export=export, files=[access.OPERATOR])
        is_maildir = mail.is_maildir(children)
        for child in children.values():
            if is_export and child.name in slack.METADATA:
                continue
            hidden = None if is_maildir and mail.is_maildir_folder(child) else unwanted(child.name)
            if reason := hidden or place.ignores.reason(child) or mail.bookkeeping(child, is_maildir):
                if not (is_maildir and child.name == "tmp"):
                    yield refused(child.key, "skipped", reason)
            elif is_export and child.is_folder and child.name != "teams" and place.export:
                channel = place.export.channel(child)
                yield from self.visit(
                    child, replace(place, channel=channel, files=[access.OPERATOR, channel.principal])
                )
            else:
                yield from self.visit(child, place)

    def _file(self, file: Node, place: _Place) -> Iterator[Change]:
        if place.export and place.channel and slack.is_day(file) and file.key == f"{place.channel.folder}/{file.name}":
            unchanged = self._has(file.key, place.export.stamp(file, place.channel))
            yield Kept(file.key) if unchanged else place.export.day(file, place.channel)
            return
        stamp = file.stamp and f"{file.stamp}:{digest(place.files, place.mail)[:8]}"
        file.stamp = stamp  # The audience can change while the file does not, as when its folder becomes an export.
        if self._has(file.key, stamp):
            yield Kept(file.key)
        elif reason := skip_reason(file.name):
            raise Skip(reason)
        elif not place.export and file.suffix == "zip":
            yield from self._archive(file, place)
            yield Cursor(file.key, stamp)
        elif not place.export and (form := mail.form(file)) == "mbox":
            yield from mail.mbox(file, place.mail, self._limit)
            yield Cursor(file.key, stamp)
        elif not place.export and form:
            yield mail.message(file, place.mail, self._limit)
        else:
            yield Found(file.key, stamp, RawFile(file.name, file.uri, place.files, file.time, file.read(self._limit)))

    def _archive(self, file: Node, place: _Place) -> Iterator[Change]:
        budget = place.budget or ZipBudget(file.size)
        with ExitStack() as stack:
            # An archive is read out of order, which is slow through another one's compression.
            data = io.BytesIO(file.read(self._limit)) if place.archives else stack.enter_context(file.open())
            root = ZipNode.root(budget.open(data, place.archives), file)
            if not root.children():
                raise Skip("the archive is empty")
            inside = replace(place, ignores=place.ignores.in_archive(file), budget=budget, archives=place.archives + 1)
            yield from self._folder(root, inside)

    def _has(self, key: str, stamp: str) -> bool:
        return bool(stamp) and self._stamps.get(key) == stamp
