"""Direct logit attribution: a logit split among the parts that write to the stream."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int

from jaxinterp.errors import InputError
from jaxinterp.interventions.prompts import as_prompts
from jaxinterp.interventions.selections import at
from jaxinterp.model.api import Model, codec
from jaxinterp.nn.block import Block, BlockParts
from jaxinterp.nn.context import Heads, Stream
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
    """What each head and MLP adds straight to the answer's logit at the last position.

    Per prompt, `heads`, `mlps`, `embedding` and `bias` (of attention outputs, norms and the
    unembedding) sum to `logit`: the answer's minus the distractor's, or else the answer's own,
    `centred` over the vocabulary. Each norm divides by what it did in the real run. `by_neuron`
    adds `neurons`, which sum to `mlps` but for the MLP's output bias.

    Where logits are capped, as in Gemma 2, those parts sum to the logit before the cap. One more,
    `cap`, is what the cap adds, so that `logit` is still the model's own.
    """
    declared = outline(codec(model).spec)
    declared.require_parts("ji.lens.direct_attribution", heads=True, neurons=by_neuron)
    answers = _answer_ids(model, prompts, answers)
    if distractors is not None:
        distractors = _answer_ids(model, prompts, distractors)
    # The same sites in every layer, though one stream would do, so that the block compiles once.
    wanted = ["z", "mlp_out", "resid_pre", "resid_post", *(["mlp_post"] if by_neuron else [])]
    where = functools.reduce(operator.or_, (at(site, position=[-1]) for site in wanted))
    values = {
        site: value.unwrap(*declared.site(site).axes).astype(wide(value.dtype))
        for site, value in model.record(prompts, where).items()
    }

    network, final = model.network, values["resid_post"][-1]
    ends = network.final, network.unembedding
    reader, bias = _reader(*ends, final, answers, distractors, centred=centred)
    logit, heads, neurons = (final * reader).sum(-1) + bias, [], []
    for layer in range(network.spec.layers):
        post = values["mlp_post"][layer] if by_neuron else None
        by_head, biases, by_unit = _shares(network.block(layer), values["z"][layer], post, reader)
        bias = bias + biases
        heads.append(by_head)
        neurons.append(by_unit)

    parts = {
        "heads": (("layer", "prompt", "position", "head"), jnp.stack(heads)),
        "mlps": (("layer", "prompt", "position"), (values["mlp_out"] * reader).sum(-1)),
        "embedding": (("prompt", "position"), (values["resid_pre"][0] * reader).sum(-1)),
        "bias": (("prompt", "position"), bias),
        "logit": (("prompt", "position"), logit),
    }
    if network.spec.logit_cap is not None:
        capped = _logit(*ends, final, answers, distractors, centred=centred)
        parts["cap"] = ("prompt", "position"), capped - logit
        parts["logit"] = ("prompt", "position"), capped
    if by_neuron:
        parts["neurons"] = ("layer", "prompt", "position", "neuron"), jnp.stack(neurons)
    result = xr.Dataset(
        {name: (axes, to_host(network.mesh, x)) for name, (axes, x) in parts.items()}
    )
    result = result.squeeze("position").transpose(..., "prompt")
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


@jax.jit
def _shares(
    packed: Packed[Block], z: Heads, post: Array | None, reader: Stream
) -> tuple[Array, PerPrompt, Any]:
    block = BlockParts(packed.unpack())
    by_neuron = None if post is None else block.neuron_shares(post, reader)
    return *block.head_shares(z, reader), by_neuron


def _answer_ids(model: Model, prompts: Any, answers: Any) -> np.ndarray:
    coder, prompts = codec(model), as_prompts(prompts)
    ids = coder.answers(prompts, coder.batch(prompts), answers)
    for row, tokens in enumerate(ids):
        if len(tokens) != 1:
            raise InputError(
                f"A logit belongs to one token, and the answer to prompt {row} is "
                f"{coder.show(tokens)}. Move all but the token of interest into the prompt."
            )
    return np.ravel(ids)
