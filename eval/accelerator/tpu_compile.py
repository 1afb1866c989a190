"""The TPU compiler's cycles and memory for a neuron sweep, with no TPU: `make bench-tpu-compile`.

That target sets libtpu's variables and takes the network away, so that it looks for no service.
"""

import argparse
import functools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from compiled_text import executed, has_network, parse
from executables import READOUT, STAGE, trace_sweep
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding
from workload import workload

from jaxinterp.engine.devices import Device
from jaxinterp.engine.step import Taps
from jaxinterp.loading.families import make_spec
from jaxinterp.nn import shortcuts
from jaxinterp.nn.block import block_shapes
from jaxinterp.nn.mlp import MLP
from jaxinterp.nn.outline import outline
from jaxinterp.nn.products import computed_once, one_pass, product
from jaxinterp.nn.spec import Spec, Weights

VARIABLES = (
    "JAX_PLATFORMS",
    "TPU_SKIP_MDS_QUERY",
    "TPU_ACCELERATOR_TYPE",
    "TPU_WORKER_HOSTNAMES",
    "TPU_WORKER_ID",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY",
    "ALLOW_MULTIPLE_LIBTPU_LOAD",
)
# The topology, and the bytes that JAX may allocate on one chip.
CHIPS = {"v5e": ("v5e:2x4", int(15.75 * 2**30)), "v6e": ("v6e:2x2", int(31.25 * 2**30))}
PARTS = "layer", "readout", "mlp"


class Cost(NamedTuple):
    cycles: int
    temporary_bytes: int


def cycles(text: str) -> int:
    """The sum of the estimates in compiled text, with each loop's body counted once a trip."""
    return sum(
        times * int(estimate)
        for _, instruction, times in executed(parse(text))
        for estimate in re.findall(r'"estimated_cycles":"(\d+)"', instruction.attributes)
    )


class Chip:
    def __init__(self, name: str) -> None:
        topology, memory = CHIPS[name]
        self.device = Device(f"TPU {name}", memory)
        self.sharding = SingleDeviceSharding(
            topologies.get_topology_desc(topology, "tpu").devices[0]
        )
        self.matmul = functools.cache(self._matmul)

    def array(self, *shape: int, dtype: str = "bfloat16") -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.sharding)

    def cost(self, traced: jax.stages.Traced) -> Cost:
        compiled = traced.lower().compile()
        return Cost(cycles(compiled.as_text()), compiled.memory_analysis().temp_size_in_bytes)

    def _matmul(self, rows: int, inputs: int, outputs: int) -> int:
        given = self.array(rows, inputs), self.array(inputs, outputs)
        return self.cost(jax.jit(jnp.matmul).trace(*given)).cycles


def mlp_kept(spec: Spec, weights: Weights, x: jax.Array, kept: dict[str, jax.Array]) -> jax.Array:
    """As a sweep runs it: the unedited inputs and products are read from memory."""
    return MLP(spec, weights)(x, Taps(unedited_values=kept))


def mlp_riding(weights: Weights, x: jax.Array, unedited: jax.Array) -> jax.Array:
    """The alternative: the unedited token is one more slot, multiplied at full accuracy."""

    def times(x: jax.Array, name: str) -> jax.Array:
        first = product("psi,io->pso", x[:, :1], weights[name])
        rest = one_pass("psi,io->pso", computed_once(x[:, 1:] - x[:, :1]), weights[name])
        return jnp.concatenate([first, first + rest], 1)

    x = jnp.concatenate([unedited, x], 1)
    return times(jax.nn.silu(times(x, "gate")) * times(x, "up"), "down")[:, 1:]


def mlp_forms(chip: Chip, spec: Spec, prompts: int, slots: int) -> dict[str, jax.stages.Traced]:
    weights = {name: chip.array(*block_shapes(spec, 0)[name]) for name in ("gate", "up", "down")}
    x, declared = chip.array(prompts, slots, spec.width, dtype="float32"), outline(spec)
    kept = {
        point: chip.array(prompts, 1, declared.entries(point, 0), dtype="float32")
        for point in declared.difference_form_points[0]
    }
    return {
        "MLP, unedited run kept": jax.jit(functools.partial(mlp_kept, spec)).trace(
            weights, x, kept
        ),
        "MLP, unedited run riding": jax.jit(mlp_riding).trace(weights, x, kept["mlp_in"]),
    }


def report(chip: Chip, parts: list[str]) -> Iterator[list[str]]:
    work = workload()
    spec, sweep = make_spec(work.config), trace_sweep(work, "mixed", chip.device)
    narrow = trace_sweep(work, "bfloat16", chip.device, like=sweep)
    block, rows = outline(spec).blocks[0], sweep.prompts * sweep.slots

    def line(
        name: str,
        traced: jax.stages.Traced,
        shapes: list[tuple[int, ...]],
        in_bfloat16: jax.stages.Traced | None = None,
    ) -> list[str]:
        cost, bare = chip.cost(traced), sum(chip.matmul(rows, *shape) for shape in shapes)
        return [
            chip.device.name,
            f"{sweep.prompts} x {sweep.slots}",
            name,
            f"{cost.cycles / 1e6:.2f}",
            "" if in_bfloat16 is None else f"{cost.cycles / chip.cost(in_bfloat16).cycles:.2f}",
            f"{cost.cycles / bare:.2f}",
            f"{cost.temporary_bytes / 1e6:.0f}",
        ]

    def of_sweep(name: str, executable: str, shapes: list[tuple[int, ...]]) -> list[str]:
        mixed, own = (each.most_called(executable) for each in (sweep, narrow))
        return line(name, mixed.traced(chip.sharding), shapes, own.traced(chip.sharding))

    if "layer" in parts:
        yield of_sweep("Layer", STAGE, [linear.kernel.shape for linear in shortcuts.linears(block)])
    if "readout" in parts:
        yield of_sweep("Readout", READOUT, [(spec.width, spec.vocab)])
    if "mlp" in parts:
        shapes = [block_shapes(spec, 0)[name] for name in ("gate", "up", "down")]
        for name, traced in mlp_forms(chip, spec, sweep.prompts, sweep.slots).items():
            yield line(name, traced, shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=list(CHIPS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    if has_network() or not all(name in os.environ for name in VARIABLES):
        parser.error("libtpu needs its variables set and no network. Use `make bench-tpu-compile`.")
    ratios = "Over our bfloat16 | Over bare matmuls"
    print(f"| Chip | Prompts x slots | Part | Million cycles | {ratios} | Temporaries, MB |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for name in options.chips:
        for cells in report(Chip(name), options.parts):
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
