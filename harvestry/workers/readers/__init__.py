"""Readers turn the bytes of one file into parts."""

from harvestry.workers.readers.formats import read
from harvestry.workers.readers.kinds import skip_reason
from harvestry.workers.readers.text import decode
from harvestry.workers.readers.web import html_text

__all__ = ["decode", "html_text", "read", "skip_reason"]
