"""How far sweeps in float32 and in mixed precision are from float64, on real models.

Mixed passes where its root-mean-square error is under 2% of the effects' or within 1.5 times
float32's, its Spearman correlation is above 0.999 wherever float32's is, and the error that each
dtype reports is at least 0.8 of the true one. Exits with 1 otherwise.
"""

import argparse
import itertools
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from scipy.stats import spearmanr

import jaxinterp as ji

MODELS = ("openai-community/gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct")
NAMES = (("Mary", "John"), ("Tom", "James"), ("Dan", "Martin"), ("Paul", "Anna"))
TEMPLATE = "When {} and {} went to the store, {} gave a drink to"
METRICS = ("logit_diff", "indirect_effect")
NEURONS = 96

Key = tuple[str, str]  # what is swept, and the metric


class Found(NamedTuple):
    effects: np.ndarray
    reported: float


def sweeps(model: ji.Model) -> Iterator[tuple[Key, Found]]:
    """Patching from prompts in which the other person gives the drink."""
    base = [TEMPLATE.format(a, b, b) for a, b in NAMES]
    source = [TEMPLATE.format(a, b, a) for a, b in NAMES]
    answers, others = ([f" {pair[i]}" for pair in NAMES] for i in (0, 1))
    layers = np.linspace(0, model.spec.layers - 1, 6).round().astype(int)
    neurons = np.linspace(0, model.spec.neurons - 1, NEURONS // len(layers)).astype(int)
    selections = {
        "heads": (ji.at("z", layer=layers), "head"),
        "residual": (ji.at("resid_post", layer=layers[:-1], position=range(-5, 0)), "position"),
        "neurons": (ji.at("mlp_post", layer=layers, neuron=neurons, position=-1), "neuron"),
    }
    for (name, (where, axis)), metric in itertools.product(selections.items(), METRICS):
        edit, scored = ji.patch(where, source), getattr(ji.metrics, metric)(answers, others)
        found = ji.sweep(model, base, edit, over=("layer", axis), metric=scored)
        effects = (found - found.baseline).values.ravel().astype(float)
        yield (name, metric), Found(effects, found.attrs["noise"])


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean()))


def compare(name: str) -> Iterator[tuple[list[str], bool]]:
    found = {dtype: dict(sweeps(ji.load(name, dtype=dtype))) for dtype in ("float32", "mixed")}
    with jax.enable_x64():
        exact = dict(sweeps(ji.load(name, dtype="float64")))
    for key, (truth, _) in exact.items():
        errors = {dtype: rms(each[key].effects - truth) for dtype, each in found.items()}
        ranks = {dtype: spearmanr(each[key].effects, truth)[0] for dtype, each in found.items()}
        reported = [found[dtype][key].reported / errors[dtype] for dtype in found]
        passes = (
            errors["mixed"] < max(0.02 * rms(truth), 1.5 * errors["float32"])
            and (ranks["mixed"] > 0.999 or ranks["float32"] <= 0.999)
            and min(reported) >= 0.8
        )
        cells = [f"{errors[dtype] / rms(truth):.3%}" for dtype in found]
        cells += [f"{ranks[dtype]:.5f}" for dtype in found]
        cells += [f"{ratio:.2f}" for ratio in reported]
        yield [name.split("/")[-1], *key, *cells], passes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    header = ["model", "sweep", "metric", "error: float32", "mixed", "Spearman: float32", "mixed"]
    print("|", " | ".join([*header, "noise over true error: float32", "mixed", ""]), "|")
    misses = 0
    with warnings.catch_warnings(action="ignore"):
        for name in parser.parse_args().models:
            for cells, passes in compare(name):
                print("|", " | ".join([*cells, "" if passes else "MISS"]), "|", flush=True)
                misses += not passes
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
