"""Finds the reader for a file: by what it holds where that tells, else by its name."""

from harvestry.errors import Skip
from harvestry.records import Content
from harvestry.workers.readers.captions import read_captions
from harvestry.workers.readers.kinds import extension
from harvestry.workers.readers.markdown import read_markdown
from harvestry.workers.readers.text import decode, read_plain, unix_lines
from harvestry.workers.readers.web import read_html


def read(name: str, data: bytes) -> Content:
    reader = {"md": read_markdown, "vtt": read_captions, "srt": read_captions, "html": read_html}.get(
        extension(name), read_plain
    )
    content = reader(unix_lines(decode(data)))
    content.parts = [part for part in content.parts if part.text.strip()]
    if not content.parts:
        raise Skip("it holds no text")
    return content
