"""Users' functions as static arguments of jitted code."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinterp.arrays import is_named, named, spread
from jaxinterp.errors import InputError


@dataclass(frozen=True)
class UserFunction:
    """A function of a NamedArray, called on plain arrays.

    jit knows a function by its identity alone, so one that reads a global or a closure would go on
    using the first value that it saw. `fingerprint` holds what it computes now.
    """

    fn: Callable[[Any], Any]
    takes: tuple[str, ...]
    gives: tuple[str, ...]
    fingerprint: object = None

    @classmethod
    def of(
        cls,
        fn: Callable[[Any], Any],
        takes: tuple[str, ...],
        gives: tuple[str, ...],
        example: jax.ShapeDtypeStruct,
    ) -> "UserFunction":
        traced = jax.make_jaxpr(lambda x: cls(fn, takes, gives)(x))(example)
        if any(isinstance(const, jax.core.Tracer) for const in traced.consts):
            return cls(fn, takes, gives, object())
        digest = hashlib.sha256(str(traced.jaxpr).encode())
        for const in traced.consts:
            is_key = jnp.issubdtype(const.dtype, jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(const) if is_key else const).tobytes())
        return cls(fn, takes, gives, digest.digest())

    def __call__(self, x: jax.Array) -> jax.Array:
        what = f"The result of {getattr(self.fn, '__name__', 'your function')}"
        shape = tuple(x.shape[self.takes.index(axis)] for axis in self.gives)
        result = self.fn(named(x, *self.takes))
        # An edit may broadcast, but a metric without a `prompt` axis has mixed the prompts.
        is_edit = self.takes == self.gives
        if is_named(result):
            result = spread(result, self.gives, what)
        elif is_edit or not hasattr(result, "shape"):
            raise InputError(f"{what} is a {type(result).__name__}. Return a NamedArray.")
        fits = result.ndim == len(shape) and all(
            found == size or (is_edit and found == 1)
            for found, size in zip(result.shape, shape, strict=True)
        )
        if not fits:
            wanted = dict(zip(self.gives, shape, strict=True))
            raise InputError(f"{what} has the shape {result.shape}, but must have {wanted}.")
        return jnp.broadcast_to(result, shape).astype(x.dtype)
