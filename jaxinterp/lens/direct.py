"""Direct logit attribution: a logit split among the parts that write to the stream."""

from __future__ import annotations

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int

from jaxinterp.interventions.selections import at
from jaxinterp.lens.vocabulary import answer_ids
from jaxinterp.model.api import Model, codec
from jaxinterp.nn.block import Block, BlockParts
from jaxinterp.nn.context import Stream
from jaxinterp.nn.ends import FinalNorm, Unembedding
from jaxinterp.nn.network import Packed
from jaxinterp.nn.outline import outline
from jaxinterp.nn.products import wide
from jaxinterp.nn.sharding import to_host

Ids = Int[np.ndarray, " prompt"]
PerPrompt = Float[Array, "prompt 1"]


def direct_attribution(
    model: Model,
    prompts: Any,
    answers: Any,
    distractors: Any = None,
    *,
    by_neuron: bool = False,
    centred: bool = True,
) -> xr.Dataset:
    """Split the answer's logit at the last position among the parts that write to the stream.

    A part's share is what it adds straight to the logit. Its effect through later layers is not
    counted: to measure that, sweep an ablation with `ji.sweep`.

    Args:
        model: A model from `ji.load`.
        prompts: The prompts, in any form that `ji.Model.run` takes.
        answers: One token for each prompt or one for all, as text or as an id.
        distractors: Tokens in the same form. The answer's logit minus the distractor's is then
            split.
        by_neuron: Whether to split each MLP's share among its neurons too.
        centred: Whether to subtract the logits' mean over the vocabulary. It changes nothing if
            there are `distractors`.

    Returns:
        An `xarray.Dataset`, in which every variable ends with a `prompt` axis. The variables
        `heads`, `mlps`, `embedding`, `bias` and any `cap` sum to `logit`.

        - `heads` [layer, head] is each head's output.
        - `mlps` [layer] is each MLP's output, with its bias.
        - `embedding` is the token's embedding, with its position's if those are learned.
        - `bias` is the biases of the attention outputs, the final norm and the unembedding.
        - `logit` is the whole, as the model gives it.
        - `neurons` [layer, neuron] comes with `by_neuron=True`. It sums to `mlps`, but for the
          MLP's output bias. In a mixture it is [layer, expert, neuron], and sums to `experts`.
        - `experts` [layer, expert] comes in a mixture. It is each expert's share of `mlps`, and 0
          for an expert that was not chosen.
        - `shared_expert` [layer] is the rest of `mlps`, where there is a shared expert.
        - `cap` is what the cap adds, where logits are capped as in Gemma 2.

    Raises:
        InputError: If an answer or a distractor has more than one token.

    Example:
        >>> model = ji.load("embedded")
        >>> parts = ji.lens.direct_attribution(model, ["12+34=", "50+27="], ["46", "77"])
        >>> total = parts.heads.sum(["layer", "head"]) + parts.mlps.sum("layer")
        >>> np.allclose(total + parts.embedding + parts.bias, parts.logit, atol=1e-3)
        True

    Notes:
        - Each norm divides by what it did in the real run.
        - A cap is not linear, so it is not shared out. The other parts sum to the logit before it.
        - A head, expert or neuron that a layer lacks is NaN, which xarray's `sum` skips. The
          neurons of a mixture's dense layer lie at expert 0.
    """
    declared = outline(codec(model).spec)
    declared.require_parts("ji.lens.direct_attribution", heads=True, neurons=by_neuron)
    answers = answer_ids(model, prompts, answers)
    if distractors is not None:
        distractors = answer_ids(model, prompts, distractors)
    # The same sites in every layer, though one stream would do, so that the block compiles once.
    wanted = ["z", "mlp_out", "resid_pre", "resid_post"]
    wanted += [site for site in ("router_weights", "shared_out") if site in declared.sites]
    wanted += ["mlp_post"] if by_neuron or "router_weights" in wanted else []
    where = functools.reduce(operator.or_, (at(site, position=[-1]) for site in wanted))
    values: list[dict[str, Array]] = [{} for _ in declared.blocks]  # by layer, then by site
    for site, recorded in model.record(prompts, where).items():
        layout = declared.site(site)
        stacked = recorded.unwrap(*layout.axes).astype(wide(recorded.dtype))
        for layer, value in zip(layout.stages, stacked, strict=True):
            values[layer][site] = layout.cut(value, layer)

    network, final = model.network, values[-1]["resid_post"]
    ends = network.final, network.unembedding
    reader, bias = _reader(*ends, final, answers, distractors, centred=centred)
    logit, shares = (final * reader).sum(-1) + bias, []
    for layer, by_site in enumerate(values):
        by_part, biases = _shares(network.block(layer), by_site, reader, by_neuron=by_neuron)
        bias = bias + biases
        shares.append({name: to_host(network.mesh, x) for name, x in by_part.items()})

    units = {"heads": ("head",), "mlps": (), "experts": ("expert",), "shared_expert": ()}
    units |= {"neurons": declared.site("mlp_post").features} if by_neuron else {}
    parts: dict[str, tuple[tuple[str, ...], Any]] = {
        name: (("layer", "prompt", "position", *axes), _stacked(shares, name, len(axes)))
        for name, axes in units.items()
        if any(name in each for each in shares)
    }
    wholes = {"embedding": (values[0]["resid_pre"] * reader).sum(-1), "bias": bias, "logit": logit}
    if network.spec.logit_cap is not None:
        capped = _logit(*ends, final, answers, distractors, centred=centred)
        wholes |= {"cap": capped - logit, "logit": capped}
    for name, whole in wholes.items():
        parts[name] = ("prompt", "position"), to_host(network.mesh, whole)
    result = xr.Dataset(parts).squeeze("position").transpose(..., "prompt")
    numbered = {axis: np.arange(size) for axis, size in result.sizes.items()}
    return result.assign_coords(numbered | codec(model).batch(prompts).coordinates)


@jax.jit(static_argnames="centred")
def _reader(
    final: Packed[FinalNorm],
    packed: Packed[Unembedding],
    stream: Stream,
    answers: Ids,
    distractors: Ids | None,
    centred: bool,
) -> tuple[Stream, PerPrompt]:
    """`r` and `c` such that the uncapped logit is `stream . r + c`, at a fixed norm's scale."""
    unembedding, less = packed.unpack().without_cap(), None
    if distractors is not None:
        less = unembedding.rows(jnp.asarray(distractors))
    elif centred:
        less = unembedding.mean_row()
    vectors, bias = unembedding.rows(jnp.asarray(answers), less)
    reader, constant = final.unpack().norm.read_back(stream, vectors[:, None].astype(stream.dtype))
    return reader, constant + bias[:, None]


@jax.jit(static_argnames="centred")
def _logit(
    final: Packed[FinalNorm],
    packed: Packed[Unembedding],
    stream: Stream,
    answers: Ids,
    distractors: Ids | None,
    centred: bool,
) -> PerPrompt:
    """The same logit, as the model gives it."""
    unembedding, hidden = packed.unpack(), final.unpack().norm(stream)[:, None]
    if distractors is not None:
        pairs = jnp.stack([answers, distractors], -1)[:, None]
        return unembedding.difference(hidden, pairs)[:, 0, 0]
    logit = unembedding(hidden, jnp.asarray(answers)[:, None, None])[:, 0, 0]
    if not centred:
        return logit
    return logit - jax.lax.map(lambda x: unembedding(x).mean(), hidden, batch_size=64)[:, None]


@jax.jit(static_argnames="by_neuron")
def _shares(
    packed: Packed[Block], values: dict[str, Array], reader: Stream, by_neuron: bool
) -> tuple[dict[str, Array], PerPrompt]:
    """Give the share of each part of one block, by the result's names, and that of its biases."""
    block = BlockParts(packed.unpack())
    heads, biases = block.head_shares(values["z"], reader)
    shares = {"heads": heads, "mlps": (values["mlp_out"] * reader).sum(-1)}
    if "shared_out" in values:
        shares["shared_expert"] = (values["shared_out"] * reader).sum(-1)
    if "router_weights" in values:
        neurons = block.expert_shares(values["mlp_post"], values["router_weights"], reader)
        shares |= {"experts": neurons.sum(-1)} | ({"neurons": neurons} if by_neuron else {})
    elif by_neuron:
        shares["neurons"] = block.neuron_shares(values["mlp_post"], reader)
    return shares, biases


def _stacked(
    shares: list[dict[str, np.ndarray]], name: str, unit_axes: int
) -> Float[np.ndarray, "layer prompt 1 *unit"]:
    """Stack the layers' shares of one name, with NaN for the units that a layer lacks."""
    by_layer = {
        layer: np.expand_dims(each[name], tuple(range(2, 4 + unit_axes - each[name].ndim)))
        for layer, each in enumerate(shares)
        if name in each
    }
    largest = np.max([share.shape for share in by_layer.values()], 0)
    stacked = np.full((len(shares), *largest), np.nan, np.result_type(*by_layer.values()))
    for layer, share in by_layer.items():
        stacked[layer][*map(slice, share.shape)] = share
    return stacked
