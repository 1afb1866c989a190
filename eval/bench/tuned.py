"""The neuron sweep on a Pythia, written by hand in PyTorch with every saving that applies.

It starts after the patched layer with a rank-one update, computes only the last position against
shared keys and values, folds a tile of cells and all prompts into each matmul, and unembeds only
the columns that the metric needs, or else the vocabulary in blocks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from worker import timed
from workloads import Workload

VOCAB_BLOCK = 2048


def indirect_effect(after: Tensor, before: Tensor) -> Tensor:
    """From log-probabilities `[..., 2]` of the base's answer and the source's."""
    change = after - before
    return (torch.expm1(change[..., 1]) + torch.expm1(-change[..., 0])) / 2


def neurons(model: Any, work: Workload, *, tile: int) -> Callable[[int, list[int]], Tensor]:
    net, unembed = model.gpt_neox, model.get_output_embeddings().weight
    prompts, last = len(work.base), len(work.base[0]) - 1
    acts, outputs, cache = _unedited(net, torch.tensor(work.base + work.source).to(model.device))
    keys = [layer.keys[:prompts, :, :last].mT.contiguous() for layer in cache.layers]
    values = [layer.values[:prompts, :, :last].contiguous() for layer in cache.layers]
    rotation = net.rotary_emb(unembed, torch.tensor([[last]], device=model.device))
    columns = unembed[torch.tensor([work.answers, work.others]).T].mT  # prompt, embed, 2

    def log_probs(x: Tensor) -> Tensor:
        blocks = [functional.linear(x, rows).logsumexp(-1) for rows in unembed.split(VOCAB_BLOCK)]
        return x @ columns - torch.stack(blocks).logsumexp(0)[..., None]

    if work.metric == "indirect_effect":
        before = log_probs(net.final_layer_norm(outputs[-1][:prompts, None]))

    def run(layer: int, indices: Tensor) -> Tensor:
        change = acts[layer][prompts:, indices] - acts[layer][:prompts, indices]
        vectors = net.layers[layer].mlp.dense_4h_to_h.weight[:, indices].T.contiguous()
        x = torch.addcmul(outputs[layer][:prompts, None], change[..., None], vectors)
        for later in range(layer + 1, len(net.layers)):
            x = _block(net.layers[later], x, keys[later], values[later], *rotation)
        x = net.final_layer_norm(x)
        if work.metric == "logit_diff":
            return -(x @ columns).diff()[..., 0].T
        return indirect_effect(log_probs(x), before).T

    return lambda layer, indices: torch.cat(
        [run(layer, some) for some in torch.tensor(indices, device=model.device).split(tile)]
    )


def best_tile(model: Any, work: Workload) -> int:
    """The number of cells in a tile that runs fastest on this machine."""

    def seconds(tile: int) -> float:
        cells = neurons(model, work, tile=tile)
        trial = (work.layers[-2], list(work.indices[: max(tile, 64)]))
        return min(timed(lambda: cells(*trial).cpu())[0] for _ in range(2)) / len(trial[1])

    return min((16, 32, 64, 128) if model.device.type == "cpu" else (64, 256), key=seconds)


def _unedited(net: Any, tokens: Tensor) -> tuple[list[Tensor], list[Tensor], Any]:
    """Each layer's neurons and output at the last position, and the keys and values."""
    acts: list[Tensor] = []
    outputs: list[Tensor] = []
    hooks = [
        module.register_forward_hook(lambda _, __, value, kept=kept: kept.append(value[:, -1]))
        for layer in net.layers
        for module, kept in ((layer.mlp.act, acts), (layer, outputs))
    ]
    cache = net(tokens, use_cache=True).past_key_values
    for hook in hooks:
        hook.remove()
    return acts, outputs, cache


def _block(layer: Any, x: Tensor, keys: Tensor, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """One layer on `x[prompt, cell, embed]`. Each cell attends to the prefix and to itself."""
    attention, rotated = layer.attention, cos.shape[-1]
    qkv = attention.query_key_value(layer.input_layernorm(x))
    qkv = qkv.unflatten(-1, (-1, 3, attention.head_size))  # prompt, cell, head, 3, head_dim
    turning = qkv[..., :2, :rotated]
    low, high = turning.chunk(2, -1)
    turning.copy_(turning * cos + torch.cat([-high, low], -1) * sin)
    q, k, v = qkv.transpose(1, 2).unbind(-2)
    scores = torch.cat([q @ keys, (q * k).sum(-1, keepdim=True)], -1)
    pattern = scores.mul_(attention.scaling).softmax(-1)
    z = (pattern[..., :-1] @ values).addcmul_(pattern[..., -1:], v)
    out = attention.dense(z.transpose(1, 2).flatten(2))
    return out.add_(layer.mlp(layer.post_attention_layernorm(x))).add_(x)
