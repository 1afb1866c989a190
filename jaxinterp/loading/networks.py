"""Make a network: from files, at random, or as shapes alone."""

import enum
import functools
import os
import tomllib
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, Sharding
from jax.typing import DTypeLike

from jaxinterp.errors import InputError, suggest
from jaxinterp.files import bundled
from jaxinterp.loading import sources
from jaxinterp.loading.config import published_dtype
from jaxinterp.loading.families import make_spec
from jaxinterp.loading.stored import Index
from jaxinterp.loading.tokenizer_files import load_tokenizer
from jaxinterp.loading.weights import WeightFiles
from jaxinterp.nn.block import block_shapes
from jaxinterp.nn.network import Network
from jaxinterp.nn.sharding import weight_sharding
from jaxinterp.nn.spec import Spec, outer_shapes

Shape = tuple[int, ...]
OnHost = Callable[[Index], np.ndarray]  # gives the part of a weight that a device needs
MakeWeights = Callable[[list["WeightPlace"]], Iterable[Any]]  # gives one weight for each place
THREADS = min(16, os.cpu_count() or 1)


class WeightPlace(NamedTuple):
    """One weight of a network."""

    layer: int | None  # None outside the blocks
    name: str
    shape: Shape
    sharding: Sharding | None


class Mixed(enum.Enum):
    """`dtype="mixed"`, once checked. Like a NumPy dtype, it has the `name` that users give."""

    mixed = enum.auto()


class Description(NamedTuple):
    spec: Spec
    tokenizer: Any
    download_bytes: int  # of the weights that are not yet on this machine
    published: str = "bfloat16"  # the type that the weights are stored in


class Loaded(NamedTuple):
    network: Network
    tokenizer: Any  # None if the model has none
    end_ids: tuple[int, ...]  # the tokens that its configs name as ending a text
    config: dict[str, Any]  # its config.json


def load_model(
    name: sources.Name,
    revision: str | None = None,
    dtype: DTypeLike = "float32",
    mesh: Mesh | None = None,
) -> Loaded:
    """Everything that a hub id, a folder or "embedded" holds."""
    check_dtype(dtype)
    files = sources.fetch(sources.open_source(name, revision))
    tokenizer = load_tokenizer(files.tokenizer)
    return Loaded(read_network(files, dtype, mesh), tokenizer, files.end_ids, files.config)


def read_network(files: sources.Fetched, dtype: DTypeLike | Mixed, mesh: Mesh | None) -> Network:
    if files.warning is not None:
        warnings.warn(files.warning, stacklevel=4)
    asked = check_dtype(dtype)
    if files.weights.adapter is not None and asked.name == "bfloat16":
        warnings.warn(
            f"In bfloat16, merging the adapter of {files.label} rounds its smaller changes away. "
            'dtype="mixed" keeps them.',
            stacklevel=4,
        )
    stored = WeightFiles(files.spec, files.weights, files.label)

    def read(place: WeightPlace) -> OnHost:
        layer, name, shape, sharding = place
        kind = stored.published(layer, name) if asked is Mixed.mixed else asked
        whole = tuple(slice(None) for _ in shape)
        wanted = [whole] if sharding is None else _indices_on_this_host(sharding, shape)
        distinct = {_bounds(index, shape): index for index in wanted}  # replicas are read once
        parts = {key: stored.read(layer, name, index, kind) for key, index in distinct.items()}
        return lambda index: parts[_bounds(index, shape)]

    return _network(files.spec, asked, mesh, functools.partial(_on_devices, read))


def describe(name: sources.Name, *, revision: str | None = None) -> Description:
    """What a model is, without fetching a weight. A known model's card stands in for the hub."""
    from jaxinterp.loading.hub import Unavailable

    card = _cards().get(str(name))
    try:
        source = sources.open_source(name, revision)
        found = sources.plan(source)
        adapter_size = source.bytes_to_fetch([found.adapter[1]]) if found.adapter else 0
        size = found.base.bytes_to_fetch(found.shards) + adapter_size
    except Unavailable as error:
        if card is None:
            raise
        warnings.warn(f"{error} Using the bundled description, without a tokenizer.", stacklevel=2)
        spec, stored = card_spec(str(name)), card["config"]["dtype"]
        weights = jax.tree.leaves(abstract_network(spec, "float32"))
        size = sum(weight.size for weight in weights) * jnp.dtype(stored).itemsize
        return Description(spec, None, size, stored)
    adapter = None if adapter_size else sources.fetch_adapter(source, found)
    published = published_dtype(found.config)
    if found.adapter is not None:
        published = "float32"  # as merged weights are, which may be nearly all
    elif published is None:
        published = "bfloat16" if card is None else card["config"]["dtype"]
    spec = found.spec if adapter is None else adapter.spec
    return Description(spec, load_tokenizer(found.tokenizer), size, published)


def card_spec(hub_id: str) -> Spec:
    """The spec of a known hub model, offline."""
    if hub_id not in _cards():
        raise InputError(f"There is no card for {hub_id!r}. {suggest(hub_id, _cards())}")
    return make_spec(_cards()[hub_id]["config"])


def random_network(
    spec: Spec, *, seed: int = 0, dtype: DTypeLike = "float32", mesh: Mesh | None = None
) -> Network:
    """An untrained network: normal matrices of deviation 0.02, unit gains and no bias.

    It is drawn on the host, so the values do not depend on the mesh and nothing is compiled.
    In mixed precision its weights are bfloat16.
    """
    asked = check_dtype(dtype)
    kind = jnp.dtype("bfloat16") if asked is Mixed.mixed else asked

    def draw(place: WeightPlace) -> OnHost:
        layer, name, shape, _ = place
        value = np.full(shape, name.endswith("norm"), kind)
        if len(shape) >= 2:
            rng = np.random.default_rng([seed, zlib.crc32(f"{layer}.{name}".encode())])
            for rows in np.array_split(value.reshape(-1, shape[-1]), -(-value.size // 2**20)):
                rows[:] = 0.02 * rng.standard_normal(rows.shape, np.float32)
        return lambda index: value[index]

    return _network(spec, asked, mesh, functools.partial(_on_devices, draw))


def abstract_network(
    spec: Spec,
    dtype: DTypeLike = "float32",
    mesh: Mesh | None = None,
    *,
    published: str = "bfloat16",
) -> Network:
    """Shapes and shardings with nothing allocated. Mixed weights are of the type `published`."""
    asked = check_dtype(dtype)
    kind = jnp.dtype(published) if asked is Mixed.mixed else asked

    def describe_weight(place: WeightPlace) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(place.shape, kind, sharding=place.sharding)

    return _network(spec, asked, mesh, functools.partial(map, describe_weight))


def check_dtype(dtype: DTypeLike | Mixed) -> np.dtype | Mixed:
    if isinstance(dtype, Mixed) or (isinstance(dtype, str) and dtype == "mixed"):
        return Mixed.mixed
    try:
        kind = None if dtype is None else jnp.dtype(dtype)
    except TypeError:
        kind = None
    if kind is None or kind.name not in ("float32", "bfloat16", "float64"):
        raise InputError(
            f"The dtype {dtype!r} is not supported. Use float32, bfloat16, mixed or float64."
        )
    if jax.dtypes.canonicalize_dtype(kind) != kind:
        raise InputError("float64 needs JAX's 64-bit mode. Set JAX_ENABLE_X64=1, or use float32.")
    return kind


def _network(spec: Spec, dtype: np.dtype | Mixed, mesh: Mesh | None, make: MakeWeights) -> Network:
    shapes: dict[int | None, dict[str, Shape]] = {None: outer_shapes(spec)}
    shapes |= {layer: block_shapes(spec, layer) for layer in range(spec.layers)}
    places = [
        WeightPlace(layer, name, shape, weight_sharding(mesh, spec, name, layer))
        for layer in shapes
        for name, shape in shapes[layer].items()
    ]
    weights: dict[int | None, dict[str, Any]] = {layer: {} for layer in shapes}
    for place, weight in zip(places, make(places), strict=True):
        weights[place.layer][place.name] = weight
    outer, *blocks = weights.values()
    return Network(outer, tuple(blocks), spec, mesh, mixed=dtype is Mixed.mixed)


def _on_devices(
    prepare: Callable[[WeightPlace], OnHost], places: list[WeightPlace]
) -> Iterator[jax.Array]:
    """Prepare weights on the host in parallel, and move each to its devices in turn.

    The threads work only a few weights ahead, which bounds the host's memory. They make no JAX
    arrays, since JAX's default device and 64-bit mode may be set for the caller's thread alone.
    """

    def move(place: WeightPlace, prepared: Future[OnHost]) -> jax.Array:
        part = prepared.result()
        whole = tuple(slice(None) for _ in place.shape)
        if place.sharding is None:
            weight = jax.device_put(part(whole))
        else:
            weight = jax.make_array_from_callback(
                place.shape, place.sharding, lambda index: part(index or whole)
            )
        return weight.block_until_ready()

    pool = ThreadPoolExecutor(THREADS)
    pending: deque[tuple[WeightPlace, Future[OnHost]]] = deque()
    try:
        for place in places:
            pending.append((place, pool.submit(prepare, place)))
            if len(pending) > 2 * THREADS:
                yield move(*pending.popleft())
        while pending:
            yield move(*pending.popleft())
    finally:
        pool.shutdown(cancel_futures=True)


def _indices_on_this_host(sharding: Sharding, shape: Shape) -> list[Index]:
    return [index or () for index in sharding.addressable_devices_indices_map(shape).values()]


def _bounds(index: Index, shape: Shape) -> tuple[tuple[int, ...], ...]:
    """An index as a key, the same however its slices are spelt."""
    return tuple(part.indices(size) for part, size in zip(index, shape, strict=True))


@functools.cache
def _cards() -> dict[str, dict[str, Any]]:
    paths = sorted(bundled.folder("models").glob("*.toml"))
    cards = (tomllib.loads(path.read_text(encoding="utf-8")) for path in paths)
    return {card["id"]: card for card in cards}
