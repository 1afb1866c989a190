import io

import numpy as np
import pytest
import tiny
from plain import Plain

import jaxinterp as ji

PROMPTS = [[5, 9, 2, 77, 31, 8], [5, 9, 2, 77, 30, 8]]


def test_each_panel_is_its_heads_mean_pattern():
    model, heads = tiny.load("gpt2"), [(2, 3), (0, 1), (2, 0)]
    figure = ji.plot.attention(model, PROMPTS, heads, title=r"$\costs$")
    caches = [Plain(model).cache(prompt) for prompt in PROMPTS]
    for ax, (layer, head) in zip(figure.axes, heads, strict=False):
        assert ax.get_title() == f"head {layer}.{head}"
        expected = np.mean([cache["pattern", layer][:, head] for cache in caches], 0)
        np.testing.assert_allclose(ax.images[0].get_array(), expected, atol=1e-5)
        assert [tick.get_text() for tick in ax.get_xticklabels()] == [
            "5",
            "9",
            "2",
            "77",
            "[4]",
            "8",
        ]
    figure.savefig(io.BytesIO())


@pytest.mark.parametrize(
    ("prompts", "heads", "message"),
    [
        ([[1], [1, 2]], [(0, 0)], "one length"),
        (PROMPTS, (0, 0), "pairs"),
        (PROMPTS, [(0, 4)], "head=4"),
    ],
)
def test_bad_input_is_refused(prompts, heads, message):
    with pytest.raises(ji.InputError, match=message):
        ji.plot.attention(tiny.load("gpt2"), prompts, heads)
