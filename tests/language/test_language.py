"""`run`, `measure`, `sweep`, `attribute` and `path_patch` against the plain reference.

JAXINTERP_EXAMPLES is how many calls to draw, and JAXINTERP_SEED gives another series of them.
JAXINTERP_SHARD=0/2 runs the first of two shares of the models, and JAXINTERP_FAMILIES=olmoe,mixtral
draws on those alone. An example follows from its number and these variables, so one that fails can
be run alone by its test's name.
"""

import collections
import gc
import os

import jax
import jax.extend
import plain_edits as ref
import plain_selections as sel
import pytest
import tiny
from language import checks, examples, grammar

import jaxinterp as ji
from jaxinterp.interventions import sites

EXAMPLES = int(os.environ.get("JAXINTERP_EXAMPLES", examples.SHORT_RUN))
SEED = int(os.environ.get("JAXINTERP_SEED", "0"))
SHARD, SHARDS = map(int, os.environ.get("JAXINTERP_SHARD", "0/1").split("/"))
FAMILIES = os.environ.get("JAXINTERP_FAMILIES", ",".join(tiny.FAMILIES)).split(",")
MOST_ATTEMPTS = 8  # at an example whose routing is not tied
MOST_PROGRAMS = 2500  # a long run would otherwise use up the memory maps that Linux allows

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(rounding noise|NaN or infinite|no generated token)"
)


def numbers_by_model():
    """The examples of one model run together, since they share compiled code."""
    by_model = collections.defaultdict(list)
    for number in range(EXAMPLES):
        by_model["-".join(filter(None, examples.model_of(number, SEED, FAMILIES)))].append(number)
    return [
        pytest.param(number, id=f"{number}-{examples.TOOLS[number % len(examples.TOOLS)]}-{model}")
        for model in list(by_model)[SHARD::SHARDS]
        for number in by_model[model]
    ]


@pytest.mark.parametrize("number", numbers_by_model())
def test_the_package_agrees_with_the_reference(number, record_property):
    if len(jax.extend.backend.get_backend().live_executables()) > MOST_PROGRAMS:
        jax.clear_caches()
        gc.collect()
    for attempt in range(MOST_ATTEMPTS):
        example = examples.example(number, SEED, FAMILIES, attempt)
        print(example)
        outcome = checks.check(example)
        record_property("outcome", outcome)
        if outcome != "tied":
            return
    pytest.fail("The routing was tied in every attempt, so nothing was compared.")


@pytest.fixture(scope="module")
def accepted():
    """Of three rounds of examples, those that the reference does not refuse, by number."""
    drawn = {number: examples.example(number) for number in range(3 * len(examples.TOOLS))}
    accepted = {number: example for number, example in drawn.items() if not example.refusals}
    assert 0.8 * len(drawn) < len(accepted) < len(drawn)
    return accepted


def has_everything(example):
    """Answers of several tokens, unequal lengths, a mask, edited features and mixed precision."""
    world, edits = example.world, [*example.edits, *example.background]
    return (
        (example.is_followed or example.tool == "run")
        and len(set(world.lengths)) > 1
        and any(examples.has_mask(edit.where) for edit in edits)
        and any(edit.where.sites & set(world.feature_sites) for edit in edits)
        and world.dtype == "mixed"
    )


@pytest.mark.parametrize("tool", sorted(set(examples.TOOLS)))
def test_a_tenth_of_each_tools_examples_have_everything_together(accepted, tool):
    flags = [has_everything(example) for example in accepted.values() if example.tool == tool]
    assert sum(flags) >= len(flags) / 10 > 0


def test_a_short_run_has_every_family_site_edit_and_metric(accepted):
    short = [example for number, example in accepted.items() if number < examples.SHORT_RUN]
    sweeps = [example for example in short if example.tool == "sweep"]
    assert {example.world.family for example in sweeps} == set(tiny.FAMILIES)
    assert {site for example in sweeps for site in example.cells.where.sites} > set(sites.SITES)
    assert {example.metric.name for example in sweeps} == set(grammar.METRICS)
    kinds = {type(edit) for example in short for edit in example.edits}
    assert kinds >= {ref.Patch, ref.Mean, ref.Zero, ref.Add, ref.Scale, ref.Noise, ref.Apply}
    assert kinds >= {ref.ProjectOut, ref.Set, ref.LastToken}
    assert any(map(has_everything, short))


def test_the_grammar_knows_every_site():
    for family in tiny.FAMILIES:
        model = tiny.load(family)
        known = sel.sites_of(model.spec)
        for site in sites.SITES:
            if site not in known:
                with pytest.raises(ji.InputError):
                    model.record([[1]], site)
