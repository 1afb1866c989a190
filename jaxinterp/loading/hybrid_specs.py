"""Make the `Spec` of each family that has delta layers or experts, from its config."""

from dataclasses import replace

from jaxinterp.loading.config import Config
from jaxinterp.loading.specs import divide, gated_spec, layer_types
from jaxinterp.nn.attention import AttentionSettings
from jaxinterp.nn.delta import DeltaSettings
from jaxinterp.nn.experts import ExpertSettings
from jaxinterp.nn.mlp import DenseSettings
from jaxinterp.nn.spec import Spec

LAYER_TYPES = ("linear_attention", "full_attention")


def qwen3_5(c: Config) -> Spec:
    c = c.with_defaults(num_key_value_heads=4)
    period = c.count("full_attention_interval", 4)
    types = layer_types(c, LAYER_TYPES, lambda layer: (layer + 1) % period == 0)
    # transformers never reads this key, and always gates attention.
    if not c.flag("attn_output_gate", True):
        raise c.wrong("attn_output_gate", "true")
    if c.text("output_gate_type", "silu") not in ("silu", "swish"):
        raise c.wrong("output_gate_type", "silu or swish")
    delta = DeltaSettings(
        key_heads=c.count("linear_num_key_heads", 16),
        key_dim=c.count("linear_key_head_dim", 128),
        heads=c.count("linear_num_value_heads", 32),
        head_dim=c.count("linear_value_head_dim", 128),
        taps=c.count("linear_conv_kernel_dim", 4),
    )
    divide(delta.heads, delta.key_heads, "a delta layer's value heads")
    spec = gated_spec(c, eps=1e-6, context=32768, head_dim=256, rotated_share=0.25)
    if spec.biases:
        raise c.wrong("attention_bias", "false in this family")
    attention = replace(_attention(spec), gated=True)
    mixers = tuple(delta if kind == "linear_attention" else attention for kind in types)
    return replace(spec, mixers=mixers, qk_norm="per_head", gains_less_one=True)


def qwen3_5_moe(c: Config) -> Spec:
    experts = _experts(c, 256, 8, c.count("moe_intermediate_size", 512), renormalizes=True)
    experts = replace(experts, shared_neurons=c.count("shared_expert_intermediate_size", 512))
    sizes = {"num_key_value_heads": 2} | c.values | {"intermediate_size": experts.neurons}
    spec = qwen3_5(Config(sizes))
    return replace(spec, mlps=(experts,) * spec.layers)


def qwen3_moe(c: Config) -> Spec:
    c = c.with_defaults(num_key_value_heads=4, intermediate_size=6144, sliding_window=4096)
    slides = c.flag("use_sliding_window", False)
    spec = gated_spec(c, eps=1e-6, context=32768, windows=_in_all_layers(c, slides))
    neurons, renormalizes = c.count("moe_intermediate_size", 768), c.flag("norm_topk_prob", False)
    experts = _experts(c, 128, 8, neurons, renormalizes)
    dense = c.list_of("mlp_only_layers", int, "a list of layers")
    step = c.count("decoder_sparse_step", 1)
    is_dense = [layer in dense or (layer + 1) % step != 0 for layer in range(spec.layers)]
    return replace(
        spec,
        qk_norm="per_head",
        neurons=spec.neurons if any(is_dense) else neurons,
        mlps=tuple(DenseSettings() if each else experts for each in is_dense),
    )


def olmoe(c: Config) -> Spec:
    spec = gated_spec(c, eps=1e-5, context=4096)
    return replace(
        spec,
        qk_norm="all_heads",
        mixers=(replace(_attention(spec), clip=c.limit("clip_qkv")),) * spec.layers,
        mlps=(_experts(c, 64, 8, spec.neurons, c.flag("norm_topk_prob", False)),) * spec.layers,
    )


def mixtral(c: Config) -> Spec:
    c = c.with_defaults(num_key_value_heads=8)
    spec = gated_spec(c, eps=1e-5, context=131072, theta=1e6, windows=_in_all_layers(c, True))
    experts = _experts(c, 8, 2, spec.neurons, renormalizes=True)
    return replace(spec, biases=frozenset(), mlps=(experts,) * spec.layers)


def _experts(
    c: Config, experts: int, chosen: int, neurons: int, renormalizes: bool
) -> ExpertSettings:
    """`experts` and `chosen` are the family's defaults."""
    experts = c.count("num_local_experts", c.count("num_experts", experts))
    if c.count("num_experts", experts) != experts:
        raise c.wrong("num_experts", f"the same as num_local_experts, {experts}")
    if (chosen := c.count("num_experts_per_tok", chosen)) > experts:
        raise c.wrong("num_experts_per_tok", f"at most the number of experts, {experts}")
    return ExpertSettings(experts, chosen, neurons, renormalizes)


def _in_all_layers(c: Config, slides: bool) -> list[int | None]:
    """List each layer's window, in a family that gives all of them the same."""
    window = c.count("sliding_window") if slides and "sliding_window" in c.values else None
    return [window] * c.count("num_hidden_layers")


def _attention(spec: Spec) -> AttentionSettings:
    assert isinstance(spec.mixers[0], AttentionSettings)
    return spec.mixers[0]
