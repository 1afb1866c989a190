"""Score a run by a metric.

`bind_metric` checks a metric against a batch, which gives a `Scorer`: the tokens to teacher-force
and the columns to score. The functions after it take a run's last hidden states to the metric:
traced, on the host, or with its gradient. There `unedited` is None if there is no edit, or if the
metric does not compare the two runs.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinterp.engine import costs, steady, traced_ids
from jaxinterp.engine.activations import Activation
from jaxinterp.engine.functions import UserFunction
from jaxinterp.engine.readout import AnyHidden, Hidden, Readout, read_out, read_out_with_gradient
from jaxinterp.engine.slots import Slots
from jaxinterp.engine.step import SiteSum
from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import is_traced
from jaxinterp.interventions.prompts import Batch, Prompts
from jaxinterp.loading.tokens import Codec
from jaxinterp.metrics import Metric
from jaxinterp.nn.network import Network
from jaxinterp.nn.products import wide

Values = TypeVar("Values", np.ndarray, jax.Array)
ByPrompt = Float[np.ndarray, " prompt"]


@dataclass(frozen=True)
class Scorer:
    """A metric that has been checked against a batch: which tokens to run, and where to read."""

    name: str
    batch: Batch  # the prompts, followed by all but the last token of each answer
    columns: Int[np.ndarray, " scored"]  # where the metric reads the logits, in increasing order
    readout: Readout
    slope: tuple[float, ...] = (1.0,)  # of the metric in each of the readout's numbers
    activation: Activation | None = None  # what it reads in place of the last hidden states
    # Several metrics that share this batch, by name. `columns` then has those of all of them.
    parts: Mapping[str, "Scorer"] = field(default_factory=dict)

    @property
    def by_metric(self) -> list["Scorer"]:
        return list(self.parts.values()) or [self]

    @property
    def activations(self) -> list[Activation]:
        return [each.activation for each in self.by_metric if each.activation is not None]

    @property
    def summed_stages(self) -> set[int]:
        return {stage for each in self.activations for stage in each.stages}

    @property
    def summed_sites(self) -> set[str]:
        return {site for each in self.activations for site in each.region.sites}

    @property
    def needs_full_batch(self) -> bool:
        """A user's function may hold data for each prompt, so it must see them all at once."""
        return any(each.readout.fn is not None for each in self.by_metric)

    @property
    def needs_vocab(self) -> bool:
        return any(each.readout.kind not in ("logit_diff", "activation") for each in self.by_metric)

    @property
    def is_relative(self) -> bool:
        """Whether `finish` needs the unedited numbers. A user's function may have the same name."""
        return not self.needs_full_batch and self.name == "indirect_effect"

    @property
    def compares(self) -> bool:
        """Whether it reads the unedited run too."""
        return any(each.is_relative or each.readout.kind == "kl" for each in self.by_metric)

    @property
    def has_gradient(self) -> bool:
        return self.readout.kind != "accuracy"

    def take(self, rows: np.ndarray) -> "Scorer":
        readout = jax.tree.map(lambda x: x[rows], self.readout)
        return replace(
            self,
            batch=self.batch.take(rows),
            readout=readout,
            activation=self.activation and self.activation.take(rows),
            parts={name: part.take(rows) for name, part in self.parts.items()},
        )

    def last_stage(self, layers: int) -> int:
        """Find the stage after which a pass can stop. The final norm is stage `layers`."""
        reads_logits = len(self.activations) < len(self.by_metric)
        return layers if reads_logits else max(self.summed_stages)

    def site_sums(self, stage: int, slots: Slots) -> tuple[SiteSum, ...]:
        by_metric = (each.site_sums(self.batch, stage, slots) for each in self.activations)
        return tuple(site_sum for sums in by_metric for site_sum in sums)

    def require_logits(self, tool: str) -> None:
        if self.activations:
            raise InputError(
                f"{tool} cannot take ji.metrics.activation. Give it a metric of the logits, or use "
                "ji.sweep or ji.attribute."
            )

    def finish(self, raw: Values, unedited: Values) -> Values:
        """Compute the metric from the readout's numbers [..., answer], edited and unedited."""
        xp = np if isinstance(raw, np.ndarray) else jnp
        raw = raw.astype(np.float64 if xp is np else wide(raw.dtype))
        with np.errstate(over="ignore", invalid="ignore"):
            if self.is_relative:
                change = raw - unedited
                return (xp.expm1(change[..., 1]) + xp.expm1(-change[..., 0])) / 2
            return (raw * xp.asarray(self.slope, raw.dtype)).sum(-1)

    def slopes(self, raw: np.ndarray, unedited: np.ndarray) -> np.ndarray:
        """The derivative of a relative metric in its raw numbers. Other metrics' is `slope`."""
        with np.errstate(over="ignore", invalid="ignore"):
            return np.exp((raw - unedited) * (-1, 1)) * self.slope


def bind_metric(
    network: Network, codec: Codec, prompts: Prompts, batch: Batch, metric: Metric
) -> Scorer:
    """Tokenize a metric's answers, and add to the batch the tokens that must be teacher-forced."""
    last, every = np.array([batch.width - 1]), np.arange(batch.width)
    if metric.parts is not None:
        parts = metric.parts.items()
        return _together(
            batch, {n: bind_metric(network, codec, prompts, batch, m) for n, m in parts}
        )
    if metric.where is not None:
        activation = Activation.of(network, batch, metric.where)
        columns = np.flatnonzero(activation.tokens.any(0))
        readout = Readout("activation", weights=1.0 * activation.tokens[:, columns, None])
        return Scorer("activation", batch, columns, readout, activation=activation)
    if metric.all_positions:
        weights = batch.valid / batch.lengths[:, None]
        return Scorer("kl", batch, every, Readout("kl", weights=weights[..., None]))
    if metric.fn is not None:
        takes = (
            ("prompt", "vocab") if metric.name == "next_token" else ("prompt", "position", "vocab")
        )
        size = {"prompt": len(batch), "position": batch.width, "vocab": network.spec.vocab}
        example = jax.ShapeDtypeStruct(tuple(size[axis] for axis in takes), wide(network.dtype))
        advice = "Use fewer prompts, a built-in metric, or ji.metrics.next_token."
        n_bytes = example.size * example.dtype.itemsize
        costs.require_room(n_bytes, "The logits that your metric takes", advice, on_device=True)
        fn = UserFunction.of(metric.fn, takes, ("prompt",), example)
        columns = every if "position" in takes else last
        readout = Readout("function", weights=batch.valid[:, columns, None], fn=fn)
        return Scorer(getattr(metric.fn, "__name__", "metric").strip("<>"), batch, columns, readout)
    if metric.name == "kl":
        return Scorer("kl", batch, last, Readout("kl"))
    if metric.name == "loss":
        if batch.lengths.min() < 2:
            raise InputError(f"Prompt {batch.lengths.argmin()} has one token, so it has no loss.")
        if network.spec.wrapped is not None:
            network.spec.wrapped.require_causal("the loss")
        weights = -1.0 * batch.valid[:, :-1] / (batch.lengths[:, None] - 1)
        readout = Readout("log_prob", batch.tokens[:, 1:, None], weights[..., None])
        return Scorer("loss", batch, every[:-1], readout)
    if steady.is_steady() and any(map(is_traced, (batch.tokens, *metric.answers))):
        return _traced_scorer(metric, batch)
    answers = [codec.answers(prompts, batch, given) for given in metric.answers]
    scorer = _answer_scorer(metric.name, batch, answers)
    if network.spec.wrapped is not None and scorer.batch.columns > batch.width:
        network.spec.wrapped.require_causal("an answer of several tokens")
    return scorer


def _together(batch: Batch, scorers: Mapping[str, Scorer]) -> Scorer:
    """Put several metrics on one batch, which has each distinct teacher-forced answer once."""
    first_columns: dict[bytes, int] = {}
    parts = {}
    for number, (name, scorer) in enumerate(scorers.items()):
        own, new_columns = scorer.batch, np.arange(scorer.batch.columns)
        for branch in np.unique(own.branch[own.width :]):
            tokens = own.tokens[:, own.branch == branch]
            if (key := tokens.tobytes()) not in first_columns:
                first_columns[key], batch = batch.columns, batch.followed_by(tokens)
            new_columns[own.branch == branch] = first_columns[key] + np.arange(tokens.shape[1])
        columns = new_columns[scorer.columns]
        parts[name] = replace(
            scorer,
            columns=np.sort(columns),
            readout=jax.tree.map(
                partial(np.take, indices=columns.argsort(), axis=1), scorer.readout
            ),
            activation=scorer.activation and replace(scorer.activation, number=number),
        )
    parts = {name: replace(part, batch=batch) for name, part in parts.items()}
    columns = np.unique(np.concatenate([part.columns for part in parts.values()]))
    return Scorer("several", batch, columns, Readout("several"), parts=parts)


def _traced_scorer(metric: Metric, batch: Batch) -> Scorer:
    answers = [traced_ids.single_answers(given, len(batch)) for given in metric.answers]
    scorer = _answer_scorer(metric.name, batch, [[[0]] * len(batch)] * len(answers))
    return replace(scorer, readout=replace(scorer.readout, targets=jnp.stack(answers, 1)[:, None]))


def _answer_scorer(name: str, batch: Batch, answers: list[list[list[int]]]) -> Scorer:
    """Teacher-force each set of answers, given as token ids by [set, prompt, token].

    A short answer is filled out with token 0, which is never scored and which no scored token sees.
    """
    width, branches, placed = batch.width, {}, []
    for ids in answers:
        lengths = np.array([len(row) for row in ids])
        real = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.zeros(real.shape, np.int32)
        tokens[real] = np.concatenate(ids)
        # Answers that differ only in their last tokens share a branch.
        key = tokens[:, :-1].tobytes()
        if key not in branches:
            branches[key] = batch.columns - width + 1
            batch = batch.followed_by(tokens[:, :-1]) if lengths.max() > 1 else batch
        scored = [0, *range(branches[key], branches[key] + lengths.max() - 1)]
        placed.append(
            (scored, tokens, real / lengths[:, None] if name == "normalized_logit" else real)
        )
    columns = np.arange(width - 1, batch.columns)
    targets = np.zeros((len(batch), len(columns), len(answers)), np.int32)
    weights = np.zeros(targets.shape)
    for i, (scored, tokens, weight) in enumerate(placed):
        targets[:, scored, i], weights[:, scored, i] = tokens, weight
    if name == "indirect_effect":
        return Scorer(name, batch, columns, Readout("log_prob", targets, weights), (-0.5, 0.5))
    if name == "logit_diff" and len(columns) > 1:
        return Scorer(name, batch, columns, Readout("log_prob", targets, weights), (1.0, -1.0))
    return Scorer(name, batch, columns, Readout(name, targets, weights))


def metric_of(
    network: Network, scorer: Scorer, edited: AnyHidden, unedited: AnyHidden | None
) -> Float[Array, " prompt"]:
    """Compute the metric from the last hidden states, by steps that JAX can all trace."""

    def numbers(hidden: AnyHidden, other: AnyHidden) -> Array:
        return read_out(network.unembedding, scorer.readout, hidden, other)[:, 0]

    if not scorer.has_gradient:
        edited = _without_gradient(scorer.name, edited)
    return _finished(scorer, numbers, edited, unedited)


def metric_on_host(
    network: Network, scorer: Scorer, edited: AnyHidden, unedited: AnyHidden | None
) -> ByPrompt:
    """Compute the metric from the last hidden states, and finish it in float64."""
    return _finished(scorer, partial(numbers_on_host, network, scorer), edited, unedited)


def metric_with_gradient(
    network: Network,
    scorer: Scorer,
    edited: AnyHidden,
    unedited: AnyHidden | None,
    weights: ByPrompt | None = None,
) -> tuple[ByPrompt, Hidden]:
    """Compute the metric, and the gradient at `edited` of its sum or weighted sum."""
    slopes, before = np.array(scorer.slope), None
    if scorer.is_relative and unedited is not None:
        before = numbers_on_host(network, scorer, unedited, unedited)
        slopes = scorer.slopes(numbers_on_host(network, scorer, edited, unedited), before)
    if weights is not None:
        slopes = (weights[:, None] * slopes).astype(np.float32)
    numbers, gradient = read_out_with_gradient(
        network.unembedding,
        scorer.readout,
        edited,
        edited if unedited is None else unedited,
        slopes,
    )
    raw = np.asarray(numbers)[:, 0]
    return scorer.finish(raw, raw if before is None else before), gradient


def numbers_on_host(
    network: Network, scorer: Scorer, hidden: AnyHidden, unedited: AnyHidden
) -> Float[np.ndarray, "prompt answer"]:
    """The readout's numbers, which `Scorer.finish` takes."""
    return np.asarray(read_out(network.unembedding, scorer.readout, hidden, unedited))[:, 0]


def _finished(
    scorer: Scorer,
    numbers: Callable[[AnyHidden, AnyHidden], Values],
    edited: AnyHidden,
    unedited: AnyHidden | None,
) -> Values:
    raw = numbers(edited, edited if unedited is None else unedited)
    if scorer.is_relative and unedited is not None:
        return scorer.finish(raw, numbers(unedited, unedited))
    return scorer.finish(raw, raw)


def refuse_gradient(name: str) -> NoReturn:
    raise InputError(
        f"{name} is a step function of the logits, so it has no gradient. Differentiate log_prob "
        f"or logit_diff, and take {name} outside jax.grad."
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_gradient(name: str, hidden: AnyHidden) -> AnyHidden:
    """JAX's own gradient would be 0, and a training loop would quietly learn nothing."""
    return hidden


_without_gradient.defjvp(lambda name, *_: refuse_gradient(name))
