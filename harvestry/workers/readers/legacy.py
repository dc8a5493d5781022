"""The long tail, through the [unstructured] extra, which has LibreOffice convert the file."""

import os
import shutil
from importlib.util import find_spec
from io import BytesIO

from harvestry.errors import Skip, needs_extra
from harvestry.records import Content
from harvestry.workers.readers.sections import Block, Heading, sections
from harvestry.workers.readers.web import html_text


def read_legacy(data: bytes, kind: str) -> Content:
    _require_tools(kind)
    # Unless these are set, unstructured reports to its makers on import and on each call, and prints an advert.
    os.environ.update(DO_NOT_TRACK="true", SCARF_NO_ANALYTICS="true", UNSTRUCTURED_DISABLE_NOTICE="1")
    if kind == "ppt":
        from unstructured.partition.ppt import partition_ppt as partition
    else:
        # LibreOffice goes by content, so this reads the files of any word processor that it knows.
        from unstructured.partition.doc import partition_doc as partition

    blocks: list[Block] = []
    for element in partition(file=BytesIO(data), include_slide_notes=True):
        if element.category == "Title":
            blocks.append(Heading((element.metadata.category_depth or 0) + 1, element.text))
        else:
            blocks.append(html_text(table) if (table := element.metadata.text_as_html) else element.text)
    return sections(blocks)


def _require_tools(kind: str) -> None:
    cures = []
    if not find_spec("unstructured"):
        cures.append(needs_extra("unstructured"))
    elif not find_spec("en_core_web_sm"):
        # Else unstructured would fetch it unasked, and write it into the installation.
        cures.append("run `python -m spacy download en_core_web_sm`")
    if not shutil.which("soffice"):
        cures.append("install LibreOffice, with `soffice` on the PATH")
    if cures:
        raise Skip(f"an old kind of .{kind} file; save it in a newer format, or {' and '.join(cures)}")
