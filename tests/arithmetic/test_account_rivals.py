"""Replacement: planted neurons separate the accounts, and the patches are those of plain passes."""

from pathlib import Path

import numpy as np
import pytest
from plain import Plain

import jaxinterp as ji
from jaxinterp.arithmetic.accounts import measures, replacement, rivals, training
from jaxinterp.arithmetic.classification import HeuristicScorer
from jaxinterp.arithmetic.estimates import exactly, together
from jaxinterp.arithmetic.grid import PlaceTask, make_grid, tokenize
from jaxinterp.arithmetic.heuristics import catalogue
from jaxinterp.arithmetic.settings import HeuristicSettings, PromptSettings
from jaxinterp.engine import forward

GRID = make_grid("+", PromptSettings(max_operand=49))
HELD_OUT = np.random.default_rng(0).random(len(GRID)) < 0.3
PROMPTS = np.flatnonzero(HELD_OUT)[:300]


class Reader:
    """Stands in for a model: it answers with the result whose code is nearest to the neurons."""

    def __init__(self, codes):
        self.codes = codes  # [neuron, result]
        self.layer, self.index = np.zeros(len(codes), int), np.arange(len(codes))

    def with_values(self, fits):
        distance = (self.codes**2).sum(0) - 2 * np.swapaxes(fits, 1, 2) @ self.codes
        return distance.argmin(-1) == GRID.result[PROMPTS]

    def ceiling(self):
        return np.ones(len(PROMPTS), bool)


def planted(codes):
    """The replacement of neurons that hold a code of the result and a little noise."""
    rng, how, reader = np.random.default_rng(1), HeuristicSettings(), Reader(codes)
    maps = codes[:, GRID.result] + 0.02 * rng.normal(size=(len(codes), len(GRID)))
    rules = catalogue(GRID, how)
    scorer = HeuristicScorer(
        GRID, rules, how, signed=False, rng=rng, rows=np.flatnonzero(~HELD_OUT)
    )
    match = scorer.score(maps, None, np.arange(len(GRID)))[0]["match"].values
    holds = np.array([rule.holds(GRID) for rule in rules])
    labels = rivals.Labels(match, holds)
    given = rivals.Rivals(maps, reader.layer, GRID, HELD_OUT, labels, holds, period=200)
    found = replacement.compare(given, reader, PROMPTS, [1, 2], 1, rng)
    gains = dict.fromkeys(("result_gain", "result_gain_untrained"), exactly(0))
    claims = measures.claims(measures.accuracies(found, rng) | gains)
    return found, {name: claim["verdict"] for name, claim in claims.items()}


def test_neurons_built_from_indicators_favour_the_indicators():
    results = np.arange(99)
    found, verdicts = planted(np.array([results % n == r for n in (9, 13) for r in range(n)]) * 1.0)
    accuracy = found["correct"].mean("prompt").to_series()
    assert accuracy["labels"] == accuracy["indicators"] == accuracy["exact"] == 1
    assert accuracy[["mean", "swapped", "without_labels"]].max() < 0.2
    explained = found["explained"].median("neuron").to_series()
    assert explained["indicators"] > 0.99 and explained["waves"] < 0.3
    assert verdicts["waves_better"] == "not supported"
    for name in ("labels_real", "labels_sufficient", "labels_necessary", "indicators_sufficient"):
        assert verdicts[name] == "supported"


def test_neurons_built_from_waves_favour_the_waves():
    angles = 2 * np.pi * np.outer([2, 7, 23, 37], np.arange(99)) / 200
    found, verdicts = planted(np.vstack([np.cos(angles + p * np.pi / 4) for p in range(4)]))
    assert found["correct_by_terms"].sel(dictionary="waves").all()
    assert found["best_wave"].values[0] == "result: period 100"
    assert verdicts["waves_better"] == verdicts["waves_sufficient"] == "supported"
    assert verdicts["labels_sufficient"] == verdicts["labels_necessary"] == "not supported"


def test_swapped_labels_are_those_of_another_classified_neuron_of_the_layer():
    match = np.eye(7, dtype=bool)
    match[2] = False
    found = rivals.swapped(match, np.array([0, 0, 0, 0, 1, 1, 2]), np.random.default_rng(0))
    assert not (found & match).any() and not found[[2, 6]].any()
    assert (found[:4].sum(0) == match[:4].sum(0)).all() and (found[4:6] == match[[5, 4]]).all()


def test_nothing_suffices_where_the_neurons_do_no_better_than_their_means():
    found = dict.fromkeys(measures.HEADLINES, exactly(0.3))
    assert {claim["verdict"] for claim in measures.claims(found).values()} == {"inconclusive"}


def test_an_account_arrives_where_it_has_half_and_keeps_it():
    rng = np.random.default_rng(0)

    def arrival(*shares):
        samples = {str(i): np.arange(200) < 200 * share for i, share in enumerate(shares)}
        return training.arrival(list(together(rng, samples).values()))

    assert arrival(0, 0.9, 0.1, 0.7, 0.8).interval == (3, 3)
    assert arrival(0, 0.41, 0.8).interval == (1, 2)
    assert np.isnan(arrival(0, 0.5, 0).value)


def test_replacing_some_neurons_is_what_plain_passes_give(monkeypatch):
    monkeypatch.setattr(replacement, "PATCH_BYTES", 12 * 2 * 96 * 4)  # 12 prompts' two fits
    monkeypatch.setattr(forward, "WORTH_SHARING_FLOPS", 0)  # as in a large model
    model = ji.load(str(Path(__file__).parent / "digits" / "step500"))
    grid = make_grid("+", PromptSettings(min_operand=10, max_operand=24))
    task = PlaceTask(tokenize(grid, "<b>{op1}{operator}{op2} =", model.tokenizer), "units")
    rng, plain = np.random.default_rng(0), Plain(model)
    rows, reference = np.split(rng.permutation(task.rows)[:36], [24])
    layer, index = np.divmod(rng.permutation(96)[:56], 48)
    replacer = replacement.Replacer(model, task, layer, index, rows, reference)

    def neurons(rows):
        caches = [plain.cache(tokens) for tokens in task.prompts(rows)]
        return np.array([[cache["mlp_post", own][-1] for own in (0, 1)] for cache in caches])

    means, recorded = neurons(reference).mean(0), neurons(rows)[:, layer, index].T

    def plainly(fitted):
        for prompt, (tokens, answer) in enumerate(
            zip(task.prompts(rows), task.answers(rows), strict=True)
        ):

            def hook(site, own, value, prompt=prompt):
                if site == "mlp_post":
                    kept = index[layer == own]
                    values = value[-1, kept] if fitted is None else fitted[layer == own, prompt]
                    value[-1] = means[own]
                    value[-1, kept] = values
                return value

            yield plain.logits(tokens, hook)[-1].argmax() == answer

    noisy = recorded + rng.normal(size=recorded.shape) * recorded.std(1, keepdims=True) / 2
    answers = [replacer.ceiling(), *replacer.with_values([noisy, recorded])]
    assert (answers[1] != answers[2]).any()
    for found, fitted in zip(answers, (None, noisy, recorded), strict=True):
        assert found.tolist() == list(plainly(fitted))
        assert 0 < found.mean() < 1
    assert replacer.means == pytest.approx(means, abs=1e-4)
