"""Call a user's reward function with the columns that it asks for."""

import copy
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from ppo_mpi.errors import UsageError, did_you_mean
from ppo_mpi.tasks.text.prompts import Prompt

_TEXTS = ("prompts", "completions")
_P = inspect.Parameter


class RewardFunction:
    """`rows` are all that it will be asked about, so what it lacks is refused at the start."""

    def __init__(self, function: Callable[..., Any], name: str, rows: Sequence[Prompt]) -> None:
        self._function, parameters = function, _parameters(function)
        columns = list(dict.fromkeys(column for row in rows for column in row.columns))
        places = [p.name for p in parameters if p.kind <= _P.POSITIONAL_OR_KEYWORD][:2]
        named = [p for p in parameters if p.kind in (_P.POSITIONAL_OR_KEYWORD, _P.KEYWORD_ONLY)]
        kinds, names = {p.kind for p in parameters}, [p.name for p in named]
        others = [c for c in columns if any(c != row.key and c in row.columns for row in rows)]
        # The first two parameters may have any names, as in score(questions, replies).
        in_order = places[1:] == ["completions"] and not _column_for(places[0], others)
        self._by_place = in_order or (
            "completions" not in names and (len(places) == 2 or _P.VAR_POSITIONAL in kinds)
        )
        if not (self._by_place or "completions" in names or _P.VAR_KEYWORD in kinds):
            raise UsageError(f"reward={name} must take (prompts, completions). Change it.")
        taken = places if self._by_place else []
        self._texts = [t for t in _TEXTS if t in names or _P.VAR_KEYWORD in kinds]
        # Each keyword, and the column that fills it.
        self._columns: dict[str, str] = {}
        for parameter in (p for p in named if p.name not in (*taken, *_TEXTS)):
            if column := _column_for(parameter.name, columns):
                self._columns[parameter.name] = column
            elif parameter.default is _P.empty:
                raise UsageError(
                    f"reward={name} takes {parameter.name!r}, but {rows[0].place} has "
                    f"{', '.join(map(repr, columns[:12])) or 'no columns'}."
                    + (did_you_mean(parameter.name, columns) or " Add that column.")
                )
        if _P.VAR_KEYWORD in kinds:
            used = (*taken, *_TEXTS, *self._columns, *self._columns.values())
            self._columns |= {column: column for column in others if column not in used}

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> Any:
        texts = {"prompts": [prompt.text for prompt in prompts], "completions": list(completions)}
        # Copies, or a function that changed a cell would change what this rank scores later.
        cells = {
            keyword: [copy.deepcopy(prompt.columns.get(column)) for prompt in prompts]
            for keyword, column in self._columns.items()
        }
        if self._by_place:
            return self._function(*texts.values(), **cells)
        return self._function(**{name: texts[name] for name in self._texts}, **cells)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        # A torch module takes anything, and passes it on to `forward`.
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except ValueError:  # some built-in callables have no signature
        return [_P("texts", _P.VAR_POSITIONAL)]


def _column_for(parameter: str, columns: list[str]) -> str | None:
    """A header such as "Right Answer" fills `right_answer`."""
    alike = (c for c in columns if re.sub(r"\W+", "_", c.strip()).lower() == parameter.lower())
    return parameter if parameter in columns else next(alike, None)
