"""Writing results so that a failure leaves the earlier file as it was."""

from __future__ import annotations

import contextlib
import csv
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jaxinterp.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")
_DAY = 86_400  # seconds; no write takes this long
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
def replacing(path: Path, within: Path) -> Iterator[Path]:
    """Where to make a file or a folder that takes the place of `path` once it is whole.

    It is made in the folder `within`, on the same file system. Every result is written this way.
    """
    new, old = (within / f".{uuid.uuid4().hex}.partial" for _ in range(2))
    try:
        yield new
        if not new.is_dir():
            with new.open("rb+") as file:
                os.fsync(file.fileno())
        elif path.is_dir():  # a folder cannot be renamed over another
            path.rename(old)
        new.replace(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        _remove(new)
        _remove(old)


@contextlib.contextmanager
def replacing_files(folder: Path) -> Iterator[Path]:
    """Where to make files that replace those of their names in `folder`: all of them, or none.

    The old files leave before a new one comes, so not even a killed process leaves a mixture.
    """
    new, old = (folder / f".{uuid.uuid4().hex}.partial" for _ in range(2))
    with _explained(folder, folder), contextlib.ExitStack() as undo:
        new.mkdir()
        undo.callback(_remove, new)
        old.mkdir()
        undo.callback(old.rmdir)  # which keeps any file that could not be put back
        yield new
        names = sorted(os.listdir(new))
        leaving = [(folder / name, old / name) for name in names if (folder / name).exists()]
        for source, target in [*leaving, *((new / name, folder / name) for name in names)]:
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()
    _remove(new)
    _remove(old)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Replace the folder or file at a path that a user chose, and explain a failure."""
    with _explained(path, path.parent), replacing(path, path.parent) as scratch:
        yield scratch


@contextlib.contextmanager
def _explained(path: Path, folder: Path) -> Iterator[None]:
    """Get a folder that a user chose ready for `path`, and explain a failure to write it."""
    remove_partials(prepare_folder(folder), older_than=_DAY)
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another "
            "folder."
        ) from None


def remove_partials(folder: Path, *, below: bool = False, older_than: float | None = None) -> None:
    """Remove the unfinished files of killed writers, with `below` from subfolders too.

    Without `older_than`, in seconds, the caller must know that nothing is being written there.
    """
    with contextlib.suppress(OSError):  # another job may be removing them too
        for path in list(folder.glob("**/.*.partial" if below else ".*.partial")):
            if not _PARTIAL.fullmatch(path.name):
                continue
            if older_than is None or time.time() - path.stat().st_mtime > older_than:
                _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_atomic(path: str | Path, content: bytes | str) -> None:
    """Write a whole file or nothing. Text is UTF-8."""
    data = content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content
    with replacing_folder(Path(path)) as scratch:
        scratch.write_bytes(data)


def write_figure(figure: Figure, path: str | Path) -> None:
    """Save a figure in the format that the path's suffix names."""
    with replacing_folder(Path(path)) as scratch:
        figure.savefig(scratch, format=Path(path).suffix[1:], dpi=150)


def write_csv(frame: pd.DataFrame, path: str | Path) -> None:
    """Write a table's columns, without its index, so that a spreadsheet runs none of its text.

    Text that would be taken for a formula gets a leading apostrophe. Numbers are left alone, and
    NaN is spelt out.
    """
    safe = frame.rename(columns=_as_text)
    for name in safe.columns:
        if safe[name].dtype.kind not in "biufc":
            safe[name] = safe[name].map(_as_text, na_action="ignore").astype(object).fillna("")
    with replacing_folder(Path(path)) as scratch:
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
