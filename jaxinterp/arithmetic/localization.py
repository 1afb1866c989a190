"""Where a task's result is written: the late layers, and their top neurons."""

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

import jaxinterp as ji
from jaxinterp import circuits, probes
from jaxinterp.arithmetic.experiment import Experiment, correct
from jaxinterp.arithmetic.grid import PlaceTask
from jaxinterp.arithmetic.settings import NeuronSettings, ProbeSettings
from jaxinterp.planning import tools

ByNeuron = Float[np.ndarray, "layer neuron"]  # of the late layers


def probe_result(
    model: ji.Model, task: PlaceTask, settings: ProbeSettings, rng: np.random.Generator
) -> xr.Dataset:
    """Find where a linear probe reads the answer, and so the first late layer (Figure 3)."""
    rows = np.sort(rng.permutation(task.aligned)[: settings.prompts])
    positions = list(task.positions.values())
    how = probes.Settings(
        memory=probe_memory(model, len(rows) * len(positions)),
        steps=settings.steps,
        batch=settings.batch,
        learning_rate=settings.learning_rate,
        keep_weights=False,
        seed=int(rng.integers(2**31)),
    )
    prompts, labels = task.prompts(rows), task.values(rows)
    # The paper splits by problem, and no two problems are the same.
    scanned = probes.scan(model, prompts, labels, position=positions, settings=how, groups=rows)
    scanned = scanned.transpose("layer", "position", ...)
    score = scanned["score"].values
    final = scanned.isel(layer=-1, position=-1)
    result = xr.Dataset(
        {
            "accuracy": (("layer", "role"), score),
            "shuffled": (("layer", "role"), scanned["shuffled"].values),
            "final_correct": ("prompt", (final["prediction"] == final["target"]).values),
        },
        coords={"role": list(task.positions)},
    )
    result["inputs_correct"] = "prompt", probe_inputs(prompts, labels, how)
    floor = float(result["inputs_correct"].mean())
    return result.assign_attrs(
        chance=float(scanned["chance"]), first_late=half_way(score[:, -1], floor)
    )


def probe_inputs(prompts: list[list[int]], labels: np.ndarray, how: probes.Settings) -> np.ndarray:
    """Say which held-out prompts a probe gets right with no model, from one-hot tokens."""
    columns = [tokens[:, None] == np.unique(tokens) for tokens in np.array(prompts).T]
    fitted = probes.fit(
        ji.named(np.hstack(columns).astype(np.float32), "prompt", "embed"), labels, settings=how
    )
    return (fitted["prediction"] == fitted["target"]).values


def half_way(accuracy: np.ndarray, floor: float) -> int:
    """Find the first layer whose accuracy is half-way from `floor` to the best."""
    best = accuracy.max()
    return int(np.argmax(accuracy >= min((floor + best) / 2, best)))


def probe_memory(model: ji.Model, tokens: int) -> float:
    """Allow the bytes of one layer's stream at so many tokens, and more where there is plenty.

    Each group of layers that fits costs a pass over the prompts.
    """
    spec = model.spec
    one_layer = 4 * tokens * max(spec.width, spec.heads * spec.head_dim)
    plenty = tools.spare_bytes(model)
    return max(probes.Settings().memory, one_layer, plenty)


def check_first_late(settings: NeuronSettings, model: str, layers: int) -> None:
    if settings.first_late is not None and settings.first_late >= layers:
        raise ji.InputError(
            f"neurons.first_late is {settings.first_late}, and {model} has layers 0 to "
            f"{layers - 1}. Give one of those, or leave it out for the probes to decide."
        )


def top_count(width: int, settings: NeuronSettings) -> int:
    return min(width, max(round(settings.share * width), settings.at_least))


def rank_neurons(experiment: Experiment, first_late: int, settings: NeuronSettings) -> xr.Dataset:
    """Rank the late neurons by their effect's mean plus standard deviation (Figure 4)."""
    spec, over = experiment.model.spec, ("layer", "neuron")
    late = list(range(first_late, spec.layers))
    where, exact = ji.at("mlp_post", layer=late, position=-1), settings.method == "exact"
    best_known = importance(experiment.effects(where, over, exact=exact))
    result = xr.Dataset({"effect" if exact else "estimate": (over, best_known)}, {"layer": late})
    if not exact:
        patched = _patch_candidates(experiment, late, best_known, settings)
        is_patched = ~np.isnan(patched)
        ranks = [pd.Series(values[is_patched]).rank() for values in (best_known, patched)]
        result["effect"] = over, patched
        result.attrs["agreement"] = float(ranks[0].corr(ranks[1]))
        best_known = np.where(is_patched, patched, best_known)
    result["order"] = ("layer", "rank"), np.argsort(-best_known, axis=1, kind="stable")
    result.attrs["top"] = top_count(spec.neurons, settings)
    return result


def searched_count(width: int, settings: NeuronSettings) -> int:
    """Say how many neurons of a layer the search must find, or 0 if all are patched anyway."""
    return min(top_count(width, settings), settings.candidates) * (settings.candidates < width)


def _patch_candidates(
    experiment: Experiment, late: list[int], estimates: ByNeuron, settings: NeuronSettings
) -> ByNeuron:
    """Give the exact importance of the neurons that may be among the top ones, and else NaN."""
    spec, over = experiment.model.spec, ("layer", "neuron")
    patched = np.full_like(estimates, np.nan)
    largest = searched_count(spec.neurons, settings)
    for row, layer in enumerate(late if largest else []):
        where = ji.at("mlp_post", layer=layer, position=-1)
        effects = experiment.effects(where, ("neuron",), exact=False, largest=largest)
        patched[row] = importance(effects.where(effects["exact"]))
    # The search goes by the mean alone, so it may pass over a neuron that matters to few prompts.
    mask = np.zeros((spec.layers, spec.neurons), bool)
    candidates = np.argsort(-estimates, axis=1, kind="stable")[:, : settings.candidates]
    np.put_along_axis(mask[late[0] :], candidates, True, axis=1)
    mask[late] &= np.isnan(patched)
    if mask.any():
        where = ji.at("mlp_post", layer=late, position=-1)
        where &= ji.at("mlp_post", mask=ji.named(mask, *over))
        # The sweep leaves out a layer in which the search has patched every candidate.
        effects = experiment.effects(where, over, exact=True).reindex(layer=late)
        patched[mask[late]] = importance(effects)[mask[late]]
    return patched


def importance(effects: xr.DataArray) -> np.ndarray:
    """Give the mean plus the standard deviation over the prompts, by which neurons are ranked."""
    values = effects.values.astype(np.float64)
    return values.mean(-1) + values.std(-1)


def top_neurons(ranking: xr.Dataset) -> xr.DataArray:
    return ranking["order"].isel(rank=slice(ranking.attrs["top"]))


def thin_circuit(
    experiment: Experiment, heads: np.ndarray, ranking: xr.Dataset, rng: np.random.Generator
) -> xr.Dataset:
    """Measure faithfulness with only the top k neurons of each late layer (Figure 4)."""
    top = ranking.attrs["top"]
    width, late = experiment.model.spec.neurons, ranking["layer"].values.tolist()
    counts = sorted({0, top // 4, top, min(4 * top, width), min(16 * top, width), width})
    best = ranking["order"].values

    def thinned(orders: np.ndarray, k: int, position: int | None = None) -> circuits.Circuit:
        by_layer = zip(late, orders, strict=True)
        return experiment.circuit(
            heads, {(layer, position): order[:k] for layer, order in by_layer}
        )

    # The paper ablates at every position. Effects were measured at the last, so that is shown too.
    scopes = {"every position": None, "last position": -1}
    kept = [thinned(best, k, position) for position in scopes.values() for k in counts]
    random = rng.permuted(best, axis=1)
    controls = [thinned(random, k) for k in counts]
    scores = experiment.faithfulness(dict(enumerate(kept + controls)), discovery=False)
    of_top, shape = scores.isel(k=slice(len(kept))), (len(scopes), len(counts))
    result = xr.Dataset(
        {
            "faithfulness": (("scope", "neurons"), of_top["faithfulness"].values.reshape(shape)),
            "circuit": (
                ("scope", "neurons", "prompt"),
                of_top["circuit"].values.reshape(*shape, -1),
            ),
            "model": ("prompt", scores["model"].values),
            "nothing": ("prompt", scores["nothing"].values[0]),
        },
        coords={"scope": list(scopes), "neurons": counts},
    )
    result["random_faithfulness"] = "neurons", scores["faithfulness"].values[len(kept) :]
    result["random_circuit"] = ("neurons", "prompt"), scores["circuit"].values[len(kept) :]
    headlines = headline_circuits(result, top)
    result["correct"] = correct({kept: terms["circuit"] for kept, terms in headlines.items()})
    return result


def headline_circuits(thinned: xr.Dataset, top: int) -> dict[str, xr.Dataset]:
    """Pick the terms of faithfulness of the four circuits that the summary reports."""
    of_top = thinned.isel(scope=0).sel(neurons=top)
    random = {name: of_top[f"random_{name}"] for name in ("faithfulness", "circuit")}
    return {
        "top": of_top,
        "last_position": thinned.isel(scope=1).sel(neurons=top),
        "none": thinned.isel(scope=0).sel(neurons=0),
        "random": of_top.assign(random),
    }
