"""The supported families. Each is a config translator and a table of weight names."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from jaxinterp.errors import InputError
from jaxinterp.loading import fp8, hybrid_specs, specs
from jaxinterp.loading.config import Config
from jaxinterp.nn.spec import Spec

# Keys by which relatives of these families change the arithmetic, when set to anything true.
UNSUPPORTED = {
    "quantization": "quantized weights",
    "num_experts": "a mixture of experts",
    "num_local_experts": "a mixture of experts",
    "n_routed_experts": "a mixture of experts",
    "add_cross_attention": "cross-attention",
    "alibi": "ALiBi positions",
    "clip_qkv": "clipped queries, keys and values",
    "attn_logit_softcapping": "capped attention scores",
    "final_logit_softcapping": "capped logits",
    "rope_interleaved": "another order of rotary pairs",
    "use_bidirectional_attention": "attention to later tokens",
    "per_layer_config": "layers of different shapes",
    "configuration_files": "a config for each version of transformers",
}
# In a multimodal checkpoint: what the text model's names begin with, and what is not read.
TEXT_MODEL = re.compile(r"^(model\.)?language_model\.")
VISION = re.compile(r"(vision_tower|multi_modal_projector|visual|mtp)\..*")
MULTIMODAL = {  # each one's text model, and the class of transformers that runs that
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
    "qwen3_5": ("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen3_5_moe": ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
}
_EXPERT_KEYS = ("num_experts", "num_local_experts")


@dataclass(frozen=True)
class Family:
    """`outer` and `block` map our weight names to modules, which hold `.weight` and `.bias`."""

    translate: Callable[[Config], Spec]
    prefix: str  # of every name but the unembedding's; files may leave it out
    layers: str
    outer: Mapping[str, str]
    block: Mapping[str, str]
    # The order within one matrix that holds q, k and v.
    fused: Literal["none", "head, part, dim", "part, head, dim"] = "none"
    transposed: bool = True  # matrices are stored as [out, in]
    handles: tuple[str, ...] = ()  # the keys of UNSUPPORTED that `translate` reads
    delta: Mapping[str, str] = field(default_factory=dict)  # these differ in a delta layer
    experts: Mapping[str, str] = field(default_factory=dict)  # and these in one with experts
    # Other spellings that files may have of a part of a name, with ours.
    spellings: Mapping[str, str] = field(default_factory=dict)

    @property
    def embedding_keys(self) -> tuple[str, str]:
        """The keys of the embedding and the unembedding."""
        return f"{self.outer['embed']}.weight", f"{self.outer['unembed']}.weight"

    def key(self, name: str) -> str:
        """One spelling for a tensor's name, however a file spells it."""
        key = TEXT_MODEL.sub("", name).removeprefix(self.prefix)
        for theirs, ours in self.spellings.items():
            key = key.replace(theirs, ours)
        return self.embedding_keys[1] if key == "lm_head.weight" else key


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the text model alone, which differs only for a multimodal model."""
    if str(config.get("model_type")) not in MULTIMODAL:
        return dict(config)
    whole = Config(config)
    text = whole.table("text_config")
    if text.get(key := "final_logit_softcapping"):
        raise Config(text).wrong(key, "null: transformers ignores it in a multimodal model")
    shared = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings", "quantization_config")
    name, architecture = MULTIMODAL[config["model_type"]]
    return {
        **text,
        **{key: whole.values[key] for key in (*shared, *UNSUPPORTED) if key in whole.values},
        "model_type": name,
        "architectures": [architecture],
    }


def make_spec(config: Mapping[str, Any]) -> Spec:
    """The spec that a Hugging Face config describes."""
    c = Config(text_config(config))
    name = c.text("model_type")
    fp8.block_of(c.values)
    for key, feature in UNSUPPORTED.items():
        if c.values.get(key) and not (name in FAMILIES and key in FAMILIES[name].handles):
            raise InputError(
                f"The model has {feature} ({key} in its config), which is not supported in {name}. "
                f"Use a model without that, of a family out of {', '.join(FAMILIES)}."
            )
    if not c.flag("is_causal", True):
        raise c.wrong("is_causal", "true")
    if name not in FAMILIES:
        raise InputError(
            f"The architecture {name!r} is not supported. Use a model whose model_type is one of "
            f"{', '.join(FAMILIES)}."
        )
    return FAMILIES[name].translate(c)


_LLAMA = Family(
    specs.llama,
    prefix="model.",
    layers="layers",
    outer={"embed": "embed_tokens", "final_norm": "norm", "unembed": "lm_head"},
    block={
        **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "o")},
        **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
        "attn_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
    },
)
_OLMO_NORMS = {"attn_norm": "post_attention_layernorm", "mlp_norm": "post_feedforward_layernorm"}
_GEMMA_BLOCK = {
    **_LLAMA.block,
    "attn_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
# A name with "{}" is that of each expert, and one that ends in "=" is a whole tensor's.
_EXPERTS = {
    "router": "mlp.gate",
    **{name: f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")},
    **{f"shared_{name}": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
    "shared_router": "mlp.shared_expert_gate",
}
_MIXTURE = replace(_LLAMA, experts=_EXPERTS, handles=_EXPERT_KEYS)
_QWEN3_5 = replace(
    _MIXTURE,
    block={**_LLAMA.block, "z_gate": "self_attn.q_proj"},
    delta={
        **dict.fromkeys(("q", "k", "v"), "linear_attn.in_proj_qkv"),
        "convolution": "linear_attn.conv1d",
        "decay": "linear_attn.in_proj_a",
        "decay_bias": "linear_attn.dt_bias=",
        "log_decay_rate": "linear_attn.A_log=",
        "write_strength": "linear_attn.in_proj_b",
        "z_norm": "linear_attn.norm",
        "z_gate": "linear_attn.in_proj_z",
        "o": "linear_attn.out_proj",
    },
)

FAMILIES = {
    "llama": _LLAMA,
    "qwen2": replace(_LLAMA, translate=specs.qwen2),
    "qwen3": replace(_LLAMA, translate=specs.qwen3),
    "qwen3_moe": replace(_MIXTURE, translate=hybrid_specs.qwen3_moe),
    "qwen3_5_text": replace(_QWEN3_5, translate=hybrid_specs.qwen3_5, handles=()),
    "qwen3_5_moe_text": replace(_QWEN3_5, translate=hybrid_specs.qwen3_5_moe),
    "olmoe": replace(_MIXTURE, translate=hybrid_specs.olmoe, handles=(*_EXPERT_KEYS, "clip_qkv")),
    "mixtral": replace(
        _MIXTURE,
        translate=hybrid_specs.mixtral,
        experts={
            "router": "block_sparse_moe.gate",
            "gate": "block_sparse_moe.experts.{}.w1",
            "up": "block_sparse_moe.experts.{}.w3",
            "down": "block_sparse_moe.experts.{}.w2",
        },
        spellings={".mlp.": ".block_sparse_moe."},
    ),
    "olmo2": replace(_LLAMA, translate=specs.olmo2, block={**_LLAMA.block, **_OLMO_NORMS}),
    "olmo3": replace(_LLAMA, translate=specs.olmo3, block={**_LLAMA.block, **_OLMO_NORMS}),
    "mistral": replace(_LLAMA, translate=specs.mistral),
    "gemma2": replace(
        _LLAMA,
        translate=specs.gemma2,
        block=_GEMMA_BLOCK,
        handles=("attn_logit_softcapping", "final_logit_softcapping"),
    ),
    # transformers ignores a cap on Gemma 3's scores, so there is nothing to check one against.
    "gemma3_text": replace(
        _LLAMA, translate=specs.gemma3, block=_GEMMA_BLOCK, handles=("final_logit_softcapping",)
    ),
    "gpt_neox": Family(
        specs.gpt_neox,
        prefix="gpt_neox.",
        layers="layers",
        outer={"embed": "embed_in", "final_norm": "final_layer_norm", "unembed": "embed_out"},
        block={
            **dict.fromkeys(("q", "k", "v"), "attention.query_key_value"),
            "o": "attention.dense",
            "up": "mlp.dense_h_to_4h",
            "down": "mlp.dense_4h_to_h",
            "attn_norm": "input_layernorm",
            "mlp_norm": "post_attention_layernorm",
        },
        fused="head, part, dim",
    ),
    "gpt2": Family(
        specs.gpt2,
        prefix="transformer.",
        layers="h",
        outer={"embed": "wte", "positions": "wpe", "final_norm": "ln_f", "unembed": "lm_head"},
        block={
            **dict.fromkeys(("q", "k", "v"), "attn.c_attn"),
            "o": "attn.c_proj",
            "up": "mlp.c_fc",
            "down": "mlp.c_proj",
            "attn_norm": "ln_1",
            "mlp_norm": "ln_2",
        },
        fused="part, head, dim",
        transposed=False,
    ),
    "gptj": Family(
        specs.gptj,
        prefix="transformer.",
        layers="h",
        outer={"embed": "wte", "final_norm": "ln_f", "unembed": "lm_head"},
        block={
            **{name: f"attn.{name}_proj" for name in ("q", "k", "v")},
            "o": "attn.out_proj",
            "up": "mlp.fc_in",
            "down": "mlp.fc_out",
            "attn_norm": "ln_1",
        },
    ),
}
