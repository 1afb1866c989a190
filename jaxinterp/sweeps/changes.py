"""Find the earliest stage and column that each cell can change, and the prompts that it cannot.

A cell starts there, and is not computed at all if it changes no prompt's metric.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.engine.binding import BoundEdit, BoundEdits
from jaxinterp.engine.scoring import Scorer
from jaxinterp.resolve.regions import AFTER_PROMPT
from jaxinterp.sweeps.cells import Cells, Piece, per_unit

NEVER = np.iinfo(np.int32).max

Tokens = Bool[np.ndarray, "prompt width+1"]  # the last column stands for those after the prompt


def find_changes(cells: Cells, edit: BoundEdit, background: BoundEdits, scorer: Scorer) -> Cells:
    """Fill in the cells' `entry`, `start`, `live` and `measured`."""
    batch = edit.batch
    real = np.pad(batch.valid[:, : batch.width], ((0, 0), (0, 1)))
    real[:, AFTER_PROMPT] = batch.columns > batch.width
    reach = _Reach(edit, background, scorer, real)
    entry, start = np.full((2, len(cells)), NEVER, np.int32)
    live, inside = np.zeros((len(cells), len(batch)), bool), np.zeros(len(cells), bool)
    for piece in cells.pieces():
        numbers = piece.numbers
        inside[numbers] |= (_first_columns(cells, piece, real) < NEVER).any(-1)
        first = _first_columns(cells, piece, reach.tokens_that_matter(piece.site, piece.stage))
        live[numbers] |= first < NEVER
        start[numbers] = np.minimum(start[numbers], first.min(-1))
        stage = np.where(first.min(-1) < NEVER, piece.stage, NEVER)
        entry[numbers] = np.minimum(entry[numbers], stage)
    if edit.functions or background.needs_full_batch or scorer.needs_full_batch:
        # A user's function sees all prompts, and may carry a change in one to the others.
        live[:] = live.any(1, keepdims=True)
    if cells.has_selections:  # one that selects nothing has the baseline
        inside |= _existing(cells, edit)
    measured = np.repeat(inside[:, None], len(batch), 1)
    for axis, columns in (("position", cells.columns), ("key_position", cells.keys)):
        if columns is not None:
            measured &= (columns >= 0).T[cells.index(np.arange(len(cells)), axis)]
    return replace(
        cells,
        split_by_anchor=frozenset(filter(edit.depends_on_anchor, edit.sites)),
        entry=entry,
        start=np.minimum(start, batch.width - 1),
        live=live,
        measured=measured,
    )


def _existing(cells: Cells, edit: BoundEdit) -> Bool[np.ndarray, " cell"]:
    """Flag the cells whose head or other unit exists in their layer, or else in an edited one."""
    numbers, exists = np.arange(len(cells)), np.zeros(len(cells), bool)
    labels = {a: cells.along(numbers, a) for a in ("layer", *cells.unit_axes) if cells.sweeps(a)}
    layers = labels.pop("layer", None)
    for site in edit.sites:
        layout = edit.region.layout(site)
        for stage in edit.region.stages[site] if layers is None else layout.stages:
            here = np.array(True) if layers is None else layers == stage
            for axis, units in labels.items():
                here = here & (units < (layout.sizes_at(stage).get(axis) or 0))
            exists |= here
    return exists


def changing_tokens(edit: BoundEdit, background: BoundEdits, site: str) -> Tokens:
    """Flag the tokens where the edit could change a value."""
    batch = edit.batch
    changes = np.ones((len(batch), batch.width + 1), bool)
    changes[:, AFTER_PROMPT] = edit.reaches_following(site)
    pairing = edit.sources.get(site) or edit.references.get(site)
    # A wrapped module may let a token read later ones, so even a shared start can differ.
    if pairing is not None and not edit.network.spec.wrapped:
        changes[:, :-1] = ~pairing.unchanged()
    # From the background's first column on, the base may no longer be what a source matches.
    changes[:, background.first_column : -1] = True
    changes[:, :-1] &= batch.valid[:, : batch.width]
    return changes


class _Reach:
    """Knows where an edit at a site and stage could change the metric."""

    def __init__(
        self, edit: BoundEdit, background: BoundEdits, scorer: Scorer, real: Tokens
    ) -> None:
        self.edit, width = edit, edit.batch.width
        self.changes = {s: real & changing_tokens(edit, background, s) for s in edit.sites}
        self.scored = np.isin(np.arange(width + 1), np.minimum(scorer.columns, width))
        self.is_alone = len(edit.sites) == 1 and not background.edits
        # A user's function may move a change between positions, after the last mixer too.
        self.has_function = bool(edit.functions) or background.needs_full_batch
        self.last_stage = scorer.last_stage(edit.network.spec.layers)
        if scorer.activation is not None and not self.has_function:
            # No token can change an activation at an earlier one.
            last = np.where(scorer.activation.tokens, np.arange(width), -1).max(1, keepdims=True)
            self.changes = {s: t & (np.arange(width + 1) <= last) for s, t in self.changes.items()}

    def tokens_that_matter(self, site: str, stage: int) -> Tokens:
        tokens, declared = self.changes[site], self.edit.region.layout(site).by_stage[stage]
        if stage <= 0 and declared.is_before_mixing and self.is_alone and site in self.edit.sources:
            # Here a value depends on its own token alone, which the source may have too.
            tokens = tokens & ~np.pad(self.edit.sources[site].same_tokens(), ((0, 0), (0, 1)))
        if stage > self.last_stage:
            return np.zeros_like(tokens)
        is_last = stage >= min(self.last_stage, self.edit.network.spec.layers - 1)
        if is_last and not declared.is_read_by_later_tokens and not self.has_function:
            tokens = tokens & self.scored
        return tokens


def _first_columns(
    cells: Cells, piece: Piece, among: Tokens
) -> Int[np.ndarray, "position unit prompt"]:
    """Find the first of some tokens that each cell selects in each prompt, or NEVER."""
    by_group, groups = piece.region.grouped_mask(piece.site, piece.stage)
    by_group = per_unit(np.asarray(by_group), piece.units, np.any)
    columns = np.where(among, np.arange(among.shape[1], dtype=np.int32), NEVER)
    rows = np.arange(len(among))[:, None]
    if cells.columns is not None:
        of_label = np.where(cells.columns >= 0, columns[rows, cells.columns], NEVER)
        selected = by_group[rows % len(by_group), groups[rows, cells.columns]]
        return np.where(selected, of_label[:, :, None], NEVER).transpose(1, 2, 0)
    first = np.full((len(among), by_group.shape[2]), NEVER, np.int32)
    for group in np.flatnonzero(by_group.any((0, 2))):
        of_group = np.where(groups == group, columns, NEVER).min(1, keepdims=True)
        first = np.minimum(first, np.where(by_group[:, group], of_group, NEVER))
    return first.T[None]
