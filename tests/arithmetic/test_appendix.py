"""The first MLP and the attention knockout, on the digit-by-digit model, against plain passes."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from plain import Plain
from scipy.special import log_softmax

import jaxinterp as ji
from jaxinterp.arithmetic.appendix import attention, first_mlp
from jaxinterp.arithmetic.experiment import Experiment
from jaxinterp.arithmetic.grid import PlaceTask, make_grid, tokenize
from jaxinterp.arithmetic.settings import PromptSettings

# The tens are asked after `<b>12+17 = `: op1 is at 1 and 2, the operator at 3, op2 at 4 and 5.
SPANS = {"op1": [1, 2], "operator": [3], "op2": [4, 5]}
COUNT = 12


@pytest.fixture(scope="module")
def experiment():
    model, rng = ji.load(Path(__file__).parent / "digits" / "step300"), np.random.default_rng(0)
    grid = make_grid("+", PromptSettings(max_operand=24))
    task = PlaceTask(tokenize(grid, "<b>{op1}{operator}{op2} =", model.tokenizer), "tens")
    rows = rng.permutation(task.aligned)[: 2 * COUNT]
    variables = {
        "row": rows,
        "source_row": task.partners(rows, rng),
        "discovery": np.arange(len(rows)) < COUNT,
    }
    chosen = xr.Dataset({name: ("prompt", values) for name, values in variables.items()})
    return Experiment(model, task, chosen, task.prompts(rows[:COUNT]), {"+": task})


def asked(experiment, *, discovery):
    rows = experiment.rows(discovery=discovery)
    return experiment.task.prompts(rows), experiment.task.answers(rows)


def test_attention_knockout_equals_plain_passes(experiment):
    plain, heads = Plain(experiment.model), np.array([[1, 0], [1, 2], [1, 3]])
    found = attention.knock_out(experiment, heads)
    patterns = [plain.cache(p)["pattern", 1][-1] for p in asked(experiment, discovery=True)[0]]
    looks = np.mean(patterns, axis=0)[heads[:, 1]]
    for role, span in SPANS.items():
        reader = heads[looks[:, span].sum(1).argmax()]
        assert found["reader"].sel(role=role).values.tolist() == reader.tolist()
        start, end = span[0], span[-1] + 1
        cuts = {
            "earlier": ([0], np.s_[start:end, :, :start]),
            "problem": ([0], np.s_[start:end, :, 1:start]),
            "reading": ([0, 1], np.s_[end:, :, start:end]),
        }
        for cut, (layers, entries) in cuts.items():

            def hook(site, layer, value, layers=layers, entries=entries):
                if site == "pattern" and layer in layers:
                    value[entries] = 0
                return value

            prompts, answers = asked(experiment, discovery=False)
            wanted = np.equal([plain.logits(p, hook)[-1].argmax() for p in prompts], answers)
            if (role, cut) == ("op1", "problem"):
                wanted = np.nan
            np.testing.assert_array_equal(found["correct"].sel(role=role, cut=cut), wanted)
    assert found["correct"].sel(cut="reading").mean() < found["correct"].sel(cut="problem").mean()


def test_first_mlp_effects_equal_finite_differences(experiment):
    plain, found = Plain(experiment.model), first_mlp.neuron_effects(experiment)
    pairs = list(zip(*asked(experiment, discovery=True), *experiment.sources(discovery=True)))  # noqa: B905
    for neuron in (found.argmax(), 0):
        slopes = []
        for prompt, right, source, other in pairs:
            goal = plain.cache(source)["mlp_post", 0]

            def hook(site, layer, value, goal=goal, neuron=neuron):
                if (site, layer) == ("mlp_post", 0):
                    value[1:6, neuron] += 1e-6 * (goal - value)[1:6, neuron]
                return value

            # The two log-probabilities are taken to first order, and then put in the formula.
            edited, unedited = (plain.logits(prompt, *hooks)[-1] for hooks in ([hook], []))
            moved = (log_softmax(edited) - log_softmax(unedited)) / 1e-6
            slopes.append((np.expm1(moved[other]) + np.expm1(-moved[right])) / 2)
        assert found[neuron] == pytest.approx(np.mean(slopes) + np.std(slopes), rel=1e-3)


def test_thinning_the_first_mlp_equals_plain_passes(experiment):
    plain, orders = Plain(experiment.model), np.array([np.arange(48), np.arange(48)[::-1]])
    heads, late = np.array(list(np.ndindex(2, 4))), {1: np.arange(40)}
    found = first_mlp.thin(experiment, heads, late, orders, (0.5,))
    assert found["neurons"].values.tolist() == [0, 24, 48]
    caches = [plain.cache(prompt) for prompt in experiment.reference]
    prompts, answers = asked(experiment, discovery=False)
    for choice, ablated in (("top", np.s_[24:]), ("random", np.s_[:24])):

        def hook(site, layer, value, ablated=ablated):
            if site == "mlp_post":
                lost = np.s_[40:] if layer else ablated
                value[:, lost] = np.mean([cache[site, layer] for cache in caches], 0)[:, lost]
            return value

        logits = np.array([plain.logits(prompt, hook)[-1] for prompt in prompts])
        logits -= logits.mean(1, keepdims=True)
        wanted = logits[np.arange(COUNT), answers] / logits.max(1)
        np.testing.assert_allclose(
            found["circuit"].sel(choice=choice, neurons=24), wanted, atol=1e-4
        )
        assert (
            found["correct"].sel(choice=choice, neurons=24) == (logits.argmax(1) == answers)
        ).all()


def test_activations_on_numbers_are_those_at_the_last_digit(experiment):
    found = first_mlp.on_numbers(experiment, np.array([7, 2]))
    for number in (3, 21):
        tokens = experiment.model.tokenizer.encode(f"<b>{number}")
        wanted = Plain(experiment.model).cache(tokens)["mlp_post", 0][-1, [7, 2]]
        np.testing.assert_allclose(found.sel(op1=number), wanted, atol=1e-5)
