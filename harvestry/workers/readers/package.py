"""The zip of XML files that an Office, OpenDocument or EPUB file is."""

import posixpath
from io import BytesIO
from urllib.parse import unquote
from xml.etree.ElementTree import Element, fromstring
from zipfile import ZipFile

_MB = 2**20
_MAX_UNPACKED = 1000 * _MB
# Real documents shrink to a thirtieth at the very best. Small ones do no harm at any ratio.
_MAX_RATIO, _HARMLESS = 100, 20 * _MB


class Package(ZipFile):
    """Refuses a zip bomb on opening, before anything is unpacked."""

    def __init__(self, data: bytes) -> None:
        super().__init__(BytesIO(data))
        size = sum(entry.file_size for entry in self.infolist())
        if size > min(_MAX_UNPACKED, max(_HARMLESS, _MAX_RATIO * len(data))):
            raise ValueError(f"it would unpack to {size // _MB:,} MB, as a zip bomb does; if it is sound, split it")

    def xml(self, name: str) -> Element:
        root = fromstring(self.read(name))
        for node in list(root.iter()):
            # Office writes newer features twice, the second time for old programs.
            if node.tag.endswith("}AlternateContent"):
                del node[1:]
        return root

    def related(self, name: str, *kinds: str) -> dict[str, str]:
        """The files of these kinds that a file refers to, by the reference's id. "" names the package itself."""
        folder, base = posixpath.split(name)
        listing = posixpath.join(folder, "_rels", f"{base}.rels")
        targets = {
            link.attrib["Id"]: posixpath.normpath(posixpath.join("/", folder, unquote(link.attrib["Target"])))[1:]
            for link in (self.xml(listing) if listing in self.NameToInfo else ())
            if link.attrib["Type"].rpartition("/")[2] in kinds
        }
        return {key: target for key, target in targets.items() if target in self.NameToInfo}

    def main(self) -> str:
        for name in self.related("", "officeDocument").values():
            return name
        raise KeyError("its main part is missing")

    def with_files(self, files: dict[str, bytes]) -> bytes:
        """A copy in which these files are replaced."""
        with ZipFile(buffer := BytesIO(), "w") as copy:
            for name in self.NameToInfo:
                copy.writestr(name, files[name] if name in files else self.read(name))
        return buffer.getvalue()

    def related_xml(self, name: str, *kinds: str) -> list[Element]:
        return [self.xml(target) for target in self.related(name, *kinds).values()]


def local_name(node: Element) -> str:
    return node.tag.rpartition("}")[2]


def attribute(node: Element, name: str) -> str:
    """An attribute in a namespace, whichever it is: the strict and the usual Office formats differ there."""
    return next((value for key, value in node.items() if key.endswith("}" + name)), "")


def paragraphs(node: Element) -> list[str]:
    """The text of Word's or a drawing's paragraphs. Deleted text and field codes have other tags than `t`."""
    lines = "".join(
        (inner.text or "") if tag == "t" else {"p": "\n", "br": "\n", "tab": " "}.get(tag, "")
        for inner in node.iter()
        for tag in [local_name(inner)]
    )
    return [line.strip() for line in lines.split("\n") if line.strip()]


def comment(author: str, lines: list[str]) -> str:
    return f"{author or 'Comment'}: {' '.join(lines)}" if lines else ""


def open_document_lines(node: Element, path: str = ".//{*}p") -> list[str]:
    return ["".join(paragraph.itertext()).strip() for paragraph in node.iterfind(path)]


def open_document_comments(node: Element) -> list[str]:
    notes = node.iterfind(".//{*}annotation")
    return [comment(note.findtext("{*}creator", ""), open_document_lines(note)) for note in notes]
