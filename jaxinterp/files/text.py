"""A file's text, in whichever encoding an editor or a spreadsheet saved it."""

import gzip
import math
import re
import unicodedata
import warnings
import zlib
from pathlib import Path

import charset_normalizer

from jaxinterp.errors import InputError, size_text

_RESAVE = "Save it as UTF-8 text. The name of a binary file must end in .gz, .parquet or .xlsx."
# Odd spaces, marks of direction and accents as separate characters. They come with pasted text,
# cannot be seen, and change the tokens.
_HIDDEN = re.compile(
    "[\u00a0\u00ad\u0300-\u036f\u2000-\u200b\u200e\u200f\u202a-\u202f\u2060\ufeff]"
)


def read_text(path: Path, *, max_bytes: int) -> str:
    """The text of a file, without a byte-order mark and with every line ending in `\\n`."""
    # By default the library favours whichever reading looks most like prose, and so takes UTF-8
    # that is dense in symbols for Windows-1252. Judging one byte, it asks only what decodes.
    decoded = charset_normalizer.from_bytes(
        read_bytes(path, max_bytes),
        cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if decoded is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. {_RESAVE}")
    text = str(decoded).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path}, line {line} holds a zero byte, as UTF-16 with no byte-order mark does. "
            f"{_RESAVE}"
        )
    if decoded.encoding == "cp1252":
        warnings.warn(
            f"{path} is not UTF-8, so it was read as Windows-1252. "
            "If it has another encoding, save it as UTF-8.",
            stacklevel=2,
        )
    # Joining files leaves a mark at the start of a line, and DOS tools a Ctrl-Z at the end.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a")


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """The content of a file, unpacked if its name ends in `.gz`."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise InputError(f"There is no file {path}. Check the path.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}). Fetch it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {size_text(max_bytes)}. Split it.")
    return data


def report_hidden(text: str, what: str) -> bool:
    """Warn if text for a model holds a character that cannot be seen, and say whether it does."""
    if hidden := _HIDDEN.search(text):
        warnings.warn(
            f"{what} holds a {unicodedata.name(hidden[0]).lower()} (U+{ord(hidden[0]):04X}). The "
            "model gets it as it is. If it came with pasted text, retype it wherever it occurs.",
            stacklevel=3,
        )
    return bool(hidden)
