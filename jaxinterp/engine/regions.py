"""A selection resolved against a model and a batch, and kept factored.

A mask over prompt x position x neuron can take gigabytes, yet a selection treats nearly all tokens
alike. So tokens are sorted into a few groups, and the selection is worked out once for each group.
Only the tokens that a pass is about to compute are ever given a mask of their own.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_, or_
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from jaxinterp.engine.boxes import (
    Box,
    Counted,
    Mask,
    Reading,
    full_axes,
    is_traced,
    present_stages,
    readings,
    resolve,
    stages,
)
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import WHOLE_PROMPT, Batch
from jaxinterp.interventions.selections import (
    At,
    Complement,
    Intersection,
    Position,
    Selection,
    Union,
    with_hooks_before_norm,
    with_prompt_spelled_out,
)
from jaxinterp.interventions.sites import UNIT_AXES
from jaxinterp.nn.outline import outline
from jaxinterp.nn.spec import Spec

# (a, a): the tokens that have an entry whose first reading is a.
# (a, b): those of them where that same entry has the reading b too.
Uses: TypeAlias = dict[tuple[Reading, Reading], Bool[np.ndarray, "prompt width"]]


class Region:
    """Gives a selection's mask at any site and stage, as [prompt, column, *features].

    An axis that the selection does not vary along has size 1, and which axes those are depends on
    the selection's form and never on its indices, so new indices compile nothing. A column axis
    has one extra entry at the end, which stands for every token that follows the prompt.
    """

    def __init__(self, selection: Selection, spec: Spec, batch: Batch) -> None:
        if "q_unnormed" in outline(spec).sites:
            selection = with_hooks_before_norm(selection)
        if WHOLE_PROMPT not in batch.defined:
            selection = with_prompt_spelled_out(selection)
        self.selection, self.spec, self.batch = selection, spec, batch
        self.sites = self.selection.sites
        self._rows = np.arange(len(batch))
        self._boxes = {at: resolve(at, spec, batch) for at, _ in _leaves(self.selection)}
        self._grouped = {site: _Grouped.of(site, self._boxes) for site in self.sites}
        self.stages = {
            site: [stage for stage in present_stages(spec, site) if self._selects_any(site, stage)]
            for site in self.sites
        }
        self._columns: dict[str, np.ndarray] = {}

    @property
    def is_traced(self) -> bool:
        """Whether an index or a mask is unknown, because the user's jit or vmap traces it."""
        return any(is_traced(factor) for box in self._boxes.values() for factor in box.factors)

    @property
    def prompts(self) -> int:
        """How many prompts it gives masks for."""
        return len(self._rows)

    @property
    def is_box(self) -> bool:
        """Whether it holds every combination of its indices."""
        at = self.selection
        if not isinstance(at, At) or at.mask is not None or "key_position" in at.indices:
            return False
        return not self.names_generated(at.site)

    def names_generated(self, site: str) -> bool:
        """Whether it asks for the tokens that follow the prompt by name."""
        return Counted.GENERATED in self._readings(site)

    def require_any(self) -> "Region":
        if not any(self.stages.values()):
            raise InputError(f"{self.selection!r} selects nothing. Check its indices and masks.")
        return self

    def take(self, rows: np.ndarray) -> "Region":
        """The same, with masks for those prompts only."""
        part = copy.copy(self)
        part._rows, part._columns = rows, {}
        return part

    def shape(self, site: str) -> tuple[int, ...]:
        prompts, *rest = self._grouped[site].shape
        return (1 if prompts == 1 else len(self._rows), *rest)

    def factored(
        self, site: str, stage: int, with_readings: bool = False
    ) -> tuple[Mask, Int[np.ndarray, "prompt width+1"]]:
        """`mask` or `first_readings` as [prompt or 1, group, *features], and the tokens' groups."""
        groups = self._own_rows(self._grouped[site].groups)
        groups = np.broadcast_to(groups, (len(self._rows), self.batch.width + 1))
        by_group = self._first_readings if with_readings else self._by_group
        return by_group(site, stage), groups

    def mask(
        self, site: str, stage: int, columns: np.ndarray | None = None, units: Any = None
    ) -> Mask:
        """The mask at `columns` ([n] or [prompt, n]) and at some heads or neurons, or at all."""
        by_group = self._by_group(site, stage)
        if units is not None and by_group.shape[2] > 1:
            by_group = by_group[:, :, units]
        return self._by_token(site, by_group, columns)

    def first_readings(self, site: str, stage: int, columns: np.ndarray) -> Mask:
        """As `mask`, but 0 outside, and inside 1 + where `readings` has the entry's first one."""
        return self._by_token(site, self._first_readings(site, stage), columns)

    def columns(self, site: str) -> Bool[np.ndarray, "prompt width+1"]:
        """Where anything may be selected, at any stage. Padding never is."""
        if site not in self._columns:
            self._columns[site] = self._tokens(site, self._at_any_stage(site))
        return self._columns[site]

    def first_column(self) -> int:
        found = reduce(or_, (self.columns(site).any(0) for site in self.sites))
        return int(found.argmax())

    def units(self, site: str) -> Bool[np.ndarray, " unit"]:
        """The heads or neurons where anything may be selected. Size 1 stands for all."""
        found = self._at_any_stage(site) & self._grouped[site].occupied
        return found.any((0, 1, *range(3, found.ndim)))

    def uses(self, site: str) -> Uses:
        """How the selection names the prompts' tokens at a site."""
        possible = self._readings(site)
        if len(possible) == 1:
            return {(possible[0], possible[0]): self.columns(site)[:, :-1]}
        found: Uses = {}
        for stage in self.stages[site]:
            masks = [self._by_group(site, stage, reading, bound=True) for reading in possible]
            taken = np.False_
            for i, reading in enumerate(possible):
                first, taken = masks[i] & ~taken, taken | masks[i]
                for other, mask in zip(possible[i:], masks[i:], strict=True):
                    tokens = self._tokens(site, first & mask)[:, :-1]
                    found[reading, other] = found.get((reading, other), False) | tokens
        return found

    def positions(self, site: str) -> list[tuple[Position, ...]]:
        """The positions of each part of the selection that asks for some, as they were given."""
        asking = (at for at, negated in self.leaves(site) if not negated)
        return [at.indices["position"] for at in asking if "position" in at.indices]

    def indices(self, site: str, axis: str) -> tuple[Any, bool]:
        """What is selected along an axis (None for all), and whether it was a single index.

        Indices keep their given order where all parts agree on them. Otherwise they are the
        sorted ones that hold anything, and positions are all. Positions are `listed_columns`, and
        a span is never a single index. Keys are always all: `key_position=` acts as a mask.
        """
        leaves = self.leaves(site)
        given = [self._boxes[at].indices.get(axis) for at, _ in leaves]
        if not any(negated for _, negated in leaves) and all(_same(given[0], g) for g in given):
            single = given[0] is not None and all(axis in at.single for at, _ in leaves)
            if single and axis == "position":
                single = not any(self.batch.is_span(at.indices[axis][0]) for at, _ in leaves)
            if given[0] is None and axis == "layer" and site in outline(self.spec).attached:
                return np.array(present_stages(self.spec, site)), False
            return given[0], single
        if axis == "layer":
            return np.array(self.stages[site]), False
        if axis not in UNIT_AXES or self.shape(site)[2] == 1:
            return None, False
        if any(is_traced(self._by_group(site, stage)) for stage in self.stages[site]):
            return None, False
        return np.flatnonzero(self.units(site)), False

    def leaves(self, site: str) -> list[tuple[At, bool]]:
        """Each `at` of a site, and whether it lies under an odd number of complements."""
        return [(at, negated) for at, negated in _leaves(self.selection) if at.site == site]

    def _readings(self, site: str) -> list[Reading]:
        """The readings that an entry may have, judged by the selection's form."""
        found: set[Reading] = set()
        for at, negated in _leaves(self.selection):
            stated = self._boxes[at].positions
            if negated or (at.site == site and not stated):
                found.add(Counted.UNSTATED)
            elif at.site == site:
                found.update(stated)
        return [reading for reading in readings(self.batch) if reading in found]

    def _first_readings(self, site: str, stage: int) -> Mask:
        every = readings(self.batch)
        xp = jnp if self.is_traced else np
        found: Mask = np.zeros((), np.int16)
        for reading in reversed(self._readings(site)):
            code = np.int16(1 + every.index(reading))
            found = xp.where(self._by_group(site, stage, reading), code, found)
        return found

    def _selects_any(self, site: str, stage: int) -> bool:
        possible = self._by_group(site, stage, bound=True)
        return bool(possible.any() and (possible & self._grouped[site].occupied).any())

    def _at_any_stage(self, site: str) -> np.ndarray:
        masks = (self._by_group(site, stage, bound=True) for stage in self.stages[site])
        return reduce(or_, masks, np.zeros((1,) * len(self.shape(site)), bool))

    def _by_group(
        self, site: str, stage: int, reading: Reading | None = None, *, bound: bool = False
    ) -> Mask:
        """[prompt or 1, group, *features]. See `_Evaluation` for `reading` and `bound`."""
        grouped = self._grouped[site]
        layer = stage - stages(self.spec, site).start
        evaluation = _Evaluation(site, grouped.boxes, layer, self._rows, bound)
        mask = evaluation.entries(self.selection, False, reading)
        prompts = len(self._rows) if grouped.by_prompt else 1
        shape = (prompts, grouped.count, *grouped.shape[2:])
        return (jnp if is_traced(mask) else np).broadcast_to(mask, shape)

    def _by_token(self, site: str, by_group: Mask, columns: np.ndarray | None) -> Mask:
        groups = self._own_rows(self._grouped[site].groups)
        if columns is not None and groups.shape[1] > 1:
            groups = groups[np.arange(len(groups))[:, None], np.minimum(columns, self.batch.width)]
        return by_group[np.arange(len(by_group))[:, None], groups]

    def _tokens(self, site: str, by_group: np.ndarray) -> Bool[np.ndarray, "prompt width+1"]:
        """The tokens, padding apart, where a mask by group holds anything."""
        real = np.ones((len(self._rows), self.batch.width + 1), bool)
        real[:, :-1] = self.batch.positions[self._rows, : self.batch.width] >= 0
        if not by_group.any():
            return np.zeros_like(real)
        return real & self._by_token(site, by_group.any(tuple(range(2, by_group.ndim))), None)

    def _own_rows(self, array: np.ndarray) -> np.ndarray:
        return array[self._rows] if len(array) > 1 else array


@dataclass(frozen=True)
class _Grouped:
    """The boxes at one site, with a `group` axis in place of `position`."""

    shape: tuple[int, ...]  # of the mask, were it written out: [prompt, width + 1, *features]
    groups: np.ndarray  # [prompt or 1, width + 1 or 1]: each token's group
    count: int
    boxes: dict[At, Box]
    by_prompt: bool  # whether a user's mask still has its `prompt` axis

    @classmethod
    def of(cls, site: str, every: dict[At, Box]) -> "_Grouped":
        boxes = {at: box for at, box in every.items() if at.site == site}
        flags = [f for box in boxes.values() for f in (*box.positions.values(), *box.factors)]
        shape = np.broadcast_shapes((1,) * len(full_axes(site)), *{f.shape for f in flags})[1:]
        groups = _group_tokens(flags)
        _, first = np.unique(groups, return_index=True)
        rows, columns = np.unravel_index(first, groups.shape)  # one token of each group

        def regroup(factor: Mask) -> Mask:
            if _tells_tokens_apart(factor):
                return factor[:, rows % factor.shape[1], columns % factor.shape[2]][:, None]
            return factor[:, :, columns] if factor.shape[2] > 1 else factor

        for at, box in boxes.items():
            positions = {reading: regroup(f) for reading, f in box.positions.items()}
            boxes[at] = replace(box, positions=positions, factors=list(map(regroup, box.factors)))
        by_prompt = any(f.shape[1] > 1 and not _tells_tokens_apart(f) for f in flags)
        return cls(shape, groups, len(first), boxes, by_prompt)

    @property
    def occupied(self) -> np.ndarray:
        """[prompt or 1, group, 1, ...]: whether the prompt has a token of that group."""
        rows = len(self.groups) if self.by_prompt else 1
        found = np.zeros((rows, self.count), bool)
        if rows == 1:
            found[:] = True
        else:
            np.put_along_axis(found, self.groups, True, 1)
        return np.expand_dims(found, tuple(range(2, len(self.shape))))


def _tells_tokens_apart(factor: Mask) -> bool:
    """Whether it is known, and varies by token but not within one."""
    by_token = factor.shape[1:3] != (1, 1) and all(size == 1 for size in factor.shape[3:])
    return by_token and not is_traced(factor)


def _group_tokens(factors: list[Mask]) -> np.ndarray:
    """Numbers the tokens from 0, so that two share a number if no factor tells them apart."""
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
class _Evaluation:
    """Works out a selection at one site and layer, for each group of tokens."""

    site: str
    boxes: dict[At, Box]
    layer: int
    rows: np.ndarray
    bound: bool  # give all that may be selected, whatever the traced indices and masks come to

    def entries(self, node: Selection, negated: bool, reading: Reading | None) -> Mask:
        """What `node` selects, or if `negated` leaves out: all of it, or what has a `reading`.

        An entry has the readings of every part that selects it. What a complement selects, or a
        part with no position, is UNSTATED, and in an intersection that yields to a stated reading.
        """
        if self.site not in node.sites:
            return np.bool_(negated and reading in (None, Counted.UNSTATED))
        if isinstance(node, Complement):
            return self.entries(node.part, not negated, reading)
        if isinstance(node, At):
            return self._box_entries(self.boxes[node], negated, reading)
        assert isinstance(node, Union | Intersection)
        parts = (self.entries(part, negated, reading) for part in node.parts)
        # Outside a union is outside all of its parts, and outside an intersection is outside any.
        if isinstance(node, Union) != negated:
            return reduce(or_, parts)
        if reading in (None, Counted.UNSTATED):
            return reduce(and_, parts)
        return reduce(or_, parts) & self.entries(node, negated, None)

    def _box_entries(self, box: Box, negated: bool, reading: Reading | None) -> Mask:
        stated = {} if negated else box.positions
        if reading is not None and reading not in (stated or [Counted.UNSTATED]):
            return np.False_
        inside: Mask = np.True_
        if box.positions:
            wanted = [box.positions[reading]] if reading in stated else box.positions.values()
            inside = reduce(or_, wanted)[0]
        for factor in box.factors:
            if self.bound and is_traced(factor):
                inside = inside & (not negated)
                continue
            factor = factor[self.layer if len(factor) > 1 else 0]
            if factor.size == 1 and not is_traced(factor) and not factor.any():
                return np.bool_(negated)
            inside = inside & (factor[self.rows] if len(factor) > 1 else factor)
        return ~inside if negated else inside


def _leaves(node: Selection, negated: bool = False) -> Iterator[tuple[At, bool]]:
    """Each `at` of a selection, and whether it lies under an odd number of complements."""
    if isinstance(node, At):
        yield node, negated
    elif isinstance(node, Complement):
        yield from _leaves(node.part, not negated)
    elif isinstance(node, Union | Intersection):
        for part in node.parts:
            yield from _leaves(part, negated)


def _same(a: Any, b: Any) -> bool:
    if a is b or a is None or b is None or is_traced(a) or is_traced(b):
        return a is b
    return np.array_equal(a, b)
