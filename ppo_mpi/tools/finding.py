"""One line of the doctor's report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A warning costs speed or a feature. With a problem, a job of several ranks goes wrong."""

    topic: str
    text: str
    verdict: Literal["ok", "warning", "problem"] = "ok"
    remedy: str = ""
