"""Excel and OpenDocument spreadsheets, one part for each sheet."""

import re
from collections.abc import Iterator
from datetime import datetime, time
from io import BytesIO
from urllib.parse import quote

from python_calamine import CalamineSheet, PasswordError, SheetTypeEnum, load_workbook

from harvestry.errors import Skip
from harvestry.records import Content, Part
from harvestry.workers.readers.kinds import LOCKED
from harvestry.workers.readers.package import Package, attribute, open_document_comments, paragraphs
from harvestry.workers.readers.tables import Row, rows_text

# calamine sets memory aside for the whole rectangle around a sheet's cells, the empty ones too.
_MAX_RECTANGLE = 2_000_000
_CELL = re.compile(rb"""( r=["'])([A-Z]+)(\d+)""")
_MERGED = re.compile(rb"<(?:\w+:)?mergeCell [^>]*/>")
_BLANK_ROWS = re.compile(
    rb'(number-rows-repeated=")\d{3,}("[^>]*>(?:\s*<table:table-cell(?![^>]*value)[^>]*/>)*\s*</table:table-row>)'
)
# A formula of type "str" may rightly give nothing.
_NO_RESULT = re.compile(rb'<c (?![^>]*t="str")[^>]*><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def read_sheets(data: bytes) -> Content:
    remarks: dict[str, list[str]] = {}
    gaps, has_merges = [], True
    if data.startswith(b"PK"):
        package = Package(data)
        remarks = _remarks(package)
        files = {name: package.read(name) for name in package.namelist() if "/media/" not in name}
        if any(b"</f>" in xml and _NO_RESULT.search(xml) for xml in files.values()):
            gaps.append("some formulas have no stored result; open it in a spreadsheet program and save it")
        has_merges = "content.xml" not in files  # calamine cannot tell those of an ods file.
        data = package.with_files(changed) if (changed := _closed_up(files)) else data
    try:
        book = load_workbook(BytesIO(data))
    except PasswordError as error:
        raise Skip(LOCKED) from error
    parts = []
    for sheet in book.sheets_metadata:
        if sheet.typ == SheetTypeEnum.WorkSheet:
            table = rows_text(_rows(book.get_sheet_by_name(sheet.name, load_merged_cells=has_merges), has_merges))
            text = "\n\n".join(filter(None, [table, *remarks.get(sheet.name, ())]))
            parts.append(Part(text, link=f"sheet={quote(sheet.name, safe='')}", heading=sheet.name, alone=True))
    return Content(parts, gaps=gaps)


def _rows(sheet: CalamineSheet, has_merges: bool) -> list[Row]:
    if sheet.start is None:
        return []
    rows = [{at: _cell_text(value) for at, value in enumerate(row) if value != ""} for row in sheet.iter_rows()]
    # Rows count from the top of the sheet, and columns from the first that is in use.
    for (top, left), (bottom, _) in (has_merges and sheet.merged_cell_ranges) or ():
        column = left - sheet.start[1]
        if top < len(rows) and column in rows[top]:
            for at in range(top + 1, min(bottom + 1, len(rows))):
                if rows[at]:
                    rows[at] = dict(sorted({**rows[at], column: rows[top][column]}.items()))
    return rows


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e18 else f"{value:.15g}"
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return str(value)


def _remarks(package: Package) -> dict[str, list[str]]:
    """The comments and text boxes of a workbook, by sheet."""
    if "content.xml" in package.NameToInfo and b"annotation" in package.read("content.xml"):
        tables = package.xml("content.xml").iterfind(".//{*}table")
        return {attribute(table, "name"): open_document_comments(table) for table in tables}
    if "_rels/.rels" not in package.NameToInfo or not (main := package.main()).endswith(".xml"):
        return {}
    files = package.related(main, "worksheet")
    return {
        sheet.attrib["name"]: list(_sheet_remarks(package, name))
        for sheet in package.xml(main).iterfind("{*}sheets/{*}sheet")
        if (name := files.get(attribute(sheet, "id")))
    }


def _sheet_remarks(package: Package, sheet: str) -> Iterator[str]:
    for drawing in package.related_xml(sheet, "drawing"):
        yield "\n".join(paragraphs(drawing))
    for comments in package.related_xml(sheet, "comments"):
        for comment in comments.iterfind(".//{*}comment"):
            yield f"Comment on {comment.get('ref')}: {' '.join(paragraphs(comment))}"


def _closed_up(files: dict[str, bytes]) -> dict[str, bytes]:
    """The files of sparse sheets, with their empty stretches cut out."""
    changed = {name: _close_up_xlsx(xml) for name, xml in files.items() if re.search(r"worksheets/[^/]+\.xml$", name)}
    if "content.xml" in files:
        changed["content.xml"] = _BLANK_ROWS.sub(rb"\g<1>1\2", files["content.xml"])
    return {name: xml for name, xml in changed.items() if xml != files[name]}


def _close_up_xlsx(xml: bytes) -> bytes:
    columns, rows = set[bytes](), set[int]()
    for cell in _CELL.finditer(xml):
        columns.add(cell[2])
        rows.add(int(cell[3]))
    if not rows or max(rows) * 26 ** max(map(len, columns)) <= _MAX_RECTANGLE:
        return xml
    new_columns = {old: _column_name(n) for n, old in enumerate(sorted(columns, key=lambda name: (len(name), name)))}
    # One blank row stays of each stretch, as it may part two tables.
    new_rows = {old: n for n, old in enumerate(sorted(rows | {row + 1 for row in rows}), 1)}
    if new_rows[max(rows)] > max(rows) // 2 and all(old == new for old, new in new_columns.items()):
        return xml
    return _CELL.sub(lambda c: b"%s%s%d" % (c[1], new_columns[c[2]], new_rows[int(c[3])]), _MERGED.sub(b"", xml))


def _column_name(index: int) -> bytes:
    return (_column_name(index // 26 - 1) if index >= 26 else b"") + bytes([ord("A") + index % 26])
