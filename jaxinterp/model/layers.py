"""Say which of a model's layers have which parts."""

import numpy as np
from jaxtyping import Bool

from jaxinterp.nn.outline import outline
from jaxinterp.nn.spec import Spec


def has_site(spec: Spec, site: str) -> bool:
    return site in outline(spec).sites


def existing_heads(spec: Spec) -> Bool[np.ndarray, "layer head"]:
    """Flag the heads that each layer has. A hybrid's two kinds of layer differ in their number."""
    z = outline(spec).sites["z"]
    counts = np.array([z.sizes_at(layer)["head"] for layer in range(spec.layers)])
    return np.arange(counts.max()) < counts[:, None]


def attention_layers(spec: Spec) -> list[int]:
    """List the layers that have an attention pattern, which delta layers lack."""
    return outline(spec).sites["pattern"].stages


def is_hybrid(spec: Spec) -> bool:
    """Say whether tokens also read one another in layers that have no attention pattern."""
    return len(attention_layers(spec)) < spec.layers
