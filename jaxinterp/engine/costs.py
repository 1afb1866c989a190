"""Estimate memory from what a model's modules declare, and set the budget that it must fit."""

import math
import re
from collections.abc import Collection

import jax

from jaxinterp.engine import devices
from jaxinterp.engine.devices import host_bytes
from jaxinterp.errors import InputError, size_text
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


def point_bytes(network: Network, points: Collection[str], keys: int = 0) -> int:
    """What one token's values at some points of one stage take, when it has so many keys."""
    declared = outline(network.spec)
    return network.dtype.itemsize * sum(declared.entries(point, keys) for point in points)


def stream_bytes(network: Network) -> int:
    """What one token's residual stream takes."""
    return network.dtype.itemsize * network.spec.width


def past_bytes(network: Network) -> int:
    """What later tokens read of one token in all layers, such as its keys and values."""
    return network.dtype.itemsize * outline(network.spec).past_entries


def cache_bytes(network: Network, capacity: int) -> int:
    """What generation keeps of one prompt in all layers, with room for so many tokens."""
    entries = outline(network.spec).by_layer(lambda block: block.mixer.cache_entries(capacity))
    return network.dtype.itemsize * sum(entries)


def stage_bytes(network: Network, slots: int, keys: int, tapped: Collection[str] = ()) -> int:
    """The temporaries of one prompt in one stage, in which some sites are edited or recorded."""
    return outline(network.spec).stage_bytes(network.dtype.itemsize, slots, keys, tapped)


def weight_bytes(network: Network) -> int:
    """What the weights take on each device."""
    total = 0
    for weight in jax.tree.leaves(network):
        sharding = None if network.mesh is None else getattr(weight, "sharding", None)
        shape = weight.shape if sharding is None else sharding.shard_shape(weight.shape)
        total += math.prod(shape) * weight.dtype.itemsize
    return total


def budget(network: Network, memory: int | float | str | None = None) -> int:
    """Read `memory=` as bytes per device. The default is the same on every host of a mesh."""
    if memory is None:
        limit = devices.current().memory
        if limit is None:
            return min(2 * 10**9, host_bytes() // 4)
        return max(int(0.6 * (limit - weight_bytes(network))), 10**8)
    match = re.fullmatch(
        r"(\d+(?:\.\d*)?(?:e\+?\d+)?)\s*([kmgt]?)(i?)b?", str(memory).lower().strip()
    )
    if match is None or float(match[1]) <= 0:
        raise InputError(f"memory={memory!r} is not a size. Give bytes, or text such as '4GB'.")
    unit = 1024 ** list(_UNITS).index(match[2]) if match[3] else _UNITS[match[2]]
    return int(float(match[1]) * unit)


def require_room(n_bytes: int, what: str, advice: str, *, on_device: bool) -> None:
    """Refuse a result of so many bytes if the device or the host could not hold it."""
    limit = (devices.current().memory if on_device else None) or host_bytes()
    # Assembling a result briefly holds it twice.
    if 2 * n_bytes > limit:
        raise InputError(
            f"{what} would take {size_text(n_bytes)}, too much for {size_text(limit)} of memory. "
            + advice
        )


def pass_flops(network: Network, tokens: int) -> float:
    """Count roughly the work of so many tokens in all layers. A wrapped module's is unknown."""
    if network.spec.wrapped is not None:
        return math.inf
    return float(tokens * outline(network.spec).layer_flops.sum())
