"""Each saving of a sweep, at work and against one plain float64 pass per cell."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import plain_edits as ref
import pytest
import tiny
from language import checks, examples, spelling
from plain import Plain
from plain_selections import At, Prompt

import jaxinterp as ji
from jaxinterp.engine import forward
from jaxinterp.sweeps import savings
from jaxinterp.sweeps.base_run import BaseRun
from jaxinterp.sweeps.problem import make_problem

pytestmark = pytest.mark.filterwarnings("ignore:.*rounding noise")
LENGTHS, EVERY_CELL = (5, 3, 4), 45
NEURONS, HEADS = At("mlp_post", {"neuron": [40, 3, 7]}), At("z")
PATCHED_HEADS = examples.sweep_of(
    "llama", lambda others: ref.Patch(HEADS, others), "logit_diff", ("layer", "head")
)


def check(example):
    assert checks.check(example, EVERY_CELL) == "compared"


def posed(example):
    world, options = example.world, checks.options(example)
    prompts, edit = spelling.prompts(world.prompts), spelling.edit(world, example.edits[0])
    return make_problem(world.model, prompts, edit, options["over"], options["metric"])


def prompt_list(*rows):
    return [Prompt(tuple(tokens), {}, row) for row, tokens in enumerate(rows)]


def with_prompts(example, prompts, edit):
    return replace(example, world=replace(example.world, prompts=prompts), edits=[edit])


# One family of each wiring. Gemma's is in test_gemma.py.
@pytest.mark.parametrize(
    ("family", "edit", "metric", "is_rank_one"),
    [
        ("gpt_neox", lambda others: ref.Patch(NEURONS, others), "indirect_effect", True),
        ("olmo2", lambda others: ref.Mean(NEURONS, others, lengths=LENGTHS), "logit_diff", False),
        ("gpt2", lambda _: ref.Add(NEURONS, 0.5), "loss", True),
        ("qwen3", lambda _: ref.Scale(NEURONS, -0.5), "log_prob", True),
        ("gptj", lambda _: ref.Zero(NEURONS), "log_prob", True),
    ],
)
def test_single_neurons(family, edit, metric, is_rank_one):
    over = "layer", "position", "neuron"
    example = examples.sweep_of(family, edit, metric, over, several_tokens=family == "gpt_neox")
    assert savings.edits_one_neuron(posed(example))
    assert savings.stays_rank_one(posed(example)) == is_rank_one
    check(example)


def test_prompts_are_split_to_fit_the_budget():
    with mock.patch.object(
        BaseRun, "__init__", autospec=True, side_effect=BaseRun.__init__
    ) as runs:
        check(replace(PATCHED_HEADS, memory=40_000, compiles_less=False))
    assert runs.call_count > 1


def test_a_prefix_that_the_prompts_share_is_run_once():
    prompts = prompt_list([5, 6, 7, 8, 9], [5, 6, 7, 8, 10], [11, 12, 13, 14])
    example = with_prompts(PATCHED_HEADS, prompts, ref.Zero(At("z", {"position": -1})))
    with mock.patch.object(forward, "run_past", wraps=forward.run_past) as prefixes:
        check(replace(example, shares_prefixes=True))
    assert {len(call.args[1]) for call in prefixes.call_args_list} == {2}  # rows, for three prompts


def test_a_mean_skips_the_tokens_that_all_references_share():
    prompts = prompt_list([5, 6, 7, 8, 9], [5, 6, 7, 10, 11], [5, 6, 7, 12, 13])
    references = prompt_list([5, 6, 7, 20, 21], [5, 6, 8, 22, 23], [5, 6, 7, 24, 25])
    example = with_prompts(PATCHED_HEADS, prompts, ref.Mean(HEADS, references, lengths=(5, 5, 5)))
    check(example)
    assert set(posed(example).cells.start) == {2, 4}


@pytest.mark.parametrize("over", [("layer", "position"), ("position",)])
def test_the_first_layer_skips_tokens_that_the_source_shares(over):
    prompts = PATCHED_HEADS.world.prompts
    sources = prompt_list(*([(p.tokens[0] + 1) % 101, *p.tokens[1:]] for p in prompts))
    example = replace(PATCHED_HEADS, edits=[ref.Patch(At("resid_pre"), sources)], over=over)
    check(example)


def test_given_selections_and_a_mask_per_prompt():
    model, prompts = tiny.load("llama"), [[1, 2, 3, 4], [5, 6]]
    flags = np.random.default_rng(0).random((3, 2, 48)) < 0.3
    given = {
        "masked": ji.at("mlp_post", mask=ji.named(flags, "layer", "prompt", "neuron")),
        "both": ji.at("z", layer=2, head=1) | ji.at("mlp_post", layer=1, position=0),
        "none": ~ji.at("z"),
    }
    edit, metric = ji.zero(ji.at("z") | ji.at("mlp_post")), ji.metrics.logit_diff(1, 2)
    found = ji.sweep(model, prompts, edit, over={"k": given}, metric=metric)
    for label, row in itertools.product(given, range(2)):

        def hook(site, layer, value, label=label, row=row):
            if (label, site) == ("masked", "mlp_post"):
                value[:, flags[layer, row]] = 0
            elif (label, site, layer) == ("both", "z", 2):
                value[:, 1] = 0
            elif (label, site, layer) == ("both", "mlp_post", 1):
                value[0] = 0
            return value

        logits = Plain(model).logits(prompts[row], hook)[-1]
        np.testing.assert_allclose(found.sel(k=label)[row], logits[1] - logits[2], atol=1e-4)


def test_attribution_patches_its_top_cells_exactly():
    world, options = PATCHED_HEADS.world, checks.options(PATCHED_HEADS)
    call = world.model, spelling.prompts(world.prompts), spelling.edit(world, *PATCHED_HEADS.edits)
    checked = ji.attribute(*call, **options, exact=3)
    chosen = checked.exact.values
    assert chosen.all()  # heads are too few to be checked in groups
    for (layer, head), prompt in itertools.product(np.argwhere(chosen), world.prompts):
        edit = PATCHED_HEADS.cells.edit({"layer": layer, "head": head})
        unedited = checks.runner(PATCHED_HEADS, prompt, [])
        value = checked.values[layer, head, prompt.row]
        checks.check_cell(value, PATCHED_HEADS, prompt, edit, unedited)
