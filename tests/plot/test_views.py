import base64
import re
import zlib
from html.parser import HTMLParser
from types import SimpleNamespace

import jax
import matplotlib
import numpy as np
import pytest
import tiny
import xarray as xr
from matplotlib.colors import to_hex
from plain import Plain

import jaxinterp as ji

HOSTILE = ["</script><b>", '<img src=x onerror="alert(1)">', "$x$", "&amp;", "{{ 7 }}", "'\"><i>"]
PROMPTS = ["1+2+3=", "12+34="]
TOKENS = [["<s>", "1", "+", "2", "+", "3", "="], ["<s>", "12", "+", "34", "="]]
NEURON = ji.at("mlp_post", layer=1, neuron=5)


class Page(HTMLParser):
    """Each element's tag, attributes and the text that it opens with."""

    def __init__(self, view):
        super().__init__()
        self.elements, self.open = [], False
        self.feed(view if isinstance(view, str) else view._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.elements.append(SimpleNamespace(tag=tag, attrs=dict(attrs), text=""))
        self.open = True

    def handle_endtag(self, tag):
        self.open = False

    def handle_data(self, data):
        if self.open:
            self.elements[-1].text += data

    def of(self, kind):
        return [e for e in self.elements if kind in e.attrs.get("class", "").split()]

    def tokens(self):
        return [element.text for element in self.of("ji-token")]

    def values(self):
        return [float(element.attrs["title"].split(": ")[1]) for element in self.of("ji-token")]


@pytest.fixture(scope="module")
def model():
    return ji.load("embedded")


def alone(model, prompt):
    return Plain(model).cache(model.tokenize(prompt)[0])["mlp_post", 1][:, 5].tolist()


def test_text_pairs_each_token_with_its_value_from_any_kind_of_input(model):
    rows = [alone(model, prompt) for prompt in PROMPTS]
    given = {"model": model, "prompts": PROMPTS}
    for view in (
        ji.plot.text(model.record(PROMPTS, NEURON, labelled=True)),
        ji.plot.text(model.record(PROMPTS, NEURON), **given),
        ji.plot.text(rows, **given),
        ji.plot.text(
            ji.named(np.array([rows[0], [0, 0, *rows[1]]]), "prompt", "position"), **given
        ),
    ):
        page = Page(view)
        assert page.tokens() == TOKENS[0] + TOKENS[1]
        np.testing.assert_allclose(page.values(), rows[0] + rows[1], rtol=1e-3, atol=1e-6)


def test_text_has_a_line_for_each_layer_of_a_sweep_and_is_white_at_its_baseline(model):
    patch, metric = ji.patch(ji.at("resid_pre"), "41+34="), ji.metrics.logit_diff("75", "46")
    swept = ji.sweep(model, "12+34=", patch, over=("layer", "position"), metric=metric)
    page = Page(ji.plot.text(swept, model=model, prompts="12+34="))
    assert page.tokens() == TOKENS[1] * 4
    np.testing.assert_allclose(page.values(), swept.values.ravel(), rtol=1e-3)
    assert "prompt 0, layer 3" in [element.text for element in page.of("ji-note")]
    assert to_hex(matplotlib.colormaps["RdBu_r"](0.5)) in page.of("ji-token")[0].attrs["style"]


def test_colours_follow_the_scale_and_nan_is_grey(model):
    values = [0, 1, 2, 9, np.nan]
    view = ji.plot.text(values, model=model, prompts="12+34=", vmax=4, cmap="Greens")
    expected = [to_hex(matplotlib.colormaps["Greens"](share)) for share in (0.0, 0.25, 0.5, 1.0)]
    found = [re.search("#\\w+", token.attrs["style"])[0] for token in Page(view).of("ji-token")]
    assert found == [*expected, "#999999"]


def test_top_examples_are_boxed_in_their_context(model):
    top = ji.top_examples(
        model, PROMPTS, ji.at("mlp_post", layer=1, neuron=[5, 9]), k=13, context=1
    )
    found = [(v, p, i) for p, text in enumerate(PROMPTS) for i, v in enumerate(alone(model, text))]
    found.sort(key=lambda example: -example[0])
    page = Page(ji.plot.examples(top.sel(neuron=5)))
    assert [element.text for element in page.of("ji-marked")] == [TOKENS[p][i] for _, p, i in found]
    _, prompt, position = found[0]
    first = Page(ji.plot.examples(top.sel(neuron=5, rank=0)))
    assert first.tokens() == TOKENS[prompt][max(position - 1, 0) : position + 2]
    headings = [e.text for e in Page(ji.plot.examples(top)).elements if e.tag == "b"]
    assert headings == ["layer 1, neuron 5", "layer 1, neuron 9"]


def test_the_attention_view_holds_each_heads_pattern():
    model, prompt = tiny.load("gpt2"), [[5, 9, 2, 77]]
    cache = Plain(model).cache(prompt[0])
    every = list(np.ndindex(model.spec.layers, model.spec.heads))
    for heads in (None, [(2, 3), (0, 1)]):
        page = Page(ji.plot.explore_attention(model, prompt, heads))
        (attrs,) = [element.attrs for element in page.of("ji-attention")]
        stored = np.frombuffer(base64.b64decode(attrs["data-weights"]), "<u2").reshape(-1, 4, 4)
        expected = [cache["pattern", layer][:, head] for layer, head in heads or every]
        np.testing.assert_allclose(stored / int(attrs["data-whole"]), expected, atol=2e-5)
        assert page.tokens() == ["5", "9", "2", "77"]


def hostile_views(model, monkeypatch):
    title, values = "".join(HOSTILE), np.arange(len(HOSTILE), dtype=float)
    coords = {title: [title], "token": ("position", HOSTILE)}
    yield ji.plot.text(xr.DataArray([values], coords, (title, "position"), title), title=title)
    top = {name: ("rank", [3]) for name in ("value", "prompt", "position")}
    top |= {"context": (("rank", "offset"), [HOSTILE])}
    top |= {"context_value": (("rank", "offset"), [values])}
    yield ji.plot.examples(xr.Dataset(top, {"offset": range(-3, 3), title: title}), title=title)
    labels = "jaxinterp.loading.tokens.Codec.labels"
    monkeypatch.setattr(labels, lambda _, ids: [HOSTILE[token] for token in ids])
    yield ji.plot.explore_attention(model, [list(range(len(HOSTILE)))], [(0, 0)], title=title)


def test_users_text_stays_text_and_nothing_is_loaded(model, monkeypatch, tmp_path):
    for view in hostile_views(model, monkeypatch):
        view.save(tmp_path / "view.html")
        saved = (tmp_path / "view.html").read_text(encoding="utf-8")
        for page in (Page(view), Page(saved)):
            assert page.tokens() == HOSTILE
            assert page.of("ji-title")[0].text == "".join(HOSTILE)
            assert not {"img", "i", "link"} & {element.tag for element in page.elements}
            assert not {"src", "href", "onerror"} & {a for e in page.elements for a in e.attrs}
            assert page.of("mathjax_ignore") == page.of("tex2jax_ignore") == page.of("ji-view")
        assert not re.search(r"https?:|url\(|@import|fetch\(|innerHTML", saved)


def test_arrays_render_through_treescope_with_their_names_as_text(model):
    def shown(array):
        return array._repr_mimebundle_()["text/html"]

    def drawn(array):
        (packed,) = [
            element.text
            for element in Page(shown(array)).elements
            if element.tag == "script" and re.fullmatch(r"[\w+/=]+", element.text)
        ]
        return zlib.decompress(base64.b64decode(packed)).decode()

    stream = model.record(PROMPTS, ji.at("resid_post", layer=0))
    assert "embed: 96" in drawn(stream) and "embed: 96" in drawn((2 * stream).untag("prompt"))
    hostile = ji.named(np.ones((2, 3)), *HOSTILE[:2])
    assert not {"img", "b"} & {
        e.tag for e in Page(drawn(hostile)).elements + Page(shown(hostile)).elements
    }
    assert jax.eval_shape(lambda: stream)._repr_mimebundle_() == {}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: ji.plot.text([1, 2]), "Give model= and prompts="),
        (lambda m: ji.plot.text([1, 2], model=m, prompts="1+2="), r"\[5\] tokens"),
        (lambda m: ji.plot.text(["a"], model=m, prompts="1+2="), "Give numbers"),
        (lambda m: ji.plot.text(xr.DataArray([1.0], dims="layer")), "`position` axis"),
        (lambda m: ji.plot.text(xr.DataArray([1.0], dims="position")), "labelled=True"),
        (lambda m: ji.plot.text(xr.DataArray(np.ones(50_001), dims="position")), "Select fewer"),
        (lambda m: ji.plot.examples(xr.Dataset()), "ji.top_examples"),
        (lambda m: ji.plot.explore_attention(m, PROMPTS), "one length"),
        (lambda m: ji.plot.explore_attention(m, "1+2=", [(0, 4)]), "head=4"),
    ],
)
def test_bad_input_is_refused(model, call, message):
    with pytest.raises(ji.InputError, match=message):
        call(model)
