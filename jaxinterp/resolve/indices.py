"""Check one `at(...)` against a model and a batch, and turn each of its axes into flags.

Indices are checked on the host, because JAX would clamp a bad one without a word. The result is a
few small boolean arrays whose conjunction is what the `at` selects.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.errors import InputError
from jaxinterp.interventions import sites
from jaxinterp.interventions.arrays import former_origins, is_traced, sizes, spread
from jaxinterp.interventions.prompts import Batch
from jaxinterp.interventions.selections import At
from jaxinterp.nn.context import AnyArray
from jaxinterp.nn.layout import SiteLayout
from jaxinterp.nn.outline import outline
from jaxinterp.nn.spec import Spec
from jaxinterp.resolve.anchors import PositionAnchor, listed_columns, named_tokens

# These are NumPy arrays, or JAX ones where the user's own jit or vmap traces them.
Mask: TypeAlias = Bool[AnyArray, "prompt column *features"]
Flags: TypeAlias = Bool[AnyArray, "layer prompt position *features"]
Indices: TypeAlias = Int[AnyArray, " n"]


@dataclass(frozen=True)
class ResolvedAt:
    """The flags lie over the site's `full_axes`, with size 1 where they do not vary.

    An axis of tokens has one extra entry at the end, for every token that follows the prompt.
    """

    indices: dict[str, Indices | None]  # by axis, not negative. For position, its `listed_columns`.
    positions: dict[PositionAnchor, Flags]  # the tokens that `position=` names; empty for all
    factors: list[Flags]  # one for each other axis that was given, and the user's mask
    features: frozenset[str]  # the axes that it narrows. A layer without one is not selected.


def axis_sizes(spec: Spec, batch: Batch, site: str, stages: Sequence[int]) -> dict[str, int]:
    """Give the size of each of a site's `full_axes` in some stages: 1 if they lack the axis."""
    layout = outline(spec).site(site)
    declared = layout.sizes_in(stages)
    shared = {"layer": spec.layers if layout.has_layers else 1, "prompt": len(batch)}
    features = {axis: declared.get(axis, 1) or batch.width for axis in layout.features}
    return shared | {"position": batch.width} | features


def resolve_at(at: At, spec: Spec, batch: Batch) -> ResolvedAt:
    layout, masked = outline(spec).site(at.site), {} if at.mask is None else sizes(at.mask)
    for axis in (*at.indices, *masked):
        layout.require_axis(axis)
    order, widest = layout.full_axes, axis_sizes(spec, batch, at.site, layout.stages)
    narrowed = frozenset({*at.indices, *masked}) & set(layout.features)
    resolved = ResolvedAt({}, {}, [], narrowed)
    stages = _named_stages(at, layout, spec.layers, narrowed)
    size = axis_sizes(spec, batch, at.site, stages)
    for axis, given in at.indices.items():
        if axis == "position":
            resolved.indices[axis] = listed_columns(given, batch)
            for anchor, flags in named_tokens(given, batch).items():
                resolved.positions[anchor] = np.expand_dims(flags, (0, *range(3, len(order))))
        elif axis == "key_position":
            keys = np.any(list(named_tokens(given, batch).values()), 0)
            resolved.factors.append(np.expand_dims(keys, (0, *range(2, len(order) - 1))))
        else:
            _require_one_end(at, axis, layout, stages)
            index = resolved.indices[axis] = _checked(at.site, axis, given, size[axis])
            along = _as_flags(index, widest[axis])
            resolved.factors.append(along.reshape([-1 if other == axis else 1 for other in order]))
    if at.mask is not None:
        resolved.factors.append(_spread_mask(at, layout, size, widest, batch))
    return resolved


def _named_stages(at: At, layout: SiteLayout, layers: int, axes: frozenset[str]) -> list[int]:
    """The stages that `layer=` names, or else all that have the site and the axes."""
    having = [stage for stage in layout.stages if axes <= layout.sizes_at(stage).keys()]
    if "layer" not in at.indices:
        return having
    named = _checked(at.site, "layer", at.indices["layer"], layers)
    what = f"{at.site!r}" if having == layout.stages else f"{at.site!r} with {' and '.join(axes)}"
    if len(having) < layers:
        _run_check(partial(_check_layers, what, having), named)
    return having if is_traced(named) else named.tolist()


def _run_check(check: Callable[[AnyArray], None], value: AnyArray) -> None:
    """Check a value now, or if it is traced, once it is known."""
    if is_traced(value):
        jax.debug.callback(check, value)
    else:
        check(value)


def _check_layers(what: str, having: Sequence[int], named: Indices) -> None:
    if len(lacking := np.setdiff1d(named, having)):
        raise InputError(f"Layer {lacking[0]} has no {what}. Select among the layers {having}.")


def _require_one_end(at: At, axis: str, layout: SiteLayout, stages: Sequence[int]) -> None:
    if axis == "layer" or len({layout.sizes_at(stage)[axis] for stage in stages}) == 1:
        return
    if is_traced(at.indices[axis]) or min(at.indices[axis]) < 0:
        raise InputError(
            f"The layers of {at!r} differ in their number of {axis}s, so those cannot be counted "
            "from the end or traced. Count from 0, or select layers that are alike."
        )


def _checked(site: str, axis: str, given: Indices, size: int) -> Indices:
    """Refuse indices that are out of range, and count the others from 0."""
    _run_check(partial(_check_range, site, axis, size), given)
    return (given if is_traced(given) else np.array(given)) % size


def _check_range(site: str, axis: str, size: int, given: Indices) -> None:
    for index in given:
        if not -size <= index < size:
            counted = "key/value head" if axis == "head" and site in ("k", "v") else axis
            raise InputError(
                f"{axis}={index} is out of range: {site!r} has {size} {counted}s. "
                f"Use 0 to {size - 1}."
            )


def _as_flags(index: Indices, size: int) -> Bool[AnyArray, " size"]:
    if is_traced(index):
        return (index[:, None] == jnp.arange(size)).any(0)
    return np.bincount(index, minlength=size) > 0


def _spread_mask(
    at: At, layout: SiteLayout, size: dict[str, int], widest: dict[str, int], batch: Batch
) -> Flags:
    """Along `layer`, a mask covers the model's layers, or just those that have the site."""
    order, have = layout.full_axes, sizes(at.mask)
    is_packed = have.get("layer") == len(layout.stages) < size["layer"]
    for axis, given in have.items():
        if given != size[axis] and not (axis == "layer" and is_packed):
            raise InputError(
                f"The mask's {axis!r} axis has size {given}, but {at.site!r} has {size[axis]} "
                "here. A mask covers whole axes."
            )
    mask: Flags = spread(at.mask, order, "The mask")
    xp = jnp if is_traced(mask) else np
    mask = xp.asarray(mask)
    if is_packed:
        mask = mask[np.searchsorted(layout.stages[:-1], np.arange(size["layer"]))]
    for axis in sites.TOKEN_AXES:
        if axis in have and axis not in former_origins(at.mask) and not batch.is_of_one_length:
            mask = _lined_up(at, mask, order.index(axis), batch)
    growth = {axis: widest[axis] - size[axis] + (axis in sites.TOKEN_AXES) for axis in have}
    return xp.pad(mask, [(0, growth.get(axis, 0)) for axis in order])


def _lined_up(at: At, mask: Flags, axis: int, batch: Batch) -> Flags:
    """Lay one token axis of a hand-made mask over prompts that differ in length."""
    others = [other for other in range(mask.ndim) if other not in (1, axis)]
    positions = np.expand_dims(batch.positions[:, : batch.width], others)
    xp = jnp if is_traced(mask) else np
    from_start = xp.take_along_axis(mask, positions.clip(0), axis) & (positions >= 0)
    # Flags that fall outside a prompt show that the mask may count from its other end.
    if "prompt" in sizes(at.mask):
        strays, result = mask & (positions < 0), mask
        strays = strays & (from_start != (mask & (positions >= 0))).any()
    else:
        beyond_end = np.flip(positions, axis) < 0
        strays, result = mask & beyond_end, from_start
    _run_check(partial(_refuse_strays, at, batch), strays)
    return result


def _refuse_strays(at: At, batch: Batch, strays: Flags) -> None:
    if np.any(strays):
        row = np.argwhere(strays)[0][1]
        raise InputError(
            f"The mask of {at!r} selects a token that prompt {row} lacks: it has "
            f"{batch.lengths[row]} of the {batch.width} positions. Select tokens with position=, "
            "which counts from either end. Or give the mask a `prompt` axis, pad each row on the "
            "left, and make it False at the padding."
        )
