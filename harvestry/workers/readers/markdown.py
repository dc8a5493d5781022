"""Markdown. It reads well as it stands, so only headings, tables and front matter are taken apart."""

import re
from collections import Counter
from collections.abc import Iterator

from harvestry.records import Content, Part
from harvestry.workers.readers.sections import Block, Heading, sections, slug
from harvestry.workers.readers.tables import table_text
from harvestry.workers.readers.text import one_line

_FRONT_MATTER = re.compile(r"\s*(---|\+\+\+)[ \t]*\n(?=(?:#.*\n)*[\w-]+ *[:=])((?s:.*?))\n(?:\1|\.\.\.)[ \t]*(?:\n|\Z)")
_TITLE = re.compile(r"^title *[:=] *(.*)", re.MULTILINE | re.IGNORECASE)
# One scan finds all that matters, many times faster than a full parser. Code comes first, as it hides the rest.
_STRUCTURE = re.compile(
    r"""^(?:
      [ \t]* (?:[-*+][ ]|\d+[.)][ ])? (?P<fence>`{3,}+(?!.*`)|~{3,}+) (?s:.*?) (?:\n[ \t]*(?P=fence)[`~]*[ \t]*$|\Z)
    | <!-- (?s:.*?) (?:-->|\Z)
    | [ ]{0,3} (?P<hashes>\#{1,6}) [ \t]+ (?P<atx>.*)
    | (?P<header>(?=.*\|).*+) \n (?=.*\|) [ \t|]*+ :?-[-:| \t]*+$ (?P<rows>(?:\n(?!\#+[ ])(?=.*\|).*+)*)
    | (?<![^\n]\n) [ ]{0,3} (?P<setext>(?![-*+>][ ]|---)\S.*+) \n [ ]{0,3} (?P<underline>=+|--+) [ \t]*$
    )""",
    re.MULTILINE | re.VERBOSE,
)
_LINK = re.compile(r"!?\[([^\[\]]*)\]\([^()]*\)")
_HEADING_MARKS = re.compile(r" #+$| \{#[\w-]+\}$|\*\*|`")


def read_markdown(text: str) -> Content:
    front = _FRONT_MATTER.match(text)
    if not front:
        return sections(_blocks(text))
    title = _TITLE.search(front[2])
    content = sections(_blocks(text[front.end() :]), title[1].strip("\"' \t") if title else "")
    content.parts.insert(0, Part(front[2]))
    return content


def _blocks(text: str) -> Iterator[Block]:
    slugs: Counter[str] = Counter()
    done = 0
    for match in _STRUCTURE.finditer(text):
        block: Block
        if match["header"]:
            rows = (match["header"] + match["rows"]).split("\n")
            block = table_text(map(_cells, rows), headed=True)
        elif words := match["atx"] or match["setext"]:
            level = len(match["hashes"]) if match["hashes"] else 1 + match["underline"].startswith("-")
            words = _HEADING_MARKS.sub("", one_line(words))
            name = _LINK.sub(r"\1", words).strip()
            block = Heading(level, name, slug(name, slugs))
        else:
            continue
        yield text[done : match.start()]
        yield block
        done = match.end()
    yield text[done:]


def _cells(row: str) -> list[str]:
    return [cell.replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", row.strip().removeprefix("|"))]
