"""One `at(...)` checked against a model and a batch, as factors whose conjunction it selects."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.arrays import former_origins, sizes, spread
from jaxinterp.errors import InputError, suggest
from jaxinterp.interventions import sites
from jaxinterp.interventions.prompts import Batch
from jaxinterp.interventions.selections import At, Position
from jaxinterp.nn.outline import outline
from jaxinterp.nn.spec import Spec

Mask: TypeAlias = Any  # a NumPy array, or a JAX one when the user's own jit or vmap traces it


class Counted(enum.Enum):
    GENERATED = "generated"
    FROM_END = "counted from the end"
    FROM_START = "counted from the start"
    UNSTATED = "selected with no position"


# How a selection names a token, which decides where that token is found in another prompt: by
# counting, or by the name of a position or span. No other prompt has the GENERATED tokens.
Reading: TypeAlias = Counted | str


def readings(batch: Batch) -> list[Reading]:
    """Every way to name a token of these prompts. Those that hold at any length come first."""
    last = Counted.FROM_START, Counted.UNSTATED
    return [Counted.GENERATED, Counted.FROM_END, *batch.defined, *last]


def readings_of(position: Position, batch: Batch) -> dict[Reading, Bool[np.ndarray, " prompt"]]:
    """The prompts in which a position is read each way. Indices for each prompt may mix signs."""
    if isinstance(position, str):
        reading = Counted.GENERATED if batch.is_generated(position) else position
        return {reading: np.ones(len(batch), bool)}
    negative = batch.indices(position) < 0
    both: dict[Reading, np.ndarray] = {Counted.FROM_END: negative, Counted.FROM_START: ~negative}
    return {reading: rows for reading, rows in both.items() if rows.any()}


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def stages(spec: Spec, site: str) -> range:
    return outline(spec).stages[site]


def present_stages(spec: Spec, site: str) -> Sequence[int]:
    """Those of its `stages` that have the site. A dictionary is only in some layers."""
    return outline(spec).attached.get(site, stages(spec, site))


def full_axes(site: str) -> tuple[str, ...]:
    """The axes that masks and values are spread over. Every site gets a `layer` axis here."""
    return ("layer", "prompt", "position", *sites.features(site))


def axis_sizes(spec: Spec, batch: Batch, site: str) -> dict[str, int]:
    shared = {"layer": len(stages(spec, site)), "prompt": len(batch), "position": batch.width}
    declared = outline(spec).sites[site].sizes
    return shared | {axis: batch.width if size is None else size for axis, size in declared}


@dataclass(frozen=True)
class Box:
    """Its arrays of flags lie over `full_axes`, with size 1 where they do not vary.

    An axis of tokens has one extra entry at the end, for every token that follows the prompt.
    """

    indices: dict[str, Any]  # axis: non-negative indices; for position, its `listed_columns`
    positions: dict[Reading, Mask]  # the tokens that `position=` names each way; empty for all
    factors: list[Mask]  # one for each other axis that was given, and the user's mask


def resolve(at: At, spec: Spec, batch: Batch) -> Box:
    if at.site not in outline(spec).sites:
        raise _absent(spec, at.site)
    size, order = axis_sizes(spec, batch, at.site), full_axes(at.site)
    box = Box({}, {}, [])
    for axis, given in at.indices.items():
        if axis == "position":
            box.indices[axis] = listed_columns(given, batch)
            for reading, flags in named_tokens(given, batch).items():
                box.positions[reading] = np.expand_dims(flags, (0, *range(3, len(order))))
        elif axis == "key_position":
            keys = np.any(list(named_tokens(given, batch).values()), 0)
            box.factors.append(keys[None, :, None, None, :])
        else:
            box.indices[axis], flags = _checked(at.site, axis, given, size[axis])
            box.factors.append(flags.reshape([-1 if other == axis else 1 for other in order]))
    layers = present_stages(spec, at.site)
    if "layer" in box.indices and at.site in outline(spec).attached:
        _run_check(partial(_check_attached, at.site, layers), box.indices["layer"])
    if at.mask is not None:
        box.factors.append(_spread_mask(at, size, layers, batch))
    return box


def listed_columns(
    positions: tuple[Position, ...], batch: Batch
) -> Int[np.ndarray, "prompt n"] | None:
    """The columns of some positions in order, with -1 where a span is short of its longest.

    The generated tokens cannot be listed, so a list that has them gives None.
    """
    if any(map(batch.is_generated, positions)):
        return None
    return np.concatenate([batch.columns_of(position) for position in positions], 1)


def named_tokens(
    positions: tuple[Position, ...], batch: Batch
) -> dict[Reading, Bool[np.ndarray, "prompt width+1"]]:
    """The tokens that some positions name, for each way of naming them."""
    found: dict[Reading, np.ndarray] = {}
    for position in positions:
        if batch.is_generated(position):
            columns = np.full((len(batch), 1), batch.width)
        else:
            columns = batch.columns_of(position)
        for reading, rows in readings_of(position, batch).items():
            if reading not in found:
                found[reading] = np.zeros((len(batch), batch.width + 1), bool)
            prompts, tokens = np.nonzero(rows[:, None] & (columns >= 0))
            found[reading][prompts, columns[prompts, tokens]] = True
    return found


def _run_check(check: Callable[[Any], None], value: Any) -> None:
    """Check a value now, or if it is traced, once it is known."""
    if is_traced(value):
        jax.debug.callback(check, value)
    else:
        check(value)


def _absent(spec: Spec, site: str) -> InputError:
    if site in sites.WHY_ABSENT:
        return InputError(f"{spec.family} {sites.WHY_ABSENT[site]}")
    attached = outline(spec).attached
    hint = suggest(site, attached) if attached else "Use the model that model.attach returns."
    return InputError(f"This model has no dictionary named {site!r}. {hint}")


def _check_attached(site: str, layers: Sequence[int], given: Any) -> None:
    if len(lacking := np.setdiff1d(given, layers)):
        raise InputError(
            f"Layer {lacking[0]} has no {site!r}. Select among the layers {layers}, or attach a "
            "dictionary there."
        )


def _checked(site: str, axis: str, given: Any, size: int) -> tuple[Any, Mask]:
    """Non-negative indices and their flags. JAX would clamp a bad index without a word."""
    if is_traced(given):
        jax.debug.callback(partial(_check_range, site, axis, size), given)
        index = given % size
        return index, (index[:, None] == jnp.arange(size)).any(0)
    _check_range(site, axis, size, given)
    index, flags = np.array(given) % size, np.zeros(size, bool)
    flags[index] = True
    return index, flags


def _check_range(site: str, axis: str, size: int, given: Any) -> None:
    for index in given:
        if not -size <= index < size:
            counted = "key/value head" if axis == "head" and site in ("k", "v") else axis
            raise InputError(
                f"{axis}={index} is out of range: {site!r} has {size} {counted}s. "
                f"Use 0 to {size - 1}."
            )


def _spread_mask(at: At, size: dict[str, int], layers: Sequence[int], batch: Batch) -> Mask:
    """Along `layer`, a mask covers the model's layers, or just those that have the site."""
    order, have = full_axes(at.site), sizes(at.mask)
    is_packed = have.get("layer") == len(layers) < size["layer"]
    for axis, found in have.items():
        if found != size[axis] and not (axis == "layer" and is_packed):
            raise InputError(
                f"The mask's {axis!r} axis has size {found}, but {at.site!r} has {size[axis]} "
                "here. A mask covers whole axes."
            )
    mask = spread(at.mask, order, "The mask")
    xp = jnp if is_traced(mask) else np
    if is_packed:
        mask = xp.asarray(mask)[np.searchsorted(layers[:-1], np.arange(size["layer"]))]
    for axis in sites.TOKEN_AXES:
        if axis in have and axis not in former_origins(at.mask) and not batch.is_of_one_length:
            mask = _lined_up(at, mask, order.index(axis), batch)
    padding = [(0, int(axis in sites.TOKEN_AXES and axis in have)) for axis in order]
    return xp.pad(xp.asarray(mask), padding)


def _lined_up(at: At, mask: Mask, axis: int, batch: Batch) -> Mask:
    """Lay one token axis of a hand-made mask over prompts that differ in length."""
    others = [other for other in range(mask.ndim) if other not in (1, axis)]
    positions = np.expand_dims(batch.positions[:, : batch.width], others)
    xp = jnp if is_traced(mask) else np
    from_start = xp.take_along_axis(xp.asarray(mask), positions.clip(0), axis) & (positions >= 0)
    # Flags that fall outside a prompt show that the mask may count from its other end.
    if "prompt" in sizes(at.mask):
        strays, result = mask & (positions < 0), mask
        strays = strays & (from_start != (mask & (positions >= 0))).any()
    else:
        beyond_end = np.flip(positions, axis) < 0
        strays, result = mask & beyond_end, from_start
    _run_check(partial(_refuse_strays, at, batch), strays)
    return result


def _refuse_strays(at: At, batch: Batch, strays: Mask) -> None:
    if np.any(strays):
        row = np.argwhere(strays)[0][1]
        raise InputError(
            f"The mask of {at!r} selects a token that prompt {row} lacks: it has "
            f"{batch.lengths[row]} of the {batch.width} positions. Select tokens with position=, "
            "which counts from either end. Or give the mask a `prompt` axis, pad each row on the "
            "left, and make it False at the padding."
        )
