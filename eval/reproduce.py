"""Reproduce published results on GPT-2, and exit with 1 if any is missed.

The prompts come from `ji.tasks` with seed 0 and are not the authors', so no figure can match
exactly. Each tolerance below was fixed, with its reason, before the first run.
"""

import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import xarray as xr

import jaxinterp as ji

MODEL = "openai-community/gpt2"

# Indirect-object identification: Wang et al. 2022, arXiv 2211.00593. No BOS, ABC sources.
IOI_PROMPTS = 128  # 8 of each of the 8 templates in each of the 2 orders
# Prompts differ by about 1.6 logits, so two standard errors are 0.3. The other 0.2 is for our
# templates and names, none of which is the paper's.
LOGIT_DIFF, LOGIT_DIFF_TOLERANCE = 3.56, 0.5
NAME_MOVERS = ("9.9", "9.6", "10.0")
NEGATIVE_MOVERS = ("10.7", "11.10")
S_INHIBITION = ("7.3", "7.9", "8.6", "8.10")
# A class of n heads must lie within the first n + 1 places. The weakest of a class has a small
# effect, and on other prompts one outsider, such as a backup name mover, may pass it.
SPARE_PLACES = 1

# Greater-than: greater_than.ipynb of github.com/hannamw/EAP-IG, on 1,000 prompts with BOS.
YEAR_PROMPTS = 194  # each of the 97 start years twice
EDGES, STEPS = 200, 5
# Prompts differ by about 0.2, so two standard errors are 0.03. The other 0.01 is for our nouns.
PROBABILITY_DIFF, PROBABILITY_DIFF_TOLERANCE = 0.814, 0.04
# As above, and 0.03 more because a fifth of the prompts picks other edges near the cut. That is
# nearly the gap between the two methods, so their order is checked as well.
EAP_IG, EAP, CIRCUIT_TOLERANCE = 0.745, 0.656, 0.07

# Induction. The claim allows for three places already, so it gets no spare one.
INDUCTION_HEAD, INDUCTION_PLACES = "5.5", 3


class Row(NamedTuple):
    name: str
    published: str
    found: str
    met: bool


def near(name: str, values: xr.DataArray, published: float, tolerance: float) -> Row:
    mean = float(values.mean(skipna=False))
    error = float(values.std(ddof=1)) / values.size**0.5
    found = f"{mean:.3f} (standard error {error:.3f})"
    return Row(name, f"{published} ± {tolerance}", found, abs(mean - published) <= tolerance)


def among(
    name: str, scores: xr.DataArray, published: tuple[str, ...], places: int, *, lowest: bool
) -> Row:
    series = scores.transpose("layer", "head").to_series()
    best = series.nsmallest(places) if lowest else series.nlargest(places)
    heads = {f"{layer}.{head}": value for (layer, head), value in best.items()}
    found = ", ".join(f"{head} ({value:+.2f})" for head, value in heads.items())
    wanted = f"{', '.join(published)} in the first {places}"
    return Row(name, wanted, found, set(published) <= set(heads))


def indirect_object(model: ji.Model) -> Iterator[Row]:
    task = ji.tasks.indirect_object(model, IOI_PROMPTS, bos=False)
    edit = ji.patch(ji.at("z", position="end"), source=task.source)

    def effects(to: ji.Selection | str) -> xr.DataArray:
        # The paper holds the other heads fixed and recomputes the MLPs.
        swept = ji.circuits.path_patch(
            model,
            task.prompts,
            edit,
            to=to,
            over=("layer", "head"),
            metric=task.metric,
            through_mlps=True,
        )
        return swept - swept.baseline

    def members(name: str, found: xr.DataArray, heads: tuple[str, ...], *, lowest: bool) -> Row:
        means = found.mean("prompt", skipna=False)
        return among(name, means, heads, len(heads) + SPARE_PLACES, lowest=lowest)

    direct = effects("logits")
    yield near("IOI logit difference", direct.baseline, LOGIT_DIFF, LOGIT_DIFF_TOLERANCE)
    yield members("Name movers", direct, NAME_MOVERS, lowest=True)
    yield members("Negative name movers", direct, NEGATIVE_MOVERS, lowest=False)
    queries = ji.at("q", layer=9, head=[6, 9], position="end")
    queries |= ji.at("q", layer=10, head=0, position="end")
    yield members("S-inhibition heads", effects(queries), S_INHIBITION, lowest=True)


def greater_than(model: ji.Model) -> Iterator[Row]:
    task = ji.tasks.greater_than(model, YEAR_PROMPTS, bos=True)
    circuits = {}
    for name, steps in (("EAP-IG", STEPS), ("EAP", None)):
        scores = ji.circuits.attribute_edges(
            model, task.prompts, source=task.source, metric=task.metric, steps=steps
        )
        circuits[name] = ji.circuits.EdgeCircuit.top(scores, EDGES)
    # As in the notebook, a circuit is scored on the prompts that it was found on.
    found = ji.circuits.faithfulness(
        model,
        task.prompts,
        circuits,
        metric=task.metric,
        ablation="resample",
        reference=task.source,
    )
    name = "Greater-than probability difference"
    yield near(name, found["model"], PROBABILITY_DIFF, PROBABILITY_DIFF_TOLERANCE)
    for name, published in (("EAP-IG", EAP_IG), ("EAP", EAP)):
        title = f"Top {EDGES} edges by {name} ({len(circuits[name])} once pruned)"
        yield near(title, found["circuit"].sel(k=name), published, CIRCUIT_TOLERANCE)
    gap = float((found["circuit"].sel(k="EAP-IG") - found["circuit"].sel(k="EAP")).mean())
    yield Row("EAP-IG less EAP", f"{EAP_IG - EAP:.3f}; above 0", f"{gap:.3f}", gap > 0)


def induction(model: ji.Model) -> Iterator[Row]:
    scores = ji.lens.head_scores(model)["induction"]
    yield among("Induction heads", scores, (INDUCTION_HEAD,), INDUCTION_PLACES, lowest=False)


def main() -> int:
    began, rows = time.perf_counter(), []
    model = ji.load(MODEL)
    for experiment in (indirect_object, greater_than, induction):
        for row in experiment(model):
            rows.append(row)
            print(f"{'ok  ' if row.met else 'MISS'} {row.name}")
            print(f"       published: {row.published}\n       found:     {row.found}", flush=True)
    met = sum(row.met for row in rows)
    print(f"{met} of {len(rows)} met, in {time.perf_counter() - began:.0f} s")
    return int(met < len(rows))


if __name__ == "__main__":
    sys.exit(main())
