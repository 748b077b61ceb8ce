"""Read prompts from plain text, JSON Lines or CSV."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ppo_mpi.errors import UsageError
from ppo_mpi.options.textfiles import read_text

# In order of preference.
_COLUMNS = ("prompt", "prompts", "messages", "question", "instruction", "query", "text", "input")
_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 20
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_BLANK = " \t\n\v\f\xa0\u3000\u200b\ufeff"


class Prompt(NamedTuple):
    line: int
    # Of a conversation, the last message.
    text: str
    messages: list[dict[str, str]] | None = None

    def described(self, path: str | None) -> str:
        shown = self.text if len(self.text) <= 200 else self.text[:200] + "…"
        return f"{shown!r} ({path}, line {self.line})"


class _BadLine(Exception):
    """Takes the line's number, and the fault with its remedy."""


def read_prompts(path: str, column: str | None, warn: Callable[[str], None]) -> list[Prompt]:
    text, suffix = read_text(path), Path(path).suffix.lower()
    is_json = suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"[^"\n]*"\s*:', text)
    try:
        if "\0" in text:
            raise _BadLine(text.partition("\0")[0].count("\n") + 1, "it holds a NUL. Remove that.")
        if is_json:
            prompts = list(_from_json(text, column))
        elif column or suffix in (".csv", ".tsv"):
            prompts = _from_table(text, column, lambda fault: warn(f"{path} {fault}"))
        else:
            prompts = [Prompt(*numbered) for numbered in _lines(text)]
        for prompt in prompts:
            contents = [message["content"] for message in prompt.messages or []]
            if any(map(_NOT_TEXT.search, [prompt.text, *contents])):
                raise _BadLine(prompt.line, "it holds a NUL or half a character. Remove that.")
    except _BadLine as fault:
        raise UsageError(f"{path}, line {fault.args[0]}: {fault.args[1]}") from None
    if not prompts:
        raise UsageError(f"{path} holds no prompts. Write one on each line.")
    return prompts


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also breaks at characters that editors show within a line.
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip(_BLANK):
            yield number, line


def _find_column(names: Sequence[str], column: str | None) -> int | None:
    if column in names:
        return names.index(column)
    plain = [name.strip(_BLANK).casefold() for name in names]
    wanted = [column.strip().casefold()] if column else _COLUMNS
    return next((plain.index(name) for name in wanted if name in plain), None)


def _no_column(names: Sequence[str], column: str | None) -> str:
    found = ", ".join(repr(name[:30]) for name in names[:12]) or "nothing"
    return f"found {found}, but no {column or 'prompt'!r}. Name the right one with --prompt-column."


def _from_json(text: str, column: str | None) -> Iterator[Prompt]:
    decoder, gap = json.JSONDecoder(strict=False), re.compile(f"[,{_BLANK}]*")
    # One array of records, as a .json file often is, reads like the records alone.
    if not re.match(r'\s*\[\s*\{\s*"(role|content)"', text):
        text = re.sub(r"\A(\s*)\[(.*)\]\s*\Z", r"\1\2", text, flags=re.DOTALL)
    line, start, end = 1, 0, 0
    while (following := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too deep or too long")
            advice = 'Write each record like {"prompt": "..."}.'
            raise _BadLine(line, f"this is not JSON ({reason}). {advice}") from None
        yield _from_record(line, record, column)


def _from_record(line: int, record: Any, column: str | None) -> Prompt:
    if isinstance(record, dict):
        if (index := _find_column(list(record), column)) is None:
            raise _BadLine(line, _no_column(list(record), column))
        record = list(record.values())[index]
    if isinstance(record, str) and record.strip(_BLANK):
        return Prompt(line, record)
    if isinstance(record, list) and record and all(map(_is_message, record)):
        return Prompt(line, record[-1]["content"], record)
    raise _BadLine(
        line,
        f"the prompt is {json.dumps(record)[:40]}. Give some text, or a list of messages that "
        "each have a role and a content.",
    )


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(k), str) for k in ("role", "content"))


def _from_table(text: str, column: str | None, warn: Callable[[str], None]) -> list[Prompt]:
    delimiters = _DELIMITERS
    if declared := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):  # Excel's own convention
        text, delimiters = text[declared.end() - 1 :], declared[1]
    headers = [header for delimiter in delimiters for header in _headers(text, delimiter, column)]
    if not headers:
        return _from_headless(text, delimiters, column, warn)
    # A title may be the word "Prompts", so the widest candidate wins, and then the first.
    width, first, delimiter, index = min(headers, key=lambda header: (-header[0], header[1]))
    *above, below = text.split("\n", first - 1)
    if "".join(above).strip(_BLANK + delimiters):
        warn(f"has its header on line {first}. The lines above it are skipped.")
    below = "\n" * (first - 1) + below
    (_, header), *rows = _rows(below, delimiter) if width > 1 else _single_cells(below)
    prompts = []
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise _BadLine(
                line,
                f"it has {len(cells)} cells, and the header has {len(header)}. "
                f"Put quotes around text that holds {delimiter!r}.",
            )
        if index >= len(cells) or not cells[index]:
            raise _BadLine(line, f"its {header[index]!r} is empty. Fill it, or remove the row.")
        if cells != header:
            prompts.append(Prompt(line, cells[index]))
    return prompts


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


def _from_headless(
    text: str, delimiters: str, column: str | None, warn: Callable[[str], None]
) -> list[Prompt]:
    for delimiter in delimiters:
        table = list(_rows(text, delimiter, strict=False))
        if _is_wide(table) or (table and column and delimiter == delimiters[-1]):
            line, cells = table[0]
            raise _BadLine(line, f"{_no_column(cells, column)} If this is no header, add one.")
    rows = list(_single_cells(text))
    if rows:
        warn(f"has no header such as 'prompt', so its first row, {rows[0][1][0]!r}, is a prompt.")
    return [Prompt(line, cells[0]) for line, cells in rows]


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
            raise _BadLine(line, f"{fault}. {advice}") from None
