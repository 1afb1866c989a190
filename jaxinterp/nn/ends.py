"""The two ends of the model: from tokens to the stream, and from the stream to logits."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxinterp.nn.context import Context, Stream
from jaxinterp.nn.linear import parameter
from jaxinterp.nn.norm import Norm
from jaxinterp.nn.products import capped, one_pass, product, wide
from jaxinterp.nn.rank_one import RankOne
from jaxinterp.nn.site import Site
from jaxinterp.nn.spec import LESS_ONE, Spec, Weights

NORMALIZED = "normalized"  # the point between the final norm's division and its gain


class Embedding(nnx.Module):
    WEIGHTS = ("embed", "positions")

    def __init__(self, spec: Spec, mixed: bool, weights: Weights) -> None:
        self.table = nnx.Param(weights["embed"])
        self.mixed = mixed  # the stream is then float32, whatever the weights are
        self.scale = spec.embed_scale
        self.embed = Site.before_mixer("embed", embed=spec.width)
        self.positions = parameter(weights, "positions")

    def __call__(self, tokens: Int[Array, "prompt slot"], context: Context) -> Stream:
        x = self.table[...][tokens]
        x = x.astype(jnp.float32) if self.mixed else x
        x = self.embed(x * self.scale, context.tap)
        if self.positions is None:
            return x
        return x + self.positions[...][jnp.maximum(context.view.slots.position, 0)]


class FinalNorm(nnx.Module):
    WEIGHTS = ("final_norm", f"final_norm{LESS_ONE}", "final_norm_bias")

    def __init__(self, spec: Spec, weights: Weights) -> None:
        self.norm = Norm(spec, weights, "final_norm")
        self.final_norm = Site.own_token("final_norm", embed=spec.width)

    def __call__(self, x: Stream, context: Context) -> Stream:
        context, (x,) = context.narrowed(x)
        normalized = context.tap(NORMALIZED, self.norm.normalized(x))
        return self.final_norm(self.norm.affine(normalized).astype(x.dtype), context.tap)


class Rows(NamedTuple):
    """Some tokens' rows of the unembedding."""

    vectors: Float[Array, "*token embed"]
    bias: Float[Array, " *token"]


class VocabRange(NamedTuple):
    """Consecutive tokens. The first may be traced."""

    first: Int[Array, ""]
    size: int


# All tokens, a span, a list, or each prompt's own at each scored position.
Tokens = None | VocabRange | Int[Array, " token"] | Int[Array, "prompt scored token"]


class UneditedLogits(NamedTuple):
    """The unedited run, for the difference form. It has all tokens' logits, before any cap."""

    hidden: Float[Array, "prompt 1 scored embed"] | None  # None if it was subtracted beforehand
    # A matrix, since a TPU is slow to slice an array whose last axis but one is short.
    logits: Float[Array, "prompt*scored vocab"]
    largest: Float[Array, "prompt 1 scored"]  # of the logits, after any cap

    def logits_of(self, tokens: Tokens) -> Float[Array, "prompt 1 scored token"]:
        if tokens is None:
            logits = self.logits
        elif isinstance(tokens, VocabRange):
            logits = jax.lax.dynamic_slice_in_dim(self.logits, tokens.first, tokens.size, -1)
        elif tokens.ndim == 1:
            logits = self.logits[:, tokens]
        else:
            logits = jnp.take_along_axis(self.logits, tokens.reshape(len(self.logits), -1), -1)
        return logits.reshape(*self.largest.shape, -1)


class Unembedding(nnx.Module):
    """The only way from the final norm's output to logits.

    Under a cap they are not linear in that output. So every shortcut that needs them to be is a
    method here, which knows whether it holds.
    """

    WEIGHTS = ("unembed", "unembed_bias")

    def __init__(self, cap: float | None, weights: Weights) -> None:
        self.cap = cap
        self.table = nnx.Param(weights["unembed"])
        self.bias = parameter(weights, "unembed_bias")

    def __call__(
        self,
        x: Float[Array, "*batch embed"] | RankOne,
        tokens: Tokens = None,
        *,
        less: Rows | None = None,
        unedited: UneditedLogits | None = None,
    ) -> Float[Array, "*batch token"]:
        """The logits of some tokens, in at least float32.

        Args:
            x: With tokens for each prompt, or with `unedited`, [prompt, cell, scored, embed].
            less: From `typical_row`. Its logit is subtracted from all of them before the product,
                which keeps the digits that a large common offset would cost.
            unedited: Asks for the difference form. It was made with the same `less`.
        """
        return capped(self._linear(x, tokens, less, unedited), self.cap)

    def difference(
        self, x: Float[Array, "prompt cell scored embed"], pairs: Int[Array, "prompt scored 2"]
    ) -> Float[Array, "prompt cell scored 1"]:
        """The first token's logit less the second's."""
        if self.cap is None:
            return self(x, pairs[..., :1], less=self.rows(pairs[..., 1:]))
        logits = self(x, pairs)
        return logits[..., :1] - logits[..., 1:]

    def centred(
        self,
        x: Float[Array, "*batch embed"],
        tokens: Int[Array, " token"] | None,
        mean_row: Rows | None,
    ) -> Float[Array, "*batch token"]:
        """Logits less their mean over the vocabulary, given what `self.mean_row` returned."""
        if mean_row is not None:
            return self(x, tokens, less=mean_row)
        logits = self(x)
        return (logits if tokens is None else logits[..., tokens]) - logits.mean(-1, keepdims=True)

    def unedited_logits(
        self, hidden: Float[Array, "prompt 1 scored embed"], less: Rows | None
    ) -> UneditedLogits:
        logits = self._linear(hidden, None, less, None)
        return UneditedLogits(
            hidden, logits.reshape(-1, self.vocab), capped(logits.max(-1), self.cap)
        )

    def _linear(
        self, x: Array | RankOne, tokens: Tokens, less: Rows | None, unedited: UneditedLogits | None
    ) -> Array:
        vectors, bias = self._rows(tokens, less)
        if isinstance(x, RankOne):
            return x.through(lambda rows: product("ne,ve->nv", rows, vectors)) + bias
        if unedited is None:
            multiply = partial(product, dtype=wide(x.dtype))
            start = bias[:, None] if vectors.ndim > 2 else bias
        else:
            multiply, start = partial(one_pass), unedited.logits_of(tokens)
            x = x if unedited.hidden is None else x - unedited.hidden
        if vectors.ndim > 2:  # each prompt has its own tokens
            return start + multiply("bcse,bsve->bcsv", x, vectors)
        logits = multiply("ne,ve->nv", x.reshape(-1, x.shape[-1]), vectors)
        return start + logits.reshape(*x.shape[:-1], -1)

    def rows(self, tokens: Tokens, less: Rows | None = None) -> Rows:
        assert self.cap is None, "Rows give no capped logit. Ask `without_cap` for them."
        return self._rows(tokens, less)

    def _rows(self, tokens: Tokens, less: Rows | None) -> Rows:
        assert less is None or self.cap is None, "A row cannot be subtracted under a cap."

        def pick(table: Array) -> Array:
            if isinstance(tokens, VocabRange):
                return jax.lax.dynamic_slice_in_dim(table, tokens.first, tokens.size)
            return table if tokens is None else table[tokens]

        vectors = pick(self.table[...])
        dtype = wide(vectors.dtype)
        if self.bias is None:
            bias = jnp.zeros(vectors.shape[:-1], dtype)
        else:
            bias = pick(self.bias[...]).astype(dtype)
        if less is None:
            return Rows(vectors, bias)
        return Rows(vectors.astype(dtype) - less.vectors, bias - less.bias)

    def without_cap(self) -> "Unembedding":
        bias = {} if self.bias is None else {"unembed_bias": self.bias[...]}
        return Unembedding(None, {"unembed": self.table[...], **bias})

    def for_directions(self) -> "Unembedding":
        """With no bias and no cap, for vectors whose length is not known."""
        return Unembedding(None, {"unembed": self.table[...]})

    def mean_row(self) -> Rows | None:
        """The row that centres logits over the vocabulary. Under a cap there is none."""
        if self.cap is not None:
            return None
        vectors, bias = self.rows(None)
        return Rows(vectors.mean(0, wide(vectors.dtype)), bias.mean())

    def typical_row(self) -> Rows | None:
        """A cheap row to subtract, for what ignores a constant added to all logits.

        Some models add a large one: about 800 in pythia-160m. A bfloat16 table is left as it is,
        since only so can it go to the matrix units without rounding. A cap does not ignore a
        constant.
        """
        if self.table.dtype == jnp.bfloat16 or self.cap is not None:
            return None
        sample = self.table[...][:: max(self.vocab // 64, 1)]
        dtype = wide(sample.dtype)
        return Rows(sample.mean(0, dtype), jnp.zeros((), dtype))

    @property
    def vocab(self) -> int:
        return self.table.shape[0]
