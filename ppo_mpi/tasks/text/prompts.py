"""Find the prompt that a record's authors meant, in the layouts that data sets have."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError
from ppo_mpi.tasks.text.records import (
    BLANK,
    BadRow,
    find_column,
    is_parquet,
    no_column,
    read_records,
)

Message = dict[str, Any]

# The column under which rewards get the reply that a conversation ended with.
REFERENCE = "reference"
# A task in one of these columns is incomplete without the material in one of those.
_TASKS, _MATERIAL = ("instruction", "question", "problem", "query"), ("context", "passage", "input")
_SYSTEM = ("system", "system_prompt")
# These may belong to the prompt, but data sets differ in how.
_DOUBTFUL = (
    *("instruction", "question", "context", "passage", "article", "choices", "options"),
    *("history", "messages", "tools", "image", "images"),
)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_REPLY = re.compile(r"(### ?(Response|Assistant|Answer):|\n\nAssistant:|\[/INST\])\s*\S")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Prompt(NamedTuple):
    # The file, and its line or row.
    place: str
    # Of a conversation, the last message.
    text: str
    messages: list[Message] | None = None
    # All of the row's cells, and the name of the one that holds the prompt.
    columns: Mapping[str, Any] = {}
    key: str | None = None

    @property
    def described(self) -> str:
        shown = self.text if len(self.text) <= 200 else self.text[:200] + "…"
        return f"{shown!r} ({self.place})"

    @property
    def conversation(self) -> list[Message]:
        return self.messages or [{"role": "user", "content": self.text}]


def read_prompts(path: str, column: str | None) -> list[Prompt]:
    """A named `column` is taken alone. Otherwise the columns that complete it are joined to it."""
    unit, prompts = "row" if is_parquet(path) else "line", []
    doubts: dict[str, str] = {}
    try:
        for number, record in read_records(path, column):
            try:
                prompts.append(_prompt(f"{path}, {unit} {number}", record, column))
            except ValueError as fault:
                raise BadRow(number, str(fault)) from None
            for doubt in [] if column else _doubts(prompts[-1]):
                doubts.setdefault(doubt, prompts[-1].place)
    except BadRow as fault:
        raise UsageError(f"{path}, {unit} {fault.args[0]}: {fault.args[1]}") from None
    if not prompts:
        raise UsageError(f"{path} holds no prompts. Write one on each line.")
    for doubt, place in doubts.items():
        log.warning(
            f"{place}: {doubt} If that is meant, name the prompt's column with --prompt-column."
        )
    return prompts


def _prompt(place: str, record: Any, column: str | None) -> Prompt:
    cells, key = (record if isinstance(record, dict) else {}), None
    if isinstance(record, dict):
        names = list(cells)
        if (index := find_column(names, column)) is None:
            raise ValueError(no_column(names, column))
        key = names[index]
        record = cells[key]
    beside = {} if column else _filled_beside(cells, key)
    messages, text = _conversation(record), record
    if messages:
        if messages[-1]["role"] == "assistant":
            cells = {REFERENCE: messages[-1]["content"]} | cells
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if all(message["role"] == "system" for message in messages):
            raise ValueError("the conversation has no message to answer. Add the user's.")
        text = messages[-1]["content"]
    elif not isinstance(text, str) or not text.strip(BLANK):
        raise ValueError(
            f"the prompt is {json.dumps(record, default=repr)[:40]}. Give some text, or a list of "
            "messages that each have a role and a content."
        )
    elif _plain(key) in _TASKS:
        text = _with_material(text, _plain(key), beside)
    prompt = Prompt(place, text, messages, cells, key)
    system = next((beside[name] for name in _SYSTEM if isinstance(beside.get(name), str)), None)
    if system and prompt.conversation[0]["role"] != "system" and system not in text:
        opening = {"role": "system", "content": system}
        prompt = prompt._replace(messages=[opening, *prompt.conversation])
    if any(_NOT_TEXT.search(message["content"]) for message in prompt.conversation):
        raise ValueError("it holds a NUL or half a character. Remove that.")
    return prompt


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


def _doubts(prompt: Prompt) -> list[str]:
    """What a reader of the row might have expected to be otherwise."""
    key, beside = _plain(prompt.key), _filled_beside(prompt.columns, prompt.key)
    read = "\n".join(message["content"] for message in prompt.conversation)
    suspects = (*_DOUBTFUL, *_SYSTEM, *(("text", "input") if key in (*_TASKS, "input") else ()))
    doubts = [
        f"{name!r} is no part of the prompt, so the model does not see it."
        for name, cell in beside.items()
        if name in suspects and not (isinstance(cell, str) and (cell in read or read in cell))
    ]
    if key == "text" and _REPLY.search(prompt.text):
        doubts.append("the text holds a reply too, which the model reads.")
    if key == "prompt" and prompt.messages and REFERENCE in prompt.columns:
        doubts.append("an assistant's last turn is the reference, and is not continued.")
    return doubts


def _filled_beside(cells: Mapping[str, Any], key: str | None) -> dict[str, Any]:
    return {_plain(name): cell for name, cell in cells.items() if name != key and _is_filled(cell)}


def _is_filled(cell: Any) -> bool:
    return bool(cell.strip(BLANK)) if isinstance(cell, str) else cell not in (None, [], {})


def _plain(name: str | None) -> str:
    return (name or "").strip(BLANK).casefold()
