"""What every selection means, for one unpadded prompt at a time.

Like plain.py, it shares no code with the package. A selection gives its entries under each way that
it names their token: a name, an index, or None for no position. `Refused` marks what the package
must refuse.
"""

import functools
from dataclasses import dataclass, field

import numpy as np

UNITS = ("head", "neuron", "feature", "expert")
KEYED_SITES = {"scores", "pattern"}
TOKEN_AXES = ("position", "key_position")


class Refused(Exception):
    pass


def mixer_sites(spec, how):
    if hasattr(how, "taps"):
        heads = {"head": how.heads, "head_dim": how.head_dim}
        keys, each = {"head": how.key_heads, "head_dim": how.key_dim}, {"head": how.heads}
        found = {"q": keys, "k": keys, "v": heads, "decay": each, "write_strength": each}
    else:
        heads = {"head": spec.heads, "head_dim": spec.head_dim}
        shared = {"head": spec.kv_heads, "head_dim": spec.head_dim}
        keys = {"head": spec.heads, "key_position": None}
        found = {"q": heads, "k": shared, "v": shared, "scores": keys, "pattern": keys}
        if spec.qk_norm != "none":
            found |= {"q_unnormed": heads, "k_unnormed": shared}
    return found | {"z": heads, "head_out": {"head": heads["head"], "embed": spec.width}}


def mlp_sites(spec, how):
    if not hasattr(how, "experts"):
        return {site: {"neuron": spec.neurons} for site in ("mlp_pre", "mlp_post")}
    experts, stream = {"expert": how.experts}, {"embed": spec.width}
    found = dict.fromkeys(("mlp_pre", "mlp_post"), experts | {"neuron": how.neurons})
    found |= {"router_logits": experts, "router_weights": experts, "expert_out": experts | stream}
    return found | ({"shared_out": stream} if how.shared_neurons else {})


@functools.cache
def sites_at(spec, layer):
    """Each site of a layer, with the sizes of its axes after `position`. None is one per token."""
    stream = {"embed": spec.width}
    if layer is None:
        return dict.fromkeys(("embed", "final_norm"), stream)
    found = mixer_sites(spec, spec.mixers[layer])
    found |= mlp_sites(spec, spec.mlps[layer] if spec.mlps else None)
    found |= dict.fromkeys(("resid_pre", "attn_in", "attn_out", "mlp_in", "mlp_out"), stream)
    found |= dict.fromkeys(("resid_post", *["resid_mid"] * (not spec.parallel)), stream)
    return found | {each.name: {"feature": each.size} for each in spec.dictionaries}


def layers_of(spec, site, axes=()):
    """The layers that have a site, with all of some axes within a token."""
    layers = (layer for layer in (None, *range(spec.layers)) if site in sites_at(spec, layer))
    return [layer for layer in layers if {*axes} <= {*sites_at(spec, layer)[site]}]


def widest(spec, site, layers):
    """The axes that a site has in any of some layers, each at its largest size there."""
    each = [sites_at(spec, layer)[site] for layer in layers]
    return {a: max(sizes.get(a) or 0 for sizes in each) or None for a in max(each, key=len)}


def differs(spec, site, layers, axis):
    """Whether an axis has several sizes in some layers, or only some of them have it."""
    return len({sites_at(spec, layer)[site].get(axis, 0) for layer in layers}) > 1


@functools.cache
def sites_of(spec):
    """Each site of a model, at its `widest`."""
    names = (site for layer in (*range(spec.layers), None) for site in sites_at(spec, layer))
    return {site: widest(spec, site, layers_of(spec, site)) for site in names}


def is_irregular(spec, site):
    """Whether the layers differ in a site, or in having it."""
    return len({str(sites_at(spec, layer).get(site)) for layer in range(spec.layers)}) > 1


def within_token(axes):
    return [axis for axis in axes if axis not in ("layer", "prompt", "position")]


@dataclass(frozen=True)
class InSpan:
    """One token of a span, counted from its end."""

    name: str
    offset: int

    def __str__(self):
        return f"{self.name}[{self.offset}]"


@dataclass(frozen=True)
class Prompt:
    tokens: tuple
    names: dict  # name: token index
    row: int  # which prompt of its batch it is
    spans: dict = field(default_factory=dict)  # name: a range of token indices

    def __len__(self):
        return len(self.tokens)

    @functools.cached_property
    def named(self):
        """The tokens of each position and span."""
        return {name: range(index, index + 1) for name, index in self.names.items()} | self.spans

    def index(self, position):
        """One token's index, or None if the prompt or its span is too short to have it."""
        if isinstance(position, InSpan):
            span = self.spans[position.name]
            return span[position.offset] if -position.offset <= len(span) else None
        if isinstance(position, str):
            return self.names[position]
        return position % len(self) if position >= -len(self) else None

    def own(self, position):
        """A position as given, of which a tuple holds one for each prompt."""
        return position[self.row] if isinstance(position, tuple) else position


@dataclass(frozen=True)
class Point:
    """One site of one layer, for a prompt and the tokens that follow it."""

    spec: object
    site: str
    layer: int | None
    prompt: Prompt
    following: tuple = ()

    @property
    def count(self):
        return len(self.prompt) + len(self.following)

    @functools.cached_property
    def sizes(self):
        features = sites_at(self.spec, self.layer)[self.site]
        return {"position": self.count} | {a: n or self.count for a, n in features.items()}

    def tokens(self, position):
        if position in self.prompt.named:
            return self.prompt.named[position]
        if position == "generated":
            return range(len(self.prompt), self.count)
        return [self.prompt.index(position)]

    def everywhere(self, flag):
        return np.full(tuple(self.sizes.values()), flag)

    def only(self, axis, indices):
        """The entries at some indices of an axis. Those that this layer lacks are left out."""
        found = self.everywhere(False)
        if axis in self.sizes:
            indices = [i for i in indices if axis not in UNITS or i < self.sizes[axis]]
            found.swapaxes(0, list(self.sizes).index(axis))[indices] = True
        return found


@dataclass(frozen=True)
class Array:
    """Random numbers along named axes. A token axis is as long as the longest prompt."""

    sizes: dict
    seed: int

    counts_from_start = False  # or else its token axes are padded on the left, as results are

    @property
    def data(self):
        shape = tuple(self.sizes.values())
        return np.random.default_rng(self.seed).normal(size=shape).astype("float32")

    @property
    def token_axes(self):
        return [axis for axis in TOKEN_AXES if axis in self.sizes]

    def check(self, lengths):
        """Raises `Refused` if it does not fit prompts of these lengths."""
        if self.token_axes and "prompt" not in self.sizes and len(set(lengths)) > 1:
            raise Refused("values that could count from either end")

    def at(self, point):
        """Its part for one point, with 0 for the tokens that follow the prompt.

        A smaller layer takes the first entries of an axis, and one that lacks the axis the first.
        """
        data, length = self.data, len(point.prompt)
        fixed = {"layer": point.layer, "prompt": point.prompt.row}
        if self.sizes.get("layer", point.spec.layers) < point.spec.layers:
            fixed["layer"] = layers_of(point.spec, point.site).index(point.layer)
        fixed |= {axis: 0 for axis in within_token(self.sizes) if axis not in point.sizes}
        cuts = {axis: slice(n) for axis, n in point.sizes.items() if axis not in TOKEN_AXES}
        data = data[tuple((cuts | fixed).get(axis, slice(None)) for axis in self.sizes)]
        axes = [axis for axis in self.sizes if axis not in fixed]
        for axis in self.token_axes:
            tokens = range(length) if self.counts_from_start else range(-length, 0)
            data = data.take(tokens, axes.index(axis))
            data = np.pad(data, [(0, len(point.following) * (a == axis)) for a in axes])
        data = data.transpose([axes.index(axis) for axis in point.sizes if axis in axes])
        return data.reshape([n if axis in axes else 1 for axis, n in point.sizes.items()])


@dataclass(frozen=True)
class Mask(Array):
    """Random flags along named axes."""

    fitted_to: tuple = ()  # prompts' lengths. It then flags no token that one of them lacks.
    from_recording: bool = False  # whether the package is given it as computed from a recording

    @property
    def counts_from_start(self):
        return "prompt" not in self.sizes and not self.from_recording

    @functools.cached_property
    def data(self):
        flags = np.random.default_rng(self.seed).random(tuple(self.sizes.values())) < 0.6
        for axis in self.token_axes if self.fitted_to else ():
            flags &= ~self.lacking(axis, self.fitted_to)
        return flags

    def lacking(self, axis, lengths):
        """Flags of its own shape: the entries whose token a prompt lacks."""
        index = dict(zip(self.sizes, np.indices(self.sizes.values()), strict=True))
        if self.counts_from_start:
            return index[axis] >= min(lengths)
        return index[axis] < self.sizes[axis] - np.array(lengths)[index["prompt"]]

    def check(self, lengths):
        for axis in () if self.from_recording else self.token_axes:
            if not (self.data & self.lacking(axis, lengths)).any():
                continue
            if self.counts_from_start:
                raise Refused("a mask flags a token that a prompt lacks")
            first_axes = [list(self.sizes).index(name) for name in ("prompt", axis)]
            rows = np.moveaxis(self.data, first_axes, [0, 1])
            if any((row[:n] != row[-n:]).any() for row, n in zip(rows, lengths, strict=True)):
                raise Refused("a mask flags padding, and may have been meant to count from 0")


class Selection:
    def names_generated(self, site):
        asking = (at for at, negated in self.leaves() if at.site == site and not negated)
        return any("generated" in at.listed("position") for at in asking)

    def check(self, lengths):
        """Raises `Refused` if one of its masks does not fit prompts of these lengths."""
        for at, _ in self.leaves():
            if at.flags is not None:
                at.flags.check(lengths)

    def check_layers(self, spec):
        """Raises `Refused` if it asks a layer for what that layer lacks."""
        for at, _ in self.leaves():
            at.check_own_layers(spec)

    def mask(self, point):
        return np.any([point.everywhere(False), *self.entries(point).values()], 0)

    def entries(self, point):
        """{how a token is named: the entries that are selected so}"""
        return self.inside(point) if point.site in self.sites else {}

    def others(self, point):
        """Likewise for the entries that it leaves out."""
        return self.outside(point) if point.site in self.sites else {None: point.everywhere(True)}


@dataclass(frozen=True)
class At(Selection):
    site: str
    given: dict = field(default_factory=dict)  # axis: an index, or a list of them
    flags: Mask | None = None

    @property
    def sites(self):
        return {self.site}

    def listed(self, axis):
        given = self.given.get(axis, [])
        return given if isinstance(given, list) else [given]

    def leaves(self, negated=False):
        return [(self, negated)]

    @property
    def axes(self):
        """The axes that it narrows."""
        return {*self.given, *(self.flags.sizes if self.flags else ())}

    @property
    def names_layers(self):
        """Whether all that it holds of attention's weights lies in layers that it names."""
        return "layer" in self.axes or self.site not in KEYED_SITES

    def layers(self, spec):
        return [layer % spec.layers for layer in self.listed("layer")]

    def check_own_layers(self, spec):
        having = layers_of(spec, self.site, within_token(self.axes))
        layers = self.layers(spec) or having
        if not {*layers} <= {*having}:
            raise Refused("a layer that lacks the site or an axis")
        for axis in {*UNITS} & set(self.given):
            if max(self.listed(axis)) >= widest(spec, self.site, layers)[axis]:
                raise Refused("an index that none of the layers has")
            if min(self.listed(axis)) < 0 and differs(spec, self.site, layers, axis):
                raise Refused("counting from the ends of axes that differ")

    def inside(self, point):
        if not {*within_token(self.axes)} <= {*point.sizes}:
            return {}
        mask = point.everywhere(True)
        if "layer" in self.given and point.layer not in self.layers(point.spec):
            return {}
        for axis in {*UNITS} & set(self.given):
            mask &= point.only(axis, self.listed(axis))
        if keys := [point.tokens(point.prompt.own(key)) for key in self.listed("key_position")]:
            mask &= point.only("key_position", [index for key in keys for index in key])
        if self.flags is not None:
            mask &= self.flags.at(point)
        if "position" not in self.given:
            return {None: mask}
        own = map(point.prompt.own, self.listed("position"))
        return {how: mask & point.only("position", point.tokens(how)) for how in own}

    def outside(self, point):
        return {None: ~self.mask(point)}


@dataclass(frozen=True)
class Not(Selection):
    part: Selection

    @property
    def sites(self):
        return self.part.sites

    @property
    def names_layers(self):
        return not self.sites & KEYED_SITES

    def leaves(self, negated=False):
        return self.part.leaves(not negated)

    def inside(self, point):
        return self.part.others(point)

    def outside(self, point):
        return self.part.entries(point)


@dataclass(frozen=True)
class Pair(Selection):
    a: Selection
    b: Selection

    def leaves(self, negated=False):
        return self.a.leaves(negated) + self.b.leaves(negated)


class Or(Pair):
    @property
    def sites(self):
        return self.a.sites | self.b.sites

    @property
    def names_layers(self):
        return self.a.names_layers and self.b.names_layers

    def inside(self, point):
        return either(self.a.entries(point), self.b.entries(point))

    def outside(self, point):
        return both(self.a.others(point), self.b.others(point))


class And(Pair):
    @property
    def sites(self):
        return self.a.sites & self.b.sites

    @property
    def names_layers(self):
        return self.a.names_layers or self.b.names_layers

    def inside(self, point):
        return both(self.a.entries(point), self.b.entries(point))

    def outside(self, point):
        return either(self.a.others(point), self.b.others(point))


class PromptOnly(And):
    """An `At` with position="prompt": all of it but the tokens that follow the prompt."""

    @classmethod
    def of(cls, at):
        return cls(at, Not(At(at.site, {"position": "generated"})))


def either(a, b):
    return {how: a.get(how, False) | b.get(how, False) for how in a | b}


def both(a, b):
    found = {}
    for one, first in a.items():
        for other, second in b.items():
            ways = {one, other} - {None} or {None}
            found = either(found, dict.fromkeys(ways, first & second))
    return found


@dataclass(frozen=True)
class Cell(Selection):
    """A selection narrowed to one index of some axes, as a sweep does it."""

    where: Selection
    index: dict
    listed: bool = False  # whether the position is one of those that all of `where` lists

    @property
    def sites(self):
        return self.where.sites

    def leaves(self):
        key = self.index.get("key_position")
        own = [At(site, {"key_position": key}) for site in self.sites if isinstance(key, int)]
        return self.where.leaves() + [(at, False) for at in own]

    def lacking(self, prompt):
        tokens = (self.index[a] for a in TOKEN_AXES if a in self.index)
        return any(prompt.index(prompt.own(token)) is None for token in tokens)

    def inside(self, point):
        if self.lacking(point.prompt):
            return {}
        found, mask = self.where.entries(point), point.everywhere(True)
        mask &= self.index.get("layer", point.layer) == point.layer
        for axis in {*UNITS} & set(self.index):
            mask &= point.only(axis, [self.index[axis]])
        if "key_position" in self.index:
            key = point.prompt.own(self.index["key_position"])
            mask &= point.only("key_position", [point.prompt.index(key)])
        if "position" in self.index:
            how = point.prompt.own(self.index["position"])
            mask &= point.only("position", [point.prompt.index(how)])
            if self.listed:
                found = {how.name if isinstance(how, InSpan) else how: self.where.mask(point)}
            elif None in found and isinstance(how, int) and how >= 0:
                unstated = found.pop(None)
                found = either(found, {how: unstated})
        return {how: entries & mask for how, entries in found.items()}
