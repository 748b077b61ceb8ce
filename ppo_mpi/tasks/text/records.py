"""Read the records of a prompts file: plain text, JSON Lines, CSV or Parquet."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from ppo_mpi.base.files import read_text
from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError, import_extra

# Where the prompt is looked for, in order of preference. Beside another of these, `text` is often
# the whole example, with its answer.
_COLUMNS = (
    *("prompt", "prompts", "messages", "conversations", "conversation", "question", "problem"),
    *("instruction", "query", "input", "text"),
)
_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 20
BLANK = " \t\n\v\f\xa0\u3000\u200b\ufeff"

# The line or row, counted from 1, and what it holds: text, a list, or cells by column.
Record = tuple[int, Any]


class BadRow(Exception):
    """Takes the number of the line or row, and the fault with its remedy."""


def is_parquet(path: str) -> bool:
    """By name or content. A pipe is not looked into, since it can be read only once."""
    with suppress(OSError):  # `read_text` reports a file that cannot be read
        if Path(path).is_file():
            with open(path, "rb") as file:
                return file.read(5) == b"PAR1\x15" or path.lower().endswith(".parquet")
    return False


def read_records(path: str, column: str | None) -> list[Record]:
    if is_parquet(path):
        return _from_parquet(path)
    text, suffix = read_text(path), Path(path).suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'[\s\[]*\{\s*"[^"\n]*"\s*:', text):
        return list(_from_json(text))
    if column or suffix in (".csv", ".tsv"):
        return _from_table(text, column, path)
    records: list[Record] = list(_lines(text))
    first = re.split(f"[{_DELIMITERS}]", records[0][1]) if records else []
    if find_column(first, None) is not None:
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
        if line := line.strip(BLANK):
            yield number, line


def find_column(names: Sequence[str], column: str | None) -> int | None:
    if column in names:
        return names.index(column)
    plain = [name.strip(BLANK).casefold() for name in names]
    wanted = [column.strip().casefold()] if column else _COLUMNS
    return next((plain.index(name) for name in wanted if name in plain), None)


def no_column(names: Sequence[str], column: str | None) -> str:
    found = ", ".join(repr(name[:30]) for name in names[:12]) or "nothing"
    return f"found {found}, but no {column or 'prompt'!r}. Name the right one with --prompt-column."


def _from_json(text: str) -> Iterator[Record]:
    decoder, gap = json.JSONDecoder(strict=False), re.compile(f"[,{BLANK}]*")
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
            raise BadRow(line, f"this is not JSON ({reason}). {advice}") from None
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
    if "".join(above).strip(BLANK + delimiters):
        log.warning(f"{path} has its header on line {first}. The lines above it are skipped.")
    below = "\n" * (first - 1) + below
    (_, header), *rows = _rows(below, delimiter) if width > 1 else _single_cells(below)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise BadRow(first, f"two columns are called {twice[0]!r}. Rename one.")
    records: list[Record] = []
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise BadRow(
                line,
                f"it has {len(cells)} cells, and the header has {len(header)}. "
                f"Put quotes around text that holds {delimiter!r}.",
            )
        if index >= len(cells) or not cells[index]:
            raise BadRow(line, f"its {header[index]!r} is empty. Fill it, or remove the row.")
        if cells != header:
            named = zip_longest(header, cells, fillvalue="")
            records.append((line, {name: cell for name, cell in named if name}))
    return records


def _headers(text: str, delimiter: str, column: str | None) -> Iterator[tuple[int, int, str, int]]:
    """The width, line, delimiter and prompt column of each early row that could be the header."""
    rows = list(islice(_rows(text, delimiter, strict=False), _ROWS_ABOVE_HEADER))
    for place, (line, cells) in enumerate(rows):
        index = find_column(cells, column)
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
            raise BadRow(line, f"{no_column(cells, column)} If this is no header, add one.")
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
            cells = [cell.strip(BLANK) for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            fault = "a cell is too long" if "limit" in str(error) else "its quotes do not pair up"
            advice = 'Close each quoted cell, and write a quote within one as "".'
            raise BadRow(line, f"{fault}. {advice}") from None
