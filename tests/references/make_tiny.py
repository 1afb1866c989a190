"""Make the tiny random checkpoints in tiny/, and what transformers computes from them.

Needs torch (the `peers` extra): `python tests/references/make_tiny.py [NAME ...]`. Each folder gets
config.json as written below, respelt.json as transformers saves the same config, the weights, and
reference.npz with the tokens, the residual stream after each layer, and the logits.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

HERE = Path(__file__).parent
TOKENS = np.random.default_rng(0).integers(0, 101, (2, 16))

COMMON = {"vocab_size": 101, "bos_token_id": None, "eos_token_id": None, "torch_dtype": "float16"}
SIZES = COMMON | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
GPT_SIZES = COMMON | {"n_embd": 32, "n_inner": 48, "n_layer": 3, "n_head": 4, "n_positions": 64}
LLAMA = SIZES | {"model_type": "llama", "num_key_value_heads": 2, "rope_theta": 1000.0}
QWEN2 = LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True, "sliding_window": 4}
QWEN3 = LLAMA | {"model_type": "qwen3", "head_dim": 12}
NEOX = SIZES | {"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 500}
GPT2 = GPT_SIZES | {"model_type": "gpt2"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
OLMO3 = SIZES | {
    "model_type": "olmo3",
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_theta": 500000.0,
    "rope_scaling": YARN | {"attention_factor": 1.2},
}
MISTRAL = LLAMA | {"model_type": "mistral", "sliding_window": 4}
GEMMA = LLAMA | {"head_dim": 12, "query_pre_attn_scalar": 6, "sliding_window": 4}
# The caps are low, so that they bend most scores and logits.
GEMMA2 = GEMMA | {
    "model_type": "gemma2",
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 8.0,
}
GEMMA3 = GEMMA | {
    "model_type": "gemma3_text",
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
VISION = {
    "model_type": "siglip_vision_model",
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
    "vision_use_head": False,
}
# Layers 0 and 2 are delta layers, whose heads outnumber those of attention and their own keys'.
HYBRID = LLAMA | {
    "model_type": "qwen3_5_text",
    "head_dim": 16,
    "max_position_embeddings": 512,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 8,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 4,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
HYBRID_MIXTURE = HYBRID | EXPERTS | {"model_type": "qwen3_5_moe_text"}
HYBRID_MIXTURE |= {"shared_expert_intermediate_size": 12}
SMALL_EXPERTS = LLAMA | {"intermediate_size": 8, "num_experts_per_tok": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1}
QWEN_VISION |= {"patch_size": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
CONFIGS = {
    "llama": LLAMA,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "gpt_neox": NEOX,
    "gpt2": GPT2,
    "gptj": GPT_SIZES | {"model_type": "gptj", "rotary_dim": 4},
    "olmo2": LLAMA | {"model_type": "olmo2"},
    "olmo3": OLMO3,
    "mistral": MISTRAL,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA3,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID_MIXTURE,
    "qwen3_moe": QWEN3
    | EXPERTS
    | {"model_type": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": [1]},
    "olmoe": SMALL_EXPERTS
    | {"model_type": "olmoe", "num_experts": 6, "clip_qkv": 1.5, "pad_token_id": None},
    "mixtral": SMALL_EXPERTS | {"model_type": "mixtral", "num_local_experts": 6},
    "qwen3_5_moe-multimodal": {
        "model_type": "qwen3_5_moe",
        "torch_dtype": "float16",
        "text_config": {
            **{key: value for key, value in HYBRID_MIXTURE.items() if key != "layer_types"},
            "full_attention_interval": 3,
            "linear_conv_kernel_dim": 2,
            "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5},
        },
        "vision_config": QWEN_VISION,
    },
    "qwen3_moe-sparse-step": QWEN3
    | EXPERTS
    | {"model_type": "qwen3_moe", "decoder_sparse_step": 2}
    | {"use_sliding_window": True, "sliding_window": 4},
    "mistral-no-window": MISTRAL | {"sliding_window": None, "head_dim": 6},
    # As in the published configs, what has its default is left out.
    "gemma3-multimodal": {
        "model_type": "gemma3",
        "torch_dtype": "float16",
        "eos_token_id": [1, 6],
        "mm_tokens_per_image": 4,
        "text_config": {
            key: value
            for key, value in GEMMA3.items()
            if key not in ("num_key_value_heads", "rope_theta", "rope_local_base_freq")
            and key not in ("query_pre_attn_scalar", "torch_dtype")
        },
        "vision_config": VISION,
    },
    "llama-linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama-llama3": LLAMA
    | {
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 48,
        }
    },
    "llama-yarn": LLAMA | {"rope_scaling": YARN},
    "llama-yarn-options": LLAMA
    | {
        "rope_scaling": YARN
        | {"beta_fast": 2, "beta_slow": 0.1, "truncate": False, "mscale": 2, "mscale_all_dim": 0.5}
    },
    "llama-biases": LLAMA
    | {"attention_bias": True, "mlp_bias": True, "head_dim": 6, "num_key_value_heads": 1},
    "qwen2-windows": QWEN2 | {"use_sliding_window": True, "max_window_layers": 1},
    "gpt_neox-sequential": NEOX
    | {"use_parallel_residual": False, "hidden_act": "gelu_fast", "layer_norm_eps": 0.1},
    "gpt_neox-huge-scores": NEOX | {"attention_bias": False},
    "gpt2-layer-scale": GPT2
    | {
        "scale_attn_by_inverse_layer_idx": True,
        "scale_attn_weights": False,
        "activation_function": "relu",
        "tie_word_embeddings": False,
    },
    "gpt2-large-mean": GPT2 | {"activation_function": "gelu"},
}


def randomize(model, name):
    rng = np.random.default_rng(1)
    for key, weight in model.named_parameters():
        noise = rng.standard_normal(weight.shape)
        if weight.ndim == 1:
            # Gemma and Qwen3.5 store gains less 1.
            is_less_one = name.startswith(("gemma", "qwen3_5")) and "linear_attn" not in key
            value = 0.2 * noise + (key.endswith("weight") and not is_less_one)
            value = noise - 2 if key.endswith("A_log") else value  # some heads forget slowly
        elif "conv1d" in key:
            value = 0.6 * noise
        else:
            value = noise * (0.5 if any(s in key for s in ("embed_t", "embed_in", "wte")) else 0.18)
        if name.endswith("huge-scores") and key.endswith("query_key_value.weight"):
            value.reshape(4, 3, -1)[:, :2] *= 400
        if name.endswith("large-mean") and "wpe" in key:
            value += 30
        weight.data = torch.from_numpy(value).half()


def write(name, config):
    folder = HERE / "tiny" / name
    folder.mkdir(parents=True)
    text = json.dumps(config, indent=1) + "\n"
    (folder / "config.json").write_text(text)
    whole = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    model = whole.from_config(AutoConfig.from_pretrained(folder))
    randomize(model, name)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "config.json").rename(folder / "respelt.json")
    (folder / "config.json").write_text(text)

    # In float64, so that a test's tolerance is spent on our rounding and not on the reference's.
    model = whole.from_pretrained(
        folder, dtype=torch.float64, attn_implementation="eager", experts_implementation="eager"
    )
    streams = []
    text_model = getattr(model.base_model, "language_model", model.base_model)
    for layer in getattr(text_model, "layers", None) or text_model.h:
        layer.register_forward_hook(
            lambda _, __, out: streams.append(out[0] if isinstance(out, tuple) else out)
        )
    with torch.no_grad():
        logits = model(torch.from_numpy(TOKENS)).logits
    results = {"streams": torch.stack(streams).float(), "logits": logits.float()}
    np.savez(folder / "reference.npz", tokens=TOKENS, **results)


def write_pickles():
    """The weights of two of the models again, in each form that torch.save has written."""
    folder = HERE / "pickles"
    folder.mkdir()
    state = load_file(HERE / "tiny/gpt2/model.safetensors")
    state["lm_head.weight"] = state["transformer.wte.weight"]
    state["transformer.h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.uint8)
    state["transformer.h.0.attn.masked_bias"] = torch.tensor(-1e4)
    torch.save(state, folder / "gpt2-legacy.bin", _use_new_zipfile_serialization=False)

    state = load_file(HERE / "tiny/gpt_neox/model.safetensors")
    for key, weight in state.items():
        if weight.ndim == 2:  # a strided view into a larger storage
            state[key] = torch.cat([torch.zeros(1, len(weight)).half(), weight.T])[1:].T
        else:
            state[key] = torch.nn.Parameter(weight.float())
    state["gpt_neox.layers.0.attention.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)
    state["gpt_neox.layers.0.attention.rotary_emb.inv_freq"] = torch.ones(2, dtype=torch.bfloat16)
    keys = sorted(state)
    shards = {"gpt_neox-1.bin": keys[::2], "gpt_neox-2.bin": keys[1::2]}
    for file, part in shards.items():
        torch.save({key: state[key] for key in part}, folder / file)
    index = {"weight_map": {key: file for file, part in shards.items() for key in part}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index, indent=1) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or CONFIGS:
        shutil.rmtree(HERE / "tiny" / name, ignore_errors=True)
        write(name, CONFIGS[name])
    if not sys.argv[1:]:
        shutil.rmtree(HERE / "pickles", ignore_errors=True)
        write_pickles()
