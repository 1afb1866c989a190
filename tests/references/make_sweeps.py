"""Sweep the tiny hybrids and mixtures by brute force in transformers, with hooks.

Needs torch (the `peers` extra): `python tests/references/make_sweeps.py`. Each folder gets
sweeps.npz. Every cell of every prompt is one unpadded forward pass in float64.
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parent))
from sweep_inputs import ANSWERS, BASE, FAMILIES, LONG, NEW_TOKENS, SOURCE

HERE = Path(__file__).parent


def score(model, prompt, answer, *hooks):
    """The answer's log-probability. Each hook is removed afterwards."""
    logits = model(torch.tensor([prompt + answer[:-1]]), use_cache=False).logits[0, -len(answer) :]
    for hook in hooks:
        hook.remove()
    return logits.log_softmax(-1)[range(len(answer)), answer].sum().item()


def input_of(model, module, tokens):
    kept = []
    hook = module.register_forward_pre_hook(lambda _, args: kept.append(args[0]))
    score(model, tokens, [0], hook)
    return kept[0]


def patching(module, source, index):
    def patch(_, args):
        value = args[0].clone()
        value[index] = source[index]
        return (value, *args[1:])

    return module.register_forward_pre_hook(patch)


def head_sweep(model, prompt, source, answer):
    result = np.full((len(model.model.layers), 6), np.nan)
    for number, layer in enumerate(model.model.layers):
        if hasattr(layer, "linear_attn"):
            projection, size = layer.linear_attn.out_proj, layer.linear_attn.head_v_dim
        else:
            projection, size = layer.self_attn.o_proj, layer.self_attn.head_dim
        z = input_of(model, projection, source + answer[:-1])
        for head in range(z.shape[-1] // size):
            hook = patching(projection, z, np.s_[..., head * size : (head + 1) * size])
            result[number, head] = score(model, prompt, answer, hook)
    return result


def residual_sweep(model, prompt, source, answer, positions):
    result = np.empty((len(model.model.layers), len(positions)))
    for number, layer in enumerate(model.model.layers):
        stream = input_of(model, layer, source)
        for column, position in enumerate(positions):
            hook = patching(layer, stream, np.s_[:, len(prompt) + position])
            result[number, column] = score(model, prompt, answer, hook)
    return result


def with_zeroed(weight, index, run):
    """Zeroing a neuron or an expert at every token is zeroing what it writes with."""
    kept = weight[index].clone()
    weight[index] = 0
    result = run()
    weight[index] = kept
    return result


def mlp_sweeps(model, prompt, answer):
    def run():
        return score(model, prompt, answer)

    experts, avoided = np.full((2, 3, 6), np.nan)
    neurons = np.full((3, 6, 4), np.nan)
    for number, layer in enumerate(model.model.layers):
        if not hasattr(layer.mlp, "experts"):
            for neuron in range(4):
                down = layer.mlp.down_proj.weight
                neurons[number, 0, neuron] = with_zeroed(down, np.s_[:, neuron], run)
            continue
        down, router = layer.mlp.experts.down_proj, layer.mlp.gate
        for expert, neuron in product(range(6), range(4)):
            neurons[number, expert, neuron] = with_zeroed(down, np.s_[expert, :, neuron], run)
        for expert in range(6):
            experts[number, expert] = with_zeroed(down, expert, run)
            avoided[number, expert] = score(model, prompt, answer, *avoiding(router, expert))
    return {"experts": experts, "avoided": avoided, "neurons": neurons}


def avoiding(router, expert):
    """Lower one expert's logit by 1e4, through one more input of the router that is always 1."""
    weight, width = router.weight.data, router.hidden_dim

    def widen(_, args):
        bias = -1e4 * (torch.arange(len(weight)) == expert)[:, None]
        router.weight.data, router.hidden_dim = torch.cat([weight, bias], 1), width + 1
        return (torch.nn.functional.pad(args[0], (0, 1), value=1),)

    def restore(*_):
        router.weight.data, router.hidden_dim = weight, width

    return router.register_forward_pre_hook(widen), router.register_forward_hook(restore)


def write(family):
    folder = HERE / "tiny" / family
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
    )
    by_prompt = [
        {
            "baseline": score(model, prompt, answer),
            "heads": head_sweep(model, prompt, source, answer),
            "residual": residual_sweep(model, prompt, source, answer, [-3, -2, -1]),
            **mlp_sweeps(model, prompt, answer),
            "generated": model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS)[0][
                len(prompt) :
            ],
        }
        for prompt, source, answer in zip(BASE, SOURCE, ANSWERS, strict=True)
    ]
    results = {name: np.stack([each[name] for each in by_prompt], -1) for name in by_prompt[0]}
    prompt, source = LONG
    results["long_logits"] = model(torch.tensor([prompt])).logits[0, ::23].float()
    results["long_residual"] = residual_sweep(model, prompt, source, ANSWERS[0], [-290, -100, -2])
    np.savez(folder / "sweeps.npz", **results)


if __name__ == "__main__":
    with torch.no_grad():
        for name in FAMILIES:
            write(name)
