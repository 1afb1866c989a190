"""The fits and result gain, against plain least squares and on planted neurons."""

import numpy as np
import pytest

from jaxinterp.arithmetic.accounts import fits, gain, terms
from jaxinterp.arithmetic.grid import WHOLE, make_grid
from jaxinterp.arithmetic.heuristics import catalogue
from jaxinterp.arithmetic.settings import HeuristicSettings, PromptSettings


def problems(operator="+", top=59):
    grid = make_grid(operator, PromptSettings(max_operand=top))
    return grid, np.random.default_rng(0).random(len(grid)) < 0.3


def truths(grid):
    return np.array([rule.holds(grid) for rule in catalogue(grid, HeuristicSettings())])


def plain_fit(columns, values, held_out):
    design = np.column_stack([np.ones(len(values)), *columns])
    return design @ np.linalg.lstsq(design[~held_out], values[~held_out])[0]


def test_the_dictionaries_hold_what_they_say():
    grid, _ = problems()
    holds = np.vstack([truths(grid), grid.op1 > grid.op2])
    found = terms.indicators(grid, holds)
    assert (holds == (found.code @ found.table).T).all()
    waves = terms.waves(grid)
    assert len(waves) == len(terms.wave_names()) == 1194
    first = terms.wave_names().index("result: period 10")
    wanted = [np.cos(2 * np.pi * grid.result / 10 + p * np.pi / 4) for p in range(4)]
    assert pytest.approx(np.array(wanted)) == (waves.code @ waves.table[:, first : first + 4]).T


def test_fits_are_those_of_plain_least_squares():
    grid, held_out = problems(top=19)
    rng = np.random.default_rng(1)
    # These overlap, and the last is constant on the prompts that are fitted.
    holds = np.array(
        [grid.op1 % 2 == 0, grid.op1 % 2 == 1, grid.op1 % 4 == 0, grid.op1 % 4 == 2]
        + [grid.op2 < limit for limit in (4, 9)]
        + [grid.result % 3 == 0, grid.op1 > grid.op2, held_out]
    )
    maps = rng.normal(size=(5, len(holds))) @ holds + rng.normal(size=(5, len(grid)))
    dictionary = terms.indicators(grid, holds)
    fitter = fits.Fitter(dictionary, maps, held_out)
    chosen = rng.random((5, len(holds))) < 0.6
    chosen[0], chosen[1] = False, True
    by_chosen, by_best = fitter.fit(chosen), fitter.fit_ranked(fitter.ranked(3))
    each = fits.explained_by_each(dictionary, maps, held_out)
    for neuron, values in enumerate(maps):
        wanted = plain_fit(holds[:-1][chosen[neuron, :-1]], values, held_out)
        assert by_chosen[neuron] == pytest.approx(wanted, abs=1e-6)
        taken = []
        for _ in range(3):
            tries = [plain_fit([*taken, term], values, held_out) for term in holds[:-1]]
            best = np.argmin([((fit - values)[~held_out] ** 2).sum() for fit in tries])
            taken.append(holds[best])
        assert by_best[neuron] == pytest.approx(tries[best], abs=1e-6)
        alone = np.array([plain_fit([term], values, held_out) for term in holds])
        wanted = 1 - ((alone - values)[:, held_out] ** 2).mean(1) / values[held_out].var()
        assert each[neuron, :-1] == pytest.approx(wanted[:-1])
    assert (fitter.ranked(9)[:, 6:] == fits.NO_TERM).all()  # they span six dimensions


@pytest.mark.parametrize("operator", ["+", "-", "*", "/"])
def test_only_neurons_that_carry_the_result_gain(operator):
    grid, held_out = problems(operator, top=99)
    rng = np.random.default_rng(2)

    def of(number):
        return rng.normal(size=(40, number.max() + 1))[:, number]

    def share(maps):
        return gain.gains(gain.result_gain(maps, grid, WHOLE, held_out)).mean()

    assert share(of(grid.op1) + of(grid.op2)) == 0
    assert share(rng.normal(size=(40, len(grid)))) == 0
    assert share(np.ones((2, len(grid)))) == 0
    assert share(of(grid.result)) > 0.9


def test_digits_that_the_prompt_shows_are_no_gain():
    grid, held_out = problems()
    rng = np.random.default_rng(3)

    def of(number):
        return rng.normal(size=(40, number.max() + 1))[:, number]

    def share(maps, place):
        return gain.gains(gain.result_gain(maps, grid, place, held_out)).mean()

    operands = of(grid.op1 % 10) + of(grid.op1 // 10) + of(grid.op2)
    assert share(operands, "tens") == share(operands, "units") == 0
    tens = of(grid.result // 10)
    assert share(tens, "tens") > 0.9
    assert share(tens, "units") == 0  # there it is teacher-forced
    assert share(of(grid.result % 10), "units") == 1
