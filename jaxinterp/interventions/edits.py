"""Edits: what to do to a selection. They are values, and are checked when a model runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray, is_named
from jaxinterp.interventions.selections import Selection, as_selection
from jaxinterp.interventions.sites import is_whole

Values = float | jax.typing.ArrayLike | NamedArray


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Edit:
    """A change to selected activations, to be applied when a model runs.

    Make one with `ji.patch`, `ji.mean`, `ji.zero`, `ji.add`, `ji.scale`, `ji.noise`,
    `ji.project_out` or `ji.apply`. Pass any number of edits after the prompts to `ji.Model.run`,
    `ji.Model.record`, `ji.Model.generate` or `ji.measure`. They apply in the order given, and only
    to that call.

    Example:
        >>> model = ji.load("embedded")
        >>> prompts = ["12+34=", "50+27="]
        >>> head = ji.at("z", layer=0, head=2)
        >>> z = model.record(prompts, head, ji.zero(head), ji.add(head, 3.0), labelled=True)
        >>> print(z.min().item(), z.max().item())
        3.0 3.0

    Notes:
        - Tokens may follow the prompt, either generated or as a teacher-forced answer.
          `position=-1` is then still the prompt's last token. An edit with no position also changes
          the tokens that follow.
        - The first token of an answer is chosen at position -1, so an edit at
          `position="generated"` changes only the later tokens. `position=[-1, "generated"]` changes
          all of them.
        - An edit at `position="generated"` gives a warning if no token follows the prompt.
        - An edit is a pytree, so it can pass through `jax.jit`, `jax.vmap` and `jax.grad`. JAX may
          trace its values, weights and masks, and its layer, head and neuron indices. Tokens,
          positions and seeds are checked on the host, so they may not be traced.
        - `ji.measure` and `ji.sweep` return xarray objects and cannot be traced. Differentiate the
          logits of `ji.Model.run`, or use `ji.score`, which also takes traced tokens.
    """

    kind: str = field(metadata={"static": True})
    where: Selection = field(metadata={"static": True})
    value: Values | dict[str, Values] | None = None  # a dict is by site
    subspace: Values | None = None
    given: Given | None = field(default=None, metadata={"static": True})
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
    """Replace the selected activations by their values on other prompts.

    This is activation patching. The prompts that the model runs are the base prompts, and the
    prompts that supply the new values are the source prompts.

    Args:
        where: The activations to replace, from `ji.at`.
        source: The source prompts: one for each base prompt, or one for all. It may also be a
            recording from `ji.Model.record`, any other NamedArray, or a number.
        subspace: Directions to patch along, leaving the rest of the activation as it is. Give a
            vector over the site's last axis, or a NamedArray of several vectors along an axis named
            `direction`. The vectors need not be orthogonal or of length 1.
        weight: How far to move toward the source. The result is
            `(1 - weight) * base + weight * source`. Give a number, a vector over the site's last
            axis, or a NamedArray.

    Returns:
        A `ji.Edit`.

    Example:
        Patching one head moves the logit difference toward the answers of the source prompts.

        >>> model = ji.load("embedded")
        >>> prompts, source = ["12+34=", "50+27="], ["41+34=", "13+27="]
        >>> metric = ji.metrics.logit_diff(["46", "77"], ["75", "40"])
        >>> edit = ji.patch(ji.at("z", layer=0, head=2), source)
        >>> print(ji.measure(model, prompts, metric=metric).values.round())
        [30. 20.]
        >>> print(ji.measure(model, prompts, edit, metric=metric).values.round())
        [  1. -13.]

    Notes:
        The way that you give the position decides which source token is copied.

        - `position=-1` copies from the source's last token, and every negative index counts from
          the end of the source.
        - `position=3` copies from the source's token 3, and needs a source as long as its base
          prompt. So does a selection with no position, with a mask, or made with `~`.
        - `position="subject"` copies from the token that the source's `ji.Prompts` calls "subject".
          If the source lacks the name, the same index is used, and the lengths must be equal.
        - A span is copied token by token, and must be as long in the source as in the base prompt.
        - Each part of `a | b` follows its own rule, as separate edits would. In `a & b`, a part
          with no position follows the other part. If two rules find different source tokens for one
          base token, the edit is refused.
        - In a sweep, each cell is the edit narrowed to that cell. Cell 1 of `position` follows the
          rule for `position=1`.
        - At the sites `scores` and `pattern`, the keys must line up too, so a source must be as
          long as its base prompt. A `key_position` that would find other keys in the source is
          refused.

        Tokens that follow the prompt need source values too.

        - When a metric scores an answer of several tokens, the source is followed by the same
          answer tokens as the base prompt.
        - A recording of prompts has no values for the tokens that follow. During generation, source
          prompts have none either. Such a patch is refused, so give it a position, or
          `position="prompt"`. A value with no `position` axis can be patched into any token.

        A recording, labelled or not, remembers its site, layers, heads, neurons and prompts. These
        rules hold for recordings given to `ji.patch`, `ji.mean`, `ji.add` and `ji.scale`.

        - A recording is lined up with the base prompts as the recorded prompts would be.
        - Each selected index takes the value recorded at that index, in whatever order you
          recorded.
        - If you recorded a single index, the recording lacks that axis, and its value goes to every
          selected index. Use this to move an activation to another layer, head or position.
        - The edit is refused if it needs an index that was not recorded, a padding token, or one of
          the zeros that fill a recording outside its selection.
        - `ji.patch` and `ji.mean` refuse a recording of another site. The exception is one layer of
          the residual stream, which may go to the residual stream of another layer.

        Arithmetic, indexing and `jax.jit` turn a recording into an array that has lost those
        indices.

        - Each axis of such an array must have the site's full size, or be just what a recording of
          `where` would have. A full `position` axis lines up with the left-padded prompts.
        - The array is refused if its axes show that it would be misplaced. If you recorded layers
          [2, 0], doubled the values and patch layers [0, 2], you get an error instead of swapped
          layers.
    """
    return replace(_replacing("patch", where, source, subspace), weight=weight)


def mean(where: Selection, reference: Any) -> Edit:
    """Replace the selected activations by their mean over reference prompts.

    This is mean ablation. Each position gets its own mean.

    Args:
        where: The activations to replace, from `ji.at`.
        reference: The prompts to average over, in any number. It may also be a recording from
            `ji.Model.record` or `ji.Model.record_mean`.

    Returns:
        A `ji.Edit`.

    Example:
        After mean ablation, the head has the same output on both prompts.

        >>> model = ji.load("embedded")
        >>> prompts, source = ["12+34=", "50+27="], ["41+34=", "13+27="]
        >>> head = ji.at("z", layer=0, head=2)
        >>> z = model.record(prompts, head, ji.mean(head, source), labelled=True)
        >>> np.allclose(z.sel(prompt=0), z.sel(prompt=1))
        True

    Notes:
        The way that you give the position decides which reference tokens are averaged.

        - A negative index counts from the end of each reference, and any other index from its
          start. References that are too short are left out of that mean.
        - A selection with no position, with a mask, or made with `~` counts from the end.
        - A name finds the token of that name in each reference. If the references lack the name,
          the same index is used, and all lengths must be equal.
        - A span is averaged token by token, and must have the same length everywhere.
        - At the sites `scores` and `pattern`, the keys of references of other lengths are counted
          from the end. A `key_position` that would find other keys than those is refused.
        - With a position that differs by prompt, every reference prompt is read at the index of the
          edited prompt. A recording at such positions is averaged as it stands, with each recorded
          prompt at its own position.

        Tokens that follow the prompt need a mean too.

        - When a metric scores an answer of several tokens, each reference is followed by the same
          answer tokens. Those tokens are run once for every reference and every distinct answer.
        - Reference prompts have no values for generated tokens, so `ji.Model.generate` refuses the
          edit there. Edit `position="prompt"` with the reference prompts. Then edit
          `position="generated"` with a mean that has no `position` axis, such as
          `ji.Model.record_mean` gives at `position=-1`.

        The entry of `ji.patch` has the rules for recordings, and for selections joined by `|` or
        `&`.
    """
    return _replacing("mean", where, reference, None)


def zero(where: Selection) -> Edit:
    """Set the selected activations to zero.

    Args:
        where: The activations to ablate, from `ji.at`.

    Returns:
        A `ji.Edit`.

    Example:
        Ablating one head lowers the logit difference.

        >>> model = ji.load("embedded")
        >>> prompts = ["12+34=", "50+27="]
        >>> metric = ji.metrics.logit_diff(["46", "77"], ["75", "40"])
        >>> edit = ji.zero(ji.at("z", layer=0, head=2))
        >>> print(ji.measure(model, prompts, metric=metric).values.round())
        [30. 20.]
        >>> print(ji.measure(model, prompts, edit, metric=metric).values.round())
        [-1. 11.]
    """
    return Edit("zero", as_selection(where), 0.0)


def add(where: Selection, value: Values) -> Edit:
    """Add a value to the selected activations, as in steering.

    Args:
        where: The activations to change, from `ji.at`.
        value: A number, a vector over the site's last axis, or a NamedArray over any of the site's
            axes. The entry of `ji.patch` has the rules for a recording.

    Returns:
        A `ji.Edit`.

    Example:
        >>> model = ji.load("embedded")
        >>> prompts = ["12+34=", "50+27="]
        >>> head = ji.at("z", layer=0, head=2)
        >>> before = model.record(prompts, head, labelled=True)
        >>> after = model.record(prompts, head, ji.add(head, 3.0), labelled=True)
        >>> print(round((after - before).mean().item(), 2))
        3.0
    """
    return Edit("add", as_selection(where), value)


def scale(where: Selection, factor: Values) -> Edit:
    """Multiply the selected activations by a factor.

    Args:
        where: The activations to change, from `ji.at`.
        factor: A number, a vector over the site's last axis, or a NamedArray over any of the site's
            axes. The entry of `ji.patch` has the rules for a recording.

    Returns:
        A `ji.Edit`.

    Example:
        >>> model = ji.load("embedded")
        >>> prompts = ["12+34=", "50+27="]
        >>> head = ji.at("z", layer=0, head=2)
        >>> before = model.record(prompts, head, labelled=True)
        >>> after = model.record(prompts, head, ji.scale(head, 0.5), labelled=True)
        >>> print(round((after.max() / before.max()).item(), 2))
        0.5
    """
    return Edit("scale", as_selection(where), factor)


def noise(where: Selection, std: Values, seed: int = 0) -> Edit:
    """Add Gaussian noise to the selected activations.

    Args:
        where: The activations to change, from `ji.at`.
        std: The standard deviation of the noise: a number, a vector over the site's last axis, or a
            NamedArray.
        seed: A whole number from 0 to `2**32 - 1`. The same seed gives the same noise.

    Returns:
        A `ji.Edit`.

    Raises:
        InputError: The seed is out of range, or `std` is a negative or non-finite number.

    Example:
        >>> model = ji.load("embedded")
        >>> prompts = ["12+34=", "50+27="]
        >>> head = ji.at("z", layer=0, head=2)
        >>> before = model.record(prompts, head, labelled=True)
        >>> after = model.record(prompts, head, ji.noise(head, std=3.0), labelled=True)
        >>> print(round((after - before).std().item()))
        3

    Notes:
        - The noise on an activation depends only on the seed, the site, the layer, the prompt's
          index in the call and the activation's place in that prompt. So it is the same in every
          tool, in every cell of a sweep, and however the work is split into chunks or over devices.
        - To average over several draws, repeat the prompts.
    """
    if not is_whole(seed, 0) or seed >= 2**32:
        raise InputError(f"seed={seed!r:.80} must be a whole number from 0 to 2**32 - 1.")
    if isinstance(std, int | float | np.number) and not 0 <= float(std) < np.inf:
        raise InputError(f"std={std!r} must be a finite number, 0 or more.")
    return Edit("noise", as_selection(where), std, seed=int(seed))


def project_out(where: Selection, directions: Values) -> Edit:
    """Remove one or more directions from the selected activations.

    Args:
        where: The activations to change, from `ji.at`.
        directions: A vector over the site's last axis, or a NamedArray of several vectors along an
            axis named `direction`. The vectors need not be orthogonal or of length 1.

    Returns:
        A `ji.Edit`.

    Example:
        After the edit, the head's output is orthogonal to the direction.

        >>> model = ji.load("embedded")
        >>> prompts = ["12+34=", "50+27="]
        >>> head, direction = ji.at("z", layer=0, head=2), np.ones(model.spec.head_dim)
        >>> z = model.record(prompts, head, ji.project_out(head, direction), labelled=True)
        >>> np.allclose(z.values @ direction, 0, atol=1e-4)
        True
    """
    if directions is None:
        raise InputError("project_out needs directions: a vector over the site's last axis.")
    return Edit("project_out", as_selection(where), 0.0, directions)


def apply(where: Selection, fn: Callable[[NamedArray], NamedArray]) -> Edit:
    """Change the selected activations with a function of your own.

    Args:
        where: The activations to change, from `ji.at`.
        fn: A JAX function that takes a NamedArray and returns one with the same axes. It is given
            the whole site of one layer, with the axes `prompt`, `position` and the site's own. Only
            the selected part of its result is used.

    Returns:
        A `ji.Edit`.

    Example:
        This edit sets a head's negative outputs to zero.

        >>> model = ji.load("embedded")
        >>> prompts = ["12+34=", "50+27="]
        >>> head = ji.at("z", layer=0, head=2)
        >>> rectify = ji.apply(head, lambda z: (z + abs(z)) / 2)
        >>> print(model.record(prompts, head, rectify, labelled=True).min().item())
        0.0

    Notes:
        - `fn` sees zeros at padding.
        - `fn` is called separately for each token that follows the prompt.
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
