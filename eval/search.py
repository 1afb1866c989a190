"""How well `ji.attribute(exact=50)` finds the 50 largest effects of a sweep, on real models.

For each case it prints how many of the true 50 each rule's search found, how many cells it patched,
and how much faster than the exact sweep it was. Then it hides true effects, by setting their
estimates to 0, and counts those that the groups bring back. Exits with 1 if any list is wrong.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import xarray as xr

import jaxinterp as ji
from jaxinterp.engine.jobs import open_job
from jaxinterp.sweeps.problem import make_problem
from jaxinterp.sweeps.search import Search

COUNT, HIDDEN = 50, 10
GPT2, PYTHIA = "openai-community/gpt2", "EleutherAI/pythia-160m"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

NAMES = [
    "Mary",
    "John",
    "Tom",
    "James",
    "Dan",
    "Martin",
    "Paul",
    "Anna",
    "Sam",
    "Kate",
    "Bob",
    "Amy",
]
CAPITALS = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo"}
CAPITALS |= {"Russia": "Moscow", "Germany": "Berlin"}
SUMS = [(2, 3), (4, 4), (1, 6), (5, 4), (2, 2), (3, 3)]


class Task(NamedTuple):
    prompts: list[str]
    sources: list[str]
    answers: list[str]
    source_answers: list[str]


def indirect_objects() -> Task:
    text = "When {} and {} went to the store, {} gave a drink to"
    pairs = list(zip(NAMES[::2], NAMES[1::2], strict=True))
    prompts, sources = ([text.format(*pair, pair[giver]) for pair in pairs] for giver in (1, 0))
    return Task(prompts, sources, *([f" {pair[i]}" for pair in pairs] for i in (0, 1)))


def rotated(prompts: list[str], answers: list[str]) -> Task:
    """Make each prompt the source of the one before it."""
    return Task(prompts, prompts[1:] + prompts[:1], answers, answers[1:] + answers[:1])


FACTS = rotated(
    [f"The capital of {country} is" for country in CAPITALS],
    [f" {city}" for city in CAPITALS.values()],
)
ADDITION = rotated([f"{a}+{b}=" for a, b in SUMS], [str(a + b) for a, b in SUMS])


class Case(NamedTuple):
    model: str
    task: Task
    metric: str
    where: ji.Selection
    over: tuple[str, str] = ("layer", "neuron")


def neurons(layers: range, count: int) -> ji.Selection:
    return ji.at("mlp_post", layer=layers, neuron=range(count), position=-1)


CASES = {
    "gpt2-late": Case(GPT2, indirect_objects(), "logit_diff", neurons(range(6, 12), 3072)),
    "gpt2-early": Case(GPT2, FACTS, "logit_diff", neurons(range(4), 384)),
    "gpt2-facts": Case(GPT2, FACTS, "logit_diff", neurons(range(9, 12), 3072)),
    "gpt2-mlps": Case(
        GPT2, indirect_objects(), "logit_diff", ji.at("mlp_out"), ("layer", "position")
    ),
    "pythia-facts": Case(PYTHIA, FACTS, "indirect_effect", neurons(range(6, 12), 512)),
    "pythia-late": Case(PYTHIA, indirect_objects(), "logit_diff", neurons(range(9, 12), 3072)),
    "smol-sums": Case(SMOL, ADDITION, "indirect_effect", neurons(range(20, 30), 384)),
}


def timed(call: Callable[[], xr.DataArray]) -> tuple[xr.DataArray, float]:
    """Give a call's result, and its time once its code is compiled."""
    for _ in range(2):
        start, result = time.perf_counter(), call()
    return result, time.perf_counter() - start


def entries(result: xr.DataArray) -> np.ndarray:
    return (result - result.baseline).values.reshape(-1, result.sizes["prompt"])


def largest(effects: np.ndarray) -> np.ndarray:
    return np.argsort(-abs(np.nan_to_num(effects.mean(1))), kind="stable")[:COUNT]


def measure(name: str, case: Case) -> bool:
    """Print one row of the table, and say whether the default rule's list was right."""
    model, task = ji.load(case.model), case.task
    edit = ji.patch(case.where, task.sources)
    metric = getattr(ji.metrics, case.metric)(task.answers, task.source_answers)
    arguments = {"model": model, "prompts": task.prompts, "edit": edit}
    arguments |= {"over": case.over, "metric": metric}
    true, sweep_seconds = timed(partial(ji.sweep, **arguments))
    result, seconds = timed(partial(ji.attribute, **arguments, exact=COUNT))
    top = largest(entries(true))
    found = len(set(top) & set(largest(entries(result))))

    # How far down each rule's order of estimates one must go, to hold all of the true list.
    depths = {}
    for rule in ("relevance", "gradient"):
        estimates = entries(ji.attribute(**arguments, rule=rule))
        order = np.argsort(-abs(estimates.mean(1)), kind="stable")
        depths[rule] = int(np.argsort(order)[top].max()) + 1

    caught, problem = 0, make_problem(model, task.prompts, edit, case.over, metric)
    for hidden in (top[::5], top[4::5]):
        damaged = estimates.copy()
        damaged[hidden] = 0
        with open_job(model.network, "search") as job:
            search = Search([problem], damaged, COUNT, job, None)
            search.run()
        caught += int(search.is_exact[hidden].sum())
    row = [name, f"{len(estimates):,}", found, f"{int(result['exact'].sum()):,}"]
    row += [f"{sweep_seconds / seconds:.1f}x ({seconds:.1f} s)", f"{caught} of {2 * HIDDEN}"]
    row += [f"{depths[rule]:,}" for rule in ("gradient", "relevance")]
    print("|", " | ".join(map(str, row)), "|", flush=True)
    return found == COUNT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    print("| Case | Cells | Found | Patched | Faster | Hidden and caught | Gradient | Relevance |")
    print("|---" * 8 + "|")
    are_right = []
    for name in parser.parse_args().only:
        are_right.append(measure(name, CASES[name]))
        jax.clear_caches()
    return int(not all(are_right))


if __name__ == "__main__":
    sys.exit(main())
