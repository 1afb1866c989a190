"""Rotary position embeddings."""

import jax.numpy as jnp
from jaxtyping import Int

from jaxinterp.nn.context import AnyArray, Heads
from jaxinterp.nn.products import einsum, wide
from jaxinterp.nn.spec import Rope


def rotate(rope: Rope | None, x: Heads, positions: Int[AnyArray, "prompt slot"]) -> Heads:
    if rope is None:
        return x
    angles = positions[:, :, None, None] * jnp.asarray(rope.frequencies, wide(x.dtype))
    half, table = len(rope.frequencies), jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)
    # XLA fuses nothing through a matmul. With a plain product it takes the sines for every head.
    gain = rope.gain * jnp.eye(2 * half, dtype=table.dtype)
    cos, sin = jnp.split(einsum("...a,ab->...b", table, gain), 2, -1)
    turned, rest = x[..., : 2 * half], x[..., 2 * half :]
    if rope.interleaved:
        a, b = turned[..., 0::2], turned[..., 1::2]
    else:
        a, b = turned[..., :half], turned[..., half:]
    # Queries and keys are reordered alike, so interleaved pairs need not be put back.
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1).astype(x.dtype)
