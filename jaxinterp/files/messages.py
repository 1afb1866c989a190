"""A conversation, as chat templates take it: a list of messages with a role and a content."""

import reprlib
from collections.abc import Mapping
from typing import Any

from jaxinterp.errors import InputError

Messages = list[dict[str, Any]]

_EXAMPLE = '{"role": "user", "content": "Hello"}'


def as_messages(value: object, what: str) -> Messages:
    """A checked copy. Other keys, such as a tool's `name`, are left for the template."""
    if not isinstance(value, list | tuple) or not value:
        raise InputError(
            f"{what} is {reprlib.repr(value)}. Give a list of messages, such as [{_EXAMPLE}]."
        )
    messages = [_with_parts_joined(message) for message in value]
    for number, message in enumerate(messages):
        for key in ("role", "content"):
            if not isinstance(message, Mapping) or not isinstance(message.get(key), str):
                raise InputError(
                    f"{what} has no text for {key!r} in message {number}, which is "
                    f"{reprlib.repr(message)}. Write each message like {_EXAMPLE}."
                )
    return [dict(message) for message in messages]


def _with_parts_joined(message: Any) -> Any:
    """A message whose content is a list of {"type": "text", "text": ...} parts, as one text."""
    parts = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(parts, list):
        return message
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        return message
    return {**message, "content": "".join(texts)}


def is_conversation(value: object) -> bool:
    """Whether it is meant as a list of messages, rather than as text or token ids."""
    return isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value)
