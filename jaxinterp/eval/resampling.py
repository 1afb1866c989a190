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
from jaxinterp.eval.scoring import CHAT_TOKENS, check_tasks, count_verdicts, prompts_of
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
    """Keep the first k sentences of a reply, sample the rest, and grade the whole, for every k.

    Args:
        reply: A reply to the task's prompt, as text or as a list of its sentences.
        edits: They apply as in `Model.generate` on the task's prompt. The kept sentences count as
            generated tokens, so an edit means the same at every k.
        samples: How many replies to sample for each k.
        max_tokens: The limit on a whole reply, with its kept sentences. By default it is 512, or
            what the context has room for.
        pick: "last" by default, since a trace works up to its answer. This and the remaining
            options are those of `evaluate`.

    Returns:
        Along `kept`, which is k: `accuracy`, its 95% Wilson interval `low` and `high`, `n`, and
        counts such as `n_wrong`, `n_cut_off` and `n_unparseable`. Along `sentence`: `text`, the
        change in accuracy from keeping it as `importance`, and that change's 95% interval
        `importance_low` and `importance_high`. Along `kept` and `sample`: `output`, `answer` and
        `status`.
    """
    from jaxinterp.engine.continuations import GenerationOptions
    from jaxinterp.eval.prefixes import generate_after_prefixes
    from jaxinterp.interventions.edits import as_edits
    from jaxinterp.interventions.prompts import as_prompts
    from jaxinterp.loading.traces import read_traces
    from jaxinterp.model.api import codec, endings_of

    check_tasks([task])
    prompts = as_prompts(prompts_of(model, [task]))
    judge = Judge(prompts.items, [task.answer], True, pick, tolerance, grader)
    batch = codec(model).batch(prompts)
    if max_tokens is None:
        max_tokens = min(CHAT_TOKENS, model.spec.context - batch.width + 1)
    options = GenerationOptions(max_tokens, temperature, seed, stop)
    options.check_samples(samples)
    endings = endings_of(model, prompts, options)
    (trace,) = read_traces(codec(model), prompts, batch, [reply])
    _require_unfinished(trace, endings, max_tokens)

    # Sample by sample, so that asking for more samples leaves the earlier ones as they were.
    prefixes = [trace.ids[:cut] for cut in trace.cuts] * samples
    tokens = generate_after_prefixes(model.network, endings, as_edits(edits), options, prefixes)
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
