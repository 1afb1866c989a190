"""The cells of CSV, xlsx, JSON and Parquet files, each parsed by the library for its format."""

import csv
import io
import json
import re
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from jaxinterp.errors import InputError
from jaxinterp.files.config import MAX_DEPTH, nests_deeper
from jaxinterp.files.text import read_bytes

MAX_BYTES = 200_000_000
MAX_LINES = 2_000_000
MAX_COLUMNS = 1_000
_QUOTED = '"[^"]*+(?:""[^"]*+)*+"'

Line = tuple[str, list[Any]]  # a place, such as "line 3", and the cells there
Record = tuple[str, dict[str, Any]]  # a place, and the values there by key


class Number(str):
    """A JSON number as it was written, so that `1.50` stays `1.50`."""


@dataclass(frozen=True)
class Unclear:
    """A cell that could stand for two texts. It has a `value` if both have the same meaning."""

    problem: str
    value: str | None = None


def error_at(path: Path, place: str, problem: str) -> InputError:
    return InputError(f"{path}, {place}: {problem}")


def delimited_lines(path: Path, text: str, delimiter: str, first_line: int) -> list[Line]:
    """The header and the rows of CSV or TSV text that starts with its header."""
    texts = _standard_quotes(text, delimiter).split("\n")
    reader = csv.reader((line + "\n" for line in texts), delimiter=delimiter, strict=True)
    lines: list[Line] = []
    done, usual_limit = 0, csv.field_size_limit(MAX_BYTES)
    try:
        for cells in reader:
            place, spanned = f"line {first_line + done}", texts[done : reader.line_num]
            if len(cells) > MAX_COLUMNS:
                raise InputError(f"There are more than the limit of {MAX_COLUMNS:,} columns.")
            if delimiter == "\t" and len(spanned) > 1:
                _refuse_merged_rows(spanned)
            if lines and _is_padded(lines[0][1]):
                cells = _mark_padding(cells, "\n".join(spanned), delimiter)
            lines.append((place, cells))
            done = reader.line_num
    except csv.Error:
        problem = 'A quoted cell is not closed. Write a quote inside a cell as "".'
        raise error_at(path, f"line {first_line + done}", problem) from None
    except InputError as error:
        raise error_at(path, place, str(error)) from None
    finally:
        csv.field_size_limit(usual_limit)
    return lines


def _standard_quotes(text: str, delimiter: str) -> str:
    """Respell two uses of quotes that the csv module would misread.

    Spaces around a quoted cell, as in `a, "b"`, are no part of it. And most programs write TSV with
    no quoting, so there a cell such as `"Hi," I said` keeps its quotes.
    """
    inside = rf"[^{delimiter}\n]"
    stray = f'|"{inside}*' if delimiter == "\t" else ""
    return re.sub(
        f"(?<!{inside})(?: *+({_QUOTED}) *+(?!{inside}){stray})",
        lambda cell: cell[1] or '"' + cell[0].replace('"', '""') + '"',
        text,
    )


def _refuse_merged_rows(spanned: list[str]) -> None:
    if "\t" in spanned[0] and len({part.count("\t") for part in spanned}) == 1:
        raise InputError(
            f"A quote opens here and closes on a later line, which would merge {len(spanned)} "
            'rows. Put such a cell in quotes and write its own quote as "".'
        )


def _is_padded(cells: list[str]) -> bool:
    """Whether a space follows every delimiter, as in `a, b, c`."""
    return any(cells[1:]) and all(cell.startswith(" ") for cell in cells[1:] if cell)


def _mark_padding(cells: list[str], source: str, delimiter: str) -> list[Any]:
    """In `a, b` under the header `prompt, answer`, the space may or may not belong to `b`."""
    unquoted = re.sub(f"(?<![^{delimiter}]){_QUOTED}", "", source).split(delimiter)
    if not _is_padded(unquoted):
        return cells
    problem = (
        f"is {{!r}} in a file with a space after each {delimiter!r}, so its outer spaces may or "
        "may not be meant. Put the cell in double quotes, or delete the spaces in the header."
    )
    return [
        Unclear(problem.format(cell), cell.strip()) if text != text.strip(" ") else cell
        for cell, text in zip(cells, unquoted, strict=False)
    ]


def workbook_sheets(path: Path) -> dict[str, list[Line]]:
    """The rows of each visible sheet of an xlsx file, by the sheet's title."""
    import openpyxl

    data, sheets = read_bytes(path, MAX_BYTES), {}
    try:
        for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True).worksheets:
            sheet.reset_dimensions()  # Some programs store too small a size, which loses rows.
            if sheet.sheet_state == "visible":
                sheets[sheet.title] = [
                    (f"sheet {sheet.title!r}, row {number}", [_sheet_cell(cell) for cell in row])
                    for number, row in enumerate(sheet, 1)
                ]
    except Exception as error:  # A damaged workbook raises errors of many kinds.
        raise InputError(f"{path} is not an xlsx workbook ({error}). Save it again.") from None
    return sheets


def _sheet_cell(cell: Any) -> str | Unclear:
    """A cell's text, unless the spreadsheet may have changed what was typed."""
    value, fix = cell.value, "Format the column as text and type the cell again."
    if value is None or cell.data_type == "s":
        return (value or "").replace("_x000D_", "").replace("\r\n", "\n")
    if cell.data_type == "f":
        # Typed text such as -5+3 becomes a formula, and scripts store 0 as any formula's result.
        return Unclear(f"is the formula {value}. {fix} For its result, paste it as a value.")
    if cell.data_type != "n" or abs(value) >= 1e15:
        kinds = {"d": "date or time", "b": "truth value", "e": "error", "n": "rounded number"}
        return Unclear(f"is the {kinds[cell.data_type]} {value}, which hides what was typed. {fix}")
    digits = format(Decimal(f"{value:.15g}"), "f")  # Spreadsheets show 15 digits.
    if cell.number_format.lower() in ("general", "@"):
        return digits
    problem = f"is the number {digits}, shown in the format {cell.number_format!r}. {fix}"
    return Unclear(problem, None if "%" in cell.number_format else digits)


def parquet_records(path: Path, is_wanted: Callable[[str], bool]) -> Iterator[Record]:
    """The rows of a Parquet file. Columns that are not wanted stay unread, and hold None."""
    import pyarrow as pa
    from pyarrow import compute, parquet

    def values(column: Any) -> list[Any]:
        if pa.types.is_floating(column.type):
            column = compute.if_else(compute.is_nan(column), None, column)
        # Arrow writes a float32 0.1 as 0.1, where Python would write 0.10000000149011612.
        is_number = pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)
        return (column.cast("string") if is_number else column).to_pylist()

    try:
        file = parquet.ParquetFile(pa.BufferReader(read_bytes(path, MAX_BYTES)))
        if file.metadata.num_rows > MAX_LINES:
            raise InputError(f"{path} has more than the limit of {MAX_LINES:,} rows. Split it.")
        empty = dict.fromkeys(file.schema_arrow.names)
        table = file.read(list(filter(is_wanted, empty)))
        columns = {name: values(table[name]) for name in table.column_names}
    except (pa.ArrowException, OSError, KeyError) as error:
        raise InputError(f"Cannot read {path} as Parquet ({error}). Save it again.") from None
    for index in range(file.metadata.num_rows):
        yield f"row {index + 1}", empty | {name: cells[index] for name, cells in columns.items()}


def json_records(path: Path, text: str) -> Iterator[Record]:
    """The objects of one JSON array, or of JSON Lines."""
    decoder = json.JSONDecoder(
        parse_int=Number,
        parse_float=Number,
        parse_constant=lambda _: None,
        object_pairs_hook=_without_repeats,
        strict=False,
    )
    too_deep = f"It nests more than the limit of {MAX_DEPTH} levels deep."
    shape = (
        "The file must be one array of objects, or have one object on each line, such as "
        '{"prompt": "1+1=", "answer": "2"}.'
    )

    def decode(source: str, line: int) -> Any:
        try:
            return decoder.decode(source)
        except RecursionError:
            raise error_at(path, f"line {line}", too_deep) from None
        except json.JSONDecodeError as error:
            problem = f"{error.msg.removesuffix(' at')} at column {error.colno}. {shape}"
            raise error_at(path, f"line {line + error.lineno - 1}", problem) from None
        except InputError as error:
            raise error_at(path, "the array" if is_array else f"line {line}", str(error)) from None

    if is_array := text.lstrip().startswith("["):
        records = ((f"item {number}", item) for number, item in enumerate(decode(text, 1), 1))
    else:
        # Not splitlines(), which also splits at characters that JSON allows inside a string.
        lines = enumerate(text.split("\n"), 1)
        records = ((f"line {n}", decode(source, n)) for n, source in lines if source.strip())
    for place, record in records:
        if not isinstance(record, dict):
            raise error_at(path, place, shape)
        if nests_deeper(record, MAX_DEPTH):
            raise error_at(path, place, too_deep)
        yield place, record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if (first := record.setdefault(key, value)) != value:
            shown = f"{reprlib.repr(first)} and {reprlib.repr(value)}"
            raise InputError(f"The key {reprlib.repr(key)} has two values, {shown}. Delete one.")
    return record
