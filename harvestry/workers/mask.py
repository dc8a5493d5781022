"""Masks credentials.

Kingfisher's rule set knows the keys of several hundred services. It is written for source code, so the rules here
add what people type in prose: a labelled password, and a key that a sentence's punctuation follows.
"""

import re
from collections.abc import Iterator
from functools import cache

from kingfisher_sdk import Rules, Scanner, shannon_entropy

MASK = "[masked]"
_CLOSING = re.compile(
    rb"[.,:!?)\]>*\x80-\xff](?<=[\w=/+-]{12}.)[.,:!?)\]>*\x80-\xff]*+(?![!-~])|[\x80-\xff](?=[\w-]{12})"
)
_LABEL = rb"(?:pass(?:word|wd|phrase|wort|code)|pwd|secret|token|(?:api|access|secret|private|auth|account)[ _-]?key)"
_LABELLED = re.compile(
    _LABEL
    + rb"""(?P<joint>["'*`]*[ \t]*(?::=|=>|[:=])[*]*[ \t]*|(?: (?:for|to|of|on)(?: [\w.@-]+){1,4})?(?: is(?: now)?:?|:) )"""
    rb"""(?P<quote>["'`]?)(?P<secret>[^\s"'`]{6,500})""",
    re.IGNORECASE,
)
_ALWAYS = re.compile(
    rb"://[^\s/:@]{0,200}:([^\s/]{1,500})@[\w\[]"
    rb"|(?i:\b(?:Bearer|Authorization: ?(?:Basic|Token))) +(?=[\w.~+/-]*[\d=])([\w.~+/-]{16,}=*)"
    rb"|\b((?:AKIA|ASIA)[A-Z0-9]{16})\b"
    # A private key stays one when it is quoted, indented or cut short.
    rb"|-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
    rb"((?:(?:[\s>]|\\n)*+(?:[A-Za-z0-9+/=]{16,}+|[A-Za-z0-9+/=]++(?=(?:[\s>]|\\n)*+(?:=\S{4}\s+)?-----END)"
    rb"|(?:Proc-Type|DEK-Info|Version|Comment): .*))++)"
)
# A reference to a secret, such as a variable, a call, a path or a placeholder, is none.
_REFERENCE = re.compile(rb"[$%{<\[(*/~].*|\w+://.*|[A-Za-z_][\w.]*[(\[].*|[A-Za-z_]+(?:[.-]+[A-Za-z_]+)+|[A-Z]+-\d+")


@cache
def _scanner() -> Scanner:
    return Scanner(Rules(confidence="low"))


def _labelled(data: bytes) -> Iterator[tuple[int, int]]:
    for match in _LABELLED.finditer(data):
        secret, is_password = match["secret"], match[0][:1] in b"pP" and match[0][:2].lower() != b"pr"
        if not match["quote"]:
            in_query = data[max(0, match.start() - 24) : match.start()].rstrip(b"_-" + _LETTERS)[-1:] in (b"?", b"&")
            secret = (secret.partition(b"&")[0] if in_query else secret).rstrip(b".,;:)")
        if _REFERENCE.fullmatch(secret) or len(secret) < 6:
            continue
        if is_password:
            telling = re.search(rb"[\d!@#$%^&*+]", secret) or (match["quote"] or match["joint"] == b"=")
        else:
            # A token or key may be any harmless value, such as a page's or a parser's, unless it looks random.
            paging = re.search(
                rb"(?i)(page|next|sync|cursor|continuation)[_-]?$", data[max(0, match.start() - 14) : match.start()]
            )
            telling = not paging and len(secret) >= 16 and re.search(rb"\d", secret) and shannon_entropy(secret) > 3.2
        if telling:
            yield match.start("secret"), match.start("secret") + len(secret)


_LETTERS = bytes(range(65, 91)) + bytes(range(97, 123))


def _spans(data: bytes) -> Iterator[tuple[int, int]]:
    spaced = _CLOSING.sub(lambda match: b" " * len(match[0]), data)
    for variant in {data, spaced}:
        yield from ((f.location["start_offset"], f.location["end_offset"]) for f in _scanner().scan(variant))
    yield from (match.span(match.lastindex or 0) for match in _ALWAYS.finditer(data))
    yield from _labelled(data)


def mask(text: str) -> str:
    if len(text) < 12:
        return text
    data, pieces, done = text.encode(), [], 0
    for start, end in sorted(_spans(data)):
        if start >= done:
            pieces += [data[done:start].decode(errors="ignore"), MASK]
        done = max(done, end)
    return "".join(pieces) + data[done:].decode(errors="ignore") if pieces else text
