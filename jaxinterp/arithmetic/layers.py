"""Say which models the study can take."""

from jaxinterp.errors import InputError
from jaxinterp.model.layers import Spec, has_site


def check_layers(spec: Spec) -> None:
    """Refuse a model that the study cannot take apart. This needs no weights."""
    if spec.wrapped is not None:
        raise InputError(
            "The arithmetic study needs to know how a model is wired, and ji.wrap does not. Study "
            "a model from ji.load."
        )
    if has_site(spec, "expert_out"):
        raise InputError(
            f"The arithmetic study ranks the neurons of dense MLPs, and this {spec.family} model "
            "has experts. Study a dense model, or sweep these experts with "
            'over = ["layer", "expert"] at the site expert_out.'
        )
    if not has_site(spec, "pattern"):
        raise InputError(
            f"The arithmetic study draws attention patterns, and no layer of this {spec.family} "
            "model has any. Study a model with at least one attention layer."
        )
