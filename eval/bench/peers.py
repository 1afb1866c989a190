"""TransformerLens, nnsight, transformers and hand-tuned PyTorch, in a Python that has them.

A contestant is a function of the workload that does the unedited runs, and returns a function
from a layer and some indices to the metric `[index, prompt]`.
"""

import functools
import tomllib
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import tuned
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from worker import Job, Row, timed, warm_up_once
from workloads import CONFIGS, RANDOM_MODELS, WORKLOADS, Workload, generation, replies, workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Cells = Callable[[int, list[int]], Tensor]
BATCH_TOKENS = 2048 if DEVICE == "cpu" else 32768  # in one batch of cells


@functools.cache
def load(name: str, random_weights: bool) -> Any:
    if name in CONFIGS or not random_weights:
        path = RANDOM_MODELS / name if name in CONFIGS else name
        return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).to(DEVICE).eval()
    paths = (Path(__file__).parents[2] / "models").glob("*.toml")
    cards = (tomllib.loads(path.read_text(encoding="utf-8")) for path in paths)
    config = AutoConfig.for_model(**next(card["config"] for card in cards if card["id"] == name))
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(DEVICE).eval()


def scorer(work: Workload, unedited: Tensor) -> Callable[[Tensor], Tensor]:
    """The metric of last-position logits `[..., prompt, vocab]`."""
    columns = torch.tensor([work.answers, work.others], device=DEVICE).T

    def pair(logits: Tensor) -> Tensor:
        return logits.gather(-1, columns.expand(*logits.shape[:-1], 2))

    if work.metric == "logit_diff":
        return lambda logits: -pair(logits).diff()[..., 0]
    before = pair(unedited.log_softmax(-1))
    return lambda logits: tuned.indirect_effect(pair(logits.log_softmax(-1)), before)


def cell_index(work: Workload, index: int) -> tuple[Any, ...]:
    """One cell of a site's `[prompt, position, ...]`."""
    return {
        "position": (slice(None), index),
        "head": (slice(None), slice(None), index),
        "neuron": (slice(None), -1, index),
    }[work.axis]


def transformer_lens(bridge: Any, work: Workload) -> Cells:
    """One full pass a cell, as its own patching functions do."""
    hook = {"z": "attn.hook_z", "resid_pre": "hook_resid_pre", "mlp_post": "mlp.hook_post"}
    names = {layer: f"blocks.{layer}.{hook[work.site]}" for layer in work.layers}
    base, source = (torch.tensor(ids, device=DEVICE) for ids in (work.base, work.source))
    _, cache = bridge.run_with_cache(source, names_filter=list(names.values()))
    score = scorer(work, bridge(base)[:, -1])

    def cell(layer: int, index: int) -> Tensor:
        def patch(value: Tensor, hook: Any) -> Tensor:
            where = cell_index(work, index)
            value[where] = cache[names[layer]][where]
            return value

        return score(bridge.run_with_hooks(base, fwd_hooks=[(names[layer], patch)])[:, -1])

    return lambda layer, indices: torch.stack([cell(layer, index) for index in indices])


def nnsight(model: Any, work: Workload) -> Cells:
    """Many cells in a batch, earlier layers skipped, and logits at the last position only."""
    from nnsight import save

    blocks = model.gpt_neox.layers if work.site == "mlp_post" else model.transformer.h
    base, source = (torch.tensor(ids, device=DEVICE) for ids in (work.base, work.source))
    options = {"logits_to_keep": 1, "use_cache": False}

    def site(layer: int) -> Tensor:
        if work.site == "z":
            return blocks[layer].attn.c_proj.input.unflatten(-1, (model.config.n_head, -1))
        block = blocks[layer]
        return block.input if work.site == "resid_pre" else block.mlp.dense_4h_to_h.input

    with model.trace(source, **options):
        patches = save({layer: site(layer) for layer in work.layers})
    with model.trace(base, **options):
        inputs = save({layer: blocks[layer].input for layer in work.layers})
        unedited = save(model.output.logits[:, -1])
    score = scorer(work, unedited)

    def batch(layer: int, indices: list[int]) -> Tensor:
        start = inputs[layer].repeat(len(indices), 1, 1)
        with model.trace(base.repeat(len(indices), 1), **options):
            for earlier in range(layer):
                blocks[earlier].skip(start)
            value = site(layer).unflatten(0, (len(indices), -1))
            for row, index in enumerate(indices):
                where = cell_index(work, index)
                value[row][where] = patches[layer][where]
            logits = save(model.output.logits[:, -1])
        return score(logits.unflatten(0, (len(indices), -1)))

    return in_batches(batch, base.numel())


def hooks(model: Any, work: Workload) -> Cells:
    """transformers with a hook: many cells in a batch, and logits at the last position only."""
    base, blocks = torch.tensor(work.base, device=DEVICE), model.model.layers
    count, length = base.shape

    def run(ids: Tensor, *handles: Any) -> Tensor:
        logits = model(ids, logits_to_keep=1, use_cache=False).logits[:, -1]
        for handle in handles:
            handle.remove()
        return logits

    def before_output(layer: int, hook: Callable[[Tensor], None]) -> Any:
        block = blocks[layer]
        is_delta = hasattr(block, "linear_attn")
        projection = block.linear_attn.out_proj if is_delta else block.self_attn.o_proj
        return projection.register_forward_pre_hook(lambda _, inputs: hook(inputs[0]))

    sources: dict[int, Tensor] = {}
    if work.source is not None:
        keeping = [before_output(n, functools.partial(sources.__setitem__, n)) for n in work.layers]
        run(torch.tensor(work.source, device=DEVICE), *keeping)
    score = scorer(work, run(base))

    def batch(layer: int, indices: list[int]) -> Tensor:
        def patch_heads(z: Tensor) -> None:
            by_head = z.view(len(indices), count, length, -1, model.config.head_dim)
            for row, head in enumerate(indices):
                by_head[row, :, :, head] = sources[layer].view(by_head.shape[1:])[:, :, head]

        def zero_experts(_: Any, __: Any, routed: tuple[Tensor, Tensor, Tensor]) -> None:
            weights, chosen = (
                x.view(len(indices), count, length, -1)[:, :, -1] for x in routed[1:]
            )
            weights[chosen == torch.tensor(indices, device=DEVICE)[:, None, None]] = 0

        if work.axis == "head":
            handle = before_output(layer, patch_heads)
        else:
            handle = blocks[layer].mlp.gate.register_forward_hook(zero_experts)
        return score(run(base.repeat(len(indices), 1), handle).unflatten(0, (len(indices), -1)))

    return in_batches(batch, base.numel())


def in_batches(batch: Cells, tokens_each: int) -> Cells:
    size = max(1, BATCH_TOKENS // tokens_each)
    return lambda layer, indices: torch.cat(
        [batch(layer, indices[i : i + size]) for i in range(0, len(indices), size)]
    )


@functools.cache
def contestant(job: Job, name: str) -> Callable[[Workload], Cells]:
    model = load(name, job.random_weights)
    if job.contestant == "transformer-lens":
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        bridge = build_bridge_from_module(model, type(model).__name__, hf_config=model.config)
        return functools.partial(transformer_lens, bridge)
    if job.contestant == "nnsight":
        from nnsight import NNsight

        return functools.partial(nnsight, NNsight(model))
    if job.contestant == "transformers":
        return functools.partial(hooks, model)
    tile = 64 if job.quick else tuned.best_tile(model, WORKLOADS["neurons"])
    return functools.partial(tuned.neurons, model, tile=tile)


def generate(job: Job) -> Row:
    work = generation(job.quick)
    model, ids = load(work.model, job.random_weights), torch.tensor(work.prompts, device=DEVICE)
    model.generation_config.eos_token_id = None
    options = {"max_new_tokens": work.tokens, "do_sample": False, "pad_token_id": 0}

    def run() -> list[list[int]]:
        found = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return found[:, ids.shape[1] :].tolist()

    warm_up_once(job.contestant, run)
    seconds, tokens = timed(run)
    return {"seconds": seconds, "tokens": tokens, "version": metadata.version("transformers")}


def replies_with_a_hook(job: Job) -> Row:
    """Generate for all prompts at once, under one head's hook at a time. Nothing is graded."""
    work = replies(job.quick)
    model, tokenizer = load(work.model, False), AutoTokenizer.from_pretrained(work.model)
    tokenizer.padding_side, size = "left", model.config.head_dim
    batch = tokenizer.apply_chat_template(
        work.conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(DEVICE)

    def texts(layer: int, head: int) -> list[str]:
        def zero(_: Any, inputs: tuple[Tensor]) -> None:
            inputs[0][..., head * size : (head + 1) * size] = 0

        with model.model.layers[layer].self_attn.o_proj.register_forward_pre_hook(zero):
            ids = model.generate(**batch, max_new_tokens=work.tokens, do_sample=False)
        return tokenizer.batch_decode(
            ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True
        )

    texts(*work.sample[0])
    seconds, generated = timed(lambda: [texts(*cell) for cell in work.sample])
    return {"seconds": work.scaled(seconds), "texts": generated}


def measure(job: Job, name: str) -> Row:
    if name == "replies":
        return replies_with_a_hook(job)
    if name == "generation":
        return generate(job)
    work = workload(name, job.quick)
    prepare = contestant(job, work.model)
    # On an accelerator a small sample would leave the batches too small to be fair.
    whole = job.full or DEVICE != "cpu"
    sample = work.sample(len(work.indices) if whole else work.samples[job.contestant])
    prepare(work)(work.layers[-1], sample[-1][:2]).cpu()  # warms up
    setup, cells = timed(lambda: prepare(work))
    seconds, values = timed(lambda: torch.stack([*map(cells, work.layers, sample)]).cpu())
    # Every layer has the same share of the sample, and cells of one layer cost the same.
    share = len(sample[0]) / len(work.indices)
    package = "torch" if job.contestant == "pytorch" else job.contestant
    return {
        "seconds": setup + seconds / share,
        "timed_cells": len(sample) * len(sample[0]),
        "sample": sample,
        "values": values.tolist(),
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu",
        "version": f"{package} {metadata.version(package)}",
    }


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    Job.from_argv().serve(measure)
