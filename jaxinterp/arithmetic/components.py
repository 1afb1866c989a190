"""Which heads and MLPs do a task: their effects, and the circuit that they make."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import xarray as xr

import jaxinterp as ji
from jaxinterp.arithmetic.experiment import Experiment, correct
from jaxinterp.arithmetic.settings import CircuitSettings
from jaxinterp.model.layers import attention_layers, existing_heads

_EVERY_COUNT = 32  # with no more heads than this, every size of circuit is tried
_SHOWN_HEADS = 4
_HEAD = ("layer", "head")


def mean(effects: xr.DataArray) -> np.ndarray:
    """Average the effects over the prompts, which is the paper's statistic."""
    return effects.astype(np.float64).mean("prompt", skipna=False).values


def score(effects: xr.DataArray) -> np.ndarray:
    """Average the signed logarithms. An effect is a ratio, so one prompt can swamp a mean."""
    return mean(effects.copy(data=np.sign(effects.values) * np.log1p(abs(effects.values))))


def patch_components(experiment: Experiment, settings: CircuitSettings) -> xr.Dataset:
    """Measure each head's and MLP's effect by role, and the top heads' attention (Figure 2).

    A head's effect at an earlier role is an estimate, which only chooses the heads to patch there.
    A head that its layer lacks is NaN.
    """
    spans, exists = experiment.task.spans, existing_heads(experiment.model.spec)
    *roles, _ = spans
    before = [position for role in roles for position in spans[role]]
    last = experiment.effects(ji.at("z", position=-1), _HEAD, exact=True)
    by_token = experiment.effects(ji.at("z", position=before), (*_HEAD, "position"), exact=False)
    by_role = [by_token.sel(position=spans[role]).sum("position", skipna=False) for role in roles]
    mlps = _patch_mlps(experiment, spans, settings.mlp_prompts)

    def statistics(name: str, of: Callable[[xr.DataArray], np.ndarray]) -> xr.Dataset:
        heads = np.dstack([of(effects) for effects in (*by_role, last)])
        variables = {
            f"head_{name}": ((*_HEAD, "role"), heads),
            f"mlp_{name}": (("layer", "role"), of(mlps)),
        }
        return xr.Dataset(variables)

    result = statistics("effect", mean)
    result.update(statistics("score", score))
    estimates = result["head_score"].values[..., :-1].max(-1)
    earlier = _patch_earlier(experiment, estimates, before, settings.candidates)
    result["earlier_effect"] = _HEAD, mean(earlier)
    result["earlier_score"] = _HEAD, score(earlier)
    result.update(_attention(experiment, _ranked(score(last), exists)))
    return result.assign_coords(
        role=list(spans), position=("role", [span[-1] for span in spans.values()])
    )


def _patch_mlps(
    experiment: Experiment, spans: Mapping[str, Sequence[int]], prompts: int
) -> xr.DataArray:
    """Patch each MLP at all of a role's tokens at once, giving [layer, role, prompt]."""
    cells = {role: ji.at("mlp_out", position=span) for role, span in spans.items()}
    where = ji.at("mlp_out", position=[position for span in spans.values() for position in span])
    return experiment.effects(where, ("layer", {"k": cells}), exact=True, n=prompts)


def _patch_earlier(
    experiment: Experiment, estimates: np.ndarray, positions: Sequence[int], count: int
) -> xr.DataArray:
    """Patch the best heads at all `positions` at once. Others are NaN in [layer, head, prompt]."""
    mask = np.zeros(estimates.shape, bool)
    mask[tuple(_ranked(estimates, existing_heads(experiment.model.spec))[:count].T)] = True
    where = ji.at("z", position=positions) & ji.at("z", mask=ji.named(mask, *_HEAD))
    return experiment.effects(where, _HEAD, exact=True)


def _attention(experiment: Experiment, ranked: np.ndarray) -> xr.Dataset:
    """Give the mean patterns of the best heads, among those that have a pattern."""
    model, prompts = experiment.model, experiment.task.prompts(experiment.rows(discovery=True))
    heads = ranked[np.isin(ranked[:, 0], attention_layers(model.spec))][:_SHOWN_HEADS]
    return xr.Dataset(
        {"attention": (("top_head", "key_position"), experiment.attention[*heads.T])},
        coords={
            "top_head": [f"{layer}.{head}" for layer, head in heads],
            "example": ("key_position", [model.tokenizer.decode([token]) for token in prompts[0]]),
        },
    )


def _ranked(effects: np.ndarray, exists: np.ndarray) -> np.ndarray:
    """Sort the (layer, head) pairs that `exists` flags by falling effect."""
    return np.argwhere(exists)[np.argsort(-effects[exists], kind="stable")]


def rank_heads(patched: xr.Dataset, exists: np.ndarray) -> np.ndarray:
    """Rank heads by the larger of two exact scores: at the last position, and before it."""
    scores = np.fmax(patched["head_score"].values[..., -1], patched["earlier_score"].values)
    return _ranked(scores, exists)


def find_circuit(experiment: Experiment, patched: xr.Dataset, how: CircuitSettings) -> xr.Dataset:
    """Find the fewest top heads that reach the target, and faithfulness by count (Figure 11)."""
    ranked = rank_heads(patched, existing_heads(experiment.model.spec))
    total = len(ranked)
    ladder = list(range(total + 1)) if total <= _EVERY_COUNT else _doubling(total)

    def measure(counts: list[int], *, discovery: bool) -> xr.Dataset:
        kept = {count: experiment.circuit(ranked[:count]) for count in counts}
        return experiment.faithfulness(kept, discovery=discovery)

    by_count: dict[int, float] = {}
    counts = ladder
    for _ in range(1 + how.refinements):
        values = measure(counts, discovery=True)["faithfulness"].values
        by_count |= dict(zip(counts, values.tolist(), strict=True))
        size = min(
            (count for count, value in by_count.items() if value >= how.target), default=total
        )
        below = max((count for count in by_count if count < size), default=size)
        counts = sorted({below + (size - below) * i // 4 for i in (1, 2, 3)} - set(by_count))
        if not counts:
            break
    sizes = {"size": size, "few": math.ceil(how.few * total)}
    counts = sorted({*ladder, *sizes.values()})
    result = measure(counts, discovery=False).rename(k="heads")
    result["discovery_faithfulness"] = "heads", [by_count.get(count, np.nan) for count in counts]
    result["ranked"] = ("rank", "layer_head"), ranked
    terms = {name: result["circuit"].sel(heads=count) for name, count in sizes.items()}
    result["correct"] = correct(terms)
    result.attrs = sizes
    return result


def _doubling(top: int) -> list[int]:
    return [0, *(2**i for i in range(math.ceil(math.log2(top)))), top]
