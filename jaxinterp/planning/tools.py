"""What a call of each tool would take. Only the weights' shapes are read, so they may be abstract.

Each call is checked as the tool checks it, and is cut into chunks by the job runner from the
tool's own `need`. So what a tool would refuse is refused here.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxinterp.engine import costs, generation, recording
from jaxinterp.engine.binding import bind_all
from jaxinterp.engine.jobs import Job, MemoryNeed
from jaxinterp.interventions.edits import Edit
from jaxinterp.interventions.prompts import PromptsLike, as_prompts
from jaxinterp.interventions.selections import Selection
from jaxinterp.loading.networks import THREADS
from jaxinterp.metrics import GradedMetric
from jaxinterp.model.api import Edits, Model, codec
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.nn.products import wide
from jaxinterp.nn.sharding import axis_size
from jaxinterp.probes.api import layers_at_once
from jaxinterp.resolve.regions import Region
from jaxinterp.sweeps import generating, gradients, grouping, search
from jaxinterp.sweeps.api import Over
from jaxinterp.sweeps.exact import ExactRunner
from jaxinterp.sweeps.graded import graded_problems
from jaxinterp.sweeps.plan import Planner
from jaxinterp.sweeps.problem import Problem, make_problem
from jaxinterp.sweeps.savings import flops

Memory = int | str | None


def weight_bytes(model: Model) -> int:
    """Count what a model's weights take on each device."""
    return costs.weight_bytes(model.network)


def spare_bytes(model: Model) -> int:
    """Say how much may be held on the device and on the host, beside the work of another tool."""
    return min(costs.budget(model.network) // 4, costs.host_bytes() // 8)


@dataclass(frozen=True)
class StageCost:
    """One step of a run. Its memory is beside the weights."""

    flops: float
    activation_bytes: int  # per device
    host_bytes: int
    prompts: int = 0
    at_once: int = 0  # of the prompts
    cells: int = 0
    plain_flops: float = 0  # of an exact sweep that took one full pass for each cell

    def times(self, count: float) -> "StageCost":
        """The same call, so many times in turn."""
        return replace(self, flops=self.flops * count, plain_flops=self.plain_flops * count)

    def holding(self, *, device: int = 0, host: int = 0) -> "StageCost":
        """While so many more bytes are kept."""
        on_device, on_host = self.activation_bytes + device, self.host_bytes + host
        return replace(self, activation_bytes=on_device, host_bytes=on_host)

    def then(self, other: "StageCost") -> "StageCost":
        return replace(
            self,
            flops=self.flops + other.flops,
            activation_bytes=max(self.activation_bytes, other.activation_bytes),
            host_bytes=max(self.host_bytes, other.host_bytes),
        )


def load(network: Network) -> StageCost:
    """The host holds the weights that its threads have read ahead."""
    sizes = sorted(weight.size * weight.dtype.itemsize for weight in jax.tree.leaves(network))
    return StageCost(0, 0, sum(sizes[-2 * THREADS - 1 :]))


def sweep(
    model: Model,
    prompts: PromptsLike,
    edit: Edit,
    *,
    over: Over,
    metric: Any,
    background: Edits = (),
    memory: Memory = None,
) -> StageCost:
    if isinstance(metric, GradedMetric):
        prompts = as_prompts(prompts)
        grading, _, (problem,) = graded_problems(model, prompts, edit, over, metric, background)
        return _graded(problem, grading, memory)
    return _exact(make_problem(model, prompts, edit, over, metric, background), memory)


def attribute(
    model: Model,
    prompts: PromptsLike,
    edit: Edit,
    *,
    over: Over,
    metric: Any,
    exact: int = 0,
    background: Edits = (),
    memory: Memory = None,
) -> StageCost:
    problem = make_problem(model, prompts, edit, over, metric, background)
    need, cells = partial(gradients.need, problem), len(problem.cells)
    cost = chunked(problem.network, problem.scorer.batch.lengths, need, memory)
    cost = replace(cost, flops=gradients.estimate_flops(problem), cells=cells)
    cost = cost.holding(host=_result_bytes(problem))
    if not exact:
        return cost
    # The patched cells are taken to be average ones, and no group to be flagged.
    share = search.FIRST_BATCH * exact / cells + 1 / grouping.LARGEST_GROUP
    share = 1 if grouping.grouped_axis(problem.cells) is None else min(share, 1)
    return cost.then(_exact(problem, memory).times(share).holding(host=2 * _result_bytes(problem)))


def record(
    model: Model, prompts: PromptsLike, where: Selection, *, average: bool = False
) -> StageCost:
    network, batch = model.network, codec(model).batch(prompts)
    region = Region(where, model.spec, batch).require_any()
    requests, kept = recording.requests_for(network, region, average=average)
    need = partial(recording.pass_need, network, batch, None, requests)
    depth = max(stage for request in requests.values() for stage in request.stages) + 1
    found = chunked(network, batch.lengths, need).times(min(depth / model.spec.layers, 1))
    return found.holding(device=2 * kept)  # in parts, and joined


def generate(
    model: Model, prompts: PromptsLike, edits: Sequence[Edit] = (), *, max_tokens: int
) -> StageCost:
    """As if no output ended before `max_tokens`."""
    network, coder, spec = model.network, codec(model), model.spec
    batch = coder.batch(prompts)
    coder.check_context(int(batch.lengths.argmax()), batch.width, max_tokens - 1)
    lengths = batch.lengths
    batch = batch.followed_by(np.zeros((len(batch), max_tokens - 1), np.int32))
    bound = bind_all(network, coder, batch, edits)
    need = partial(generation.need, network, new_tokens=max_tokens, edits=bound)
    found = chunked(network, lengths, need)
    each = (max_tokens - 1) * token_flops(network) + max_tokens * 2 * spec.width * spec.vocab
    return replace(found, flops=found.flops + each * len(lengths))


def probe(
    model: Model,
    prompts: PromptsLike,
    site_at: Callable[[list[int]], Selection],
    layers: list[int],
    memory: float,
) -> StageCost:
    """`probes.scan`, which records as many layers at a time as `memory` holds, and trains on them.

    `site_at` gives the selection for some layers. The probes' own FLOPs are not counted.
    """
    batch = codec(model).batch(prompts)
    region = Region(site_at(layers[:1]), model.spec, batch).require_any()
    (site,) = region.sites
    tokens = int(region.columns(site)[:, :-1].sum())
    per_layer = 4 * tokens * outline(model.spec).entries(site, batch.width)
    at_once = min(layers_at_once(site, per_layer, memory), len(layers))
    layers = Region(site_at(layers), model.spec, batch).stages[site]
    deepest = sorted(layers)[-at_once:]
    found = record(model, prompts, site_at(deepest))
    # Each recording starts again from the first layer.
    depths = sum(layer + 1 for layer in sorted(layers)[::-at_once])
    values = at_once * per_layer
    training = int(min(3 * values, memory))
    return found.times(depths / (deepest[-1] + 1)).holding(host=values + training)


def chunked(
    network: Network, lengths: np.ndarray, need: Callable[[int], MemoryNeed], memory: Memory = None
) -> StageCost:
    """One pass over prompts of some lengths, in the job runner's chunks."""
    chunks = list(_job(network, memory).chunks(lengths, need))
    return StageCost(
        flops=float(lengths.sum()) * token_flops(network),
        activation_bytes=max(chunk.n_bytes for chunk in chunks),
        host_bytes=0,
        prompts=len(lengths),
        at_once=chunks[0].real,
    )


def token_flops(network: Network) -> float:
    return float(outline(network.spec).layer_flops.sum())


def _job(network: Network, memory: Memory) -> Job:
    return Job(costs.budget(network, memory), axis_size(network.mesh, "data"))


def _graded(problem: Problem, grading: generating.Grading, memory: Memory) -> StageCost:
    """As if no reply ended before `max_tokens`, and every cell read its prompts whole."""
    network, lengths = problem.network, problem.scorer.batch.lengths
    cost = chunked(network, lengths, partial(generating.need, problem, grading), memory)
    per_token = token_flops(network) + 2 * network.spec.width * network.spec.vocab
    flops = cost.flops + per_token * grading.options.max_tokens * len(lengths)
    replies = (int(problem.cells.live.any(1).sum()) + 1) * grading.samples
    rows = generating.most_rows() * generating.row_need(problem, grading, int(lengths.max())).total
    n_bytes = min(cost.activation_bytes + rows, costs.budget(network, memory))
    return replace(cost, flops=flops * replies, activation_bytes=n_bytes, cells=len(problem.cells))


def _exact(problem: Problem, memory: Memory) -> StageCost:
    todo, job = np.flatnonzero(problem.cells.live.any(1)), _job(problem.network, memory)
    planner = Planner(ExactRunner(problem), todo, job, None)
    chunk = next(job.chunks(problem.scorer.batch.lengths, planner.need))
    cells, prompts = problem.cells.live.shape
    n_bytes, (needed, plain) = planner.plan(chunk, todo).n_bytes, flops(problem)
    return StageCost(needed, n_bytes, _result_bytes(problem), prompts, chunk.real, cells, plain)


def _result_bytes(problem: Problem) -> int:
    """The result, a copy while it is put together, and three flags for each entry."""
    return math.prod(problem.cells.live.shape) * (2 * wide(problem.network.dtype).itemsize + 3)
