"""Read a prompts file: plain text, JSON Lines, CSV or Parquet.

In each record, find the prompt that its authors meant, in the layouts that data sets have.
"""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from ppo_mpi.base.files import read_text
from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError, import_extra

Message = dict[str, Any]
# The line or row, counted from 1, and what it holds: text, a list, or cells by column.
Record = tuple[int, Any]

# Where the prompt is looked for, in order of preference. Beside another of these, `text` is often
# the whole example, with its answer.
_COLUMNS = (
    *("prompt", "prompts", "messages", "conversations", "conversation", "question", "problem"),
    *("instruction", "query", "input", "text"),
)
_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 20
_BLANK = " \t\n\v\f\xa0\u3000\u200b\ufeff"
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


class _BadRow(Exception):
    """Takes the number of the line or row, and the fault with its remedy."""


class Prompt(NamedTuple):
    # The file, and its line or row.
    place: str
    # Of a conversation, the last message.
    text: str
    messages: list[Message] | None = None
    # All of the row's cells, and the name of the one that holds the prompt.
    columns: Mapping[str, Any] = {}
    key: str | None = None
    # An array, once `encode_prompts` has given it one.
    tokens: Any = None

    @property
    def described(self) -> str:
        shown = self.text if len(self.text) <= 200 else self.text[:200] + "…"
        return f"{shown!r} ({self.place})"

    @property
    def conversation(self) -> list[Message]:
        return self.messages or [{"role": "user", "content": self.text}]


def read_prompts(path: str, column: str | None) -> list[Prompt]:
    """A named `column` is taken alone. Otherwise the columns that complete it are joined to it."""
    unit, prompts = "row" if _is_parquet(path) else "line", []
    doubts: dict[str, str] = {}
    try:
        for number, record in _read_records(path, column):
            try:
                prompts.append(_prompt(f"{path}, {unit} {number}", record, column))
            except ValueError as fault:
                raise _BadRow(number, str(fault)) from None
            for doubt in [] if column else _doubts(prompts[-1]):
                doubts.setdefault(doubt, prompts[-1].place)
    except _BadRow as fault:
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
        if (index := _find_column(names, column)) is None:
            raise ValueError(_no_column(names, column))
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
    elif not isinstance(text, str) or not text.strip(_BLANK):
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
    return bool(cell.strip(_BLANK)) if isinstance(cell, str) else cell not in (None, [], {})


def _plain(name: str | None) -> str:
    return (name or "").strip(_BLANK).casefold()


def _is_parquet(path: str) -> bool:
    """By name or content. A pipe is not looked into, since it can be read only once."""
    with suppress(OSError):  # `read_text` reports a file that cannot be read
        if Path(path).is_file():
            with open(path, "rb") as file:
                return file.read(5) == b"PAR1\x15" or path.lower().endswith(".parquet")
    return False


def _read_records(path: str, column: str | None) -> list[Record]:
    if _is_parquet(path):
        return _from_parquet(path)
    text, suffix = read_text(path), Path(path).suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'[\s\[]*\{\s*"[^"\n]*"\s*:', text):
        return list(_from_json(text))
    if column or suffix in (".csv", ".tsv"):
        return _from_table(text, column, path)
    records: list[Record] = list(_lines(text))
    first = re.split(f"[{_DELIMITERS}]", records[0][1]) if records else []
    if _find_column(first, None) is not None:
        log.warning(
            f"{path} is read as one prompt a line, its first too. If it is a table, name it .csv."
        )
    return records


def _from_parquet(path: str) -> list[Record]:
    arrow, parquet = (import_extra(m, "text", "Parquet") for m in ("pyarrow", "pyarrow.parquet"))
    try:
        with open(path, "rb") as file:
            rows = parquet.ParquetFile(file).read(use_threads=False).to_pylist()
    except (arrow.ArrowException, OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise UsageError(f"{path} is not readable Parquet: {reason}. Copy it again.") from None
    return list(enumerate(rows, 1))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also breaks at characters that editors show within a line.
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip(_BLANK):
            yield number, line


def _find_column(names: Sequence[str], column: str | None) -> int | None:
    if column in names:
        return names.index(column)
    plain = list(map(_plain, names))
    wanted = [column.strip().casefold()] if column else _COLUMNS
    return next((plain.index(name) for name in wanted if name in plain), None)


def _no_column(names: Sequence[str], column: str | None) -> str:
    found = ", ".join(repr(name[:30]) for name in names[:12]) or "nothing"
    return f"found {found}, but no {column or 'prompt'!r}. Name the right one with --prompt-column."


def _from_json(text: str) -> Iterator[Record]:
    decoder, gap = json.JSONDecoder(strict=False), re.compile(f"[,{_BLANK}]*")
    # One array of records, as a .json file often is, reads like the records alone.
    if not re.match(r'\s*\[\s*\{\s*"(role|content|from|value)"', text):
        text = re.sub(r"\A(\s*)\[(.*)\]\s*\Z", r"\1\2", text, flags=re.DOTALL)
    line, start, end = 1, 0, 0
    while (following := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too deep or too long")
            advice = 'Write each record like {"prompt": "..."}.'
            raise _BadRow(line, f"this is not JSON ({reason}). {advice}") from None
        yield line, record


def _from_table(text: str, column: str | None, path: str) -> list[Record]:
    delimiters = _DELIMITERS
    if declared := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):  # Excel's own convention
        text, delimiters = text[declared.end() - 1 :], declared[1]
    headers = [header for delimiter in delimiters for header in _headers(text, delimiter, column)]
    if not headers:
        return _from_headless(text, delimiters, column, path)
    # A title may be the word "Prompts", so the widest candidate wins, and then the first.
    width, first, delimiter, index = min(headers, key=lambda header: (-header[0], header[1]))
    *above, below = text.split("\n", first - 1)
    if "".join(above).strip(_BLANK + delimiters):
        log.warning(f"{path} has its header on line {first}. The lines above it are skipped.")
    below = "\n" * (first - 1) + below
    (_, header), *rows = _rows(below, delimiter) if width > 1 else _single_cells(below)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise _BadRow(first, f"two columns are called {twice[0]!r}. Rename one.")
    records: list[Record] = []
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise _BadRow(
                line,
                f"it has {len(cells)} cells, and the header has {len(header)}. "
                f"Put quotes around text that holds {delimiter!r}.",
            )
        if index >= len(cells) or not cells[index]:
            raise _BadRow(line, f"its {header[index]!r} is empty. Fill it, or remove the row.")
        if cells != header:
            named = zip_longest(header, cells, fillvalue="")
            records.append((line, {name: cell for name, cell in named if name}))
    return records


def _headers(text: str, delimiter: str, column: str | None) -> Iterator[tuple[int, int, str, int]]:
    """The width, line, delimiter and prompt column of each early row that could be the header."""
    rows = list(islice(_rows(text, delimiter, strict=False), _ROWS_ABOVE_HEADER))
    for place, (line, cells) in enumerate(rows):
        index = _find_column(cells, column)
        # Not a prompt such as "Read this, text", in a table of one column.
        if index is not None and (place == 0 or len(cells) == 1 or _is_wide(rows[place + 1 :])):
            yield len(cells), line, delimiter, index


def _is_wide(rows: Sequence[tuple[int, list[str]]]) -> bool:
    return sum(len(cells) > 1 for _, cells in rows) > 0.75 * len(rows)


def _from_headless(text: str, delimiters: str, column: str | None, path: str) -> list[Record]:
    for delimiter in delimiters:
        table = list(_rows(text, delimiter, strict=False))
        if _is_wide(table) or (table and column and delimiter == delimiters[-1]):
            line, cells = table[0]
            raise _BadRow(line, f"{_no_column(cells, column)} If this is no header, add one.")
    rows = list(_single_cells(text))
    if rows:
        log.warning(
            f"{path} has no header such as 'prompt', so its first row, "
            f"{rows[0][1][0]!r}, is a prompt."
        )
    return [(line, cells[0]) for line, cells in rows]


def _single_cells(text: str) -> Iterator[tuple[int, list[str]]]:
    """In a table of one column, a comma or a semicolon is text, with or without quotes."""
    return _rows(text, "\0")


def _rows(text: str, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line that it starts on."""
    # The csv module takes spaces after a closing quote for a fault.
    text = re.sub(rf'(?<=[^"]") +(?={re.escape(delimiter)}"|$)', "", text, flags=re.MULTILINE)
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for row in reader:
            cells = [cell.strip(_BLANK) for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            fault = "a cell is too long" if "limit" in str(error) else "its quotes do not pair up"
            advice = 'Close each quoted cell, and write a quote within one as "".'
            raise _BadRow(line, f"{fault}. {advice}") from None
