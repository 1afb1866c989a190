"""A `Region`: a selection that has been checked against a model and a batch of prompts.

It answers which stages, tokens, heads and neurons are selected, and writes a mask out only for the
tokens that a pass is about to compute.
"""

import copy
from functools import reduce
from operator import or_

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import is_traced
from jaxinterp.interventions.prompts import WHOLE_PROMPT, Batch
from jaxinterp.interventions.selections import (
    At,
    Intersection,
    Position,
    Selection,
    Union,
    before_norm,
    leaves_of,
    prompt_spelled_out,
    rewritten,
)
from jaxinterp.nn.layout import SiteLayout, Sizes
from jaxinterp.nn.outline import outline
from jaxinterp.nn.spec import Spec
from jaxinterp.resolve.anchors import Counted, PositionAnchor, TokensByAnchor, all_anchors
from jaxinterp.resolve.groups import Evaluation, TokenGroups
from jaxinterp.resolve.indices import Indices, Mask, axis_sizes, resolve_at

AFTER_PROMPT = -1  # the extra entry of a column axis, which is for all tokens after the prompt


class Region:
    """Gives a selection's mask at any site and stage, in that layer's axes and sizes.

    An axis that the selection does not vary along has size 1. Which axes those are depends on the
    selection's form and never on its indices, so new indices compile nothing. A column axis has
    one extra entry at the end, which stands for every token that follows the prompt.

    A method that takes an `anchor` gives the part of the selection whose first anchor it is. These
    parts do not overlap, and together they are the whole.
    """

    def __init__(self, selection: Selection, spec: Spec, batch: Batch) -> None:
        declared = outline(spec)
        if "q_unnormed" in declared.sites:
            selection = rewritten(selection, before_norm)
        if WHOLE_PROMPT not in batch.defined:
            selection = rewritten(selection, prompt_spelled_out)
        self.selection, self.spec, self.batch = selection, spec, batch
        self.sites = self.selection.sites
        self._rows = np.arange(len(batch))
        self._parts = {at: resolve_at(at, spec, batch) for at, _ in leaves_of(self.selection)}
        self._groups = {s: TokenGroups.of(declared.site(s), self._parts) for s in self.sites}
        self.stages = {
            site: [stage for stage in self.layout(site).stages if self._selects_any(site, stage)]
            for site in self.sites
        }
        self._columns: dict[str, np.ndarray] = {}

    def layout(self, site: str) -> SiteLayout:
        return self._groups[site].layout

    def sizes(self, site: str) -> dict[str, int]:
        """The size of each of the site's `full_axes`, at its largest in the selected layers."""
        return axis_sizes(self.spec, self.batch, site, self._stages_or_all(site))

    def declared_sizes(self, site: str) -> Sizes:
        """The axes within a token that any selected layer has, at their largest there."""
        return self.layout(site).sizes_in(self._stages_or_all(site))

    def features(self, site: str) -> tuple[str, ...]:
        return tuple(self.declared_sizes(site))

    @property
    def is_traced(self) -> bool:
        """Whether an index or a mask is unknown, because the user's jit or vmap traces it."""
        return any(is_traced(factor) for part in self._parts.values() for factor in part.factors)

    @property
    def prompts(self) -> int:
        """How many prompts it gives masks for."""
        return len(self._rows)

    @property
    def is_plain(self) -> bool:
        """Whether it is one `at` that lists indices, and masks nothing out within them."""
        at = self.selection
        return isinstance(at, At) and at.mask is None and "key_position" not in at.indices

    @property
    def is_box(self) -> bool:
        """Whether it holds every combination of its indices."""
        if not self.is_plain:
            return False
        (site,) = self.sites
        is_alike = self.layout(site).is_alike_in(self._stages_or_all(site))
        return is_alike and not self.names_generated(site)

    def names_generated(self, site: str) -> bool:
        """Whether it asks for the tokens that follow the prompt by name."""
        return Counted.GENERATED in self.anchors(site)

    def require_any(self) -> "Region":
        if not any(self.stages.values()):
            raise InputError(f"{self.selection!r} selects nothing. Check its indices and masks.")
        return self

    def require_layers_for_attention(self) -> None:
        """Refuse an edit of attention "in all layers", if other layers go on reading the token."""
        for site in self.sites:
            having = self.layout(site).stages
            is_partial = self.layout(site).has_keys and len(having) < self.spec.layers
            if is_partial and self.spec.wrapped is None and not _names_layers(self.selection):
                raise InputError(
                    f"Only the layers {having} have {site!r}. The others read earlier tokens "
                    "without attention, so this edit cannot cut a token off. To edit the attention "
                    f"that there is, give layer={having}."
                )

    def take(self, rows: Int[np.ndarray, " prompt"]) -> "Region":
        """The same region, with masks for those prompts only."""
        part = copy.copy(self)
        part._rows, part._columns = rows, {}
        return part

    def shape(self, site: str) -> tuple[int, ...]:
        """The shape of the whole mask, before it is cut to a layer."""
        prompts, *rest = self._groups[site].shape
        return (1 if prompts == 1 else len(self._rows), *rest)

    def grouped_mask(
        self, site: str, stage: int, anchor: PositionAnchor | None = None
    ) -> tuple[Mask, Int[np.ndarray, "prompt width+1"]]:
        """Give the mask as [prompt or 1, group, *features], and each token's group."""
        groups = self._selected_rows(self._groups[site].group_of)
        groups = np.broadcast_to(groups, (len(self._rows), self.batch.width + 1))
        return self._part_by_group(site, stage, anchor), groups

    def mask(
        self, site: str, stage: int, columns: np.ndarray, anchor: PositionAnchor | None = None
    ) -> Mask:
        """Write the mask out at some `columns`, which are [n] or [prompt, n]."""
        return self._by_token(site, self._part_by_group(site, stage, anchor), columns)

    def recorded_mask(self, site: str, stage: int, columns: np.ndarray) -> Mask:
        """Write the mask out as a recording is laid out: over each axis's selected indices."""
        mask, layout = self._by_group(site, stage), self.layout(site)
        if not layout.is_uniform:
            sizes = zip(layout.sizes_at(stage).values(), mask.shape[2:], strict=True)
            shape = (*mask.shape[:2], *(size or keys for size, keys in sizes))
            mask = (jnp if is_traced(mask) else np).broadcast_to(mask, shape)
            mask = layout.widened(mask, stage, self.declared_sizes(site))
        for axis, indices in enumerate(self.units(site), 2):
            if indices is not None and mask.shape[axis] > 1:
                xp = jnp if is_traced(indices) or is_traced(mask) else np
                mask = xp.take(mask, indices, axis)
        return self._by_token(site, mask, columns)

    def columns(self, site: str) -> Bool[np.ndarray, "prompt width+1"]:
        """Flag the tokens where anything may be selected, at any stage. Padding never is."""
        if site not in self._columns:
            masks = (self._by_group(site, stage, at_most=True) for stage in self.stages[site])
            nothing = np.zeros((1, self._groups[site].count), bool)
            self._columns[site] = self._tokens(site, reduce(or_, map(_any_entry, masks), nothing))
        return self._columns[site]

    def first_column(self) -> int:
        return int(reduce(or_, (self.columns(site).any(0) for site in self.sites)).argmax())

    def touched(self, site: str, axis: str) -> Bool[np.ndarray, " unit"]:
        """Flag the heads, neurons or other units of an axis where anything may be selected."""
        layout = self.layout(site)
        flags = np.zeros(layout.sizes_in(layout.stages)[axis] or 0, bool)
        for stage in self.stages[site]:
            sizes = layout.sizes_at(stage)
            if axis not in sizes:
                flags[0] = True
                continue
            mask = self._groups[site].occupied(self._by_group(site, stage, at_most=True))
            place = 2 + list(sizes).index(axis)
            flags[: sizes[axis]] |= mask.any(tuple(i for i in range(mask.ndim) if i != place))
        return flags

    def tokens_by_anchor(self, site: str) -> TokensByAnchor:
        """Say how the selection names the prompts' tokens at a site."""
        anchors = self.anchors(site)
        if len(anchors) == 1:
            return {(anchors[0], anchors[0]): self.columns(site)[:, :-1]}
        by_anchor: TokensByAnchor = {}
        for stage in self.stages[site]:
            masks = [self._by_group(site, stage, anchor, at_most=True) for anchor in anchors]
            taken: Mask = np.array(False)
            for i, anchor in enumerate(anchors):
                first, taken = masks[i] & ~taken, taken | masks[i]
                for other, mask in zip(anchors[i:], masks[i:], strict=True):
                    tokens = self._tokens(site, _any_entry(first & mask))[:, :-1]
                    by_anchor[anchor, other] = by_anchor.get((anchor, other), False) | tokens
        return by_anchor

    def anchors(self, site: str) -> list[PositionAnchor]:
        """List the anchors that an entry may have, judged by the selection's form."""
        possible: set[PositionAnchor] = set()
        for at, negated in leaves_of(self.selection):
            stated = self._parts[at].positions
            if negated or (at.site == site and not stated):
                possible.add(Counted.UNSTATED)
            elif at.site == site:
                possible.update(stated)
        return [anchor for anchor in all_anchors(self.batch) if anchor in possible]

    def positions(self, site: str) -> list[tuple[Position, ...]]:
        """List the positions of each part of the selection that has some, as they were given."""
        asking = (at for at, negated in self.leaves(site) if not negated)
        return [at.indices["position"] for at in asking if "position" in at.indices]

    def indices(self, site: str, axis: str) -> Indices | None:
        """Give what is selected along an axis, or None for all.

        Indices keep their given order where all parts agree on them. Otherwise they are the sorted
        ones that hold anything, and positions are all. Positions are given as `listed_columns`.
        Keys are always all: `key_position=` acts as a mask.
        """
        layout = self.layout(site)
        if self._parts_agree(site, axis):
            given = self._parts[self.leaves(site)[0][0]].indices.get(axis)
            is_everywhere = layout.is_uniform and len(layout.stages) == self.spec.layers
            if given is not None or axis != "layer" or is_everywhere:
                return given
        if axis == "layer":
            return np.array(self.stages[site]) if layout.has_layers else None
        if axis not in self.features(site) or axis == "key_position":
            return None
        if self.shape(site)[layout.full_axes.index(axis) - 1] == 1:
            return None
        if any(is_traced(self._by_group(site, stage)) for stage in self.stages[site]):
            return None
        return np.flatnonzero(self.touched(site, axis))

    def units(self, site: str) -> tuple[Indices | None, ...]:
        """`indices`, for each of the site's axes within a token."""
        return tuple(self.indices(site, axis) for axis in self.layout(site).features)

    def is_single(self, site: str, axis: str) -> bool:
        """Whether an axis was given one index and no list, so that a recording drops it."""
        parts = [at for at, _ in self.leaves(site)]
        if not self._parts_agree(site, axis) or self._parts[parts[0]].indices.get(axis) is None:
            return False
        is_span = axis == "position" and any(self.batch.is_span(p.indices[axis][0]) for p in parts)
        return not is_span and all(axis in at.single for at in parts)

    def leaves(self, site: str) -> list[tuple[At, bool]]:
        """List each `at` of a site, and whether it lies under an odd number of complements."""
        return [(at, negated) for at, negated in leaves_of(self.selection) if at.site == site]

    def _parts_agree(self, site: str, axis: str) -> bool:
        leaves = self.leaves(site)
        given = [self._parts[at].indices.get(axis) for at, _ in leaves]
        return not any(negated for _, negated in leaves) and all(_same(given[0], g) for g in given)

    def _stages_or_all(self, site: str) -> list[int]:
        """List the stages that a recording spans. A listed layer counts even if masked out."""
        listed = self._parts[self.leaves(site)[0][0]].indices.get("layer")
        if listed is not None and not is_traced(listed) and self._parts_agree(site, "layer"):
            return listed.tolist()
        return self.stages[site] or self.layout(site).stages

    def _selects_any(self, site: str, stage: int) -> bool:
        possible = self._by_group(site, stage, at_most=True)
        return bool(possible.any() and self._groups[site].occupied(possible).any())

    def _part_by_group(self, site: str, stage: int, anchor: PositionAnchor | None) -> Mask:
        mask = self._by_group(site, stage, anchor)
        if anchor is not None:
            order = all_anchors(self.batch)
            for earlier in set(order[: order.index(anchor)]) & set(self.anchors(site)):
                mask = mask & ~self._by_group(site, stage, earlier)
        return mask

    def _by_group(
        self, site: str, stage: int, anchor: PositionAnchor | None = None, *, at_most: bool = False
    ) -> Mask:
        """[prompt or 1, group, *features]: all entries with that anchor. See `Evaluation`."""
        groups = self._groups[site]
        mask = Evaluation(groups, stage, self._rows, at_most).entries(self.selection, False, anchor)
        shape = (len(self._rows) if groups.by_prompt else 1, groups.count, *groups.shape[2:])
        return groups.layout.cut((jnp if is_traced(mask) else np).broadcast_to(mask, shape), stage)

    def _by_token(self, site: str, by_group: Mask, columns: np.ndarray | None) -> Mask:
        groups = self._selected_rows(self._groups[site].group_of)
        if columns is not None and groups.shape[1] > 1:
            groups = groups[np.arange(len(groups))[:, None], np.minimum(columns, self.batch.width)]
        return by_group[np.arange(len(by_group))[:, None], groups]

    def _tokens(
        self, site: str, by_group: Bool[np.ndarray, "#prompt group"]
    ) -> Bool[np.ndarray, "prompt width+1"]:
        """Flag the tokens of some groups, padding apart."""
        real = np.full((len(self._rows), self.batch.width + 1), by_group.any())
        if not real.any():
            return real
        real[:, :-1] = self.batch.positions[self._rows, : self.batch.width] >= 0
        return real & self._by_token(site, by_group, None)

    def _selected_rows(self, array: np.ndarray) -> np.ndarray:
        return array[self._rows] if len(array) > 1 else array


def _names_layers(node: Selection) -> bool:
    """Whether all that a selection holds of attention lies in layers that it names."""
    if isinstance(node, At):
        axes = {*node.indices, *getattr(node.mask, "named_shape", ())}
        return "layer" in axes or node.site not in ("scores", "pattern")
    if isinstance(node, Union | Intersection):
        return (all if isinstance(node, Union) else any)(map(_names_layers, node.parts))
    return not {"scores", "pattern"} & set(node.sites)


def _any_entry(mask: Mask) -> Bool[np.ndarray, "#prompt group"]:
    return np.asarray(mask.any(tuple(range(2, mask.ndim))))


def _same(a: Indices | None, b: Indices | None) -> bool:
    if a is b or a is None or b is None or is_traced(a) or is_traced(b):
        return a is b
    return np.array_equal(a, b)
