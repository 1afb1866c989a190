"""Conversations as text, by the template that comes with a model's tokenizer."""

import datetime
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from jaxinterp.errors import InputError, suggest
from jaxinterp.files.messages import Messages, as_messages, is_conversation

_ROLES = ("system", "user", "assistant", "tool")
# What a template that writes the date takes for today. Llama 3's templates fall back on this day.
_FIXED_DATE = datetime.datetime(2024, 7, 26)


def chat_texts(
    tokenizer: Any, conversations: Any, model_name: str, options: Mapping[str, Any]
) -> list[str]:
    """Each conversation, or the one, as text that the assistant's reply goes on from.

    The text holds every special token that it needs, so it is to be tokenized with `bos=False`.
    """
    if not getattr(tokenizer, "chat_template", None):
        lacking = "tokenizer" if tokenizer is None else "chat template"
        raise InputError(
            f"{model_name or 'This model'} has no {lacking}, so it cannot take messages. Load a "
            "chat model, whose name often ends in Instruct, or give plain prompts."
        )
    for option in options:
        if not re.search(rf"\b{re.escape(option)}\b", str(tokenizer.chat_template)):
            raise InputError(f"The model's chat template has no option {option!r}. Leave it out.")
    conversations = conversations.tolist() if hasattr(conversations, "tolist") else conversations
    if is_conversation(conversations):
        conversations = [conversations]
    if not isinstance(conversations, list | tuple) or not conversations:
        raise InputError(
            f"The conversations are {reprlib.repr(conversations)}. Give a list of messages, such "
            'as [{"role": "user", "content": "Hello"}], or a list of such lists.'
        )
    return [
        _rendered(tokenizer, as_messages(messages, f"Conversation {row}"), row, options)
        for row, messages in enumerate(conversations)
    ]


def _rendered(tokenizer: Any, messages: Messages, row: int, options: Mapping[str, Any]) -> str:
    for role in (message["role"] for message in messages):
        # Many templates skip a message whose role they do not know, without a word.
        in_template = (quote + role + quote in str(tokenizer.chat_template) for quote in "'\"")
        if role not in _ROLES and not any(in_template):
            raise InputError(
                f"Conversation {row} has the role {role!r:.80}, which the model's chat template "
                f"does not know. {suggest(role.lower(), _ROLES)}"
            )
    # A template may trim or quote a message, so its presence is seen from a mark at its end.
    marks = {n: f"@message{n}@" for n, message in enumerate(messages) if message["content"].strip()}
    marked = [m | {"content": m["content"] + marks.get(n, "")} for n, m in enumerate(messages)]
    text, marked_text = (_apply_template(tokenizer, m, row, options) for m in (messages, marked))
    for number, mark in marks.items():
        if mark not in marked_text:
            raise InputError(
                f"The model's chat template drops message {number} of conversation {row}, whose "
                f"role is {messages[number]['role']!r}. Put its text in a message of the user."
            )
    bos = tokenizer.bos_token
    while bos and text.startswith(2 * bos):
        text = text.removeprefix(bos)
    return text


def _apply_template(
    tokenizer: Any, messages: Messages, row: int, options: Mapping[str, Any]
) -> str:
    begun = messages[-1]["role"] == "assistant"
    settings = {"add_generation_prompt": not begun, "continue_final_message": begun}
    template = _with_fixed_date(tokenizer.get_chat_template(tools=options.get("tools")))
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, chat_template=template, **{**settings, **options}
        )
    except Exception as error:  # a template is a program, and may raise anything
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"The model's chat template refuses conversation {row} ({cause}). Check the roles "
            "and their order: some models take no system message."
        ) from None


def _with_fixed_date(template: str) -> str:
    """A template whose calls for today's date give one day, so that every run has the same text.

    The calls are rewritten because transformers passes a template only data, never a function.
    """
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    template = re.sub(call, lambda match: repr(_FIXED_DATE.strftime(match[2])), template)
    if "strftime_now(" in template:
        raise InputError(
            "The model's chat template writes today's date in a way that cannot be fixed. Give "
            "the texts that model.tokenizer.apply_chat_template writes, as plain prompts."
        )
    return template
