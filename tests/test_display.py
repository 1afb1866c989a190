import jax
import tiny

import jaxinterp as ji


def test_a_model_shows_its_axes_and_keeps_its_name_as_text():
    network = tiny.load("llama").network
    model = ji.Model(network, name="<script>")
    count = sum(weight.size for weight in jax.tree.leaves(model))
    for shown in (repr(model), model._repr_html_()):
        assert f"{count:,} in float32" in shown and "48 (gated silu)" in shown
    assert "<script>" in repr(model) and "<script>" not in model._repr_html_()
