"""Round lengths up to a few sizes, called buckets, so that few shapes are ever compiled."""

import jax
import numpy as np

from jaxinterp.interventions.prompts import Batch

# Computing this many tokens for nothing costs far less than compiling another shape.
SPARE_TOKENS = 64
SHORTEST_GROUP = 16
# Below this, a trip through the host is quicker than compiling a slice.
CROP_ON_HOST_BYTES = 64 * 10**6


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def coarse_bucket(slots: int, prompts: int) -> int:
    """Round a number of slots up to a power of two if that is cheap, or else to a fine bucket."""
    coarse = max(power_of_two(slots), 8)
    return coarse if (coarse - slots) * prompts <= SPARE_TOKENS else fine_bucket(slots)


def fine_bucket(slots: int) -> int:
    """Round a number of slots up by at most an eighth."""
    unit = max(power_of_two(slots) // 16, 1)
    return -(-slots // unit) * unit


def count_bucket(count: int) -> int:
    """Round a number up to 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    unit = max(power_of_two(count) // 4, 1)
    return -(-count // unit) * unit


def length_group(length: int) -> int:
    """Round a prompt's length up to 16, 24, 32, 48 and so on. One group is run together."""
    return max(count_bucket(length), SHORTEST_GROUP)


def padding_columns(batch: Batch) -> int:
    """How many leading columns can be left out, as padding in every prompt of a chunk."""
    return max(batch.width - length_group(int(batch.lengths.max())), 0)


def cropped(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Cut an array that was computed at a bucket's size down to `shape`."""
    if array.shape == shape:
        return array
    corner = tuple(map(slice, shape))
    if isinstance(array, jax.core.Tracer) or not array.is_fully_addressable:
        return array[corner]
    if array.nbytes > CROP_ON_HOST_BYTES:
        return array[corner]
    return jax.device_put(np.asarray(array)[corner])
