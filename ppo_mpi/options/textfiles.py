"""Read text files as people save them."""

import codecs
from pathlib import Path

from ppo_mpi.errors import UsageError

# UTF-32's marks come first, since one of them begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | Path) -> str:
    """The file's text with "\\n" line ends, from UTF-8, UTF-16 or UTF-32."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and _looks_like_utf16(data):
        encoding = "utf-16-le" if data[1::2].count(0) >= data[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UsageError(
            f"{path}, line {line}: the text is not UTF-8 or UTF-16. Save the file as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _looks_like_utf16(data: bytes) -> bool:
    """Zero bytes abound, or stand beside every line end. A stray one in UTF-8 does neither."""
    beside_line_ends = max(data.count(b"\n\0"), data.count(b"\0\n"))
    return data.count(0) > len(data) / 4 or 1 < beside_line_ends == data.count(b"\n")
