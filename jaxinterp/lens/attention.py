"""Scores that recognise a head by where it attends."""

import numpy as np
import xarray as xr

from jaxinterp.interventions.selections import at
from jaxinterp.model.api import Model
from jaxinterp.nn.outline import outline
from jaxinterp.tasks import induction


def head_scores(model: Model, *, n: int = 8, length: int = 24, seed: int = 0) -> xr.Dataset:
    """Each head's mean attention, from 0 to 1, on `n` random runs of `length` tokens said twice.

    From each token of the second run, `induction` is the attention to the token after its first
    occurrence, `duplicate_token` to that occurrence, and `previous_token` to the token before it.
    Layers that have no attention pattern, such as delta layers, are left out.
    """
    outline(model.spec).require_parts("ji.lens.head_scores", heads=True)
    layers = outline(model.spec).site("pattern").stages
    prompts = induction(model, n, length=length, seed=seed).prompts
    recorded = model.record(prompts, at("pattern", layer=layers, position=range(1 - length, 0)))
    pattern = np.asarray(recorded.unwrap("layer", "head", "prompt", "position", "key_position"))
    queries = np.arange(length - 1)
    own = queries + pattern.shape[-1] - len(queries)
    distances = {"induction": length - 1, "duplicate_token": length, "previous_token": 1}
    scores = {
        name: (("layer", "head"), pattern[..., queries, own - back].astype(np.float32).mean((2, 3)))
        for name, back in distances.items()
    }
    return xr.Dataset(scores, {"layer": layers, "head": np.arange(pattern.shape[1])})
