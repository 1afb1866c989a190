"""Edits: what to do to a selection. They are values, and are checked when a model runs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray, is_named
from jaxinterp.interventions.selections import Selection, as_selection

Values = float | jax.typing.ArrayLike | NamedArray


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Edit:
    """Made by `patch`, `mean`, `zero`, `add`, `scale`, `noise`, `project_out` or `apply`.

    It is a pytree of its values, so it can be passed through `jax.jit` and `jax.grad`.
    """

    kind: str = field(metadata={"static": True})
    where: Selection = field(metadata={"static": True})
    value: Values | dict[str, Values] | None = None  # a dict is by site
    subspace: Values | None = None
    given: "Given | None" = field(default=None, metadata={"static": True})
    weight: Values | None = None  # of a patch
    seed: int | None = field(default=None, metadata={"static": True})  # of noise

    def __repr__(self) -> str:
        return f"{self.kind}({self.where!r})"


@dataclass(frozen=True, eq=False)
class Given:
    """Prompts or a function, compared by identity so that jit can hold them as static."""

    item: Any


def patch(
    where: Selection, source: Any, *, subspace: Values | None = None, weight: Values | None = None
) -> Edit:
    """Replace the selection by its values on the `source` prompts, by a recording or a number.

    There is one source for each prompt, or one for all. A token is found in the source the way that
    the selection names it: by name, from the end, or by index if the lengths are equal. For an
    answer of several tokens, the source is followed by the same tokens as the prompt. With
    `subspace` (a vector over the site's last axis, or a NamedArray of several along `direction`),
    only that part is replaced. With `weight` (a number, a vector over that axis or a NamedArray),
    the result is (1 - weight) * base + weight * source.
    """
    return replace(_replacing("patch", where, source, subspace), weight=weight)


def mean(where: Selection, reference: Any) -> Edit:
    """Replace the selection by its mean, position by position, over the `reference` prompts.

    `reference` may also be recorded values, such as those of `Model.record_mean`. For an answer of
    several tokens, each reference prompt is followed by the same tokens as the prompt.
    """
    return _replacing("mean", where, reference, None)


def zero(where: Selection) -> Edit:
    """Set the selection to zero."""
    return Edit("zero", as_selection(where), 0.0)


def add(where: Selection, value: Values) -> Edit:
    """Add a number, a vector over the site's last axis, or a NamedArray."""
    return Edit("add", as_selection(where), value)


def scale(where: Selection, factor: Values) -> Edit:
    """Multiply by a number, a vector over the site's last axis, or a NamedArray."""
    return Edit("scale", as_selection(where), factor)


def noise(where: Selection, std: Values, seed: int = 0) -> Edit:
    """Add Gaussian noise. `std` is a number, a vector over the site's last axis, or a NamedArray.

    An entry's draw follows from the seed, its site and layer, its prompt's index and its place in
    that prompt. So it is the same in every cell of a sweep, and however the work is divided.
    """
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise InputError(f"seed={seed!r:.80} must be a whole number from 0 to 2**32 - 1.")
    if isinstance(std, int | float | np.number) and not 0 <= float(std) < np.inf:
        raise InputError(f"std={std!r} must be a finite number, 0 or more.")
    return Edit("noise", as_selection(where), std, seed=int(seed))


def project_out(where: Selection, directions: Values) -> Edit:
    """Remove the part that lies along a vector, or in the span of several along `direction`."""
    if directions is None:
        raise InputError("project_out needs directions: a vector over the site's last axis.")
    return Edit("project_out", as_selection(where), 0.0, directions)


def apply(where: Selection, fn: Callable[[NamedArray], NamedArray]) -> Edit:
    """Edit with any JAX function of a NamedArray.

    `fn` sees one layer's whole site (prompt, position, ...), with zeros at padding, and its result
    is kept inside the selection. Each token that follows the prompt is a call of its own.
    """
    if not callable(fn):
        raise InputError(f"apply needs a function of a NamedArray, but got {fn!r}.")
    return Edit("apply", as_selection(where), given=Given(fn))


NestedEdits = Edit | Sequence["NestedEdits"] | None


def as_edits(edits: NestedEdits) -> tuple[Edit, ...]:
    """One edit, or any nesting of lists of them, as a flat tuple."""
    if edits is None:
        return ()
    if isinstance(edits, list | tuple):
        return tuple(edit for item in edits for edit in as_edits(item))
    if not isinstance(edits, Edit):
        raise InputError(f"Expected an edit, such as zero(at(...)), but got {edits!r}.")
    return (edits,)


def _replacing(kind: str, where: Selection, source: Any, subspace: Values | None) -> Edit:
    if source is None:
        raise InputError(f"{kind} needs prompts or recorded values, but got None.")
    # A pandas column may have a dtype that is not NumPy's.
    dtype = getattr(source, "dtype", None)
    inexact = isinstance(dtype, np.dtype) and jax.numpy.issubdtype(dtype, jax.numpy.inexact)
    is_recordings = isinstance(source, dict) and "input_ids" not in source
    if is_named(source) or is_recordings or inexact or isinstance(source, int | float | np.integer):
        return Edit(kind, as_selection(where), source, subspace)
    return Edit(kind, as_selection(where), None, subspace, Given(source))
