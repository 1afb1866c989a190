"""The control of an untrained model, which is drawn and run one layer at a time.

Its values are those of `model.randomized(seed)`. But all prompts go through a layer before the next
is drawn, so the device holds their streams and one layer, where it would hold a second model.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxinterp import lens
from jaxinterp.arithmetic import survey
from jaxinterp.arithmetic.grid import Task, Tokens
from jaxinterp.arrays import named
from jaxinterp.engine import costs
from jaxinterp.engine.forward import distinct_prompts, shared_columns, take_rows
from jaxinterp.engine.jobs import Chunk, Need, open_job
from jaxinterp.engine.slots import Slots
from jaxinterp.engine.step import Taps, compiled, recorded
from jaxinterp.interventions.prompts import Batch
from jaxinterp.loading.networks import THREADS, random_weight
from jaxinterp.model import Model, codec
from jaxinterp.nn.attention import KEYS_VALUES
from jaxinterp.nn.context import Context
from jaxinterp.nn.network import Network
from jaxinterp.nn.sharding import replicate, weight_sharding
from jaxinterp.nn.spec import Shapes, Weights, block_shapes, outer_shapes
from jaxinterp.nn.transformer import forward, output_of


def map_neurons(
    model: Model, seed: int, tokens: Tokens, table: xr.Dataset, rows: np.ndarray
) -> xr.Dataset:
    """`survey.map_neurons` of the untrained model, without grades."""
    layer, index = table["layer"].values, table["index"].values
    digit, ids = survey.digits_after(table), sorted(survey.answer_values(tokens, table))
    activation = np.full((len(layer), len(tokens.grid)), np.nan, np.float32)
    logit = np.empty((len(layer), len(ids)), np.float32)

    def work(chunk: Chunk) -> None:
        blocks = list(_blocks(model, tokens, rows[chunk.own]))
        for stage, network in _stages(model.network, seed, last=int(layer.max())):
            own = np.flatnonzero(layer == stage)
            for block in blocks:
                neurons = block.advance(network, stage, record=bool(len(own)))
                if neurons is not None:
                    picked = _picked(network.mesh, neurons, -1 - digit[own], index[own])
                    activation[own[:, None], block.rows] = np.asarray(picked)[:, : len(block.rows)]
            if len(own):
                logit[own] = survey.neuron_logits(Model(network), stage, index[own], ids)
            chunk.report((stage + 2) / (layer.max() + 2))

    with open_job(model.network, "untrained") as job:
        job.run(tokens.lengths[rows] - 1, partial(need, model.network), work)
    return survey.assemble(tokens, table, activation, logit)


class Entry(NamedTuple):
    """The stream that enters a layer, at one position of a task's aligned prompts."""

    layer: int
    position: int


def stream(
    model: Model, seed: int, task: Task, rows: np.ndarray, entry: Entry
) -> Float[np.ndarray, "prompt embed"]:
    """The untrained model's stream at `entry`."""
    found = np.empty((len(rows), model.spec.width))

    def work(chunk: Chunk) -> None:
        blocks = _task_blocks(model, task, rows, chunk.own, entry)
        for stage, network in _stages(model.network, seed, last=entry.layer - 1):
            for block in blocks:
                block.advance(network, stage, record=False)
        for block in blocks:
            found[block.rows] = block.read(entry.position)

    _run(model, task, len(rows), work)
    return found


def shifted_logits(
    model: Model,
    seed: int,
    task: Task,
    rows: np.ndarray,
    entry: Entry,
    shifts: Float[np.ndarray, "shift prompt embed"],
    ids: list[int],
) -> Float[np.ndarray, "shift prompt token"]:
    """The untrained model's last logits for `ids`, with each shift in turn added at `entry`."""
    cases, added = np.tile(rows, len(shifts)), shifts.reshape(-1, model.spec.width)
    found = np.empty((len(cases), len(ids)), np.float32)

    def work(chunk: Chunk) -> None:
        blocks = _task_blocks(model, task, cases, chunk.own, entry)
        for stage, network in _stages(model.network, seed, last=model.spec.layers - 1):
            for block in blocks:
                if stage == entry.layer:
                    block.add(entry.position, added[block.rows])
                block.advance(network, stage, record=False)
            chunk.report((stage + 2) / (model.spec.layers + 1))
        for block in blocks:
            last = named(block.read(block.width - 1), "prompt", "embed")
            logits = lens.residual(Model(network), last, tokens=ids, centred=False)
            found[block.rows] = logits.values

    _run(model, task, len(cases), work)
    return found.reshape(len(shifts), len(rows), len(ids))


def _run(model: Model, task: Task, count: int, work: Callable[[Chunk], None]) -> None:
    with open_job(model.network, "untrained") as job:
        job.run(np.full(count, task.positions["last"] + 1), partial(need, model.network), work)


def need(network: Network, length: int) -> Need:
    """A prompt's stream. The temporaries are those of one block, however many prompts there are."""
    return Need(held=length * costs.point_bytes(network, ["resid_pre"]), working=0)


class _Block:
    """Prompts of one length on their way through the layers. A shared prefix runs once."""

    def __init__(self, network: Network, batch: Batch, rows: np.ndarray, read_columns: int) -> None:
        self.rows, self.width = rows, batch.width
        shared = shared_columns(network, batch, 0, batch.width - read_columns)
        self.view = Slots.of([shared], batch.width, range(shared)).view(batch)
        self.x = jax.device_put(batch.tokens[:, shared:])
        self.prefix = None
        if shared:
            prefixes, self.prefix_rows = distinct_prompts(batch.cut(shared))
            self.prefix_view = Slots.of([0], shared, range(0)).view(prefixes)
            self.prefix = jax.device_put(prefixes.tokens)

    def advance(
        self, network: Network, stage: int, *, record: bool
    ) -> Float[Array, "prompt slot neuron"] | None:
        def run(x: Array, context: Context) -> Array:
            return output_of(forward(compiled(network, stage, stage), x, lambda _: context))

        past = None
        if self.prefix is not None:
            context = Context(self.prefix_view, Taps(record=(KEYS_VALUES,)), None)
            self.prefix = run(self.prefix, context)
            if stage >= 0:
                past = take_rows(recorded(context)[KEYS_VALUES], self.prefix_rows)
        context = Context(self.view, Taps(record=("mlp_post",) if record else ()), past)
        # Waiting keeps the temporaries of all blocks from being queued at once.
        self.x = run(self.x, context).block_until_ready()
        return recorded(context).get("mlp_post")

    def read(self, position: int) -> Float[np.ndarray, "prompt embed"]:
        return np.asarray(self.x)[: len(self.rows), position - self.width]

    def add(self, position: int, shift: Float[np.ndarray, "prompt embed"]) -> None:
        x = np.array(self.x)
        x[: len(self.rows), position - self.width] += shift.astype(x.dtype)
        self.x = jax.device_put(x, self.x.sharding)


def _blocks(model: Model, tokens: Tokens, rows: np.ndarray) -> Iterator[_Block]:
    digits = int(tokens.answer_lengths.max())
    for length in np.unique(tokens.lengths[rows]):
        for block, real in survey.blocks(rows[tokens.lengths[rows] == length]):
            batch = codec(model).batch([tokens.ids[row][:-1] for row in block])
            yield _Block(model.network, batch, block[:real], digits)


def _task_blocks(
    model: Model, task: Task, rows: np.ndarray, cases: np.ndarray, entry: Entry
) -> list[_Block]:
    """Blocks of `rows[cases]`. Each knows its prompts by their index in `rows`."""
    blocks = []
    for block, real in survey.blocks(cases):
        batch = codec(model).batch(task.prompts(rows[block]))
        blocks.append(_Block(model.network, batch, block[:real], batch.width - entry.position))
    return blocks


def _stages(trained: Network, seed: int, last: int) -> Iterator[tuple[int, Network]]:
    """Each stage's number, with a network in which that stage has its untrained weights."""
    trained = trained.without_dictionaries()
    spec = trained.spec
    network = replace(trained, outer=_draw(trained, seed, None, outer_shapes(spec)))
    yield -1, network
    for layer in range(last + 1):
        block = _draw(trained, seed, layer, block_shapes(spec))
        yield layer, replace(network, blocks=(block,) * spec.layers)


def _draw(like: Network, seed: int, layer: int | None, shapes: Shapes) -> Weights:
    """One layer of `random_network`, or with no layer its outer weights."""
    dtype = jnp.dtype("bfloat16") if like.mixed else like.dtype

    def values(name: str) -> np.ndarray:
        return random_weight(seed, layer, name, shapes[name], dtype)

    with ThreadPoolExecutor(THREADS) as pool:
        return {
            name: jax.device_put(value, weight_sharding(like.mesh, like.spec, name))
            for name, value in zip(shapes, pool.map(values, shapes), strict=True)
        }


@jax.jit(static_argnums=0)
def _picked(
    mesh: Mesh | None,
    neurons: Float[Array, "prompt slot neuron"],
    slots: np.ndarray,
    indices: np.ndarray,
) -> Float[Array, "chosen prompt"]:
    return replicate(mesh, neurons[:, slots, indices].T)
