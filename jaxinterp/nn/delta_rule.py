"""Compute the gated delta rule, as attention over what each token wrote or from a running state.

For each head, a token with the key k and the value v does this to the state S:

    S = decay * S;    w = write_strength * (v - S^T k);    S = S + k w^T

A query q then reads S^T q. So S is a sum over the earlier tokens of k w^T, each times the decays
since. That is attention with the values w and the weights (decays since) * q . k. In this form a
pass keeps k, w and the decay of each token, as attention keeps keys and values, and any cell of a
sweep can resume after any token. The tokens of one pass find their w by a triangular solve.

Generation needs only the last S, and updates that.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxinterp.nn.attention import in_blocks, queries_at_once
from jaxinterp.nn.context import FILLER, Heads, Places, Visibility
from jaxinterp.nn.products import einsum

Keys = Float[Array, "prompt key_head token key_dim"]
Values = Float[Array, "prompt head token head_dim"]
Scalars = Float[Array, "prompt head token 1"]
State = Float[Array, "prompt head key_dim head_dim"]


class Inputs(NamedTuple):
    """What some tokens give the rule."""

    keys: Keys
    values: Values
    decay: Scalars
    write_strength: Scalars


class Writes(NamedTuple):
    """What some tokens did to the state. A token whose inputs are not finite has a NaN decay."""

    keys: Keys
    values: Values  # w
    decay: Scalars


def write(inputs: Inputs, past: Writes | None, view: Visibility) -> Writes:
    """Work out what each slot writes, given the past and the earlier slots of its own run."""
    keys, values, decay, strength = _with_nan_in_decay(inputs)
    slots, unsolved = values.shape[2], Writes(keys, jnp.zeros_like(values), decay)
    every = joined(past, unsolved)
    first = every.values.shape[2] - slots

    def solve(known: Values, some: Int[Array, " slot"]) -> Values:
        """Solve for some consecutive slots, given the writes of all tokens before them."""
        overlap = _weights(keys[:, :, some], view.slots.take(some), every, view.keys)
        overlap *= strength[:, :, some]
        recalled = einsum("bhst,bhtd->bhsd", overlap[..., : known.shape[2]], known)
        wanted = strength[:, :, some] * values[:, :, some] - recalled
        among_them = overlap[..., first + some]
        return jax.scipy.linalg.solve_triangular(among_them, wanted, lower=True, unit_diagonal=True)

    size = queries_at_once(slots, first + slots)
    if size == slots:
        return unsolved._replace(values=solve(every.values[:, :, :first], jnp.arange(slots)))

    @jax.checkpoint
    def next_block(known: Values, some: Int[Array, " slot"]) -> tuple[Values, None]:
        solved = solve(known, jnp.minimum(some, slots - 1))
        return known.at[:, :, first + some].set(solved, mode="drop"), None

    blocks = jnp.arange(-(-slots // size) * size).reshape(-1, size)
    known, _ = jax.lax.scan(next_block, every.values, blocks)
    return unsolved._replace(values=known[:, :, first:])


def read(queries: Heads, writes: Writes, view: Visibility) -> Heads:
    """Read the state at each slot. `writes` has the past's tokens and then the pass's own."""

    def read_block(queries: Heads, places: Places) -> Heads:
        weights = _weights(queries.swapaxes(1, 2), places, writes, view.keys)
        result = einsum("bhst,bhtd->bshd", weights, writes.values)
        is_broken = jnp.isnan(writes.decay[:, None, :, :, 0]) & seen(places, view.keys)[:, None]
        return jnp.where(is_broken.any(-1, keepdims=True), jnp.nan, result)

    size = queries_at_once(queries.shape[1], writes.keys.shape[2])
    return in_blocks(read_block, queries, view.slots, size)


def state_after(writes: Writes, count: Int[Array, ""]) -> State:
    """Sum the first `count` tokens' writes into the state."""
    is_counted = jnp.arange(writes.keys.shape[2]) < count
    since = _decays_since(jnp.where(is_counted, writes.decay[..., 0], 1))
    values = jnp.where(is_counted[:, None], since[..., None] * writes.values, 0)
    is_broken = (jnp.isnan(writes.decay) & is_counted[:, None]).any(2, keepdims=True)
    state = einsum("bhtk,bhtd->bhkd", _for_each_head(writes.keys, values.shape[1]), values)
    return jnp.where(is_broken, jnp.nan, state)


def next_state(state: State, token: Inputs) -> State:
    """Apply the rule for one more token."""
    keys, state = _for_each_head(token.keys, state.shape[1]), token.decay * state
    written = token.write_strength * (token.values - einsum("bhtk,bhkd->bhtd", keys, state))
    return state + keys.swapaxes(2, 3) * written


def read_state(queries: Heads, state: State) -> Heads:
    queries = _for_each_head(queries.swapaxes(1, 2), state.shape[1])
    return einsum("bhsk,bhkd->bshd", queries, state)


def seen(slots: Places, keys: Places) -> Bool[Array, "slot token"]:
    """Flag the tokens that each slot follows. Padding counts, since it writes nothing."""
    slots, keys = (p._replace(position=jnp.zeros_like(p.position[:1])) for p in (slots, keys))
    return slots.sees(keys, None)[0]


def joined(past: Writes | None, latest: Writes) -> Writes:
    if past is None:
        return latest
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, 2), past, latest)


def _weights(
    readers: Keys, places: Places, writes: Writes, tokens: Places
) -> Float[Array, "prompt head slot token"]:
    """How much of each token's write a query or key finds in the state at its own slot."""
    # Under an edit, many slots of filler could overflow together, and 0 times that is NaN.
    follows = seen(places, tokens) & (tokens.run != FILLER)
    decay = jnp.where(jnp.isnan(writes.decay), 0, writes.decay).swapaxes(2, 3)
    products = einsum("bgsk,bgtk->bgst", readers, writes.keys)
    # The decays are multiplied as they are. Sums of logarithms would fail on a decay of 0, and
    # would lose digits in a long prompt.
    since = _decays_since(jnp.where(follows, decay, 1))
    return jnp.where(follows, since * _for_each_head(products, decay.shape[1]), 0)


def _decays_since(decay: Float[Array, "*batch token"]) -> Float[Array, "*batch token"]:
    """For each token, multiply the decays of all the later ones."""
    later = jnp.concatenate([decay[..., 1:], jnp.ones_like(decay[..., :1])], -1)
    return jax.lax.cumprod(later, later.ndim - 1, reverse=True)


def _for_each_head(by_key_head: Array, heads: int) -> Array:
    return by_key_head.repeat(heads // by_key_head.shape[1], 1)


def _with_nan_in_decay(inputs: Inputs) -> Inputs:
    """Clear what is not finite, and mark its token. 0 times NaN would reach all cells of a tile."""
    heads = inputs.values.shape[1]
    finite = [_for_each_head(jnp.isfinite(x).all(-1, keepdims=True), heads) for x in inputs]
    cleared = Inputs(*(jnp.where(jnp.isfinite(x), x, 0) for x in inputs))
    return cleared._replace(decay=jnp.where(jnp.stack(finite).all(0), cleared.decay, jnp.nan))
