"""Gradients through delta layers and experts, against finite differences of the NumPy model."""

import numpy as np
import pytest
import tiny
from circuits.test_relevance import Held
from plain import ACTIVATIONS, Plain
from plain_edges import METRIC, OTHERS, TOKENS, logit_diff

import jaxinterp as ji

HYBRID = "qwen3_5_moe_text"


class HeldExperts(Held):
    """It adds the rules in every expert. The router and the delta layers are left as they are."""

    def block(self, layer, x, hook):
        return Plain.block(self, layer, x, hook)

    def gated(self, pre, up):
        left = pre * self.constant(ACTIVATIONS["silu"](pre) / pre)
        return (left * self.constant(up) + self.constant(left) * up) / 2

    def experts(self, layer, x, hook):
        w = self.blocks[layer]

        def with_rules(site, value):
            if site == "mlp_post":
                pre, up = (np.einsum("se,xen->sxn", x, w[name]) for name in ("gate", "up"))
                value = self.gated(pre, up) * (value != 0)
            if site == "shared_out":
                post = self.gated(x @ w["shared_gate"], x @ w["shared_up"])
                value = post @ w["shared_down"] / (1 + np.exp(-x @ w["shared_router"]))
            return hook(site, value)

        return super().experts(layer, x, with_rules)


def slope(plain, row, changes):
    """The metric's derivative along changes that are given by (site, layer)."""

    def run(size):
        def hook(site, layer, value):
            return value + size * changes.get((site, layer), 0)

        return logit_diff(row, plain.logits(TOKENS[row], hook))

    return plain.slope(run) if isinstance(plain, Held) else (run(1e-6) - run(-1e-6)) / 2e-6


@pytest.mark.parametrize(
    ("site", "axis", "rule"),
    [
        pytest.param("z", "head", "gradient", marks=pytest.mark.slow),
        ("expert_out", "expert", "relevance"),
    ],
)
def test_estimates_are_finite_differences(site, axis, rule):
    model, edit = tiny.load(HYBRID), ji.patch(ji.at(site), OTHERS)
    found = ji.attribute(model, TOKENS, edit, over=("layer", axis), metric=METRIC, rule=rule)
    plain = (Plain if rule == "gradient" else HeldExperts)(model)
    expected = np.full(found.shape, np.nan)
    for layer, unit, row in np.ndindex(found.shape):
        base, other = (plain.remembered(tuple(x[row]))[site, layer] for x in (TOKENS, OTHERS))
        if unit < base.shape[1]:
            change = (other - base) * (np.arange(base.shape[1]) == unit)[:, None]
            expected[layer, unit, row] = slope(plain, row, {(site, layer): change})
    np.testing.assert_allclose(found - found.baseline, expected, atol=2e-4, rtol=2e-4)
    assert np.nanmax(np.abs(expected)) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "site", ["k", "decay", "write_strength", "router_logits", "router_weights", "mlp_pre"]
)
def test_gradients_at_sites_are_finite_differences(site):
    model, rng = tiny.load(HYBRID), np.random.default_rng(0)
    plain, found = (
        Plain(model),
        model.grad(TOKENS, ji.at(site, layer=0), metric=METRIC, labelled=True),
    )
    for row, tokens in enumerate(TOKENS):
        gradient = found.isel(prompt=row).values[-len(tokens) :]
        change = rng.normal(size=gradient.shape)
        expected = slope(plain, row, {(site, 0): change})
        assert abs(expected) > 1e-4
        assert (gradient * change).sum() == pytest.approx(expected, rel=1e-3, abs=1e-5)
