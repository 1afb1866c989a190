"""The untrained control, a layer at a time, against a whole untrained model."""

from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

import jaxinterp as ji
from jaxinterp.arithmetic import survey, untrained
from jaxinterp.arithmetic.grid import make_grid, tokenize
from jaxinterp.arithmetic.settings import PromptSettings
from jaxinterp.engine import costs, forward

MODEL = Path(__file__).parent / "digits" / "step300"


@pytest.mark.parametrize(
    ("dtype", "template", "budget"),
    [("float32", "<b>{op1}{operator}{op2} =", 10**9), ("mixed", "{op1}{operator}{op2}=", 50_000)],
)
def test_it_maps_what_a_whole_untrained_model_would(monkeypatch, dtype, template, budget):
    model = ji.load(MODEL, dtype=dtype)
    settings = PromptSettings(template=template, min_operand=3, max_operand=12)
    tokens = tokenize(make_grid("+", settings), template, model.tokenizer)
    layers = {"layer": [0, model.spec.layers - 1]}
    top = xr.DataArray([[5, 1], [2, 7]], layers, ("layer", "rank"))
    table = survey.neuron_table({"tens": top, "units": top + 1})
    rows = np.flatnonzero(np.arange(len(tokens.grid)) % 4)
    expected = survey.map_neurons(model.randomized(3), tokens, table, rows, grade=False)

    drawn, draw = [], untrained._draw

    def watched(*arguments):
        weights = draw(*arguments)
        drawn.append(arguments[2])
        return weights

    monkeypatch.setattr(untrained, "_draw", watched)
    monkeypatch.setattr(forward, "WORTH_SHARING_FLOPS", 0)  # as in a large model
    monkeypatch.setattr(costs, "budget", lambda *_: budget)
    found = untrained.map_neurons(model, 3, tokens, table, rows)
    assert np.nanmax(abs(expected["activation"].values)) > 1e-3
    xr.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-7)
    # With too little memory for every stream, the layers are drawn again for each group.
    assert (drawn.count(0) > 1) == (budget < 10**9)


def test_it_holds_one_layer_at_a_time():
    network = ji.load("embedded").network
    layer = sum(weight.nbytes for weight in network.blocks[0].values())
    outer = sum(weight.nbytes for weight in network.outer.values())

    def live():
        return sum(array.nbytes for array in jax.live_arrays())

    before = live()
    added = [live() - before for _ in untrained._stages(network, 0, network.spec.layers - 1)]
    assert len(added) == 5 and max(added) <= outer + layer
