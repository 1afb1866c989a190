"""A model's accuracy on tasks."""

from __future__ import annotations

import reprlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, get_args

from jaxinterp.errors import InputError
from jaxinterp.eval.expected import Expected, read_expected
from jaxinterp.eval.grading import Grader, Status, Verdict, check_options
from jaxinterp.eval.replies import Pick, Rule
from jaxinterp.eval.tasks import EVERY_TASK, Task
from jaxinterp.files.messages import is_conversation

# JAX, NumPy and xarray are imported where they are used, so that grading alone starts quickly.
if TYPE_CHECKING:
    import xarray as xr

    from jaxinterp.interventions.edits import Edit
    from jaxinterp.interventions.prompts import Prompts
    from jaxinterp.model.api import Model

# A base model answers at once and runs on. A chat model works up to its answer and stops.
TEXT_TOKENS, CHAT_TOKENS = 16, 512
_LOOKAHEAD = 4  # tokens, to see whether an answer that reaches max_tokens ends there


def evaluate(
    model: Model,
    tasks: Iterable[Task],
    *edits: Edit,
    max_tokens: int | None = None,
    stop: str | Sequence[str] | None = None,
    pick: Pick | None = None,
    tolerance: float = 0.0,
    grader: Callable[[str, Expected], Verdict | bool] | None = None,
) -> xr.Dataset:
    """Continue each prompt greedily, under the edits, and grade what the model wrote.

    Along `group`, which ends with "all", the result has `accuracy`, its 95% Wilson interval `low`
    and `high`, `n`, and a count of each status and rule, such as `n_wrong` and `n_box`. Along
    `prompt` it has `text`, `prompt_group`, `expected`, `output`, `answer`, `status`, `rule`,
    `correct` and `cut_off`. An output is cut off if `max_tokens` came before its answer had ended.

    `max_tokens` and `pick` are 16 and "first" for text, and 512 and "last" for messages.
    `grader(output, expected)` replaces the built-in grader, and returns a bool or a `Verdict`.
    """
    tasks = list(tasks)
    _check(tasks, pick, tolerance, grader)
    prompts = prompts_of(model, tasks)
    texts, is_chat = (prompts, False) if isinstance(prompts, list) else (prompts.items, True)
    pick = pick or ("last" if is_chat else "first")
    max_tokens = token_limit(model, prompts, max_tokens)

    def judge(row: int, output: str, cut_off: bool = False, finite: bool = True) -> Verdict:
        if not finite:
            return Verdict("not_finite")
        if grader is not None:
            return Verdict("cut_off") if cut_off else _as_verdict(grader(output, tasks[row].answer))
        built_in = Grader(read_expected(tasks[row].answer), pick, tolerance, texts[row])
        return built_in.verdict_when_cut_off(output) if cut_off else built_in.verdict(output)

    outputs = _generated(model, prompts, edits, max_tokens, stop)
    verdicts = [judge(row, *output) for row, output in enumerate(outputs)]
    # "46" may be all of the answer or the start of 460. It stands if more tokens change nothing.
    unsure = [i for i, v in enumerate(verdicts) if v.status == "cut_off" and (grader or v.answer)]
    if unsure and not is_chat and _room(model, prompts) >= max_tokens + _LOOKAHEAD:
        longer = _generated(model, prompts, edits, max_tokens + _LOOKAHEAD, stop)
        for row in unsure:
            verdict, (text, cut_off, finite) = judge(row, outputs[row][0]), longer[row]
            if verdict == judge(row, text, cut_off and pick == "last", finite):
                verdicts[row] = verdict
    if cut := count_verdicts(verdicts)["n_cut_off"]:
        warnings.warn(
            f"{cut} of {len(tasks)} outputs were cut off at max_tokens={max_tokens}, and are "
            "neither correct nor wrong. Raise max_tokens, or end each output with a `stop` string.",
            stacklevel=2,
        )
    return _tabulate(tasks, texts, [text for text, *_ in outputs], verdicts)


def _check(tasks: list[Task], pick: Pick | None, tolerance: float, grader: object) -> None:
    check_options("first" if pick is None else pick, tolerance)
    if grader is not None and not callable(grader):
        raise InputError(f"grader must be a function of (output, expected), not {grader!r}.")
    if grader is not None and (pick == "last" or tolerance):
        raise InputError(
            "pick and tolerance are options of the built-in grader, which grader= replaces. "
            "Pass them to ji.eval.grade inside your grader."
        )
    if not tasks:
        raise InputError("There are no tasks. Make some with arithmetic() or read_tasks().")
    for task in tasks:
        if not isinstance(task, Task) or not (
            isinstance(task.prompt, str) or is_conversation(task.prompt)
        ):
            raise InputError(f"{reprlib.repr(task)} is no task. Use Task(prompt_text, answer).")
        if grader is None:
            read_expected(task.answer)


def prompts_of(model: Model, tasks: Sequence[Task]) -> list[str] | Prompts:
    """What the model is given: the tasks' texts, or their messages through its chat template."""
    from jaxinterp.interventions.prompts import Prompts

    texts = [task.prompt for task in tasks if isinstance(task.prompt, str)]
    if 0 < len(texts) < len(tasks):
        raise InputError("The tasks mix text and lists of messages. Evaluate each kind apart.")
    return texts or Prompts.chat(model, [task.prompt for task in tasks])


def token_limit(model: Model, prompts: list[str] | Prompts, max_tokens: int | None) -> int:
    """`max_tokens`, or else its default for these prompts."""
    if max_tokens is not None:
        return max_tokens
    return TEXT_TOKENS if isinstance(prompts, list) else min(CHAT_TOKENS, _room(model, prompts))


def _room(model: Model, prompts: list[str] | Prompts) -> int:
    """How many tokens can be generated after the longest prompt."""
    from jaxinterp.interventions.prompts import as_prompts
    from jaxinterp.model.api import codec

    return model.spec.context - codec(model).batch(as_prompts(prompts)).width + 1


def _generated(
    model: Model,
    prompts: list[str] | Prompts,
    edits: Sequence[Edit],
    max_tokens: int,
    stop: str | Sequence[str] | None,
) -> list[tuple[str, bool, bool]]:
    """Each output, whether it reached `max_tokens` unended, and whether its logits were finite."""
    from jaxinterp.engine.continuations import GenerationOptions
    from jaxinterp.model.api import Model, continuations

    if not isinstance(model, Model):
        # Any object with `generate` can be evaluated, but it does not say why an output ended.
        outputs = model.generate(prompts, *edits, max_tokens=max_tokens, stop=stop)
        return [(str(output), False, True) for output in outputs]
    generated = continuations(model, prompts, edits, GenerationOptions(max_tokens, stop=stop))
    return [(str(one.output), one.cut_off, one.finite) for one in generated]


def _as_verdict(result: object) -> Verdict:
    import numpy as np

    if isinstance(result, bool | np.bool_):
        return Verdict("correct" if result else "wrong")
    if isinstance(result, Verdict) and result.status in get_args(Status):
        return result
    # Not its truth value, by which the word "wrong" would count as correct.
    raise InputError(
        f"The grader returned {reprlib.repr(result)}. Return True, False or a ji.eval.Verdict "
        f"whose status is one of {', '.join(get_args(Status))}."
    )


def count_verdicts(verdicts: Sequence[Verdict]) -> dict[str, float]:
    """The accuracy, its interval, and how many verdicts have each status and each rule."""
    from jaxinterp.eval.intervals import wilson

    counts = Counter(name for verdict in verdicts for name in (verdict.status, verdict.rule))
    accuracy, low, high = wilson(counts["correct"], len(verdicts))
    named = {f"n_{name}": counts[name] for name in (*get_args(Status), *get_args(Rule))}
    return {"accuracy": accuracy, "low": low, "high": high, "n": len(verdicts), **named}


def _tabulate(
    tasks: list[Task], prompts: list[str], outputs: list[str], verdicts: list[Verdict]
) -> xr.Dataset:
    import numpy as np
    import xarray as xr

    groups: dict[str, list[Verdict]] = {}
    for task, verdict in zip(tasks, verdicts, strict=True):
        groups.setdefault(str(task.group), []).append(verdict)
    groups.pop(EVERY_TASK, None)
    groups[EVERY_TASK] = verdicts
    counts = [count_verdicts(group) for group in groups.values()]
    result = xr.Dataset(
        {name: ("group", [group[name] for group in counts]) for name in counts[0]},
        {"group": np.array(list(groups), dtype=object), "prompt": np.arange(len(tasks))},
    )
    columns: dict[str, Sequence[object]] = {
        "text": prompts,
        "prompt_group": [task.group for task in tasks],
        "expected": [task.answer for task in tasks],
        "output": outputs,
        "answer": [verdict.answer or "" for verdict in verdicts],
        "status": [verdict.status for verdict in verdicts],
        "rule": [verdict.rule or "" for verdict in verdicts],
    }
    for name, column in columns.items():
        # Fixed-width strings would pad every row to the longest and drop trailing NULs.
        result[name] = ("prompt", np.array(list(map(str, column)), dtype=object))
    return result.assign(correct=result.status == "correct", cut_off=result.status == "cut_off")
