"""Rows of prompt and task files, in any of their formats. A cell stays the text that it holds."""

import csv
import difflib
import functools
import json
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxinterp.errors import InputError
from jaxinterp.files import formats
from jaxinterp.files.formats import MAX_BYTES, MAX_COLUMNS, MAX_LINES, Line, Unclear, error_at
from jaxinterp.files.messages import Messages, as_messages, is_conversation
from jaxinterp.files.text import read_text, report_hidden

_HEADER_WITHIN = 50
_DELIMITERS = "\t,;|"

Cell = str | list[int] | Messages


@dataclass(frozen=True, slots=True)
class Row:
    """The cells that are not empty, by column. Only JSON and Parquet hold token ids or messages."""

    path: Path
    place: str  # such as "line 3"
    cells: dict[str, Cell]
    delimiter: str = ""  # A workbook counts as having tabs, and JSON and Parquet have none.

    def error(self, problem: str) -> InputError:
        return error_at(self.path, self.place, problem)

    def cell(self, column: str) -> Cell:
        if column not in self.cells:
            raise self.error(f"There is no {column!r}. Fill it in or delete the row.")
        return self.cells[column]

    def text(self, column: str) -> str:
        value = self.cell(column)
        if not isinstance(value, str):
            raise self.error(f"{column} must be text, not {reprlib.repr(value)}.")
        return value


@functools.lru_cache(maxsize=MAX_COLUMNS)
def column_name(header: str) -> str:
    """A header without its case and spacing: `Source Answer` is `source_answer`."""
    name = unicodedata.normalize("NFKC", header).strip(" \t\n\u200b#*:")
    return re.sub(r"[\s_:-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name)).lower()


@dataclass(frozen=True)
class _Columns:
    """Which columns a reader wants, and what the file calls them."""

    required: Sequence[str]
    optional: Callable[[str], object]
    renamed: Mapping[str, str] | None
    by_value: Callable[[str], object]

    def find(self, headers: Sequence[str]) -> list[tuple[str, int]]:
        """The name and index of each wanted column among `headers`."""
        renamed = self.renamed or {}
        names = [column_name(header) for header in headers]
        places = [(name, i) for i, name in enumerate(names) if name not in renamed]
        for name, header in renamed.items():
            places += [(name, i) for i, given in enumerate(names) if given == column_name(header)]
        return [(name, i) for name, i in places if name in self.required or self.optional(name)]

    def mismatch(self, headers: Sequence[str]) -> str | None:
        """What to say if `headers` lack a required column, or have a wanted one twice."""
        renamed, places = self.renamed or {}, self.find(headers)
        index = dict(places)
        if twice := [name for name, i in places if index[name] != i]:
            return f"Two columns are named {twice[0]!r}. Rename one."
        missing = next((name for name in self.required if name not in index), None)
        if missing is None:
            return None
        wanted = [renamed.get(name, name) for name in self.required]
        spare = [h.strip() for i, h in enumerate(headers) if h.strip() and i not in index.values()]
        near = difflib.get_close_matches(renamed.get(missing, missing), spare, n=1)
        fix = f"If {near[0]!r} is meant, rename it" if near else "Add it or rename another"
        if self.renamed is not None and spare:
            example = reprlib.repr((near or spare)[0])
            fix += f", or map it in the config, like columns = {{{missing} = {example}}}"
        shown = ", ".join(reprlib.repr(header.strip()) for header in headers[:20])
        return (
            f"There is no column {renamed.get(missing, missing)!r}. {fix}. "
            f"Found: {shown}. Wanted: {', '.join(map(repr, wanted))}."
        )


def read_rows(
    path: str | Path,
    required: Sequence[str],
    optional: Callable[[str], object] = lambda _: False,
    renamed: Mapping[str, str] | None = None,
    by_value: Callable[[str], object] = lambda _: False,
) -> list[Row]:
    """A file's rows, each with every `required` column and those that `optional` accepts.

    `renamed` is a config's `columns` table: the file's own header for a column, by column.
    `by_value` accepts the columns that no model sees, so that their spelling does not matter.
    """
    rows = list(_rows(Path(path), _Columns(required, optional, renamed, by_value)))
    if not rows:
        raise InputError(f"{path} has no rows. Each needs {', '.join(required)}.")
    for row in rows:
        for column, cell in row.cells.items():
            what = f"{path}, {row.place}: {column}"
            if not by_value(column) and report_hidden(_text_of(cell), what):
                return rows
    return rows


def _rows(path: Path, columns: _Columns) -> Iterator[Row]:
    suffix = Path(re.sub(r"\.gz(ip)?$", "", path.name.lower())).suffix
    if suffix == ".xlsx":
        return _workbook_rows(path, columns)
    if suffix == ".parquet":
        records = formats.parquet_records(path, lambda header: bool(columns.find([header])))
        return (_record_row(path, *record, columns) for record in records)
    text = read_text(path, max_bytes=MAX_BYTES)
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} has more than the limit of {MAX_LINES:,} lines. Split it.")
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'[\s[]*\{\s*"', text):
        return (_record_row(path, *record, columns) for record in formats.json_records(path, text))
    return _delimited_rows(path, text, columns) if text.strip() else iter(())


def _delimited_rows(path: Path, text: str, columns: _Columns) -> Iterator[Row]:
    # Tab comes first: with one column no delimiter shows, and a comma is then part of the text.
    candidates = [
        (next(csv.reader([line[:100_000]], delimiter=mark, skipinitialspace=True)), mark, above)
        for above, line in enumerate(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN])
        for mark in _DELIMITERS
    ]
    delimiter, above = _find_header(path, candidates, columns)
    lines = formats.delimited_lines(path, text.split("\n", above)[-1], delimiter, above + 1)
    width = max(index for index, cell in enumerate(lines[0][1]) if column_name(cell)) + 1
    for place, cells in lines[1:]:
        if cells == ["```"]:
            raise error_at(path, place, "This is a Markdown code fence, not a row. Delete it.")
        if any(_texts(cells[width:])):
            problem = f"There are {len(cells)} cells under a header of {width}."
            raise error_at(path, place, f"{problem} Put text with {delimiter!r} in double quotes.")
    return _table_rows(path, lines, delimiter, columns)


def _workbook_rows(path: Path, columns: _Columns) -> Iterator[Row]:
    sheets = formats.workbook_sheets(path)
    candidates = [
        (_texts(cells), title, above)
        for title, lines in sheets.items()
        for above, (_, cells) in enumerate(lines[:_HEADER_WITHIN] or [("", [])])
    ]
    titles = sorted({title for cells, title, _ in candidates if not columns.mismatch(cells)})
    if len(titles) > 1:
        raise InputError(f"{path} has such a table on each of {titles}. Hide all sheets but one.")
    title, above = _find_header(path, candidates, columns)
    return _table_rows(path, sheets[title][above:], "\t", columns)


def _find_header(
    path: Path, candidates: list[tuple[list[str], str, int]], columns: _Columns
) -> tuple[str, int]:
    """Choose the line that names the most wanted columns.

    A candidate is a line's cells, its delimiter or sheet, and the number of lines above it. The
    result is the last two.
    """

    def score(cells: list[str]) -> tuple[int, int]:
        named = sum(1 + (name in columns.required) for name in dict(columns.find(cells)))
        # With none named, the fullest line is the one to show in the refusal.
        return named, 0 if named else sum(map(bool, _texts(cells)))

    header, delimiter_or_sheet, above = max(candidates, key=lambda line: score(line[0]))
    if problem := columns.mismatch(header):
        raise error_at(path, f"line {above + 1}", problem)
    return delimiter_or_sheet, above


def _texts(cells: Sequence[str | Unclear]) -> list[str]:
    """Cells without their outer spaces, to tell a header or an empty row from a row of data."""
    texts = (cell.value if isinstance(cell, Unclear) else cell for cell in cells)
    return ["?" if text is None else text.strip() for text in texts]


def _table_rows(path: Path, lines: list[Line], delimiter: str, columns: _Columns) -> Iterator[Row]:
    header = _texts(lines[0][1])
    kept = columns.find(header)
    for place, cells in lines[1:]:
        cells += [""] * (len(header) - len(cells))
        texts = _texts(cells)
        # The header comes again where two files were joined.
        is_header = any(header[1:]) and all(texts[i] == header[i] for _, i in kept)
        if any(texts) and not is_header:
            yield _filled(Row(path, place, {}, delimiter), cells, kept, columns)


def _record_row(path: Path, place: str, record: dict[str, Any], columns: _Columns) -> Row:
    keys = list(record)
    if problem := columns.mismatch(keys):
        raise error_at(path, place, problem)
    return _filled(Row(path, place, {}), list(record.values()), columns.find(keys), columns)


def _filled(row: Row, values: list[Any], kept: list[tuple[str, int]], columns: _Columns) -> Row:
    for name, index in kept:
        value = values[index]
        if isinstance(value, Unclear):
            if value.value is None or not columns.by_value(name):
                raise row.error(f"{name} {value.problem}")
            value = value.value
        if value not in (None, "", []):
            row.cells[name] = _cell(row, name, value)
            if re.search("[\ud800-\udfff]", _text_of(row.cells[name])):
                raise row.error(f"{name} holds half of a \\u surrogate pair. Delete it.")
    for name in columns.required:
        row.cell(name)
    return row


def _cell(row: Row, name: str, value: Any) -> Cell:
    if isinstance(value, str) or type(value) is int:
        return str(value)
    if is_conversation(value):
        try:
            return as_messages(_plain(value), name)
        except InputError as error:
            raise row.error(str(error)) from None
    if isinstance(value, list) and all(
        type(item) in (int, formats.Number) and re.fullmatch("[0-9]{1,9}", str(item))
        for item in value
    ):
        return [int(item) for item in value]
    raise row.error(
        f"{name} must be text or a list of token ids or of messages, not {reprlib.repr(value)}."
    )


def _plain(value: Any, key: str = "") -> Any:
    """Messages as a template expects them, in which the numbers of a tool call are numbers."""
    if isinstance(value, dict):
        # Parquet gives every message the keys of all messages, with None for those that it lacks.
        return {key: _plain(item, key) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, formats.Number):
        return str(value) if key == "content" else json.loads(value)
    return value


def _text_of(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    return "".join(item["content"] for item in cell if isinstance(item, dict))
