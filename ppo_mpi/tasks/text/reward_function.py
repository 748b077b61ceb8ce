"""Call a user's reward as TRL, OpenRLHF or verl would. Its parameters' names tell which."""

import asyncio
import copy
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from ppo_mpi.errors import UsageError, did_you_mean
from ppo_mpi.tasks.text.prompts import REFERENCE, Message, Prompt
from ppo_mpi.tasks.text.records import plain

_P = inspect.Parameter
# Names for a list of completions, and for the one completion of a function that takes no lists.
_SEVERAL = ("completions", "solution_strs", "responses", "replies", "outputs", "generations")
_ONE = ("solution_str", "completion", "response", "model_output", "predict_str")
_ASKED = ("prompt", "question", "query")
# A column of one of these names comes before the text.
_LOOSE = (*_SEVERAL[2:], "question", "query")
# Names for the right answer, and the columns that may hold it.
_TRUTHS = ("labels", "label", "ground_truth", "ground_truths")
_ANSWERS = ("answer", "solution", "target", "output", REFERENCE)
# What verl gives beside those, and what stands in where the file has no such column.
_BESIDE: dict[str, Any] = {"data_source": None, "extra_info": {}}


class Sample(NamedTuple):
    prompt: Prompt
    completion: str
    tokens: Sequence[int] = ()


# Gives one argument's value for one sample.
Source = Callable[[Sample], Any]


class RewardFunction:
    """`rows` are all that it will be asked about, so what it lacks is refused at the start."""

    def __init__(
        self, function: Callable[..., Any], name: str, rows: Sequence[Prompt], is_chat: bool = False
    ) -> None:
        self.name, self._function, self._is_chat = name, function, is_chat
        self._first_place = rows[0].place
        self._columns = list(dict.fromkeys(column for row in rows for column in row.columns))
        others = [
            c for c in self._columns if any(c != row.key and c in row.columns for row in rows)
        ]
        # The arguments that the user gave it beat columns of their names.
        fixed = function.keywords if isinstance(function, partial) else {}
        parameters = [p for p in _parameters(function) if p.name not in fixed]
        named = {p.name: p for p in parameters if p.kind not in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)}
        takes_any = any(p.kind == _P.VAR_KEYWORD for p in parameters)
        self._style, self._places = _style(name, parameters, others)
        texts = _TEXTS[self._style]
        self._sources = {place: texts[role] for place, role in self._places.items()}
        for parameter in (p for p in named.values() if p.name not in self._places):
            if source := self._source(parameter, texts, others):
                self._sources[parameter.name] = source
        if takes_any:
            given = {*fixed, *named, *self._places.values(), *map(self._column, named)}
            rest: dict[str, Source] = {column: partial(_cell, column) for column in others}
            for keyword in _UNASKED[self._style]:
                asked = _P(keyword, _P.KEYWORD_ONLY, default=None)
                rest |= {keyword: it} if (it := self._source(asked, texts, others)) else {}
            self._sources |= {k: source for k, source in rest.items() if k not in given}

    def __call__(self, samples: Sequence[Sample]) -> Any:
        try:
            return self._rewards(samples, as_messages=False)
        except (TypeError, AttributeError) as error:
            # It goes through the messages one by one, where a text gives its letters.
            if "string indices" not in str(error) and "no attribute 'get'" not in str(error):
                raise
        return self._rewards(samples, as_messages=True)

    def _rewards(self, samples: Sequence[Sample], as_messages: bool) -> Any:
        def value(source: Source, sample: Sample) -> Any:
            # A copy, or a function that changed a cell would change what this rank scores later.
            found = copy.deepcopy(source(sample))
            if not isinstance(found, _ChatText):
                return found
            return found.messages if as_messages else found if self._is_chat else str(found)

        rows = [{k: value(source, one) for k, source in self._sources.items()} for one in samples]
        if self._style == "lists":
            calls = [{keyword: [row[keyword] for row in rows] for keyword in self._sources}]
        else:
            in_lists = self._style == "queries"
            calls = [{k: [item] if in_lists else item for k, item in row.items()} for row in rows]
        found = []
        for call in calls:
            by_place = [call.pop(place) for place in self._places]
            found.append(self._function(*by_place, **call))
        if inspect.isawaitable(found[0]):
            found = asyncio.run_coroutine_threadsafe(_gathered(found), _event_loop()).result()
        return reward_in(found[0]) if self._style == "lists" else found

    def _source(
        self, parameter: inspect.Parameter, texts: Mapping[str, Source], others: list[str]
    ) -> Source | None:
        name, is_needed = parameter.name, parameter.default is _P.empty
        singular = name.removesuffix("s")
        column = self._column(name) or (self._column(singular) if singular in _BESIDE else None)
        if name in texts and not (column in others and name in _LOOSE):
            return texts[name]
        if column:
            return partial(_cell, column, absent=_BESIDE.get(column))
        if is_needed or (parameter.default is None and self._style != "lists"):
            if singular in _BESIDE:
                return lambda sample: _BESIDE[singular]
            if name in _TRUTHS and (truth := self._truth(others)):
                return truth
        if is_needed:
            raise UsageError(
                f"reward={self.name} takes {name!r}, but {self._first_place} has "
                f"{', '.join(map(repr, self._columns[:12])) or 'no columns'}."
                + (
                    did_you_mean(name, self._columns)
                    or f" Give a column that name, or an argument, as in 'module:name({name}=1)'."
                )
            )
        return None

    def _truth(self, others: list[str]) -> Source | None:
        if "reward_model" in others:
            return lambda sample: sample.prompt.columns["reward_model"]["ground_truth"]
        for names in _TRUTHS, _ANSWERS:
            if found := [column for column in others if plain(column) in names]:
                return partial(_cell, found[0]) if len(found) == 1 else None
        return (lambda sample: "") if self._style == "queries" and not others else None

    def _column(self, name: str) -> str | None:
        alike = (column for column in self._columns if plain(column) == name.lower())
        return name if name in self._columns else next(alike, None)


def reward_in(returned: Any) -> Any:
    """OpenRLHF's and verl's functions may return other figures beside the reward."""
    keys = ("rewards", "score", "reward") if isinstance(returned, Mapping) else ()
    return next((returned[key] for key in keys if key in returned), returned)


def _style(
    name: str, parameters: list[inspect.Parameter], columns: list[str]
) -> tuple[str, dict[str, str]]:
    """A key of `_TEXTS`, and the texts that go by place, under their parameters' names."""
    names, kinds = {p.name for p in parameters}, {p.kind for p in parameters}
    first, second, *_ = *(p.name for p in parameters if p.kind <= _P.POSITIONAL_OR_KEYWORD), "", ""
    if second and _go_by_place(first, second, columns) and "completions" not in names - {second}:
        return "lists", {first: "prompts", second: "completions"}
    if names & {*_SEVERAL[:2], "completion_ids"} or first in _SEVERAL:
        return "lists", {}
    if "queries" in names:
        return "queries", {}
    if names & set(_ONE) and "prompts" not in names:
        return "one", {}
    if not second and _P.VAR_POSITIONAL in kinds:
        return "lists", {first or "*": "prompts", "**": "completions"}
    if not second and _P.VAR_KEYWORD in kinds:
        return "lists", {}
    raise UsageError(
        f"reward={name} must take (prompts, completions), or name its completions. Change it."
    )


def _go_by_place(first: str, second: str, columns: list[str]) -> bool:
    """Two parameters of any names get prompts and completions, unless they ask for other things."""
    cells = set(map(plain, columns))
    others = {*_TRUTHS, "solution_str", "completion_ids", "data_source", "data_sources"}
    if second in (*others, "prompts", "queries") or first in (*others, *_SEVERAL, *_ONE):
        return False
    if second != "completions" and first.removesuffix("s") in (*_ASKED, "input"):
        return True
    return first.lower() not in cells and (second in (*_SEVERAL, *_ONE) or second not in cells)


class _ChatText(str):
    """A text that can also be read as TRL's list of messages: `text[0]["content"]`."""

    messages: list[Message]

    def __new__(cls, text: str, messages: Sequence[Message] = ()) -> "_ChatText":
        made = super().__new__(cls, text)
        made.messages = list(messages)
        return made

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and self.messages:
            return self.messages[0][key]
        if isinstance(key, int) and -len(self.messages) <= key < len(self.messages):
            return _ChatText(self[key:][:1], [self.messages[key]])
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.messages[0].get(key, default)


def _asked(sample: Sample) -> _ChatText:
    return _ChatText(sample.prompt.text, sample.prompt.conversation)


def _answered(sample: Sample) -> _ChatText:
    return _ChatText(sample.completion, [{"role": "assistant", "content": sample.completion}])


def _query(sample: Sample) -> str:
    return sample.prompt.as_read + sample.completion


def _cell(column: str, sample: Sample, absent: Any = None) -> Any:
    cell = sample.prompt.columns.get(column)
    return absent if cell is None else cell


# How a function is called: once with lists, as by TRL; for each completion with lists of one, as by
# OpenRLHF; or for each with single values, as by verl. And the texts that it can name.
_TEXTS: dict[str, dict[str, Source]] = {
    "lists": {"prompts": _asked, "completion_ids": lambda sample: list(sample.tokens)}
    | dict.fromkeys(_SEVERAL, _answered),
    "queries": {"queries": _query, "prompts": lambda sample: sample.prompt.as_read},
    "one": dict.fromkeys(_ASKED, _asked) | dict.fromkeys(_ONE, _answered),
}
# What **kwargs gets beside the columns.
_UNASKED = {
    "lists": ("prompts", "completions", "completion_ids"),
    "queries": ("prompts", "labels"),
    "one": ("data_source", "ground_truth", "extra_info"),
}


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        # A torch module takes anything, and passes it on to `forward`.
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except ValueError:  # some built-in callables have no signature
        return [_P("texts", _P.VAR_POSITIONAL)]


async def _gathered(calls: list[Any]) -> list[Any]:
    return await asyncio.gather(*calls)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for good, since clients bind to theirs, and in a thread, since a notebook has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
