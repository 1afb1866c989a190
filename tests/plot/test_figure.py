import io

import matplotlib
import pytest
import tiny
import xarray as xr
from matplotlib.image import imread

import jaxinterp as ji

PLOTS = {
    "heatmap": lambda: ji.plot.heatmap(xr.DataArray([1.0, -2.0], dims="layer")),
    "attention": lambda: ji.plot.attention(tiny.load("gpt2"), [[5, 9, 2, 77]], [(0, 1)]),
    "circuit": lambda: ji.plot.circuit(
        tiny.load("gpt2"), ji.circuits.EdgeCircuit([("embed", "logits")])
    ),
}


@pytest.mark.parametrize("name", PLOTS)
def test_every_plot_offers_a_notebook_its_picture_and_leaves_matplotlib_alone(name):
    before = matplotlib.rcParams.copy()
    figure = PLOTS[name]()
    picture = imread(io.BytesIO(figure._repr_png_()))
    assert picture.shape[1::-1] == figure.canvas.get_width_height()
    assert picture.std() > 0
    assert figure.canvas.manager is None  # pyplot would show a figure of its own a second time
    assert dict.items(matplotlib.rcParams) == dict.items(before)
