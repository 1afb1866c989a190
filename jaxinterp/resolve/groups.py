"""Sort tokens into groups that a selection treats alike, and evaluate it once for each group.

A mask over prompt x position x neuron can take gigabytes, yet most selections tell only a few kinds
of token apart, such as "the last one" and "the rest".
"""

from dataclasses import dataclass, replace
from functools import reduce
from operator import and_, or_

import numpy as np
from jaxtyping import Int

from jaxinterp.interventions.arrays import is_traced
from jaxinterp.interventions.selections import At, Complement, Intersection, Selection, Union
from jaxinterp.nn.layout import SiteLayout
from jaxinterp.resolve.anchors import Counted, PositionAnchor
from jaxinterp.resolve.indices import Flags, Mask, ResolvedAt


@dataclass(frozen=True)
class TokenGroups:
    """The parts of a selection at one site, with a `group` axis in place of `position`."""

    layout: SiteLayout
    shape: tuple[int, ...]  # of the mask, were it written out: [prompt, width + 1, *features]
    group_of: Int[np.ndarray, "#prompt #width+1"]  # each token's group
    count: int
    parts: dict[At, ResolvedAt]
    by_prompt: bool  # whether a user's mask still has its `prompt` axis

    @classmethod
    def of(cls, layout: SiteLayout, resolved: dict[At, ResolvedAt]) -> "TokenGroups":
        parts = {at: part for at, part in resolved.items() if at.site == layout.name}
        flags = [f for part in parts.values() for f in (*part.positions.values(), *part.factors)]
        shape = np.broadcast_shapes((1,) * len(layout.full_axes), *{f.shape for f in flags})[1:]
        group_of = _group_tokens(flags)
        _, first = np.unique(group_of, return_index=True)
        rows, columns = np.unravel_index(first, group_of.shape)  # one token of each group

        def regroup(factor: Flags) -> Flags:
            if _tells_tokens_apart(factor):
                return factor[:, rows % factor.shape[1], columns % factor.shape[2]][:, None]
            return factor[:, :, columns] if factor.shape[2] > 1 else factor

        for at, part in parts.items():
            positions = {anchor: regroup(f) for anchor, f in part.positions.items()}
            parts[at] = replace(part, positions=positions, factors=list(map(regroup, part.factors)))
        by_prompt = any(f.shape[1] > 1 and not _tells_tokens_apart(f) for f in flags)
        return cls(layout, shape, group_of, len(first), parts, by_prompt)

    def occupied(self, by_group: Mask) -> Mask:
        """Clear, in a mask [prompt or 1, group, *features], the groups that a prompt lacks."""
        rows = len(self.group_of) if self.by_prompt else 1
        flags = np.full((rows, self.count), rows == 1)
        if rows > 1:
            np.put_along_axis(flags, self.group_of, True, 1)
        return by_group & np.expand_dims(flags, tuple(range(2, by_group.ndim)))


def _tells_tokens_apart(factor: Flags) -> bool:
    """Whether a factor is known, and varies by token but not within one."""
    by_token = factor.shape[1:3] != (1, 1) and all(size == 1 for size in factor.shape[3:])
    return by_token and not is_traced(factor)


def _group_tokens(factors: list[Flags]) -> Int[np.ndarray, "#prompt #width+1"]:
    """Number the tokens from 0, so that two share a number if no factor tells them apart."""
    groups, seen = np.zeros((1, 1), np.int64), set()
    for factor in factors:
        if _tells_tokens_apart(factor):
            marks = list(factor.reshape(factor.shape[:3]))  # for each layer
        elif factor.shape[2] > 1:
            marks = [np.arange(factor.shape[2])[None]]  # any two columns may differ
        else:
            continue
        for mark in marks:
            if (key := (mark.shape, mark.tobytes())) not in seen:
                seen.add(key)
                split = groups * (int(mark.max()) + 1) + mark
                groups = np.unique(split, return_inverse=True)[1].reshape(split.shape)
    return groups


@dataclass(frozen=True)
class Evaluation:
    """Works out a selection at one site and stage, for each group of tokens."""

    groups: TokenGroups
    stage: int
    rows: Int[np.ndarray, " prompt"]
    at_most: bool  # give all that may be selected, whatever the traced indices and masks come to

    def entries(self, node: Selection, negated: bool, anchor: PositionAnchor | None) -> Mask:
        """What `node` selects, or if `negated` leaves out: all of it, or what has an `anchor`.

        An entry has the anchors of every part that selects it. What a complement selects, or a
        part with no position, is UNSTATED, and in an intersection that yields to a stated anchor.
        """
        if self.groups.layout.name not in node.sites:
            return np.array(negated and anchor in (None, Counted.UNSTATED))
        if isinstance(node, Complement):
            return self.entries(node.part, not negated, anchor)
        if isinstance(node, At):
            return self._entries_of_part(self.groups.parts[node], negated, anchor)
        assert isinstance(node, Union | Intersection)
        parts = (self.entries(part, negated, anchor) for part in node.parts)
        # Outside a union is outside all of its parts, and outside an intersection is outside any.
        if isinstance(node, Union) != negated:
            return reduce(or_, parts)
        if anchor in (None, Counted.UNSTATED):
            return reduce(and_, parts)
        return reduce(or_, parts) & self.entries(node, negated, None)

    def _entries_of_part(
        self, part: ResolvedAt, negated: bool, anchor: PositionAnchor | None
    ) -> Mask:
        layout, stated = self.groups.layout, {} if negated else part.positions
        if anchor is not None and anchor not in (stated or [Counted.UNSTATED]):
            return np.array(False)
        if not layout.is_uniform and not part.features <= layout.sizes_at(self.stage).keys():
            return np.array(negated)
        inside: Mask = np.array(True)
        if part.positions:
            wanted = [part.positions[anchor]] if anchor in stated else part.positions.values()
            inside = reduce(or_, wanted)[0]
        for factor in part.factors:
            if self.at_most and is_traced(factor):
                inside = inside & (not negated)
                continue
            factor = factor[self.stage if len(factor) > 1 else 0]
            if factor.size == 1 and not is_traced(factor) and not factor.any():
                return np.array(negated)
            inside = inside & (factor[self.rows] if len(factor) > 1 else factor)
        return ~inside if negated else inside
