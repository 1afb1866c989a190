"""Multiply by a weight matrix: to full accuracy, or as one bfloat16 pass over a change."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array

einsum = partial(jnp.einsum, precision="highest")
# What matrix units do at full speed: bfloat16 operands, summed in float32.
_bfloat16_einsum = partial(jnp.einsum, precision="default", preferred_element_type=jnp.float32)


def wide(dtype: DTypeLike) -> jnp.dtype:
    """The dtype of norms, softmaxes and logits: at least float32."""
    return jnp.promote_types(dtype, jnp.float32)


def capped(x: Array, cap: float | None) -> Array:
    """Scores or logits, bent smoothly to lie between -cap and cap."""
    return x if cap is None else cap * jnp.tanh(x / cap)


def product(subscripts: str, x: Array, weight: Array, dtype: DTypeLike | None = None) -> Array:
    """An einsum that is as accurate as `x`'s own type, however the weight is stored."""
    if x.dtype == jnp.float32 and weight.dtype.itemsize == 2:
        return _with_16_bit_weight(subscripts, x, weight)
    return einsum(subscripts, x, weight, preferred_element_type=dtype)


def one_pass(subscripts: str, change: Array, weight: Array) -> Array:
    """An einsum in one bfloat16 pass. Its rounding is relative to `change`, however small."""

    def on_matrix_units(change: Array, weight: Array) -> Array:
        operands = change.astype(jnp.bfloat16), weight.astype(jnp.bfloat16)
        return _bfloat16_einsum(subscripts, *operands)

    def on_gpu(change: Array, weight: Array) -> Array:
        # Whatever is added to the product then fuses into the next kernel. Without the barrier it
        # is first written out at the product's full size, for cuBLAS to add.
        return jax.lax.optimization_barrier(on_matrix_units(change, weight))

    def on_cpu(change: Array, weight: Array) -> Array:
        # The same numbers by way of float32, which is what a CPU is quick at.
        return einsum(subscripts, _rounded(change), _rounded(weight))

    return jax.lax.platform_dependent(
        change, weight, cpu=on_cpu, tpu=on_matrix_units, default=on_gpu
    )


def computed_once(change: Array) -> Array:
    """`change`, for `one_pass`. A TPU would compute it again for each block of the weight."""

    def stored(change: Array) -> Array:
        return jax.lax.optimization_barrier(change.astype(jnp.bfloat16)).astype(change.dtype)

    return jax.lax.platform_dependent(change, tpu=stored, default=lambda change: change)


def split_product(subscripts: str, x: Array, weight: Array) -> Array:
    """float32 times a 16-bit weight, from bfloat16 passes alone, so on a GPU's tensor cores."""
    inputs, output = subscripts.split("->")
    stacked = jnp.stack(_bfloat16_parts(x, 3))
    weights = [weight] if weight.dtype == jnp.bfloat16 else _bfloat16_parts(weight, 2)
    terms = [_bfloat16_einsum(f"P{inputs}->P{output}", stacked, part) for part in weights]
    return jnp.concatenate(terms).sum(0)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_16_bit_weight(subscripts: str, x: Array, weight: Array) -> Array:
    # A TPU does the splitting by itself, and a CPU widens the weight.
    split, whole = partial(split_product, subscripts), partial(einsum, subscripts)
    return jax.lax.platform_dependent(x, weight, cuda=split, rocm=split, default=whole)


@partial(_with_16_bit_weight.defjvp, symbolic_zeros=True)
def _derivative(
    subscripts: str, given: tuple[Array, Array], changes: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Differentiating the split itself would round every gradient to bfloat16."""
    (x, weight), (x_change, weight_change) = given, changes
    terms = [
        einsum(subscripts, a, b)
        for a, b in ((x_change, weight), (x, weight_change))
        if not isinstance(a, SymbolicZero) and not isinstance(b, SymbolicZero)
    ]
    return _with_16_bit_weight(subscripts, x, weight), sum(terms[1:], terms[0])


def _bfloat16_parts(x: Array, count: int) -> list[Array]:
    """Arrays that sum to `x`. Each holds 8 more of its bits."""
    parts, rest = [], x.astype(jnp.float32)
    for _ in range(count):
        part = _rounded(rest)
        parts.append(part.astype(jnp.bfloat16))
        rest = rest - part
    return parts


def _rounded(x: Array) -> Array:
    """The nearest bfloat16 values, as float32. XLA may drop a round trip by `astype`."""
    return jax.lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)
