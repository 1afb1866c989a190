"""Writing results so that a failure leaves the earlier file as it was."""

from __future__ import annotations

import contextlib
import csv
import io
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jaxinterp.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*-?[0-9]+(?:\.[0-9]+)?\s*")


def prepare_folder(folder: str | Path) -> Path:
    """Make a folder and check that it takes files, before hours are spent on what goes in it."""
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot write to {folder}: {cause}. Choose another folder.") from None
    return folder


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A scratch file that takes the place of `path` once it is whole."""
    scratch = prepare_folder(path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from None
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Where to make a folder that takes the place of the folder `path` once it is whole."""
    scratch = prepare_folder(path.parent) / f".{uuid.uuid4().hex}.partial"
    new, old = scratch / "new", scratch / "old"
    try:
        scratch.mkdir()
        yield new
        if path.is_dir():
            path.rename(old)
        new.rename(path)
    except OSError as error:
        raise _unwritable(path, error) from None
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(scratch, ignore_errors=True)


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot write {path}: {error.strerror or error}. Free some space or choose another folder."
    )


def write_atomic(path: str | Path, content: bytes | str) -> None:
    """Write a whole file or nothing. Text is UTF-8."""
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    with _replacing(Path(path)) as scratch:
        scratch.write_bytes(data)


def write_figure(figure: Figure, path: str | Path) -> None:
    """Save a figure in the format that the path's suffix names."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=Path(path).suffix[1:], dpi=150)
    write_atomic(path, buffer.getvalue())


def write_csv(frame: pd.DataFrame, path: str | Path) -> None:
    """Write a table's columns, without its index, so that a spreadsheet runs none of its text.

    Text that would be taken for a formula gets a leading apostrophe. Numbers are left alone, and
    NaN is spelt out.
    """
    safe = frame.rename(columns=_as_text)
    for name in safe.columns:
        if safe[name].dtype.kind not in "biufc":
            safe[name] = safe[name].map(_as_text, na_action="ignore").astype(object).fillna("")
    with _replacing(Path(path)) as scratch:
        safe.to_csv(
            scratch,
            index=False,
            na_rep="NaN",
            errors="backslashreplace",
            # With "\n" alone the csv module leaves a carriage return in a cell unquoted.
            lineterminator=csv.excel.lineterminator,
        )


def _as_text(value: object) -> object:
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value
