"""Turn final hidden states into a metric's raw numbers, unembedding no more than it needs.

A logit difference reads two rows of the unembedding. A log-probability goes through the vocabulary
in blocks, so that all of its logits are never held at once. Only a GPU's sweep in the difference
form takes the whole vocabulary as one block, for which the planner leaves room.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxinterp.engine import devices
from jaxinterp.engine.functions import UserFunction
from jaxinterp.nn.context import AnyArray
from jaxinterp.nn.ends import Tokens, UneditedLogits, Unembedding, VocabRange
from jaxinterp.nn.network import STATIC, Network, Packed
from jaxinterp.nn.rank_one import RankOne
from jaxinterp.nn.sharding import replicate

VOCAB_BLOCK = 2048
SAFE_EXPONENT = 50  # float32 holds exp(-87) to exp(88), so a sum this near 1 has lost no term

Hidden = Float[Array, "prompt cell scored embed"]
# The same, perhaps put together on the host from several chunks of prompts.
AnyHidden = Float[AnyArray, "prompt cell scored embed"]
Numbers = Float[Array, "prompt cell answer"]
Logits = Float[Array, "prompt cell scored token"]


@dataclass(frozen=True)
class _Vocabulary:
    """Logits for the built-in metrics, all of which ignore a constant added to every logit."""

    unembedding: Unembedding
    before: UneditedLogits | None
    on_gpu: bool

    def logits(self, x: Hidden | RankOne, tokens: Tokens) -> Logits:
        less = self.unembedding.typical_row()
        return self.unembedding(x, tokens, less=less, unedited=self.before)

    def by_block(
        self, x: Hidden | RankOne, summarize: Callable[[Logits, Array, Bool[Array, " token"]], Any]
    ) -> Any:
        """Stack `summarize(logits, tokens, fresh)` over blocks of the vocabulary.

        The last block overlaps the one before it, and `fresh` is false for what it repeats.
        """
        vocab = self.unembedding.vocab
        size, vocabulary = min(VOCAB_BLOCK, vocab), self
        if self.on_gpu and self.before is not None:
            # A GPU would work out the change again for each block.
            assert not isinstance(x, RankOne) and self.before.hidden is not None
            x = (x - self.before.hidden).astype(jnp.bfloat16)
            vocabulary = replace(self, before=self.before._replace(hidden=None))

        @jax.checkpoint
        def one(first: Array) -> Any:
            span = VocabRange(jnp.minimum(first, vocab - size), size)
            tokens = span.first + jnp.arange(size)
            return summarize(vocabulary.logits(x, span), tokens, tokens >= first)

        return jax.lax.map(one, jnp.arange(0, vocab, size))

    def log_sum(self, x: Hidden | RankOne) -> Float[Array, "prompt cell scored"]:
        if self.before is None:
            return self.any_log_sum(x)
        if self.on_gpu and _needs_no_copy(self.unembedding.table.dtype):
            return _log_sum_in_one_read(self.logits(x, None))
        return jax.lax.platform_dependent(x, tpu=self.nearby_log_sum, default=self.any_log_sum)

    def any_log_sum(self, x: Hidden | RankOne) -> Float[Array, "prompt cell scored"]:
        blocks = self.by_block(x, lambda logits, _, fresh: _block_log_sum(logits, fresh))
        return jax.nn.logsumexp(blocks, 0)

    def nearby_log_sum(self, x: Hidden) -> Float[Array, "prompt cell scored"]:
        """The same, with the unedited run's largest logit standing in for each cell's own.

        A TPU then sums as it multiplies, and never stores a logit. On a GPU the test at the end
        would make the host wait.
        """
        assert self.before is not None
        top = self.before.largest

        def summarize(logits: Logits, _: Array, fresh: Array) -> Array:
            return jnp.where(fresh, jnp.exp(logits - top[..., None]), 0).sum(-1)

        log_sum = jnp.log(self.by_block(x, summarize).sum(0))
        in_range = (jnp.abs(log_sum) < SAFE_EXPONENT).all()
        return jax.lax.cond(in_range, lambda: top + log_sum, lambda: self.any_log_sum(x))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Readout:
    """The jitted half of a metric. `Scorer.finish` makes the metric of its numbers.

    Attributes:
        kind: The built-in metric whose arithmetic it uses, or "function" for the user's `fn`.
        targets: The answers' token ids at each scored column. Only answers have them.
        weights: The weight of each target, which is 0 where an answer has no token. Without
            targets it is the weight of each scored column. `kl` of the next token has none.
        on_gpu: Whether it was made for a GPU, which takes other forms of the same sums.
    """

    kind: str = field(metadata=STATIC)
    targets: Int[AnyArray, "prompt scored answer"] = None  # type: ignore[assignment]
    weights: Float[AnyArray, "prompt scored answer"] = None  # type: ignore[assignment]
    fn: UserFunction | None = field(default=None, metadata=STATIC)
    on_gpu: bool = field(default_factory=lambda: devices.current().is_gpu, metadata=STATIC)

    def logit_bytes(self, network: Network, *, difference_form: bool) -> int:
        """Estimate what the logits of one scored token take while a built-in metric reads them."""
        is_whole = self.on_gpu and difference_form and self.kind == "log_prob"
        if is_whole and _needs_no_copy(network.unembedding.weights["unembed"].dtype):
            return 4 * network.spec.vocab + 8 * min(VOCAB_BLOCK, network.spec.vocab)
        return 8 * min(VOCAB_BLOCK, network.spec.vocab)

    def __call__(
        self,
        unembedding: Unembedding,
        hidden: Hidden,
        unedited: Hidden,
        *,
        before: UneditedLogits | None = None,
        rank_one: RankOne | None = None,
    ) -> Numbers:
        """Compute the numbers. `rank_one` is `hidden` in a form that is cheaper to unembed."""
        if self.fn is not None:
            return self._of_function(self.fn, unembedding, hidden)
        if self.kind == "activation":
            assert hidden.shape[-1] == 1, "It takes an `Activation`'s sums, not hidden states."
            return self._weighted_sum(hidden)
        if self.kind == "logit_diff":
            return unembedding.difference(hidden, jnp.asarray(self.targets)).sum(2)
        # The answers' logits take the same form as the others, so that their rounding cancels.
        vocabulary = _Vocabulary(unembedding, before if rank_one is None else None, self.on_gpu)
        if self.kind == "kl":
            by_column = _kl(vocabulary, hidden, unedited)
            return by_column if self.weights is None else self._weighted_sum(by_column[..., None])
        targets, weights = self.targets[:, None], self.weights[:, None]
        if self.kind == "accuracy":
            top, token = vocabulary.by_block(hidden, _top_and_token)
            best = jnp.take_along_axis(token, top.argmax(0)[None], 0)[0]
            right = ((best[..., None] == targets) | (weights == 0)).all(2)
            return jnp.where(jnp.isfinite(top.max((0, 3)))[..., None], right, jnp.nan)
        logits = vocabulary.logits(hidden, jnp.asarray(self.targets))
        if self.kind == "log_prob":
            values = logits - vocabulary.log_sum(rank_one or hidden)[..., None]
        else:
            top, total = vocabulary.by_block(hidden, _top_and_total)
            mean = total.sum(0)[..., None] / unembedding.vocab
            values = (logits - mean) / (top.max(0)[..., None] - mean)
        return self._weighted_sum(values)

    def _weighted_sum(self, values: Float[Array, "prompt cell scored answer"]) -> Numbers:
        weights = self.weights[:, None]
        return jnp.where(weights != 0, values * weights, 0).sum(2)

    def _of_function(self, fn: UserFunction, unembedding: Unembedding, hidden: Hidden) -> Numbers:
        if "position" not in fn.takes:
            return jax.vmap(fn, 1, 1)(unembedding(hidden[:, :, 0]))[..., None]
        real = self.weights[:, :, :1] > 0

        def one(cell: Array) -> Array:
            return fn(jnp.where(real, unembedding(cell), 0))

        return jax.lax.map(one, hidden.swapaxes(0, 1)).T[..., None]


@jax.jit
def read_out(
    unembedding: Packed[Unembedding], readout: Readout, hidden: Hidden, unedited: Hidden
) -> Numbers:
    return replicate(unembedding.mesh, readout(unembedding.unpack(), hidden, unedited))


@jax.jit
def read_out_with_gradient(
    unembedding: Packed[Unembedding],
    readout: Readout,
    hidden: Hidden,
    unedited: Hidden,
    slope: Float[ArrayLike, "*prompt answer"],
) -> tuple[Numbers, Hidden]:
    """The numbers, and the gradient at `hidden` of their sum when weighted by `slope`."""

    def total(hidden: Hidden) -> tuple[Array, Numbers]:
        numbers = readout(unembedding.unpack(), hidden, unedited)
        return (numbers[:, 0] * slope).sum(), numbers

    gradient, numbers = jax.grad(total, has_aux=True)(hidden)
    return replicate(unembedding.mesh, numbers), gradient


@jax.jit
def unedited_logits(unembedding: Packed[Unembedding], unedited: Hidden) -> UneditedLogits:
    """What the built-in metrics need of the unedited run to take the difference form."""
    module = unembedding.unpack()
    return module.unedited_logits(unedited, module.typical_row())


def _needs_no_copy(table_dtype: DTypeLike) -> bool:
    """Say whether the matrix units can read an unembedding as it is stored."""
    return table_dtype == jnp.bfloat16


def _log_sum_in_one_read(logits: Logits) -> Float[Array, "prompt cell scored"]:
    """Compute `logsumexp` in one reduction, which keeps each sum relative to its largest logit."""

    def merge(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        top = jnp.maximum(left[0], right[0])
        return top, left[1] * jnp.exp(left[0] - top) + right[1] * jnp.exp(right[0] - top)

    # The lowest finite number stands for an empty sum, since -inf less -inf is NaN.
    lowest = jnp.finfo(logits.dtype).min
    empty = jnp.array(lowest, logits.dtype), jnp.zeros((), logits.dtype)
    terms = jnp.maximum(logits, lowest), jnp.ones_like(logits)
    top, total = jax.lax.reduce(terms, empty, merge, [logits.ndim - 1])
    return top + jnp.log(total)


def _block_log_sum(logits: Logits, fresh: Array) -> Array:
    return jax.nn.logsumexp(jnp.where(fresh, logits, -jnp.inf), -1)


def _top_and_total(logits: Logits, _: Array, fresh: Array) -> tuple[Array, Array]:
    return logits.max(-1), jnp.where(fresh, logits, 0).sum(-1)


def _top_and_token(logits: Logits, tokens: Array, _: Array) -> tuple[Array, Array]:
    return logits.max(-1), tokens[logits.argmax(-1)]


def _kl(vocabulary: _Vocabulary, hidden: Hidden, unedited: Hidden) -> Numbers:
    def summarize(logits: Logits, _: Array, fresh: Array) -> tuple[Array, Array]:
        pattern = jax.nn.softmax(jnp.where(fresh, logits[:, :1], -jnp.inf))
        return _block_log_sum(logits, fresh), (pattern * (logits[:, :1] - logits)).sum(-1)

    log_sums, gaps = vocabulary.by_block(jnp.concatenate([unedited, hidden], 1), summarize)
    log_sum = jax.nn.logsumexp(log_sums, 0)
    gap = (jax.nn.softmax(log_sums[:, :, :1], 0) * gaps).sum(0)
    return (gap + (log_sum - log_sum[:, :1]))[:, 1:]
