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
        header, body = rows[start], rows[start + 1 : end]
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
    full = [at for at, row in enumerate(rows) if len(row) > 1]  # A lone cell is a title or a note.
    headers: list[int] = []
    last_header = 0  # Its place in `full`.
    for n, at in enumerate(full):
        previous = full[n - 1] if n else -1
        parted = not gaps.isdisjoint(range(previous + 1, at + 1))
        if n and not parted and (headers or len(rows[at]) < len(rows[previous])):
            continue
        row, below = rows[at], [rows[i] for i in full[n + 1 : n + 1 + _LOOK_AHEAD]]
        if not below or not _names_columns(row, below):
            continue
        if headers:
            # Where lone cells already stand among a table's rows, one more heads a group and not a new table.
            titled = at - previous > 1 and previous - headers[-1] == n - 1 - last_header
            above = [rows[i] for i in full[max(last_header + 1, n - _LOOK_AHEAD) : n]]
            if not above or not _starts_another(row, rows[headers[-1]], above, below, titled):
                continue
        headers.append(at)
        last_header = n
    return headers


def _kind(text: str) -> str:
    return (match.lastgroup or "") if (match := _VALUE.fullmatch(text)) else "words"


def _all_words(row: Row) -> bool:
    return all(_kind(text) == "words" for text in row.values())


def _kinds(rows: list[Row], column: int) -> set[str]:
    return {_kind(row[column]) for row in rows if column in row} - {"nothing"}


def _names_columns(row: Row, below: list[Row]) -> bool:
    """Whether a row can be a header, rather than data or a remark such as "Exported by, Ana"."""
    if any(_kind(text) in _kinds(below, column) - {"words"} for column, text in row.items()):
        return False
    if any(other != row and other.items() & row.items() for other in below):
        return False
    first, *_, last = row.values()
    if first.endswith(":") and not last.endswith(":"):
        return False
    if 2 * len(row) <= min(map(len, below[:2])):
        return False
    wider_header = len(below) > 1 and all(max(other) > max(row) for other in below[:2])
    return not (_all_words(below[0]) and (wider_header or not _all_words(row)))


def _starts_another(row: Row, header: Row, above: list[Row], below: list[Row], titled: bool) -> bool:
    """Whether a row after a blank one heads a new table. In doubt the old table goes on."""
    for column, text in row.items():
        for neighbours in (above, below):
            kinds = _kinds(neighbours, column)
            if kinds and _kind(text) == "words" and "words" not in kinds:
                return True
    new_columns = row.keys() - header.keys() - {column for other in above for column in other}
    return _all_words(row) and (titled or bool(new_columns & below[0].keys()))
