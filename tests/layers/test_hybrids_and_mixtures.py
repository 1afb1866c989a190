"""Delta layers and experts, against brute force in transformers (references/make_sweeps.py)."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from plain import Plain, log_softmax
from references.sweep_inputs import ANSWERS, BASE, FAMILIES, LONG, NEW_TOKENS, SOURCE

import jaxinterp as ji
from jaxinterp.engine import costs
from jaxinterp.nn import attention
from jaxinterp.nn.grouped import Groups, block_shape
from jaxinterp.nn.outline import outline

METRIC = ji.metrics.log_prob(ANSWERS)
BOTH = "qwen3_5_moe_text"


def expected(family):
    return np.load(tiny.folder(family) / "sweeps.npz")


def close(result, reference):
    np.testing.assert_allclose(result, reference, atol=1e-4, rtol=0)


def sweep(model, edit, *over, **options):
    return ji.sweep(model, BASE, edit, over=("layer", *over), metric=METRIC, **options)


def plainly(model, hook):
    def score(prompt, answer):
        logits = Plain(model).logits(prompt + answer[:-1], hook)[-len(answer) :]
        return log_softmax(logits)[range(len(answer)), answer].sum()

    return list(map(score, BASE, ANSWERS))


@pytest.mark.parametrize("family", FAMILIES)
def test_head_and_residual_sweeps(family):
    model, reference = tiny.load(family), expected(family)
    heads = sweep(model, ji.patch(ji.at("z"), SOURCE), "head")
    close(heads.baseline, reference["baseline"])
    close(heads.reindex(head=range(6)), reference["heads"])
    stream = ji.patch(ji.at("resid_pre", position=[-3, -2, -1]), SOURCE)
    close(sweep(model, stream, "position"), reference["residual"])


@pytest.mark.parametrize("family", tiny.MIXTURES)
def test_expert_sweeps_and_edits_that_change_the_routing(family):
    model, reference = tiny.load(family), expected(family)
    zeroed = sweep(model, ji.zero(ji.at("expert_out")), "expert")
    close(zeroed.reindex(layer=range(3)), reference["experts"])
    avoided = sweep(model, ji.add(ji.at("router_logits"), -1e4), "expert")
    close(avoided.reindex(layer=range(3)), reference["avoided"])
    assert abs(avoided - zeroed).max() > 0.01


@pytest.mark.parametrize("family", FAMILIES)
def test_neuron_sweeps(family):
    model, reference = tiny.load(family), expected(family)["neurons"]
    edit = ji.zero(ji.at("mlp_post", neuron=range(4)))
    if family == "qwen3_5_text":
        close(sweep(model, edit, "neuron"), reference[:, 0])
        return
    if family == "qwen3_moe":  # its layer 1 is dense, and so has no cell along `expert`
        dense = ji.zero(ji.at("mlp_post", layer=1, neuron=range(4)))
        close(sweep(model, dense, "neuron"), reference[1:2, 0])
        reference[1] = np.nan
    close(sweep(model, edit, "expert", "neuron"), reference)


@pytest.mark.parametrize("family", FAMILIES)
def test_generation(family):
    generated = tiny.load(family).generate(BASE, max_tokens=NEW_TOKENS)
    assert generated == expected(family)["generated"].T.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_of_300_tokens(family, monkeypatch, tmp_path):
    if family == BOTH:  # so that the delta rule is solved in several blocks, with a short last one
        monkeypatch.setattr(attention, "SCORES_AT_ONCE", 2**15)
    folder = shutil.copytree(tiny.folder(family), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 400}
    (folder / "config.json").write_text(json.dumps(config))
    model, reference, (prompt, source) = ji.load(folder), expected(family), LONG
    close(jax.jit(model.__call__)(np.array([prompt]))[0, ::23], reference["long_logits"])
    if family in tiny.HYBRIDS:
        edit = ji.patch(ji.at("resid_pre", position=[-290, -100, -2]), [source])
        metric = ji.metrics.log_prob(ANSWERS[:1])
        result = ji.sweep(model, [prompt], edit, over=("layer", "position"), metric=metric)
        close(result[..., 0], reference["long_residual"])


def test_a_delta_layer_keeps_a_state_whatever_the_context():
    network = tiny.load("qwen3_5_text").network
    growth = costs.cache_bytes(network, 200) - costs.cache_bytes(network, 100)
    assert growth == 100 * 4 * 2 * 2 * 16  # the one attention layer's keys and values


def test_generation_under_edits_of_the_state_is_a_plain_loop():
    model = tiny.load(BOTH)
    edits = ji.scale(ji.at("decay", head=1), 0.5), ji.zero(ji.at("write_strength", position=1))

    def hook(site, layer, value):
        value = value.copy()
        if site == "decay":
            value[:, 1] *= 0.5
        if site == "write_strength":
            value[1] = 0
        return value

    texts = [list(prompt) for prompt in BASE]
    for text in 6 * texts:
        text.append(int(Plain(model).logits(text, hook)[-1].argmax()))
    assert model.generate(BASE, *edits, max_tokens=6) == [text[-6:] for text in texts]


def test_a_weight_given_to_an_expert_that_was_not_chosen_runs_it():
    model = tiny.load(BOTH)
    result = sweep(model, ji.add(ji.at("router_weights", layer=1), 0.5), "expert")
    for expert in range(6):

        def hook(site, layer, value, expert=expert):
            is_edited = (site, layer) == ("router_weights", 1)
            return value + 0.5 * (np.arange(6) == expert) if is_edited else value

        close(result.sel(layer=1, expert=expert), plainly(model, hook))


def test_the_sites_of_experts_are_zero_unless_chosen_and_sum_to_the_output():
    model, names = tiny.load(BOTH), ("router_weights", "mlp_post", "expert_out", "shared_out")
    where = ji.at("mlp_out", position=-1)
    for name in names:
        where |= ji.at(name, position=-1)
    values = model.record(BASE, where, labelled=True)
    chosen = values["router_weights"] != 0
    assert (chosen.sum("expert") == 2).all()
    assert ((values["mlp_post"] != 0).any("neuron") == chosen).all()
    close(values["expert_out"].sum("expert") + values["shared_out"], values["mlp_out"])


def test_an_expert_that_no_selected_token_chose_is_not_computed():
    model, metric = tiny.load("mixtral"), ji.metrics.logit_diff([1], [2])

    def last_token(edit):
        return ji.sweep(model, [[7]], edit, over=("layer", "expert"), metric=metric)

    where = ji.at("expert_out", position=-1)
    zeroed, moved = last_token(ji.zero(where)), last_token(ji.add(where, 1.0))
    assert ((zeroed != zeroed.baseline).sum("expert") == 2).all()
    unedited = outline(model.spec).layer_flops.sum()
    assert 3 * (zeroed.attrs["flops"] - unedited) == moved.attrs["flops"] - unedited


@pytest.mark.parametrize("rows", [1, 5, 64, 1000])
def test_each_row_meets_only_its_own_matrix_in_few_blocks(rows):
    rng = np.random.default_rng(rows)
    x, matrices = rng.normal(size=(rows, 4)), jnp.asarray(rng.normal(size=(7, 4, 3)))
    for experts in (rng.integers(7, size=rows), np.full(rows, 6)):
        products = jax.jit(lambda e, x: Groups.of(e, 7).times(x, matrices))(experts, x)
        close(products, np.einsum("ri,rio->ro", x, matrices[experts]))
    for experts in (8, 64, 256):
        assert rows <= np.prod(block_shape(rows, experts)) <= 1.5 * rows


def test_a_nan_in_one_cell_reaches_no_other():
    model, factors = tiny.load("qwen3_5_text"), ji.named(np.array([np.nan, 0, 0]), "position")
    where = ji.at("v", layer=0, position=[-3, -2, -1])
    with pytest.warns(RuntimeWarning, match="NaN"):
        result = sweep(model, ji.scale(where, factors), "position")
    assert np.isnan(result[0, 0]).all()
    close(result[0, 1:], sweep(model, ji.scale(where, 0.0), "position")[0, 1:])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (ji.zero(ji.at("pattern", key_position=0)), r"give layer=\[1\]"),
        (ji.zero(~ji.at("scores", layer=1, head=0)), r"give layer=\[1\]"),
        (ji.zero(ji.at("pattern", layer=0)), r"Layer 0 has no 'pattern'.*\[1\]"),
        (ji.zero(ji.at("decay", layer=1)), r"Layer 1 has no 'decay'.*\[0, 2\]"),
        (ji.zero(ji.at("expert_out")), "has no experts"),
    ],
)
def test_what_a_layer_lacks_is_refused(edit, message):
    with pytest.raises(ji.InputError, match=message):
        tiny.load("qwen3_5_text").run(BASE, edit)
