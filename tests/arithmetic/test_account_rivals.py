"""Replacement: planted neurons separate the accounts, and the patches are those of plain passes."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from plain import Plain

import jaxinterp as ji
from jaxinterp.arithmetic.accounts import (
    by_layer,
    measures,
    overview,
    replacement,
    rivals,
    training,
)
from jaxinterp.arithmetic.classification import HeuristicScorer
from jaxinterp.arithmetic.estimates import exactly, jsonable, nested, together
from jaxinterp.arithmetic.grid import PlaceTask, make_grid, tokenize
from jaxinterp.arithmetic.heuristics import catalogue
from jaxinterp.arithmetic.settings import HeuristicSettings, PromptSettings
from jaxinterp.engine import forward

GRID = make_grid("+", PromptSettings(max_operand=49))
HELD_OUT = np.random.default_rng(0).random(len(GRID)) < 0.3
PROMPTS = np.flatnonzero(HELD_OUT)[:300]
RESULTS = np.arange(99)
INDICATORS = np.array([RESULTS % n == r for n in (9, 13) for r in range(n)]) * 1.0
ANGLES = 2 * np.pi * np.outer([2, 7, 23, 37], RESULTS) / 200
WAVES = np.vstack([np.cos(ANGLES + p * np.pi / 4) for p in range(4)])


class Reader:
    """Stands in for a model whose layers each hold a code of the result.

    A layer passes on the result whose code is nearest to its neurons, unless it is idle. The
    answer is what the last patched layer that is not idle passes on.
    """

    def __init__(self, *codes, idle=()):
        self.codes, self.idle = np.vstack(codes), idle  # [neuron, result]
        self.late = list(range(len(codes)))
        self.layer = np.repeat(self.late, [len(one) for one in codes])
        self.index = np.arange(len(self.codes))

    def with_values(self, fits, layers=None):
        read = [layer for layer in layers or self.late if layer not in self.idle]
        if not read:
            return np.ones((len(fits), len(PROMPTS)), bool)
        own = self.layer == read[-1]
        codes, fits = self.codes[own], np.array(fits)[:, own]
        distance = (codes**2).sum(0) - 2 * np.swapaxes(fits, 1, 2) @ codes
        return distance.argmin(-1) == GRID.result[PROMPTS]

    def ceiling(self):
        return np.ones(len(PROMPTS), bool)


def planted(*codes, idle=()):
    """The stage of all layers at once, and a task's summary, for noisy neurons with these codes."""
    rng, how, reader = np.random.default_rng(1), HeuristicSettings(), Reader(*codes, idle=idle)
    maps = reader.codes[:, GRID.result] + 0.02 * rng.normal(size=(len(reader.codes), len(GRID)))
    rules = catalogue(GRID, how)
    scorer = HeuristicScorer(
        GRID, rules, how, signed=False, rng=rng, rows=np.flatnonzero(~HELD_OUT)
    )
    match = scorer.score(maps, None, np.arange(len(GRID)))[0]["match"].values
    holds = np.array([rule.holds(GRID) for rule in rules])
    given = rivals.Rivals(maps, reader.layer, GRID, HELD_OUT, match, holds, holds, period=200)
    comparison = replacement.Comparison(given, reader, PROMPTS, given.fits(PROMPTS, [1, 2], 1, rng))
    found, layers = comparison.at_once([1, 2]), comparison.by_layer()
    figures = measures.accuracies(measures.correct_at_once(found, layers), rng)
    entry = {
        "skipped": None,
        **nested({key: one.value for key, one in figures.items()}),
        "intervals": {key: one.interval for key, one in figures.items()},
        "claims": measures.replacement_claims(figures),
        **by_layer.summarize(layers["correct"], rng),
    }
    return found, jsonable(entry)


def verdicts_of(entry):
    return {name: claim["verdict"] for name, claim in entry["claims"].items()}


def test_neurons_built_from_indicators_favour_the_indicators():
    found, entry = planted(INDICATORS)
    verdicts = verdicts_of(entry)
    accuracy = found["correct"].mean("prompt").to_series()
    assert accuracy["labels"] == accuracy["indicators"] == accuracy["exact"] == 1
    assert accuracy[["mean", "swapped", "without_labels"]].max() < 0.2
    explained = found["explained"].median("neuron").to_series()
    assert explained["indicators"] > 0.99 and explained["waves"] < 0.3
    assert verdicts["waves_better"] == verdicts["waves_necessary"] == "not supported"
    assert verdicts["indicators_necessary"] == "supported"
    for name in ("labels_real", "labels_sufficient", "labels_necessary", "indicators_sufficient"):
        assert verdicts[name] == "supported"


def test_neurons_built_from_waves_favour_the_waves():
    found, entry = planted(WAVES)
    verdicts = verdicts_of(entry)
    assert found["correct_by_terms"].sel(dictionary="waves").all()
    assert found["best_wave"].values[0] == "result: period 100"
    assert verdicts["waves_better"] == verdicts["waves_sufficient"] == "supported"
    assert verdicts["waves_necessary"] == "supported"
    assert verdicts["labels_sufficient"] == verdicts["labels_necessary"] == "not supported"


def test_verdicts_and_the_reports_table_name_the_layers_that_hold_each_code():
    _, entry = planted(INDICATORS, INDICATORS, WAVES, idle=[1])
    assert verdicts_of(entry)["waves_better"] == "supported"  # at once, only the last layer shows
    assert [layer["judged"] for layer in entry["replacement_by_layer"]] == [True, False, True]
    for claim, (holds, fails) in {
        "labels_sufficient": (0, 2),
        "labels_necessary": (0, 2),
        "waves_necessary": (2, 0),
        "waves_better": (2, 0),
    }.items():
        wanted = {"supported": [holds], "not supported": [fails], "inconclusive": []}
        assert entry["layers_by_verdict"][claim] == wanted

    skipped = {"skipped": "Too few.", "places": {}}
    operators = {"+": {"places": {"tens": skipped, "units": entry}}, "-": skipped}
    summary = {"operators": operators, "settings": {"accounts": {"headline": 1}}}
    table, picture = overview.section(summary)
    shown = [[getattr(cell, "word", cell) for cell in row] for row in table.rows]
    assert [row[0] for row in shown] == ["addition-tens", "addition-units", "", "", "subtraction"]
    assert shown[0][2] == shown[4][2] == "skipped"
    assert shown[1][1:] == ["its own heuristics", *["no", "yes in layer 0\nno in layer 2"] * 2]
    assert shown[3][4:] == ["yes", "yes in layer 2\nno in layer 0"]
    alone, without = ([bar.get_height() for bar in ax.containers[-1]] for ax in picture.figure.axes)
    assert alone[1:] == [1, 1, 1] and without[0] > 0.9 > 0.2 > without[2] == without[3]


@pytest.mark.parametrize(("mean", "judged"), [(0.95, False), (0.89, False), (0.8, True)])
def test_a_layer_is_judged_only_if_its_means_clearly_lose_accuracy(mean, judged):
    accounts = [name for name in measures.STUDY_KEYS if name != "ceiling"]
    correct = [[np.arange(1000) < 1000 * (mean if name == "mean" else 1) for name in accounts]]
    coords = {"layer": [5], "account": accounts}
    found = by_layer.summarize(
        xr.DataArray(correct, coords, ("layer", "account", "prompt")), np.random.default_rng(0)
    )
    assert found["layers_by_verdict"]["waves_sufficient"]["supported"] == [5] * judged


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

    def plainly(fitted, layers=(0, 1)):
        for prompt, (tokens, answer) in enumerate(
            zip(task.prompts(rows), task.answers(rows), strict=True)
        ):

            def hook(site, own, value, prompt=prompt):
                if site == "mlp_post" and own in layers:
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
    alone = [replacer.with_values([noisy, recorded], [own]) for own in (0, 1)]
    assert (alone[0] != alone[1]).any() and (alone[0] != answers[1:]).any()
    for own, found in enumerate(alone):
        assert found.tolist() == [list(plainly(fitted, [own])) for fitted in (noisy, recorded)]
    assert replacer.means == pytest.approx(means, abs=1e-4)
