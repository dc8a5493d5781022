"""Remembers a source, with the choices made for it."""

import os
import re
from itertools import count
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from harvestry import access
from harvestry.backends import Backends
from harvestry.errors import HarvestryError
from harvestry.harvesters.ignore import is_pattern
from harvestry.progress import Progress
from harvestry.records import Source, digest
from harvestry.state import ledger, sources
from harvestry.text import one_line
from harvestry.uris import readable


def register(backends: Backends, path: str, options: dict[str, Any], progress: Progress) -> Source:
    """One location is one source. `options` are fields of `Source`."""
    # Links are not resolved here, so that one such as "latest.zip" is followed anew at each sync.
    location = Path(os.path.normpath(Path(path).expanduser().absolute()))
    if not path or not location.exists():
        raise HarvestryError(f"{path} does not exist; give a folder, a file, a mailbox or a Slack export")
    if readable(str(location)) != str(location):
        raise HarvestryError(f"the path {readable(path)} is not valid text; rename it, or add the folder above it")
    id_ = digest(str(location))
    with backends.source_lock(id_), backends.database.write() as db:
        known, groups = sources.by_id(db, id_), sources.groups(db)
        taken = {other.name for other in sources.every(db) if other.id != id_}
        stem = one_line(location.name) or "root"
        name = next(name for name in (f"{stem}-{n}" if n > 1 else stem for n in count(1)) if name not in taken)
        source = replace(known or Source(id_, name, str(location)), **options)
        _check(source, taken)
        sources.save(db, source)
        if source != known:
            ledger.take_cursors(db, id_)  # An unchanged archive may list differently now.
    for who in source.share:
        if access.member(who) == access.group(who) and who.lower() not in groups:
            progress.notice(f"The group {who} has no members yet; `harvestry group add {who} EMAIL` adds one.")
    return source


def _check(source: Source, taken: set[str]) -> None:
    if source.name in taken:
        raise HarvestryError(f"another source is named {source.name}; choose a different --name")
    if not source.name or source.name != one_line(source.name):
        raise HarvestryError(f"{source.name!r} cannot name a source; give --name one line of text")
    if not re.fullmatch(r"[a-z0-9.-]*", source.workspace) or source.workspace.endswith("slack.com"):
        raise HarvestryError(f"{source.workspace!r} is no workspace; for acme.slack.com, give --workspace acme")
    for pattern in source.exclude:
        if not is_pattern(pattern):
            raise HarvestryError(f"{pattern!r} is no pattern; write --exclude as a line of .gitignore")
