"""Prompts with their expected answers, generated or read from a file."""

import itertools
import random
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxinterp.errors import InputError, suggest
from jaxinterp.eval.expected import Expected, read_expected
from jaxinterp.eval.operations import OPERATIONS
from jaxinterp.files.messages import Messages, as_messages, is_conversation
from jaxinterp.files.numbers import with_decimal_points
from jaxinterp.files.tables import Row, read_rows
from jaxinterp.files.text import report_hidden

EVERY_TASK = "all"
_FIELDS = ("{op1}", "{operator}", "{op2}")
_MAX_PAIRS = 1_100_000


@dataclass(frozen=True)
class Task:
    """A prompt, the answer that should follow it, and the group that it is counted in.

    The prompt is text, or a list of {"role", "content"} messages for the model's chat template.
    """

    prompt: str | Messages
    answer: Expected
    group: str = EVERY_TASK


def arithmetic(
    operators: Sequence[str] = "+-*/",
    *,
    count: int | None = 100,
    min_operand: int = 0,
    max_operand: int = 99,
    max_result: int | None = None,
    template: str = "{op1}{operator}{op2}=",
    seed: int = 0,
) -> list[Task]:
    """`count` different problems per operator, or all of them with None, grouped by operator.

    Division rounds down. No result is negative or above `max_result`.
    """
    for symbol in operators:
        if symbol not in OPERATIONS:
            raise InputError(f"There is no operator {symbol!r}. {suggest(symbol, OPERATIONS)}")
    if not operators or (count is not None and count < 1):
        raise InputError(f"operators={operators!r} and count={count} give no task. Ask for some.")
    if not 0 <= min_operand <= max_operand:
        raise InputError(f"min_operand must be from 0 to {max_operand}, not {min_operand}.")
    if "{op1}" not in template or "{op2}" not in template:
        raise InputError(f"The template {template!r} needs the fields {{op1}} and {{op2}}.")
    for field in re.findall(r"\{op\w*\}", template):
        if field not in _FIELDS:
            raise InputError(f"The template has no field {field}. {suggest(field, _FIELDS)}")
    if len(set(operators)) > 1 and "{operator}" not in template:
        raise InputError(f"With several operators the template {template!r} needs {{operator}}.")
    report_hidden(template, "The template")
    tasks = []
    for symbol in dict.fromkeys(operators):
        rng = random.Random(f"{seed}{symbol}")
        for a, b in _choose(symbol, min_operand, max_operand, max_result, count, rng):
            # Not str.format, since worked examples may hold braces of their own.
            prompt = template.replace("{op1}", str(a)).replace("{op2}", str(b))
            answer = str(OPERATIONS[symbol](a, b))
            tasks.append(Task(prompt.replace("{operator}", symbol), answer, symbol))
    return tasks


def _choose(
    symbol: str, low: int, high: int, max_result: int | None, count: int | None, rng: random.Random
) -> list[tuple[int, int]]:
    def allowed(pair: tuple[int, int]) -> bool:
        if symbol == "/" and pair[1] == 0:
            return False
        result = OPERATIONS[symbol](*pair)
        return result >= 0 and (max_result is None or result <= max_result)

    def draws() -> Iterator[tuple[int, int]]:
        seen = set()
        for _ in range(_MAX_PAIRS):
            pair = rng.randint(low, high), rng.randint(low, high)
            if pair not in seen and allowed(pair):
                seen.add(pair)
                yield pair

    if (high - low + 1) ** 2 <= _MAX_PAIRS:
        operands = range(low, high + 1)
        pairs = list(filter(allowed, itertools.product(operands, operands)))
    elif count is None or count > _MAX_PAIRS // 2:
        raise InputError(
            f"Operands from {low} to {high} give too many problems to list. "
            f"Set a count of at most {_MAX_PAIRS // 2:,}."
        )
    else:
        pairs = list(itertools.islice(draws(), count))
    if len(pairs) < (1 if count is None else count):
        raise InputError(
            f"Only {len(pairs)} problems were found for {symbol} with operands from {low} to "
            f"{high} and max_result={max_result}. Lower count or widen the ranges."
        )
    return pairs if count is None else sorted(rng.sample(pairs, count))


def read_tasks(
    path: str | Path, *, template: str = "{prompt}", columns: Mapping[str, str] | None = None
) -> list[Task]:
    """Tasks from a CSV, TSV, JSON, Parquet or xlsx file of prompt, answer and perhaps group.

    `template` puts each prompt in a setting, such as `"Q: {prompt}\\nA:"`. `columns` gives
    the file's own headers, such as `{"prompt": "question"}`. In JSON and Parquet a prompt may be
    a list of messages.
    """
    if "{prompt}" not in template:
        raise InputError(f"The template {template!r} needs the field {{prompt}}.")
    report_hidden(template, "The template")
    rows = read_rows(path, ("prompt", "answer"), "group".__eq__, columns, "prompt".__ne__)
    tasks: list[Task] = []
    spellings: dict[str, str] = {}
    for row, answer in zip(rows, with_decimal_points(rows, "answer"), strict=True):
        if is_conversation(row.cell("prompt")) != is_conversation(rows[0].cell("prompt")):
            raise row.error("prompt mixes text and messages with the first prompt. Use one kind.")
        prompt = _prompt(row, template)
        try:
            read_expected(answer)
        except InputError as error:
            raise row.error(str(error)) from None
        tasks.append(Task(prompt, answer, _group(row, spellings)))
    return tasks


def _prompt(row: Row, template: str) -> str | Messages:
    if is_conversation(row.cell("prompt")):
        if template != "{prompt}":
            raise row.error(
                f"prompt is a list of messages, which the template {template!r} cannot hold. "
                "Leave the template out, and write its words into the messages."
            )
        return as_messages(row.cell("prompt"), "prompt")
    if row.text("prompt").strip(" :").lower() in ("total", "totals", "grand total"):
        raise row.error("This looks like a spreadsheet's total, not a task. Delete the row.")
    return template.replace("{prompt}", row.text("prompt"))


def _group(row: Row, spellings: dict[str, str]) -> str:
    """A row's group. `spellings` gathers the groups so far, since a typo would split one in two."""
    name = row.text("group") if "group" in row.cells else ""
    name = unicodedata.normalize("NFC", " ".join(name.split())) or EVERY_TASK
    first = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
    if first != name:
        raise row.error(f"The group {name!r} is nearly {first!r}. Spell them alike, or rename one.")
    return name
