"""The records of a data file: Parquet, JSON, YAML, a table, or plain lines."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from ppo_mpi.base.files import read_text
from ppo_mpi.base.messages import log
from ppo_mpi.errors import UsageError, import_extra

# Such as "line 3", and what is there: text, a list, or cells by column.
Record = tuple[str, Any]

# Where the prompt is looked for, in order of preference. Beside another of these, `text` is often
# the whole example, with its answer.
_COLUMNS = (
    *("prompt", "prompts", "messages", "conversations", "conversation", "question", "problem"),
    *("instruction", "query", "input", "text"),
)
BLANK = " \t\n\v\f\xa0\u3000\u200b\ufeff"
_DELIMITERS = "\t,;|"
# In a table of one column, a comma or a semicolon is text, with or without quotes.
_NO_DELIMITER = "\0"
_ROWS_ABOVE_HEADER = 20
_OTHER_KINDS = re.compile(r"\.(xls[xmb]?|ods|docx?|rtf|pdf|html?|xml|toml|arrow|pkl|gz|zst|zip)")


class BadRecord(Exception):
    """Takes the record's place, and the fault with its remedy."""


class _Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))


def read_records(path: str, column: str | None) -> list[Record]:
    """A table's header is known by the prompt's `column`, or by one of the usual names."""
    suffix = Path(path).suffix.lower()
    if _is_parquet(path):
        return _from_parquet(path)
    if _OTHER_KINDS.fullmatch(suffix):
        raise UsageError(
            f"{path} is a {suffix} file, which is not read. Save it as CSV, JSON Lines or Parquet."
        )
    text = read_text(path)
    if fenced := re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL):  # pasted from Markdown
        text = fenced[1]
    if suffix in (".yaml", ".yml"):
        return _unwrapped(_from_yaml(text, path))
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'[\s\[]*\{\s*"[^"\n]*"\s*:', text):
        return _unwrapped(list(_from_json(text)))
    return _from_text(text, column, path)


def find_column(names: Sequence[str], column: str | None) -> int | None:
    if column in names:
        return names.index(column)
    found = list(map(plain, names))
    wanted = [plain(column)] if column else _COLUMNS
    return next((found.index(name) for name in wanted if name in found), None)


def no_column(names: Sequence[str], column: str | None) -> str:
    found = ", ".join(repr(name[:30]) for name in names[:12]) or "nothing"
    return f"found {found}, but no {column or 'prompt'!r}. Name the right one with --prompt-column."


def plain(name: str | None) -> str:
    """A header such as "Right Answer" stands for `right_answer`."""
    return re.sub(r"\W+", "_", (name or "").strip(BLANK)).casefold()


def _is_parquet(path: str) -> bool:
    """By name or content. A pipe is not looked into, since it can be read only once."""
    with suppress(OSError):  # `read_text` reports a file that cannot be read
        if Path(path).is_file():
            with open(path, "rb") as file:
                return file.read(5) == b"PAR1\x15" or path.lower().endswith(".parquet")
    return False


def _from_parquet(path: str) -> list[Record]:
    arrow, parquet = (import_extra(m, "text", "Parquet") for m in ("pyarrow", "pyarrow.parquet"))
    try:
        with open(path, "rb") as file:
            rows = parquet.ParquetFile(file).read(use_threads=False).to_pylist()
    except (arrow.ArrowException, OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise UsageError(f"{path} is not readable Parquet: {reason}. Copy it again.") from None
    return _numbered("row", rows)


def _from_yaml(text: str, path: str) -> list[Record]:
    from ruamel.yaml import YAML, YAMLError

    try:
        documents = [it for it in YAML(typ="safe", pure=True).load_all(text) if it is not None]
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise UsageError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: this is not plain YAML ({cause}). "
            "Indent with spaces, and put quotes around text that holds a colon."
        ) from None
    if not all(isinstance(document, (list, dict)) for document in documents):
        raise UsageError(f"{path} is YAML with no list. Begin each record with a dash.")
    records = [record for it in documents for record in (it if isinstance(it, list) else [it])]
    named = ({str(k): v for k, v in it.items()} if isinstance(it, dict) else it for it in records)
    return _numbered("record", list(named))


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
            raise BadRecord(f"line {line}", f"this is not JSON ({reason}). {advice}") from None
        yield f"line {line}", record


def _unwrapped(records: list[Record]) -> list[Record]:
    """A whole file may be one key, such as `data`, over the list of its records."""
    match records:
        case [(_, dict(only))] if len(only) == 1:
            match list(only.values()):
                case [[{"role": _} | {"from": _}, *_]]:
                    pass
                case [list(inner)]:
                    return _numbered("record", inner)
    return records


def _numbered(unit: str, records: list[Any]) -> list[Record]:
    return [(f"{unit} {number}", record) for number, record in enumerate(records, 1)]


def _from_text(text: str, column: str | None, path: str) -> list[Record]:
    suffix, delimiters = Path(path).suffix.lower(), _DELIMITERS
    is_table = suffix in (".csv", ".tsv") or bool(column)
    if declared := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):  # Excel's own convention
        text, delimiters = text[declared.end() - 1 :], declared[1]
    if not (header := _header(text, delimiters, column, is_table)):
        return _from_headless(text, delimiters if is_table else "\t", column, is_table, path)
    first, delimiter = header
    *above, below = text.split("\n", first - 1)
    if "".join(above).strip(BLANK + delimiters) or not is_table:
        log.info(f"{path} is read as a table, from its header on line {first}.")
    below = "\n" * (first - 1) + below
    has_tabs = suffix != ".csv" and delimiter in ("\t", _NO_DELIMITER)
    return _from_table(_tab_rows(below, delimiter) if has_tabs else _rows(below, delimiter), column)


def _header(
    text: str, delimiters: str, column: str | None, is_table: bool
) -> tuple[int, str] | None:
    """Its line and delimiter. A title may be the word "Prompts", so the widest candidate wins."""
    lines = text.split("\n")
    found: list[tuple[int, int, int, str]] = []
    opening = next((line for line in lines if line.strip(BLANK)), "")
    opens_with_name = find_column([opening.strip('"')], column) is not None
    for delimiter in _NO_DELIMITER + delimiters:
        rows = list(islice(_rows(text, delimiter, strict=False), 2 * _ROWS_ABOVE_HEADER))
        for place, row in enumerate(rows[:_ROWS_ABOVE_HEADER]):
            below = rows[place + 1 :]
            is_apart = place == 0 or (is_table and rows[place - 1].last_line + 1 < row.line)
            # A prompt may list a column's name too, but with a space after each comma.
            is_tight = delimiter == "\t" or f"{delimiter} " not in lines[row.line - 1]
            if row.width == 1:
                fits = is_apart and len(below) >= place
            elif opens_with_name:
                fits = is_tight and len(below) >= place and _is_wide(below, row.width)
            else:
                fits = (is_tight and place == 0) or (
                    _is_wide(below) and (is_tight or (is_apart and is_table))
                )
            if fits and find_column(row.cells, column) is not None:
                found.append((-row.width, row.line, len(found), delimiter))
    return (min(found)[1], min(found)[3]) if found else None


def _is_wide(rows: Sequence[_Row], cells: int = 2) -> bool:
    return sum(len(row.cells) >= cells for row in rows) > 0.75 * len(rows)


def _from_table(table: Iterator[_Row], column: str | None) -> list[Record]:
    (first, _, header), *rows = table
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise BadRecord(f"line {first}", f"two columns are called {twice[0]!r}. Rename one.")
    index, records = find_column(header, column) or 0, []
    for line, _, cells in rows:
        if any(cells[len(header) :]):
            raise BadRecord(
                f"line {line}",
                f"it has {len(cells)} cells, and the header has {len(header)}. "
                "Put quotes around text that holds the separator.",
            )
        if index >= len(cells) or not cells[index]:
            fault = f"its {header[index]!r} is empty. Fill it, or remove the row."
            raise BadRecord(f"line {line}", fault)
        if cells != header:
            named = zip_longest(header, cells, fillvalue="")
            records.append((f"line {line}", {name: cell for name, cell in named if name}))
    return records


def _from_headless(
    text: str, delimiters: str, column: str | None, is_table: bool, path: str
) -> list[Record]:
    """One prompt a row, unless the rows have cells or one of the first may be a header."""
    for delimiter in delimiters:
        table = list(_rows(text, delimiter, strict=False) if is_table else _lines(text, delimiter))
        has_cells = sum(row.width > 1 for row in table) > 0.75 * len(table)
        if has_cells or (table and column and delimiter == delimiters[-1]):
            fault = f"{no_column(table[0].cells, column)} If this is no header, add one."
            raise BadRecord(f"line {table[0].line}", fault)
    if not is_table:
        return [(f"line {row.line}", row.cells[0]) for row in _lines(text, _NO_DELIMITER)]
    rows = list((_rows if path.lower().endswith(".csv") else _tab_rows)(text, _NO_DELIMITER))
    early = [(row.line, row.cells[0]) for row in rows[:_ROWS_ABOVE_HEADER]]
    is_word_list = all(_is_name(cell) for _, cell in early)
    for line, cell in early:
        if plain(cell) in _COLUMNS or (
            line == rows[0].line and _is_name(cell) and not is_word_list
        ):
            raise BadRecord(
                f"line {line}",
                f"{cell!r} could be a header or a prompt. Make the first line the header 'prompt'.",
            )
    return [(f"line {row.line}", row.cells[0]) for row in rows]


def _is_name(cell: str) -> bool:
    words = plain(cell).split("_")
    is_about_prompts = len(words) <= 3 and any(word.removesuffix("s") in _COLUMNS for word in words)
    return is_about_prompts or bool(re.fullmatch(r"[A-Za-z_]{3,}", cell))


def _tab_rows(text: str, delimiter: str) -> Iterator[_Row]:
    """Spreadsheets quote cells between tabs as in CSV. To other writers, a quote is text."""
    try:
        rows = list(_rows(text, delimiter))
    except BadRecord:
        return _lines(text, delimiter)
    lines, tabs = text.split("\n"), len(rows[0].cells) - 1 if rows else 0
    for row in rows:
        joined = [line for line in lines[row.line - 1 : row.last_line] if line]
        # A line break within a cell leaves some line short of cells.
        if len(joined) > 1 and all(line.count(delimiter) == tabs for line in joined):
            if tabs:
                return _lines(text, delimiter)
            raise BadRecord(
                f"line {row.line}",
                f"its quote closes on line {row.last_line}, so this is one prompt or several. "
                "If it is one, name the file .csv. If not, save it as .txt with no header.",
            )
    return iter(rows)


def _lines(text: str, delimiter: str) -> Iterator[_Row]:
    # Not splitlines(), which also breaks at characters that editors show within a line.
    for number, line in enumerate(text.split("\n"), 1):
        if any(cells := [cell.strip(BLANK) for cell in line.split(delimiter)]):
            yield _Row(number, number, cells)


def _rows(text: str, delimiter: str, strict: bool = True) -> Iterator[_Row]:
    """Each row that is not blank."""
    # The csv module takes spaces after a closing quote for a fault.
    text = re.sub(rf'(?<=[^"]") +(?={re.escape(delimiter)}"|$)', "", text, flags=re.MULTILINE)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip(BLANK) for cell in row]):
                yield _Row(line, reader.line_num, cells)
            line = reader.line_num + 1
    except csv.Error:
        advice = 'Close each quoted cell, and write a quote within one as "".'
        raise BadRecord(f"line {line}", f"its quotes do not pair up. {advice}") from None
