"""Work out which position of some given values each edited token takes, or else refuse."""

from dataclasses import dataclass

import jax
import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray, former_origins, is_traced, origin_of, sizes
from jaxinterp.resolve import pairing
from jaxinterp.resolve.anchors import Counted, named_tokens
from jaxinterp.resolve.origins import Origin, position_labels
from jaxinterp.resolve.pairing import SourceColumns
from jaxinterp.resolve.placing.target import BY_ORDER_ALONE, HOW_TO_MOVE, Target
from jaxinterp.resolve.requests import HIDDEN_SCORE
from jaxinterp.resolve.values import entries_by_size, entries_in_order


@dataclass(frozen=True)
class Positions:
    """For each token of the prompts, the entry that it takes along the values' `position` axis."""

    entries: SourceColumns | None = None
    # For a mean, [reference, entry]: the position to take of each recorded prompt, or -1 for none.
    averaged: np.ndarray | None = None


def place_positions(value: NamedArray, data: jax.Array, target: Target) -> Positions:
    former = former_origins(value)
    origin = former.get("position")
    if origin_of(value) is not None:
        return _by_origin(origin_of(value), data, target)
    entries = entries_by_size(data.shape[2], target.region, target.site, target.what)
    _require_one_value_each(data, entries, target)
    if origin is None and data.shape[2] == target.size("position") and "prompt" not in sizes(value):
        target.require_one_length("position")
    if origin is not None and (origin.averaged or former.get("prompt") is origin):
        if _differ(_by_origin(origin, data, target), entries, origin, target):
            raise target.lost_indices("other tokens, or padding, in these places")
    elif target.kind in ("patch", "mean"):
        _refuse_seeming_padding(data, entries, origin, target)
    return Positions(entries)


def _by_origin(origin: Origin, data: jax.Array, target: Target) -> Positions:
    batch, selected = target.region.batch, target.region.indices(target.site, "position")
    given = () if selected is None else target.region.positions(target.site)[0]
    edited, held = ({p for p in ps if isinstance(p, int | str)} for ps in (given, origin.positions))
    has_span = any(map(batch.is_span, given)) or any(map(origin.batch.is_span, origin.positions))
    if not given or len(given) != len(origin.positions) or edited & held or has_span:
        return _paired(origin, target)
    # As many positions, and none of them spelled alike. Those given for each prompt go in order.
    in_order = entries_in_order(np.asarray(selected), target.size("position"))
    try:
        paired = _paired(origin, target)
    except InputError:
        if edited or held:
            raise InputError(
                f"{target.what} were recorded at the positions {origin.labels('position')}, but "
                f"the edit is at {position_labels(given, batch)}. {HOW_TO_MOVE}"
            ) from None
        _require_one_value_each(data, in_order, target)
        return Positions(in_order)
    if _differ(paired, in_order, origin, target):
        raise InputError(
            f"{target.what} were recorded at the positions {origin.labels('position')}, which are "
            f"the selected ones in another order. Record them in this one. {BY_ORDER_ALONE}"
        )
    return paired


def _differ(paired: Positions, entries: SourceColumns, origin: Origin, target: Target) -> bool:
    """Whether plain `entries` into a recording take other tokens than `paired` does."""
    assert paired.entries is not None
    columns = origin.columns
    if not target.takes_mean(origin):
        rows = np.arange(target.size("prompt"))[:, None] % len(columns)
        differs = columns[rows, paired.entries] != columns[rows, entries]
    elif paired.averaged is None:
        number = _matching_entries(columns, columns)
        differs = number[paired.entries] != number[entries]
    else:
        wanted = np.take_along_axis(columns, paired.averaged, 1)
        number = np.where((paired.averaged >= 0).all(0), _matching_entries(columns, wanted), -1)
        differs = number[paired.entries] != _matching_entries(columns, columns)[entries]
    return bool((differs & (paired.entries >= 0)).any())


def _paired(origin: Origin, target: Target) -> Positions:
    """As the recorded prompts would be paired, had they been given themselves."""
    if not target.takes_mean(origin):
        return _paired_as_source(origin, target)
    base = target.region.batch
    pairs = pairing.pair_with_reference(base, origin.batch, target.layout, target.by_anchor)
    selected = pairs.entries >= 0
    if origin.averaged:
        entries = _matching_entries(origin.columns, pairs.columns)[pairs.entries]
        _refuse_lacking(selected & (entries < 0), target)
        return Positions(np.where(selected, entries, -1))
    averaged = np.take_along_axis(_entry_of_column(origin), pairs.columns, 1)
    incomplete = ((pairs.columns >= 0) & (averaged < 0)).max(0)
    _refuse_lacking(selected & incomplete[pairs.entries], target)
    return Positions(pairs.entries, averaged)


def _paired_as_source(origin: Origin, target: Target) -> Positions:
    base, site = target.region.batch, target.layout
    source, rows = pairing.paired(base, origin.batch), np.arange(len(base)) % len(origin.batch)
    from_start = named_tokens(origin.positions, origin.batch).get(Counted.FROM_START)
    listed = False if from_start is None else from_start[rows, :-1]
    pairs = pairing.pair_with_source(target.codec, base, source, site, target.by_anchor, listed)
    entries = _entry_of_column(origin)[rows[:, None], pairs.columns]
    _refuse_lacking((pairs.columns >= 0) & (entries < 0), target)
    return Positions(entries)


def _refuse_lacking(lacking: np.ndarray, target: Target) -> None:
    if lacking.any():
        _, row, column = np.argwhere(lacking)[0]
        raise InputError(
            f"The edit needs token {target.region.batch.positions[row, column]} of prompt {row}, "
            f"which the recording lacks. {target.what} must be recorded with the edit's own "
            "position=, or pass the source prompts."
        )


def _entry_of_column(origin: Origin) -> np.ndarray:
    """[prompt, width + 1]: where a recording holds each column, or -1. Column -1 gives -1."""
    return entries_in_order(origin.columns, origin.batch.width + 1)[0]


def _matching_entries(held: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each set of columns in `wanted` [reference, n], the same set in `held`, or -1."""
    entries = {tuple(columns): entry for entry, columns in enumerate(held.T.tolist())}
    return np.array([entries.get(tuple(columns), -1) for columns in wanted.T.tolist()])


def _require_one_value_each(data: jax.Array, entries: SourceColumns, target: Target) -> None:
    """Refuse two different values for two listed positions that are one token of a prompt."""
    selected = target.region.indices(target.site, "position")
    if selected is None or selected.shape[1] != data.shape[2] or is_traced(data):
        return
    taken = np.take_along_axis(entries[0], np.asarray(selected), 1)
    for row, entry in np.argwhere((taken != np.arange(selected.shape[1])) & (selected >= 0)):
        prompts = slice(None) if target.kind == "mean" else row % data.shape[1]
        one, other = (np.asarray(data)[:, prompts, i] for i in (entry, taken[row, entry]))
        if not np.array_equal(one, other, equal_nan=True):
            raise InputError(
                f"Two selected positions are one token of prompt {row}, but take different values. "
                "Select it once, or use separate edits."
            )


def _refuse_seeming_padding(
    data: jax.Array, entries: SourceColumns, origin: Origin | None, target: Target
) -> None:
    """Values that no longer know their prompts still show a recording's padding, as zeros."""
    if is_traced(data) or (origin is not None and (origin.columns >= 0).all()):
        return
    values = np.asarray(data)
    blank = ((values == 0) | (values <= HIDDEN_SCORE / 2)).all((0, *range(3, data.ndim)))
    padding = np.logical_and.accumulate(blank, 1)
    # Padding never reaches a prompt's last token, and the longest prompt has none.
    if origin is None and (padding[:, -1].any() or padding[:, 0].all()):
        return
    if target.kind == "mean":
        padding = padding.max(0, keepdims=True)
    if (padding[np.arange(len(padding))[:, None], entries] & target.tokens).any():
        raise InputError(
            f"{target.what} seem to hold padding, which would be taken for a token's values. Give "
            "the prompts themselves, or what Model.record or Model.record_mean gave for them."
        )
