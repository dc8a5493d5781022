"""Bytes to text, and text that has no structure."""

from harvestry.records import Content, Part

# With every encoding that ever was on offer, short Western texts come out as Hebrew or Baltic ones.
# The seven-bit encodings are left out because their files are also valid UTF-8.

_SEVEN_BIT = ("iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext")


def decode(data: bytes) -> str:
    """The text in bytes of unknown encoding."""
    import chardet

    found = chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=_SEVEN_BIT,
        max_bytes=len(data) + 1,
        prefer_superset=True,
    )
    return data.decode(found["encoding"] or "utf-8", "replace")


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def one_line(text: str) -> str:
    return " ".join(text.split())


def with_target(label: str, target: str) -> str:
    """A link's label, and its target where that adds something. A very long one is a tracker's."""
    address = target.removeprefix("mailto:").partition("?")[0] if target.startswith("mailto:") else target
    bare = address.partition("://")[2].removeprefix("www.").rstrip("/") or address
    if not target.startswith(("http://", "https://", "mailto:")) or not label.strip() or bare in label:
        return label
    words = label.rstrip()
    return label if len(address) > 200 else f"{words} ({address}){label[len(words) :]}"


def read_plain(text: str) -> Content:
    return Content([Part(text.strip("\n").rstrip())])


def read_folded(text: str) -> Content:
    """Calendars and visiting cards wrap long lines anywhere, and escape their punctuation."""
    return read_plain(text.replace("\n ", "").replace("\\n", "\n").replace("\\,", ",").replace("\\;", ";"))
