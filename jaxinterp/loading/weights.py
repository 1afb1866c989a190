"""Match a file's tensors to a spec by the family's table of names, in both directions."""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxinterp.errors import InputError
from jaxinterp.loading import fp8
from jaxinterp.loading.adapters import Adapter, Merged
from jaxinterp.loading.families import FAMILIES, VISION, Family
from jaxinterp.loading.pickles import read_tensors
from jaxinterp.loading.stored import Index, StoredWeight, entries
from jaxinterp.loading.tensors import FLOATS, FP8, SLAB, Tensor, aligned
from jaxinterp.nn.network import Network
from jaxinterp.nn.sharding import to_host
from jaxinterp.nn.spec import Spec

BUFFERS = re.compile(r".*\.((attn|attention)\.(bias|masked_bias)|inv_freq|embed_positions)")
# All of a layer's experts in one tensor, with its gate before its up projection.
FUSED_EXPERTS = re.compile(r"(layers\.\d+\.)\w+\.experts\.(gate_up|down)_proj")


@dataclass(frozen=True)
class Stored:
    """A model's weight files, and the adapter to merge into them if there is one."""

    paths: list[Path]
    adapter: Adapter | None
    fp8_block: fp8.Block | None = None


class WeightFiles:
    """The tensors of one checkpoint, checked against a spec before any value is read."""

    def __init__(self, spec: Spec, stored: Stored, origin: str) -> None:
        adapter = stored.adapter
        self.entries = entries(spec)
        base = _base_tensors(spec if adapter is None else adapter.base, stored, origin)
        self.tensors = {**base} if adapter is None else adapter.apply(base)
        if adapter is not None:
            _check(spec, self.tensors, origin)

    def read(self, layer: int | None, name: str, index: Index, dtype: np.dtype) -> np.ndarray:
        """Read part of a weight. That of a layer's experts is put together from each one's."""
        places = self.entries[layer, name]
        if places[0].expert is None:
            return self._read(places[0], index, dtype)
        places, first = places[index[0]], self._read(places[0], index[1:], dtype)
        stack = aligned((len(places), *first.shape), dtype)
        for matrix, entry in zip(stack, places, strict=True):
            matrix[:] = self._read(entry, index[1:], dtype)
        return stack

    def _read(self, entry: StoredWeight, index: Index, dtype: np.dtype) -> np.ndarray:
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
        tensors = (self.tensors[entry.key] for entry in self.entries[layer, name])
        kinds = {"F32" if isinstance(tensor, Merged) else tensor.kind for tensor in tensors}
        kind, *others = {"BF16" if each == FP8 else each for each in kinds}
        return np.dtype(np.float32 if others or kind == "F64" else FLOATS[kind])


def _base_tensors(spec: Spec, stored: Stored, origin: str) -> dict[str, Tensor]:
    family = FAMILIES[spec.family]
    tensors: dict[str, Tensor] = {}
    for path in stored.paths:
        for tensor in read_tensors(path):
            key = family.key(tensor.name)
            if BUFFERS.fullmatch(key) or VISION.fullmatch(key):
                continue
            if key in tensors:
                raise InputError(f"{origin} holds the weight {tensor.name} twice. Keep one.")
            if tensor.kind not in (*FLOATS, FP8):
                raise InputError(
                    f"The weight {tensor.name} of {origin} is of type {tensor.kind}. Quantized "
                    "weights are not supported: use its FP8, 16-bit or 32-bit version."
                )
            tensors[key] = tensor
    tensors = fp8.with_scales(tensors, stored.fp8_block, origin)
    tensors = _with_experts_apart(family, tensors, origin)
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


def _with_experts_apart(
    family: Family, tensors: dict[str, Tensor], origin: str
) -> dict[str, Tensor]:
    """Split each tensor that holds all of a layer's experts, as if they were stored one by one."""
    apart = dict(tensors)
    for key, tensor in tensors.items():
        match = FUSED_EXPERTS.fullmatch(key)
        if match is None or not family.experts or len(tensor.shape) != 3:
            continue
        names, (experts, rows, _) = match[2].split("_"), apart.pop(key).shape
        for expert, (number, name) in itertools.product(range(experts), enumerate(names)):
            part = range(number * rows // len(names), (number + 1) * rows // len(names))
            key_of_part = f"{match[1]}{family.experts[name].format(expert)}.weight"
            if key_of_part in apart:
                raise InputError(f"{origin} holds the weight {key_of_part} twice. Keep one.")
            apart[key_of_part] = tensor.part(expert, part)
    return apart


def _check(spec: Spec, tensors: Mapping[str, Tensor | Merged], origin: str) -> None:
    family = FAMILIES[spec.family]
    shapes = {entry.key: entry.shape for places in entries(spec).values() for entry in places}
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
    parts: list[jax.Array]  # one weight, or several that are stored side by side
    mesh: Mesh | None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(jnp.result_type(*self.parts))

    @property
    def n_bytes(self) -> int:
        return math.prod(self.entry.shape) * self.dtype.itemsize

    def gather(self) -> np.ndarray:
        """As it is stored. On several hosts, all of them must ask."""
        expert = self.entry.expert
        held = self.parts if expert is None else [part[expert] for part in self.parts]
        parts = [to_host(self.mesh, part).astype(self.dtype, copy=False) for part in held]
        return self.entry.as_stored(parts)


def outgoing(network: Network) -> dict[str, Outgoing]:
    """The weights under their Hugging Face names."""
    family = FAMILIES[network.spec.family]
    tensors: dict[str, Outgoing] = {}
    for (layer, name), places in entries(network.spec).items():  # in the order of their columns
        weights = network.outer if layer is None else network.blocks[layer]
        for entry in places:
            key = entry.key if name.startswith("unembed") else family.prefix + entry.key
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
