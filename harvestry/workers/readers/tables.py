"""Tables of any format to lines such as "Part: kudu valve; Supplier: Norrby"."""

import re
from collections.abc import Iterable, Sequence

from harvestry.workers.readers.text import one_line

Row = dict[int, str]  # The cells that hold something, by column.

_LOOK_AHEAD = 5
_VALUE = re.compile(
    r"(?P<year>(19|20)\d\d)"
    r"|(?P<date>\d{1,4}[-./]\d\d?[-./]\d{1,4}([ T]\d.*)?)"
    r"|(?P<number>[-+−(]?[$€£¥]? ?\d[-\d.,:' ]*[%$€£)]?)"
    r"|(?P<ticket>[A-Z]+-\d+)"
    r"|(?P<address>[^\s@]+@\S+|https?://\S+)"
    r"|(?P<nothing>(?i:n/?a|tb[acd]|null|none|unknown|[-–—?]+))"
)


def table_text(cells: Iterable[Sequence[str]], headed: bool = False) -> str:
    """One line for each row. `headed` says that the format marks the first row as the header; else it is sought."""
    return rows_text((dict(enumerate(row)) for row in cells), headed)


def rows_text(cells: Iterable[Row], headed: bool = False) -> str:
    """As `table_text`, for rows that leave out their empty cells. A blank row may part two tables."""
    rows: list[Row] = []
    gaps: set[int] = set()  # The rows that follow a blank one.
    for raw in cells:
        if row := {column: text for column, cell in raw.items() if cell and (text := one_line(cell))}:
            rows.append(row)
        else:
            gaps.add(len(rows))
            headed = headed and bool(rows)
    headers = [0] if headed and rows else _find_headers(rows, gaps)
    lines = [_line(row, {}) for row in rows[: headers[0] if headers else None]]
    for start, end in zip(headers, [*headers[1:], len(rows)], strict=False):
        header, body = rows[start], [row for row in rows[start + 1 : end] if row != rows[start]]
        titles: list[str] = []  # Those of the next table.
        while end < len(rows) and body and len(body[-1]) == 1:
            titles.insert(0, _line(body.pop(), {}))
        if header.keys() - {column for row in body for column in row}:
            lines.append(_line(header, {}))  # A name with nothing beneath it would be lost.
        lines += [_line(row, header) for row in body] + titles
    return "\n".join(lines)


def _line(row: Row, header: Row) -> str:
    return "; ".join(f"{header[at].rstrip(':')}: {text}" if at in header else text for at, text in row.items())


def _find_headers(rows: list[Row], gaps: set[int]) -> list[int]:
    """The rows that head a table: the first that can, and later ones only after a blank row."""
    places = [at for at, row in enumerate(rows) if len(row) > 1]  # A lone cell is a title or a note.
    full = [rows[at] for at in places]
    found: list[int] = []
    for n, row in enumerate(full):
        parted = not n or not gaps.isdisjoint(range(places[n - 1] + 1, places[n] + 1))
        if not parted and (found or len(row) < len(full[n - 1])):
            continue
        above = full[max(found[-1] + 1 if found else 0, n - _LOOK_AHEAD) : n]
        below = full[n + 1 : n + 1 + _LOOK_AHEAD]
        if not below or not _can_be_header(row, below):
            continue
        if not found:
            is_header = parted or _follows_remark(row, above[-1], below)
        else:
            # Where lone cells already stand among a table's rows, one more heads a group and not a new table.
            titled = places[n] - places[n - 1] > 1 and places[n - 1] - places[found[-1]] == n - 1 - found[-1]
            shifted = (row.keys() & below[0].keys()).difference(full[found[-1]], *above)
            differs = _stands_out(row, above) or _stands_out(row, below) or (_all_words(row) and (titled or shifted))
            is_header = bool(above and differs)
        if is_header:
            found.append(n)
    return [places[n] for n in found]


def _can_be_header(row: Row, below: list[Row]) -> bool:
    """Whether a row is neither data, nor a remark such as "Exported by, Ana", nor the upper of two header rows."""
    if _is_like(row, below):
        return False
    first, *_, last = row.values()
    if (first.endswith(":") and not last.endswith(":")) or 2 * len(row) <= min(map(len, below[:2])):
        return False
    if not _all_words(below[0]):
        return True
    wider = len(below) > 1 and all(max(other) > max(row) for other in below[:2])
    finer = len(below[0]) > len(row) and _stands_out(below[0], below[1:])
    return _all_words(row) and not wider and not finer


def _follows_remark(row: Row, previous: Row, below: list[Row]) -> bool:
    """Whether the row above is a remark, rather than the start of a table that has no header."""
    if len(previous) == len(row) and _is_like(previous, [row, *below]):
        return False
    return len(previous) == 2 or _stands_out(row, below)


def _is_like(row: Row, others: list[Row]) -> bool:
    """Whether a row shares a cell's text, or a kind of value such as dates, with the others in that column."""
    return any(other != row and other.items() & row.items() for other in others) or any(
        _kind(text) in _kinds(others, column) - {"words"} for column, text in row.items()
    )


def _stands_out(row: Row, others: list[Row]) -> bool:
    """Whether a row has words in a column where the others have numbers, dates or the like."""
    columns = (_kinds(others, column) for column, text in row.items() if _kind(text) == "words")
    return any(kinds and "words" not in kinds for kinds in columns)


def _kind(text: str) -> str:
    return (match.lastgroup or "") if (match := _VALUE.fullmatch(text)) else "words"


def _kinds(rows: list[Row], column: int) -> set[str]:
    return {_kind(row[column]) for row in rows if column in row} - {"nothing"}


def _all_words(row: Row) -> bool:
    return all(_kind(text) == "words" for text in row.values())
