"""Reading and writing a JSON file that names its format and version."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from jaxinterp.errors import InputError
from jaxinterp.files.owned import save_over_own

T = TypeVar("T")


def save(path: str | Path, text: str, kind: str, version: int, *formats: str) -> None:
    """Write the JSON. Only an earlier file of this version and one of these formats is replaced."""
    names = "|".join(map(re.escape, formats))
    save_over_own(
        path, text, rf'\s*\{{\s*"format":\s*"({names})",\s*"version":\s*{version}\b', kind
    )


def load(
    path: str | Path,
    build: Callable[[Any], T],
    kind: str,
    name: str,
    version: int,
    *others: str,
    noun: str,
) -> T:
    """`build(fields)` for a file of the format `name` or `others`, which `kind` saves."""
    try:
        fields = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). Save the {noun} again.") from None
    if not isinstance(fields, dict) or fields.get("format") not in (name, *others):
        raise InputError(
            f"{path} is not a {noun} of this kind. Give a file that {kind}.save wrote."
        )
    if fields.get("version") != version:
        raise InputError(
            f"{path} has format version {fields.get('version')!r}, and this jaxinterp reads "
            f"version {version}. Upgrade jaxinterp."
        )
    try:
        return build(fields)
    except KeyError as error:
        raise InputError(f"{path} lacks the key {error}. Save the {noun} again.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
