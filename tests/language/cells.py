"""Which cells a sweep has, and the edit that each of them makes."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import plain_selections as sel
from language import grammar


@dataclass(frozen=True)
class Cells:
    world: grammar.World
    edits: list  # one, or several of one selection along the axis "edit"
    over: tuple  # a list in it is the selections of the axis "k"

    @property
    def where(self):
        return self.edits[0].where

    @property
    def dims(self):
        axes = ["k" if isinstance(axis, list) else axis for axis in self.over]
        return ("edit", *axes) if len(self.edits) > 1 else tuple(axes)

    @property
    def given(self):
        return next((axis for axis in self.over if isinstance(axis, list)), [])

    def by_tokens(self):
        """The cells' edits, not narrowed to a layer, head or neuron, which changes no pairing."""
        counts = {"edit": len(self.edits), "k": len(self.given)}
        counts |= {axis: len(labels) for axis, (labels, _) in self.tokens.items()}
        axes = [axis for axis in self.dims if axis in counts]
        places = itertools.product(*(range(counts[axis]) for axis in axes))
        return [self.edit(dict(zip(axes, place, strict=True))) for place in places]

    def edit(self, index):
        """The edit that one cell makes. The indices of tokens are places on their axes."""
        edit = self.edits[index.get("edit", 0)]
        where = sel.And(edit.where, self.given[index["k"]]) if "k" in index else edit.where
        for axis in set(index) & set(self.tokens):
            index = index | {axis: list(self.tokens[axis][0].values())[index[axis]]}
        _, listed = self.tokens.get("position", (None, False))
        return replace(edit, where=sel.Cell(where, index, listed))

    def exists(self, index):
        """Whether a cell's layer, or else any selected one, has its head or other units."""
        spec, units = self.world.spec, set(index) & set(sel.UNITS)
        sizes = [
            sel.sites_at(spec, layer).get(site)
            for site in self.where.sites
            for layer in (
                [index["layer"]] if "layer" in index else self.world.layers(self.where, site)
            )
        ]
        return any(each and all(index[a] < each.get(a, 0) for a in units) for each in sizes)

    @cached_property
    def tokens(self):
        """By swept axis of tokens: its positions by label, and if the selection lists them."""
        axes = (axis for axis in sel.TOKEN_AXES if axis in self.dims)
        return {axis: self.listed(axis) or (self.counted(axis), False) for axis in axes}

    def listed(self, axis):
        world = self.world
        leaves = [leaf for leaf in self.where.leaves() if leaf[0].site in self.where.sites]
        if not all(axis in at.given and not negated for at, negated in leaves):
            return None
        lists = [[t for p in at.listed(axis) for t in world.expanded(p)] for at, _ in leaves]
        ways = [[[p.own(item) for item in given] for p in world.prompts] for given in lists]
        tokens = [
            [list(map(p.index, own)) for p, own in zip(world.prompts, way, strict=True)]
            for way in ways
        ]
        if any(other != tokens[0] for other in tokens):
            return None
        labelled = {
            f"#{n}" if isinstance(item, tuple) else str(item): item
            for n, position in enumerate(leaves[0][0].listed(axis))
            for item in world.expanded(position)
        }
        return labelled, all(way == ways[0] for way in ways)

    def counted(self, axis):
        world, width = self.world, max(self.world.lengths)
        used = set(range(-width, 0)) if axis == "key_position" else set()
        for point in world.points(self.where):
            mask = self.where.mask(point)
            used |= {*(np.flatnonzero(mask.reshape(len(mask), -1).any(1)) - len(mask)).tolist()}
        shift = width if len(set(world.lengths)) == 1 else 0
        return {str(position + shift): position + shift for position in sorted(used)}
