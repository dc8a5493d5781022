"""Judges a list of hits against a labelled question. docs/performance.md has the format and the method."""

import html
import math
import re
from pathlib import PurePosixPath

READ_BYTES = 4000
SHORTEST_HIT = 400
SHINGLE = 12


def shingles(text):
    plain = "".join(filter(str.isalnum, html.unescape(text).casefold()))
    return {plain[at - SHINGLE : at] for at in range(SHINGLE, len(plain) + 1)}


def what_is_read(hits):
    """(uri, text) up to the reader's budget."""
    spent = 0
    for hit in hits:
        if spent >= READ_BYTES:
            break
        data = hit["text"].encode()[: READ_BYTES - spent]
        spent += max(SHORTEST_HIT, len(data))
        yield hit["uri"], data.decode(errors="ignore")


def passage_score(evidence, hits):
    read = list(what_is_read(hits))
    if any(e["file"] in uri for e in evidence if e.get("whole_file") for uri, _ in read):
        return 1.0
    shown = {shingle for _, text in read for shingle in shingles(text)}
    labelled = [
        {shingle for stretch in re.split("<[^>]*>", e["text"]) for shingle in shingles(stretch)}
        for e in evidence
        if not e.get("whole_file")
    ]
    # A very short passage, such as a greeting, counts only where there is no other.
    least = 30 if any(len(passage) >= 30 for passage in labelled) else 1
    return float(any(len(p & shown) >= min(250, 0.7 * len(p)) for p in labelled if len(p) >= least))


def file_score(evidence, hits):
    """nDCG at 10."""
    wanted = {PurePosixPath(e["file"]).name for e in evidence}
    ranked = dict.fromkeys(PurePosixPath(hit["uri"].partition("#")[0]).name for hit in hits)
    discounts = [1 / math.log2(rank + 1) for rank in range(1, 11)]
    return sum(d for d, name in zip(discounts, ranked, strict=False) if name in wanted) / sum(discounts[: len(wanted)])


def score(question, hits):
    return (file_score if question["level"] == "file" else passage_score)(question["evidence"], hits)
