"""Running, recording and generating, against the plain pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from penzai import pz
from plain import Plain

import jaxinterp as ji
from jaxinterp.interventions import sites

PROMPTS = [[5, 9, 2, 44, 17, 3, 80, 21, 6], [7], [30, 31, 8, 1]]
LLAMA_SITES = [site for site in sites.SITES if site not in sites.WHY_ABSENT or site == "resid_mid"]
EVERYTHING = ji.at("embed")
for _site in LLAMA_SITES[1:]:
    EVERYTHING |= ji.at(_site)


def logits(result):
    return result.unwrap("prompt", "position", "vocab")


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def model():
    return tiny.load("llama")


def test_every_site_of_a_padded_batch_is_what_each_prompt_gives_alone(model):
    found = model.record(PROMPTS, EVERYTHING)
    assert list(found) == LLAMA_SITES
    for site, value in found.items():
        value = np.asarray(value.unwrap(*value.named_shape))
        assert np.isfinite(value).all()
        for row, prompt in enumerate(PROMPTS):
            for (name, layer), expected in Plain(model).cache(prompt).items():
                if name == site:
                    own = (value if layer is None else value[layer])[row, -len(prompt) :]
                    own = own[..., -len(prompt) :] if site in ("scores", "pattern") else own
                    close(np.where(own > -1e29, own, 0), expected)


def test_a_single_index_drops_its_axis_and_a_list_keeps_its_order(model):
    found = model.record(PROMPTS, ji.at("blocks.1.attn.hook_z", head=[3, 0], position=-1))
    expected = [Plain(model).cache(prompt)["z", 1][-1, [3, 0]] for prompt in PROMPTS]
    close(found.unwrap("prompt", "head", "head_dim"), expected)


def test_positions_count_a_prompts_own_tokens_however_they_are_given(model):
    places = [4, 0, 1]
    expected = [Plain(model).cache(p)["z", 1][i] for p, i in zip(PROMPTS, places, strict=True)]
    prompts = ji.Prompts(PROMPTS, positions={"subject": places})
    for position in ("subject", ji.named(np.array(places), "prompt")):
        found = model.record(prompts, ji.at("z", layer=1, position=position))
        close(found.unwrap("prompt", "head", "head_dim"), expected)


def test_the_mean_of_a_position_is_over_the_prompts_that_have_it(model):
    found = model.record_mean(PROMPTS, ji.at("z", layer=1)).unwrap("position", "head", "head_dim")
    values = [Plain(model).cache(prompt)["z", 1] for prompt in PROMPTS]
    for back in range(1, 10):
        close(found[-back], np.mean([v[-back] for v in values if len(v) >= back], 0))


def test_edits_compose_in_order_within_combined_and_masked_selections(model):
    flags = np.random.default_rng(0).random((3, 48)) < 0.5
    masked = ji.at("mlp_post", layer=1, mask=ji.named(flags, "prompt", "neuron"))
    others = ~(ji.at("z", layer=0) | ji.at("z", head=[1, 2]))
    found = model.run(PROMPTS, ji.add(masked, 1.0), ji.scale(masked, 3.0), ji.zero(others))
    for row, prompt in enumerate(PROMPTS):

        def hook(site, layer, value, row=row):
            if (site, layer) == ("mlp_post", 1):
                return np.where(flags[row], 3 * (value + 1), value)
            return value * np.array([0, 1, 1, 0])[:, None] if site == "z" and layer else value

        close(logits(found)[row, -len(prompt) :], Plain(model).logits(prompt, hook))


def test_patching_the_whole_stream_gives_the_source_from_prompts_or_from_values(model):
    sources, where = [[t + 1 for t in prompt] for prompt in PROMPTS], ji.at("resid_pre", layer=1)
    for source in (sources, model.record(sources, where)):
        found = logits(model.run(PROMPTS, ji.patch(where, source=source)))
        for row, prompt in enumerate(sources):
            close(found[row, -len(prompt) :], Plain(model).logits(prompt))


@pytest.mark.parametrize("family", ["llama", "olmo3"])
def test_generation_equals_a_whole_pass_for_each_token(family):
    model, vector = tiny.load(family), np.random.default_rng(0).normal(size=32)
    sources = [[t + 1 for t in prompt] for prompt in PROMPTS]
    edits = [
        ji.add(ji.at("resid_pre", layer=1), vector),
        ji.zero(ji.at("attn_out", layer=0, position=-1)),
        ji.patch(ji.at("mlp_out", layer=1, position="prompt"), source=sources),
    ]
    found = model.generate(PROMPTS, edits, max_tokens=5)
    for prompt, source, continuation in zip(PROMPTS, sources, found, strict=True):
        patched, tokens = Plain(model).cache(source)["mlp_out", 1], list(prompt)

        def hook(site, layer, value, patched=patched):
            if (site, layer) == ("resid_pre", 1):
                value = value + vector
            if (site, layer) == ("attn_out", 0):
                value[len(patched) - 1] = 0
            if (site, layer) == ("mlp_out", 1):
                value[: len(patched)] = patched
            return value

        for _ in range(5):
            tokens.append(int(Plain(model).logits(tokens, hook)[-1].argmax()))
        assert continuation == tokens[len(prompt) :]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_hooks_read_and_edit_a_padded_batch_in_every_family(family):
    model, prompts = tiny.load(family), [[5, 9, 2, 77, 31, 8], [60, 3, 14]]
    name, seen = "blocks.1.mlp.hook_post", []

    def double(value, hook):
        seen.append(value.copy())
        return 2 * value

    def plain_double(site, layer, value):
        return 2 * value if (site, layer) == ("mlp_post", 1) else value

    hooked = model.run_with_hooks(prompts, fwd_hooks=[(name, double)])
    for row, prompt in enumerate(prompts):
        close(seen[0][row, -len(prompt) :], Plain(model).cache(prompt)["mlp_post", 1])
        close(hooked[row, -len(prompt) :], Plain(model).logits(prompt, plain_double))


def test_edits_work_under_the_users_jit_vmap_and_grad(model):
    def answer(model, factor, head):
        edit = ji.scale(ji.at("z", layer=1, head=head), factor)
        return logits(model.run(PROMPTS[2:], edit))[0, -1, 4]

    def plain(factor, head):
        def hook(site, layer, value):
            if (site, layer) == ("z", 1):
                value[:, head] *= factor
            return value

        return Plain(model).logits(PROMPTS[2], hook)[-1, 4]

    each = jax.jit(jax.vmap(jax.value_and_grad(answer, 1), (None, None, 0)))
    values, slopes = each(model, 0.5, jnp.arange(4))
    close(values, [plain(0.5, head) for head in range(4)])
    close(slopes, [(plain(0.5001, head) - plain(0.4999, head)) / 2e-4 for head in range(4)])


def test_a_function_that_reads_a_changed_variable_is_not_run_stale(model):
    state = {}

    def scaled(x):
        return x * state["factor"]

    for state["factor"] in (2.0, 3.0):
        found = model.run(PROMPTS[2:], ji.apply(ji.at("final_norm"), scaled))
        close(logits(found)[0], state["factor"] * Plain(model).logits(PROMPTS[2]))


def test_the_model_is_a_pytree_of_weights_that_running_leaves_alone(model):
    before = [np.array(leaf) for leaf in jax.tree.leaves(model)]
    halved = pz.select(model).at_instances_of(jax.Array).apply(lambda w: w / 2)
    for leaf, old in zip(jax.tree.leaves(halved), before, strict=True):
        np.testing.assert_array_equal(leaf, old / 2)
    close(logits(halved.run(PROMPTS))[0], Plain(halved).logits(PROMPTS[0]))
    model.run(PROMPTS, ji.zero(ji.at("resid_pre", layer=1)))
    for leaf, old in zip(jax.tree.leaves(model), before, strict=True):
        np.testing.assert_array_equal(leaf, old)
