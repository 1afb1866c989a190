"""Whole calls of a tool, each drawn from its number alone.

The numbers go round the families, tools, sites and metrics, so that a short run has them all, and
the rest is random. In one round a family keeps one model, whose compiled code its examples share.
"""

import random
from dataclasses import dataclass, field, replace
from functools import cached_property

import plain_edits as ref
import plain_selections as sel
import tiny
from language import cells, grammar, spelling

# One round. A short run takes the first two lines, which sweep every site.
TOOLS = (
    *["sweep"] * 28,
    *[*["attribute", "path_patch", "measure", "attribute", "run"] * 3, "path_patch"],
    *[*["measure", "run", "path_patch"] * 6, *["attribute", "measure"] * 2],
)
SHORT_RUN = 44
SENDERS = ("z", "mlp_post", "head_out", "attn_out", "mlp_out", "embed", "expert_out", "shared_out")
RECEIVERS = (
    *("q", "k", "v", "mlp_post", "final_norm"),
    *("decay", "write_strength", "router_logits", "expert_out", "shared_out"),
)
# "neurons" and "features" are swept one at a time, which has a fast path of its own. In a short
# run, each site falls to a family that has it.
SITES = (
    *("embed", "resid_pre", "q_unnormed", "attn_in", "q", "k", "k_unnormed", "v", "scores"),
    *("features", "pattern", "decay", "shared_out", "router_logits", "router_weights"),
    *("expert_out", "mlp_pre", "mlp_post", "mlp_out", "neurons", "resid_post", "final_norm"),
    *("z", "head_out", "attn_out", "mlp_in", "resid_mid", "write_strength"),
)
# These magnify a logit's error without bound, so sweeps in mixed precision do without them.
STEEP_METRICS = ("indirect_effect", "accuracy", "normalized_logit")
FLAT_METRICS = ("accuracy", "kl")  # they have no gradient


@dataclass(frozen=True)
class Example:
    tool: str
    world: grammar.World
    edits: list  # in order. In a sweep: one, or several of one selection along the axis "edit".
    metric: grammar.Metric | None = None
    over: tuple = ()  # a list in it is the selections of the axis "k"
    background: list = field(default_factory=list)
    to: sel.Selection | None = None
    through_mlps: bool = False
    # These change how it is computed, and no result.
    chunk: int | None = None
    memory: int | None = None
    shares_prefixes: bool = False
    compiles_less: bool = True  # by tiles of one shape, and by no estimate of the rounding noise

    @property
    def is_followed(self):
        return self.metric is not None and self.metric.is_teacher_forced

    @cached_property
    def cells(self):
        return cells.Cells(self.world, self.edits, self.over)

    @cached_property
    def refusals(self):
        """Each edit that the package must refuse, with a reason."""
        applied = [*self.background, *(self.cells.by_tokens() if self.over else self.edits)]
        refusals = []
        for edit in [*self.background, *self.edits]:
            try:
                self.world.check_edit(edit)
            except sel.Refused as reason:
                return [(edit, reason)]
        if self.to is not None and (reason := self.barred_path()):
            return [(None, sel.Refused(reason))]
        for edit in applied:
            for point in self.world.points(edit.where, self.is_followed):
                try:
                    edit.check(point, self.world.lengths)
                except sel.Refused as reason:
                    refusals.append((edit, reason))
        try:
            for where in [*self.cells.given, *[self.to] * (self.to is not None)]:
                where.check(self.world.lengths)
        except sel.Refused as reason:
            refusals.append((None, reason))
        return refusals

    def barred_path(self):
        spec, to = self.world.spec, self.to
        if {*self.world.layers(to, "mlp_post")} & {*sel.layers_of(spec, "expert_out")}:
            return "a path to an expert's neurons"
        if "expert_out" in to.sites and "mlp_post" in self.edits[0].where.sites:
            return "a path that the held neurons would block"
        return None


def sweep_of(family, edit, metric, over, several_tokens=False, lengths=(5, 3, 4)):
    """A chosen sweep, on drawn prompts. `edit` makes its edit from other prompts, as long."""
    rng = random.Random(0)
    prompts = grammar.prompt_list(rng, lengths)
    world, others = (
        grammar.World(family, None, "float32", prompts),
        grammar.prompt_list(rng, lengths),
    )
    return Example(
        "sweep", world, [edit(others)], grammar.metric(rng, metric, several_tokens), over
    )


def model_of(number, seed=0, families=tiny.FAMILIES):
    """An example's family, dictionaries and dtype. Half have dictionaries, and half are mixed."""
    round_ = number // len(TOOLS)
    family = (number + round_) % len(families)
    variant = (family + round_ + seed) % 4
    dictionaries = list(spelling.DICTIONARIES)[(family + seed) % len(spelling.DICTIONARIES)]
    dtype = "mixed" if variant in (1, 2) else "float32"
    return families[family], dictionaries if variant in (1, 3) else None, dtype


def example(number, seed=0, families=tiny.FAMILIES, attempt=0):
    """Of the examples that must be refused, most are drawn again, since they compare no value.

    Each further `attempt` gives another call of the same tool on the same model.
    """
    rng, tool = random.Random(f"{seed} {number}" + " again" * attempt), TOOLS[number % len(TOOLS)]
    turn = seed + number + number // len(TOOLS) * 3 + attempt
    model = _, dictionaries, dtype = model_of(number, seed, families)
    # Faults hide where features meet, so a model with two of them mostly gets all the others.
    is_crowded = dictionaries is not None and dtype == "mixed" and grammar.often(rng, 0.7)
    may_be_refused = (number >= SHORT_RUN or tool != "sweep") and grammar.often(rng, 0.3)
    # Few families have delta layers or experts, so theirs come up more often than in turn.
    favours_own = (number >= SHORT_RUN or tool != "sweep") and grammar.often(rng, 0.5)
    while True:
        drawn = draw(rng, tool, model, turn, is_crowded, favours_own)
        if may_be_refused or not drawn.refusals:
            return drawn


def draw(rng, tool, model, turn, is_crowded, favours_own):
    """`turn` chooses the site, the kind of edit and the metric."""
    dtype = model[-1]
    is_ragged = is_crowded or grammar.often(rng, 0.55)
    lengths = rng.choice(grammar.UNEQUAL_LENGTHS) if is_ragged else grammar.EQUAL_LENGTHS
    world = grammar.World(*model, grammar.prompt_list(rng, lengths))

    sites = [*sel.sites_of(world.spec), "scores", "pattern"]
    senders = [site for site in SENDERS if site in sites]
    kinds = ["patch" if (kind, tool) == ("apply", "path_patch") else kind for kind in grammar.KINDS]
    rota = senders if tool == "path_patch" else SITES
    own = [site for site in rota if is_unusual(world.spec, site)] if favours_own else []
    site, unit = site_of(rng, world, own or rota, turn)
    other_sites = () if unit else senders if tool == "path_patch" else sites
    where = grammar.selection(rng, world, site, other_sites)
    while is_crowded and not has_mask(where):
        where = grammar.selection(rng, world, site, other_sites)
    edits = [grammar.EDITS[kinds[turn % len(kinds)]](rng, world, where)]

    more_sites = further_sites(rng, world, tool, where, is_crowded)
    more = [grammar.edit(rng, world, in_few_layers(rng, world, s), kinds) for s in more_sites]

    drawn = Example(tool, world, edits, shares_prefixes=grammar.often(rng, 0.2))
    if tool != "run":
        names = metric_names(tool, dtype, grammar.ANSWER_METRICS if is_crowded else grammar.METRICS)
        several_tokens = is_crowded or grammar.often(rng, 0.7)
        drawn = replace(drawn, metric=grammar.metric(rng, names[turn % len(names)], several_tokens))
    if tool in ("run", "measure"):
        more += [grammar.misplaced(rng, world, where)] if grammar.often(rng, 0.1) else []
        if sel.is_irregular(world.spec, site) and grammar.often(rng, 0.3):
            more.append(ref.Zero(grammar.selection(rng, world, site, may_miss=True)))
        return replace(drawn, edits=rng.sample(edits + more, 1 + len(more)))
    return as_sweep(rng, replace(drawn, background=more), unit, kinds)


def as_sweep(rng, drawn, unit, kinds):
    world, where = drawn.world, drawn.edits[0].where
    over = grammar.over(rng, world, where)
    while unit and not (unit in over and "layer" in over):
        over = grammar.over(rng, world, where)
    second = [grammar.edit(rng, world, where, kinds)] if grammar.often(rng, 0.15) else []
    memory = rng.choice([40_000, 90_000]) if grammar.often(rng, 0.1) else None
    drawn = replace(drawn, edits=drawn.edits + second, over=over, memory=memory)
    drawn = replace(drawn, compiles_less=grammar.often(rng, 0.8))
    if drawn.tool == "path_patch":
        receivers = [site for site in RECEIVERS if site in sel.sites_of(world.spec)]
        to = grammar.selection(rng, world, rng.choice(receivers), receivers)
        return replace(drawn, to=to, through_mlps=grammar.often(rng, 0.5))
    return replace(drawn, chunk=rng.choice([1, 2, 5]) if grammar.often(rng, 0.2) else None)


def is_unusual(spec, site):
    """Whether a site has experts, or the layers differ in it."""
    sizes = sel.sites_of(spec).get(site, {})
    return "expert" in sizes or sel.is_irregular(spec, site) or (site == "shared_out" and sizes)


def site_of(rng, world, rota, turn):
    """The site whose turn it is, and the axis to sweep singly there, if any."""
    site = rota[turn % len(rota)]
    if site not in ("neurons", *sel.sites_of(world.spec)) or site == "features":
        site = "features" if world.dictionaries else "neurons"  # in place of one that it lacks
    if site == "features":
        return rng.choice(world.feature_sites), "feature"
    return ("mlp_post", "neuron") if site == "neurons" else (site, None)


def further_sites(rng, world, tool, where, is_crowded):
    """The sites of a sweep's background, or of the other edits of a single pass."""
    # Path patching holds its senders' sites fixed, and refuses an autoencoder's edit there.
    editable = [
        each
        for each in world.spec.dictionaries
        if tool != "path_patch" or each.reads != each.writes or each.writes not in SENDERS
    ]
    barred = set(world.feature_sites) - {each.name for each in editable}
    sites = [site for site in sel.sites_of(world.spec) if site not in barred]
    chosen = [rng.choice(sites)] if grammar.often(rng, 0.25) else []
    if editable and (is_crowded or grammar.often(rng, 0.5)):
        # A dictionary does nothing until its features are edited.
        each, is_edited = rng.choice(editable), where.sites & set(world.feature_sites)
        chosen = [rng.choice([each.name, each.reads, each.writes]) if is_edited else each.name]
    if tool in ("run", "measure") and grammar.often(rng, 0.4):
        chosen.append(min(where.sites))
    return chosen


def in_few_layers(rng, world, site):
    """A selection, which is mostly of one layer, since each kind of edited layer is compiled."""
    may_be_several = grammar.often(rng, 0.3)
    while True:
        where = grammar.selection(rng, world, site)
        if may_be_several or len(world.layers(where, site)) == 1:
            return where


def metric_names(tool, dtype, names):
    if tool == "attribute":
        return [name for name in names if name not in FLAT_METRICS]
    is_rough = dtype == "mixed" and tool != "measure"
    return [name for name in names if not (is_rough and name in STEEP_METRICS)]


def has_mask(where):
    return any(at.flags is not None for at, _ in where.leaves())
