"""Steering vectors from contrasting prompts."""

from typing import Any

from jaxinterp.errors import InputError
from jaxinterp.interventions.arrays import NamedArray, sizes
from jaxinterp.interventions.selections import Selection
from jaxinterp.model.api import Model


def steering_vector(model: Model, where: Selection, *, toward: Any, away_from: Any) -> NamedArray:
    """The mean value at `where` on the prompts `toward`, minus that on the prompts `away_from`.

        vector = ji.steering_vector(model, ji.at("resid_pre", layer=6, position=-1), ...)
        model.generate(prompts, ji.add(ji.at("resid_pre", layer=6), 2 * vector))

    `where` is one site at one position. The two sets may differ in number and in length.
    """

    def mean(prompts: Any) -> NamedArray:
        value = model.record_mean(prompts, where)
        if isinstance(value, dict):
            raise InputError(f"A steering vector has one site, not {', '.join(value)}. Choose one.")
        if "position" in sizes(value):
            raise InputError("A steering vector is read at one position. Give position=-1, say.")
        return value

    return mean(toward) - mean(away_from)
