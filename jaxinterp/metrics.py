"""Metrics: one number per prompt, taken from the logits or from an activation.

An answer is a string, a token id or a list of token ids. Give one per prompt, or one string or id
for all. A string is tokenized as a continuation of its prompt. An answer of several tokens is
teacher-forced and scored whole.

Any JAX function from logits (prompt, position, vocab) to one number per prompt is a metric too.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray
from jaxinterp.interventions.selections import Selection, as_selection

__all__ = [
    "Metric",
    "accuracy",
    "activation",
    "graded",
    "indirect_effect",
    "kl",
    "log_prob",
    "logit_diff",
    "loss",
    "next_token",
    "normalized_logit",
]

Answers = str | int | Sequence[str | int | Sequence[int]] | np.ndarray | NamedArray


@dataclass(frozen=True, eq=False)
class Metric:
    """Made by the functions of this module."""

    name: str
    answers: tuple[Answers, ...] = ()
    fn: Callable[[NamedArray], Any] | None = None
    where: Selection | None = None  # what `activation` sums
    all_positions: bool = False  # whether `kl` is the mean over the prompt's tokens
    parts: Mapping[str, "Metric"] | None = None  # several metrics that share a pass, by name


@dataclass(frozen=True, eq=False, kw_only=True)
class GradedMetric(Metric):
    """Made by `graded`, whose arguments it holds."""

    max_tokens: int
    stop: str | Sequence[str] | None
    samples: int
    temperature: float
    seed: int
    pick: Literal["first", "last"] | None
    tolerance: float
    grader: Callable[[str, Any], Any] | None


def logit_diff(answers: Answers, distractors: Answers) -> Metric:
    """The answer's log-probability less the distractor's: for single tokens, their logits."""
    return Metric("logit_diff", (answers, distractors))


def indirect_effect(answers: Answers, source_answers: Answers) -> Metric:
    """`((P*(s) - P(s)) / P(s) + (P(a) - P*(a)) / P*(a)) / 2`, where `P*` is after the edit."""
    return Metric("indirect_effect", (answers, source_answers))


def log_prob(answers: Answers) -> Metric:
    """The answer's log-probability, in nats."""
    return Metric("log_prob", (answers,))


def accuracy(answers: Answers) -> Metric:
    """1 if each token of the answer is the most likely one, and otherwise 0."""
    return Metric("accuracy", (answers,))


def normalized_logit(answers: Answers) -> Metric:
    """The answer's logit over the largest, both centred over the vocabulary (mean over tokens)."""
    return Metric("normalized_logit", (answers,))


def kl(position: Literal[-1, "all"] = -1) -> Metric:
    """KL(unedited || edited) of the next token's distribution, in nats.

    With `position="all"` it is the mean of that over all of the prompt's own tokens.
    """
    if not isinstance(position, int | str) or position not in (-1, "all"):
        raise InputError(f'kl takes position=-1 or position="all", but got {position!r}.')
    return Metric("kl", all_positions=position == "all")


def activation(where: Selection) -> Metric:
    """The sum of the selected activations over the prompt's own tokens, after any edits there.

    For example, `activation(ji.at("mlp_post", layer=9, neuron=5, position=-1))` is one neuron at
    the last token. In `scores` and `pattern`, only the keys that a query sees are counted.
    """
    return Metric("activation", where=as_selection(where))


def loss() -> Metric:
    """The mean cross-entropy of a prompt's own tokens after the first, in nats."""
    return Metric("loss")


def graded(
    answers: Any,
    *,
    max_tokens: int = 64,
    stop: str | Sequence[str] | None = None,
    samples: int = 1,
    temperature: float = 0.0,
    seed: int = 0,
    pick: Literal["first", "last"] | None = None,
    tolerance: float = 0.0,
    grader: Callable[[str, Any], Any] | None = None,
) -> Metric:
    """The share of the model's replies that are correct, for `ji.sweep` and `ji.measure`.

    The model generates under the edit, and each reply is graded as `ji.eval.evaluate` grades it.
    The options are that function's. Here an answer is text or a number, and never a token id.
    """
    return GradedMetric(
        "graded",
        (answers,),
        max_tokens=max_tokens,
        stop=stop,
        samples=samples,
        temperature=temperature,
        seed=seed,
        pick=pick,
        tolerance=tolerance,
        grader=grader,
    )


def next_token(fn: Callable[[NamedArray], Any]) -> Metric:
    """Your own function of the last position's logits (prompt, vocab).

    It is much cheaper than a bare function, for which every position is unembedded.
    """
    if not callable(fn):
        raise InputError(f"next_token needs a function of the logits, but got {fn!r}.")
    return Metric("next_token", fn=fn)


# A metric of this module, or a function from the logits to one number for each prompt.
MetricLike = Metric | Callable[..., Any]


def as_metric(metric: MetricLike) -> Metric:
    if isinstance(metric, GradedMetric):
        raise InputError(
            "ji.metrics.graded grades generated text, which has no gradient and takes many passes. "
            "It works alone in ji.sweep, ji.measure and the faithfulness of a Circuit. Here use "
            "log_prob or logit_diff."
        )
    if isinstance(metric, Metric):
        return metric
    if metric is kl or metric is loss:
        return metric()
    if isinstance(metric, Mapping):
        raise InputError(
            "Only ji.sweep and ji.measure take a dict of metrics. Give one metric for each call."
        )
    if not callable(metric):
        raise InputError(
            f"metric={metric!r} is not a metric. Use one of ji.metrics, such as "
            "logit_diff(answers, distractors), or a function of the logits."
        )
    if getattr(metric, "__module__", None) == __name__:
        raise InputError(f"Call the metric with its arguments: {metric.__name__}(...).")
    return Metric("function", fn=metric)


def as_one(metric: MetricLike | Mapping[str, MetricLike]) -> MetricLike:
    """Make one metric of a dict of them, for a tool that can give a result for each."""
    if not isinstance(metric, Mapping):
        return metric
    if not metric:
        raise InputError('metric={} is empty. Name each metric, as in {"kl": ji.metrics.kl()}.')
    return Metric("several", parts={name: as_metric(each) for name, each in metric.items()})
