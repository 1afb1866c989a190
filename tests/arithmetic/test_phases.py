import numpy as np
import pytest
from plain import Plain

import jaxinterp as ji
from jaxinterp.arithmetic.grid import make_grid, tokenize
from jaxinterp.arithmetic.phases import helix
from jaxinterp.arithmetic.phases.helix import TURNS, Helix
from jaxinterp.arithmetic.phases.stage import run_test
from jaxinterp.arithmetic.settings import PhaseSettings, PromptSettings
from jaxinterp.engine import forward

NUMBERS, RESULTS, PERIODS = np.arange(100), np.arange(199), np.array([3.0, 10.0, 50.0])


def planted():
    """Vectors that hold each number as a line and three circles, in a random basis."""
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(24, 7)))[0].T
    angles = 2 * np.pi * NUMBERS[:, None] / PERIODS
    return np.column_stack([np.cos(angles), np.sin(angles), NUMBERS / 30]) @ basis, basis


def adds_phases(vectors, op2):
    coordinates = vectors @ planted()[1].T
    phase = np.arctan2(coordinates[:, 3:6], coordinates[:, :3]) + 2 * np.pi * op2[:, None] / PERIODS
    return np.cos(phase[:, None] - 2 * np.pi * RESULTS[:, None] / PERIODS).sum(-1)


def looks_up(vectors, op2):
    """Right on every number, but blind to what lies between them."""
    nearest = ((vectors[:, None] - planted()[0]) ** 2).sum(-1).argmin(1)
    return 1.0 * ((nearest + op2)[:, None] == RESULTS)


def followed(logits_of):
    vectors, (op1, op2) = planted()[0], np.random.default_rng(1).integers(100, size=(2, 400))
    fit, before = Helix.fit(NUMBERS, vectors, PERIODS), logits_of(vectors[op1], op2)
    shares = []
    for wave in range(3):
        after = [logits_of((vectors + fit.turn(wave, angle))[op1], op2) for angle in TURNS]
        shares.append(helix.following(RESULTS, PERIODS, before, np.array(after)).mean(1))
    return np.array(shares)


def test_planted_periods_are_found():
    noise = 0.05 * np.random.default_rng(2).normal(size=(100, 24))
    parity = np.outer(NUMBERS % 2, np.ones(24) / 3)
    found = helix.strongest_periods(NUMBERS, planted()[0] + parity + noise, 4)
    assert sorted(found) == [2, 3, 10, 50]


def test_a_turn_by_a_third_moves_a_wave_of_period_3_on_by_one():
    vectors, basis = planted()
    turned = (vectors + Helix.fit(NUMBERS, vectors, PERIODS).turn(0, 2 * np.pi / 3)) @ basis.T
    wanted = vectors @ basis.T
    wanted[:-1, [0, 3]] = wanted[1:, [0, 3]]
    np.testing.assert_allclose(turned[:-1], wanted[:-1], atol=1e-9)


def test_adding_phases_gives_1_on_the_turned_wave_and_0_elsewhere():
    np.testing.assert_allclose(followed(adds_phases), np.eye(3), atol=0.01)


def test_a_table_of_answers_shows_on_the_other_waves():
    """It reads a turned vector as another number, so the turned wave does follow."""
    shares = followed(looks_up)
    assert (np.diag(shares) > 0.5).all()
    assert np.abs(shares - np.diag(np.diag(shares))).max() > 0.1


def test_a_liking_for_round_numbers_hides_no_turn():
    shares = followed(lambda vectors, op2: adds_phases(vectors, op2) + 30 * (RESULTS % 10 == 0))
    np.testing.assert_allclose(shares, np.eye(3), atol=0.01)


@pytest.fixture(scope="module")
def addition():
    model, settings = ji.load("embedded"), PromptSettings(max_operand=23)
    tokens = tokenize(make_grid("+", settings), settings.template, model.tokenizer)
    task = tokens.tasks([])[0]
    return model, task, np.random.default_rng(0).choice(task.aligned, 6)


def shifted(plain, prompt, shift):
    def hook(site, layer, value):
        if (site, layer) == ("resid_pre", 1):
            return value + np.outer(np.arange(len(value)) == 1, shift)
        return value

    return plain.logits(prompt, hook)[-1]


def test_both_models_equal_plain_passes(addition, monkeypatch):
    monkeypatch.setattr(forward, "WORTH_SHARING_FLOPS", 0)  # as in a large model
    model, task, rows = addition
    found = run_test(model, task, rows, PhaseSettings(layer=1, waves=2), seed=3)
    numbers, results = np.unique(task.grid.op1[task.rows]), np.unique(task.grid.result[task.rows])
    periods, prompts, op1 = found["period"].values, task.prompts(rows), task.grid.op1[rows]
    wave = int(np.argmax(periods > 2))
    for name, one in (("untrained", model.randomized(3)), ("trained", model)):
        plain = Plain(one)
        # In the embedded model a number is its own token id.
        vectors = np.array([plain.cache([prompts[0][0], n])["resid_pre", 1][1] for n in numbers])
        fit = Helix.fit(numbers, vectors, periods)
        before, *after = (
            np.array([shifted(plain, p, turn[a]) for p, a in zip(prompts, op1, strict=True)])
            for turn in (fit.turn(wave, angle) for angle in (0, *TURNS))
        )
        wanted = helix.following(
            results, periods, before[:, results], np.array(after)[..., results]
        )
        got = found["follows"].sel(model=name, turned=periods[wave])
        np.testing.assert_allclose(got, wanted[periods > 2], atol=2e-3)
    fitted = (fit.vectors - vectors)[op1]
    said = [shifted(plain, p, shift).argmax() for p, shift in zip(prompts, fitted, strict=True)]
    assert (found["correct"].sel(fit="waves", waves=2) == (said == task.grid.result[rows])).all()
    assert (found["explained"].sel(fit="components") >= found["explained"].sel(fit="waves")).all()


@pytest.mark.parametrize(
    ("settings", "count", "reason"),
    [({"layer": 4}, 6, "past the model's last"), ({}, 2, "Too few"), ({"waves": 9}, 6, "Lower")],
)
def test_what_cannot_be_tested_is_skipped_with_the_reason(addition, settings, count, reason):
    model, task, rows = addition
    assert reason in run_test(model, task, rows[:count], PhaseSettings(**settings), 0).skipped
