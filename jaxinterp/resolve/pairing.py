"""Find, for each selected token of a prompt, the token of its source or references to copy from.

A token is found in the other prompt the way that the selection names it: by its name, from the end
or from the start. An entry that is named in two ways must be the same token either way.

| Anchor | In a source | In each reference |
|---|---|---|
| a name | the token of that name | likewise |
| a span's name | as far into that span, which must be as long | likewise |
| a name that it lacks | the same token, if the lengths are equal | likewise, if all are |
| FROM_END | as far from the end | likewise, if it is that long |
| FROM_START | as far from the start, if the lengths are equal | likewise, if it is that long |
| UNSTATED | the same token, if the lengths are equal | as FROM_END |

Recordings go through the same functions as prompts do, and a sweep's cells as whole edits do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import is_traced
from jaxinterp.interventions.prompts import Batch
from jaxinterp.interventions.selections import Position
from jaxinterp.loading.tokens import Codec
from jaxinterp.nn.layout import SiteLayout
from jaxinterp.resolve.anchors import (
    Counted,
    PositionAnchor,
    TokensByAnchor,
    all_anchors,
    anchors_of,
)

Tokens: TypeAlias = Bool[np.ndarray, "prompt width"]
# For each base token, the source column to copy from, or the entry of a table; -1 if the token is
# not edited. The first axis follows `all_anchors`. It has size 1 unless some token copies from
# different places in different layers, heads or cells.
SourceColumns: TypeAlias = Int[np.ndarray, "anchor prompt width"]


@dataclass(frozen=True)
class SourcePairing:
    """Each selected token of `base` with a column of its own source prompt."""

    base: Batch
    source: Batch
    columns: SourceColumns

    def unchanged(self) -> Tokens:
        """Where the source is at the same place in the same text as the base."""
        rows = range(len(self.base))
        common = [_common_length(self.base.ids(row), self.source.ids(row)) for row in rows]
        positions = self.base.positions[:, : self.base.width]
        return self.same_tokens() & (positions < np.array(common)[:, None])

    def same_tokens(self) -> Tokens:
        """Where the source has the base's token, at the same position."""
        rows, prompt = np.arange(len(self.base))[:, None], self.base.cut(self.base.width)
        same = prompt.tokens == self.source.tokens[rows, self.columns]
        same &= prompt.positions == self.source.positions[rows, self.columns]
        return _under_every_anchor(same, self.columns)

    def packed(self, first: int) -> tuple[Int[np.ndarray, "prompt entry"], SourceColumns]:
        """The source columns to read, from `first` on, and which of them each token takes."""
        rows = np.arange(len(self.base))[:, None]
        needed = np.zeros((len(self.base), self.source.width + 1), bool)
        needed[rows, self.columns] = True  # -1 falls in the spare last column
        needed[:, :first] = needed[:, -1] = False
        order = np.argsort(~needed, 1, kind="stable")[:, : max(needed.sum(1).max(), 1)]
        entry_of_column = np.where(needed, needed.cumsum(1) - 1, -1)
        return np.where(needed[rows, order], order, -1), entry_of_column[rows, self.columns]


@dataclass(frozen=True)
class ReferencePairing:
    """Each selected token of `base` with an entry: a column of each reference, to be averaged."""

    base: Batch
    reference: Batch
    columns: Int[np.ndarray, "reference entry"]  # -1 where that reference is too short
    entries: SourceColumns

    def unchanged(self) -> Tokens:
        """Where every reference is at the same place in the same text as the base."""
        base, reference = self.base, self.reference
        texts = [reference.ids(row) for row in range(len(reference))]
        shared = texts[0][: _common_length(min(texts), max(texts))]
        common = np.array([_common_length(base.ids(row), shared) for row in range(len(base))])
        places = np.take_along_axis(reference.positions, self.columns, 1)
        places = np.where(self.columns >= 0, places, -1)
        place = np.where((places == places[0]).all(0), places[0], -1)[self.entries]
        positions = base.positions[:, : base.width]
        return _under_every_anchor(
            (positions == place) & (positions < common[:, None]), self.entries
        )


def paired(base: Batch, source: Batch) -> Batch:
    """The source prompts, one for each base prompt."""
    if len(source) not in (1, len(base)):
        raise InputError(
            f"There are {len(source)} source prompts for {len(base)} prompts. "
            "Give one for each, or one for all."
        )
    return source.take(np.arange(len(base)) % len(source))


def pair_with_source(
    codec: Codec,
    base: Batch,
    source: Batch,
    site: SiteLayout,
    by_anchor: TokensByAnchor,
    listed: Tokens | bool = False,
) -> SourcePairing:
    """Find, for each selected token, the column of its source prompt to copy from.

    `listed` marks the source's tokens that a recording was asked for, counting from the start.
    Whoever records position 1 and patches it in at position 1 has paired those two themselves.
    """
    _require_equal_spans(base, source, by_anchor, averaged=False)
    equal = (base.lengths == source.lengths)[:, None]
    rows, base_columns = np.arange(len(base))[:, None], np.arange(base.width)
    listed = np.broadcast_to(listed, (len(base), source.width))

    def find(anchor: PositionAnchor) -> np.ndarray:
        if anchor in source.defined:
            shift = source.columns_of(anchor)[:, -1:] - base.columns_of(anchor)[:, -1:]
            return base_columns + shift
        if anchor is Counted.FROM_START:
            more_padding = (source.width - source.lengths) - (base.width - base.lengths)
            return base_columns + more_padding[:, None]
        return base_columns - base.width + source.width

    def check(anchor: PositionAnchor, tokens: Tokens) -> None:
        lined_up = equal
        if not site.has_keys:
            if anchor is Counted.FROM_END or anchor in source.defined:
                lined_up = np.True_
            elif anchor is Counted.FROM_START:
                columns = find(anchor)
                is_listed = listed[rows, columns.clip(0, source.width - 1)]
                lined_up = equal | (is_listed & (columns < source.width))
        if (stray := tokens & ~lined_up).any():
            raise _unequal_lengths(codec, base, source, site, int(stray.any(1).argmax()))
        if anchor is Counted.FROM_END:
            farthest = np.where(tokens, base_columns - base.width, -1).min(1)
            source.locate(farthest, "The source position")

    return SourcePairing(base, source, _source_columns(base, by_anchor, find, check, "its source"))


def pair_with_reference(
    base: Batch, reference: Batch, site: SiteLayout, by_anchor: TokensByAnchor
) -> ReferencePairing:
    """Find, for each selected token, the column of every reference prompt to average."""
    _require_equal_spans(base, reference, by_anchor, averaged=True)
    alike = len({*base.lengths, *reference.lengths}) == 1
    # A name that the references lack is refused wherever it stands in a union.
    for (_, name), tokens in by_anchor.items():
        if isinstance(name, str) and name not in reference.defined and tokens.any() and not alike:
            raise InputError(
                "The reference prompts differ in length from the prompts and do not name the "
                f"position {name!r}. Name it there too, with ji.Prompts."
            )
    base_columns, lengths = np.arange(base.width), reference.lengths[:, None]
    # Every set of columns that a token could meet: by each distance from the end, by each from the
    # start, and by each name. Equal sets get one number, so that anchors can be compared.
    indices = np.concatenate(
        [lengths + base_columns - base.width, np.tile(base_columns, (len(reference), 1))], 1
    )
    counted = np.where(
        (indices >= 0) & (indices < lengths), reference.width - lengths + indices, -1
    )
    named = [reference.columns_of(name) for name in reference.defined]
    distinct, numbers = np.unique(np.hstack([counted, *named]), axis=1, return_inverse=True)
    ends = np.cumsum([base.width, base.width, *(columns.shape[1] for columns in named)])
    from_end, from_start, *by_name = np.split(numbers.reshape(-1), ends[:-1])
    positions = base.positions[:, : base.width]

    def find(anchor: PositionAnchor) -> np.ndarray:
        if isinstance(anchor, str) and anchor in reference.defined:
            span = by_name[reference.defined.index(anchor)]
            return span[(base_columns - base.columns_of(anchor)[:, -1:] - 1).clip(-len(span), -1)]
        return from_start[positions] if anchor is Counted.FROM_START else from_end

    def check(anchor: PositionAnchor, tokens: Tokens) -> None:
        counts_back = anchor in (Counted.FROM_END, Counted.UNSTATED)
        if site.has_keys and not alike and not counts_back:
            raise InputError(
                f"The keys of {site.name!r} line up only between prompts of one length, or from "
                "the end. Use negative positions, or prompts of one length."
            )
        if (lacking := tokens & (distinct.max(0) < 0)[find(anchor)]).any():
            row, column = np.argwhere(lacking)[0]
            position = column - base.width if counts_back else positions[row, column]
            raise InputError(
                f"No reference prompt has a position {position}: the longest has {reference.width} "
                "tokens. Give longer reference prompts, or select fewer positions."
            )

    column_sets = _source_columns(base, by_anchor, find, check, "the reference prompts")
    used = np.unique(column_sets[column_sets >= 0]) if (column_sets >= 0).any() else from_end[-1:]
    entries = np.where(column_sets >= 0, np.searchsorted(used, column_sets), -1)
    return ReferencePairing(base, reference, distinct[:, used], entries)


def require_same_keys(base: Batch, other: Batch, keys: Sequence[Position], averaged: bool) -> None:
    """Keys line up from the end, so refuse a `key_position` that would find others than those.

    `other` has a source for each prompt, or if `averaged` references for them all.
    """
    for key in keys:
        if isinstance(key, str) and key in other.defined and key in base.defined:
            ours, theirs = (_extents(batch, key) - batch.width for batch in (base, other))
            same = not _differing(ours, theirs, averaged).any()
        elif set(anchors_of(key, base)) <= {Counted.FROM_END, Counted.GENERATED}:
            same = True
        else:  # a source of another length is refused whatever its keys
            same = not averaged or len({*base.lengths, *other.lengths}) == 1
        if not same:
            raise InputError(
                f"key_position={key!r:.80} is not at the same place in the prompts and in their "
                f"{'references' if averaged else 'sources'}, whose keys line up from the end. "
                "Use prompts in which it is, or count the keys from the end."
            )


def _require_equal_spans(
    base: Batch, other: Batch, by_anchor: TokensByAnchor, *, averaged: bool
) -> None:
    """Spans of different lengths could be lined up by either end, so they are refused."""
    for (_, name), tokens in by_anchor.items():
        if name not in other.defined:
            continue
        ours, theirs = (np.diff(_extents(batch, name)) + 1 for batch in (base, other))
        if (unequal := _differing(ours, theirs, averaged) & tokens.any(1)).any():
            row = int(unequal.argmax())
            length = theirs[theirs != ours[row]][0] if averaged else theirs[row, 0]
            raise InputError(
                f"The span {name!r} has {ours[row, 0]} tokens in prompt {row} and {length} in "
                f"{'a reference' if averaged else 'its source'}, so they do not line up. Use spans "
                "of one length, or name a single token of each with positions=."
            )


def _extents(batch: Batch, name: PositionAnchor) -> Int[np.ndarray, "prompt 2"]:
    """The first and last columns of a span, or of a position, which is a span of one token."""
    assert isinstance(name, str)
    return batch.spans[name] if name in batch.spans else np.stack([batch.names[name]] * 2, 1)


def _differing(ours: np.ndarray, theirs: np.ndarray, averaged: bool) -> Bool[np.ndarray, " prompt"]:
    """Whether each prompt's row differs from its source's, or from that of any reference."""
    if averaged:
        return (ours != theirs[0]).any(1) | (theirs != theirs[0]).any()
    return (ours != theirs).any(1)


def _source_columns(
    base: Batch,
    by_anchor: TokensByAnchor,
    find: Callable[[PositionAnchor], np.ndarray],
    check: Callable[[PositionAnchor, Tokens], None],
    other: str,
) -> SourceColumns:
    """Combine the anchors. `find` gives one anchor's columns, and `check` refuses what it lacks."""
    every = all_anchors(base)
    columns = np.full((len(every), len(base), base.width), -1, np.int32)
    for (first, second), tokens in by_anchor.items():
        if not tokens.any():
            continue
        if first == second:
            check(first, tokens)
        elif (clash := tokens & (find(first) != find(second))).any():
            row, column = np.argwhere(clash)[0]
            raise InputError(
                f"Two selected positions are one token of prompt {row} but different tokens of "
                f"{other}: token {base.positions[row, column]} is {_described(first)}, and also "
                f"{_described(second)}. Select it in one way, or use separate edits."
            )
        np.copyto(columns[every.index(second)], find(second), where=tokens)
    merged = columns.max(0, keepdims=True)
    return merged if ((columns == merged) | (columns < 0)).all() else columns


def _described(anchor: PositionAnchor) -> str:
    return f"named {anchor!r}" if isinstance(anchor, str) else anchor.value


def _unequal_lengths(
    codec: Codec, base: Batch, source: Batch, site: SiteLayout, row: int
) -> InputError:
    fix = "Use prompts of equal length"
    if not site.has_keys:
        fix += ", or select positions counted from the end or named in both"

    def shown(batch: Batch) -> str:
        traced = is_traced(batch.tokens)
        return f"{batch.lengths[row]} traced tokens" if traced else codec.show(batch.ids(row))

    return InputError(
        f"Prompt {row} and its source differ in length, so their positions do not line up:\n"
        f"  prompt: {shown(base)}\n"
        f"  source: {shown(source)}\n{fix}."
    )


def _under_every_anchor(holds: np.ndarray, columns: SourceColumns) -> Tokens:
    return (holds | (columns < 0)).all(0) & (columns >= 0).any(0)


def _common_length(a: list[int], b: list[int]) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
