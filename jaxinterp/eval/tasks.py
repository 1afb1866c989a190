"""Prompts with their expected answers, generated or read from a file."""

from __future__ import annotations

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
    """One prompt with its expected answer, for `ji.eval.evaluate` and `ji.eval.resample`.

    This class differs from `ji.tasks.Task`, which is a whole set of base prompts, source prompts
    and a metric for patching experiments. A `ji.eval.Task` is a single question, which is graded by
    the text that the model generates.

    Args:
        prompt: A text, or a list of messages such as `{"role": "user", "content": "Hi"}`, which go
            through the model's chat template.
        answer: The expected answer, as `ji.eval.grade` takes it.
        group: The name under which the task's accuracy is reported.

    Example:
        >>> ji.eval.Task("12+34=", "46", group="sums")
        Task(prompt='12+34=', answer='46', group='sums')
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
    """Make distinct arithmetic problems with two operands, grouped by operator.

    Division rounds down, and no result is negative.

    Args:
        operators: Any of `+`, `-`, `*` and `/`, as a string or a list.
        count: The number of problems for each operator. None gives all possible problems.
        min_operand: The smallest operand.
        max_operand: The largest operand.
        max_result: The largest result. By default there is no limit.
        template: The text of a prompt, with the fields `{op1}`, `{operator}` and `{op2}`.
        seed: The seed that chooses the problems.

    Returns:
        A list of `ji.eval.Task`, each with its operator as its group.

    Raises:
        InputError: If the ranges hold fewer than `count` problems.

    Example:
        >>> tasks = ji.eval.arithmetic("-", count=None, min_operand=1, max_operand=2)
        >>> [(task.prompt, task.answer) for task in tasks]
        [('1-1=', '0'), ('2-1=', '1'), ('2-2=', '0')]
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
    r"""Read one task from each row of a CSV, TSV, JSON, JSON Lines, Parquet or xlsx file.

    The file needs the columns `prompt` and `answer`, and may have a column `group`.

    Args:
        path: The file to read.
        template: Text to put around each prompt, such as ``"Q: {prompt}\nA:"``.
        columns: The file's headers, if they are other names, such as `{"prompt": "question"}`.

    Returns:
        A list of `ji.eval.Task`, in the order of the rows.

    Raises:
        InputError: If a row has an answer that `ji.eval.grade` cannot read. The message names the
            row.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("sums.csv").write_text("question,answer\n12+34,46\n")
        >>> ji.eval.read_tasks("sums.csv", template="{prompt}=", columns={"prompt": "question"})
        [Task(prompt='12+34=', answer='46', group='all')]

    Notes:
        - In JSON and Parquet, a prompt may be a list of messages, as in
          `{"prompt": [{"role": "user", "content": "What is 12 + 34?"}], "answer": "46"}`. Such
          prompts take no `template`, and cannot share a file with text prompts.
        - In a file with semicolons, one clear decimal comma, such as `0,5`, makes the comma the
          decimal mark of every answer.
        - A number in a CSV or TSV file is refused if it could be read in two ways. Examples are
          `2,5`, or `1.250` in a file with semicolons.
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
