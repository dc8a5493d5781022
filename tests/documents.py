"""Builders of small files in the formats that the readers take."""

from collections.abc import Mapping
from io import BytesIO
from xml.sax.saxutils import escape
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

_SCHEMAS = "http://schemas.openxmlformats.org"
_RELATION = f"{_SCHEMAS}/officeDocument/2006/relationships"
_SPACES = (
    f'xmlns:w="{_SCHEMAS}/wordprocessingml/2006/main" xmlns:p="{_SCHEMAS}/presentationml/2006/main" '
    f'xmlns:a="{_SCHEMAS}/drawingml/2006/main" xmlns:r="{_RELATION}" xmlns:v="urn:schemas-microsoft-com:vml" '
    f'xmlns:mc="{_SCHEMAS}/markup-compatibility/2006"'
)


def zipped(files: Mapping[str, str | bytes]) -> bytes:
    with ZipFile(buffer := BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data, ZIP_STORED if name == "mimetype" else ZIP_DEFLATED)
    return buffer.getvalue()


def _relations(*targets: tuple[str, str]) -> str:
    links = "".join(
        f'<Relationship Id="r{n}" Type="{_RELATION}/{kind}" Target="{target}"/>'
        for n, (kind, target) in enumerate(targets)
    )
    return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{links}</Relationships>'


def _office(main: str, kind: str, files: dict[str, str]) -> bytes:
    types = (
        f'<Types xmlns="{_SCHEMAS}/package/2006/content-types"><Override PartName="/{main}" '
        f'ContentType="application/vnd.openxmlformats-officedocument.{kind}.main+xml"/></Types>'
    )
    return zipped({"[Content_Types].xml": types, "_rels/.rels": _relations(("officeDocument", main)), **files})


def paragraph(text: str, level: int = 0) -> str:
    """A Word paragraph, or a heading of a level."""
    style = f'<w:pPr><w:outlineLvl w:val="{level - 1}"/></w:pPr>' if level else ""
    return f"<w:p>{style}<w:r><w:t>{escape(text)}</w:t></w:r></w:p>"


def word_table(rows: list[list[str]]) -> str:
    cells = ("".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) for row in rows)
    return "<w:tbl>" + "".join(f"<w:tr>{row}</w:tr>" for row in cells) + "</w:tbl>"


def docx(body: str, **asides: str) -> bytes:
    """`asides` holds the XML within the header, footer, footnotes or comments."""
    files = {
        "word/document.xml": f"<w:document {_SPACES}><w:body>{body}</w:body></w:document>",
        "word/_rels/document.xml.rels": _relations(*((kind, f"{kind}.xml") for kind in asides)),
    }
    for kind, xml in asides.items():
        tag = {"header": "hdr", "footer": "ftr"}.get(kind, kind)
        files[f"word/{kind}.xml"] = f"<w:{tag} {_SPACES}>{xml}</w:{tag}>"
    return _office("word/document.xml", "wordprocessingml.document", files)


def shape(text: str, role: str = "") -> str:
    placeholder = f'<p:nvSpPr><p:nvPr><p:ph type="{role}"/></p:nvPr></p:nvSpPr>' if role else ""
    return f"<p:sp>{placeholder}<p:txBody><a:p><a:r><a:t>{escape(text)}</a:t></a:r></a:p></p:txBody></p:sp>"


def slide_table(rows: list[list[str]]) -> str:
    cells = ("".join(f"<a:tc><a:p><a:r><a:t>{cell}</a:t></a:r></a:p></a:tc>" for cell in row) for row in rows)
    return "<a:tbl>" + "".join(f"<a:tr>{row}</a:tr>" for row in cells) + "</a:tbl>"


def pptx(*slides: tuple[str, str]) -> bytes:
    """Each slide is its shapes and its notes. The files are numbered backwards, as after a reordering."""
    names = [f"slide{len(slides) - n}.xml" for n in range(len(slides))]
    entries = "".join(f'<p:sldId id="{256 + n}" r:id="r{n}"/>' for n in range(len(slides)))
    files = {
        "ppt/presentation.xml": f"<p:presentation {_SPACES}><p:sldIdLst>{entries}</p:sldIdLst></p:presentation>",
        "ppt/_rels/presentation.xml.rels": _relations(*(("slide", f"slides/{name}") for name in names)),
    }
    for name, (shapes, notes) in zip(names, slides, strict=True):
        files[f"ppt/slides/{name}"] = f"<p:sld {_SPACES}><p:cSld><p:spTree>{shapes}</p:spTree></p:cSld></p:sld>"
        files[f"ppt/slides/_rels/{name}.rels"] = _relations(("notesSlide", f"../notes/{name}"))
        files[f"ppt/notes/{name}"] = f"<p:notes {_SPACES}>{shape(notes, 'body')}{shape('7', 'sldNum')}</p:notes>"
    return _office("ppt/presentation.xml", "presentationml.presentation", files)


def xlsx(sheets: dict[str, dict[str, str | float]], merged: str = "", dates: str = "") -> bytes:
    """Each sheet maps references such as "B2" to values. The numbers in column `dates` are shown as dates."""
    space = f'xmlns="{_SCHEMAS}/spreadsheetml/2006/main" xmlns:r="{_RELATION}"'
    entries = "".join(f'<sheet name="{escape(name)}" sheetId="{n + 1}" r:id="r{n}"/>' for n, name in enumerate(sheets))
    files = {
        "xl/workbook.xml": f"<workbook {space}><sheets>{entries}</sheets></workbook>",
        "xl/_rels/workbook.xml.rels": _relations(*(("worksheet", f"worksheets/{n}.xml") for n in range(len(sheets)))),
        "xl/styles.xml": f'<styleSheet {space}><cellXfs><xf numFmtId="0"/><xf numFmtId="14"/></cellXfs></styleSheet>',
    }
    merges = f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>' if merged else ""
    for n, cells in enumerate(sheets.values()):
        rows: dict[int, str] = {}
        for at, value in cells.items():
            column = at.rstrip("0123456789")
            number = int(at.removeprefix(column))
            if not isinstance(value, str):
                cell = f'<c r="{at}" s="{int(column == dates)}"><v>{value}</v></c>'
            elif value.startswith("="):
                cell = f'<c r="{at}"><f>{value[1:]}</f><v/></c>'
            else:
                cell = f'<c r="{at}" t="inlineStr"><is><t>{escape(value)}</t></is></c>'
            rows[number] = rows.get(number, "") + cell
        body = "".join(f'<row r="{number}">{row}</row>' for number, row in sorted(rows.items()))
        files[f"xl/worksheets/{n}.xml"] = f"<worksheet {space}><sheetData>{body}</sheetData>{merges}</worksheet>"
    return _office("xl/workbook.xml", "spreadsheetml.sheet", files)


def open_document(kind: str, body: str) -> bytes:
    """`kind` is "text" or "spreadsheet"."""
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "text", "table")
    )
    content = f"<office:body><office:{kind}>{body}</office:{kind}></office:body>"
    return zipped(
        {
            "mimetype": f"application/vnd.oasis.opendocument.{kind}",
            "META-INF/manifest.xml": "<manifest/>",
            "content.xml": f"<office:document-content {spaces}>{content}</office:document-content>",
        }
    )


def epub(body: str) -> bytes:
    return zipped(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container">'
            '<rootfiles><rootfile full-path="book.opf"/></rootfiles></container>',
            "book.opf": '<package xmlns="http://www.idpf.org/2007/opf"><manifest><item id="a" href="a.xhtml" '
            'media-type="application/xhtml+xml"/></manifest><spine><itemref idref="a"/></spine></package>',
            "a.xhtml": f'<html xmlns="http://www.w3.org/1999/xhtml"><body>{body}</body></html>',
        }
    )


def pdf(*pages: str | None, title: str = "", field: tuple[str, str] | None = None, locked: bool = False) -> bytes:
    """A page of None is a picture, as in a scan. `field` is the name and value of a form field on the first."""
    kids = " ".join(f"{6 + 2 * n} 0 R" for n in range(len(pages)))
    name, value = field or ("", "")
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{'/AcroForm<</Fields[4 0 R]>>' if field else ''}>>",
        f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>",
        f"<</Title({title})>>",
        f"<</Type/Annot/Subtype/Widget/FT/Tx/Rect[0 0 90 20]/T({name})/V({value})>>",
        f"<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>",
    ]
    for n, text in enumerate(pages):
        if text is None:
            stream = "600 0 0 800 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI"
        else:
            stream = "BT /F 12 Tf 14 TL 50 750 Td " + " ".join(f"({line}) '" for line in text.split("\n")) + " ET"
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents {7 + 2 * n} 0 R"
            "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
            f"{'/Annots[4 0 R]' if field and not n else ''}>>",
            f"<</Length {len(stream)}>>stream\n{stream}\nendstream",
        ]
    body, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for n, item in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{n} 0 obj\n{item}\nendobj\n"
    trailer = f"<</Size {len(objects) + 1}/Root 1 0 R/Info 3 0 R{'/Encrypt 5 0 R/ID[(a)(a)]' if locked else ''}>>"
    return f"{body}xref\n0 {len(objects) + 1}\n{table}trailer\n{trailer}\nstartxref\n{len(body)}\n%%EOF".encode(
        "latin-1"
    )
