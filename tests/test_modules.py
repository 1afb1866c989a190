"""The model as Flax modules: callable, selectable, and the only thing that knows its wiring."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from flax import nnx
from penzai import pz
from plain import Plain

import jaxinterp as ji
from jaxinterp.interventions import sites
from jaxinterp.nn import attention
from jaxinterp.nn.outline import outline

TOKENS = np.random.default_rng(0).integers(101, size=(2, 6))


# The blocks of every family are in test_parity.py. These differ in their embedding and unembedding.
@pytest.mark.parametrize("family", ["gpt2", "gptj", "gemma2"])
def test_the_model_is_called_on_traced_tokens(family):
    reference = np.load(tiny.folder(family) / "reference.npz")
    found = jax.jit(lambda model, tokens: model(tokens))(tiny.load(family), reference["tokens"])
    np.testing.assert_allclose(found, reference["logits"], atol=1e-4, rtol=0)


def test_a_token_out_of_range_is_refused_or_gives_nan_when_traced():
    model, tokens = tiny.load("llama"), np.array([[1, 2], [3, 101], [-1, 4]])
    with pytest.raises(ji.InputError, match="out of range"):
        model(tokens)
    assert np.isnan(jax.jit(model.__call__)(tokens)).all((1, 2)).tolist() == [False, True, True]
    for wrong in ("1+2=", [1, 2], [[1, 2], [3]], [[1.0, 2.0]]):
        with pytest.raises(ji.InputError):
            model(wrong)


def test_a_tied_table_is_one_weight_with_one_gradient():
    model = tiny.load("gpt2")
    gradient = jax.jit(jax.grad(lambda model: model(TOKENS)[:, -1, 5].sum()))(model)
    (table,) = (leaf for leaf in jax.tree.leaves(gradient) if leaf.shape == (101, 32))
    assert np.abs(table[5]).max() > 0 and np.abs(table[TOKENS[0, 0]]).max() > 0


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_penzai_finds_every_site_with_the_axes_of_its_recording(family):
    model = tiny.load(family)
    found = pz.select(model).at_instances_of(ji.Site).get_sequence()
    names = [site.name for site in found]
    absent = set(sites.SITES) - set(names)
    assert absent <= set(sites.WHY_ABSENT) and set(names) <= set(sites.SITES)
    for site in found:
        layout = outline(model.spec).site(site.name)
        assert names.count(site.name) == len(layout.stages)
        if family in tiny.DENSE:
            assert len(layout.stages) == (1 if site.name in ("embed", "final_norm") else 3)
        axes = tuple(axis for axis in layout.axes if axis != "layer")
        assert site.axes in (axes, tuple(axis for axis in axes if axis != "expert"))
    for name in absent:
        with pytest.raises(ji.InputError, match=f"has no '{name}'"):
            model.record(TOKENS, ji.at(name))


def test_a_replaced_module_runs_when_called_and_is_never_ignored():
    class Silence(nnx.Module):
        def __call__(self, value, tap):
            return jnp.zeros_like(value)

    model = tiny.load("llama")
    chosen = pz.select(model).at_instances_of(ji.Site).where(lambda site: site.name == "mlp_out")
    changed = chosen.apply(lambda _: Silence())
    expected = Plain(model).logits(TOKENS[0], lambda site, _, value: value * (site != "mlp_out"))
    np.testing.assert_allclose(jax.jit(changed.__call__)(TOKENS)[0], expected, atol=1e-5)
    with pytest.raises(ji.InputError, match="replaced or removed"):
        changed.run(TOKENS)


def test_nothing_outside_the_modules_and_the_loader_reads_the_wiring():
    wiring = re.compile(r"spec\.(wiring|parallel|qk_norm|norm|norm_eps|tied|biases|activation)\b")
    package = Path(ji.__file__).parent
    for path in package.rglob("*.py"):
        if path.relative_to(package).parts[0] not in ("nn", "loading"):
            assert not wiring.search(path.read_text(encoding="utf-8")), path


@pytest.mark.parametrize("family", ["olmo3", "gpt_neox"])
def test_long_prompts_are_scored_in_blocks_with_the_same_result(family, monkeypatch):
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 1)
    model, prompt = tiny.load(family), np.random.default_rng(0).integers(101, size=39).tolist()
    program = str(jax.make_jaxpr(model.__call__)(np.array([prompt])))
    assert "16,39]" in program and "39,39]" not in program
    expected = Plain(model).logits(prompt)
    np.testing.assert_allclose(jax.jit(model.__call__)(np.array([prompt]))[0], expected, atol=1e-4)


def test_backward_hooks_name_the_calls_to_use():
    with pytest.raises(ji.InputError, match=r"ji\.attribute"):
        tiny.load("llama").run_with_hooks(TOKENS, bwd_hooks=[("hook_embed", print)])
