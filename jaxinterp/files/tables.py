"""Rows of CSV, TSV and JSON Lines files. Every cell stays the text that the file holds."""

import contextlib
import difflib
import itertools
import json
import re
import reprlib
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxinterp.errors import InputError
from jaxinterp.files.config import MAX_DEPTH, nests_deeper
from jaxinterp.files.text import read_text

MAX_BYTES = 200_000_000
MAX_LINES = 2_000_000
MAX_COLUMNS = 1_000
_HEADER_WITHIN = 50
_DELIMITERS = "\t,;|"
# They come with text pasted from the web, look like a space or like nothing, and change the tokens.
_HIDDEN = re.compile("[\u00a0\u00ad\u200b\u202f\u2060\ufeff]")

Cell = str | list[int]


@dataclass(frozen=True, slots=True)
class Row:
    """The cells that are not empty, by column. Only JSON Lines can hold a list of token ids."""

    path: Path
    line: int
    cells: dict[str, Cell]
    delimiter: str = ""

    def error(self, problem: str) -> InputError:
        return _error(self.path, self.line, problem)

    def cell(self, column: str) -> Cell:
        if column not in self.cells:
            raise self.error(f"There is no {column!r}. Fill it in or delete the row.")
        return self.cells[column]

    def text(self, column: str) -> str:
        value = self.cell(column)
        if not isinstance(value, str):
            raise self.error(f"{column} must be text, not {reprlib.repr(value)}.")
        return value


def column_name(header: str) -> str:
    """A header without its case and spacing: `Source Answer` is `source_answer`."""
    name = unicodedata.normalize("NFKC", header).strip(" \t\n\u200b#*:")
    return re.sub(r"[\s_:-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name)).lower()


def read_rows(
    path: str | Path, required: Sequence[str], optional: Callable[[str], object] = lambda _: False
) -> list[Row]:
    """A file's rows, each with every `required` column and those that `optional` accepts."""
    path = Path(path)
    text = read_text(path, max_bytes=MAX_BYTES)
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} has more than the limit of {MAX_LINES:,} lines. Split it.")

    def wanted(column: str) -> bool:
        return column in required or bool(optional(column))

    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', text):
        found = _json_rows(path, text, wanted)
    else:
        found = _delimited_rows(path, text, required, wanted)
    rows = []
    for row in found:
        for column in required:
            row.cell(column)
        rows.append(row)
    if not rows:
        raise InputError(f"{path} has no rows. Each needs {', '.join(required)}.")
    _report_hidden(rows)
    return rows


def _report_hidden(rows: list[Row]) -> None:
    for row in rows:
        for column, cell in row.cells.items():
            if isinstance(cell, str) and (found := _HIDDEN.search(cell)):
                warnings.warn(
                    f"{row.path}, line {row.line}: {column} holds a "
                    f"{unicodedata.name(found[0]).lower()} (U+{ord(found[0]):04X}), which is kept, "
                    "here and in any later row. If it came with pasted text, retype it.",
                    stacklevel=4,
                )
                return


def _error(path: Path, line: int, problem: str) -> InputError:
    return InputError(f"{path}, line {line}: {problem}")


def _delimited_rows(
    path: Path, text: str, required: Sequence[str], wanted: Callable[[str], bool]
) -> Iterator[Row]:
    if not text.strip():
        return
    delimiter, start, first_line = _find_header(path, text, required, wanted)
    records = _records(path, text, delimiter, start, first_line)
    header = next(records)[1]
    names = [column_name(cell) for cell in header]
    kept = {index: name for index, name in enumerate(names) if wanted(name)}
    for name in kept.values():
        if names.count(name) > 1:
            raise _error(path, first_line, f"Two columns are named {name!r}. Rename one.")
    width = max(index for index, name in enumerate(names) if name) + 1
    padded = width > 1 and all(cell.startswith(" ") for cell in header[1:width])
    for line, cells, bare in records:
        if not "".join(cells).strip():
            continue
        if (
            all(i < len(cells) and cells[i].strip() == header[i].strip() for i in kept)
            and width > 1
        ):
            continue  # The header again, where two files were joined.
        if "".join(cells[width:]).strip():
            raise _error(
                path,
                line,
                f"There are {len(cells)} cells under a header of {width}. "
                f"Put text that holds {delimiter!r} in double quotes.",
            )
        padded = padded and (not bare or all(cell.startswith(" ") for cell in cells[1:width]))
        if padded and bare:
            warnings.warn(
                f"{path}, line {line}: the space after each {delimiter!r} is kept as part of the "
                "next cell. Delete it, or put the cells in double quotes to say what you mean.",
                stacklevel=2,
            )
            padded = False
        filled = ((name, cells[i]) for i, name in kept.items() if i < len(cells) and cells[i])
        yield Row(path, line, dict(filled), delimiter)


def _find_header(
    path: Path, text: str, required: Sequence[str], wanted: Callable[[str], bool]
) -> tuple[str, int, int]:
    """The delimiter, offset and line of the early line that names the most columns."""
    best: tuple[int, str, int, int, list[str]] = (0, "", 0, 0, [])
    lines = itertools.islice(re.finditer(r"(?m)^.*$", text), _HEADER_WITHIN)
    for number, line in enumerate(lines, 1):
        # Tab comes first: with one column no delimiter shows, and a comma is then part of the text.
        for delimiter in _DELIMITERS:
            with contextlib.suppress(InputError, StopIteration):
                cells = next(_records(path, line[0][:100_000], delimiter, 0, number))[1]
                names = [column_name(cell) for cell in cells]
                score = sum(wanted(name) + (name in required) for name in set(names))
                if score > best[0]:
                    best = (score, delimiter, line.start(), number, names)
    score, delimiter, start, number, names = best
    if score == 0:
        raise InputError(
            f"{path} has no header in its first {_HEADER_WITHIN} lines. Start it with a line such "
            f"as `{','.join(required)}`, of at most {MAX_COLUMNS:,} columns."
        )
    for column in required:
        if column not in names:
            spare = [name for name in names if name and name not in required]
            near = difflib.get_close_matches(column, spare, n=1)
            fix = f"If {near[0]!r} is meant, rename it." if near else "Add it."
            raise _error(path, number, f"The header has no column {column!r}. {fix}")
    return delimiter, start, number


def _records(
    path: Path, text: str, delimiter: str, at: int, line: int
) -> Iterator[tuple[int, list[str], bool]]:
    """Each record's line, its cells, and whether it is free of quotes.

    The csv module would keep the quotes of `a, "b"` as text, let an open quote swallow later rows,
    and need a process-wide setting for long cells.
    """
    stop = re.escape(delimiter) + r"\n"
    cell = re.compile(rf' *+"([^"]*+(?:""[^"]*+)*+)" *+(?![^{stop}])|[^{stop}]*+')
    while at < len(text):
        start, end = at, text.find("\n", at)
        end = len(text) if end < 0 else end
        bare = text.find('"', at, end) < 0
        cells = text[at:end].split(delimiter, MAX_COLUMNS) if bare else []
        while not bare and len(cells) <= MAX_COLUMNS:
            found = cell.match(text, at)
            assert found is not None
            # Most programs write TSV with no quoting, so there a stray quote is text.
            if found[1] is None and found[0].startswith('"') and delimiter != "\t":
                raise _error(
                    path, line, 'A quoted cell is not closed. Write a quote inside a cell as "".'
                )
            cells.append(found[0] if found[1] is None else found[1].replace('""', '"'))
            end, at = found.end(), found.end() + 1
            if not text.startswith(delimiter, end):
                break
        if len(cells) > MAX_COLUMNS:
            raise _error(path, line, f"There are more than the limit of {MAX_COLUMNS:,} columns.")
        spanned = text[start:end].split("\n")
        if delimiter == "\t" and len(spanned) > 1 and all("\t" in part for part in spanned):
            _refuse_merged_rows(path, line, spanned)
        yield line, cells, bare
        at, line = end + 1, line + len(spanned)


def _refuse_merged_rows(path: Path, line: int, spanned: list[str]) -> None:
    if len({part.count("\t") for part in spanned}) == 1:
        raise _error(
            path,
            line,
            f"A quote opens here and closes on line {line + len(spanned) - 1}, which would merge "
            'those rows. Put such a cell in quotes and write its own quote as "".',
        )


class _Number(str):
    """A JSON number as it was written, so that `1.50` stays `1.50`."""


def _json_rows(path: Path, text: str, wanted: Callable[[str], bool]) -> Iterator[Row]:
    decoder = json.JSONDecoder(
        parse_int=_Number,
        parse_float=_Number,
        parse_constant=lambda _: None,
        object_pairs_hook=_without_repeats,
        strict=False,
    )
    too_deep = f"It nests more than the limit of {MAX_DEPTH} levels deep."
    shape = 'Each line must be one JSON object, such as {"prompt": "1+1=", "answer": "2"}.'
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    for line, source in enumerate(text.split("\n"), 1):
        if not source.strip():
            continue
        try:
            record = decoder.decode(source)
        except RecursionError:
            raise _error(path, line, too_deep) from None
        except json.JSONDecodeError as error:
            problem = f"{error.msg.removesuffix(' at')} at column {error.colno}."
            raise _error(path, line, f"{problem} {shape}") from None
        except InputError as error:
            raise _error(path, line, str(error)) from None
        if not isinstance(record, dict):
            raise _error(path, line, shape)
        if nests_deeper(record, MAX_DEPTH):
            raise _error(path, line, too_deep)
        row = Row(path, line, {})
        for key, value in record.items():
            name = column_name(key)
            if name in row.cells:
                raise row.error(f"Two keys are named {name!r}. Rename one.")
            if wanted(name) and value not in (None, "", []):
                row.cells[name] = _json_cell(row, name, value)
        yield row


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) != value:
            raise InputError(f"The key {reprlib.repr(key)} has two values. Delete one.")
    return record


def _json_cell(row: Row, name: str, value: object) -> Cell:
    if isinstance(value, str):
        if re.search("[\ud800-\udfff]", value):
            raise row.error(f"{name} holds half of a \\u surrogate pair. Delete it.")
        return str(value)
    if isinstance(value, list) and all(
        isinstance(item, _Number) and item.isdigit() and len(item) < 10 for item in value
    ):
        return [int(item) for item in value]
    raise row.error(f"{name} must be text or a list of token ids, not {reprlib.repr(value)}.")
