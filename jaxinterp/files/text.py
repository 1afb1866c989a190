"""A file's text, in whichever encoding an editor or a spreadsheet saved it."""

import codecs
import warnings
from pathlib import Path

from jaxinterp.errors import InputError, size_text

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
}


def read_text(path: Path, *, max_bytes: int) -> str:
    """The text of a file, without a byte-order mark and with every line ending in `\\n`."""
    try:
        # A pipe has no size, so the read is bounded too.
        too_large = path.stat().st_size > max_bytes
        with path.open("rb") as file:
            data = b"" if too_large else file.read(max_bytes + 1)
    except FileNotFoundError:
        raise InputError(f"There is no file {path}. Check the path.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if too_large or len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {size_text(max_bytes)}. Split it.")
    for magic, kind in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InputError(f"{path} is {kind}, not text. Save it as plain UTF-8 text.")
    # Joining files leaves a mark at the start of a line, and DOS tools a Ctrl-Z at the end.
    text = _decode(data, path).replace("\r\n", "\n").replace("\r", "\n")
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line} holds a zero byte. Save it as plain UTF-8 text.")
    return text


def _decode(data: bytes, path: Path) -> str:
    declared = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    head = data[:4096]
    if declared is None and head.count(0) > len(head) // 4:
        declared = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        return data.decode(declared or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    refusal = InputError(
        f"{path}, line {line} is not valid {(declared or 'utf-8').upper()}. Save the file as UTF-8."
    )
    # With valid UTF-8 elsewhere the file is damaged, and Windows-1252 would garble the rest.
    if declared is not None or not data.decode("utf-8", "ignore").isascii():
        raise refusal
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        raise refusal from None
    warnings.warn(
        f"{path}, line {line} is not UTF-8, so the file was read as Windows-1252. "
        "If it has another encoding, save it as UTF-8.",
        stacklevel=2,
    )
    return text
