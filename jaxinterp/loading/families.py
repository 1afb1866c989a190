"""The supported families. Each is a config translator and a table of weight names."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from jaxinterp.errors import InputError
from jaxinterp.loading import specs
from jaxinterp.loading.config import Config
from jaxinterp.nn.spec import Spec

# Keys by which relatives of these families change the arithmetic, when set to anything true.
UNSUPPORTED = {
    "quantization_config": "quantized weights",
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
VISION = re.compile(r"(vision_tower|multi_modal_projector)\..*")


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

    @property
    def embedding_keys(self) -> tuple[str, str]:
        """The keys of the embedding and the unembedding."""
        return f"{self.outer['embed']}.weight", f"{self.outer['unembed']}.weight"

    def key(self, name: str) -> str:
        """One spelling for a tensor's name, however a file spells it."""
        key = TEXT_MODEL.sub("", name).removeprefix(self.prefix)
        return self.embedding_keys[1] if key == "lm_head.weight" else key


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the text model alone, which differs only for a multimodal Gemma 3."""
    if config.get("model_type") != "gemma3":
        return dict(config)
    whole = Config(config)
    text = whole.table("text_config")
    if text.get(key := "final_logit_softcapping"):
        raise Config(text).wrong(key, "null: transformers ignores it in a multimodal model")
    shared = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings", *UNSUPPORTED)
    return {
        **text,
        **{key: whole.values[key] for key in shared if key in whole.values},
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
    }


def make_spec(config: Mapping[str, Any]) -> Spec:
    """The spec that a Hugging Face config describes."""
    c = Config(text_config(config))
    name = c.text("model_type")
    for key, feature in UNSUPPORTED.items():
        if c.values.get(key) and not (name in FAMILIES and key in FAMILIES[name].handles):
            raise InputError(
                f"The model has {feature} ({key} in its config), which is not supported in {name}. "
                f"Use a dense, unquantized model of a family out of {', '.join(FAMILIES)}."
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

FAMILIES = {
    "llama": _LLAMA,
    "qwen2": replace(_LLAMA, translate=specs.qwen2),
    "qwen3": replace(_LLAMA, translate=specs.qwen3),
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
