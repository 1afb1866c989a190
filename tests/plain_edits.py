"""What every edit means, for one unpadded prompt at a time.

Like plain_selections.py, it shares no code with the package.
"""

import functools
import zlib
from dataclasses import dataclass, replace

import jax
import numpy as np
from plain_selections import Array, Point, Refused, Selection, sites_at

HIDDEN = -1e30  # a score that its query does not see


class Unpaired(Refused):
    """A selected token has no single counterpart in the source or reference prompts."""


@dataclass(frozen=True)
class Edit:
    where: Selection

    def __call__(self, plain, point, value):
        mask = self.where.mask(point)
        return np.where(mask, self.new(plain, point, value), value) if mask.any() else value

    def check(self, point, lengths):
        """Raises `Refused` where the package must refuse it. `lengths` are all the prompts'."""
        self.where.check(lengths)
        value = getattr(self, "value", None)
        if isinstance(value, Array):
            value.check(lengths)
        if is_by_token(value) and self.where.names_generated(point.site):
            raise Refused("no value for the generated tokens")

    def selects_following(self, point):
        return self.where.mask(point)[len(point.prompt) :].any()


def is_by_token(value):
    return isinstance(value, Array) and "position" in value.sizes


def values_at(value, point):
    return value.at(point) if isinstance(value, Array) else value


@dataclass(frozen=True)
class Weakened:
    """A share of the change that an edit makes. Attribution is the slope in that share at 0."""

    edit: Edit
    share: float

    @property
    def where(self):
        return self.edit.where

    def __call__(self, plain, point, value):
        return value + self.share * (self.edit(plain, point, value) - value)


class Zero(Edit):
    def new(self, plain, point, value):
        return 0


@dataclass(frozen=True)
class Add(Edit):
    value: float | Array

    def new(self, plain, point, value):
        return value + values_at(self.value, point)


@dataclass(frozen=True)
class Scale(Edit):
    value: float | Array

    def new(self, plain, point, value):
        new = value * values_at(self.value, point)
        if is_by_token(self.value):  # it has nothing for the tokens that follow
            new[len(point.prompt) :] = value[len(point.prompt) :]
        return new


@dataclass(frozen=True)
class Set(Edit):
    """A patch with a number, or with a hand-made array."""

    value: float | Array

    def new(self, plain, point, value):
        return values_at(self.value, point)

    def check(self, point, lengths):
        super().check(point, lengths)
        if is_by_token(self.value) and self.selects_following(point):
            raise Refused("no value for the tokens that follow")


@dataclass(frozen=True)
class Noise(Edit):
    value: float | Array
    seed: int

    def new(self, plain, point, value):
        """Stores rest on these draws, so this is also the record of what they are."""
        stage = {"embed": -1, "final_norm": point.spec.layers}.get(point.site, point.layer)
        own = self.seed, zlib.crc32(point.site.encode()), stage + 1, point.prompt.row
        tokens = range(point.count)
        if "key_position" in point.sizes:
            draws = [[normal((*own, i, j), value.shape[1:2]) for j in tokens] for i in tokens]
            draws = np.swapaxes(draws, 1, 2)
        else:
            draws = np.array([normal((*own, i), value.shape[1:]) for i in tokens])
        return value + draws * values_at(self.value, point)


@functools.cache
def normal(numbers, shape):
    key = functools.reduce(jax.random.fold_in, numbers, jax.random.key(0))
    return np.asarray(jax.random.normal(key, shape), float)


@dataclass(frozen=True)
class ProjectOut(Edit):
    directions: Array

    def new(self, plain, point, value):
        return value - along(value, self.directions)


def along(value, directions):
    rows = np.atleast_2d(directions.data).astype(float)
    return value @ np.linalg.pinv(rows) @ rows


FUNCTIONS = {
    "tanh": np.tanh,
    "with_last": lambda x: 0.5 * x + x[-1],
    "with_sum": lambda x: x + 0.3 * x.sum(0),
}


@dataclass(frozen=True)
class Apply(Edit):
    name: str

    def new(self, plain, point, value):
        length = len(point.prompt)
        parts = [value[:length], *(row[None] for row in value[length:])]
        return np.concatenate([FUNCTIONS[self.name](part) for part in parts])


@dataclass(frozen=True)
class LastToken(Edit):
    """A recording at position -1 has no position axis, so it goes to every selected token."""

    others: list
    averaged: bool  # a mean over the other prompts, or else a patch from one each

    def new(self, plain, point, value):
        rows = [plain.remembered(o.tokens)[point.site, point.layer][-1] for o in self.others]
        return np.mean(rows, 0) if self.averaged else rows[point.prompt.row % len(rows)]


@dataclass(frozen=True)
class Misplaced(Edit):
    """A patch or mean from a recording of another site, or of other listed indices."""

    recorded: Selection
    averaged: bool

    def check(self, point, lengths):
        raise Refused("a recording of something else")


@dataclass(frozen=True)
class Replace(Edit):
    """Takes each token's values from other prompts, which the same tokens follow as this one."""

    others: list
    given_as: str = "prompts"  # how the package is handed them, which changes no result
    subspace: Array | None = None
    weight: float | Array | None = None

    def __call__(self, plain, point, value):
        new = value.copy()
        for index, entries, tokens in self.pairs(point):
            row = self.row(plain, point, value[index], tokens)
            if self.subspace is not None:
                row = value[index] + along(row - value[index], self.subspace)
            new[index] = np.where(entries, row, new[index])
        if self.weight is None or not self.where.mask(point).any():
            return new
        weight = values_at(self.weight, point)
        return (1 - weight) * value + weight * new

    def check(self, point, lengths):
        super().check(point, lengths)
        if isinstance(self.weight, Array):
            self.weight.check(lengths)
        is_named, is_selected = (
            self.where.names_generated(point.site),
            self.selects_following(point),
        )
        if self.given_as != "prompts" and (is_named or is_selected):
            raise Refused("a recording has nothing for the tokens that follow")
        if is_named and is_selected and is_by_token(self.weight):
            raise Refused("no weight for the generated tokens")
        for at, _ in self.where.leaves():
            for key in at.listed("key_position") if at.site == point.site else []:
                if not self.keys_line_up(point.prompt, point.prompt.own(key)):
                    raise Unpaired("two readings of a key")
        # A query is paired even where its only selected keys are the ones that follow the prompt.
        self.pairs(replace(point, following=(0,)))

    def keys_line_up(self, prompt, key):
        """Whether a key is found at the same distance from the end of the other prompts."""
        others = self.meeting(prompt)
        if key in others[0].named:
            back = [[index - len(one) for index in one.named[key]] for one in (prompt, *others)]
            return all(other == back[0] for other in back)
        return key == "generated" or (isinstance(key, int) and key < 0) or self.may_count_keys

    def by_name(self, prompt, index, name):
        """The token of each other prompt that is as far into the position or span."""
        spans = [other.named[name] for other in self.meeting(prompt)]
        if any(len(span) != len(prompt.named[name]) for span in spans):
            raise Unpaired("spans of different lengths")
        return [span[prompt.named[name].index(index)] for span in spans]

    def pairs(self, point):
        """Each selected token, with some of its entries and the other tokens that they meet."""
        found, selected = [], self.where.entries(point)
        for index in range(len(point.prompt)):
            ways = {how: mask[index] for how, mask in selected.items() if mask[index].any()}
            met = {how: self.meets(point, index, how) for how in ways}
            for how, entries in ways.items():
                tokens, _ = met[how]
                if any((entries & ways[w]).any() and met[w][0] != tokens for w in ways):
                    raise Unpaired("two readings")
                if (entries & ~np.any([ways[w] & met[w][1] for w in ways], 0)).any():
                    raise Unpaired("no reading")
                found.append((index, entries, tokens))
        mask = self.where.mask(point)
        for index in range(len(point.prompt), point.count):
            if mask[index].any():
                found.append((index, mask[index], self.after(point, index - len(point.prompt))))
        return found

    def recorded(self, plain, point, other):
        value = plain.remembered(other.tokens + point.following)[point.site, point.layer]
        if point.site == "scores":
            return np.where(plain.visible(point.layer, len(value)), value, HIDDEN)
        return value


class Patch(Replace):
    may_count_keys = True  # since a source of another length is refused wherever it is used

    def meeting(self, prompt):
        return [self.others[prompt.row % len(self.others)]]

    def meets(self, point, index, how):
        """The source's token, and whether that way of finding it can be trusted."""
        prompt, source = point.prompt, self.others[point.prompt.row % len(self.others)]
        equal, free = len(prompt) == len(source), "key_position" not in point.sizes
        if how in source.named:
            return self.by_name(prompt, index, how)[0], equal or free
        if isinstance(how, int) and how >= 0:
            recorded_there = self.given_as.startswith("own") and free and index < len(source)
            return index, equal or recorded_there
        from_end = index - len(prompt) + len(source)
        return from_end, equal or (free and isinstance(how, int) and from_end >= 0)

    def after(self, point, offset):
        """The token that is so far beyond the source's end."""
        (source,) = self.meeting(point.prompt)
        return len(source) + offset

    def row(self, plain, point, old, token):
        (source,) = self.meeting(point.prompt)
        new = self.recorded(plain, point, source)[token]
        # Keys line up from the end, and one that lies before the source's first is left alone.
        shared = min(old.shape[-1], new.shape[-1])
        return np.concatenate([old[..., :-shared], new[..., -shared:]], -1)


@dataclass(frozen=True)
class Mean(Replace):
    lengths: tuple = ()  # of all the prompts that it is applied to

    @property
    def may_count_keys(self):
        return len({*self.lengths, *map(len, self.others)}) == 1

    def meeting(self, prompt):
        return self.others

    def meets(self, point, index, how):
        """Each reference's token or None, and whether that way of finding them can be trusted."""
        if (recorded := self.recorded_by_prompt(point, index)) is not None:
            return recorded, True
        alike = len({*self.lengths, *map(len, self.others)}) == 1
        from_end = how is None or (isinstance(how, int) and how < 0)
        trusted = alike or from_end or "key_position" not in point.sizes
        if how in self.others[0].named:
            return self.by_name(point.prompt, index, how), trusted
        if isinstance(how, str) and not alike:
            raise Unpaired("a name that the references lack")
        if isinstance(how, int) and how >= 0:
            tokens = [index for _ in self.others]
        else:
            tokens = [index - len(point.prompt) + len(other) for other in self.others]
            trusted &= alike or from_end
        tokens = [t if 0 <= t < len(o) else None for t, o in zip(tokens, self.others, strict=True)]
        return tokens, trusted and any(token is not None for token in tokens)

    def recorded_by_prompt(self, point, index):
        """A recording at positions that are given for each prompt is averaged as it stands."""
        asking = [at for at, _ in self.where.leaves() if at.site == point.site]
        given = [position for at in asking for position in at.listed("position") or [None]]
        if not self.given_as.startswith("own") or not all(type(p) is tuple for p in given):
            return None
        here = (p for p in given if point.prompt.index(point.prompt.own(p)) == index)
        ways = {tuple(other.index(other.own(p)) for other in self.others) for p in here}
        if len(ways) > 1:
            raise Unpaired("two readings")
        return list(ways.pop()) if ways else None

    def after(self, point, offset):
        return [len(other) + offset for other in self.others]

    def row(self, plain, point, old, tokens):
        pairs = zip(self.others, tokens, strict=True)
        rows = [self.recorded(plain, point, other)[t] for other, t in pairs if t is not None]
        if "key_position" not in point.sizes:
            return np.mean(rows, 0)
        # Keys line up from the end. One that a reference lacks has no weight and no score there,
        # and one that lies before the longest reference is left alone.
        new, length = old.copy(), point.count
        longest = max(map(len, self.others)) + len(point.following)
        for back in range(1, min(length, longest) + 1):
            found = [row[:, -back] for row in rows if back <= row.shape[1]]
            if point.site == "pattern":
                new[:, length - back] = sum(found) / len(rows)
            else:
                found = [scores for scores in found if scores[0] != HIDDEN]
                new[:, length - back] = np.mean(found, 0) if found else HIDDEN
        return new


def hook(plain, prompt, edits, following):
    """For `Plain.logits`: the edits in order."""

    def edited(site, layer, value):
        for edit in edits:
            if site in edit.where.sites:
                value = edit(plain, Point(plain.spec, site, layer, prompt, following), value)
        return value

    return edited


def logits(plain, prompt, edits, following=()):
    return plain.logits([*prompt.tokens, *following], hook(plain, prompt, edits, following))


def path_logits(plain, prompt, edit, to, through_mlps, background, following=()):
    """The passes that define path patching."""
    tokens, base, noted = [*prompt.tokens, *following], {}, {}
    fixed, send = (hook(plain, prompt, edits, following) for edits in (background, [edit]))

    def unedited(site, layer, value):
        return base.setdefault((site, layer), fixed(site, layer, value))

    def held(layer):
        """A layer's heads, and its neurons with their routing, or else each expert's output."""
        if through_mlps:
            return {"z"}
        if not {"mlp_post", "expert_out", "shared_out"} & {*edit.where.sites}:
            return {"z", "mlp_out"}  # which also holds a transcoder that the background edits
        if "expert_out" in sites_at(plain.spec, layer) and "mlp_post" not in edit.where.sites:
            return {"z", "expert_out", "shared_out"}
        return {"z", "router_logits", "mlp_post", "shared_out"}

    def first(site, layer, value):
        value = noted[site, layer] = fixed(site, layer, value)
        if site in held(layer):
            value = base[site, layer]
        return send(site, layer, value)

    def second(site, layer, value):
        value = fixed(site, layer, value)
        if site not in to.sites:
            return value
        mask = to.mask(Point(plain.spec, site, layer, prompt, following))
        return np.where(mask, noted[site, layer], value)

    plain.logits(tokens, unedited)
    plain.logits(tokens, first)
    return plain.logits(tokens, second)
