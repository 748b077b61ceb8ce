"""Print untrusted text safely, from any rank."""

import os
from typing import TextIO


def inert(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal only shows them."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def show(text: str, stream: TextIO) -> None:
    """Print a flushed line that no encoding, and no reader that has left, can make fail."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    line = inert(text).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(line, file=stream, flush=True)
    except OSError:
        # Ctrl-C ends `| tee` at once, and a terminal can close or a log's disk fill, while the run
        # still has its checkpoint to save.
        discard_output(stream)


def discard_output(stream: TextIO) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
