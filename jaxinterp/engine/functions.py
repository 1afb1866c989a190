"""Check a user's function, and make it a static argument of jitted code that is never stale."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import is_named, is_traced, named, spread

_KEY = jax.dtypes.prng_key


@dataclass(frozen=True)
class UserFunction:
    """A function of a NamedArray, called on plain arrays.

    jit knows a function by its identity alone, so one that reads a global or a closure would go on
    using the first value that it saw. `fingerprint` holds what it computes now, and stands for
    the function, so that a lambda that is written in a loop compiles once.
    """

    fn: Callable[[Any], Any] = field(compare=False)
    takes: tuple[str, ...]
    gives: tuple[str, ...]
    prompts: int  # how many it must see. A chunk may have more, to fill out a mesh.
    fingerprint: object = None

    @classmethod
    def of(
        cls,
        fn: Callable[[Any], Any],
        takes: tuple[str, ...],
        gives: tuple[str, ...],
        example: jax.ShapeDtypeStruct,
    ) -> "UserFunction":
        plain = cls(fn, takes, gives, example.shape[0])
        programs = plain._programs(example)
        if takes == gives:  # an edit also sees each token after the prompt alone, if it reaches any
            with contextlib.suppress(Exception):
                shape = example.shape[0], 1, *example.shape[2:]
                programs += plain._programs(jax.ShapeDtypeStruct(shape, example.dtype))
        text = str(programs)
        digest = hashlib.sha256(text.encode())
        for constant in _constants(programs):
            if isinstance(constant, jax.core.Tracer):
                return replace(plain, fingerprint=object())
            if isinstance(constant, jax.Array) and jnp.issubdtype(constant.dtype, _KEY):
                constant = jax.random.key_data(constant)
            digest.update(np.asarray(constant).tobytes())
        # The program does not show what a callback does, so only the same function may share it.
        is_opaque = "callback" in text or any(program.effects for program in programs)
        return replace(plain, fingerprint=(digest.digest(), fn if is_opaque else None))

    def _programs(self, example: jax.ShapeDtypeStruct) -> list[ClosedJaxpr]:
        programs = [jax.make_jaxpr(lambda x: self(x))(example)]  # a new lambda, so it is traced
        # A custom derivative is not part of the program, and may close over values of its own.
        if "custom_" in str(programs):
            with contextlib.suppress(TypeError, ValueError):  # then nothing can differentiate it
                programs.append(jax.make_jaxpr(jax.grad(lambda x: self(x).sum()))(example))
        return programs

    def __call__(self, x: jax.Array) -> jax.Array:
        if len(x) == self.prompts:
            return self._checked(x)
        result = self._checked(x[: self.prompts])
        return jnp.pad(result, [(0, len(x) - self.prompts), *[(0, 0)] * (result.ndim - 1)])

    def require_separate_prompts(self, example: jax.ShapeDtypeStruct) -> None:
        """Refuse a function whose result for one prompt depends on the others."""
        x = np.random.default_rng(0).normal(size=example.shape).astype(example.dtype)
        with jax.ensure_compile_time_eval():
            for row in (0, len(x) - 1):
                alone = x * np.expand_dims(np.arange(len(x)) == row, tuple(range(1, x.ndim)))
                same = jnp.array_equal(self(x)[row], self(alone)[row], equal_nan=True)
                if not is_traced(same) and not same:
                    raise InputError(
                        "This function of ji.apply mixes the prompts, and a wrapped module runs "
                        "prompts of different lengths apart. Give it prompts of one length."
                    )

    def _checked(self, x: jax.Array) -> jax.Array:
        what = f"The result of {getattr(self.fn, '__name__', 'your function')}"
        shape = tuple(x.shape[self.takes.index(axis)] for axis in self.gives)
        try:
            result = self.fn(named(x, *self.takes))
        except (TypeError, IndexError, ValueError, AttributeError) as error:
            axes = ", ".join(map(repr, self.takes))
            raise InputError(
                f"{what} could not be computed: {str(error).strip():.300}\nIt is given a "
                f"NamedArray. Index that by name, as in x[{{{self.takes[-1]!r}: 0}}], or take a "
                f"plain array with x.unwrap({axes}) and name the result with ji.named."
            ) from error
        # An edit may broadcast, but a metric without a `prompt` axis has mixed the prompts.
        is_edit = self.takes == self.gives
        if is_named(result):
            result = spread(result, self.gives, what)
        elif is_edit or not hasattr(result, "shape"):
            raise InputError(f"{what} is a {type(result).__name__}. Return a NamedArray.")
        fits = result.ndim == len(shape) and all(
            length == size or (is_edit and length == 1)
            for length, size in zip(result.shape, shape, strict=True)
        )
        if not fits:
            wanted = dict(zip(self.gives, shape, strict=True))
            raise InputError(f"{what} has the shape {result.shape}, but must have {wanted}.")
        return jnp.broadcast_to(result, shape).astype(x.dtype)


def _constants(part: object) -> Iterator[Any]:
    """The values in a program, which its text leaves out, down through jitted helpers and loops."""
    if isinstance(part, ClosedJaxpr):
        yield from part.consts
        part = part.jaxpr
    if isinstance(part, Jaxpr):
        yield from _constants(part.outvars)
        for equation in part.eqns:
            yield from _constants([*equation.invars, *equation.params.values()])
    elif isinstance(part, Literal):
        yield part.val
    elif isinstance(part, list | tuple):
        for item in part:
            yield from _constants(item)
