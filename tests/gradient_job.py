"""Gradients of each kind, for a test that also takes them on a mesh in a process of its own."""

import jax
import numpy as np
import tiny

import jaxinterp as ji
from jaxinterp import learn

RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.integers(3, 6, 64)
BASE, SOURCE = ([RANDOM.integers(4, 99, n).tolist() for n in LENGTHS] for _ in range(2))
LAST = ji.at("resid_post", layer=2, position=-1)


def gradients_of_each_kind(**options):
    model, edit = ji.load(tiny.folder("gpt2"), **options), ji.patch(LAST, SOURCE[:3], weight=0.5)
    metric = ji.metrics.log_prob(3)

    def total(vector):
        return ji.score(model, BASE[:3], ji.add(LAST, vector), metric=metric).sum()

    at_site = model.grad(BASE[:3], LAST, edit, metric=metric).unwrap("prompt", "embed")
    # Three prompts train and three are held out, so that every pass has the shapes of those above.
    given = {"source": SOURCE[:6], "answers": [3, 4, 5, 6, 7, 8], "held_out": [3, 4, 5], "steps": 2}
    found = learn.subspace(model, BASE[:6], LAST, **given).directions.unwrap("direction", "embed")
    return np.vstack([jax.grad(total)(np.zeros(32, np.float32)), at_site, found])


def on_a_mesh(path):
    np.save(path, gradients_of_each_kind(mesh={"data": 2, "model": 2}, dtype="mixed"))
