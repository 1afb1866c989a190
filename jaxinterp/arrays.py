"""Named arrays at the boundary. This is the only module that imports penzai."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
from penzai.core import named_axes

from jaxinterp.errors import InputError

NamedArray: TypeAlias = named_axes.NamedArray


def named(array: Any, *axes: str) -> NamedArray:
    """Name every axis of an array: `named(vector, "embed")`."""
    shape = jax.numpy.shape(array) if hasattr(array, "shape") else jax.numpy.asarray(array).shape
    if len(shape) != len(axes) or len(set(axes)) != len(axes):
        raise InputError(
            f"An array of shape {shape} needs {len(shape)} distinct names, not {axes}."
        )
    return named_axes.wrap(jax.numpy.asarray(array)).tag(*axes)


def is_named(value: object) -> bool:
    return isinstance(value, named_axes.NamedArrayBase)


def sizes(array: Any) -> dict[str, int]:
    return dict(array.named_shape)


def spread(array: Any, axes: Sequence[str], what: str) -> jax.Array:
    """The data in the order of `axes`, with size 1 for each axis that the array lacks."""
    if array.positional_shape:
        raise InputError(f"{what} has unnamed axes {array.positional_shape}. Tag all of its axes.")
    have = sizes(array)
    extra = [axis for axis in have if axis not in axes]
    if extra:
        raise InputError(f"{what} has the axis {extra[0]!r}, but only {', '.join(axes)} fit here.")
    # Inside a user's jit, known values must stay known so that they can be checked.
    with jax.ensure_compile_time_eval():
        data = array.unwrap(*[axis for axis in axes if axis in have])
        return data.reshape([have.get(axis, 1) for axis in axes])
