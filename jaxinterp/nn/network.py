"""A model flattened to plain arrays: the form that is loaded, stored and passed to jitted code.

Flattening a Flax module takes far longer than dispatching a layer. So a job flattens the model
once, and each module is put together again only while its code is traced.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp

from jaxinterp.errors import InputError
from jaxinterp.nn.block import Block, block_settings, block_shapes
from jaxinterp.nn.ends import Embedding, FinalNorm, Unembedding
from jaxinterp.nn.spec import Spec, Weights, dictionary_shapes, outer_shapes
from jaxinterp.nn.transformer import Transformer
from jaxinterp.nn.wrapped import PickedLogits, UserModule

STATIC = {"static": True}
Module = TypeVar("Module")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed(Generic[Module]):
    """One module's weights, with what it takes to build it. Equal layers share compiled code."""

    weights: Weights
    build: Callable[..., Module] = field(metadata=STATIC)
    settings: tuple[Hashable, ...] = field(metadata=STATIC)
    mesh: jax.sharding.Mesh | None = field(metadata=STATIC)

    def unpack(self) -> Module:
        return self.build(*self.settings, self.weights)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Network:
    """A whole model as dicts of arrays, which is what the engine runs."""

    outer: Weights  # named as in `outer_shapes`
    blocks: tuple[Weights, ...]  # named as in `block_shapes` and `dictionary_shapes`
    spec: Spec = field(metadata=STATIC)
    mesh: jax.sharding.Mesh | None = field(default=None, metadata=STATIC)
    # Weights keep the type that they were published in, and activations are float32.
    mixed: bool = field(default=False, metadata=STATIC)

    @classmethod
    def of(
        cls, transformer: Transformer, spec: Spec, mesh: jax.sharding.Mesh | None, mixed: bool
    ) -> "Network":
        if spec.wrapped is not None:
            wrapped, outer = UserModule.of(transformer)
            wrapped = replace(wrapped, is_causal=spec.wrapped.is_causal)
            return cls(outer, (), replace(spec, wrapped=wrapped))
        weights, structure = jax.tree.flatten(transformer)
        names, expected = _layout(spec, mixed)
        if structure != expected:
            raise InputError(
                "A module of this model was replaced or removed, so only `model(token_ids)` can "
                "run it. Weights may be changed freely. To change activations, use ji.apply."
            )
        outer = {}
        blocks: tuple[Weights, ...] = tuple({} for _ in range(spec.layers))
        for name, weight in zip(names, weights, strict=True):
            (outer if name.layer is None else blocks[name.layer])[name.name] = weight
        return cls(outer, blocks, spec, mesh, mixed)

    def unpack(self) -> Transformer:
        if self.spec.wrapped is not None:
            return self.spec.wrapped.with_weights(self.outer)
        return Transformer(self.spec, self.mixed, self.outer, self.blocks)

    def without_dictionaries(self) -> "Network":
        blocks = tuple(
            {name: weights[name] for name in block_shapes(self.spec, layer)}
            for layer, weights in enumerate(self.blocks)
        )
        return replace(self, blocks=blocks, spec=self.spec.for_layer(None))

    @property
    def dtype(self) -> jnp.dtype:
        """The type of the activations."""
        if self.spec.wrapped is not None:
            return self.spec.wrapped.dtype
        return jnp.dtype("float32") if self.mixed else self.outer["embed"].dtype

    @property
    def dtype_name(self) -> str:
        """What was given as `dtype=`."""
        return "mixed" if self.mixed else self.dtype.name

    def stage(self, number: int) -> Packed[Any]:
        """Pack one stage: the embedding is -1, a block has its layer's number, then the norm."""
        if number < 0:
            settings = self.spec.for_layer(None), self.mixed
            return Packed(self._outer(Embedding.WEIGHTS), Embedding, settings, self.mesh)
        return self.block(number) if number < self.spec.layers else self.final

    def block(self, layer: int) -> Packed[Block]:
        return Packed(self.blocks[layer], Block, block_settings(self.spec, layer), self.mesh)

    @property
    def final(self) -> Packed[FinalNorm]:
        settings = (self.spec.for_layer(None),)
        return Packed(self._outer(FinalNorm.WEIGHTS), FinalNorm, settings, self.mesh)

    @property
    def unembedding(self) -> Packed[Unembedding]:
        if self.spec.wrapped is not None:
            return Packed({}, PickedLogits, (self.spec.vocab,), None)
        weights = {"unembed": self.outer["embed"], **self._outer(Unembedding.WEIGHTS)}
        return Packed(weights, Unembedding, (self.spec.logit_cap,), self.mesh)

    def _outer(self, names: tuple[str, ...]) -> Weights:
        return {name: self.outer[name] for name in names if name in self.outer}


@dataclass(frozen=True)
class _Name:
    layer: int | None
    name: str


@functools.lru_cache(maxsize=64)
def _layout(spec: Spec, mixed: bool) -> tuple[list[_Name], Any]:
    """Which weight each leaf of a transformer is, found by building one out of names."""
    outer: Any = {name: _Name(None, name) for name in outer_shapes(spec)}
    shapes = (
        block_shapes(spec, i) | dictionary_shapes(spec.for_layer(i)) for i in range(spec.layers)
    )
    blocks: Any = [{name: _Name(i, name) for name in names} for i, names in enumerate(shapes)]
    return jax.tree.flatten(Transformer(spec, mixed, outer, blocks))
