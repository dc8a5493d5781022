"""Finds secrets that have no form of their own, by the label before them, such as "password:"."""

import re
from collections.abc import Iterator

from kingfisher_sdk import shannon_entropy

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


def labelled_secrets(data: bytes, lowered: bytes) -> Iterator[tuple[int, int]]:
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
