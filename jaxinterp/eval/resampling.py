"""Find which sentences of a reply matter to its answer, by resampling from each one onward."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from jaxinterp.errors import InputError
from jaxinterp.eval.grading import Verdict
from jaxinterp.eval.judging import Judge, UsersGrader
from jaxinterp.eval.replies import Pick
from jaxinterp.eval.scoring import check_tasks, count_verdicts, prompts_of, token_limit
from jaxinterp.eval.tasks import Task

# JAX, NumPy and xarray are imported where they are used, so that grading alone starts quickly.
if TYPE_CHECKING:
    import xarray as xr

    from jaxinterp.engine.continuations import Endings
    from jaxinterp.loading.traces import Trace
    from jaxinterp.model.api import Edits, Model


def resample(
    model: Model,
    task: Task,
    reply: str | Sequence[str],
    *edits: Edits,
    samples: int = 20,
    temperature: float = 1.0,
    seed: int = 0,
    max_tokens: int | None = None,
    stop: str | Sequence[str] | None = None,
    pick: Pick | None = None,
    tolerance: float = 0.0,
    grader: UsersGrader | None = None,
) -> xr.Dataset:
    """Measure how much each sentence of a reply matters, by sampling the rest of the reply again.

    For every k, the first k sentences are kept, the rest is sampled, and the whole reply is graded.
    A sentence's importance is the accuracy with that sentence kept, minus the accuracy with only
    the sentences before it. `ji.plot.resampling` draws the result.

    Args:
        model: The model to sample from.
        task: The `ji.eval.Task` that the reply answers.
        reply: The reply, as a text that `ji.eval.sentences` splits, or as a list of its sentences.
        *edits: Edits that apply as in `ji.Model.generate` on the task's prompt.
        samples: The number of replies to sample for each k.
        temperature: The sampling temperature.
        seed: The seed of the sampling.
        max_tokens: The most tokens in a whole reply. The kept tokens count too, so the limit is the
            same at every k. The default is 512, or what fits in the context.
        stop: A string, or a list of strings, at which a reply ends. A base model needs one, because
            it runs on after its answer.
        pick: Whether to grade the "first" or the "last" answer of a reply. The default is "last".
        tolerance: The error that is allowed, relative to the expected answer.
        grader: Your own grader, as for `ji.eval.evaluate`.

    Returns:
        An `xarray.Dataset` with these variables.

        - Along `kept`, from 0 to the number of sentences, `accuracy` is the share of all `n`
          samples that are correct. `low` and `high` are its 95% Wilson interval.
        - Along `kept`, `n_correct`, `n_wrong`, `n_cut_off`, `n_unparseable`, `n_timeout` and
          `n_not_finite` count each status.
        - Along `sentence` are its `text` and its `importance`. `importance_low` and
          `importance_high` are the 95% interval of the importance, by Newcombe's method.
        - Along `kept` and `sample`, `output` is each whole reply, with its `answer` and `status`.

    Raises:
        InputError: If the reply already has `max_tokens` tokens, or holds an end-of-text token or a
            `stop` string.

    Example:
        >>> model = ji.load("embedded")
        >>> task = ji.eval.Task("12+34=", "46")
        >>> result = ji.eval.resample(model, task, "47", samples=1, temperature=0, max_tokens=16)
        >>> result.accuracy.values.tolist()  # with nothing kept, and with the wrong reply kept
        [1.0, 0.0]
        >>> result.importance.values.tolist()
        [-1.0]

    Notes:
        - The kept sentences count as generated tokens, so an edit means the same at every k.
          `position="generated"` is the whole reply, and `position=-1` is the prompt's last token.
        - The reply is tokenized whole, also if you give a list of sentences. A token that lies
          across two sentences belongs to the first. If the model wrote the reply, these tokens can
          differ from the ones that it generated.
    """
    from jaxinterp.engine.continuations import GenerationOptions, new_tokens
    from jaxinterp.interventions.edits import as_edits
    from jaxinterp.interventions.prompts import as_prompts
    from jaxinterp.loading.traces import read_traces
    from jaxinterp.model.api import endings_of

    check_tasks([task])
    prompts = as_prompts(prompts_of(model, [task]))
    judge = Judge(prompts.items, [task.answer], True, pick, tolerance, grader)
    max_tokens = token_limit(model, prompts, max_tokens)
    options = GenerationOptions(max_tokens, temperature, seed, stop)
    options.check_samples(samples)
    endings = endings_of(model, prompts, options)
    (trace,) = read_traces(endings.codec, prompts, endings.batch, [reply])
    _require_unfinished(trace, endings, max_tokens)

    # Sample by sample, so that asking for more samples leaves the earlier ones as they were.
    kept, given = [trace.ids[:cut] for cut in trace.cuts] * samples, as_edits(edits)
    _, tokens = new_tokens(model.network, endings, given, options, endings.finished, forced=kept)
    replies = [endings.reply(0, ids) for ids in tokens]
    verdicts = [judge.verdict(0, *each) for each in replies]
    result = _tabulate(trace.sentences, [text for text, *_ in replies], verdicts)
    if cut := int(result["n_cut_off"].sum()):
        warnings.warn(
            f"{cut} of {len(replies)} replies were cut off at max_tokens={max_tokens}, and do not "
            "count as correct. Raise max_tokens, or end each reply with a `stop` string.",
            stacklevel=2,
        )
    return result


def _require_unfinished(trace: Trace, endings: Endings, max_tokens: int) -> None:
    """Refuse a reply that generation would have ended before its last sentence was over."""
    if len(trace.ids) >= max_tokens:
        raise InputError(
            f"The reply has {len(trace.ids)} tokens, and max_tokens={max_tokens} counts the kept "
            "ones too. Raise max_tokens, or give a shorter reply."
        )
    if any(map(endings.is_end, trace.ids)) or endings.finished(0, trace.ids):
        raise InputError(
            "The reply holds an end-of-text token or a `stop` string, so nothing can follow it. "
            "Give the reply up to that point."
        )


def _tabulate(sentences: list[str], outputs: list[str], verdicts: list[Verdict]) -> xr.Dataset:
    import numpy as np
    import xarray as xr

    from jaxinterp.eval.intervals import Interval, difference

    kept = range(len(sentences) + 1)
    counts = [count_verdicts(verdicts[k :: len(kept)]) for k in kept]
    result = xr.Dataset(
        {name: ("kept", [each[name] for each in counts]) for name in counts[0]},
        {"kept": kept, "sentence": kept[:-1], "sample": range(len(verdicts) // len(kept))},
    )
    result["text"] = "sentence", np.array(sentences, object)
    accuracies = [Interval(each["accuracy"], each["low"], each["high"]) for each in counts]
    changes = np.array([difference(after, before) for before, after in pairwise(accuracies)])
    for index, name in enumerate(("importance", "importance_low", "importance_high")):
        result[name] = "sentence", changes[:, index]
    columns = {
        "output": outputs,
        "answer": [verdict.answer or "" for verdict in verdicts],
        "status": [verdict.status for verdict in verdicts],
    }
    for name, column in columns.items():
        result[name] = ("kept", "sample"), np.array(column, object).reshape(-1, len(kept)).T
    return result
