"""A metric checked against a batch: the tokens to teacher-force, and the columns to score."""

from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxinterp.engine import costs, steady, traced_ids
from jaxinterp.engine.boxes import is_traced
from jaxinterp.engine.functions import UserFunction
from jaxinterp.engine.readout import Readout
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import Batch, Prompts
from jaxinterp.loading.tokens import Codec
from jaxinterp.metrics import Metric
from jaxinterp.nn.network import Network
from jaxinterp.nn.products import wide

Values = TypeVar("Values", np.ndarray, jax.Array)


@dataclass(frozen=True)
class Scorer:
    name: str
    batch: Batch  # the prompts, followed by all but the last token of each answer
    columns: np.ndarray  # [scored], increasing
    readout: Readout
    slope: tuple[float, ...] = (1.0,)  # of the metric in each of the readout's numbers

    @property
    def whole(self) -> bool:
        """A user's function may hold data for each prompt, so it must see them all at once."""
        return self.readout.fn is not None

    @property
    def needs_vocab(self) -> bool:
        return self.readout.kind != "logit_diff"

    @property
    def is_relative(self) -> bool:
        """Whether `finish` needs the unedited numbers. A user's function may have the same name."""
        return not self.whole and self.name == "indirect_effect"

    @property
    def compares(self) -> bool:
        """Whether it reads the unedited run too."""
        return self.is_relative or self.readout.kind == "kl"

    @property
    def has_gradient(self) -> bool:
        return self.readout.kind != "accuracy"

    def take(self, rows: np.ndarray) -> "Scorer":
        readout = jax.tree.map(lambda x: x[rows], self.readout)
        return replace(self, batch=self.batch.take(rows), readout=readout)

    def finish(self, raw: Values, unedited: Values) -> Values:
        """The metric, from the readout's numbers [..., answer] with and without the edit."""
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
    last, every = np.array([batch.width - 1]), np.arange(batch.width)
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
        weights = -1.0 * batch.valid[:, :-1] / (batch.lengths[:, None] - 1)
        readout = Readout("log_prob", batch.tokens[:, 1:, None], weights[..., None])
        return Scorer("loss", batch, every[:-1], readout)
    if steady.is_steady() and any(map(is_traced, (batch.tokens, *metric.answers))):
        return _traced_scorer(metric, batch)
    answers = [codec.answers(prompts, batch, given) for given in metric.answers]
    return _answer_scorer(metric.name, batch, answers)


def _traced_scorer(metric: Metric, batch: Batch) -> Scorer:
    answers = [traced_ids.single_answers(given, len(batch)) for given in metric.answers]
    scorer = _answer_scorer(metric.name, batch, [[[0]] * len(batch)] * len(answers))
    return replace(scorer, readout=replace(scorer.readout, targets=jnp.stack(answers, 1)[:, None]))


def _answer_scorer(name: str, batch: Batch, answers: list[list[list[int]]]) -> Scorer:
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
