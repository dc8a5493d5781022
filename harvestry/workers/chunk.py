"""Cuts documents into chunks, by the model's own tokens."""

import os
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from harvestry.models import Model
from harvestry.records import Chunk, Document, Mark, Part, Passage, digest
from harvestry.text import language
from harvestry.workers.enrich import kind_of

TOKENS = int(os.environ.get("X_TOKENS", 144))  # Small chunks rank better, and neighbours are joined again in a hit.
_OVERLAP = 6  # At most this fraction of a chunk is repeated in the next.
_LONGEST_PIECE = 2000
_CHARACTERS_A_TOKEN = 16  # A tokenizer makes one token of any long unknown word, and none of spaces.

# How good a place to cut the end of a piece is.
_WORD, _LINE, _SENTENCE, _PARAGRAPH, _PART = range(5)
_BORDER = re.compile(
    r"(?P<paragraph>\n[ \t]*+\n\s*+)"
    r"|(?P<sentence>[.!?…؟।][\"')\]”’]?[ \n](?![a-z\n])|[。！？](?![\n」』”]))"
    r"|(?P<line>\n)"
)


@dataclass(slots=True)
class _Piece:
    start: int
    end: int
    border: int
    tokens: int = 0


def _pieces(text: str, offset: int) -> Iterator[_Piece]:
    """The sentences and lines of one part."""
    ends = [
        (match.end(), {"paragraph": _PARAGRAPH, "sentence": _SENTENCE}.get(match.lastgroup or "", _LINE))
        for match in _BORDER.finditer(text)
        if match.end() < len(text)
    ]
    start = 0
    for end, border in [*ends, (len(text), _PART)]:
        while end - start > _LONGEST_PIECE:
            cut = text.rfind(" ", start + 1, start + _LONGEST_PIECE) + 1 or start + _LONGEST_PIECE
            yield _Piece(offset + start, offset + cut, _WORD)
            start = cut
        # A line that a capital follows is a row or an item; others were only wrapped.
        is_whole = border == _LINE and not text[end].islower() and text[end] != ">"
        yield _Piece(offset + start, offset + end, _SENTENCE if is_whole else border)
        start = end


def _runs(passage: Passage) -> Iterator[list[Part]]:
    starts = [number for number, part in enumerate(passage.parts) if part.alone or not number]
    return (passage.parts[start:end] for start, end in pairwise([*starts, len(passage.parts)]))


class Chunker:
    def __init__(self, model: Model) -> None:
        self._tokenizer = model.tokenizer
        self._size = min(TOKENS, model.max_tokens)

    def chunks(self, source: str, document: Document) -> Iterator[Chunk]:
        seen: Counter[str] = Counter()
        for position, passage in enumerate(document.passages):
            for number, parts in enumerate(_runs(passage)):
                for chunk in self._cut(passage, parts):
                    chunk.source, chunk.document, chunk.run = source, document.id, digest(document.id, position, number)
                    # All that an index holds is in the id and nothing else is, so text that only moves is left alone.
                    people = [(mark.author, mark.address, mark.time) for mark in chunk.marks]
                    name = digest(document.id, chunk.content, chunk.audience, people, chunk.language, chunk.kind)
                    seen[name] += 1
                    chunk.id = digest(name, seen[name])
                    yield chunk

    def _cut(self, passage: Passage, parts: Sequence[Part]) -> Iterator[Chunk]:
        texts = [part.text + ("\n" if part.author else "\n\n") for part in parts]
        text, starts = "".join(texts), list(accumulate(map(len, texts), initial=0))
        pieces = self._measured(
            text, [piece for part, at in zip(texts, starts, strict=False) for piece in _pieces(part, at)]
        )
        usual = language(text)
        contexts: dict[str, tuple[str, int]] = {}
        first = fresh = 0
        while fresh < len(pieces):
            at = bisect_right(starts, pieces[first].start) - 1
            full = _context(
                passage,
                parts[at],
                pieces[first].start - starts[at],
                text[pieces[first].start : pieces[first].start + 600],
            )
            context, cost = contexts.get(full) or contexts.setdefault(full, self._shortened(full))
            last = _last_piece(pieces, first, fresh, self._size - cost)
            start, end = pieces[first].start, pieces[last].end
            marks = [
                Mark(max(0, starts[n] - start), parts[n].link, parts[n].author, parts[n].address, parts[n].time)
                for n in range(at, bisect_right(starts, end - 1))
            ]
            if (body := text[start:end]).strip():
                yield Chunk(
                    *("", "", "", passage.identity, passage.audience, passage.title, context, "", start, body, marks),
                    language=language(body) or usual,
                    kind=kind_of(passage.title, body, marks),
                )
            first, fresh = _overlap(pieces, first, last, self._size // _OVERLAP), last + 1

    def _measured(self, text: str, pieces: list[_Piece]) -> list[_Piece]:
        """With their tokens counted. A sentence that might not fit is taken apart into words."""
        measured = []
        for at in range(0, len(pieces), 2000):
            batch = pieces[at : at + 2000]
            encodings = self._tokenizer.encode_batch_fast(
                [text[p.start : p.end] for p in batch], add_special_tokens=False
            )
            for piece, encoding in zip(batch, encodings, strict=True):
                piece.tokens = max(len(encoding), (piece.end - piece.start) // _CHARACTERS_A_TOKEN)
                measured += [piece] if piece.tokens <= self._size // 2 else self._words(text, piece)
        return measured

    def _words(self, text: str, piece: _Piece) -> list[_Piece]:
        encoding = self._tokenizer.encode(text[piece.start : piece.end], add_special_tokens=False)
        words, most = [_Piece(piece.start, piece.end, _WORD)], max(1, self._size // 16)
        for (offset, _), (before, word) in zip(encoding.offsets, pairwise([None, *encoding.word_ids]), strict=True):
            at = piece.start + offset
            at += text[at].isspace() and at + 1 < piece.end
            begins_word = word != before and (text[at - 1].isspace() or not text[at].isascii())
            if at > words[-1].start and (begins_word or words[-1].tokens >= 2 * most):
                words[-1].end = at
                # The rest of a word, read without its beginning, can take more tokens than it did.
                words.append(_Piece(at, piece.end, _WORD, 0 if word != before else 2))
            words[-1].tokens += 1
        for word_piece in words:
            word_piece.tokens = max(
                word_piece.tokens, min(2 * most, (word_piece.end - word_piece.start) // _CHARACTERS_A_TOKEN)
            )
        words[-1].border = piece.border
        return words

    def _shortened(self, context: str) -> tuple[str, int]:
        """The context within a quarter of a chunk, and its tokens."""
        offsets, most = self._tokenizer.encode(context, add_special_tokens=False).offsets, self._size // 4
        return (context, len(offsets)) if len(offsets) <= most else (context[: offsets[most - 1][1]], most)


def _context(passage: Passage, part: Part, offset: int, opening: str) -> str:
    """What the text itself does not say about where it stands."""
    is_mail = len(passage.parts) == 1 and part.address
    labels = [passage.title, *part.heading.split(" > "), part.author if is_mail or offset else ""]
    first_line = opening.partition("\n")[0] if not offset and not part.author else ""
    return " > ".join(label for label in dict.fromkeys(labels) if label and label not in first_line)


def _last_piece(pieces: Sequence[_Piece], first: int, fresh: int, room: int) -> int:
    """Where to end a chunk: at the best border that leaves it well filled."""
    used, best, rank = 0, fresh, (-1, -1)
    for number in range(first, len(pieces)):
        used += pieces[number].tokens
        if used > room and number > fresh:
            return best
        if (
            number >= fresh
            and (this := (used >= 0.6 * room, pieces[number].border if used >= 0.6 * room else 0)) >= rank
        ):
            best, rank = number, this
    return len(pieces) - 1


def _overlap(pieces: Sequence[_Piece], first: int, last: int, room: int) -> int:
    """Where the next chunk begins: at the whole sentences that fit, or at words where the cut split a sentence."""
    begin, used = last + 1, 0
    for number in range(last, first, -1):
        used += pieces[number].tokens
        if used > room:
            break
        if pieces[number - 1].border >= min(pieces[last].border, _SENTENCE):
            begin = number
    return begin
