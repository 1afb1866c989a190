"""The plain reference's values, written as a user of the package would write them."""

import collections
import dataclasses
import functools
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import plain_edits as ref
import plain_selections as sel
import tiny
from penzai import pz

import jaxinterp as ji
from jaxinterp.loading.families import make_spec

FUNCTIONS = {
    "tanh": pz.nx.nmap(jax.jit(jnp.tanh)),
    "with_last": lambda x: 0.5 * x + x[{"position": -1}],
    "with_sum": lambda x: x + 0.3 * x.untag("position").sum(),
}

FEATURES = 40  # in each dictionary
Coding = collections.namedtuple("Coding", "name reads writes size")
# None has a k or a threshold, where rounding could make a feature jump.
DICTIONARIES = {
    "stream": {"features": {"site": "resid_post", "subtract_bias": True}},
    "input": {"features": {"site": "resid_pre", "centre": True}},
    "z": {"features": {"site": "z"}, "more": {"site": "mlp_post"}},
    "transcoder": {
        "features": {"site": "mlp_in", "writes": "mlp_out"},
        "more": {"site": "mlp_out"},
    },
    "block": {"features": {"site": "resid_pre", "writes": "resid_post"}},
}


def codings(spec, dictionaries):
    """One kind of `DICTIONARIES`. Experts have no single row of neurons for one to read."""
    moved = {"mlp_post": "mlp_out"} if "expert_out" in sel.sites_of(spec) else {}
    return {
        name: options | {"site": moved.get(options["site"], options["site"])}
        for name, options in DICTIONARIES.get(dictionaries, {}).items()
    }


@functools.cache
def model(family, dictionaries, dtype):
    """A family's tiny model, with one kind of `DICTIONARIES` in every layer, or with none."""
    loaded = tiny.load(family) if dtype == "float32" else ji.load(tiny.folder(family), dtype=dtype)
    bare = loaded.spec
    for name, options in codings(bare, dictionaries).items():
        for layer in range(bare.layers):
            heads, head_dim = sel.sites_at(bare, layer)["z"].values()
            alike = types.SimpleNamespace(
                spec=dataclasses.replace(bare, heads=heads, head_dim=head_dim)
            )
            dictionary = tiny.dictionary(alike, layer=layer, size=FEATURES, **options)
            loaded = loaded.attach(dictionary, name)
    return loaded


@functools.cache
def spec(family, dictionaries):
    """What the reference reads of that model's spec, with no model loaded."""
    plain = make_spec(json.loads((tiny.folder(family) / "config.json").read_text()))
    attached = [
        Coding(name, options["site"], options.get("writes", options["site"]), FEATURES)
        for name, options in codings(plain, dictionaries).items()
    ]
    return dataclasses.replace(plain, dictionaries=tuple(attached))


def prompts(given):
    names = {name: [prompt.names[name] for prompt in given] for name in given[0].names}
    spans = {name: [prompt.spans[name] for prompt in given] for name in given[0].spans}
    return ji.Prompts([list(prompt.tokens) for prompt in given], positions=names, spans=spans)


def array(given):
    return ji.named(given.data, *given.sizes) if isinstance(given, sel.Array) else given


def position(given):
    if isinstance(given, list):
        return [position(item) for item in given]
    return ji.named(np.array(given), "prompt") if isinstance(given, tuple) else given


def mask(world, site, given):
    if given is None or not given.from_recording:
        return array(given)
    recording = world.model.record(prompts(world.prompts), ji.at(site))
    first = {axis: 0 for axis in recording.named_shape if axis not in given.sizes}
    return 0 * recording[first] + array(given) > 0.5


def selection(world, given, **more):
    match given:
        case sel.At(site, indices, flags):
            indices = {a: position(i) if "position" in a else i for a, i in indices.items()}
            return ji.at(site, **indices, **more, mask=mask(world, site, flags))
        case sel.PromptOnly(at, _):
            return selection(world, at, position="prompt")
        case sel.Not(part):
            return ~selection(world, part)
        case sel.Or(a, b):
            return selection(world, a) | selection(world, b)
        case sel.And(a, b):
            return selection(world, a) & selection(world, b)


def edit(world, given):
    where = selection(world, given.where)
    match given:
        case ref.Zero():
            return ji.zero(where)
        case ref.Add():
            return ji.add(where, array(given.value))
        case ref.Scale():
            return ji.scale(where, array(given.value))
        case ref.Set():
            return ji.patch(where, array(given.value))
        case ref.Noise():
            return ji.noise(where, array(given.value), given.seed)
        case ref.ProjectOut():
            return ji.project_out(where, array(given.directions))
        case ref.Apply():
            return ji.apply(where, FUNCTIONS[given.name])
        case ref.LastToken():
            last = union(ji.at(site, position=-1) for site in sorted(given.where.sites))
            values = world.model.record(prompts(given.others), last)
            return (ji.mean if given.averaged else ji.patch)(where, values)
        case ref.Misplaced():
            values = world.model.record(prompts(world.prompts), selection(world, given.recorded))
            return (ji.mean if given.averaged else ji.patch)(where, values)
        case ref.Patch():
            options = {"subspace": array(given.subspace), "weight": array(given.weight)}
            return ji.patch(where, others(world, given), **options)
        case ref.Mean():
            return ji.mean(where, others(world, given))


def union(selections):
    return functools.reduce(lambda a, b: a | b, selections)


def others(world, given):
    """The source or reference prompts of an edit, in the form that it asks for."""
    model, texts, form = world.model, prompts(given.others), given.given_as
    if form == "prompts":
        return texts
    if form.startswith("own"):
        where = selection(world, given.where)
    else:
        where = union(whole_site(model, s, "reordered" in form) for s in sorted(given.where.sites))
    values = (model.record_mean if "mean" in form else model.record)(texts, where)
    if "times 1" not in form:
        return values
    return {site: 1 * v for site, v in values.items()} if isinstance(values, dict) else 1 * values


def whole_site(model, site, reordered):
    """To list an axis would leave out the layers that lack it, so such a one stays in order."""
    spec, layers = model.spec, sel.layers_of(model.spec, site)
    sizes = {a: n for a, n in sel.sites_of(spec)[site].items() if a in sel.UNITS}
    indices = {a: range(n) for a, n in sizes.items() if sel.layers_of(spec, site, [a]) == layers}
    indices |= {} if layers == [None] else {"layer": layers}
    return ji.at(site, **{axis: np.roll(each, 1) for axis, each in indices.items() if reordered})


def token_3_everywhere(logits):
    return logits[{"vocab": 3}].untag("position").sum()


def largest(logits):
    return logits.untag("vocab").max()


def metric(given):
    if given.name == "function":
        return token_3_everywhere
    if given.name == "next_token":
        return ji.metrics.next_token(largest)
    count = {"logit_diff": 2, "indirect_effect": 2, "kl": 0, "loss": 0}.get(given.name, 1)
    return getattr(ji.metrics, given.name)(*[given.answers, given.others][:count])
