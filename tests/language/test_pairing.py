"""Which token, layer or head of a source, a reference or a recording goes where."""

import pickle

import jax
import numpy as np
import pytest
import tiny
from language import one_shape
from plain import Plain

import jaxinterp as ji

TEXTS = ["12+34=", "50+27=", "8+61="]
BASE = ji.Prompts(TEXTS, positions={"big": [3, 1, 3]})
SOURCE = ji.Prompts(["41+34=", "13+27=", "25+61="], positions={"big": [1, 3, 3]})
REFERENCES = ["41+34=", "13+27=", "25+61=", "1+2+3=", "7+8+9="]
METRIC = ji.metrics.logit_diff(["46", "77", "69"], ["75", "40", "86"])
FIRST = ji.at("resid_pre", layer=0)
BIG = ji.at("resid_pre", layer=0, position="big")


@pytest.fixture(scope="module", autouse=True)
def tiles_of_one_shape():
    with one_shape.tiles():
        yield


@pytest.fixture(scope="module")
def model():
    return ji.load("embedded")


def measure(model, *edits, prompts=BASE):
    return ji.measure(model, prompts, *edits, metric=METRIC).values


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=6e-3, rtol=0)


@pytest.mark.parametrize("kind", [ji.patch, ji.mean])
def test_a_given_cell_is_that_edit_alone(model, kind):
    cells = {"big": BIG, "third": ji.at("resid_pre", layer=0, position=3)}
    found = ji.sweep(model, BASE, kind(FIRST, SOURCE), over={"k": cells}, metric=METRIC)
    for label, where in cells.items():
        close(found.sel(k=label), measure(model, kind(where, SOURCE)))
    if kind is ji.patch:
        close(found.sel(k="big")[:2], [21.86, -10.51])


def test_cells_that_name_one_token_in_two_ways_are_each_estimated_as_alone(model):
    parts = {str(p): ji.at("resid_pre", layer=0, position=p) for p in ("big", 3)}
    both = ji.at("resid_pre", layer=0, position=["big", 3])
    for where, over in ((both, "position"), (FIRST, {"k": parts})):
        found = ji.attribute(model, BASE, ji.patch(where, SOURCE), over=over, metric=METRIC)
        for cell, part in zip(found, parts.values(), strict=True):
            alone = ji.attribute(model, BASE, ji.patch(part, SOURCE), over="layer", metric=METRIC)
            close(cell, alone[0])


def test_each_part_of_a_union_keeps_its_own_reading(model):
    a, b = ji.at("resid_pre", layer=0, position=[1, 3]), ji.at("resid_pre", layer=3, position="big")
    close(measure(model, ji.patch(a | b, SOURCE))[:2], [-28.18, -17.97])
    with pytest.raises(ji.InputError, match="token 3 is named 'big', and also counted from the"):
        measure(model, ji.patch(a | BIG, SOURCE))


def test_a_swept_position_is_found_in_the_references_as_it_is_labelled(model):
    edit = ji.mean(ji.at("resid_pre", layer=1), REFERENCES)
    found = ji.sweep(model, TEXTS, edit, over="position", metric=METRIC)
    close(found.sel(position=1)[:2], [31.34, 20.39])


@pytest.mark.parametrize(
    "change",
    [
        lambda values: values,
        lambda values: 1.0 * values + 1,
        lambda values: values[{"prompt": 1}],
        lambda values: values.order_as("embed", "position", "prompt"),
    ],
)
def test_padding_is_never_patched_in(model, change):
    recording = change(model.record(["4+5+6=", "41+34="], FIRST))
    with pytest.raises(ji.InputError, match=r"differ in length|padding"):
        model.run(["12+34=", "1+2+3="], ji.patch(FIRST, recording))


def test_a_recording_keeps_its_names_and_is_refused_once_it_has_lost_them(model):
    recording = model.record(SOURCE, FIRST)
    for kept in (recording, pickle.loads(pickle.dumps(recording))):
        close(measure(model, ji.patch(BIG, kept))[:2], [21.86, -10.51])
    for lost in (1 * recording, jax.tree.map(lambda x: x, recording)):
        with pytest.raises(ji.InputError, match="no longer know"):
            measure(model, ji.patch(BIG, lost))


def test_recorded_heads_go_to_the_heads_that_they_came_from(model):
    def heads(*listed):
        return ji.at("z", layer=0, head=listed)

    recording = model.record(SOURCE, heads(2, 0, 1))
    for where in (heads(0, 1, 2), heads(1)):
        close(measure(model, ji.patch(where, recording)), measure(model, ji.patch(where, SOURCE)))
    with pytest.raises(ji.InputError, match="lack head 3"):
        measure(model, ji.patch(heads(1, 2, 3), recording))
    with pytest.raises(ji.InputError, match="no longer know"):
        measure(model, ji.patch(heads(0, 1, 2), 1 * recording))


@pytest.mark.parametrize(
    ("axis", "old", "new"), [("head", [0, 1], [2, 3]), ("position", [1, 2], [3, 4])]
)
def test_values_move_to_other_indices_one_at_a_time_or_once_renamed(model, axis, old, new):
    def where(indices):
        return ji.at("z", layer=0, **{axis: indices})

    recording, axes = model.record(SOURCE, where(old)), ("prompt", "position", "head", "head_dim")
    with pytest.raises(ji.InputError, match="were recorded at"):
        measure(model, ji.patch(where(new), recording))
    found = measure(model, ji.patch(where(new), ji.named(recording.unwrap(*axes), *axes)))
    each = [
        ji.patch(where(b), model.record(SOURCE, where(a))) for a, b in zip(old, new, strict=True)
    ]
    close(found, measure(model, each))


def test_the_zeros_outside_a_recorded_selection_are_not_patched_in(model):
    parts = ji.at("z", layer=0, head=0, position=1) | ji.at("z", layer=0, head=1, position=3)
    box = ji.at("z", layer=0, head=[0, 1], position=[1, 3])
    for kind, record in ((ji.patch, model.record), (ji.mean, model.record_mean)):
        values = record(SOURCE, parts)
        close(measure(model, kind(parts, values)), measure(model, kind(parts, SOURCE)))
        with pytest.raises(ji.InputError, match="only zeros"):
            measure(model, kind(box, values))


def test_a_recorded_mean_is_not_read_at_a_position_that_it_has_mixed(model):
    means = model.record_mean(REFERENCES, ji.at("resid_pre", layer=1))
    last, second = (ji.at("resid_pre", layer=1, position=i) for i in (-1, 1))
    close(measure(model, ji.mean(last, means)), measure(model, ji.mean(last, REFERENCES)))
    with pytest.raises(ji.InputError, match="needs token 1"):
        measure(model, ji.mean(second, means))


def test_readings_may_differ_between_traced_heads(model):
    flags = ji.named(np.arange(4) == 0, "head")

    def logits(flags):
        named = ji.at("z", layer=0, position="big", mask=flags)
        edit = ji.patch(named | ji.at("z", layer=1, position=3), SOURCE)
        return model.run(BASE, edit).unwrap("prompt", "position", "vocab")

    close(jax.jit(logits)(flags), logits(flags))


def test_the_lens_and_probes_label_a_recording_with_its_own_indices(model):
    def lens(values):
        return ji.lens.residual(model, values, tokens=[46])

    whole = model.record(TEXTS, ji.at("resid_post"))
    part = model.record(TEXTS, ji.at("resid_post", layer=[1, 2, -1], position=[-1, 1]))
    expected = lens(whole).isel(layer=1, position=1)
    close(lens(part).sel(layer=1, position=1), expected)
    close(lens(1 * whole).sel(layer=1, position=1), expected)
    for lost in (1 * part, whole[{"layer": slice(1, 4)}], part.order_as(*sorted(part.named_shape))):
        with pytest.raises(KeyError):
            lens(lost).sel(layer=1)

    prompts = [f"{a}+{b}=" for a in range(10, 15) for b in (20, 31, 42, 53)]
    values = model.record(prompts, ji.at("z", layer=[3, 1], head=[2], position=-1))
    labels, quick = np.arange(20) % 2, ji.probes.Settings(steps=2, control=False)
    found = ji.probes.fit(values, labels, settings=quick)
    assert (found.layer.values.tolist(), found["head"].values.tolist()) == ([3, 1], [2])
    with pytest.raises(KeyError):
        ji.probes.fit(1 * values, labels, settings=quick).sel(layer=1)


def test_the_lens_and_probes_read_nothing_from_padding(model):
    values = model.record(["1+2+3=", "12+34="] * 10, ji.at("resid_post", layer=0))
    found = ji.lens.residual(model, values, top=1).isel(rank=0)
    assert found.position.values.tolist() == list(range(-7, 0))
    assert np.isnan(found[:2]).values.tolist() == [[False] * 7, [True] * 2 + [False] * 5]
    quick = ji.probes.Settings(steps=2)
    with pytest.warns(UserWarning, match="no token at the first 2 positions"):
        probes = ji.probes.fit(values, [0, 1] * 10, settings=quick, groups=range(20))
    assert np.isnan(probes.score).values.tolist() == [True] * 2 + [False] * 5


def test_misuses_name_the_call_to_use(model):
    def score(factor):
        return measure(model, ji.scale(FIRST, factor)).sum()

    with pytest.raises(ji.InputError, match=r"Model\.run|ji\.score"):
        jax.grad(score)(1.0)
    with pytest.raises(TypeError, match="unwrap"):
        ji.patch(FIRST, np.asarray(model.record(SOURCE, FIRST)))


@pytest.mark.parametrize(("family", "suffix"), [("qwen3", "_unnormed"), ("llama", "")])
def test_hook_q_and_hook_k_come_before_any_norm(family, suffix):
    model, prompt = tiny.load(family), [5, 9, 2]
    found = model.record([prompt], ji.at("blocks.1.attn.hook_q") | ji.at("blocks.1.attn.hook_k"))
    for site in ("q" + suffix, "k" + suffix):
        values = found[site].unwrap("prompt", "position", "head", "head_dim")[0]
        np.testing.assert_allclose(values, Plain(model).cache(prompt)[site, 1], atol=1e-4)

    def hook(site, layer, value):
        return value + ((site, layer) == ("q" + suffix, 1))

    cells, edit = {"k": {"all": ji.at("blocks.1.attn.hook_q")}}, ji.add("blocks.1.attn.hook_q", 1)
    swept = ji.sweep(model, [prompt], edit, over=cells, metric=ji.metrics.logit_diff(1, 2))
    logits = Plain(model).logits(prompt, hook)[-1]
    np.testing.assert_allclose(swept, logits[1] - logits[2], atol=1e-4)


@pytest.mark.parametrize("combined", [False, True])
def test_a_subspace_patch_refuses_a_recording_of_part_of_each_vector(model, combined):
    whole, direction = ji.at("mlp_post", layer=1), np.linspace(1, 2, model.spec.neurons)
    where = ji.at("mlp_post", layer=1, neuron=[3, 5])
    if combined:
        where |= ji.at("mlp_post", layer=1, position=0)
    for recorded in (model.record(SOURCE, where), 1 * model.record(SOURCE, where)):
        with pytest.raises(ji.InputError, match="a subspace reads all"):
            measure(model, ji.patch(where, recorded, subspace=direction))
    expected = measure(model, ji.patch(where, SOURCE, subspace=direction))
    found = measure(model, ji.patch(where, model.record(SOURCE, whole), subspace=direction))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_subspace_patch_checks_the_entries_that_it_reads_but_does_not_edit(model):
    where, rest = ji.at("z", layer=1, head_dim=0), list(range(3, model.spec.head_dim))
    repeated, swapped = (
        model.record(SOURCE, ji.at("z", layer=1, head_dim=[*first, *rest]))
        for first in ([0, 1, 1], [0, 2, 1])
    )
    for values, message in ((repeated, "a subspace reads all"), (1 * swapped, "which is which")):
        with pytest.raises(ji.InputError, match=message):
            measure(model, ji.patch(where, values, subspace=np.ones(model.spec.head_dim)))


def test_a_traced_index_takes_the_value_recorded_at_that_index(model):
    def logits(head, values):
        return model.run(BASE, ji.patch(ji.at("z", layer=0, head=head), values)).data_array

    recording = model.record(SOURCE, ji.at("z", layer=0, head=[2, 0, 1, 3]))
    close(jax.vmap(lambda head: logits(head, recording))(np.array([2]))[0], logits(2, SOURCE))
    with pytest.raises(ji.InputError, match="which is which"):
        jax.vmap(lambda head: logits(head, 1 * recording))(np.array([2]))
    some = model.record(SOURCE, ji.at("z", layer=0, head=[2, 0]))
    with pytest.raises(ji.InputError, match="may be any head"):
        jax.vmap(lambda heads: logits(heads, some))(np.array([[0, 2]]))


def test_the_zeros_of_a_masked_recording_are_refused_after_arithmetic_too(model):
    where = ~BIG & FIRST
    recorded = 1 * model.record(SOURCE, where)
    for edit in (ji.mean(where, recorded), ji.patch(FIRST, recorded)):
        with pytest.raises(ji.InputError, match="only zeros"):
            measure(model, edit)
    own = ji.patch(where, 1 * model.record(BASE, where))
    np.testing.assert_allclose(measure(model, own), measure(model), atol=1e-4)


def test_a_mean_recorded_over_only_some_of_the_references_is_refused(model):
    where = BIG | ji.at("resid_pre", layer=1, position=-1)
    with pytest.raises(ji.InputError, match="only some prompts' values"):
        measure(
            model, ji.mean(FIRST & ji.at("resid_pre", position=1), model.record_mean(SOURCE, where))
        )
    same_in_all = ji.at("resid_pre", layer=0, position=1) | ji.at("resid_pre", layer=1, position=-1)
    found = measure(model, ji.mean(same_in_all, model.record_mean(SOURCE, same_in_all)))
    np.testing.assert_allclose(found, measure(model, ji.mean(same_in_all, SOURCE)), atol=1e-4)


def test_a_name_that_the_references_lack_is_refused_on_either_side_of_a_union(model):
    for where in (BIG | FIRST, FIRST | BIG):
        with pytest.raises(ji.InputError, match="do not name the position 'big'"):
            measure(model, ji.mean(where, REFERENCES))


def test_a_recording_at_each_prompts_own_position_is_averaged_as_it_stands(model):
    def at(*positions):
        by_prompt = [ji.named(np.array(each), "prompt") for each in positions]
        return ji.at("resid_pre", layer=0, position=by_prompt)

    own = at([3, 1, 3])
    values = model.record(BASE, own)
    close(measure(model, ji.mean(own, values)), measure(model, ji.mean(BIG, BASE)))
    twice = at([3, 1, 3], [3, 2, 1])
    with pytest.raises(ji.InputError, match="one token of prompt 0"):
        measure(model, ji.mean(twice, model.record(BASE, twice)))


@pytest.mark.parametrize("tool", [ji.sweep, ji.attribute])
def test_given_cells_may_leave_out_a_site_of_the_edit(model, tool):
    heads, both = ji.at("z", layer=1), ji.at("z") | ji.at("mlp_out")
    values = {site: 1 * value for site, value in model.record(SOURCE, both).items()}
    found, alone = (
        tool(model, BASE, edit, over={"k": {"heads": heads}}, metric=METRIC)
        for edit in (ji.patch(both, values), ji.patch(ji.at("z"), SOURCE))
    )
    close(found, alone)
