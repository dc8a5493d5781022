"""Recognises mail on disk: mbox files, Maildirs and single messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Literal

from harvestry import archives
from harvestry.errors import Skip
from harvestry.harvesters import Change, Found, refused
from harvestry.harvesters.tree import Node
from harvestry.payloads import RawMail
from harvestry.records import digest
from harvestry.uris import within

Form = Literal["mbox", "message"]
_MAILDIR = re.compile(r"(?:^|/)(cur|new|tmp)/[^/]+$")
_BOOKKEEPING = re.compile(r"dovecot[.-].*|courier[a-z]+|subscriptions|maildirfolder|maildirsize|tmp")
_DRAFTS = re.compile(r"(?i)[/.]drafts?(\.mbox(/mbox)?$|$|/(cur|new)/)|[:;!]2,[A-Z]*D[A-Za-z]*$")


def form(node: Node) -> Form | None:
    """Mail gives rights to those whom it names, so a document that only looks like mail must not pass for it."""
    has_file_type = re.fullmatch(r"[a-z][a-z0-9]{0,7}", node.suffix) is not None
    in_maildir = _MAILDIR.search(node.uri) is not None and re.match(r"\d{9,}[._]", node.name) is not None
    if node.suffix in ("mbox", "mbx"):
        return "mbox"
    if node.suffix == "eml" or in_maildir:
        return "message"
    if has_file_type and node.suffix != "msg":
        return None
    with node.open() as file:
        head = file.read(8192)
    if node.suffix == "msg" and head.startswith(archives.OUTLOOK_MAGIC):
        return "message"
    if archives.starts_mbox(head):
        return "mbox"
    headers = re.split(rb"\n\r?\n", head, maxsplit=1)[0]
    delivered = _MAILDIR.search(node.uri) or re.search(rb"(?im)^(message-id|received):", headers)
    return (
        "message"
        if delivered and archives.HEADER.match(head) and re.search(rb"(?im)^(from|received):", headers)
        else None
    )


def is_maildir(children: Mapping[str, Node]) -> bool:
    """An archive may have lost the folders that were empty."""
    return (
        any(name in children and children[name].is_folder for name in ("cur", "new"))
        and all(
            name in ("cur", "new") or name.startswith(".") or _BOOKKEEPING.fullmatch(name) or child.is_folder
            for name, child in children.items()
        )
        and ("cur" in children or children.keys() <= {"new", "tmp"})
    )


def is_maildir_folder(node: Node) -> bool:
    """Maildir++ keeps its folders under names that begin with a dot."""
    return node.is_folder and is_maildir(node.children())


def bookkeeping(node: Node, in_maildir: bool) -> str | None:
    # These files repeat subjects and addresses, which `--share` would otherwise open.
    if node.suffix == "msf" or (in_maildir and _BOOKKEEPING.fullmatch(node.name)):
        return "it is a mail program's own file"
    return None


def message(node: Node, audience: list[str], limit: int) -> Found:
    return Found(node.key, node.stamp, RawMail(node.uri, audience, node.read(limit), bool(_DRAFTS.search(node.uri))))


def mbox(node: Node, audience: list[str], limit: int) -> Iterator[Change]:
    """A message's key is its content, since its position changes whenever an earlier one is deleted."""
    number, draft = 0, bool(_DRAFTS.search(node.uri))
    with node.open() as file:
        for number, data in enumerate(archives.split_mbox(file, limit), 1):
            name = digest(data)[:20]
            try:
                archives.check_size(len(data), limit)
                yield Found(f"{node.key}/{name}", "", RawMail(within(node.uri, f"mail={name}"), audience, data, draft))
            except Skip as skip:
                yield refused(f"{node.key}/message {number}", "skipped", str(skip))
    if not number:
        raise Skip("the mailbox is empty")
