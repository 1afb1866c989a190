"""A model's accuracy on tasks."""

from __future__ import annotations

import math
import reprlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, cycle
from typing import TYPE_CHECKING, get_args

from jaxinterp.errors import InputError
from jaxinterp.eval.expected import Expected
from jaxinterp.eval.grading import Status, Verdict
from jaxinterp.eval.judging import LOOKAHEAD, Judge, Reply
from jaxinterp.eval.replies import Pick, Rule
from jaxinterp.eval.tasks import EVERY_TASK, Task
from jaxinterp.files.messages import is_conversation

# JAX, NumPy and xarray are imported where they are used, so that grading alone starts quickly.
if TYPE_CHECKING:
    import xarray as xr

    from jaxinterp.engine.continuations import GenerationOptions
    from jaxinterp.interventions.edits import Edit
    from jaxinterp.interventions.prompts import Prompts
    from jaxinterp.model.api import Model

# A base model answers at once and runs on. A chat model works up to its answer and stops.
TEXT_TOKENS, CHAT_TOKENS = 16, 512


def evaluate(
    model: Model,
    tasks: Iterable[Task],
    *edits: Edit,
    max_tokens: int | None = None,
    stop: str | Sequence[str] | None = None,
    pick: Pick | None = None,
    tolerance: float = 0.0,
    grader: Callable[[str, Expected], Verdict | bool] | None = None,
    samples: int = 1,
    temperature: float = 0.0,
    seed: int = 0,
) -> xr.Dataset:
    """Continue each prompt under the edits, greedily by default, and grade what the model wrote.

    Along `group`, which ends with "all", the result has `accuracy`, its 95% Wilson interval `low`
    and `high`, `n`, and a count of each status and rule, such as `n_wrong` and `n_box`. Along
    `prompt` it has `text`, `prompt_group`, `expected`, `output`, `answer`, `status`, `rule`,
    `correct` and `cut_off`. An output is cut off if `max_tokens` came before its answer had ended.

    `max_tokens` and `pick` are 16 and "first" for text, and 512 and "last" for messages.
    `grader(output, expected)` replaces the built-in grader, and returns a bool or a `Verdict`.

    With several `samples`, drawn at a `temperature`, each output and its verdict also lie along
    `sample`. The counts are then of outputs. The interval counts prompts, since the samples of
    one prompt are no independent evidence about others.
    """
    from jaxinterp.engine.continuations import GenerationOptions

    tasks = list(tasks)
    check_tasks(tasks)
    prompts = prompts_of(model, tasks)
    texts, is_chat = (prompts, False) if isinstance(prompts, list) else (prompts.items, True)
    judge = Judge(texts, [task.answer for task in tasks], is_chat, pick, tolerance, grader)
    options = GenerationOptions(token_limit(model, prompts, max_tokens), temperature, seed, stop)
    options.check_samples(samples)
    by_sample = [
        _graded(model, prompts, edits, replace(options, sample=number), judge)
        for number in range(samples)
    ]
    result = _tabulate(tasks, texts, by_sample)
    if cut := int(result["cut_off"].sum()):
        warnings.warn(
            f"{cut} of {len(tasks) * samples} outputs were cut off at max_tokens="
            f"{options.max_tokens}, and are neither correct nor wrong. Raise max_tokens, or end "
            "each output with a `stop` string.",
            stacklevel=2,
        )
    return result if samples > 1 else result.isel(sample=0, drop=True)


def _graded(
    model: Model,
    prompts: list[str] | Prompts,
    edits: Sequence[Edit],
    options: GenerationOptions,
    judge: Judge,
) -> list[tuple[str, Verdict]]:
    outputs = _generated(model, prompts, edits, options)
    verdicts = [judge.verdict(row, *output) for row, output in enumerate(outputs)]
    unsure = [row for row, verdict in enumerate(verdicts) if judge.needs_lookahead(verdict)]
    if unsure and _room(model, prompts) >= (more := options.max_tokens + LOOKAHEAD):
        longer = _generated(model, prompts, edits, replace(options, max_tokens=more))
        for row in unsure:
            verdicts[row] = judge.settled(row, outputs[row][0], verdicts[row], longer[row])
    return [(text, verdict) for (text, *_), verdict in zip(outputs, verdicts, strict=True)]


def check_tasks(tasks: list[Task]) -> None:
    if not tasks:
        raise InputError("There are no tasks. Make some with arithmetic() or read_tasks().")
    for task in tasks:
        if not isinstance(task, Task) or not (
            isinstance(task.prompt, str) or is_conversation(task.prompt)
        ):
            raise InputError(f"{reprlib.repr(task)} is no task. Use Task(prompt_text, answer).")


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
    model: Model, prompts: list[str] | Prompts, edits: Sequence[Edit], options: GenerationOptions
) -> list[Reply]:
    from jaxinterp.model.api import Model, continuations

    if not isinstance(model, Model):
        if options.temperature:
            raise InputError("Only a model from ji.load or ji.wrap can be sampled here.")
        # Any object with `generate` can be evaluated, but it does not say why an output ended.
        outputs = model.generate(prompts, *edits, max_tokens=options.max_tokens, stop=options.stop)
        return [(str(output), False, True) for output in outputs]
    generated = continuations(model, prompts, edits, options)
    return [(str(one.output), one.cut_off, one.finite) for one in generated]


def count_verdicts(verdicts: Sequence[Verdict], samples: int = 1) -> dict[str, float]:
    """The accuracy, its interval, and how many verdicts have each status and each rule."""
    from jaxinterp.eval.intervals import wilson

    counts = Counter(name for verdict in verdicts for name in (verdict.status, verdict.rule))
    accuracy, prompts = wilson(counts["correct"], len(verdicts))[0], len(verdicts) // samples
    low = wilson(math.floor(counts["correct"] / samples), prompts)[1]
    high = wilson(math.ceil(counts["correct"] / samples), prompts)[2]
    named = {f"n_{name}": counts[name] for name in (*get_args(Status), *get_args(Rule))}
    return {"accuracy": accuracy, "low": low, "high": high, "n": len(verdicts), **named}


def _tabulate(
    tasks: list[Task], prompts: list[str], by_sample: list[list[tuple[str, Verdict]]]
) -> xr.Dataset:
    import numpy as np
    import xarray as xr

    def as_text(column: Iterable[object]) -> np.ndarray:
        # Fixed-width strings would pad every row to the longest and drop trailing NULs.
        return np.array(list(map(str, column)), dtype=object)

    outputs, verdicts = zip(*chain(*by_sample), strict=True)
    groups: dict[str, list[Verdict]] = {}
    for task, verdict in zip(cycle(tasks), verdicts):
        groups.setdefault(str(task.group), []).append(verdict)
    groups.pop(EVERY_TASK, None)
    groups[EVERY_TASK] = list(verdicts)
    counts = [count_verdicts(group, len(by_sample)) for group in groups.values()]
    result = xr.Dataset(
        {name: ("group", [group[name] for group in counts]) for name in counts[0]},
        {"group": np.array(list(groups), dtype=object), "prompt": np.arange(len(tasks))},
    )
    result["text"] = "prompt", as_text(prompts)
    result["prompt_group"] = "prompt", as_text(task.group for task in tasks)
    result["expected"] = "prompt", as_text(task.answer for task in tasks)
    columns = {
        "output": outputs,
        "answer": [verdict.answer or "" for verdict in verdicts],
        "status": [verdict.status for verdict in verdicts],
        "rule": [verdict.rule or "" for verdict in verdicts],
    }
    for name, column in columns.items():
        result[name] = ("prompt", "sample"), as_text(column).reshape(-1, len(tasks)).T
    return result.assign(correct=result.status == "correct", cut_off=result.status == "cut_off")
