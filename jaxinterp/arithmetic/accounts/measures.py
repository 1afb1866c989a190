"""The headline figures of result gain and replacement, and the verdicts on them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from jaxinterp.arithmetic.accounts import gain, stages
from jaxinterp.arithmetic.accounts.rivals import ACCOUNTS, DICTIONARIES, EQUAL_SIZE
from jaxinterp.arithmetic.claims import Claim
from jaxinterp.arithmetic.estimates import UNKNOWN, Estimate, exactly, judge, together
from jaxinterp.arithmetic.pipeline import TaskRun

MOST = 0.8  # of the way between the accuracy with the neurons' means and the ceiling

# Each scored account's dotted name in the summary.
KEYS = {
    **{name: f"replacement.{name}" for name in ACCOUNTS},
    **{EQUAL_SIZE[name]: f"replacement_equal_size.{name}" for name in DICTIONARIES},
    "ceiling": "replacement_ceiling",
    "exact": "replacement_exact",
}
FITTED = "replacement_share"  # of the late neurons
HEADLINES: tuple[str, ...] = ("result_gain", "result_gain_untrained", *KEYS.values(), FITTED)

_WAY = f"{MOST} of the way from the neurons' means to the ceiling"
CLAIMS = {
    "result_gain": Claim(
        "The top neurons carry the result, beyond the inputs",
        f"share with a result gain above {gain.THRESHOLD}",
        "an untrained model",
    ),
    "labels_real": Claim(
        "A neuron's own heuristics describe what it does",
        "accuracy with the neurons replaced by their labels",
        "the labels of other neurons, or the means",
    ),
    "labels_sufficient": Claim("Those heuristics suffice", "the same accuracy", _WAY),
    "labels_necessary": Claim(
        "The direct path to the logits needs them", "accuracy lost without what they explain", _WAY
    ),
    "indicators_sufficient": Claim(
        "A few of any heuristics a neuron suffice", "accuracy with the best indicators", _WAY
    ),
    "waves_sufficient": Claim("A few waves a neuron suffice", "accuracy with the best waves", _WAY),
    "waves_better": Claim(
        "Waves are the better code",
        "accuracy with the best waves",
        "as many indicators, from dictionaries of equal size",
    ),
}


def accuracies(replaced: xr.Dataset, rng: np.random.Generator) -> dict[str, Estimate]:
    """Estimate each account's accuracy, by its summary name, with paired draws."""
    correct = replaced["correct"]
    return together(rng, {key: correct.sel(account=name).values for name, key in KEYS.items()})


def measure(run: TaskRun, rng: np.random.Generator) -> dict[str, Estimate]:
    """Estimate result gain and replacement, running either stage if it is missing."""
    trained, untrained = gain.gains(stages.result_gain(run).transpose("model", "neuron"))
    shares = together(rng, {"result_gain": trained, "result_gain_untrained": untrained})
    replaced = stages.replacement(run)
    fitted = exactly(replaced.sizes["neuron"] / len(stages.late_neurons(run)[0]))
    return shares | accuracies(replaced, rng) | {FITTED: fitted}


def ceiling(figures: Mapping[str, Estimate]) -> Estimate:
    """Take the higher ceiling, since fits ignore the harm that ablation does to later neurons."""
    return max(figures[KEYS["ceiling"]], figures[KEYS["exact"]], key=lambda one: one.value)


def claims(figures: Mapping[str, Estimate]) -> dict[str, dict[str, Any]]:
    mean, swapped, labels, without, indicators, waves = (figures[KEYS[name]] for name in ACCOUNTS)
    top = ceiling(figures)
    span = top - mean
    most = Estimate(MOST * span.value, MOST * span.draws)

    def goes_most_of_the_way(estimate: Estimate, bar: Estimate) -> dict[str, Any]:
        # Where the neurons themselves do no better than their means, anything would pass.
        return judge(estimate, bar) if span.interval[0] > 0 else judge(UNKNOWN, UNKNOWN)

    enough = Estimate(mean.value + most.value, mean.draws + most.draws)
    equal = {name: figures[KEYS[EQUAL_SIZE[name]]] for name in DICTIONARIES}
    return {
        "result_gain": judge(figures["result_gain"], figures["result_gain_untrained"]),
        "labels_real": judge(labels, swapped, mean),
        "labels_sufficient": goes_most_of_the_way(labels, enough),
        "labels_necessary": goes_most_of_the_way(top - without, most),
        "indicators_sufficient": goes_most_of_the_way(indicators, enough),
        "waves_sufficient": goes_most_of_the_way(waves, enough),
        "waves_better": judge(equal["waves"], equal["indicators"]),
    }
