"""How good a ranking of edges is: the two areas of the MIB benchmark (arXiv 2504.13151)."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.stats
import xarray as xr

from jaxinterp.circuits import wiring
from jaxinterp.circuits.edge_circuit import EdgeCircuit
from jaxinterp.circuits.faithfulness import faithfulness
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import PromptsLike
from jaxinterp.metrics import MetricLike
from jaxinterp.model.api import Model
from jaxinterp.nn.spec import Spec

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # of the edges


def faithfulness_areas(
    model: Model,
    prompts: PromptsLike,
    scores: xr.DataArray,
    *,
    source: PromptsLike,
    metric: MetricLike,
    progress: bool | None = None,
) -> xr.Dataset:
    """Score a ranking of edges over all circuit sizes, by the CPR and CMD of the MIB benchmark.

    The function measures the faithfulness of the top 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50 and 100%
    of the edges, rounded down. It does so for two orders of the edges, and takes an area from each.

    Args:
        model: The model, from `ji.load`.
        prompts: The base prompts: texts, lists of token ids or `ji.Prompts`.
        scores: How the metric changes when each edge is patched. Any finite scores will do, if
            they are laid out as the result of `ji.circuits.attribute_edges`.
        source: One source prompt for each prompt. The edges outside a circuit are patched from it.
        metric: One metric of the logits.
        progress: Whether to show a progress bar. By default, it shows in terminals and notebooks.

    Returns:
        An `xarray.Dataset` with these variables.

        - `cpr`, the circuit performance ratio, is the area under the faithfulness curve when the
          edges that help most come first. Higher is better. It passes 1 when leaving out harmful
          edges beats the whole model.
        - `cmd`, the circuit-model distance, is the area between the curve and 1 when the edges of
          largest absolute score come first. 0 is best.
        - `faithfulness` holds the curves, along the axes `ranking` (`"signed"` for CPR and
          `"absolute"` for CMD) and `share`. The coordinate `edges` counts each share's edges
          before pruning.
        - `circuit`, `model` and `nothing` are the three terms of `ji.circuits.faithfulness`.

    Example:
        >>> model = ji.load("embedded")
        >>> prompts, answers = ["12+34=", "50+27="], ["46", "77"]
        >>> source, source_answers = ["41+34=", "13+27="], ["75", "40"]
        >>> metric = ji.metrics.logit_diff(answers, source_answers)
        >>> scores = ji.circuits.attribute_edges(
        ...     model, prompts, source=source, metric=metric, steps=5
        ... )
        >>> areas = ji.circuits.faithfulness_areas(
        ...     model, prompts, scores, source=source, metric=metric
        ... )
        >>> areas.faithfulness.dims
        ('ranking', 'share')
        >>> bool(areas.cpr > 0.5), bool(areas.cmd < 0.2)
        (True, True)

    Notes:
        - An edge helps if patching it moves the metric from the model's value towards the
          source's. Its score is then below 0 for a logit difference, and above 0 for a loss.
        - The areas follow the trapezoid rule on a linear axis, so the circuits with 20% of the
          edges or more carry most of each area.
        - The function runs up to 18 circuits.
        - The benchmark is https://github.com/hannamw/MIB-circuit-track. With grouped queries, it
          counts an edge into a shared key or value once for each head. Here that edge counts once,
          so the shares differ from the benchmark's.
    """
    scores = _of_every_edge(model.spec, scores)
    sizes = [int(share * int(scores.count())) for share in SHARES]
    patching: dict[str, Any] = {"ablation": "resample", "reference": source}

    def curve(merit: xr.DataArray) -> xr.Dataset:
        # `top` goes by absolute value, which for ranks is their order.
        ranks = scipy.stats.rankdata(merit.values.ravel(), "ordinal", nan_policy="omit")
        ranked = merit.copy(data=ranks.reshape(merit.shape))
        circuits = {k: EdgeCircuit.top(ranked, size) for k, size in enumerate(sizes[:-1])}
        found = faithfulness(model, prompts, circuits, metric=metric, progress=progress, **patching)
        # The circuit of all edges is the model itself, so it needs no run.
        variables = {
            "faithfulness": ("share", np.hstack([found["faithfulness"].values, 1])),
            "circuit": (("share", "prompt"), np.vstack([found["circuit"], found["model"]])),
            "model": found["model"],
            "nothing": found["nothing"].isel(k=0, drop=True),
        }
        return xr.Dataset(variables, attrs=found.attrs)

    absolute = curve(abs(scores))
    # Under a loss the source scores above the model, and so do the edges that help.
    lower_is_better = absolute["nothing"].mean() > absolute["model"].mean()
    signed = curve(scores if lower_is_better else -scores)
    result = xr.concat([signed, absolute], "ranking", data_vars=["faithfulness", "circuit"])
    result = result.assign_coords(
        ranking=["signed", "absolute"], share=list(SHARES), edges=("share", sizes)
    )
    result["cpr"] = np.trapezoid(signed["faithfulness"].values, SHARES)
    result["cmd"] = np.trapezoid(abs(1 - absolute["faithfulness"].values), SHARES)
    return result[["cpr", "cmd", "faithfulness", "circuit", "model", "nothing"]]


def _of_every_edge(spec: Spec, scores: xr.DataArray) -> xr.DataArray:
    """The scores in the graph's order, finite at each of the model's edges and NaN elsewhere."""
    if not isinstance(scores, xr.DataArray) or set(scores.dims) != {"sender", "receiver"}:
        raise InputError("scores must have the axes sender and receiver: use attribute_edges.")
    names = {"sender": wiring.senders(spec), "receiver": wiring.receivers(spec)}
    for axis, wanted in names.items():
        if sorted(scores[axis].values.tolist(), key=str) != sorted(wanted):
            raise InputError(
                f"The {scores.sizes[axis]} {axis}s of scores are not this model's {len(wanted)}. "
                "Give all that attribute_edges found on this model."
            )
    values = scores.sel(names).transpose(*names).values.astype(float)
    real = wiring.exists(spec)
    if len(missing := np.argwhere(real & ~np.isfinite(values))):
        edge = names["sender"][missing[0, 0]], names["receiver"][missing[0, 1]]
        raise InputError(
            f"{len(missing):,} of the {real.sum():,} edges have no finite score, such as {edge}. "
            "A ranking needs them all: give 0 to those that should count for nothing."
        )
    coords: dict[str, Any] = names | wiring.sharing_coordinate(spec)
    return xr.DataArray(np.where(real, values, np.nan), coords, tuple(names))
