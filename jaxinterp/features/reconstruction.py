"""How well a dictionary stands in for what it rebuilds, on the user's own prompts."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from jaxinterp import metrics
from jaxinterp.engine.binding import BoundEdits
from jaxinterp.engine.jobs import Chunk, Job, MemoryNeed, open_job
from jaxinterp.engine.measurement import Measurement
from jaxinterp.engine.ops import Op, Operand, Set
from jaxinterp.engine.recording import Request, pass_need, read
from jaxinterp.engine.scoring import Scorer, bind_metric
from jaxinterp.engine.slots import Slots
from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import Batch, PromptsLike, as_prompts
from jaxinterp.interventions.selections import at
from jaxinterp.interventions.sites import FEATURES
from jaxinterp.model.api import Model, codec
from jaxinterp.nn.attaching import NEAREST_SITE
from jaxinterp.nn.dictionary import Features
from jaxinterp.nn.network import Network
from jaxinterp.nn.sharding import replicate, to_host
from jaxinterp.nn.spec import Coding
from jaxinterp.resolve.regions import Region


def quality(
    model: Model, prompts: PromptsLike, site: str = FEATURES, *, bos: bool | None = None
) -> xr.Dataset:
    """How well the attached dictionary `site` fits these prompts, for each `layer` that has it.

    Each prompt's first token is left out, since its stream is far larger than the others'.

    Returns:
        `variance_explained`, about the tokens' mean. `active`, the mean number of features that
        are on in a token, and by `feature`, the `frequency` with which each is. The loss per token
        as it is (`loss`), with the reconstruction in place (`loss_rebuilt`) and with zeros there
        (`loss_zeroed`), and the share of that gap that the dictionary closes (`loss_recovered`).
    """
    coder, network, prompts = codec(model), model.network, as_prompts(prompts, bos)
    batch = coder.batch(prompts)
    codings = [each for each in model.spec.dictionaries if each.name == site]
    if not codings:
        Region(at(site), model.spec, batch)  # refuses a dictionary that is not attached
        raise InputError(f"{site!r} is no dictionary. Give the name that one was attached under.")
    if batch.lengths.max() < 3:
        raise InputError(
            "No prompt has three tokens, so there is no loss after its first. Give longer ones."
        )
    scorer = bind_metric(network, coder, prompts, batch, metrics.loss())
    codings.sort(key=lambda coding: coding.layer)
    layers = []
    with open_job(network, "quality", progress=False) as job:
        loss = _loss(job, network, scorer, BoundEdits([], batch.width))
        for coding in codings:
            rebuilt, zeroed = (
                _loss(job, network, scorer, _Zeroed(point, coding, batch))
                for point in (coding.error_point, coding.writes)
            )
            with np.errstate(invalid="ignore", divide="ignore"):
                recovered = (zeroed - rebuilt) / (zeroed - loss)
            losses = {"loss_recovered": recovered, "loss_rebuilt": rebuilt, "loss_zeroed": zeroed}
            layers.append(_fit(job, network, batch, coding).assign(losses))
    result = xr.concat(layers, "layer").assign(loss=loss)
    coords = {"layer": [each.layer for each in codings], "feature": np.arange(codings[0].size)}
    return result.assign_coords(coords).assign_attrs(site=site)


@dataclass(frozen=True)
class _Zeroed:
    """Edits, as a pass takes them, that zero one point after each prompt's first token."""

    point: str
    coding: Coding
    batch: Batch
    first_column = 0
    needs_full_batch = False
    edits = ()  # it has none of a user's

    @property
    def sites(self) -> set[str]:
        return {self.coding.name}

    def n_bytes(self, length: int) -> int:
        return 0

    def take(self, rows: np.ndarray) -> "_Zeroed":
        return replace(self, batch=self.batch.take(rows))

    def ops(self, stage: int, slots: Slots) -> tuple[Op, ...]:
        if stage != self.coding.layer:
            return ()
        within = (2, 3) if self.point == "z" else (2,)
        mask = np.expand_dims(self.batch.positions[:, slots.columns] > 0, within)
        return (Set(self.point, mask, Operand(np.zeros((1,) * mask.ndim, np.float32))),)


def _loss(job: Job, network: Network, scorer: Scorer, edits: Any) -> np.float64:
    """Average the loss over all predicted tokens, whichever prompt they are in."""
    measurement = Measurement(network, scorer, edits)
    by_prompt = to_host(network.mesh, measurement.values(job))
    return np.average(by_prompt.astype(np.float64), weights=scorer.batch.lengths - 1)


def _fit(job: Job, network: Network, batch: Batch, coding: Coding) -> xr.Dataset:
    """Compute the variance explained and the features' activity, from sums over the chunks."""

    def request(rows: np.ndarray, length: int) -> Request:
        last = np.arange(batch.width - length, batch.width)
        return Request([coding.layer], np.where(batch.positions[rows][:, last] > 0, last, -1))

    def need(length: int) -> MemoryNeed:
        sized = coding.name, NEAREST_SITE.get(coding.writes, coding.writes)
        requests = dict.fromkeys(sized, request(np.arange(1), length))
        each = pass_need(network, batch, None, requests, length)
        return replace(each, held=each.held + 4 * length * coding.outputs)

    def work(chunk: Chunk) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        wanted = request(chunk.rows, chunk.length)
        counted = (wanted.columns >= 0) & (np.arange(len(chunk.rows)) < chunk.real)[:, None]
        points = coding.name, coding.writes, coding.error_point
        recorded = read(network, batch.take(chunk.rows), None, dict.fromkeys(points, wanted))
        features, *dense = (recorded[point, coding.layer] for point in points)
        target, error = (to_host(network.mesh, x)[counted].astype(np.float64) for x in dense)
        target = target.reshape(error.shape)
        if coding.centre:  # a token's mean is then no part of what the dictionary explains
            target -= target.mean(1, keepdims=True)
            if coding.transcodes:  # an autoencoder's error has lost it already
                error -= error.mean(1, keepdims=True)
        return np.asarray(_times_on(network.mesh, features, counted)), target, error

    on, total = np.zeros(coding.size, np.int64), np.zeros(coding.outputs)
    tokens, squares, unexplained = 0, 0.0, 0.0
    for _, (times, target, error) in job.map(batch.lengths, need, work):
        on, total, tokens = on + times, total + target.sum(0), tokens + len(target)
        squares += np.square(target).sum()
        unexplained += np.square(error).sum()
    variance = squares - np.square(total).sum() / tokens
    # Tokens that are all alike have no variance, though rounding leaves some.
    explained = 1 - unexplained / variance if variance > 1e-10 * squares else np.nan
    figures = {"variance_explained": explained, "active": on.sum() / tokens}
    return xr.Dataset(figures | {"frequency": ("feature", on / tokens)})


@partial(jax.jit, static_argnums=0)
def _times_on(
    mesh: Mesh | None, features: Features, counted: Bool[np.ndarray, "prompt slot"]
) -> Int[Array, " feature"]:
    return replicate(mesh, jnp.sum((features != 0) & counted[:, :, None], (0, 1)))
