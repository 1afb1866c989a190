"""TOML configs, read into frozen dataclasses whose annotations are the schema."""

import dataclasses
import math
import re
import reprlib
import tomllib
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from jaxinterp import bundled
from jaxinterp.errors import InputError, suggest
from jaxinterp.files.text import read_text

FORMAT_VERSION = 1
MAX_BYTES = 1_000_000
MAX_DEPTH = 32

Config = TypeVar("Config")

# tomllib takes time and memory quadratic in the parts of a dotted key, so look before parsing.
_DEEP_KEY = re.compile(
    rf"""(?<![\w-])(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}"""
)
_SCALARS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text in quotes",
    Path: "a path in quotes",
}


def find_config(name: str | Path, kind: str | None = None) -> Path:
    """The file at `name`, or else the bundled `configs/<kind>/<name>.toml`."""
    path = Path(name).expanduser()
    if kind is None or (path.exists() and not path.is_dir()):
        return path
    ready = {file.stem: file for file in sorted((bundled.folder("configs") / kind).glob("*.toml"))}
    if str(name) in ready:
        return ready[str(name)]
    raise InputError(
        f"{str(name)!r} is neither a file nor a bundled {kind} config. {suggest(name, ready)}"
    )


def read_toml(path: Path) -> dict[str, Any]:
    """A TOML file's top table."""
    text = read_text(path, max_bytes=MAX_BYTES)
    too_deep = InputError(f"{path} nests more than {MAX_DEPTH} levels deep. Flatten it.")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_hint(text, str(error))}") from None
    if nests_deeper(table, MAX_DEPTH):
        raise too_deep
    return table


def nests_deeper(value: object, limit: int) -> bool:
    """Whether lists and dicts nest more than `limit` levels deep."""
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return limit == 0 or any(nests_deeper(child, limit - 1) for child in children)


def _hint(text: str, message: str) -> str:
    found = re.search(r"at line (\d+)", message)
    line = text.split("\n")[int(found[1]) - 1] if found else ""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return " Use straight quotes, not curly ones."
    if "\u00a0" in line:
        return " The line holds a no-break space: type a plain one."
    if "\\" in line:
        return " Put text with backslashes in single quotes."
    if message.startswith("Invalid value"):
        return " Text needs quotes, and true and false are lower case."
    return ""


def read_config(
    name: str | Path,
    cls: type[Config],
    overrides: Mapping[str, Any] | None = None,
    *,
    kind: str | None = None,
) -> Config:
    """Read a config, or with `kind` a bundled one, into the dataclass `cls`.

    Fields may be bool, int, float, str, Path, Literal, a dataclass, or unions, tuples, lists and
    dicts of those. A Path is relative to the config's folder. `overrides` replaces keys, dotted
    for nested ones; a value of None is a flag that was not given and replaces nothing.
    """
    path = find_config(name, kind)
    table = read_toml(path)
    version = table.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version!r}, and this jaxinterp reads {FORMAT_VERSION}. "
            "Upgrade jaxinterp."
        )
    try:
        for key, value in (overrides or {}).items():
            if value is not None:
                _override(table, key, value)
        return _convert(table, cls, "", path.resolve().parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _override(table: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        table = table.setdefault(parent, {})
        if not isinstance(table, dict):
            raise InputError(f"{parent} must be a table, not {reprlib.repr(table)}.")
    table[last] = value.resolve() if isinstance(value, Path) else value


def _options(hint: Any) -> list[Any]:
    union = get_origin(hint) in (Union, types.UnionType)
    return [arm for arm in get_args(hint) if arm is not type(None)] if union else [hint]


def _shape(hint: Any) -> tuple[tuple[type, ...], str]:
    """The Python types that TOML may give for an annotation, and how to ask for them."""
    origin = get_origin(hint) or hint
    if origin is Literal:
        choices = get_args(hint)
        return tuple(map(type, choices)), "one of " + ", ".join(map(repr, choices))
    if dataclasses.is_dataclass(hint) or origin in (dict, Mapping):
        return (dict,), "a table"
    if origin in (tuple, list, Sequence):
        return (list, tuple), "a list"
    return {float: (int, float), Path: (str, Path)}.get(hint, (hint,)), _SCALARS[hint]


def _convert(value: Any, hint: Any, key: str, folder: Path) -> Any:
    if hint is Any:
        return value
    refusals = []
    for option in _options(hint):
        kinds = _shape(option)[0]
        # To Python a bool is an int.
        if isinstance(value, kinds) and (bool in kinds or not isinstance(value, bool)):
            try:
                return _build(value, option, key, folder)
            except InputError as error:
                refusals.append(error)
    if refusals:
        raise refusals[0]
    wanted = " or ".join(dict.fromkeys(_shape(option)[1] for option in _options(hint)))
    raise InputError(f"{key} must be {wanted}, not {reprlib.repr(value)}.")


def _build(value: Any, hint: Any, key: str, folder: Path) -> Any:
    origin, args = get_origin(hint) or hint, get_args(hint)
    if dataclasses.is_dataclass(hint):
        return _build_dataclass(value, hint, f"{key}." if key else "", folder)
    if origin is Literal and value not in args:
        raise InputError(f"{key} cannot be {reprlib.repr(value)}. {suggest(value, map(str, args))}")
    if origin in (dict, Mapping):
        inner = args[1] if args else Any
        return {k: _convert(v, inner, f"{key}.{k}", folder) for k, v in value.items()}
    if origin in (tuple, list, Sequence):
        fixed = origin is tuple and args and args[-1] is not Ellipsis
        hints = args if fixed else [args[0] if args else Any] * len(value)
        if len(hints) != len(value):
            raise InputError(f"{key} must have {len(hints)} entries, not {len(value)}.")
        items = [_convert(v, hints[i], f"{key}[{i}]", folder) for i, v in enumerate(value)]
        return items if origin is list else tuple(items)
    if hint in (int, float) and isinstance(value, int) and abs(value) >= 2**63:
        raise InputError(f"{key} is {reprlib.repr(value)}, which does not fit in 64 bits.")
    if hint is float and not math.isfinite(value):
        raise InputError(f"{key} must be a finite number, not {value}.")
    if hint is Path:
        return _resolve(str(value), key, folder)
    return float(value) if hint is float else value


def _resolve(text: str, key: str, folder: Path) -> Path:
    if not text or not text.isprintable():
        raise InputError(
            f"{key} is {text!r}, which is no path. Put a path with backslashes in single quotes."
        )
    # A config written on Windows should work on the cluster.
    path = Path(text.replace("\\", "/"))
    return folder / (path.expanduser() if text.startswith("~/") else path)


def _build_dataclass(table: dict[str, Any], cls: Any, prefix: str, folder: Path) -> Any:
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    hints = get_type_hints(cls)
    for key in table:
        if key not in fields:
            raise InputError(f"Unknown key {prefix + key!r}. {suggest(key.lower(), fields)}")
    for key, field in fields.items():
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and key not in table:
            raise InputError(f"The key {prefix + key!r} is missing. Add it.")
    return cls(**{k: _convert(v, hints[k], prefix + k, folder) for k, v in table.items()})
