"""Reading activations: selected, and if asked averaged, on the device as each layer is run."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxinterp.arrays import NamedArray, named, recorded
from jaxinterp.engine import costs, steady
from jaxinterp.engine.boxes import axis_sizes, full_axes, is_traced
from jaxinterp.engine.buckets import cropped
from jaxinterp.engine.finished import Finished, FinishedOrigin
from jaxinterp.engine.forward import Edits, Pass, Past
from jaxinterp.engine.jobs import Chunk, Need, open_job
from jaxinterp.engine.origins import Origin
from jaxinterp.engine.regions import Region
from jaxinterp.errors import InputError
from jaxinterp.interventions import sites
from jaxinterp.interventions.prompts import Batch
from jaxinterp.nn.context import Stream
from jaxinterp.nn.ends import Unembedding
from jaxinterp.nn.network import Network, Packed
from jaxinterp.nn.products import wide
from jaxinterp.nn.sharding import replicate

# What a recorded score reads where the query may not look: finite, and zero after a softmax.
HIDDEN_SCORE = -1e30
_MASK_ENTRIES = 2**22  # written out at once on the host

Found = dict[tuple[str, int], jax.Array]


@dataclass(frozen=True)
class Request:
    """What to read of one site."""

    stages: list[int]
    columns: np.ndarray  # [prompt, n]; -1 where a prompt has nothing to give, which reads 0
    units: Any = None  # the heads or neurons to keep
    region: Region | None = None  # what lies outside it reads 0
    # [prompt, width]: where the pass has each column, if it is laid out otherwise than the region
    run_columns: np.ndarray | None = None

    @property
    def columns_to_run(self) -> np.ndarray:
        if self.run_columns is None:
            return self.columns
        moved = np.take_along_axis(self.run_columns, self.columns, 1)
        return np.where(self.columns >= 0, moved, -1)


class Reader(Protocol):
    """Gives something else than the sites' values, such as gradients, laid out as they are."""

    def need(self, requests: Mapping[str, Request], length: int) -> Need: ...

    def read(self, rows: np.ndarray, requests: Mapping[str, Request]) -> Found: ...


def read(
    network: Network,
    batch: Batch,
    edits: Edits | None,
    requests: Mapping[str, Request],
    shared: tuple[int, Past] | None = None,
) -> Found:
    """Each requested site and stage as [prompt, n, *features], from one pass.

    `shared` gives the keys and values of so many leading columns, none of which is read.
    """
    record = defaultdict(list)
    for site, request in requests.items():
        for stage in request.stages:
            record[stage].append(site)
    if shared is None:
        wanted = [request.columns_to_run for request in requests.values()]
        needed = min(columns[columns >= 0].min(initial=batch.width) for columns in wanted)
        run = Pass.of(network, batch, edits, int(needed), max(record))
    else:
        run = Pass(network, batch, edits, *shared, coarse=False)
    return requested(run, requests, run.run(record))


def requested(
    run: Pass, requests: Mapping[str, Request], values: Iterable[tuple[int, str, jax.Array]]
) -> Found:
    """What the requests ask for, out of (stage, site, value) at all slots of a pass."""
    found, batch = {}, run.batch
    for stage, site, value in values:
        request, keys = requests[site], None
        kept: Any = (request.columns >= 0).reshape(request.columns.shape + (1,) * (value.ndim - 2))
        if request.region is not None:
            kept = kept & selected_entries(request, site, stage)
        if sites.has_keys(site):
            own = request.run_columns
            keys = run.key_of(np.arange(batch.width)[None] if own is None else own)[:, None, None]
            kept = kept & (keys >= 0)
        slots = np.maximum(request.columns_to_run - run.start, 0)
        found[site, stage] = _select(value, slots, request.units, kept, keys)
    return found


def pass_need(
    network: Network,
    batch: Batch,
    edits: Edits | None,
    requests: Mapping[str, Request],
    length: int,
) -> Need:
    """What `read` takes for one prompt of so many tokens."""
    columns = length + batch.columns - batch.width
    held = columns * costs.past_bytes(network) + (0 if edits is None else edits.n_bytes(columns))
    for site, request in requests.items():
        held += request.columns.shape[1] * _entry_bytes(network, batch, site, request)
    tapped = {*requests, *(() if edits is None else edits.sites)}
    # A plain pass reads each weight once a chunk, so it gains from larger ones than a sweep does.
    working = costs.stage_bytes(network, columns, columns, tapped) // 2
    return Need(held + working, working, together=edits is not None and edits.whole)


def read_all(
    network: Network,
    batch: Batch,
    edits: Edits | None,
    requests: Mapping[str, Request],
    *,
    average: bool,
    reader: Reader | None = None,
) -> Found:
    """`read` over a batch of any size, joined along prompt or averaged over it (to size 1).

    Only the prompts that have a position count towards its average.
    """

    def work(chunk: Chunk) -> Found:
        rows = chunk.rows
        is_real = np.arange(len(rows))[:, None] < chunk.real
        local = {
            site: replace(
                request,
                columns=np.where(is_real, request.columns[rows], -1),
                region=None if request.region is None else request.region.take(rows),
                run_columns=None if request.run_columns is None else request.run_columns[rows],
            )
            for site, request in requests.items()
        }
        if reader is not None:
            return reader.read(rows, local)
        return read(network, batch.take(rows), edits and edits.take(rows), local)

    parts: dict[tuple[str, int], list[jax.Array]] = defaultdict(list)
    # Where each prompt's values will be, once the chunks are laid end to end.
    places, laid = np.zeros(len(batch), int), 0
    need = partial(pass_need, network, batch, edits, requests)
    need = need if reader is None else partial(reader.need, requests)
    with open_job(network, "record") as job:
        for chunk, found in job.map(batch.lengths, need, work):
            places[chunk.own], laid = laid + np.arange(chunk.real), laid + len(chunk.rows)
            for key, value in found.items():
                if average:
                    parts[key] = [_accumulate(parts[key][0] if parts[key] else None, value)]
                else:
                    parts[key].append(value)
    if average:
        return {
            (site, stage): total / _counts(network, batch, requests[site], site, stage)
            for (site, stage), (total,) in parts.items()
        }
    in_order = np.array_equal(places, np.arange(laid))
    joined = ((key, jnp.concatenate(parts.pop(key))) for key in list(parts))
    return {key: value if in_order else value[places] for key, value in joined}


def logits(network: Network, batch: Batch, edits: Edits | None) -> NamedArray:
    shape = len(batch), batch.width, network.spec.vocab
    advice = "Run fewer prompts at once, or use ji.measure or Model.generate."
    costs.require_room(4 * math.prod(shape), "The logits", advice, on_device=True)
    request = Request([network.spec.layers], _every_column(batch))
    (hidden,) = read_all(network, batch, edits, {"final_norm": request}, average=False).values()
    found = _logits(network.unembedding, hidden, request.columns >= 0)
    return named(cropped(found, shape), "prompt", "position", "vocab")


def requests_for(
    network: Network, region: Region, *, average: bool
) -> tuple[dict[str, Request], int]:
    """What to read for a selection, and the bytes that it takes. Refuses what cannot fit."""
    requests = {site: _request(region, site) for site in region.sites if region.stages[site]}
    n_bytes = 0
    for site, request in requests.items():
        columns = Origin(site, region, average).columns
        entries = columns.shape[1] if average else columns.size
        n_bytes += entries * _entry_bytes(network, region.batch, site, request)
    advice = "Select fewer layers, positions or neurons, or use record_mean."
    costs.require_room(n_bytes, "The recording", advice, on_device=True)
    return requests, n_bytes


def record(
    network: Network,
    batch: Batch,
    edits: Edits | None,
    region: Region,
    *,
    average: bool,
    reader: Reader | None = None,
) -> dict[str, NamedArray]:
    """A selection's values with named axes, by site. `batch` is what is run."""
    requests, _ = requests_for(network, region, average=average)
    origin = FinishedOrigin if isinstance(region.batch, Finished) else Origin
    found = read_all(network, batch, edits, requests, average=average, reader=reader)
    result = {}
    for site, request in requests.items():
        layers = [found.pop((site, stage)) for stage in request.stages]
        if site == "scores" and reader is None:
            layers = [
                hide_unseen(network, region.batch, request, stage, value)
                for stage, value in zip(request.stages, layers, strict=True)
            ]
        order, _ = region.indices(site, "layer")
        if order is not None:
            layers = [layers[request.stages.index(stage)] for stage in order]
        single = {axis for axis in full_axes(site) if region.indices(site, axis)[1]}
        single |= {"prompt"} if average else set()
        single |= {"layer"} - set(sites.axes(site))
        axes = [axis for axis in full_axes(site) if axis not in single]
        dropped = [i for i, axis in enumerate(full_axes(site)) if axis in single]
        values = replicate(network.mesh, jnp.stack(layers).squeeze(dropped))
        if region.indices(site, "position")[0] is None:
            shape = [
                region.batch.width if a == "position" else n
                for a, n in zip(axes, values.shape, strict=True)
            ]
            values = cropped(values, tuple(shape))
        if region.is_traced:
            result[site] = named(values, *axes)
        else:
            result[site] = recorded(values, axes, origin(site, region, average))
    return result


def hide_unseen(
    network: Network, batch: Batch, request: Request, stage: int, scores: jax.Array
) -> jax.Array:
    """Scores that were read, or their mean, with HIDDEN_SCORE where no query looks."""
    visible = _visible(network, batch, request, stage)
    if len(scores) < len(visible):
        visible = visible.max(0, keepdims=True)
    return jnp.where(visible, scores, HIDDEN_SCORE)


def row_blocks(count: int, entries_each: int) -> Iterator[np.ndarray]:
    """The numbers of `count` prompts, as many at a time as the host may hold a mask of."""
    step = max(_MASK_ENTRIES // entries_each, 1)
    return (np.arange(first, min(first + step, count)) for first in range(0, count, step))


def selected_counts(
    request: Request, site: str, stage: int, counted: np.ndarray | None = None
) -> np.ndarray:
    """[1, n, *features]: of the prompts that are `counted`, how many the request selects."""
    assert request.region is not None
    if counted is None:
        counted = _has_token(request, site)
    each = request.columns.shape[1] * math.prod(request.region.shape(site)[2:])
    total: Any = 0
    for rows in row_blocks(len(counted), each):
        part = replace(request, columns=request.columns[rows], region=request.region.take(rows))
        total = total + (counted[rows] & selected_entries(part, site, stage)).sum(0, keepdims=True)
    return total


def _every_column(batch: Batch) -> np.ndarray:
    """[prompt, n]: each prompt's columns, and then -1 up to a bucket's size."""
    columns = np.where(batch.valid[:, : batch.width], np.arange(batch.width), -1)
    filler = steady.bucket(batch.width, len(batch)) - batch.width
    return np.pad(columns, ((0, 0), (0, filler)), constant_values=-1)


def _entry_bytes(network: Network, batch: Batch, site: str, request: Request) -> int:
    """What is kept of one column of one prompt."""
    size = axis_sizes(network.spec, batch, site) | {"key_position": batch.columns}
    shape = [size[axis] for axis in sites.features(site)]
    if request.units is not None:
        shape[0] = len(request.units)
    return len(request.stages) * math.prod(shape) * network.dtype.itemsize


def _request(region: Region, site: str) -> Request:
    batch = region.batch
    columns, _ = region.indices(site, "position")
    if columns is None:
        columns = _every_column(batch)
    units, _ = region.indices(site, sites.features(site)[0])
    layers, _ = region.indices(site, "layer")
    if is_traced(layers):
        raise InputError("A recording's layer= cannot be traced. Record all layers and index them.")
    stages = region.stages[site] if layers is None else sorted(set(layers.tolist()))
    run_columns = batch.run_columns if isinstance(batch, Finished) else None
    return Request(stages, columns, units, None if region.is_box else region, run_columns)


def selected_entries(request: Request, site: str, stage: int) -> Any:
    assert request.region is not None
    mask = request.region.mask(site, stage, request.columns, request.units)
    return mask[..., : request.region.batch.width] if sites.has_keys(site) else mask


def _has_token(request: Request, site: str) -> np.ndarray:
    return np.expand_dims(request.columns >= 0, tuple(range(2, 2 + len(sites.features(site)))))


def _visible(network: Network, batch: Batch, request: Request, stage: int) -> np.ndarray:
    """[prompt, n, 1, key]: the keys that each requested query looks at."""
    keys = batch.width if request.run_columns is None else request.run_columns.shape[1]
    queries = np.take_along_axis(batch.positions, request.columns, 1)
    distance = queries[:, :, None] - batch.positions[:, None, :keys]
    window = network.spec.attention[stage].window
    near = (distance >= 0) & (distance < (keys if window is None else window))
    branch = batch.branch[:keys]
    in_branch = (branch == 0) | (branch == batch.branch[request.columns][:, :, None])
    real = (request.columns >= 0)[:, :, None] & batch.valid[:, None, :keys]
    return (near & in_branch & real)[:, :, None]


def _counts(network: Network, batch: Batch, request: Request, site: str, stage: int) -> Any:
    """How many prompts went into each entry of a sum over prompts."""
    if site == "scores":
        counted = _visible(network, batch, request, stage)
    else:
        counted = _has_token(request, site)
    if request.region is None:
        counts = counted.sum(0, keepdims=True)
    else:
        counts = selected_counts(request, site, stage, counted)
    return counts.clip(1).astype(np.float32)


@jax.jit
def _logits(unembedding: Packed[Unembedding], hidden: Stream, valid: np.ndarray) -> jax.Array:
    return replicate(unembedding.mesh, jnp.where(valid[..., None], unembedding.unpack()(hidden), 0))


@jax.jit
def _select(
    value: jax.Array, slots: np.ndarray, units: Any, kept: Any, keys: np.ndarray | None
) -> jax.Array:
    value = value[jnp.arange(len(value))[:, None], slots]
    value = value if keys is None else jnp.take_along_axis(value, keys.clip(0), -1)
    return jnp.where(kept, value if units is None else value[:, :, units], 0)


@jax.jit
def _accumulate(total: jax.Array | None, value: jax.Array) -> jax.Array:
    part = value.sum(0, keepdims=True, dtype=wide(value.dtype))
    return part if total is None else total + part
