"""The jitted functions that a neuron sweep calls, found from the weights' shapes alone.

The sweep's own planner and tiles are traced, so these are the very functions that would run.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from workload import Workload

import jaxinterp as ji
from jaxinterp.engine import costs, devices
from jaxinterp.engine.jobs import Chunk, Job
from jaxinterp.loading.families import make_spec
from jaxinterp.loading.networks import abstract_network
from jaxinterp.nn.network import Network
from jaxinterp.sweeps import tiles
from jaxinterp.sweeps.base_run import BaseRun
from jaxinterp.sweeps.exact import ExactRunner
from jaxinterp.sweeps.plan import Planner
from jaxinterp.sweeps.problem import make_problem

STAGE, READOUT = "run_stage", "compiled_score"


@dataclass(frozen=True)
class Executable:
    name: str
    jaxpr: ClosedJaxpr

    def traced(self, sharding: jax.sharding.Sharding | None = None) -> jax.stages.Traced:
        shapes = [
            jax.ShapeDtypeStruct(given.shape, given.dtype, sharding=sharding)
            for given in self.jaxpr.in_avals
        ]
        return jax.jit(jaxpr_as_fun(self.jaxpr)).trace(*shapes)


@dataclass(frozen=True)
class TracedSweep:
    """The work for the first chunk of prompts. Any other chunk has the same shapes."""

    chunk: Chunk
    slots: int
    most_cells: int
    planned_bytes: int  # the temporaries of a stage or a readout, by the planner's estimate
    calls: Counter[Executable]

    @property
    def prompts(self) -> int:
        return len(self.chunk.rows)

    def most_called(self, name: str) -> Executable:
        return next(each for each, _ in self.calls.most_common() if each.name == name)


def trace_sweep(
    work: Workload, dtype: str, device: devices.Device, like: TracedSweep | None = None
) -> TracedSweep:
    """Trace every neuron of the later half of the layers, as it would be planned for `device`.

    With `like`, the tiles take the shape of that sweep's, so that two dtypes can be compared.
    """
    network = abstract_network(make_spec(work.config), dtype)
    where = ji.at("mlp_post", layer=list(work.late_layers), position=-1)
    metric = ji.metrics.indirect_effect(work.answers, work.source_answers)
    with devices.planning_for(device):
        edit = ji.patch(where, source=work.source)
        problem = make_problem(ji.Model(network), work.base, edit, ("layer", "neuron"), metric)
        todo, job = np.arange(len(problem.cells)), Job(costs.budget(network))
        planner = Planner(ExactRunner(problem), todo, job, None)
        chunk = next(job.chunks(problem.scorer.batch.lengths, planner.need))
        if like is not None:
            chunk, planner.keeps_shapes = like.chunk, True
            planner.shapes[like.prompts, chunk.length] = like.slots, like.most_cells
        plan = planner.plan(chunk, todo)
    # Tiles that enter at one layer call the same functions, so one of them stands for all.
    examples = {tile.entry: tile for tile in plan.tiles}
    repeats = Counter(tile.entry for tile in plan.tiles)

    def run(network: Network) -> None:
        traced = replace(problem, network=network, edit=replace(problem.edit, network=network))
        base, kind = BaseRun(traced, chunk.rows, planner.keep), ExactRunner(traced)
        for entry, tile in examples.items():
            with jax.named_scope(str(repeats[entry])):
                tiles.score(base, tile, kind.run(base, tile))

    calls = Counter[Executable]()
    with devices.planning_for(device):
        whole = jax.make_jaxpr(run)(network)
    for call in whole.eqns:
        if call.primitive.name == "jit":
            times = int(str(call.source_info.name_stack) or 1)
            calls[Executable(call.params["name"], call.params["jaxpr"])] += times
    planned = plan.n_bytes - len(chunk.rows) * planner.keep.n_bytes(problem, chunk.length)
    return TracedSweep(chunk, plan.tiles[0].n_slots, plan.tiles[0].most_cells, planned, calls)


def matmul_flops(traced: jax.stages.Traced, platform: str) -> Counter[tuple[str, str]]:
    """The FLOPs of one call as it is lowered for a platform, by the types of the two operands."""
    module: Any = traced.lower(lowering_platforms=(platform,)).compiler_ir()
    functions = {function.name.value: function.operation for function in module.body.operations}
    flops = Counter[tuple[str, str]]()

    def count(parent: ir.Operation, times: int) -> None:
        for op in _inside(parent):
            if op.name == "stablehlo.dot_general":
                left, right = (str(operand.type.element_type) for operand in op.operands)
                flops[left, right] += times * _flops(op)
            elif op.name == "func.call":
                count(functions[op.attributes["callee"].value], times)
            else:
                count(op, times * _trips(op) if op.name == "stablehlo.while" else times)

    count(functions["main"], 1)
    return flops


def _inside(parent: ir.Operation) -> Iterator[ir.Operation]:
    for region in parent.regions:
        for block in region:
            yield from (op.operation for op in block)


def _flops(dot: ir.Operation) -> int:
    numbers = stablehlo.DotDimensionNumbers(dot.attributes["dot_dimension_numbers"])
    summed = [dot.operands[0].type.shape[axis] for axis in numbers.lhs_contracting_dimensions]
    return 2 * math.prod(dot.result.type.shape) * math.prod(summed)


def _trips(loop: ir.Operation) -> int:
    """A scan counts from 0 up to the one constant in its condition."""
    (limit,) = (op for op in loop.regions[0].blocks[0] if op.name == "stablehlo.constant")
    return ir.IntegerAttr(limit.attributes["value"].get_splat_value()).value
