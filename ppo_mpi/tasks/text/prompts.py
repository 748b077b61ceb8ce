"""In each record of a file, find the prompt that its authors meant, as data sets lay it out."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from string import Formatter, ascii_uppercase
from typing import Any, NamedTuple

from ppo_mpi.base.messages import log
from ppo_mpi.config.options import Config
from ppo_mpi.errors import UsageError
from ppo_mpi.tasks.text.records import BLANK, BadRecord, find_column, no_column, plain, read_records

Message = dict[str, Any]

# The column under which rewards get the reply that a conversation ended with.
REFERENCE = "reference"
# A task in one of these columns is incomplete without the material in one of those.
_TASKS, _MATERIAL = ("instruction", "question", "problem", "query"), ("context", "passage", "input")
_SYSTEM = ("system", "system_prompt")
# Columns that belong to a task, but data sets differ in how.
_TASK_PARTS = re.compile(
    r"(instruction|question|context|passage|article|document|paragraph|story|table|schema|premise"
    r"|hypothesis|history|message|tool|image|video|audio|candidate|ending)s?|starter_code"
    r"|system(_prompt|_message)?|(answer_|multiple_)?(choice|option)s?|mc\d_targets|op[a-e]"
    r"|(choice|option|ending|sol|distractor)_?([a-j]|\d+)|answer_?[a-e]"
)
_COPIES = ("text", "messages", "instruction", "question", "input")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_REPLY = re.compile(r"(### ?(Response|Assistant|Answer):|\n\nAssistant:|\[/INST\])\s*\S")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Prompt(NamedTuple):
    # The file, and its line or row.
    place: str
    # Of a conversation, the last message that is not the assistant's.
    text: str
    messages: list[Message] | None = None
    # All of the row's cells, and the name of the one that holds the prompt.
    columns: Mapping[str, Any] = {}
    key: str | None = None
    # From `encode_prompts`: an array, and the text that it stands for.
    tokens: Any = None
    as_read: str = ""

    @property
    def described(self) -> str:
        shown = self.text if len(self.text) <= 200 else self.text[:200] + "…"
        return f"{shown!r} ({self.place})"

    @property
    def conversation(self) -> list[Message]:
        return self.messages or [{"role": "user", "content": self.text}]

    @property
    def digest(self) -> str:
        """Equal for prompts that differ only in their spacing."""
        words = [(message["role"], message["content"].split()) for message in self.conversation]
        return hashlib.sha256(ascii(words).encode()).hexdigest()[:16]


def read_prompts(path: str, config: Config) -> list[Prompt]:
    """`prompt_column` is taken alone, and `prompt_format` is filled from the columns that it names.

    Otherwise the columns that complete the prompt's are joined to it.
    """
    column, form = config.prompt_column, config.prompt_format
    prompts = []
    try:
        for place, record in read_records(path, column or _first_field(form)):
            try:
                prompts.append(_prompt(f"{path}, {place}", record, config))
            except ValueError as fault:
                raise BadRecord(place, str(fault)) from None
    except BadRecord as fault:
        raise UsageError(f"{path}, {fault.args[0]}: {fault.args[1]}") from None
    if not prompts:
        raise UsageError(f"{path} holds no prompts. Write one on each line.")
    if doubt := not (column or form) and next(filter(None, map(_not_whole, prompts)), None):
        if config.text_rules > 1:
            raise UsageError(doubt)
        log.warning(doubt)
    return prompts


def _not_whole(prompt: Prompt) -> str | None:
    """What to say of a row of which the model would miss a part of the task, or read the answer."""
    key, beside = plain(prompt.key), _filled_beside(prompt.columns, prompt.key)
    alone = f"to read {prompt.key!r} as it is, pass --prompt-column {prompt.key}."
    if key == "text" and _REPLY.search(prompt.text):
        return f"{prompt.place}: the text holds a reply too. Remove it; or, {alone}"
    others = ["text", "input"] if key in (*_TASKS, "input") else []
    others += list("abcde") if beside.keys() >= {"a", "b"} else []
    parts = [name for name in beside if _TASK_PARTS.fullmatch(name) or name in others]
    read = _words(" ".join(turn["content"] for turn in prompt.conversation)) if parts else ""
    # These often hold the prompt again, with its answer or in a template.
    copies = [name for name in _COPIES if _holds(beside.get(name), prompt.text)]
    if not (unseen := [n for n in parts if n not in copies and not _is_read(beside[n], read)]):
        return None
    form = "\\n".join(f"{{{name}}}" for name in (key, *unseen))
    return (
        f"{prompt.place}: the model would not see {', '.join(map(repr, unseen))}. "
        f"Say where that goes, as in --prompt-format '{form}'; or, {alone}"
    )


def _holds(cell: Any, text: str) -> bool:
    return any(text.strip() in part for part in _texts_in(cell))


def _is_read(cell: Any, read: str) -> bool:
    """Whether each text in the cell is among the words that the model reads."""
    return all(_words(part) in read for part in _texts_in(cell) if part.strip())


def _words(text: str) -> str:
    return " ".join(["", *re.findall(r"\w+|\S", text), ""])


def _texts_in(cell: Any) -> Iterator[str]:
    match cell:
        case {"text": inner} | {"content": inner} | {"choices": inner}:
            yield from _texts_in(inner)
        case dict() | list():
            for inner in cell.values() if isinstance(cell, dict) else cell:
                yield from _texts_in(inner)
        case _ if cell is not None:
            yield str(cell)


def _prompt(place: str, record: Any, config: Config) -> Prompt:
    column, form = config.prompt_column, config.prompt_format
    cells, key = (record if isinstance(record, dict) else {}), None
    if form:
        record = _Form().filled(form, cells or {"prompt": record})
    elif isinstance(record, dict):
        names = list(cells)
        if (index := find_column(names, column)) is None:
            raise ValueError(no_column(names, column))
        key = names[index]
        record = cells[key]
    beside = {} if column else _filled_beside(cells, key)
    messages, text = _conversation(record), record
    if messages:
        asked = list(messages)
        while asked and asked[-1]["role"] == "assistant":
            asked.pop()
        if all(message["role"] == "system" for message in asked):
            raise ValueError("the conversation has no message to answer. Add the user's.")
        # Under `prompt`, as TRL has it, the assistant's last turn is one to continue.
        if asked != messages and (plain(key) != "prompt" or config.text_rules == 1):
            cells, messages = {REFERENCE: messages[-1]["content"]} | cells, asked
        text = asked[-1]["content"]
    elif not isinstance(text, str) or not text.strip(BLANK):
        raise ValueError(
            f"the prompt is {json.dumps(record, default=repr)[:40]}. Give some text, or a list of "
            "messages that each have a role and a content."
        )
    elif plain(key) in _TASKS:
        text = _with_material(text, plain(key), beside)
    prompt = Prompt(place, text, messages, cells, key)
    system = next((beside[name] for name in _SYSTEM if isinstance(beside.get(name), str)), None)
    if system and prompt.conversation[0]["role"] != "system" and system not in text:
        opening = {"role": "system", "content": system}
        prompt = prompt._replace(messages=[opening, *prompt.conversation])
    if any(_NOT_TEXT.search(message["content"]) for message in prompt.conversation):
        raise ValueError("it holds a NUL or half a character. Remove that.")
    return prompt


class _Form(Formatter):
    """As `str.format`, but a list or a mapping takes a labelled line for each item."""

    def filled(self, form: str, cells: Mapping[str, Any]) -> str:
        # A shell leaves \n as it is typed.
        form = form if "\n" in form else form.replace("\\n", "\n")
        try:
            return self.vformat(form, (), {plain(k): v for k, v in cells.items()} | dict(cells))
        except (LookupError, AttributeError, TypeError) as error:
            raise ValueError(
                f"prompt_format asks for more than it has ({error}). Name its columns, "
                f"{', '.join(list(cells)[:12])}, and double any other braces."
            ) from None

    def format_field(self, value: Any, format_spec: str) -> str:
        match value:
            case {"label": list(labels), "text": list(texts)}:
                value = dict(zip(labels, texts, strict=True))
            case list() if len(value) <= len(ascii_uppercase):
                value = dict(zip(ascii_uppercase, value, strict=False))
        if isinstance(value, dict):
            return "\n".join(f"{label}. {item}" for label, item in value.items())
        return "" if value is None else format(value, format_spec)


def _first_field(form: str | None) -> str | None:
    """The column by which a table's header is known. A plain line fills {prompt}."""
    if not form:
        return None
    if not (fields := re.findall(r"\{([^{}\[.:!]+)", form.replace("{{", ""))):
        raise UsageError("prompt_format names no column. Write one in braces, as in '{question}'.")
    return None if fields[0] == "prompt" else fields[0]


def _with_material(task: str, key: str, beside: dict[str, Any]) -> str:
    """Material follows an instruction, and goes before a question."""
    cells = (beside.get(name) for name in _MATERIAL)
    material = [str(cell) for cell in cells if isinstance(cell, (str, int, float))]
    return "\n\n".join([task, *material] if key == "instruction" else [*material, task])


def _conversation(cell: Any) -> list[Message] | None:
    if isinstance(cell, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content|from|value)""", cell):
        with suppress(ValueError, RecursionError):  # a table can hold a list only as text
            return _conversation(json.loads(cell))
        raise ValueError("its conversation cannot be read as JSON. Save the file as JSON Lines.")
    if not (isinstance(cell, list) and cell and all(isinstance(item, dict) for item in cell)):
        return None
    return [_message(item) for item in cell]


def _message(item: dict[str, Any]) -> Message:
    """From role and content, or from ShareGPT's `from` and `value`."""
    rest = {key: value for key, value in item.items() if value is not None}
    role = rest.pop("role" if "role" in rest else "from", None)
    content = rest.pop("content" if "content" in rest else "value", None)
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        parts = [part.get("text") for part in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else None
    content = "" if content is None and "tool_calls" in rest else content
    if not (isinstance(role, str) and isinstance(content, str)):
        raise ValueError(
            f"a message is {json.dumps(item, default=repr)[:60]}. Give each a role, and a content "
            "that is text."
        )
    return {"role": _ROLES.get(role.casefold(), role.casefold()), "content": content} | rest


def _filled_beside(cells: Mapping[str, Any], key: str | None) -> dict[str, Any]:
    return {plain(name): cell for name, cell in cells.items() if name != key and _is_filled(cell)}


def _is_filled(cell: Any) -> bool:
    return bool(cell.strip(BLANK)) if isinstance(cell, str) else cell not in (None, [], {})
