"""What kind of knowledge a chunk holds, told by its wording. The cues are English."""

import re
from collections.abc import Sequence

from harvestry.records import Kind, Mark

_CUES: dict[Kind, re.Pattern[str]] = {
    "decision": re.compile(
        r"\b(?:(?:we|i|they|team|board)(?:'ve| have| has)? (?:decided|agreed|chose|chosen|settled on)"
        r"|decision(?::| is| record)"
        r"|(?:let's|we'll|we will|we're|we are) go(?:ing)? with|(?:was|is|been) (?:decided|agreed)|agreed[:,.]"
        r"|from now on|vote has passed|adr[- ]?\d)"
    ),
    "incident": re.compile(
        r"\b(?:outage|post-?mortem|root cause|incident (?:report|review|on|at|#?\d)|incidents?:|sev[- ]?[0-3]\b"
        r"|(?:is|was|went|are|were) down\b|data loss|rolled back)"
    ),
    "howto": re.compile(
        r"\b(?:how[- ]to\b(?![^.!\n]*\?)|runbook|step 1\b|follow these steps)|\n1[.)] .*\n+2[.)] .*\n+3[.)] "
    ),
}


def kind_of(title: str, text: str, marks: Sequence[Mark]) -> Kind:
    lowered = f"{title}\n{text}".lower().replace("’", "'")
    for kind, cue in _CUES.items():
        if cue.search(lowered):
            return kind
    asked = re.search(r"[?？؟](?:\s|$)", text)
    if asked and len({mark.author for mark in marks}) > 1 and asked.start() < marks[-1].offset:
        return "question"
    return "question" if re.match(r"(?:re|aw): .*\?\s*\n|.*\bfaq\b", lowered) else "other"
