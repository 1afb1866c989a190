"""Make the device mesh, and lay weights and work over it by one table."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxinterp.errors import InputError, suggest
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.nn.spec import Spec, Weights

AXES = ("data", "model")

# For each matrix: the axis that is split over "model", and the site and axis that count its units.
# Every device holds a part of each expert, so that its load does not depend on the routing.
_SPLITS = {
    "q": (-1, "q", "head"),
    "k": (-1, "k", "head"),
    "v": (-1, "v", "head"),
    "z_gate": (-1, "z", "head"),
    "o": (-2, "z", "head"),
    "gate": (-1, "mlp_post", "neuron"),
    "up": (-1, "mlp_post", "neuron"),
    "down": (-2, "mlp_post", "neuron"),
    # Along the width, since the vocabulary is read in blocks that would each lie on one device.
    "embed": (-1, "embed", "embed"),
    "unembed": (-1, "embed", "embed"),
}


def make_mesh(sizes: Mapping[str, int] | Mesh | None) -> Mesh | None:
    """The mesh for `{"data": D, "model": M}`. A missing axis has size 1."""
    if sizes is None:
        return None
    if isinstance(sizes, Mesh):
        if sizes.axis_names != AXES:
            raise InputError(f"The mesh has the axes {sizes.axis_names}, but needs {AXES}.")
        return Mesh(sizes.devices, AXES)
    if not isinstance(sizes, Mapping):
        raise InputError(f'mesh={sizes!r} is not understood. Write {{"data": 2, "model": 2}}.')
    for axis, size in sizes.items():
        if axis not in AXES:
            raise InputError(f"A mesh has no axis {axis!r}. {suggest(axis, AXES)}")
        if not isinstance(size, int) or isinstance(size, bool) or size < 1:
            raise InputError(f"The mesh axis {axis!r} has size {size!r}. Give 1 or more.")
    shape = [sizes.get(axis, 1) for axis in AXES]
    needed, available = shape[0] * shape[1], jax.device_count()
    if needed > available or (jax.process_count() > 1 and needed != available):
        raise InputError(
            f"mesh={dict(sizes)} takes {needed} devices, but JAX sees {available}. "
            f"Make data x model equal {available}."
        )
    return Mesh(np.array(jax.devices()[:needed]).reshape(shape), AXES)


def weight_sharding(
    mesh: Mesh | None, spec: Spec, name: str, layer: int | None = None
) -> NamedSharding | None:
    """Lay a matrix over "model". Any other weight, or one whose units do not divide, is copied."""
    if mesh is None:
        return None
    if name in _SPLITS:
        axis, site, units = _SPLITS[name]
        sizes = outline(spec).sites[site].sizes_at(-1 if layer is None else layer)
        if (sizes[units] or 0) % mesh.shape["model"] == 0:
            leading = 2 + ("expert" in sizes) + axis
            return NamedSharding(mesh, PartitionSpec(*[None] * leading, "model"))
    return NamedSharding(mesh, PartitionSpec())


def on_mesh(network: Network, sizes: Mapping[str, int] | Mesh | None) -> Network:
    """The network as a call's `mesh=` lays it out. None leaves it as it is."""
    mesh = make_mesh(sizes)
    if mesh is None or mesh == network.mesh:
        return network
    outline(network.spec).require_parts("mesh=")

    def place(layer: int | None, weights: Weights) -> Weights:
        return {
            name: jax.device_put(weight, weight_sharding(mesh, network.spec, name, layer))
            for name, weight in weights.items()
        }

    blocks = tuple(place(layer, weights) for layer, weights in enumerate(network.blocks))
    return replace(network, outer=place(None, network.outer), blocks=blocks, mesh=mesh)


def split_work(mesh: Mesh | None, x: jax.Array) -> jax.Array:
    """Lay [prompt, slot, ...] over "data": by prompt where they divide, or else by slot."""
    if mesh is None:
        return x
    axis = next((axis for axis in (0, 1) if x.shape[axis] % mesh.shape["data"] == 0), None)
    layout = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "data")
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, layout))


def replicate(mesh: Mesh | None, x: jax.Array) -> jax.Array:
    """Put a whole copy on every device, so that every host can read it."""
    if mesh is None:
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec()))


def to_host(mesh: Mesh | None, x: jax.Array | np.ndarray) -> np.ndarray:
    """An array's values. On several hosts, all of them must ask."""
    return np.asarray(
        x if isinstance(x, np.ndarray) or x.is_fully_addressable else _replicated(mesh, x)
    )


_replicated = jax.jit(replicate, static_argnums=0)


def axis_size(mesh: Mesh | None, axis: str) -> int:
    return 1 if mesh is None else mesh.shape[axis]
