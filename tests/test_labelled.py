import jax
import numpy as np
import pytest
import tiny
import xarray as xr
from plain import Plain

import jaxinterp as ji
from jaxinterp.resolve.labelled import as_recording

PROMPTS = [[5, 9, 2, 77, 31, 8], [60, 3, 8]]


def test_indices_are_the_models_and_padding_is_nan():
    model = tiny.load("gpt2")
    where = ji.at("mlp_post", layer=[2, 0], neuron=[7, -1])
    found = model.record(PROMPTS, where, labelled=True)
    assert found.dims == ("layer", "prompt", "position", "neuron")
    assert found.position.values.tolist() == [-6, -5, -4, -3, -2, -1]
    assert found.token.values[1].tolist() == ["", "", "", "60", "3", "8"]
    expected = Plain(model).cache(PROMPTS[1])["mlp_post", 2][:, 47]
    np.testing.assert_allclose(
        found.sel(layer=2, neuron=47, prompt=1), [*[np.nan] * 3, *expected], atol=1e-5
    )
    mean = model.record_mean(PROMPTS, where, labelled=True)
    np.testing.assert_allclose(mean, found.mean("prompt"), atol=1e-6)
    assert mean.token.values.tolist() == ["5", "9", "2", "", "", "8"]


def test_a_dropped_axis_keeps_its_label_and_tokens_are_text():
    model = ji.load("embedded")
    prompts = ji.Prompts(["12+34=", "7*8="], positions={"op2": ["34", "8"]})
    where = ji.at("z", layer=-1, head=1, position="op2") | ji.at("embed")
    found = model.record(prompts, where, labelled=True)
    z = found["z"]
    assert (z.layer, z.head_dim.size, z["head"], z.position) == (3, model.spec.head_dim, 1, "op2")
    assert z.token.values.tolist() == ["34", "8"]
    assert "layer" not in found["embed"].coords
    assert found["embed"].token.sel(position=2).values.tolist() == ["+", "*"]


def test_padded_keys_and_what_lies_outside_a_selection_are_nan():
    model = tiny.load("gpt2")
    pattern = model.record(PROMPTS, ji.at("pattern", layer=1, position=-1), labelled=True)
    assert pattern.key_token.sel(prompt=1, key_position=-3) == "60"
    assert (pattern.isnull() == (pattern.key_token == "")).all()
    where = ji.at("mlp_post", layer=0, neuron=3) | ji.at("mlp_post", layer=2, neuron=5, position=-1)
    found = model.record(PROMPTS, where, labelled=True)
    assert found.count(["prompt", "position"]).values.tolist() == [[9, 0], [0, 2]]
    mean = model.record_mean(PROMPTS, where, labelled=True)
    np.testing.assert_allclose(mean, found.mean("prompt"), atol=1e-6)


def test_the_lens_takes_a_labelled_recording_and_any_part_of_it():
    model, where = tiny.load("gpt2"), ji.at("resid_post", layer=[2, 0])
    expected = ji.lens.residual(model, model.record(PROMPTS, where), tokens=[4, 9])
    stream = model.record(PROMPTS, where, labelled=True)
    found = ji.lens.residual(model, stream, tokens=[4, 9])
    xr.testing.assert_allclose(found.drop_vars(["prompt", "input_token"]), expected)
    part = {"layer": 0, "prompt": [1], "position": -2}
    some = ji.lens.residual(model, stream.sel(part), tokens=[4, 9])
    xr.testing.assert_allclose(some, found.sel(part), atol=1e-5)
    assert some.input_token.values.tolist() == ["3"]
    with pytest.raises(ji.InputError, match="out of order"):
        ji.lens.residual(model, stream.isel(embed=slice(None, None, -1)))


def test_a_nan_at_a_token_is_not_taken_for_padding():
    stream = tiny.load("gpt2").record(PROMPTS, ji.at("resid_post", layer=[2, 0]), labelled=True)
    stream.loc[{"prompt": 0, "position": -1}] = np.nan
    recording = as_recording(stream)
    assert recording.padding.sum(1).tolist() == [0, 3]
    assert recording.coordinates["layer"] == [2, 0]
    values = np.asarray(recording.values.unwrap(*stream.dims))
    assert np.isnan(values[:, 0, -1]).all() and not values[:, 1, :3].any()


def test_labels_cannot_be_traced():
    def record(head):
        return tiny.load("gpt2").record(PROMPTS, ji.at("z", layer=0, head=head), labelled=True)

    with pytest.raises(ji.InputError, match="cannot be traced"):
        jax.jit(record)(1)
