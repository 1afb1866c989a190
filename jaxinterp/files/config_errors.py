"""Turn what pydantic finds wrong with settings into a sentence that says what to give.

A range is declared on its field, as in `steps: Annotated[int, Field(ge=1)]`. `read_config` checks
it for a TOML file, and `check_ranges` does so for a dataclass that is built in Python.
"""

import dataclasses
import functools
import re
import reprlib
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import pydantic

from jaxinterp.errors import InputError, suggest

_UNKNOWN_KEY = "unexpected_keyword_argument"
_WANTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "text in quotes",
    "path_type": "a path in quotes",
    "tuple_type": "a list",
    "dict_type": "a table",
    "dataclass_type": "a table",
}
# What to give in place of a value that is outside the range of its `Field`.
_RANGES = {
    "greater_than_equal": "{ge} or more",
    "greater_than": "more than {gt}",
    "less_than_equal": "{le} or less",
    "less_than": "less than {lt}",
    "too_short": "{min_length} or more entries",
    "too_long": "{max_length} or fewer entries",
    "string_too_short": "{min_length} or more characters",
    "string_too_long": "{max_length} or fewer characters",
}


def check_ranges(settings: Any) -> None:
    """Raise an InputError if a field of a dataclass is outside the range in its annotation."""
    for name, adapter in _range_adapters(settings.__class__).items():
        value = getattr(settings, name)
        value = value.item() if getattr(value, "shape", None) == () else value
        try:
            adapter.validate_python({name: value}, strict=True)
        except pydantic.ValidationError as error:
            raise InputError(explain(error, {name: value}, type(settings))) from None


@functools.cache
def _range_adapters(cls: type) -> dict[str, pydantic.TypeAdapter[Any]]:
    """Build a validator of `{name: value}` for each field of `cls` that declares a range."""
    return {
        name: pydantic.TypeAdapter(dict[str, hint])  # type: ignore[valid-type]
        for name, hint in get_type_hints(cls, include_extras=True).items()
        if any(get_origin(part) is Annotated for part in (hint, *get_args(hint)))
    }


def explain(failure: pydantic.ValidationError, table: dict[str, Any], cls: type) -> str:
    """Word the most telling error. A union gives one per type, and most of those miss the point."""
    errors = [(_keys(error, table), error) for error in failure.errors()]
    keys, error = min(
        errors, key=lambda e: (e[1]["type"] != _UNKNOWN_KEY, -len(e[0]), e[1]["type"] in _WANTED)
    )
    key = "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in keys).removeprefix(".")
    kind, given = error["type"], reprlib.repr(error["input"])
    if kind == _UNKNOWN_KEY:
        return f"Unknown key {key!r}. {suggest(keys[-1].lower(), _fields(cls, keys[:-1]))}"
    if kind == "missing":
        return f"The key {key!r} is missing. Add it."
    if kind == "value_error":  # from a dataclass's own __post_init__
        return str(error["ctx"]["error"])
    if kind == "literal_error":
        choices = re.findall("'(.*?)'", error["ctx"]["expected"])
        return f"{key} cannot be {given}. {suggest(error['input'], choices)}"
    if kind in _RANGES:
        # The bounds of a float field come as floats: 1.0 where the annotation says 1.
        bounds = {name: str(bound).removesuffix(".0") for name, bound in error["ctx"].items()}
        return f"{key} is {given}. Give {_RANGES[kind].format(**bounds)}."
    if kind in _WANTED:
        wanted = dict.fromkeys(_WANTED[e["type"]] for at, e in errors if at == keys)
        return f"{key} must be {' or '.join(wanted)}, not {given}."
    return f"{key} cannot be {given}. {error['msg']}."


def _keys(error: Any, value: Any) -> list[Any]:
    """List the keys and indices that lead to an error, without pydantic's names for types."""
    keys, path = [], error["loc"]
    for part in path[1:] if path[0] == 0 else path:  # `read_config` wraps its table in a tuple
        if isinstance(part, int) or (isinstance(value, dict) and part in value):
            keys.append(part)
            value = dict(enumerate(value)).get(part) if isinstance(part, int) else value[part]
    if error["type"] == "missing" and isinstance(error["loc"][-1], str):
        keys.append(error["loc"][-1])
    return keys


def _fields(hint: Any, keys: list[Any]) -> list[str]:
    """List the keys that the table at `keys` may have."""
    if not dataclasses.is_dataclass(hint):
        return [name for inner in get_args(hint) for name in _fields(inner, keys)]
    hints, names = get_type_hints(hint), [key for key in keys if isinstance(key, str)]
    return _fields(hints.get(names[0]), names[1:]) if names else list(hints)
