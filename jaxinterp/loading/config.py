"""A model's config.json, read with type checks."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxinterp.errors import InputError


def read_json(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, json detects UTF-16 and a byte-order mark.
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not readable JSON: {error}. Mend it or get it again."
        ) from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def published_dtype(config: Mapping[str, Any]) -> str | None:
    """The type that a config gives for its weights, as mixed precision would hold them."""
    name = config.get("dtype") or config.get("torch_dtype")
    if name == "float64":
        return "float32"
    return name if name in ("float32", "bfloat16", "float16") else None


class Config:
    """A key that is absent or null takes the default, and is required if there is none."""

    def __init__(self, values: Mapping[str, Any], label: str = "The model's config") -> None:
        self.label = label
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()

    def with_defaults(self, **defaults: object) -> "Config":
        """With values for the keys that are absent. One that is null stays so."""
        return Config({**defaults, **self.values, **dict.fromkeys(self.nulls)}, self.label)

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        wanted = f"a whole number, {least} or more"
        return self._get(key, default, wanted, lambda value: type(value) is int and value >= least)

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, "a number, 0 or more", _is_number))

    def positive(self, key: str, default: float | None = None) -> float:
        if (value := self.number(key, default)) == 0:
            raise self.wrong(key, "above 0")
        return value

    def limit(self, key: str) -> float | None:
        """Read a cap or a clip, which is None if the config sets none."""
        return self.positive(key) if key in self.values else None

    def flag(self, key: str, default: bool) -> bool:
        return self._get(key, default, "true or false", lambda value: isinstance(value, bool))

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, "a string", lambda value: isinstance(value, str))

    def table(self, key: str) -> dict[str, Any]:
        return self._get(key, {}, "an object", lambda value: isinstance(value, dict))

    def list_of(self, key: str, kind: type, wanted: str) -> list[Any]:
        """Read a list whose items are all of the type `kind`. `wanted` describes such a list."""
        items = self._get(key, [], wanted, lambda value: isinstance(value, list))
        if any(type(item) is not kind for item in items):
            raise self.wrong(key, wanted)
        return items

    def token_ids(self, key: str) -> tuple[int, ...]:
        if type(self.values.get(key)) is int:
            return (self.values[key],)
        return tuple(self.list_of(key, int, "a token id or a list of them"))

    def wrong(self, key: str, wanted: str) -> InputError:
        value = self.values.get(key)
        return InputError(f"{self.label} has {key} = {value!r}, which must be {wanted}.")

    def _get(self, key: str, default: object, wanted: str, is_valid: Callable[[Any], bool]) -> Any:
        if (value := self.values.get(key, default)) is None:
            raise InputError(f"{self.label} lacks {key!r}. Add it to that file.")
        if not is_valid(value):
            raise self.wrong(key, wanted)
        return value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf
