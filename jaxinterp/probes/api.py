"""Probes on recorded values or on a model, and their results with named axes."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
import xarray as xr
from jax.sharding import Mesh

from jaxinterp.engine.jobs import Chunk, Job
from jaxinterp.engine.progress import bar
from jaxinterp.errors import InputError, size_text, suggest
from jaxinterp.interventions import sites
from jaxinterp.interventions.arrays import NamedArray, is_named, named, origin_of
from jaxinterp.interventions.prompts import as_prompts, require_same_order
from jaxinterp.interventions.selections import at
from jaxinterp.model.api import Model
from jaxinterp.nn.outline import outline
from jaxinterp.nn.sharding import AXES
from jaxinterp.probes.copies import by_keys, by_tokens, by_values
from jaxinterp.probes.examples import FEATURE_AXES, are_per_token, as_examples, require_alike
from jaxinterp.probes.training import Settings, fit_probes, make_task, probe_need

_DEFAULTS = Settings()
Kind = Literal["classes", "regression"]


def fit(
    values: NamedArray | xr.DataArray,
    labels: Any,
    *,
    kind: Kind = "classes",
    settings: Settings = _DEFAULTS,
    groups: Any = None,
) -> xr.Dataset:
    """Train a probe on recorded values for each index of their layer, position and head axes.

    `labels` holds one class (of any type) or one number per prompt. The result has, per probe:

    - `score` and `train_score`: accuracy, or R^2 for regression, on held-out and training prompts
    - `shuffled`: the held-out score of a probe trained on shuffled labels
    - `prediction` for each held-out prompt, beside the coordinate `target`
    - `weights` and `bias`, which apply to the values as recorded

    `chance` is the held-out score of always giving the commonest or the mean training label.
    A recording's layers, positions, heads and neurons become coordinates.

    With a list of labels for each prompt, one for each token, the positions share one probe. None
    leaves a token out, and each prompt's tokens are all trained on or all held out.

    Prompts with the same values stay on one side of the split. `groups`, with a key for each
    prompt, replaces that rule: prompts with the same key then stay together.
    """
    return _fit(values, labels, kind, settings, _mesh_of(values), groups)


def _mesh_of(values: NamedArray | xr.DataArray) -> Mesh | None:
    """The mesh of the model that recorded some values."""
    leaves = jax.tree.leaves(values) if is_named(values) else []
    mesh = next((getattr(getattr(leaf, "sharding", None), "mesh", None) for leaf in leaves), None)
    return mesh if isinstance(mesh, Mesh) and mesh.axis_names == AXES else None


def _fit(
    values: NamedArray | xr.DataArray,
    labels: Any,
    kind: Kind,
    settings: Settings,
    mesh: Mesh | None,
    groups: Any,
    copies: np.ndarray | None = None,
) -> xr.Dataset:
    """`copies` is [prompt, position], from the tokens. Left out, the values are compared."""
    examples = as_examples(values, labels)
    *axes, row, feature = examples.values.dims
    *grid, count, width = examples.values.shape
    prompt_of = examples.prompt_of
    if groups is not None:
        keys = by_keys(groups, examples.prompts)
        prompt_of, copies = (None, keys[:, None]) if prompt_of is None else (keys[prompt_of], None)
    elif copies is None:
        copies = by_values(examples.values) if settings.held_out else None
    elif prompt_of is not None:
        copies = copies[prompt_of, examples.position_of, None]
    task = make_task(examples.labels, count, kind, settings, prompt_of, copies)
    # The job's rows are probes here. Its devices share out each minibatch, and not the probes.
    x = [examples.values.values[index] for index in np.ndindex(*grid)]
    need = probe_need(task, width)

    def work(chunk: Chunk) -> dict[str, np.ndarray]:
        return fit_probes([x[probe] for probe in chunk.real_rows], task, settings, mesh)

    with bar("probes", None) as report:
        job = Job(int(settings.memory), report=report)
        parts = [part for _, part in job.map(np.ones(len(x), int), lambda _: need, work)]

    label = ["label"] if task.classes is not None else []
    trailing: dict[str, Sequence[Any]] = {
        "prediction": [row],
        "weights": [*label, feature],
        "bias": label,
    }
    result = xr.Dataset()
    for name in parts[0]:
        data = np.concatenate([part[name] for part in parts])
        result[name] = (*axes, *trailing.get(name, [])), data.reshape((*grid, *data.shape[1:]))
    if "label" in result.dims:
        result = result.assign_coords(label=task.classes)
    coords = examples.values.coords.to_dataset().isel({row: task.test}).coords
    result = result.assign_coords(
        {name: coord.variable for name, coord in coords.items() if coord.dims[0] in result.dims}
    )
    if examples.padded is not None:
        result = _without_scores_at(result, examples.padded)
    if len(task.test):
        result = result.assign_coords(target=(row, task.labels[task.test]))
        trained = task.y[task.train]
        guess = trained.mean() if task.classes is None else np.bincount(trained).argmax()
        result["chance"] = task.score(np.full(len(task.test), guess), task.y[task.test])
    return result.assign_attrs(score="r2" if task.classes is None else "accuracy")


def scan(
    model: Model,
    prompts: Any,
    labels: Any,
    *,
    site: str = "resid_post",
    layer: int | Sequence[int] | None = None,
    position: int | str | Sequence[int | str] | None = -1,
    kind: Kind = "classes",
    settings: Settings = _DEFAULTS,
    groups: Any = None,
) -> xr.Dataset:
    """Record a site and `fit` its probes, as many layers at a time as `settings.memory` holds.

    `layer=None` is every layer, and `position=None` every position of prompts of one length.
    Layers and positions become coordinates. With a label for each token, give `position=None`: the
    prompts may then differ in length. Prompts that are the same up to the last probed token stay on
    one side of the split, unless `groups` is given, as for `fit`.
    """
    lengths = [len(tokens) for tokens in model.tokenize(prompts)]
    per_token = are_per_token(labels)
    for column, what in ((labels, "The labels"), (groups, "The groups")):
        require_same_order(as_prompts(prompts)._index, column, what)
    if not per_token:
        make_task(labels, len(lengths), kind, settings)  # refuse bad labels before the model runs
    if position is None and not per_token:
        if len(set(lengths)) > 1:
            raise InputError(
                f"Prompts of {min(lengths)} to {max(lengths)} tokens have no common positions. "
                "Give position= as names, or count from the end."
            )
        position = range(lengths[0])

    def probed(layer: list[int] | None) -> xr.Dataset:
        values = model.record(prompts, at(site, layer=layer, position=position))
        copies = by_tokens(origin_of(values))
        return _fit(values, labels, kind, settings, model.mesh, groups, copies)

    spec = model.spec
    layout = outline(spec).site(sites.parse_site(site)[0])
    if not layout.has_layers and layer is None:
        return _at_positions(probed(None), position)

    layers = layout.stages if layer is None else np.atleast_1d(layer).tolist()
    if not layers:
        raise InputError("layer is empty. Give at least one layer, or None for all.")
    require_alike(layout, [i for i in layout.stages if i in layers or i - spec.layers in layers])
    width = outline(spec).entries(layout.name, max(lengths))
    positions = max(lengths) if position is None else np.size(position)
    per_layer = 4 * len(lengths) * positions * width
    group = layers_at_once(site, per_layer, settings.memory)
    parts = []
    for start in range(0, len(layers), group):
        some = layers[start : start + group]
        parts.append(probed(some).assign_coords(layer=[index % spec.layers for index in some]))
    result = xr.concat(
        parts, "layer", data_vars="minimal", coords="minimal", compat="override", join="exact"
    )
    result = result.isel(layer=0) if layer is not None and np.ndim(layer) == 0 else result
    return _at_positions(result, position)


def layers_at_once(site: str, bytes_per_layer: int, memory: float) -> int:
    if bytes_per_layer > memory:
        raise InputError(
            f"One layer of {site} on these prompts takes {size_text(bytes_per_layer)}. Probe fewer "
            f"positions or prompts at once, or raise Settings(memory={memory:.3g})."
        )
    return int(memory // max(bytes_per_layer, 1))


def direction(probes: xr.Dataset, label: Any = None) -> NamedArray:
    """The unit vector along which a probe favours `label` over the average class.

    For regression leave `label` out: the prediction grows along it. Choose a probe first, as in
    `direction(probes.sel(layer=6), "yes")`, or the result keeps the probes' axes.
    """
    if "weights" not in probes:
        raise InputError("These probes have no weights. Train with Settings(keep_weights=True).")
    weights = probes["weights"]
    if "label" in weights.dims:
        known = weights["label"].values.tolist()
        if label not in known:
            hint = suggest(label, map(repr, known[:20]))
            raise InputError(f"The probes have no class {label!r}. {hint}")
        weights = weights.isel(label=known.index(label)) - weights.mean("label")
    elif label is not None:
        raise InputError(f"A regression probe has no class {label!r}. Leave the label out.")
    feature = next(axis for axis in FEATURE_AXES if axis in weights.dims)
    length = (weights**2).sum(feature) ** 0.5
    if not (length > 0).all():
        raise InputError("A probe's weights are all 0: its values never vary. Choose another.")
    return named((weights / length).values, *map(str, weights.dims))


def _without_scores_at(result: xr.Dataset, padded: np.ndarray) -> xr.Dataset:
    """A probe that meets padding would learn the prompts' lengths from it."""
    warnings.warn(
        f"Some prompts have no token at the first {padded.sum()} positions, so the scores there "
        "are NaN. Record positions that are named or counted from the end.",
        stacklevel=3,
    )
    scores = [name for name in ("score", "train_score", "shuffled") if name in result]
    kept = xr.DataArray(~padded, dims="position")
    return result.assign({name: result[name].where(kept) for name in scores})


def _at_positions(result: xr.Dataset, position: Any) -> xr.Dataset:
    if isinstance(position, int | str):
        return result.assign_coords(position=position)
    if "position" not in result.dims:
        return result
    mixed = len({isinstance(item, str) for item in position}) > 1
    return result.assign_coords(position=np.array(list(position), object if mixed else None))
