"""PowerPoint's pptx, one part for each slide."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from harvestry.errors import Skip
from harvestry.records import Content, Part
from harvestry.workers.readers.kinds import SCAN, numbered
from harvestry.workers.readers.package import Package, attribute, local_name, paragraphs
from harvestry.workers.readers.sections import trusted
from harvestry.workers.readers.tables import table_text

_TITLES = ("title", "ctrTitle")


def read_slides(data: bytes) -> Content:
    package = Package(data)
    main = package.main()
    files = package.related(main, "slide")
    content, pictures = Content([]), []
    for number, entry in enumerate(package.xml(main).iterfind("{*}sldIdLst/{*}sldId"), 1):
        name = files[attribute(entry, "id")]
        slide = package.xml(name)
        shapes = sorted(_shapes(slide), key=lambda shape: shape[0] not in _TITLES)
        title = " ".join(shapes[0][1].split()) if shapes and shapes[0][0] in _TITLES else ""
        if number == 1 and title and shapes[0][0] == "ctrTitle":
            content.title = trusted(title)
        if text := "\n\n".join(filter(None, [*(text for _, text in shapes), *_attached(package, name)])):
            content.parts.append(Part(text, link=f"slide={number}", heading=title, alone=True))
        elif slide.find(".//{*}pic") is not None:
            pictures.append(number)
    if pictures:
        content.gaps.append(f"only pictures on {numbered('slide', pictures)}; export it as PDF and {SCAN}")
        if not content.parts:
            raise Skip(content.gaps[0])
    return content


def _shapes(slide: Element) -> Iterator[tuple[str, str]]:
    """The role and the text of each shape, however deep in groups."""
    for node in slide.iter():
        tag, role, text = local_name(node), "", ""
        if tag == "sp":
            placeholder = node.find("{*}nvSpPr/{*}nvPr/{*}ph")
            role = "" if placeholder is None else placeholder.get("type", "")
            text = "\n".join(paragraphs(node))
        elif tag == "tbl":
            text = table_text(_rows(node))
        elif tag == "nvPicPr":
            # Office fills the description with the picture's file name where the author gave none.
            text = "".join(trusted(properties.get("descr", "")) for properties in node)
        if text and role != "sldNum":
            yield role, text


def _rows(table: Element) -> Iterator[list[str]]:
    above: dict[int, str] = {}
    for row in table.iterfind("{*}tr"):
        above = {
            column: above.get(column, "") if cell.get("vMerge") in ("1", "true") else " ".join(paragraphs(cell))
            for column, cell in enumerate(row.iterfind("{*}tc"))
        }
        yield list(above.values())


def _attached(package: Package, slide: str) -> Iterator[str]:
    """What is kept in files of its own: diagrams, charts, the speaker's notes and comments."""
    for diagram in package.related_xml(slide, "diagramData"):
        yield "\n".join(paragraphs(diagram))
    for chart in package.related_xml(slide, "chart"):
        yield "\n".join([*paragraphs(chart), _chart_table(chart)]).strip()
    for notes in package.related_xml(slide, "notesSlide"):
        yield from (f"Notes: {text}" for role, text in _shapes(notes) if role in ("body", ""))
    for comments in package.related_xml(slide, "comments"):
        for comment in comments:
            if text := comment.findtext("{*}text") or " ".join(paragraphs(comment)):
                yield f"Comment: {text}"


def _chart_table(chart: Element) -> str:
    names, rows = [""], dict[str, dict[int, str]]()
    for column, series in enumerate(chart.iterfind(".//{*}ser"), 1):
        names.append(series.findtext("{*}tx//{*}v", ""))
        for place, path in ((0, "{*}cat//{*}pt"), (column, "{*}val//{*}pt")):
            for point in series.iterfind(path):
                rows.setdefault(point.get("idx", ""), {}).setdefault(place, point.findtext("{*}v", ""))
    return table_text([names, *([row.get(at, "") for at in range(len(names))] for row in rows.values())], headed=True)
