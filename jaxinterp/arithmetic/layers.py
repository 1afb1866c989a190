"""Say which models the study can take, and which of their layers have which heads."""

import numpy as np
from jaxtyping import Bool

from jaxinterp.errors import InputError
from jaxinterp.nn.outline import outline
from jaxinterp.nn.spec import Spec


def check_layers(spec: Spec) -> None:
    """Refuse a model that the study cannot take apart. This needs no weights."""
    sites = outline(spec).sites
    if "expert_out" in sites:
        raise InputError(
            f"The arithmetic study ranks the neurons of dense MLPs, and this {spec.family} model "
            "has experts. Study a dense model, or sweep these experts with "
            'over = ["layer", "expert"] at the site expert_out.'
        )
    outline(spec).require_parts("The arithmetic study", heads=True, neurons=True)
    if "pattern" not in sites:
        raise InputError(
            f"The arithmetic study draws attention patterns, and no layer of this {spec.family} "
            "model has any. Study a model with at least one attention layer."
        )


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
