"""Find the edges that the embedded model adds with, check them exactly, and draw them."""

from pathlib import Path

import numpy as np

import jaxinterp as ji
from jaxinterp.circuits import EdgeCircuit, attribute_edges, faithfulness, path_patch

model = ji.load("embedded")
rng = np.random.default_rng(0)


def sums(count: int) -> tuple[list[str], list[str], ji.metrics.Metric]:
    """Base prompts, source prompts, and the logit of the base's answer over the source's."""
    base, source = rng.integers(0, 100, (2, count, 2))
    texts = [[f"{a}+{b}=" for a, b in pairs] for pairs in (base, source)]
    answers = [[str(a + b) for a, b in pairs] for pairs in (base, source)]
    return *texts, ji.metrics.logit_diff(*answers)


# Score every edge by integrated gradients, and keep the largest.
prompts, source, metric = sums(32)
scores = attribute_edges(model, prompts, source=source, metric=metric, steps=5)
circuits = {n: EdgeCircuit.top(scores, n) for n in (10, 20, 40, 80)}

# The scores are estimates. Faithfulness is exact, and here it is taken on new prompts.
prompts, source, metric = sums(32)
found = faithfulness(model, prompts, circuits, metric=metric, ablation="resample", reference=source)
print(f"faithfulness of the top k of {int(scores.count())} edges:")
print(found.faithfulness.to_series().round(2).to_string())

# Path patching is exact too: which MLPs write the answer straight to the logits?
edit = ji.patch(ji.at("mlp_out"), source=source)
direct = path_patch(model, prompts, edit, to="logits", over="layer", metric=metric)
print("change in the logit difference:")
print((direct - direct.baseline).mean("prompt").to_series().round(2).to_string())

circuits[40].save(Path("runs/addition.json"))
ji.plot.circuit(model, circuits[40], title="Addition").savefig("runs/addition.png")
