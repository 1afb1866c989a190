"""Relevance rules, against finite differences of a NumPy model with the rules' constants held."""

import numpy as np
import pytest
import tiny
import xarray as xr
from plain import ACTIVATIONS, Plain, linear
from plain_edges import METRIC, OTHERS, TOKENS, every_edge, logit_diff, run_edges

import jaxinterp as ji
from jaxinterp.circuits import attribute_edges


class Held(Plain):
    """`slope` runs it once to note the constants, and then uses them again in the same order."""

    noted = replayed = None

    def slope(self, run):
        self.noted, ends = [], []
        run(0)
        for size in (1e-6, -1e-6):
            self.replayed = iter(self.noted)
            ends.append(run(size))
        self.noted = self.replayed = None
        return (ends[0] - ends[1]) / 2e-6

    def constant(self, value):
        if self.replayed is not None:
            return next(self.replayed)
        if self.noted is not None:
            self.noted.append(value)
        return value

    def norm(self, w, name, x):
        centred = x - x.mean(-1, keepdims=True) if self.spec.norm == "layer" else x
        size = np.sqrt((centred**2).mean(-1, keepdims=True) + self.spec.norm_eps)
        bias = w.get(name + "_bias", 0)
        return (super().norm(w, name, x) - bias) * size / self.constant(size) + bias

    def block(self, layer, x, hook):
        seen = {}

        def with_rules(site, value):
            if site == "mlp_post":
                near = np.where(seen["mlp_pre"] == 0, 1e-12, seen["mlp_pre"])
                ratio = ACTIVATIONS[self.spec.activation](near) / near
                value = seen["mlp_pre"] * self.constant(ratio)
                if self.spec.gated:
                    up = linear(self.blocks[layer], "up", seen["mlp_in"])
                    value = (value * self.constant(up) + self.constant(value) * up) / 2
            seen[site] = hook(site, value)
            return seen[site]

        return super().block(layer, x, with_rules)


SITES = ("resid_pre", "mlp_pre")
EDIT = ji.patch(ji.at(SITES[0]) | ji.at(SITES[1]), source=OTHERS)
# It puts exact zeros into the activation, where f(x) / x has only a limit.
BACKGROUND = ji.zero(ji.at("mlp_pre", layer=1, neuron=range(8)))


def estimate(model, **options):
    return ji.attribute(
        model, TOKENS, EDIT, over="layer", metric=METRIC, background=BACKGROUND, **options
    )


def plain_effect(plain, edited, row):
    source, changes = plain.cache(OTHERS[row]), {}

    def run(size):
        def hook(site, layer, value):
            if (site, layer) == ("mlp_pre", 1):
                value = value * (np.arange(value.shape[1]) >= 8)
            if site not in SITES or layer != edited:
                return value
            return value + size * changes.setdefault(site, source[site, layer] - value)

        return logit_diff(row, plain.logits(TOKENS[row], hook))

    return plain.slope(run)


# Between them: both norms, plain and gated MLPs, norms before and after, and both of q and k.
@pytest.mark.parametrize(
    ("family", "dtype"), [("gpt_neox", "float32"), ("olmo2", "float32"), ("gemma3_text", "mixed")]
)
def test_estimates_follow_the_rules(family, dtype):
    model = ji.load(tiny.folder(family), dtype=dtype)
    plain, found = Held(model), estimate(model, rule="relevance")
    expected = [[plain_effect(plain, layer, row) for row in range(3)] for layer in range(3)]
    np.testing.assert_allclose(found - found.baseline, expected, atol=2e-4, rtol=2e-4)
    assert np.abs(expected).max() > 0.1 and found.attrs["rule"] == "relevance"


def test_edge_scores_follow_the_rules_and_a_store_tells_the_rules_apart(tmp_path):
    model, rng, slopes = tiny.load("gemma2"), np.random.default_rng(0), []
    options = {"source": OTHERS, "metric": METRIC, "steps": 2, "store": tmp_path / "edges"}
    found = attribute_edges(model, TOKENS, **options, rule="relevance").to_series().dropna()
    plain, weights = Held(model), {edge: rng.normal() for edge in every_edge(model.spec)}
    for row, share in np.ndindex(3, 2):
        base, other = (run_edges(plain, tokens[row])[1] for tokens in (TOKENS, OTHERS))
        embedding = other["embed"] + share / 2 * (base["embed"] - other["embed"])

        def run(size, row=row, base=base, other=other, embedding=embedding):
            def carry(sender, receiver, value):
                return value + size * weights[sender, receiver] * (other[sender] - base[sender])

            return logit_diff(row, run_edges(plain, TOKENS[row], carry, embedding)[0])

        slopes.append(plain.slope(run))
    total = sum(weight * found[edge] for edge, weight in weights.items())
    scale = float(np.linalg.norm(found))
    assert scale > 0.01 and total == pytest.approx(np.mean(slopes), abs=1e-4 * scale)
    with pytest.raises(ji.InputError, match="edge attribution by relevance"):
        attribute_edges(model, TOKENS, **options)


def test_a_store_keeps_its_rule_and_exact_cells_say_how_well_they_agreed(tmp_path):
    model, store = tiny.load("gpt_neox"), tmp_path / "cells"
    first = estimate(model, rule="relevance", store=store)
    with pytest.raises(ji.InputError, match="attribution by relevance"):
        estimate(model, store=store)
    xr.testing.assert_identical(estimate(model, rule="relevance", store=store), first)
    assert "exact_error" not in first.attrs

    checked = estimate(model, rule="relevance", store=store, exact=3)
    guess, exact = ((each - each.baseline).mean("prompt") for each in (first, checked))
    is_top = abs(exact) >= checked.attrs["threshold"] - 1e-6
    guess, exact = guess.where(is_top), exact.where(is_top)
    error = np.sqrt(((guess - exact) ** 2).sum() / (exact**2).sum())
    assert checked.attrs["exact_error"] == pytest.approx(float(error), abs=1e-5) and error > 0.01
    correlation = float(xr.corr(guess, exact))
    assert checked.attrs["exact_correlation"] == pytest.approx(correlation, abs=1e-5)
    two = estimate(model, rule="relevance", store=store, exact=2)
    assert np.isnan(two.attrs["exact_correlation"]) and two.attrs["exact_error"] > 0


def test_an_unknown_rule_is_refused():
    model = tiny.load("gpt_neox")
    with pytest.raises(ji.InputError, match="Did you mean 'relevance'"):
        estimate(model, rule="relevence")
    with pytest.raises(ji.InputError, match=r"Unknown rule None.*gradient, relevance"):
        attribute_edges(model, TOKENS, source=OTHERS, metric=METRIC, rule=None)


def test_exact_cells_are_ranked_and_judged_over_the_prompts_that_have_them():
    model, prompts = ji.load("embedded"), ["12+34=", "50+27=", "8+61=", "1+2+3="]
    edit = ji.scale(ji.at("resid_pre", layer=1), 0.5)
    options = {"over": "position", "metric": ji.metrics.log_prob(["46", "77", "69", "6"])}
    estimate = ji.attribute(model, prompts, edit, **options)
    checked = ji.attribute(model, prompts, edit, **options, exact=3)
    estimated, exact = ((x - x.baseline).mean("prompt").values for x in (estimate, checked))
    top = np.sort(np.argsort(-abs(exact))[:3])
    assert estimate.isel(position=top).isnull().any()
    assert checked["exact"][top].all()
    assert checked.attrs["threshold"] == pytest.approx(abs(exact[top]).min(), abs=1e-5)
    expected = np.corrcoef(estimated[top], exact[top])[0, 1]
    assert checked.attrs["exact_correlation"] == pytest.approx(expected, abs=1e-4)
