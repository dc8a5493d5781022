"""Masks credentials.

Kingfisher's rule set knows the keys of several hundred services. It is written for source code, so the rules here
add what people type in prose: a labelled password, and a key that punctuation or another script touches.
"""

import re
from collections.abc import Iterator
from functools import cache

from kingfisher_sdk import Rules, Scanner

from harvestry.workers.labelled import labelled_secrets

MASK = "[masked]"

# Rules for what only names an account, which Kingfisher needs in order to try a key.
_NAMES_ONLY = re.compile(r"-(?:id|url|host|domain|name|username|address|repository|pub(?:lic)?-key)(?:\.\d)?$")
_TOUCHING = re.compile(
    rb"[.,:!?)\]>*\x80-\xff](?:(?<=[\w=/+-]{12}.)[.,:!?)\]>*]*+(?![!-~])|(?<=[\x80-\xff])(?=[\w-]{12}))"
)

# Each has a cue in lower case, which spares most texts the pattern, and one group for the secret.
_PLAIN_RULES = [
    (b"@", re.compile(rb":(?://|\\/\\/)[^\s/:]{0,200}:(?!\d{1,5}[/?#])([^\s\"'<>]{1,500}?)@(?![^\s/@]{0,200}@)[\w\[]")),
    (b"@", re.compile(rb"://((?=[A-Za-z_-]*\d)[\w-]{24,200})@\w")),
    (b"sig", re.compile(rb"[?&](?:sig|X-Amz-Signature|X-Goog-Signature)=([\w%+/=-]{32,})")),
    (b"bearer", re.compile(rb"(?i)\bBearer +(?=[\w.~+/-]*[\d=])([\w.~+/-]{16,}=*)")),
    (b"authorization", re.compile(rb"(?i)Authorization[\"']?: ?[\"']?(?:Basic|Token) +([\w.~+/-]{12,}=*)")),
    (b"ia", re.compile(rb"A(?<!\w.)[KS]IA[A-Z0-9]{16}\b")),
    (b"ia", re.compile(rb"A[KS]IA[A-Z0-9]{16}\W[\s\S]{0,80}?(?<![\w/+])((?![0-9a-f]{40})[A-Za-z0-9/+]{40})(?![\w/+])")),
    (b"mysql", re.compile(rb"mysql(?:dump|admin)? [^\n]{0,200}? -p(?![$<])([^\s`]{4,})")),
    (b":aa", re.compile(rb":(?<=\d{8}:)(AA[\w-]{33})(?![\w-])")),  # A Telegram bot.
    *(
        (prefix.lower(), re.compile(prefix + rb"(?<![A-Za-z0-9]" + prefix + rb")(?=[\w-]*[A-Z])[\w-]{20,}"))
        for prefix in (b"GOCSPX-", b"whsec_", b"sk_test_", b"sk-proj-", b"sk-ant-")
    ),
    # A private key stays one when it is quoted, indented or cut short.
    (
        b"private key",
        re.compile(
            rb"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----((?:(?:[\s>]|\\n)*+(?:[A-Za-z0-9+/=]{16,}+"
            rb"|[A-Za-z0-9+/=]++(?=(?:[\s>]|\\n)*+(?:=\S{4}\s+)?-----END)"
            rb"|(?:Proc-Type|DEK-Info|Version|Comment): .*))++)"
        ),
    ),
]


@cache
def _scanner() -> Scanner:
    return Scanner(Rules(confidence="low"))


def _known_keys(data: bytes) -> Iterator[tuple[int, int]]:
    for variant in {data, _TOUCHING.sub(lambda match: b" " * len(match[0]), data)}:
        for finding in _scanner().scan(variant):
            # Its rule for URLs takes a port and a query for a password, so `_PLAIN_RULES` has its own.
            if not finding.rule_id.endswith("generic-credential-uri") and not _is_name(finding.rule_id):
                yield finding.location["start_offset"], finding.location["end_offset"]


def _is_name(rule: str) -> bool:
    return _NAMES_ONLY.search(rule) is not None and "webhook" not in rule and "sensitive" not in rule


def mask(text: str) -> str:
    if len(text) < 10:
        return text
    data = text.encode()
    lowered = data.lower()
    plain = (m.span(m.lastindex or 0) for cue, rule in _PLAIN_RULES if cue in lowered for m in rule.finditer(data))
    pieces, done = [], 0
    for start, end in sorted([*_known_keys(data), *plain, *labelled_secrets(data, lowered)]):
        if start >= done:
            pieces += [data[done:start].decode(errors="ignore"), MASK]
        done = max(done, end)
    return "".join(pieces) + data[done:].decode(errors="ignore") if pieces else text
