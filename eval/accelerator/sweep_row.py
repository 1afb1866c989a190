"""jaxinterp's row for one dtype, in a process of its own."""

import math
import sys
import time
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from rows import MATMUL_ROWS, TINY_MATMUL_ROWS, Order, Row, seconds_each
from workload import Workload, workload

import jaxinterp as ji
from jaxinterp.engine import costs, devices
from jaxinterp.errors import size_text
from jaxinterp.loading.families import make_spec
from jaxinterp.loading.networks import abstract_network
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.nn.sharding import axis_size, make_mesh
from jaxinterp.nn.spec import Spec

HEADROOM = 2 * 10**9  # beside the weights, for tiles large enough to keep matrix units busy
LEAST_HEADROOM = 7 * 10**8  # a 16 GB TPU has just this much
SWEEP_SECONDS = 8  # were it to run at a plain matmul's rate
CHECKED = 6


def lay_out(spec: Spec, dtype: str) -> Network | None:
    """The weights' shapes on the fewest devices that have room for them, if there are so many."""
    memory = devices.current().memory or math.inf
    counts = [count for count in (2, 4, 8) if count <= jax.local_device_count()]
    meshes = [None, *(make_mesh({"model": count}) for count in counts)]
    layouts = [abstract_network(spec, dtype, mesh) for mesh in meshes]
    for headroom in (HEADROOM, LEAST_HEADROOM):
        for network in layouts:
            if costs.weight_bytes(network) + headroom <= memory:
                return network
    return None


def with_random_weights(shapes: Network) -> ji.Model:
    """Drawn on the device. They are exact in bfloat16, so every dtype has the same model."""
    leaves, structure = jax.tree.flatten(shapes)
    # One at a time and the largest first, so that no temporary adds to the peak of memory.
    weights = {
        number: _draw(number, leaf.shape, leaf.dtype, leaf.sharding).block_until_ready()
        for number, leaf in sorted(enumerate(leaves), key=lambda each: -each[1].size)
    }
    return ji.Model(structure.unflatten(weights[number] for number in range(len(leaves))))


@partial(jax.jit, static_argnums=(1, 2, 3))
def _draw(
    seed: int, shape: tuple[int, ...], dtype: np.dtype, sharding: jax.sharding.Sharding | None
) -> jax.Array:
    values = jnp.ones(shape)  # a norm's gain
    if len(shape) == 2:
        limit = 0.02 * math.sqrt(3)  # for a deviation of 0.02
        values = jax.random.uniform(jax.random.key(seed), shape, minval=-limit, maxval=limit)
    values = jax.lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7).astype(dtype)
    return values if sharding is None else jax.lax.with_sharding_constraint(values, sharding)


def matmul_rate(spec: Spec, dtype: str, tiny: bool) -> float:
    """FLOP/s on one device. The values are random, since a chip runs faster on constant ones."""
    rows = TINY_MATMUL_ROWS if tiny else MATMUL_ROWS
    x, weight = (
        _draw(0, shape, jnp.dtype(dtype), None)
        for shape in ((rows, spec.width), (spec.width, spec.neurons))
    )
    precision = "highest" if dtype == "float32" else "default"
    matmul = jax.jit(partial(jnp.matmul, precision=precision))

    def run(repeats: int) -> None:
        # One is always queued, and no more, or their outputs would pile up in memory.
        product = matmul(x, weight)
        for _ in range(repeats - 1):
            previous, product = product, matmul(x, weight)
            previous.block_until_ready()
        product.block_until_ready()

    return 2 * rows * weight.size / seconds_each(run, 0.01 if tiny else 0.5)


def neurons_to_sweep(spec: Spec, work: Workload, rate: float) -> int:
    """In each late layer. A power of two, so that a second run finds its code compiled."""
    later = sum(outline(spec).layer_flops[layer + 1 :].sum() for layer in work.late_layers)
    readouts = len(work.late_layers) * 2 * spec.width * spec.vocab
    affordable = SWEEP_SECONDS * rate / (len(work.base) * (later + readouts))
    return min(2 ** int(math.log2(max(affordable, 2 * CHECKED))), spec.neurons)


def patch(work: Workload, layer: int | list[int], neuron: int | list[int]) -> ji.Edit:
    return ji.patch(ji.at("mlp_post", layer=layer, neuron=neuron, position=-1), source=work.source)


def peak_bytes() -> int | None:
    """A TPU counts its executables' temporaries as reserved. A CPU keeps no count."""
    every = [device.memory_stats() or {} for device in jax.local_devices()]
    names = "peak_bytes_in_use", "peak_bytes_reserved"
    return max(sum(stats.get(name, 0) for name in names) for stats in every) or None


def measure(order: Order, row: Row) -> None:
    work = workload(order.tiny, order.layers)
    spec, row.device = make_spec(work.config), jax.local_devices()[0].device_kind
    if jax.default_backend() == "cpu" and not order.tiny:
        row.remark = (
            f"JAX sees no GPU or TPU. Run `{sys.executable} -m pip install -e '.[cuda]'`, or "
            "'.[tpu]'. To try it on a CPU, add ARGS=--tiny."
        )
        return
    if (shapes := lay_out(spec, row.dtype)) is None:
        needed = costs.weight_bytes(abstract_network(spec, row.dtype))
        row.remark = (
            f"Skipped: {size_text(needed)} of weights leave no room in "
            f"{size_text(devices.current().memory)}. A shorter model may fit: ARGS='--layers 8'."
        )
        return
    row.devices = axis_size(shapes.mesh, "model")
    rate = row.matmul_rate = matmul_rate(spec, "bfloat16", order.tiny)
    if row.dtype == "float32":
        rate = matmul_rate(spec, "float32", order.tiny)
    model, layers = with_random_weights(shapes), list(work.late_layers)
    edit = patch(work, layers, list(range(neurons_to_sweep(spec, work, rate))))
    metric = ji.metrics.indirect_effect(work.answers, work.source_answers)

    def sweep() -> xr.DataArray:
        over = "layer", "neuron"
        return ji.sweep(model, work.base, edit, over=over, metric=metric, progress=False)

    sweep()  # compiles
    start = time.perf_counter()
    result = sweep()
    row.seconds, row.peak_bytes = time.perf_counter() - start, peak_bytes()
    row.cells, row.flops, row.noise = result[..., 0].size, result.flops, result.noise
    # The last three layers each reach the readout by a path of their own.
    cells = list(enumerate([*layers[: CHECKED - 3], *layers[-3:]]))
    row.fast = [result.sel(layer=layer, neuron=neuron).values.tolist() for neuron, layer in cells]
    row.save(order.path)
    row.plain = [
        ji.measure(model, work.base, patch(work, layer, neuron), metric=metric).values.tolist()
        for neuron, layer in cells
    ]


if __name__ == "__main__":
    # The table says the same in its last column.
    warnings.filterwarnings("ignore", ".*smaller than the rounding noise")
    asked = Order.from_argv()
    filled = Row.read(asked.path)
    measure(asked, filled)
    filled.save(asked.path)
