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

# weight: (the axis that is split over "model", the field of Spec that counts its units)
_SPLITS = {
    "q": (1, "heads"),
    "k": (1, "kv_heads"),
    "v": (1, "kv_heads"),
    "o": (0, "heads"),
    "gate": (1, "neurons"),
    "up": (1, "neurons"),
    "down": (0, "neurons"),
    # Along the width, since the vocabulary is read in blocks that would each lie on one device.
    "embed": (1, "width"),
    "unembed": (1, "width"),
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


def weight_sharding(mesh: Mesh | None, spec: Spec, name: str) -> NamedSharding | None:
    """Matrices go over "model". One whose units do not divide is copied whole."""
    if mesh is None:
        return None
    axis, units = _SPLITS.get(name, (0, None))
    if units is None or getattr(spec, units) % mesh.shape["model"]:
        return NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, "model"))


def reshard(network: Network, mesh: Mesh | None) -> Network:
    def place(weights: Weights) -> Weights:
        return {
            name: jax.device_put(weight, weight_sharding(mesh, network.spec, name))
            for name, weight in weights.items()
        }

    outer, blocks = place(network.outer), tuple(map(place, network.blocks))
    return replace(network, outer=outer, blocks=blocks, mesh=mesh)


def on_mesh(network: Network, sizes: Mapping[str, int] | Mesh | None) -> Network:
    """The network as a call's `mesh=` lays it out. None leaves it as it is."""
    mesh = make_mesh(sizes)
    if mesh is not None:
        outline(network.spec).require_parts("mesh=")
    return network if mesh is None or mesh == network.mesh else reshard(network, mesh)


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
