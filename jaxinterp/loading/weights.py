"""Match a file's tensors to a spec by the family's table of names, in both directions."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinterp.errors import InputError
from jaxinterp.loading.adapters import Adapter, Merged
from jaxinterp.loading.families import FAMILIES, VISION
from jaxinterp.loading.pickles import read_tensors
from jaxinterp.loading.tensors import FLOATS, SLAB, Tensor
from jaxinterp.nn.block import block_shapes
from jaxinterp.nn.network import Network
from jaxinterp.nn.sharding import to_host
from jaxinterp.nn.spec import LESS_ONE, Spec, outer_shapes

BUFFERS = re.compile(r".*\.((attn|attention)\.(bias|masked_bias)|inv_freq|embed_positions)")
Index = tuple[slice, ...]


@dataclass(frozen=True)
class Stored:
    """A model's weight files, and the adapter to merge into them if there is one."""

    paths: list[Path]
    adapter: Adapter | None


@dataclass(frozen=True)
class StoredWeight:
    """Where one of our weights is stored."""

    key: str  # without the family's prefix
    shape: tuple[int, ...]  # as stored
    transposed: bool = False
    fused: tuple[int, int] | None = None  # (groups, part): the part'th third of each group is ours

    def select(self, index: Index, stored: np.ndarray) -> np.ndarray:
        return self._our_columns(stored.T if self.transposed else stored)[index]

    def select_factors(
        self, index: Index, left: np.ndarray, right: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Factors whose product is `select(index, left @ right)`."""
        if self.transposed:
            left, right = right.T, left.T
        rows, columns = (*index, slice(None), slice(None))[:2]
        return left[rows], self._our_columns(right)[:, columns]

    def _our_columns(self, matrix: np.ndarray) -> np.ndarray:
        if self.fused is None:
            return matrix
        groups, part = self.fused
        lead = matrix.shape[:-1]
        return matrix.reshape(*lead, groups, 3, -1)[..., part, :].reshape(*lead, -1)


def entries(spec: Spec) -> Iterator[tuple[tuple[int | None, str], StoredWeight]]:
    """Every weight, by layer (None outside the blocks) and name."""
    family = FAMILIES[spec.family]

    def split(name: str) -> tuple[str, str]:
        if name.endswith("_bias"):
            return name.removesuffix("_bias"), "bias"
        return name.removesuffix(LESS_ONE), "weight"

    for name, shape in outer_shapes(spec).items():
        module, leaf = split(name)
        yield (None, name), StoredWeight(f"{family.outer[module]}.{leaf}", shape)
    in_blocks = ((i, *each) for i in range(spec.layers) for each in block_shapes(spec, i).items())
    for layer, name, shape in in_blocks:
        module, leaf = split(name)
        fused = None
        if family.fused != "none" and module in ("q", "k", "v"):
            fused = spec.heads if family.fused == "head, part, dim" else 1, "qkv".index(module)
            shape = (*shape[:-1], 3 * shape[-1])
        stored = shape[::-1] if family.transposed else shape
        key = f"{family.layers}.{layer}.{family.block[module]}.{leaf}"
        yield (layer, name), StoredWeight(key, stored, family.transposed, fused)


class WeightFiles:
    """The tensors of one checkpoint, checked against a spec before any value is read."""

    def __init__(self, spec: Spec, stored: Stored, origin: str) -> None:
        adapter = stored.adapter
        self.entries = dict(entries(spec))
        base = _base_tensors(spec if adapter is None else adapter.base, stored.paths, origin)
        self.tensors = {**base} if adapter is None else adapter.apply(base)
        if adapter is not None:
            _check(spec, self.tensors, origin)

    def read(self, layer: int | None, name: str, index: Index, dtype: np.dtype) -> np.ndarray:
        entry = self.entries[layer, name]
        tensor = self.tensors[entry.key]
        if isinstance(tensor, Tensor):
            return tensor.read(partial(entry.select, index), dtype)
        wide = np.dtype(np.float64 if dtype == np.float64 else np.float32)
        merged = tensor.base.read(partial(entry.select, index), wide)
        left, right = entry.select_factors(index, *tensor.factors(wide))
        count = max(1, SLAB // merged.shape[1])
        for start in range(0, len(merged), count):
            merged[start : start + count] += left[start : start + count] @ right
        return merged.astype(dtype, copy=False)

    def published(self, layer: int | None, name: str) -> np.dtype:
        """The type in which mixed precision holds a weight: as stored, and float32 at the most.

        A merged weight is float32, since 16 bits would round much of an adapter's change away.
        """
        tensor = self.tensors[self.entries[layer, name].key]
        if isinstance(tensor, Merged) or tensor.kind == "F64":
            return np.dtype(np.float32)
        return np.dtype(FLOATS[tensor.kind])


def _base_tensors(spec: Spec, paths: list[Path], origin: str) -> dict[str, Tensor]:
    family = FAMILIES[spec.family]
    tensors: dict[str, Tensor] = {}
    for path in paths:
        for tensor in read_tensors(path):
            key = family.key(tensor.name)
            if BUFFERS.fullmatch(key) or VISION.fullmatch(key):
                continue
            if key in tensors:
                raise InputError(f"{origin} holds the weight {tensor.name} twice. Keep one.")
            if tensor.kind not in FLOATS:
                raise InputError(
                    f"The weight {tensor.name} of {origin} is of type {tensor.kind}. Quantized "
                    "weights are not supported: use the model's 16-bit or 32-bit version."
                )
            tensors[key] = tensor
    embed, unembed = family.embedding_keys
    if spec.tied and unembed in tensors:
        head = tensors.pop(unembed)
        if not _equal(tensors.setdefault(embed, head), head):
            raise InputError(
                f"{origin} ties its embeddings, yet its {head.name} differs from {embed}. "
                "Set tie_word_embeddings to false in config.json to use both."
            )
    _check(spec, tensors, origin)
    return tensors


def _check(spec: Spec, tensors: Mapping[str, Tensor | Merged], origin: str) -> None:
    family = FAMILIES[spec.family]
    shapes = {entry.key: entry.shape for _, entry in entries(spec)}
    fix = "Check that config.json and the weights come from the same model"
    if missing := [key for key in shapes if key not in tensors]:
        if missing == [family.embedding_keys[1]]:
            fix = "If it shares the embedding, set tie_word_embeddings to true in config.json"
        head = family.outer["unembed"]
        names = [key if key.startswith(head) else family.prefix + key for key in missing]
        raise InputError(f"{origin} lacks the weight {_listed(names)}. {fix}.")
    if extra := [tensor.name for key, tensor in tensors.items() if key not in shapes]:
        raise InputError(f"{origin} has the unexpected weight {_listed(extra)}. {fix}.")
    for key, tensor in tensors.items():
        if tensor.shape != shapes[key]:
            raise InputError(
                f"The weight {tensor.name} of {origin} has the shape {tensor.shape}, but the "
                f"config implies {shapes[key]}. {fix}."
            )


@dataclass(frozen=True)
class Outgoing:
    """One tensor of a checkpoint, while its values are still on the devices."""

    entry: StoredWeight
    parts: list[jax.Array]  # one weight, or q, k and v
    mesh: Mesh | None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(jnp.result_type(*self.parts))

    @property
    def n_bytes(self) -> int:
        return math.prod(self.entry.shape) * self.dtype.itemsize

    def gather(self) -> np.ndarray:
        """As it is stored. On several hosts, all of them must ask."""
        parts = [to_host(self.mesh, part).astype(self.dtype, copy=False) for part in self.parts]
        whole = parts[0]
        if self.entry.fused is not None:
            lead, groups = whole.shape[:-1], self.entry.fused[0]
            grouped = [part.reshape(*lead, groups, -1) for part in parts]
            whole = np.stack(grouped, -2).reshape(*lead, -1)
        return np.ascontiguousarray(whole.T if self.entry.transposed else whole)


def outgoing(network: Network) -> dict[str, Outgoing]:
    """The weights under their Hugging Face names."""
    family = FAMILIES[network.spec.family]
    tensors: dict[str, Outgoing] = {}
    for (layer, name), entry in entries(network.spec):  # q comes before k, and k before v
        key = entry.key if name.startswith("unembed") else family.prefix + entry.key
        weights = network.outer if layer is None else network.blocks[layer]
        tensors.setdefault(key, Outgoing(entry, [], network.mesh)).parts.append(weights[name])
    return tensors


def export(network: Network, dtype: np.dtype) -> dict[str, np.ndarray]:
    """All of `outgoing` at once, in one type."""
    return {name: tensor.gather().astype(dtype) for name, tensor in outgoing(network).items()}


def hold_same_weights(shards: list[Path], single: Path) -> bool:
    """Whether they agree in the weights that both hold. One may leave out a tied weight."""
    sharded = {tensor.name: tensor for path in shards for tensor in read_tensors(path)}
    floats = (t for t in read_tensors(single) if t.kind in FLOATS and not BUFFERS.fullmatch(t.name))
    pairs = [(tensor, sharded[tensor.name]) for tensor in floats if tensor.name in sharded]
    return bool(pairs) and all(b.kind in FLOATS and _equal(a, b) for a, b in pairs)


def _equal(a: Tensor, b: Tensor) -> bool:
    same_place = (a.path, a.offset, a.strides) == (b.path, b.offset, b.strides)
    return a.shape == b.shape and (same_place or a.digest() == b.digest())


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
