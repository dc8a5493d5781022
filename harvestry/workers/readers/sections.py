"""Headings and paragraphs to one part for each section."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote

from harvestry.records import Content, Part


class Heading(NamedTuple):
    level: int
    text: str
    link: str = ""


Block = Heading | str

# What editors and templates put there when the author gave no title.
_JUNK_TITLE = re.compile(
    r"(untitled|no title|title|unknown|index|home|slide)[\s\d-]*|microsoft \w+ - .*|[\W\d]*"
    r"|(new |untitled |word |powerpoint )?(document|page|presentation)[\s\d-]*"
    r"|.*\.(docx?|dvi|gif|html?|indd|jpe?g|md|pdf|png|pptx?|rtf|tex|txt|xlsx?)",
    re.IGNORECASE,
)


def sections(blocks: Iterable[Block], title: str = "") -> Content:
    """Where `title` is empty or junk, a first-level heading that opens the file serves."""
    groups: list[tuple[list[Heading], list[str]]] = []
    path: list[Heading] = []
    for block in blocks:
        if isinstance(block, Heading):
            if block.text:
                path = [*(above for above in path if above.level < block.level), block]
                groups.append((path, [block.text]))
        elif block.strip():
            if not groups:
                groups.append((path, []))
            groups[-1][1].append(block.strip("\n").rstrip())
    parts = [
        Part("\n\n".join(texts), link=path[-1].link if path else "", heading=" > ".join(h.text for h in path))
        for path, texts in groups
    ]
    # One of several first-level headings names a chapter, not the file.
    tops = [path[0].text for path, _ in groups if len(path) == 1 and path[0].level == 1]
    opening = tops[0] if len(tops) == 1 and parts[0].heading == tops[0] else ""
    return Content(parts, trusted(title) or trusted(opening))


def block_text(blocks: Iterable[Block], separator: str) -> str:
    """The text of blocks that stand where a heading opens no section, as in a cell or a quote."""
    return separator.join(filter(None, (block.text if isinstance(block, Heading) else block for block in blocks)))


def trusted(title: str) -> str:
    """The title, or nothing where the file's name would say more."""
    return "" if len(title) > 200 or _JUNK_TITLE.fullmatch(title) else title


def slug(heading: str, seen: Counter[str]) -> str:
    """The anchor that GitHub gives a heading. `seen` counts those that the file already has."""
    name = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
    seen[name] += 1
    return quote(name if seen[name] == 1 else f"{name}-{seen[name] - 1}")
