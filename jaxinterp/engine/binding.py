"""Make edits ready to run on one batch of prompts.

1. `select` checks an edit's selection against the model and the batch.
2. `resolve_values` works out where each edited token's new value comes from.
3. `BoundEdit.take` fetches those values for a chunk, running its source prompts if there are any.
4. `BoundEdit.op` turns them into what a stage applies, for the slots that it computes.
"""

import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxinterp.engine import costs, source_values, steady, traced_ids
from jaxinterp.engine.forward import Past
from jaxinterp.engine.functions import UserFunction
from jaxinterp.engine.ops import Add, Apply, InParts, Noise, Op, Operand, Scale, Set
from jaxinterp.engine.slots import Slots
from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import is_traced
from jaxinterp.interventions.edits import Edit
from jaxinterp.interventions.prompts import Batch
from jaxinterp.loading.tokens import Codec
from jaxinterp.nn.network import Network
from jaxinterp.resolve import pairing
from jaxinterp.resolve.anchors import PositionAnchor, TokensByAnchor, all_anchors
from jaxinterp.resolve.indices import Mask
from jaxinterp.resolve.labelled import without_labels
from jaxinterp.resolve.pairing import ReferencePairing, SourcePairing
from jaxinterp.resolve.placing.table import given_table
from jaxinterp.resolve.placing.target import Target
from jaxinterp.resolve.regions import AFTER_PROMPT, Region
from jaxinterp.resolve.requests import over_features
from jaxinterp.resolve.values import ValueTable, orthonormal

# What is edited at some slots, split by how its tokens are named. None stands for every anchor.
Parts: TypeAlias = Mapping[PositionAnchor | None, Mask]


@dataclass
class BoundEdit:
    """One edit, checked against a model and a batch. Its dicts are by site.

    `select` fills in the fields up to `rows`. `resolve_values` adds the given values, or else the
    `other` prompts and how their tokens pair with these. `take` then runs those prompts for one
    chunk, puts their values in `tables`, and drops `other`.
    """

    network: Network
    edit: Edit
    region: Region
    batch: Batch
    rows: Int[np.ndarray, " prompt"]  # each prompt's index among all that the edit was bound to
    followed: frozenset[str] = frozenset()  # the sites where it selects tokens after the prompt
    tables: dict[str, ValueTable] = field(default_factory=dict)  # to set, add or multiply by
    weights: dict[str, ValueTable] = field(default_factory=dict)  # of a patch
    bases: dict[str, Float[Array, "direction feature"]] = field(default_factory=dict)  # subspaces
    functions: dict[tuple[str, int], UserFunction] = field(default_factory=dict)  # and by stage
    other: Batch | None = None  # the source or reference prompts, until `take` has run them
    sources: dict[str, SourcePairing] = field(default_factory=dict)  # for a patch from prompts
    references: dict[str, ReferencePairing] = field(default_factory=dict)  # and for a mean

    @property
    def sites(self) -> list[str]:
        return [site for site in self.region.sites if self.region.stages[site]]

    def depends_on_anchor(self, site: str) -> bool:
        """Whether a token's new value depends on how it is named, and not only on which it is."""
        tables = (given[site].entries for given in (self.tables, self.weights) if site in given)
        lookups = [entries for entries in tables if entries is not None]
        lookups += [self.sources[site].columns] if site in self.sources else []
        lookups += [self.references[site].entries] if site in self.references else []
        return any(len(by_anchor) > 1 for by_anchor in lookups)

    def reaches_following(self, site: str) -> bool:
        """Whether it has anything to give the tokens that follow the prompt."""
        if site in self.weights and self.weights[site].entries is not None:
            return False
        if site in self.sources or site in self.references:
            return site in self.followed
        return site not in self.tables or self.tables[site].entries is None

    def take(self, rows: np.ndarray, shared: tuple[int, Past] | None = None) -> "BoundEdit":
        """Narrow the edit to some prompts, and fetch the values that it needs for them.

        `shared` is the past of the leading columns that the sources have in common with the
        prompts.
        """
        batch, is_followed = self.batch.take(rows), bool(self.followed)
        if self.other is None:
            tables = {site: table.take(rows) for site, table in self.tables.items()}
        elif self.edit.kind == "patch":
            tables = source_values.patch_tables(
                self.network, self.region, self.sources, rows, batch, is_followed, shared
            )
        else:
            if not self.tables:  # the means serve every chunk of prompts, so they are kept
                self.tables = source_values.mean_tables(
                    self.network, self.region, self.references, self.batch, is_followed
                )
            located = source_values.located(self.tables, self.batch) if is_followed else self.tables
            tables = {site: table.take(rows) for site, table in located.items()}
        return replace(
            self,
            batch=batch,
            region=self.region.take(rows),
            rows=self.rows[rows],
            tables=tables,
            weights={site: table.take(rows) for site, table in self.weights.items()},
            other=None,
        )

    def parts(self, site: str, stage: int, slots: Slots) -> Parts:
        """Write the whole selection out at some slots."""
        anchors = self.region.anchors(site) if self.depends_on_anchor(site) else [None]
        return {anchor: slot_mask(self.region, site, stage, slots, anchor) for anchor in anchors}

    def op(self, site: str, stage: int, slots: Slots, parts: Parts) -> Op:
        """Make what a stage applies at some slots, within the given parts of the selection."""
        ops = tuple(self._op(site, stage, slots, anchor, mask) for anchor, mask in parts.items())
        return ops[0] if len(ops) == 1 else InParts.of(ops)

    def ops(self, stage: int, slots: Slots) -> list[Op]:
        edited = (site for site in self.sites if stage in self.region.stages[site])
        return [self.op(site, stage, slots, self.parts(site, stage, slots)) for site in edited]

    def n_bytes(self, length: int) -> int:
        """Count the bytes that a patch holds for one prompt of so many tokens."""
        if self.edit.kind != "patch":
            return 0
        following = self.batch.columns - self.batch.width if self.followed else 0
        return sum(
            len(self.region.stages[site])
            * min(int(self.region.columns(site).sum(1).max()) + following, length)
            * costs.point_bytes(self.network, [site], length)
            for site in self.sites
        )

    def _op(
        self, site: str, stage: int, slots: Slots, anchor: PositionAnchor | None, mask: Mask
    ) -> Op:
        kind, has_keys = self.edit.kind, self.region.layout(site).has_keys
        in_prompt = slots.columns < self.batch.width
        if not self.reaches_following(site):
            mask = mask & over_features(in_prompt[None], mask.ndim - 2)
        if kind == "apply":
            valid, function = self.batch.valid[:, slots.columns], self.functions[site, stage]
            mask = mask & over_features(valid, mask.ndim - 2)
            is_followed = bool(self.region.columns(site)[:, AFTER_PROMPT].any())
            return Apply(site, mask, function, int(in_prompt.sum()), is_followed, valid)
        row = 0 if anchor is None else all_anchors(self.batch).index(anchor)
        operand, mask = _operand(self.tables[site], stage, slots, row, has_keys, mask)
        if kind in ("add", "scale"):
            return (Add if kind == "add" else Scale)(site, mask, operand)
        if kind == "noise":
            return self._noise(site, stage, slots, mask, operand)
        weight = None
        if site in self.weights:
            weight, mask = _operand(self.weights[site], stage, slots, row, has_keys, mask)
        return Set(site, mask, operand, self.bases.get(site), weight)

    def _noise(self, site: str, stage: int, slots: Slots, mask: Mask, std: Operand) -> Noise:
        def positions(columns: np.ndarray) -> np.ndarray:
            # Padding, and keys that lie beyond the batch, are never seen. Any draw does for them.
            return self.batch.positions[:, np.minimum(columns, self.batch.columns - 1)].clip(0)

        stream = np.array([self.edit.seed, zlib.crc32(site.encode()), stage + 1], np.uint32)
        keys = positions(slots.key_columns) if self.region.layout(site).has_keys else None
        rows = self.rows.astype(np.int32)
        return Noise(site, mask, std, stream, rows, positions(slots.columns), keys)


@dataclass(frozen=True)
class BoundEdits:
    """Edits that apply in order. They are the `forward.Edits` of a pass."""

    edits: Sequence[BoundEdit]
    first_column: int

    @property
    def needs_full_batch(self) -> bool:
        return any(bound.functions for bound in self.edits)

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
    """Check edits that apply in order against a model and a batch, and resolve their values."""
    bound = []
    for edit in edits:
        selected = select(network, batch, edit)
        tokens = {site: selected.region.tokens_by_anchor(site) for site in selected.sites}
        bound.append(resolve_values(selected, codec, [selected.region], tokens))
    return BoundEdits(bound, min((b.region.first_column() for b in bound), default=batch.width))


def select(network: Network, batch: Batch, edit: Edit) -> BoundEdit:
    """Check an edit's selection. The result has no values yet."""
    region = Region(edit.where, network.spec, batch).require_any()
    edit = replace(edit, where=region.selection)
    region.require_layers_for_attention()
    bound = BoundEdit(network, edit, region, batch, np.arange(len(batch)))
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


def resolve_values(
    selected: BoundEdit,
    codec: Codec,
    applied: Sequence[Region],
    tokens: Mapping[str, TokensByAnchor],
    prompt_only: bool = False,
) -> BoundEdit:
    """Work out where each edited token's new value comes from: a source, a mean or an array.

    `applied` has the parts of the selection that are ever edited, and `tokens` how they name their
    tokens at each site. With `prompt_only`, no token that follows the prompt is edited.
    """
    region, batch = selected.region, selected.batch
    edit = replace(selected.edit, value=without_labels(selected.edit.value, codec))
    generated = {site for part in applied for site in part.sites if part.names_generated(site)}
    followed = {
        site for part in applied for site in part.sites if part.columns(site)[:, AFTER_PROMPT].any()
    }
    if prompt_only or batch.columns == batch.width:
        followed = set()
    bound = BoundEdit(selected.network, edit, region, batch, selected.rows, frozenset(followed))
    if edit.kind in ("patch", "mean") and edit.given is not None:
        bound.other = _other_prompts(bound, codec)
    for site in bound.sites:
        what = f"The values of {edit!r:.200}"
        whole_vectors = edit.kind == "patch" and edit.subspace is not None
        parts, by_anchor = [part for part in applied if site in part.sites], tokens[site]
        target = Target(
            edit.kind, site, region, parts, by_anchor, codec, what, whole_vectors, site in followed
        )
        if bound.other is not None:
            pairing.require_same_keys(batch, bound.other, target.keys, edit.kind == "mean")
            given = batch, bound.other, target.layout, by_anchor
            if edit.kind == "patch":
                bound.sources[site] = pairing.pair_with_source(codec, *given)
            else:
                bound.references[site] = pairing.pair_with_reference(*given)
        elif edit.kind == "apply":
            bound.functions |= _functions(bound, site)
        else:
            bound.tables[site] = given_table(edit.value, target)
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
        "that have no position axis, such as a recording at position=-1. If they are an answer's "
        "tokens, you can instead pass the source or reference prompts in place of a recording."
    )


def slot_mask(
    region: Region, site: str, stage: int, slots: Slots, anchor: PositionAnchor | None
) -> Mask:
    """Write a region's mask out as [prompt, slot, *features], with the slots' keys if any."""
    mask = region.mask(site, stage, slots.columns, anchor)
    if region.layout(site).has_keys and mask.shape[-1] > 1:
        return mask[..., np.minimum(slots.key_columns, mask.shape[-1] - 1)]
    return mask


def _other_prompts(bound: BoundEdit, codec: Codec) -> Batch:
    """Tokenize the source prompts of a patch, one for each prompt, or the references of a mean."""
    assert bound.edit.given is not None
    batch, given, is_patch = bound.batch, bound.edit.given.item, bound.edit.kind == "patch"
    if is_patch and is_traced(given) and steady.is_steady():
        other = traced_ids.batch_of(codec, given, batch.bos)
    else:
        other = codec.beside(batch, given)
    if bound.followed:
        answer_length = int(batch.positions[0].max() + 1 - batch.lengths[0])
        codec.check_context(int(other.lengths.argmax()), other.width, answer_length)
    return pairing.paired(batch, other) if is_patch else other


def _operand(
    table: ValueTable, stage: int, slots: Slots, anchor_row: int, has_keys: bool, mask: Mask
) -> tuple[Operand, Mask]:
    """Find each slot's entry of a table, and clear from `mask` the keys that the table lacks."""
    value, entries, keys = table.values[stage], None, None
    if table.entries is not None:
        by_column = table.entries[anchor_row % len(table.entries)]
        entries = by_column[:, np.minimum(slots.columns, by_column.shape[1] - 1)]
        entries = entries.clip(0).astype(np.int32)
    if has_keys and value.shape[-1] > 1:
        keys = slots.key_columns + table.key_shift
        lacking = (keys < 0) | (keys >= value.shape[-1])
        mask, keys = mask & ~lacking, keys.clip(0, value.shape[-1] - 1)
    return Operand(value, entries, keys), mask


def _functions(bound: BoundEdit, site: str) -> dict[tuple[str, int], UserFunction]:
    """Check the function of `apply` once for each shape that the site has in the edited layers."""
    assert bound.edit.given is not None
    batch, layout, by_shape = bound.batch, bound.region.layout(site), {}
    for stage in bound.region.stages[site]:
        if (declared := layout.by_stage[stage]).sizes not in by_shape:
            shape = (len(batch), batch.width, *(size or batch.width for _, size in declared.sizes))
            example = jax.ShapeDtypeStruct(shape, bound.network.dtype)
            function = UserFunction.of(bound.edit.given.item, declared.axes, declared.axes, example)
            by_shape[declared.sizes] = function
            if bound.network.spec.wrapped is not None and not batch.is_of_one_length:
                function.require_separate_prompts(example)
    return {(site, s): by_shape[layout.by_stage[s].sizes] for s in bound.region.stages[site]}
