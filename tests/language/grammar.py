"""Random selections, edits and metrics from the whole language, as the plain reference's values.

To add a feature, give its meaning in plain_selections.py or plain_edits.py, its spelling in
spelling.py, and draw it here. Each function draws from a `random.Random`. Shapes come from a few,
since compiling is most of the cost.
"""

import functools
from dataclasses import dataclass

import plain_edits as ref
import plain_selections as sel
from language import spelling

VOCAB = 101
EQUAL_LENGTHS = (5, 5, 5)
UNEQUAL_LENGTHS = [(5, 3, 4), (2, 5, 5)]
SOURCE_LENGTHS = [(5,), (5, 5, 5), (4, 5, 3), (6, 3, 4)]  # besides the prompts' own
REFERENCE_LENGTHS = [(5, 5, 5), (6, 3, 4), (4, 4, 4)]
# Answers of several tokens, alone or with their rivals. Both take four columns.
ANSWER_LENGTHS, PAIRED_LENGTHS = [(5, 1, 2)] * 2, [(3, 1, 2), (2, 3, 1)]
NAMES = ("subject", "verb")
SPAN = "phrase"
ANSWER_METRICS = ("logit_diff", "log_prob", "indirect_effect", "accuracy", "normalized_logit")
METRICS = (*ANSWER_METRICS, "kl", "loss", "next_token", "function")
# The package must treat these as it treats the prompts themselves, refusals included.
WHOLE_FORMS = ("prompts", "recording", "reordered recording")
# These hold less, so it may refuse them. "own" is a recording of the edit's own selection.
PARTIAL_FORMS = ("own", "own times 1", "recording times 1")
MEAN_FORMS = ("mean recording", "own mean")


def often(rng, share):
    return rng.random() < share


def seed(rng):
    return rng.randrange(1000)


def tokens(rng, count):
    return rng.choices(range(VOCAB), k=count)


@dataclass(frozen=True)
class World:
    """A model and its prompts."""

    family: str
    dictionaries: str | None  # a key of spelling.DICTIONARIES
    dtype: str
    prompts: list

    @property
    def model(self):
        return spelling.model(self.family, self.dictionaries, self.dtype)

    @property
    def spec(self):
        return spelling.spec(self.family, self.dictionaries)

    @property
    def lengths(self):
        return tuple(map(len, self.prompts))

    @property
    def feature_sites(self):
        return sorted({each.name for each in self.spec.dictionaries})

    def sizes(self, site, layers=None):
        """Each axis of a site, with the padding, at its largest in some layers or in all."""
        width, layers = max(self.lengths), layers or sel.layers_of(self.spec, site)
        sizes = {"layer": self.spec.layers} if layers != [None] else {}
        sizes |= {"prompt": len(self.prompts), "position": width}
        return sizes | {a: n or width for a, n in sel.widest(self.spec, site, layers).items()}

    def layers(self, where, site):
        """The layers in which a selection has an entry of a site."""
        points = (point for point in self.points(where, True) if point.site == site)
        return list(dict.fromkeys(point.layer for point in points if where.mask(point).any()))

    def spanned_sizes(self, where, site):
        """A site's sizes in a selection's layers. One that every part lists counts, if empty."""
        if not sel.is_irregular(self.spec, site):
            return self.sizes(site)
        lists = [[] if no else at.layers(self.spec) for at, no in where.leaves() if at.site == site]
        agree = all(listed == lists[0] for listed in lists)
        return self.sizes(site, lists[0] if agree and lists[0] else self.layers(where, site))

    def common_sizes(self, where):
        """The axes that all of a selection's sites have, at one size."""
        first, *rest = (self.spanned_sizes(where, site) for site in sorted(where.sites))
        return {a: n for a, n in first.items() if all(other.get(a) == n for other in rest)}

    def uneven_axes(self, where):
        """The axes along which the selected layers differ."""
        sites = (site for site in where.sites if sel.is_irregular(self.spec, site))
        layers = {site: self.layers(where, site) for site in sites}
        return {
            axis
            for site in layers
            for axis in self.sizes(site)
            if sel.differs(self.spec, site, layers[site], axis)
        }

    def check_edit(self, edit):
        """Raises `Refused` if the layers' differences leave an edit without a meaning."""
        where = edit.where
        where.check_layers(self.spec)
        is_partial = sel.is_irregular(self.spec, "pattern")
        if is_partial and has_keys(where) and not where.names_layers:
            raise sel.Refused("a knockout that delta layers would not obey")
        for field in ("value", "weight", "subspace", "directions"):
            axes = getattr(getattr(edit, field, None), "sizes", {})
            if axes and "layer" not in axes and self.uneven_axes(where) & set(axes):
                raise sel.Refused("one array for layers that differ")

    def expanded(self, position):
        """A span as each of its tokens, in a list."""
        if position != SPAN:
            return [position]
        longest = max(len(prompt.spans[SPAN]) for prompt in self.prompts)
        return [sel.InSpan(SPAN, offset) for offset in range(-longest, 0)]

    def points(self, where, is_followed=False):
        for prompt in self.prompts:
            for site in sorted(where.sites):
                for layer in sel.layers_of(self.spec, site):
                    yield sel.Point(self.spec, site, layer, prompt, (0,) * is_followed)

    def touched(self, where, is_followed=False):
        """The sites at which a selection has an entry."""
        return {point.site for point in self.points(where, is_followed) if where.mask(point).any()}


@dataclass(frozen=True)
class Metric:
    name: str
    answers: list
    others: list

    @property
    def is_teacher_forced(self):
        return self.name in ANSWER_METRICS and max(map(len, self.answers)) > 1


def metric(rng, name, several_tokens):
    lengths = PAIRED_LENGTHS if name in ("logit_diff", "indirect_effect") else ANSWER_LENGTHS
    lengths = lengths if several_tokens else [(1, 1, 1)] * 2
    return Metric(name, *([tokens(rng, n) for n in each] for each in lengths))


def prompt_list(rng, lengths, like=None, names=NAMES):
    """Prompts that begin alike, or as those in `like` do, so that sweeps find work to skip."""
    start, shared, has_ragged_spans = tokens(rng, 3), rng.randrange(4), often(rng, 0.4)
    prompts = []
    for row, length in enumerate(lengths):
        ids = tokens(rng, length)
        common = (start if like is None else list(like[row].tokens))[: min(shared, length)]
        ids[: len(common)] = common
        if like is not None and often(rng, 0.3):
            ids[-1] = like[row].tokens[-1]
        places = {name: rng.randrange(length) for name in names}
        count = rng.randint(1, 3) if has_ragged_spans else 2
        if like is not None and often(rng, 0.9):
            count = len(like[row].spans[SPAN])
        first = rng.randint(0, length - min(count, length))
        span = range(first, min(first + count, length))
        if like is not None and length == len(like[row]) and often(rng, 0.5):
            span = like[row].spans[SPAN]
        prompts.append(sel.Prompt(tuple(ids), places, row, {SPAN: span} if names == NAMES else {}))
    return prompts


def other_prompts(rng, world, other_lengths):
    lengths = rng.choice(other_lengths) if often(rng, 0.4) else world.lengths
    return prompt_list(rng, lengths, world.prompts, NAMES[:1] if often(rng, 0.2) else NAMES)


def some_axes(rng, sizes):
    axes = rng.sample(list(sizes), rng.randint(1, min(len(sizes), 3)))
    return {axis: sizes[axis] for axis in axes}


def mask(rng, world, site, axes, layers):
    """One in ten may flag tokens that a prompt lacks, and one in ten comes from a recording."""
    sizes, whole = world.sizes(site, layers), world.sizes(site)
    sizes = {axis: sizes[axis] for axis in axes}
    from_recording = often(rng, 0.1) and all(whole[axis] == sizes[axis] for axis in axes)
    if "layer" in axes and (from_recording or often(rng, 0.5)):
        sizes["layer"] = len(sel.layers_of(world.spec, site))  # just those that have the site
    if from_recording:
        return sel.Mask(sizes, seed(rng), from_recording=True)
    return sel.Mask(sizes, seed(rng), fitted_to=() if often(rng, 0.1) else world.lengths)


def one_or_several(rng, draw):
    return draw() if often(rng, 0.5) else [draw() for _ in range(rng.randint(1, 3))]


def position(rng, world):
    shortest = min(world.lengths)
    for_each_prompt = tuple(rng.randrange(-length, length) for length in world.lengths)
    counted = [rng.randrange(-shortest, 0), rng.randrange(shortest)]
    return rng.choice([*counted, *counted, *NAMES, SPAN, SPAN, "generated", for_each_prompt])


def box(rng, world, site):
    """A few name a layer that lacks the site, or count from the ends of axes that differ."""
    spec, sizes, given, masked = world.spec, world.sizes(site), {}, []
    units = [axis for axis in sel.UNITS if axis in sizes and often(rng, 0.5)]
    if often(rng, 0.2):
        masked = list(dict.fromkeys([*some_axes(rng, sizes), *["position"] * often(rng, 0.3)]))
    layers = sel.layers_of(spec, site, sel.within_token(units + masked))
    needs_layer = site in sel.KEYED_SITES and len(layers) < spec.layers
    if "layer" in sizes and often(rng, 0.9 if needs_layer else 0.5):
        among = range(spec.layers) if often(rng, 0.05) else layers
        given["layer"] = one_or_several(
            rng, lambda: rng.choice(among) - spec.layers * often(rng, 0.5)
        )
        layers = [i for i in sel.At(site, given).layers(spec) if i in layers] or layers
    for axis in units:
        size = world.sizes(site, layers)[axis]
        least = 0 if sel.differs(spec, site, layers, axis) and often(rng, 0.9) else -size
        given[axis] = one_or_several(rng, functools.partial(rng.randrange, least, size))
    for axis in sel.TOKEN_AXES:
        if axis in sizes and often(rng, 0.5):
            given[axis] = one_or_several(rng, lambda: position(rng, world))
    at = sel.At(site, given, mask(rng, world, site, masked, layers) if masked else None)
    return sel.PromptOnly.of(at) if "position" not in given and often(rng, 0.15) else at


def combination(rng, world, sites, depth=2):
    form = rng.choice(["at", "at", "at", "or", "and", "not"]) if depth else "at"
    if form == "at":
        return box(rng, world, rng.choice(sites))
    a = combination(rng, world, sites, depth - 1)
    if form == "not":
        return sel.Not(a)
    if form == "or":
        return sel.Or(a, combination(rng, world, sites, depth - 1))
    both = sel.And(a, combination(rng, world, sorted(a.sites), depth - 1))
    return both if both.sites else a


def is_in_layers(world, where):
    try:
        where.check_layers(world.spec)
    except sel.Refused:
        return False
    return True


def selection(rng, world, site, other_sites=(), may_miss=False):
    """At `site`, and maybe at another. It selects a prompt's token, or names generated ones.

    With `may_miss`, it may instead ask a layer for what that layer lacks.
    """
    sites = [site, rng.choice(other_sites)] if other_sites and often(rng, 0.3) else [site]
    while True:
        where = combination(rng, world, sites)
        if not is_in_layers(world, where):
            if site in where.sites and may_miss:
                return where
            continue
        names_generated = all(map(where.names_generated, where.sites))
        if site in where.sites and world.touched(where, names_generated) == where.sites:
            return where


def directions(rng, world, where):
    """Vectors along the sites' last axis, or None if they have none in common."""
    lasts = {list(world.spanned_sizes(where, site).items())[-1] for site in where.sites}
    (axis, size), *others = lasts
    if others or axis == "key_position" or (axis in world.uneven_axes(where) and often(rng, 0.9)):
        return None
    several = {"direction": 2} if often(rng, 0.5) else {}
    return sel.Array(several | {axis: size}, seed(rng))


def operand(rng, world, where):
    if often(rng, 0.5):
        return rng.choice([0.5, -1.5])
    sizes = world.common_sizes(where)
    sizes.pop("key_position", None)
    # An axis that the selection lists in full, and out of order, could be read in two ways.
    lists = [(axis, at.listed(axis)) for at, _ in where.leaves() for axis in at.given]
    listed = {a for a, given in lists if sum(len(world.expanded(i)) for i in given) == sizes.get(a)}
    axes = some_axes(rng, {axis: size for axis, size in sizes.items() if axis not in listed})
    if "position" in axes and often(rng, 0.7):
        axes["prompt"] = sizes["prompt"]
    if world.uneven_axes(where) & set(axes) and "layer" in {*sizes} - listed and often(rng, 0.9):
        axes["layer"] = sizes["layer"]
    return sel.Array(axes, seed(rng))


def has_keys(where):
    return bool(where.sites & sel.KEYED_SITES)


def patch(rng, world, where):
    sources = other_prompts(rng, world, SOURCE_LENGTHS)
    form = rng.choice(WHOLE_FORMS + PARTIAL_FORMS) if often(rng, 0.5) else "prompts"
    subspace = directions(rng, world, where) if often(rng, 0.2) else None
    weight = operand(rng, world, where) if often(rng, 0.3) else None
    return ref.Patch(where, sources, form, subspace, weight)


def mean(rng, world, where):
    references = other_prompts(rng, world, REFERENCE_LENGTHS)
    form = rng.choice(WHOLE_FORMS + PARTIAL_FORMS + MEAN_FORMS) if often(rng, 0.5) else "prompts"
    return ref.Mean(where, references, form, lengths=world.lengths)


def last_token(rng, world, where):
    if has_keys(where):
        return ref.Set(where, 0.5)
    return ref.LastToken(where, other_prompts(rng, world, SOURCE_LENGTHS), often(rng, 0.5))


def misplaced(rng, world, where):
    """It draws a selection of its own, at one of the sites of `where`."""
    site, averaged = min(where.sites), often(rng, 0.5)
    sizes = world.sizes(site)
    twins = [s for s in sel.sites_of(world.spec) if s != site and world.sizes(s) == sizes]
    if twins and often(rng, 0.4):
        return ref.Misplaced(sel.At(site), sel.At(rng.choice(twins)), averaged)
    axis = rng.choice(
        [axis for axis in ("layer", "position", *sel.UNITS) if sizes.get(axis, 0) > 1]
    )
    return ref.Misplaced(sel.At(site, {axis: [0]}), sel.At(site, {axis: [1]}), averaged)


def noise(rng, world, where):
    std = operand(rng, world, where)
    return ref.Noise(where, std if isinstance(std, sel.Array) else abs(std), seed(rng))


def project_out(rng, world, where):
    vectors = directions(rng, world, where)
    return ref.Zero(where) if vectors is None else ref.ProjectOut(where, vectors)


def apply(rng, world, where):
    # Along keys, a function sees the padding and the other answer's tokens too.
    return ref.Apply(where, "tanh" if has_keys(where) else rng.choice(list(ref.FUNCTIONS)))


EDITS = {
    "patch": patch,
    "mean": mean,
    "zero": lambda rng, world, where: ref.Zero(where),
    "add": lambda rng, world, where: ref.Add(where, operand(rng, world, where)),
    "scale": lambda rng, world, where: ref.Scale(where, operand(rng, world, where)),
    "set": lambda rng, world, where: ref.Set(where, operand(rng, world, where)),
    "last_token": last_token,
    "noise": noise,
    "project_out": project_out,
    "apply": apply,
}
KINDS = (*EDITS, "patch", "patch", "mean")  # each as often as it is to be drawn


def edit(rng, world, where, kinds=KINDS):
    return EDITS[rng.choice(kinds)](rng, world, where)


def over(rng, world, where):
    """Axes to sweep, of which one may be a list of selections to take as cells."""
    sizes, has_given = world.common_sizes(where), often(rng, 0.3)
    axes = [axis for axis in (*sel.TOKEN_AXES, "layer", *sel.UNITS) if axis in sizes]
    # A sweep has no cell for the generated tokens.
    if any(map(where.names_generated, where.sites)):
        axes.remove("position")
    if "key_position" in axes and any(
        "generated" in a.listed("key_position") for a, _ in where.leaves()
    ):
        axes.remove("key_position")
    count = rng.randint(0, 2) if has_given else rng.randint(1, 3)
    axes = rng.sample(axes, min(count, len(axes)))
    if axes and not has_given:
        return tuple(axes)
    cells = [combination(rng, world, sorted(where.sites), 1) for _ in range(rng.randint(1, 3))]
    cells = [cell for cell in cells if is_in_layers(world, cell)]
    cells = [cell for cell in cells if world.touched(sel.And(where, cell))]
    if "position" in axes:
        cells = [cell for cell in cells if not any(map(cell.names_generated, cell.sites))]
        if states_positions(where):  # it takes one list of positions
            cells = [cell for cell in cells if not states_positions(cell)]
    axes.insert(rng.randint(0, len(axes)), cells or [sel.At(min(where.sites))])
    return tuple(axes)


def states_positions(where):
    return any("position" in at.given and not negated for at, negated in where.leaves())
