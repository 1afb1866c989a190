"""Runs an example through the package, and compares what it gives with the plain reference."""

import collections
import contextlib
import functools
import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import plain_edits as ref
import plain_metrics
import plain_selections as sel
import pytest
from language import grammar, one_shape, spelling
from plain import Plain

import jaxinterp as ji
from jaxinterp.engine import forward, readout
from jaxinterp.sweeps import noise

CELLS_CHECKED = 8  # of each sweep, spread evenly over it
# An entry may be off by this much, and by this share of its size. An estimate may by twice that.
ROUNDING = 1e-4
# In a mixed sweep, each logit that a metric adds up may also be off by this share of the largest
# change that the cell makes to any logit: twice the 1% that is typical.
MIXED_SHARE = 0.02
TIE = 2e-5  # between two router logits, and as a share of their size
STEP = 1e-7  # of a finite difference
SWEEPS = {"sweep": ji.sweep, "attribute": ji.attribute, "path_patch": ji.circuits.path_patch}


class Tied(Exception):
    """Two experts are so nearly tied for a token that float32 may rightly choose the other."""


class UntiedPlain(Plain):
    """The reference, which raises `Tied` where rounding could change the routing."""

    def experts(self, layer, x, hook):
        def watched(site, value):
            value = hook(site, value)
            if site == "router_logits":
                last, following = np.sort(-value).T[self.spec.mlps[layer].chosen - 1 :][:2]
                if (following - last < TIE * (1 + abs(last))).any():
                    raise Tied
            return value

        return super().experts(layer, x, watched)


@functools.cache
def _plain_model(family, dictionaries, dtype):
    return UntiedPlain(spelling.model(family, dictionaries, dtype))


def plain_model(world):
    return _plain_model(world.family, world.dictionaries, world.dtype)


def check(example, most_cells=CELLS_CHECKED):
    """Gives "compared", "refused" or "no reference", if the package did right.

    An entry whose routing is tied has no reference. If most are such, it gives "tied".
    """
    try:
        example = with_likely_answers(example)
    except Tied:
        return "tied"
    if example.tool == "attribute" and "router_logits" in example.edits[0].where.sites:
        with pytest.raises(ji.InputError):  # no gradient sees a change of routing
            computed(example)
        return "refused"
    # Values of one position go wherever they are put, so there is then nothing to compare with.
    binding = [
        reason
        for edit, reason in example.refusals
        if not (isinstance(reason, ref.Unpaired) and edit.given_as.startswith("own"))
    ]
    edits = [*example.edits, *example.background]
    forms = {edit.given_as for edit in edits if isinstance(edit, ref.Replace)}
    try:
        with engine_settings(example):
            result = computed(example)
    except ji.InputError:
        if not example.refusals and forms <= set(grammar.WHOLE_FORMS):
            raise
        return "refused"
    assert not binding, f"It was not refused, in spite of: {binding[0]}"
    if example.refusals:
        return "no reference"
    if example.tool in SWEEPS:
        check_coordinates(example, result)
        comparisons = cell_comparisons(example, result, most_cells)
    else:
        comparisons = (
            functools.partial(check_prompt, example, result, prompt)
            for prompt in example.world.prompts
        )
    outcomes = collections.Counter(map(outcome, comparisons))
    return "tied" if outcomes["tied"] > outcomes["compared"] else "compared"


def outcome(compare):
    try:
        compare()
    except Tied:
        return "tied"
    return "compared"


def with_likely_answers(example):
    """For accuracy, the unedited model's own answers: random ones would always score 0."""
    if example.metric is None or example.metric.name != "accuracy":
        return example
    plain, answers = plain_model(example.world), []
    for prompt, drawn in zip(example.world.prompts, example.metric.answers, strict=True):
        answers.append([])
        for _ in drawn:
            answers[-1].append(int(plain.logits([*prompt.tokens, *answers[-1]])[-1].argmax()))
    return replace(example, metric=replace(example.metric, answers=answers))


@contextlib.contextmanager
def engine_settings(example):
    """Puts the savings to work as they are in a large model, and spares some compiling."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(readout, "VOCAB_BLOCK", 40))
        if example.shares_prefixes:
            stack.enter_context(mock.patch.object(forward, "WORTH_SHARING_FLOPS", 0))
        if example.compiles_less:
            stack.enter_context(one_shape.tiles())
            stack.enter_context(mock.patch.object(noise, "is_needed", return_value=False))
        yield


def computed(example):
    world = example.world
    model, prompts = world.model, spelling.prompts(world.prompts)
    edits = [spelling.edit(world, edit) for edit in example.edits]
    if example.tool == "run":
        return np.asarray(model.run(prompts, edits).unwrap("prompt", "position", "vocab"))
    if example.tool == "measure":
        return ji.measure(model, prompts, edits, metric=spelling.metric(example.metric)).values
    edit = {"edit": dict(enumerate(edits))} if len(edits) > 1 else edits[0]
    call = functools.partial(SWEEPS[example.tool], model, prompts, edit, **options(example))
    return within_budget(call, example.memory)


def options(example):
    world = example.world
    given = {
        "k": {n: spelling.selection(world, cell) for n, cell in enumerate(example.cells.given)}
    }
    common = {
        "over": [given if isinstance(axis, list) else axis for axis in example.over],
        "metric": spelling.metric(example.metric),
        "background": [spelling.edit(world, edit) for edit in example.background],
    }
    if example.tool != "path_patch":
        return common | {"chunk": example.chunk}
    to = spelling.selection(world, example.to)
    return common | {"to": to, "through_mlps": example.through_mlps}


def within_budget(call, memory):
    """A budget that cannot hold one cell is doubled until it can."""
    try:
        return call(memory=memory)
    except ji.InputError as error:
        if memory is None or "over the memory budget" not in str(error):
            raise
    return within_budget(call, 2 * memory)


def runner(example, prompt, edits):
    """`run(following)`: the reference's logits for a prompt and those tokens."""
    return functools.cache(functools.partial(ref.logits, plain_model(example.world), prompt, edits))


def score(example, prompt, run, unedited):
    metric = example.metric
    answers = metric.answers[prompt.row], metric.others[prompt.row]
    return plain_metrics.score(metric.name, prompt.tokens, *answers, run, unedited)


def check_prompt(example, result, prompt):
    run = runner(example, prompt, example.edits)
    if example.tool == "run":
        logits = result[prompt.row, -len(prompt) :]
        np.testing.assert_allclose(logits, run(()), atol=ROUNDING, rtol=ROUNDING)
    else:
        check_score(result[prompt.row], example, prompt, run, runner(example, prompt, []))


def check_score(value, example, prompt, run, unedited, share=0.0):
    with contextlib.suppress(plain_metrics.Undefined):
        expected, metric = score(example, prompt, run, unedited), example.metric
        bound = ROUNDING * (1 + abs(expected))
        if share:
            answer, other = metric.answers[prompt.row], metric.others[prompt.row]
            followings = [tuple(answer[:-1]), tuple(other[:-1])] if example.is_followed else [()]
            change = max(abs(run(tokens) - unedited(tokens)).max() for tokens in followings)
            terms = {"function": len(prompt), "logit_diff": len(answer) + len(other)}
            bound += share * change * terms.get(metric.name, len(answer))
        assert abs(value - expected) <= bound, f"prompt {prompt.row}: {value} for {expected}"


def check_estimate(value, example, prompt, edit, unedited):
    """An attribution is the baseline plus the metric's slope in the strength of the edit."""

    def estimate(name, answers):
        def at(run):
            return plain_metrics.score(name, prompt.tokens, *answers, run, unedited)

        def slope(step):
            edits = [*example.background, ref.Weakened(edit, step)]
            return (at(runner(example, prompt, edits)) - at(unedited)) / step

        up, down = slope(STEP), slope(-STEP)
        if abs(up - down) > 0.01 * (1 + abs(at(unedited) + (up + down) / 2)):
            raise plain_metrics.Undefined  # a kink, such as a tie for the top logit
        return at(unedited), (up + down) / 2

    with contextlib.suppress(plain_metrics.Undefined):
        metric = example.metric
        answers = metric.answers[prompt.row], metric.others[prompt.row]
        if metric.name == "indirect_effect":  # which is its formula of two such estimates
            (_, ours), (_, theirs) = (estimate("log_prob", (each, each)) for each in answers)
            expected = (np.expm1(theirs) + np.expm1(-ours)) / 2
        else:
            expected = sum(estimate(metric.name, answers))
        bound = 2 * ROUNDING * (1 + abs(expected))
        assert abs(value - expected) <= bound, f"prompt {prompt.row}: {value} for {expected}"


def check_coordinates(example, result):
    world, cells = example.world, example.cells
    assert result.dims == (*cells.dims, "prompt")
    for axis in {"layer", *sel.UNITS} & set(result.dims):
        size, labels = world.common_sizes(cells.where)[axis], result[axis].values.tolist()
        for index in set(range(size)) - set(labels):
            assert not world.touched(cells.edit({axis: index}).where, example.is_followed)
        if isinstance(cells.where, sel.At):
            site, every = cells.where.site, range(size)
            if axis == "layer" and sel.is_irregular(world.spec, site):
                every = sorted(world.layers(cells.where, site))
            listed = [index % size for index in cells.where.listed(axis) or every]
            assert labels == list(dict.fromkeys(listed))
    for axis, (by_label, _) in cells.tokens.items():
        assert list(map(str, result[axis].values)) == list(by_label)


def cell_comparisons(example, result, most_cells):
    """Checks the baseline and which cells are NaN, and yields a check for each other entry."""
    world, cells = example.world, example.cells
    base_runs = [runner(example, prompt, example.background) for prompt in world.prompts]
    for prompt, unedited in zip(world.prompts, base_runs, strict=True):
        with contextlib.suppress(Tied):
            check_score(result.baseline.values[prompt.row], example, prompt, unedited, unedited)
    for place in some_places(result, most_cells):
        index = dict(zip(result.dims, place, strict=False))
        index |= {a: int(result[a].values[index[a]]) for a in index if a not in cells.tokens}
        edit = cells.edit(index)
        is_inside = world.touched(edit.where, example.is_followed)
        is_inside = is_inside or ("k" in index and cells.exists(index))
        for prompt, unedited in zip(world.prompts, base_runs, strict=True):
            value = result.values[(*place, prompt.row)]
            if not is_inside or edit.where.lacking(prompt):
                assert np.isnan(value), f"cell {index} lies outside prompt {prompt.row}"
            else:
                yield functools.partial(check_cell, value, example, prompt, edit, unedited)


def some_places(result, count):
    """Cells spread evenly over a sweep, and the two that it says have the largest effects."""
    every = list(itertools.product(*map(range, result.shape[:-1])))
    effects = np.nan_to_num(abs(result.values - result.baseline.values)).max(-1).ravel()
    picked = [*np.linspace(0, len(every) - 1, count).astype(int), *effects.argsort()[-2:]]
    return [every[number] for number in np.unique(picked)]


def check_cell(value, example, prompt, edit, unedited):
    if example.tool == "attribute":
        return check_estimate(value, example, prompt, edit, unedited)
    run = runner(example, prompt, [*example.background, edit])
    if example.tool == "path_patch":
        plain, path = plain_model(example.world), (example.to, example.through_mlps)
        run = functools.partial(ref.path_logits, plain, prompt, edit, *path, example.background)
    # A model with experts never takes the difference form.
    has_experts = "expert_out" in sel.sites_of(example.world.spec)
    share = MIXED_SHARE if example.world.dtype == "mixed" and not has_experts else 0
    return check_score(value, example, prompt, functools.cache(run), unedited, share)
