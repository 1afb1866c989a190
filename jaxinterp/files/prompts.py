"""Prompt files: base and source prompts, their answers and their named positions and spans."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxinterp.errors import InputError, suggest
from jaxinterp.files.messages import is_conversation
from jaxinterp.files.numbers import with_decimal_points
from jaxinterp.files.tables import Cell, Row, read_rows

_PROMPTS = ("prompt", "source")
_ANSWERS = ("answer", "distractor", "source_answer")
# An index and a substring get different columns because `12` could be either.
_POSITION = re.compile(r"(source_)?(position|substring)_(\w+)")
_SPAN = re.compile(r"(source_)?span_(\w+)")


@dataclass(frozen=True)
class PromptFile:
    """One entry per row in each list. Positions and spans are as `Prompts` takes them."""

    columns: dict[str, list[Any]]
    positions: dict[str, list[Any]]
    source_positions: dict[str, list[Any]]
    spans: dict[str, list[str]]
    source_spans: dict[str, list[str]]


def read_prompts(
    path: str | Path,
    columns: Sequence[str] = (),
    renamed: Mapping[str, str] | None = None,
    *,
    spans: Collection[str] = (),
    chat: bool = False,
) -> PromptFile:
    """The column `prompt`, the other `columns` and any named positions.

    `renamed` is a config's `columns` table: the file's own header for a column, by column. Only
    the `spans` that are asked for are read, since data sets have columns such as `span_start`.
    With `chat`, a prompt may be a list of messages.
    """
    known = dict.fromkeys([*_PROMPTS, *_ANSWERS, *columns])
    mapped_positions = [name for name in renamed or () if name not in known]
    for name in mapped_positions:
        if not _POSITION.fullmatch(name) and not _SPAN.fullmatch(name):
            raise InputError(f"Unknown key 'columns.{name}'. {suggest(name.lower(), known)}")
    required = list(dict.fromkeys(["prompt", *columns]))
    span_columns = {f"{of}span_{name}" for name in spans for of in ("", "source_")}

    def is_optional(column: str) -> bool:
        return column in span_columns or bool(_POSITION.fullmatch(column))

    labels = [name for name in required if name not in _PROMPTS + _ANSWERS]  # a probe's

    def is_by_value(column: str) -> bool:
        return column in labels or column.removeprefix("source_").startswith("position_")

    rows = read_rows(path, [*required, *mapped_positions], is_optional, renamed, is_by_value)
    kind = _kind(rows[0].cell("prompt"))
    if kind == "messages" and not chat:
        raise rows[0].error("prompt is a list of messages, which this file cannot hold. Give text.")
    values: dict[str, Any] = {name: [_value(row, name, kind) for row in rows] for name in required}
    if rows[0].delimiter:
        values |= {name: with_decimal_points(rows, name) for name in labels}
    base = _position_columns(rows, "prompt")
    source = base | _position_columns(rows, "source") if "source" in required else {}
    wanted = [name for name in spans if name not in base]
    return PromptFile(
        values,
        _positions(rows, base, "prompt"),
        _positions(rows, source, "source"),
        _spans(rows, wanted, "prompt"),
        _spans(rows, [name for name in wanted if "source" in required], "source"),
    )


def _kind(cell: Cell) -> str:
    if is_conversation(cell):
        return "messages"
    return "token ids" if isinstance(cell, list) else "text"


def _value(row: Row, column: str, kind: str) -> Cell:
    value = row.cell(column)
    if column not in _PROMPTS:
        # Beside token ids there may be no tokenizer, so a bare number is an id too.
        is_id = kind == "token ids" and isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value)
        return [int(str(value))] if is_id else value
    if _kind(value) != kind:
        kinds = " and ".join(sorted((kind, _kind(value))))
        raise row.error(f"{column} mixes {kinds} with the first prompt. Use one kind.")
    return value


def _position_columns(rows: list[Row], of: str) -> dict[str, str]:
    """The column that gives each position's name."""
    columns: dict[str, str] = {}
    for row in rows:
        for column in row.cells:
            found = _POSITION.fullmatch(column)
            if not found or bool(found[1]) != (of == "source"):
                continue
            if columns.setdefault(found[3], column) != column:
                raise row.error(f"{column} and {columns[found[3]]} name one position. Keep one.")
    return columns


def _positions(rows: list[Row], columns: dict[str, str], of: str) -> dict[str, list[Any]]:
    return {name: [_position(row, column, of) for row in rows] for name, column in columns.items()}


def _spans(rows: list[Row], names: Sequence[str], of: str) -> dict[str, list[str]]:
    """Those that the file has. A source has its prompt's, unless it has a column of its own."""
    found, spans = {column for row in rows for column in row.cells}, {}
    for name in names:
        column = f"span_{name}"
        if of == "source" and f"source_{column}" in found:
            column = f"source_{column}"
        if column in found:
            spans[name] = [_substring(row, column, of) for row in rows]
    return spans


def _substring(row: Row, column: str, of: str) -> str:
    value, prompt = row.text(column), row.cell(of)
    texts = [item["content"] for item in prompt if isinstance(item, dict)] or [row.text(of)]
    if not any(value in text for text in texts):
        inherited = of == "source" and not column.startswith("source_")
        fix = f"Add a column source_{column}." if inherited else "Copy it exactly."
        raise row.error(f"{column} is {value!r}, which is not in the {of}. {fix}")
    return value


def _position(row: Row, column: str, of: str) -> int | str:
    if column.removeprefix("source_").startswith("substring"):
        return _substring(row, column, of)
    value = row.text(column)
    try:
        index = float(unicodedata.normalize("NFKC", value).replace("\u2212", "-"))
    except ValueError:
        index = math.nan
    if not index.is_integer() or abs(index) >= 2**31:
        renamed = column.replace("position", "substring", 1)
        raise row.error(
            f"{column} must be a token's index, not {value!r}. For text, name it {renamed}."
        )
    return int(index)
