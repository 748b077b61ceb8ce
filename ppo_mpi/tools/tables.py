"""A comparison of settings as text, for a terminal, a document or another program."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from ppo_mpi.base.messages import inert
from ppo_mpi.config.files import as_typed
from ppo_mpi.tools.comparison import Setting
from ppo_mpi.tools.curves import varied_options

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "…": r"\ldots{}",
}


def _terminal(settings: Sequence[Setting]) -> str:
    return "\n".join("  ".join(row).rstrip() for row in _aligned(_cells(settings, str)))


def _markdown(settings: Sequence[Setting]) -> str:
    head, *body = _aligned(_cells(settings, lambda t: re.sub(r"[\\`*_|<>\[\]&~$]", r"\\\g<0>", t)))
    rule = ["-" * (len(cell) - 1) + ":-"[place == 1] for place, cell in enumerate(head)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))


def _latex(settings: Sequence[Setting]) -> str:
    rows = _aligned(_cells(settings, lambda text: text.translate(str.maketrans(_LATEX))))
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    begin = rf"\begin{{tabular}}{{rl{'r' * (len(rows[0]) - 2)}}}"
    return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"])


def _csv(settings: Sequence[Setting]) -> str:
    varied = varied_options([setting.options for setting in settings])
    figures = ["seeds", "env_steps", "mean", "low", "high", "iqm", "iqm_low", "iqm_high"]
    rivals = [f"beats_{number}" for number in range(1, len(settings) + 1)]
    rows: list[list[Any]] = [["number", "name", *varied, *figures, *rivals]]
    for number, s in enumerate(settings, 1):
        options = (
            v if type(v) in (int, float) else as_typed(v) for v in map(s.options.get, varied)
        )
        row = [number, s.name, *options, len(s.seeds), min(s.env_steps)]
        row += [s.mean, *(s.interval or ["", ""]), s.iqm, *(s.iqm_interval or ["", ""]), *s.beats]
        rows.append([_not_a_formula(cell) if isinstance(cell, str) else cell for cell in row])
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue().removesuffix("\n")


def _json(settings: Sequence[Setting]) -> str:
    plain = json.dumps([setting._asdict() for setting in settings], default=str)
    # Strict JSON has no word for an infinite value in env_kwargs.
    return json.dumps(json.loads(plain, parse_constant=str), indent=1)


FORMATS: dict[str, Callable[[Sequence[Setting]], str]] = {
    "table": _terminal,
    "markdown": _markdown,
    "latex": _latex,
    "csv": _csv,
    "json": _json,
}


def _cells(settings: Sequence[Setting], escape: Callable[[str], str]) -> list[list[str]]:
    rivals = [k for k in range(len(settings)) if any(s.beats[k] is not None for s in settings)]
    head = ["no.", "setting", "seeds", "env steps", "mean", "95% interval", "IQM", "95% interval"]
    rows = [head + [f"beats {k + 1}" for k in rivals]]
    for number, s in enumerate(settings, 1):
        steps = " to ".join(f"{n:,}" for n in sorted({min(s.env_steps), max(s.env_steps)}))
        size = max(map(abs, s.scores)) or 1
        digits = max(0, 3 - math.floor(math.log10(size)))  # four of them in the largest score
        figures = (
            " to ".join(f"{value:.{digits}f}" for value in values or ())
            for values in ([s.mean], s.interval, [s.iqm], s.iqm_interval)
        )
        chances = ("" if s.beats[k] is None else f"{s.beats[k]:.2f}" for k in rivals)
        rows.append([str(number), _one_line(s.name), str(len(s.seeds)), steps, *figures, *chances])
    return [[escape(cell) for cell in row] for row in rows]


def _aligned(rows: list[list[str]]) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [cell.ljust(widths[k]) if k == 1 else cell.rjust(widths[k]) for k, cell in enumerate(row)]
        for row in rows
    ]


def _one_line(text: str) -> str:
    return inert(text).replace("\n", "\\n")


def _not_a_formula(text: str) -> str:
    """A spreadsheet would run a cell that begins like one."""
    text = _one_line(text).strip()
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
