"""Read and replace a network's weights, under TransformerLens's names where it has them."""

import math
import warnings
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxinterp.errors import InputError, suggest
from jaxinterp.interventions.arrays import NamedArray, is_named, is_traced, named, sizes, spread
from jaxinterp.interventions.sites import is_whole
from jaxinterp.nn.block import block_shapes
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.nn.products import wide
from jaxinterp.nn.sharding import weight_sharding
from jaxinterp.nn.spec import Spec, Weights, outer_shapes

# The public name: the network's, and the axes in the order that we hold them
_OUTER = {
    "W_E": ("embed", "vocab embed"),
    "W_pos": ("positions", "position embed"),
    "W_U": ("unembed", "vocab embed"),
    "b_U": ("unembed_bias", "vocab"),
}
_BLOCK = {
    "W_Q": ("q", "embed head head_dim"),
    "W_K": ("k", "embed head head_dim"),
    "W_V": ("v", "embed head head_dim"),
    "W_O": ("o", "head head_dim embed"),
    "W_gate": ("gate", "embed neuron"),
    "W_in": ("up", "embed neuron"),
    "W_out": ("down", "neuron embed"),
    "b_Q": ("q_bias", "head head_dim"),
    "b_K": ("k_bias", "head head_dim"),
    "b_V": ("v_bias", "head head_dim"),
    "b_O": ("o_bias", "embed"),
    "b_gate": ("gate_bias", "neuron"),
    "b_in": ("up_bias", "neuron"),
    "b_out": ("down_bias", "embed"),
    "W_z_gate": ("z_gate", "embed head head_dim"),
    "W_conv": ("convolution", "tap channel"),
    "W_decay": ("decay", "embed head"),
    "b_decay": ("decay_bias", "head"),
    "W_write_strength": ("write_strength", "embed head"),
    "W_router": ("router", "embed expert"),
    "W_shared_gate": ("shared_gate", "embed neuron"),
    "W_shared_in": ("shared_up", "embed neuron"),
    "W_shared_out": ("shared_down", "neuron embed"),
    "W_shared_router": ("shared_router", "embed"),
}


class _Place(NamedTuple):
    """Where a named weight lies in a network whose embeddings are not tied."""

    key: str
    layers: list[int]  # none for a weight outside the blocks
    sizes: dict[str, int]  # of its axes, which begin with `layer` if it spans them all


def weight(network: Network, name: str, layer: int | None) -> NamedArray:
    place, network = _find(network.spec, name, layer), _untied(network)
    if place.layers:
        held = jnp.stack([network.blocks[number][place.key] for number in place.layers])
    else:
        held = network.outer[place.key]
    # In 16 bits, the user's own arithmetic would round an edit away before we saw it.
    return named(held.astype(wide(held.dtype)).reshape(*place.sizes.values()), *place.sizes)


def with_weight(network: Network, name: str, value: NamedArray, layer: int | None) -> Network:
    place = _find(network.spec, name, layer)
    data = _checked(value, name, place, wide(network.dtype))
    if name in ("W_E", "W_U"):
        network = _untied(network)

    def changed(weights: Weights, new: jax.Array, number: int | None) -> Weights:
        old = weights[place.key]
        new = _in_held_type(new.reshape(old.shape), old.dtype, name, mixed=network.mixed)
        sharding = weight_sharding(network.mesh, network.spec, place.key, number)
        return weights | {place.key: jax.device_put(new, sharding)}

    if not place.layers:
        return replace(network, outer=changed(network.outer, data, None))
    blocks = list(network.blocks)
    for number, part in zip(place.layers, data if layer is None else [data], strict=True):
        blocks[number] = changed(blocks[number], part, number)
    return replace(network, blocks=tuple(blocks))


def _untied(network: Network) -> Network:
    """The same model with its table in both places, so that either can change alone."""
    outer = {"unembed": network.outer["embed"], **network.outer}
    return replace(network, outer=outer, spec=replace(network.spec, tied=False))


def _find(spec: Spec, name: str, layer: int | None) -> _Place:
    declared = outline(spec)
    declared.require_parts("model.weight", heads=True, neurons=True)
    shapes = [block_shapes(spec, number) for number in range(spec.layers)]
    held = {"unembed"}.union(outer_shapes(spec), *shapes)
    present = {theirs: ours for theirs, ours in (_OUTER | _BLOCK).items() if ours[0] in held}
    if not isinstance(name, str) or name not in _OUTER | _BLOCK:
        raise InputError(f"There is no weight {name!r:.80}. {suggest(name, present)}")
    if name not in present:
        raise InputError(f"This {spec.family} model has no {name}. It has {', '.join(present)}.")
    key, axes = present[name]
    if name in _OUTER:
        if layer is not None:
            raise InputError(f"{name} lies outside the layers. Leave out layer={layer!r}.")
        size = {"vocab": spec.vocab, "position": spec.context, "embed": spec.width}
        return _Place(key, [], {axis: size[axis] for axis in axes.split()})

    by_layer = {
        number: _sizes_in_block(spec, number, key, axes.split(), each[key])
        for number, each in enumerate(shapes)
        if key in each
    }
    if layer is None:
        if len(by_layer) < spec.layers:
            raise InputError(f"Only the layers {list(by_layer)} have {name}. Give one as layer=.")
        if other := next((n for n in by_layer if by_layer[n] != by_layer[0]), None):
            raise InputError(
                f"{name} has the axes {by_layer[0]} in layer 0 and {by_layer[other]} in layer "
                f"{other}, so it has no `layer` axis. Give one layer as layer=."
            )
        return _Place(key, list(by_layer), {"layer": spec.layers, **by_layer[0]})
    if not is_whole(layer, -spec.layers) or layer >= spec.layers:
        raise InputError(
            f"There is no layer {layer!r:.80}. Give one from 0 to {spec.layers - 1}, or leave it "
            "out for all layers."
        )
    if (number := int(layer) % spec.layers) not in by_layer:
        raise InputError(f"Layer {number} has no {name}. The layers {list(by_layer)} do.")
    return _Place(key, [number], by_layer[number])


def _sizes_in_block(
    spec: Spec, layer: int, key: str, axes: list[str], shape: tuple[int, ...]
) -> dict[str, int]:
    """Name the axes of a weight that is held in `shape`, where heads share an axis with more."""
    if "head_dim" in axes:
        site = key[0] if key[0] in "qkv" else "z"
        heads = outline(spec).sites[site].sizes_at(layer)
        return {axis: heads.get(axis) or spec.width for axis in axes}
    if len(axes) == 1:
        return {axes[0]: math.prod(shape)}
    return dict(zip(["expert", *axes] if len(shape) == 3 else axes, shape, strict=True))


def _checked(value: NamedArray, name: str, place: _Place, dtype: jnp.dtype) -> jax.Array:
    if not is_named(value):
        raise InputError(
            f"The new {name} is a {type(value).__name__}. Name its axes, which are {place.sizes}, "
            "with ji.named."
        )
    if sizes(value) != place.sizes:
        raise InputError(
            f"The new {name} has the axes {sizes(value)}, but needs {place.sizes}. Start from "
            "model.weight with the same name and layer."
        )
    data = spread(value, list(place.sizes), f"The new {name}")
    if jnp.iscomplexobj(data):
        raise InputError(f"The new {name} is complex. Give its real part.")
    data = data.astype(dtype)
    finite = jnp.isfinite(data).all()
    if not is_traced(finite) and not finite:
        raise InputError(f"The new {name} holds NaN or infinity. Give finite values.")
    return data


def _in_held_type(new: jax.Array, dtype: jnp.dtype, name: str, *, mixed: bool) -> jax.Array:
    """`new` in the type of the weight that it replaces, unless mixed precision would lose by it."""
    narrow = new.astype(dtype)
    same = new.dtype == dtype or (narrow == new).all()
    if not is_traced(same) and same:
        return narrow
    if mixed:
        return new
    warnings.warn(
        f'In {dtype.name}, the new {name} is rounded, and loses its smaller changes. dtype="mixed" '
        "keeps them.",
        stacklevel=5,
    )
    return narrow
