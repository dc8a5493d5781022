"""Masks credentials.

Kingfisher's rule set knows the keys of several hundred services. It is written for source code, so the rules here
add what people type in prose: a labelled password, and a key that punctuation or another script touches.
"""

import re
from collections.abc import Iterator
from functools import cache

from kingfisher_sdk import Rules, Scanner, shannon_entropy

MASK = "[masked]"
Span = tuple[int, int]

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

_CUES = re.compile(rb"pass|pw|secret|token|key")
_LABELLED = re.compile(
    rb"""
    (?: (?P<password> pass(?:word|wd|phrase|wort|code) | (?<![a-z])(?:pass|pwd?)(?=["']?\ ?[:=]) )
      | (?<!page)(?<!page_)(?<!next)(?<!next_)(?<!sync)token | secret(?:[ _-]?key)?
      | key(?:(?<=api.key)|(?<=apikey)|(?<=access.key)|(?<=accesskey)|(?<=private.key)|(?<=accountkey)|(?<=auth.key)) )
    (?: \ ?\([^()\n]{1,30}\) )?
    (?P<joint> ["'*`]*[ \t]*(?::=|=>|[:=])\**[ \t]*\n?[ \t]*
      | (?:\ (?:for|to|of|on)(?:\ [\w.@-]+){1,4})? (?:\ (?:is(?:\ now)?|(?:\w+\ ){0,2}(?:changed|set|reset)\ to):?|:)\s
      | (?<=--password)\  | (?<=<password)>
      | ;\ (?:[^:;\n]{1,40}:\ )?  # The label is a cell of a table.
      | (?P<space>\ )
    )
    (?: (?P<quote>```|\*\*|["'`*]) (?P<quoted>[^\s"'`][^\n]{4,200}?) (?P=quote) (?![a-z0-9])
      | (?P<bare>[^\s"'`]{6,500}) )
    """,
    re.VERBOSE,
)
# What stands for a secret, or is only about one.
_REFERENCE = re.compile(
    rb"""
      \$[A-Za-z_]+ | \$[A-Z_\d]+ | [$%]?[{(].* | %\w+% | [A-Z_]*PASS[A-Z_]*  # A variable
    | [a-z_]+(?:\.[A-Za-z_]+)+ | [a-z]+(?:_[a-z]+)+ | [A-Za-z_][\w.]*(?:\(.*\)|[(\[]$|\[.*\])  # Code
    | [<\[].* | [*x.-]+ | (?i:password|passwd|required|optional|string)  # A placeholder
    | ~?/.* | \w+://.* | arn:.* | [\w.+-]+@[\w-]+\.[a-z.]{2,} | [A-Z]+-\d+  # A place, an address, a ticket
    | \d{4}-\d\d-\d\d.* | [\d.]+(?:ms|s|%|-[a-z]+)  # A time, a measure
    """,
    re.VERBOSE,
)
_WORDS = re.compile(rb"(?:[a-z]{1,14}\d{0,2}|\d{1,4})(?:[-_./](?:[a-z]{1,14}\d{0,2}|\d{1,4}))+")


@cache
def _scanner() -> Scanner:
    return Scanner(Rules(confidence="low"))


def _known_keys(data: bytes) -> Iterator[Span]:
    for variant in {data, _TOUCHING.sub(lambda match: b" " * len(match[0]), data)}:
        for finding in _scanner().scan(variant):
            # Its rule for URLs takes a port and a query for a password, so `_PLAIN_RULES` has its own.
            if not finding.rule_id.endswith("generic-credential-uri") and not _is_name(finding.rule_id):
                yield finding.location["start_offset"], finding.location["end_offset"]


def _is_name(rule: str) -> bool:
    return _NAMES_ONLY.search(rule) is not None and "webhook" not in rule and "sensitive" not in rule


def _labelled(data: bytes, lowered: bytes) -> Iterator[Span]:
    for cue in _CUES.finditer(lowered):
        if not (match := _LABELLED.match(lowered, cue.start())):
            continue
        start, end = match.span("quoted" if match["quote"] else "bare")
        secret = data[start:end]
        if not match["quote"]:
            in_query = re.search(rb"[?&][\w-]*$", lowered[max(0, cue.start() - 24) : cue.start()])
            secret = (secret.partition(b"&")[0] if in_query else secret).partition(b"</")[0].rstrip(b".,;:")
            secret = secret.rstrip(b")") if b"(" not in secret else secret
        if len(secret) >= 5 and _is_secret(secret, match) and not _REFERENCE.fullmatch(secret):
            yield start, start + len(secret)


def _is_secret(value: bytes, label: re.Match[bytes]) -> bool:
    if not label["password"]:
        # A token or key may be any harmless value, such as a parser's or a name, unless it looks random.
        is_random = len(value) >= 16 and re.search(rb"\d", value) and shannon_entropy(value) > 3.2
        return bool(is_random) and b" " not in value and not _WORDS.fullmatch(value)
    if label["space"]:  # Any word may follow "password".
        return len(value) > 7 and all(re.search(kind, value) for kind in (rb"\d", rb"[a-z]", rb"[A-Z!@#$%&]"))
    is_set = label["quote"] or label["joint"] in (b"=", b">", b" ")
    return bool(is_set or re.search(rb"[\d!@#$%^&*+_]", value.rstrip(b"!?")))


def mask(text: str) -> str:
    if len(text) < 10:
        return text
    data = text.encode()
    lowered = data.lower()
    plain = (m.span(m.lastindex or 0) for cue, rule in _PLAIN_RULES if cue in lowered for m in rule.finditer(data))
    pieces, done = [], 0
    for start, end in sorted([*_known_keys(data), *plain, *_labelled(data, lowered)]):
        if start >= done:
            pieces += [data[done:start].decode(errors="ignore"), MASK]
        done = max(done, end)
    return "".join(pieces) + data[done:].decode(errors="ignore") if pieces else text
