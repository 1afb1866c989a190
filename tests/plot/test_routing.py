import numpy as np
import pytest
import tiny
from plain import Plain

import jaxinterp as ji

PROMPT = [5, 9, 2, 77, 31, 8]


def coloured(ax):
    return (np.asarray(ax.images[0].get_array()) != 1).any(-1)


def test_each_layer_with_experts_shows_the_chosen_ones():
    model = tiny.load("qwen3_moe")
    figure = ji.plot.routing(model, [PROMPT], title="$\\frac{$\n")
    *panels, _ = figure.axes
    assert [ax.get_title() for ax in panels] == ["layer 0", "layer 2"]
    assert panels[0].get_yticklabels()[3].get_text() == "77 [3]"
    for ax, layer in zip(panels, (0, 2), strict=True):
        expected = Plain(model).cache(PROMPT)["router_weights", layer] > 0
        np.testing.assert_array_equal(coloured(ax), expected)
    assert figure._repr_png_()  # the title would fail as mathematics


def test_an_edit_reroutes_prompts_of_unequal_length():
    edit = ji.add(ji.at("router_logits", layer=2, expert=5), 1e4)
    ax = ji.plot.routing(tiny.load("qwen3_moe"), [PROMPT, [60, 3, 8]], edit, layer=-1).axes[0]
    assert ax.get_title() == "layer 2" and (coloured(ax) == (np.arange(6) == 5)).all()
    assert [label.get_text() for label in ax.get_yticklabels()[-2:]] == ["[-2]", "8 [-1]"]


def test_what_has_no_routing_or_pattern_is_refused():
    with pytest.raises(ji.InputError, match="has no 'router_weights'"):
        ji.plot.routing(tiny.load("llama"), [PROMPT])
    with pytest.raises(ji.InputError, match="router_weights"):
        ji.plot.routing(tiny.load("qwen3_moe"), [PROMPT], layer=1)
    with pytest.raises(ji.InputError, match="300 tokens"):
        ji.plot.routing(tiny.load("qwen3_5_moe_text"), [PROMPT * 50])
    with pytest.raises(ji.InputError, match="pattern"):
        ji.plot.attention(tiny.load("qwen3_5_text"), [PROMPT], [(0, 0)])


def test_the_explorer_shows_the_layers_that_have_attention():
    page = ji.plot.explore_attention(tiny.load("qwen3_5_text"), [PROMPT])._repr_html_()
    assert page.count("</button>") == 4 and "1.3</button>" in page
