"""Edits checked against a model and a batch, and turned into the data that a stage takes."""

import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinterp.engine import costs, sources, steady, traced_ids
from jaxinterp.engine.boxes import Mask, axis_sizes, full_axes, is_traced
from jaxinterp.engine.following import FollowingTokens, with_following
from jaxinterp.engine.forward import Past
from jaxinterp.engine.functions import UserFunction
from jaxinterp.engine.labelled import without_labels
from jaxinterp.engine.ops import Add, Apply, Noise, Op, Operand, Scale, Set
from jaxinterp.engine.placing.table import given_table
from jaxinterp.engine.placing.target import Target
from jaxinterp.engine.recording import Found, Request, hide_unseen, read, read_all
from jaxinterp.engine.regions import Region, Uses
from jaxinterp.engine.slots import Slots
from jaxinterp.engine.sources import Meetings, ReferencePairing, SourcePairing
from jaxinterp.engine.values import Table, orthonormal
from jaxinterp.errors import InputError
from jaxinterp.interventions import sites
from jaxinterp.interventions.edits import Edit
from jaxinterp.interventions.prompts import Batch
from jaxinterp.loading.tokens import Codec
from jaxinterp.nn.network import Network


@dataclass
class Bound:
    """One edit, checked. It runs no model until `take` fixes the rows that need values."""

    network: Network
    edit: Edit
    region: Region
    batch: Batch
    rows: np.ndarray  # each prompt's index among all that the edit was bound to
    followed: frozenset[str] = frozenset()  # the sites where it selects tokens after the prompt
    tables: dict[str, Table] = field(default_factory=dict)
    weights: dict[str, Table] = field(default_factory=dict)
    bases: dict[str, jax.Array] = field(default_factory=dict)
    fns: dict[str, UserFunction] = field(default_factory=dict)
    other: Batch | None = None  # the source or reference prompts
    sources: dict[str, SourcePairing] = field(default_factory=dict)  # by site, for a patch
    references: dict[str, ReferencePairing] = field(default_factory=dict)  # and for a mean

    @property
    def sites(self) -> list[str]:
        return [site for site in self.region.sites if self.region.stages[site]]

    @property
    def other_columns(self) -> dict[str, Meetings]:
        """For a patch from prompts, by site: the source's column for each token."""
        return {site: pairing.columns for site, pairing in self.sources.items()}

    def needs_readings(self, site: str) -> bool:
        """Whether a token's value depends on how it is named, and not only on which it is."""
        weights = self.weights[site].entries if site in self.weights else None
        if weights is not None and len(weights) > 1:
            return True
        if site in self.tables:
            met = self.tables[site].entries
        elif site in self.references:
            met = self.references[site].entries
        else:
            met = self.other_columns.get(site)
        return met is not None and len(met) > 1

    def reaches_following(self, site: str) -> bool:
        """Whether it has anything to give the tokens that follow the prompt."""
        if site in self.weights and self.weights[site].entries is not None:
            return False
        if site in self.sources or site in self.references:
            return site in self.followed
        return site not in self.tables or self.tables[site].entries is None

    def changes(self, site: str) -> np.ndarray:
        """[prompt, width + 1]: the columns where this edit, were it alone, could change a value."""
        result = np.ones((len(self.batch), self.batch.width + 1), bool)
        result[:, -1] = self.reaches_following(site)
        if pairing := self.sources.get(site) or self.references.get(site):
            result[:, :-1] = ~pairing.unchanged()
        return result

    def same_tokens(self, site: str) -> np.ndarray:
        """[prompt, width + 1]: where a patch takes the base's own token at its own position."""
        result = np.zeros((len(self.batch), self.batch.width + 1), bool)
        if site in self.sources:
            result[:, :-1] = self.sources[site].same_tokens()
        return result

    def take(self, rows: np.ndarray, shared: tuple[int, Past] | None = None) -> "Bound":
        """This edit for some rows, with its values. For `shared`, see `recording.read`."""
        if self.other is None:
            tables = {site: table.take(rows) for site, table in self.tables.items()}
        elif self.edit.kind == "patch":
            tables = self._source_tables(self.other.take(rows), rows, shared)
        else:
            tables = self._mean_tables(self.other, rows)
        return replace(
            self,
            batch=self.batch.take(rows),
            region=self.region.take(rows),
            rows=self.rows[rows],
            tables=tables,
            weights={site: table.take(rows) for site, table in self.weights.items()},
            other=None,
        )

    def op(self, site: str, stage: int, slots: Slots, mask: Mask) -> Op:
        """The edit at the given slots, within a `mask` such as `slot_mask` gives."""
        batch, readings, mask = self.batch, mask, mask.astype(bool)
        in_prompt = (slots.columns < batch.width).reshape(1, -1, *[1] * (mask.ndim - 2))
        if not self.reaches_following(site):
            mask = mask & in_prompt
        if self.edit.kind == "apply":
            reaches_following = bool(self.region.columns(site)[:, -1].any())
            valid = batch.valid[:, slots.columns]
            mask = mask & valid.reshape(valid.shape + (1,) * (mask.ndim - 2))
            return Apply(site, mask, self.fns[site], int(in_prompt.sum()), reaches_following, valid)
        operand, mask = _operand(self.tables[site], site, stage, slots, readings, mask)
        if self.edit.kind == "add":
            return Add(site, mask, operand)
        if self.edit.kind == "scale":
            return Scale(site, mask, operand)
        if self.edit.kind == "noise":
            return self._noise(site, stage, slots, mask, operand)
        weight = None
        if site in self.weights:
            weight, mask = _operand(self.weights[site], site, stage, slots, readings, mask)
        return Set(site, mask, operand, self.bases.get(site), weight)

    def n_bytes(self, length: int) -> int:
        """The values that a patch holds for one prompt of so many tokens."""
        if self.edit.kind != "patch":
            return 0
        following = self.batch.columns - self.batch.width if self.followed else 0
        return sum(
            len(self.region.stages[site])
            * min(int(self.region.columns(site).sum(1).max()) + following, length)
            * costs.point_bytes(self.network, [site], length)
            for site in self.sites
        )

    def ops(self, stage: int, slots: Slots) -> list[Op]:
        return [
            self.op(
                site,
                stage,
                slots,
                slot_mask(self.region, site, stage, slots, self.needs_readings(site)),
            )
            for site in self.sites
            if stage in self.region.stages[site]
        ]

    def _noise(self, site: str, stage: int, slots: Slots, mask: Mask, std: Operand) -> Noise:
        def positions(columns: np.ndarray) -> np.ndarray:
            # Padding, and keys that lie beyond the batch, are never seen. Any draw does for them.
            return self.batch.positions[:, np.minimum(columns, self.batch.columns - 1)].clip(0)

        stream = np.array([self.edit.seed, zlib.crc32(site.encode()), stage + 1], np.uint32)
        keys = positions(slots.key_columns) if sites.has_keys(site) else None
        rows = self.rows.astype(np.int32)
        return Noise(site, mask, std, stream, rows, positions(slots.columns), keys)

    def _source_tables(
        self, source: Batch, rows: np.ndarray, shared: tuple[int, Past] | None
    ) -> dict[str, Table]:
        columns, entries = {}, {}
        for site, pairing in self.sources.items():
            needed, met = pairing.packed(0 if shared is None else shared[0])
            columns[site], entries[site] = needed[rows], met[:, rows]
        following = FollowingTokens.for_sources(self.batch.take(rows)) if self.followed else None
        run = partial(read, shared=shared)
        return self._located(self._read_tables(run, source, columns, entries, following), following)

    def _mean_tables(self, reference: Batch, rows: np.ndarray) -> dict[str, Table]:
        following = FollowingTokens.for_references(self.batch) if self.followed else None
        if not self.tables:  # the means serve every chunk of prompts, so they are kept
            columns = {site: pairing.columns for site, pairing in self.references.items()}
            entries = {site: pairing.entries for site, pairing in self.references.items()}
            run = partial(read_all, average=True)
            self.tables = self._read_tables(run, reference, columns, entries, following)
        tables = self._located(self.tables, following)
        return {site: table.take(rows) for site, table in tables.items()}

    def _read_tables(
        self,
        run: Callable[..., Found],
        other: Batch,
        columns: dict[str, np.ndarray],
        entries: dict[str, Meetings],
        following: FollowingTokens | None,
    ) -> dict[str, Table]:
        """Run the source or reference prompts, and keep each site's values at its `columns`."""
        requests = {s: Request(self.region.stages[s], _filled(columns[s])) for s in columns}
        if following is not None:
            other = following.after(other)
            requests = {site: with_following(each, other) for site, each in requests.items()}
        activations, tables = run(self.network, other, None, requests), {}
        for site, request in requests.items():
            values = {stage: activations[site, stage] for stage in request.stages}
            for stage in request.stages:
                if site == "scores":
                    values[stage] = hide_unseen(self.network, other, request, stage, values[stage])
                if following is not None:
                    values[stage] = following.with_own_keys(site, values[stage])
            tables[site] = Table(values, entries[site], other.width - self.batch.width)
        return tables

    @staticmethod
    def _located(tables: dict[str, Table], following: FollowingTokens | None) -> dict[str, Table]:
        if following is None:
            return tables
        return {site: following.locate_in(table) for site, table in tables.items()}


@dataclass(frozen=True)
class BoundEdits:
    """Edits that apply in order."""

    edits: Sequence[Bound]
    first_column: int

    @property
    def whole(self) -> bool:
        return any(bound.fns for bound in self.edits)

    @property
    def sites(self) -> set[str]:
        return {site for bound in self.edits for site in bound.sites}

    def n_bytes(self, length: int) -> int:
        return sum(bound.n_bytes(length) for bound in self.edits)

    def take(self, rows: np.ndarray) -> "BoundEdits":
        return replace(self, edits=[bound.take(rows) for bound in self.edits])

    def ops(self, stage: int, slots: Slots) -> tuple[Op, ...]:
        return tuple(op for bound in self.edits for op in bound.ops(stage, slots))


def bind_all(network: Network, codec: Codec, batch: Batch, edits: Sequence[Edit]) -> BoundEdits:
    bound = [bind(network, codec, batch, edit) for edit in edits]
    return BoundEdits(bound, min((b.region.first_column() for b in bound), default=batch.width))


def bind(network: Network, codec: Codec, batch: Batch, edit: Edit) -> Bound:
    bound = select(network, batch, edit)
    uses = {site: bound.region.uses(site) for site in bound.sites}
    return supply(bound, codec, [bound.region], uses)


def select(network: Network, batch: Batch, edit: Edit) -> Bound:
    """The edit with its selection checked, and no values yet."""
    region = Region(edit.where, network.spec, batch).require_any()
    edit = replace(edit, where=region.selection)
    bound = Bound(network, edit, region, batch, np.arange(len(batch)))
    only_following = [site for site in bound.sites if not region.columns(site)[:, :-1].any()]
    by_name = [site for site in only_following if region.names_generated(site)]
    if edit.kind in ("patch", "mean") and by_name != only_following:
        raise InputError(f"{edit!r} selects no token of the prompts. Check its positions.")
    if by_name == bound.sites and batch.columns == batch.width:
        warnings.warn(
            f"{edit!r:.200} changes nothing here, since no generated token is run. The first token "
            "of an answer is chosen at position -1.",
            stacklevel=2,
        )
    return bound


def supply(
    selected: Bound,
    codec: Codec,
    applied: Sequence[Region],
    uses: Mapping[str, Uses],
    prompt_only: bool = False,
) -> Bound:
    """Work out where each edited token's new value comes from: a source, a mean or an array.

    `applied` has the parts of the selection that are ever edited, and `uses` how they name their
    tokens. With `prompt_only`, no token that follows the prompt is edited.
    """
    network, edit, region, batch = selected.network, selected.edit, selected.region, selected.batch
    edit = replace(edit, value=without_labels(edit.value, codec))
    generated = {site for part in applied for site in part.sites if part.names_generated(site)}
    followed = {site for part in applied for site in part.sites if part.columns(site)[:, -1].any()}
    if prompt_only or batch.columns == batch.width:
        followed = set()
    bound = Bound(network, edit, region, batch, selected.rows, frozenset(followed))
    given = None if edit.given is None else edit.given.item
    if edit.kind in ("patch", "mean") and given is not None:
        if edit.kind == "patch" and is_traced(given) and steady.is_steady():
            other = traced_ids.batch_of(codec, given, batch.bos)
        else:
            other = codec.beside(batch, given)
        bound.other = sources.paired(batch, other) if edit.kind == "patch" else other
        if followed:
            answer_length = int(batch.positions[0].max() + 1 - batch.lengths[0])
            codec.check_context(int(other.lengths.argmax()), other.width, answer_length)
    for site in bound.sites:
        what = f"The values of {edit!r:.200}"
        whole_vectors = edit.kind == "patch" and edit.subspace is not None
        parts = [part for part in applied if site in part.sites]
        target = Target(
            edit.kind, site, region, parts, uses[site], codec, what, whole_vectors, site in followed
        )
        if bound.other is not None:
            sources.require_same_keys(batch, bound.other, target.keys, edit.kind == "mean")
        if edit.kind == "apply":
            bound.fns[site] = _function(given, network, batch, site)
        elif bound.other is None:
            bound.tables[site] = given_table(edit.value, target)
        elif edit.kind == "patch":
            pairing = sources.pair_with_source(codec, batch, bound.other, site, uses[site])
            bound.sources[site] = pairing
        else:
            averaged = sources.pair_with_reference(batch, bound.other, site, uses[site])
            bound.references[site] = averaged
        if edit.subspace is not None:
            bound.bases[site] = orthonormal(edit.subspace, region, site)
        if edit.weight is not None:
            what = f"The weights of {edit!r:.200}"
            as_factors = replace(target, kind="scale", what=what, whole_vectors=False)
            bound.weights[site] = given_table(edit.weight, as_factors)
        is_replaced = edit.kind in ("patch", "mean") and site in followed and bound.other is None
        is_named = site in generated and (bound.other is None or site in followed)
        if (is_replaced or is_named) and not bound.reaches_following(site):
            raise no_values_for_following(edit)
    return bound


def no_values_for_following(edit: Edit) -> InputError:
    return InputError(
        f"{edit!r:.200} selects the tokens that follow the prompt (generated ones, or an answer's "
        "later ones), but has values only for the prompt's own. To edit the prompt alone, select "
        "position='prompt'. To edit the rest too, add an edit at position='generated' with values "
        "that have no position axis, such as a recording at position=-1. For an answer's tokens, "
        "source or reference prompts do too."
    )


def slot_mask(region: Region, site: str, stage: int, slots: Slots, with_readings: bool) -> Mask:
    """A region's mask [prompt, slot, *features], or its `first_readings` there."""
    at_columns = region.first_readings if with_readings else region.mask
    mask = at_columns(site, stage, slots.columns)
    if sites.has_keys(site) and mask.shape[-1] > 1:
        return mask[..., np.minimum(slots.key_columns, mask.shape[-1] - 1)]
    return mask


def _filled(columns: np.ndarray) -> np.ndarray:
    """Columns [prompt, entry] to read, with the blanks that keep a table's shape steady."""
    return np.pad(columns, ((0, 0), (0, steady.filler(columns.shape[1]))), constant_values=-1)


def _operand(
    table: Table, site: str, stage: int, slots: Slots, readings: Mask, mask: Mask
) -> tuple[Operand, Mask]:
    """A table's values for some slots, and `mask` without the keys that the table lacks."""
    value, entries, keys = table.values[stage], None, None
    if table.entries is not None:
        entries = _slot_entries(table.entries, slots, readings)
    if sites.has_keys(site) and value.shape[-1] > 1:
        keys = slots.key_columns + table.key_shift
        lacking = (keys < 0) | (keys >= value.shape[-1])
        mask, keys = mask & ~lacking, keys.clip(0, value.shape[-1] - 1)
    return Operand(value, entries, keys), mask


def _slot_entries(met: Meetings, slots: Slots, readings: Mask) -> Mask:
    """The table entry that each slot takes, or that each feature does if readings differ."""
    entries = met[:, :, np.minimum(slots.columns, met.shape[2] - 1)].clip(0).astype(np.int32)
    if len(entries) == 1:
        return entries[0]
    xp = jnp if is_traced(readings) else np
    entries = np.expand_dims(entries, tuple(range(3, 1 + readings.ndim)))
    return xp.take_along_axis(entries, xp.maximum(readings, 1)[None].astype(np.int32) - 1, 0)[0]


def _function(fn: Any, network: Network, batch: Batch, site: str) -> UserFunction:
    axes, size = full_axes(site)[1:], axis_sizes(network.spec, batch, site)
    example = jax.ShapeDtypeStruct(tuple(size[axis] for axis in axes), network.dtype)
    return UserFunction.of(fn, axes, axes, example)
