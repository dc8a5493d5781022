"""Mail threads, without the quotes that their readers can read in the original.

A quote that some reader of the reply cannot find in an earlier mail is kept for just those readers, in a passage
of its own. Everyone else, the operator included, meets the text once.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from harvestry.access import OPERATOR
from harvestry.records import Passage
from harvestry.workers.entries import MailEntry

# Comparing costs lines times earlier text. Past these limits, a quote is simply kept.
_MOST_EARLIER = 100
_MOST_CHARACTERS = 200_000

_FIELDS = "From|Sent|Date|To|Cc|Subject|Von|Gesendet|An|Betreff|De|Envoyé|À|Objet|Enviado(?: el)?|Para|Asunto"
_FIELD = re.compile(rf"[\s>]*\*?(?:{_FIELDS}) ?:\*?\s")
_DIVIDER = re.compile(r"[\s>]*(?:-{2,} ?\w[^-]{5,40}-{2,}|_{20,}|Begin forwarded message:)\s*$")
_ATTRIBUTION = re.compile(
    r".*\b(?:wrote|writes|schrieb|a écrit|escribió|ha scritto|schreef|escreveu|писал)\b.{0,80}:\s*$"
)
_OPENING = re.compile(r"(?:On|Am|Le|El|Il|Op|Em) .*\d")


def _words(text: str) -> str:
    """What survives quote marks and a new wrapping."""
    words = " ".join(re.findall(r"\w+", text))
    return f" {words} " if words else ""


def _unmarked_quote(lines: Sequence[str]) -> int:
    """Where an earlier mail begins that is appended under its headers, as Outlook does it."""
    for number, line in enumerate(lines[:-1]):
        if not line.startswith(">") and (
            _ATTRIBUTION.match(line) or (_FIELD.match(line) and _FIELD.match(lines[number + 1]))
        ):
            following = next((later for later in lines[number + 1 : number + 4] if later.strip()), "")
            if not following.lstrip().startswith(">"):
                return number
    return len(lines)


def _lacking(
    lines: Sequence[str], audience: frozenset[str], earlier: Sequence[tuple[frozenset[str], str]]
) -> list[frozenset[str]]:
    """For each line, the readers who have it nowhere else."""
    unmarked, lacking, below = _unmarked_quote(lines), [], audience
    attributed = False
    for number in reversed(range(len(lines))):
        line, readers = lines[number], audience
        is_quoted, words = line.lstrip().startswith(">") or number > unmarked, _words(line)
        if is_quoted and words:
            for others, text in earlier:
                if not readers.isdisjoint(others) and words in text:
                    readers -= others
        introduces = _ATTRIBUTION.match(line) or _DIVIDER.match(line) or (attributed and _OPENING.match(line))
        # What only frames a quote goes where the quote goes.
        if not words or (
            OPERATOR in readers
            and (introduces or (number >= unmarked and _FIELD.match(line) and "From" not in line[8:]))
        ):
            readers = below if words or is_quoted else audience
        attributed = bool(_ATTRIBUTION.match(line)) and not _OPENING.match(line)
        below = readers if words else below
        lacking.append(readers)
    return lacking[::-1]


def mail_passages(entries: Sequence[MailEntry]) -> Iterator[Passage]:
    earlier: list[tuple[frozenset[str], str]] = []
    copies: set[tuple[str, frozenset[str]]] = set()
    # A date can be wrong, but a reply always has more ancestors than its parent.
    for entry in sorted(entries, key=lambda e: (len(set(e.references)), e.passage.parts[0].time or 0)):
        passage, part = entry.passage, entry.passage.parts[0]
        audience = frozenset(passage.audience)
        if (passage.identity, audience) in copies:
            continue
        copies.add((passage.identity, audience))
        if len(part.text) > _MOST_CHARACTERS:
            yield passage
            continue
        lines = part.text.split("\n")
        kept: dict[frozenset[str], list[str]] = defaultdict(list)
        for line, readers in zip(lines, _lacking(lines, audience, earlier[: -_MOST_EARLIER - 1 : -1]), strict=True):
            if OPERATOR in readers:
                kept[audience].append(line)
            elif readers:
                kept[readers].append(re.sub(r"^[\s>]+", "> ", line))
        own = re.sub(r"\n\s*\n", "\n\n", "\n".join(kept.pop(audience, []))).strip()
        yield replace(passage, parts=[replace(part, text=own or passage.title)])
        for readers, quoted in kept.items():
            yield replace(passage, audience=sorted(readers), parts=[replace(part, text="\n".join(quoted).strip())])
        earlier.append((audience, _words(part.text)))
