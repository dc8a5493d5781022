"""Word, OpenDocument, RTF and EPUB, and old PowerPoint files, by way of anydoc's blocks."""

from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element

import anydoc

from harvestry.errors import Skip
from harvestry.records import Content, Part
from harvestry.workers.readers.kinds import LOCKED, SCAN
from harvestry.workers.readers.package import Package, attribute, paragraphs
from harvestry.workers.readers.sections import Block, Heading, block_text, sections
from harvestry.workers.readers.tables import table_text
from harvestry.workers.readers.text import one_line, with_target


def read_document(data: bytes, kind: str) -> Content:
    try:
        document = anydoc.to_document(data, anydoc.format_from_extension(kind))
    except anydoc.EncryptedError as error:
        raise Skip(LOCKED) from error
    except anydoc.ConvertError as error:
        if kind not in ("doc", "ppt") or isinstance(error, anydoc.ResourceLimitError):
            raise
        from harvestry.workers.readers.legacy import read_legacy

        return read_legacy(data, kind)
    content = sections(_blocks(document.blocks))
    asides = {"Notes": [block_text(_blocks(note.blocks), "\n") for note in document.notes]}
    if kind == "docx":
        asides |= _word_asides(Package(data))
    elif kind == "odt":
        asides |= _open_document_asides(Package(data))
    for heading, texts in asides.items():
        if text := "\n\n".join(dict.fromkeys(filter(None, texts))):
            content.parts.append(Part(text, heading=heading))
    if not content.parts and document.assets:
        raise Skip(f"it holds only pictures; export it as PDF and {SCAN}")
    return content


def _word_asides(package: Package) -> dict[str, list[str]]:
    """What anydoc leaves out."""
    main = package.main()
    margins = [line for margin in package.related_xml(main, "header", "footer") for line in paragraphs(margin)]
    return {
        "Comments": [
            _comment(attribute(comment, "author"), paragraphs(comment))
            for comments in package.related_xml(main, "comments")
            for comment in comments
        ],
        "Headers and footers": [line for line in margins if not line.isdigit()],
    }


def _open_document_asides(package: Package) -> dict[str, list[str]]:
    def lines(node: Element, path: str) -> list[str]:
        return ["".join(paragraph.itertext()).strip() for paragraph in node.iterfind(path)]

    styled = "styles.xml" in package.NameToInfo
    margins = lines(package.xml("styles.xml"), ".//{*}master-page//{*}p") if styled else []
    return {
        "Comments": [
            _comment(comment.findtext("{*}creator", ""), lines(comment, ".//{*}p"))
            for comment in package.xml("content.xml").iterfind(".//{*}annotation")
        ],
        "Headers and footers": [line for line in margins if not line.isdigit()],
    }


def _comment(author: str, lines: list[str]) -> str:
    return f"{author}: {' '.join(lines)}" if author and lines else " ".join(lines)


def _blocks(blocks: Iterable[anydoc.Block]) -> Iterator[Block]:
    for block in blocks:
        if block.kind == "heading":
            yield Heading(block.level or 1, one_line(_inline(block.content)))
        elif block.list:
            yield "\n".join(_items(block.list))
        elif block.table:
            yield from _table(block.table)
        elif block.blocks:
            yield from _blocks(block.blocks)
        else:
            yield block.text or _inline(block.content).strip()


def _inline(content: list[anydoc.Inline] | None) -> str:
    pieces = []
    for inline in content or ():
        if inline.kind == "line_break":
            pieces.append("\n")
        elif inline.kind == "checkbox":
            pieces.append("[x] " if inline.checked else "[ ] ")
        elif inline.target:
            pieces.append(with_target(_inline(inline.content), inline.target.value))
        else:
            pieces.append(f" {inline.alt} " if inline.alt else inline.text or "")
    return "".join(pieces)


def _items(items: anydoc.List) -> Iterator[str]:
    for number, item in enumerate(items.items, items.start):
        marker = item.marker_label or (f"{number}." if items.marker == "decimal" else "-")
        if text := block_text(_blocks(item.blocks), "\n"):
            yield f"{marker} " + text.replace("\n", "\n  ")


def _table(table: anydoc.Table) -> Iterator[Block]:
    grid = table.grid
    if table.kind == "layout" or len(grid) == 1 or len(grid[0]) == 1:
        yield from _blocks(block for row in grid for slot in row if slot.cell for block in slot.cell.blocks)
        return

    def text(slot: anydoc.CellSlot, column: int) -> str:
        # A cell that spans rows stands in each of them.
        cell = grid[slot.origin_row or 0][column].cell if slot.origin_col == column else slot.cell
        return block_text(_blocks(cell.blocks), " ") if cell else ""

    yield table_text([text(slot, column) for column, slot in enumerate(row)] for row in grid)
