"""WebVTT and SRT transcripts to runs of speech."""

import html
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from harvestry.records import Content, Part
from harvestry.workers.readers.text import one_line, read_plain

_RUN_SECONDS = 30
_TIME = r"((?:\d+:)?\d+:\d+(?:[.,]\d+)?)"
# Above its times a cue may have a number, or, after a blank line, any name.
_CUE = re.compile(rf"^(?:[ \t]*\d+[ \t]*\n|(?<=\n\n)(?!.*-->).+\n)?[ \t]*{_TIME}[ \t]*-->[ \t]*{_TIME}.*", re.MULTILINE)
_NOT_SPEECH = re.compile(r"\n\n(?:NOTE|STYLE|REGION)\b.*(?:\n.+)*")
_VOICE = re.compile(r"<v(?:\.[^\s>]*)?[ \t]+([^>]*)>")
_MARKUP = re.compile(r"</?(?:[biuvc]|font|lang|ruby|rt)\b(?:[. ][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}")
_NAMED = re.compile(r"(?:>> ?|- ?)?([^\W\d][^:：!?]{0,59})(?:: |：)(.*)")


class _Line(NamedTuple):
    seconds: float
    speaker: str
    words: str


def read_captions(text: str) -> Content:
    runs: list[list[_Line]] = []
    for line in _with_speakers(list(_lines(text))):
        if runs and runs[-1][0].speaker == line.speaker and line.seconds - runs[-1][0].seconds < _RUN_SECONDS:
            runs[-1].append(line)
        else:
            runs.append([line])
    if not runs and "-->" not in text:
        return read_plain(text.removeprefix("WEBVTT"))
    parts = []
    for run in runs:
        seconds, speaker, _ = run[0]
        words = " ".join(line.words for line in run)
        parts.append(Part(f"{speaker}: {words}" if speaker else words, link=f"t={int(seconds)}", author=speaker))
    return Content(parts)


def _seconds(time: str) -> float:
    return sum(float(field) * 60.0**place for place, field in enumerate(reversed(time.replace(",", ".").split(":"))))


def _lines(text: str) -> Iterator[_Line]:
    """What is said, less the lines that rolling captions carry over from the cue before."""
    _, *fields = _CUE.split(_NOT_SPEECH.sub("", text))
    shown: list[tuple[str, str]] = []
    shown_until = 0.0
    for start, end, payload in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        seconds, cue = _seconds(start), list(_voices(payload))
        if seconds > shown_until + 0.1:
            shown = []
        carried = next((n for n in range(len(shown), 0, -1) if shown[-n:] == cue[:n]), 0)
        yield from (_Line(seconds, speaker, words) for speaker, words in cue[carried:])
        shown, shown_until = cue, _seconds(end)


def _voices(payload: str) -> Iterator[tuple[str, str]]:
    pieces = ["", *_VOICE.split(payload)]
    for voice, speech in zip(pieces[::2], pieces[1::2], strict=True):
        for line in _MARKUP.sub("", speech).split("\n"):
            if words := one_line(html.unescape(line)):
                yield one_line(html.unescape(voice)), words


def _with_speakers(lines: list[_Line]) -> Iterator[_Line]:
    """Takes the speaker from "Name: words", as Zoom writes it. A name holds until the next one."""
    if any(line.speaker for line in lines):
        yield from lines
        return
    matches = [_NAMED.fullmatch(line.words) for line in lines]
    counts = Counter(match[1] for match in matches if match)
    speaker, previous = "", -1.0
    for line, match in zip(lines, matches, strict=True):
        words = line.words
        opens_cue = line.seconds != previous
        if match and (counts[match[1]] > 1 or _is_name(match[1], opens_cue)):
            speaker, words = match[1].strip(), match[2].strip()
        previous = line.seconds
        yield _Line(line.seconds, speaker, words)


def _is_name(label: str, opens_cue: bool) -> bool:
    """Tells "Ana de Wit (she/her)" and "jdoe" from "The plan is this"."""
    words = label.partition("(")[0].split()
    if len(words) == 1 and opens_cue:
        return True
    return len(words) <= 5 and not words[0][0].islower() and not words[-1][0].islower()
