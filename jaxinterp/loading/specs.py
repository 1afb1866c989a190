"""From each family's config to a `Spec`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxinterp.errors import InputError
from jaxinterp.loading.config import Config
from jaxinterp.loading.rope import make_rope
from jaxinterp.nn.attention import AttentionSettings
from jaxinterp.nn.spec import Spec

ATTENTION = frozenset({"q", "k", "v", "o"})
ACTIVATIONS: dict[str, Any] = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"], "gelu_tanh"),
    "relu": "relu",
}
ROTATED = "partial_rotary_factor"
LAYER_KINDS = ("full_attention", "sliding_attention")
# In GPT-2 and GPT-J, transformers lets each of these keys override the family's own spelling.
GPT_ALIASES = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
}
# Gemma's multimodal configs leave out every key that has its default, even sizes.
GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "tie_word_embeddings": True,
}


def llama(c: Config) -> Spec:
    spec = gated_spec(c, eps=1e-6, context=2048)
    if c.flag("mlp_bias", False):
        spec = replace(spec, biases=spec.biases | {"gate", "up", "down"})
    return spec


def qwen2(c: Config) -> Spec:
    spec = gated_spec(c, eps=1e-6, context=32768, windows=_qwen_windows(c))
    return replace(spec, biases=frozenset({"q", "k", "v"}))


def qwen3(c: Config) -> Spec:
    spec = gated_spec(c, eps=1e-6, context=32768, windows=_qwen_windows(c), head_dim=128)
    return replace(spec, qk_norm="per_head")


def olmo2(c: Config) -> Spec:
    return replace(gated_spec(c, eps=1e-5, context=2048), wiring="post_norm", qk_norm="all_heads")


def olmo3(c: Config) -> Spec:
    windows = sliding_windows(c, lambda layer: layer % 4 != 3)
    tables = Config(c.table("rope_parameters"))
    if any(windows) and "rope_theta" not in tables.table("sliding_attention"):
        _require_as_read(c, "rope_theta", 5e5, "rope_parameters of each kind of layer")
    spec = gated_spec(c, eps=1e-5, context=2048, windows=windows, theta=5e5, scale_windows=False)
    return replace(spec, wiring="post_norm", qk_norm="all_heads")


def mistral(c: Config) -> Spec:
    c = c.with_defaults(num_key_value_heads=8)
    spec = gated_spec(c, eps=1e-6, context=131072, windows=sliding_windows(c, lambda layer: True))
    return replace(spec, biases=frozenset())


def gemma2(c: Config) -> Spec:
    c = c.with_defaults(
        **GEMMA_DEFAULTS,
        vocab_size=256000,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    windows = sliding_windows(c, lambda layer: layer % 2 == 0)
    return _as_gemma(c, gated_spec(c, eps=1e-6, context=8192, windows=windows))


def gemma3(c: Config) -> Spec:
    c = c.with_defaults(**GEMMA_DEFAULTS, vocab_size=262208)
    if "sliding_window" in c.nulls:
        raise c.wrong("sliding_window", "a whole number")
    if c.table("rope_parameters").keys() - set(LAYER_KINDS):
        raise c.wrong("rope_parameters", f"keyed by {' and '.join(LAYER_KINDS)}")
    period = c.count("sliding_window_pattern", 6)
    spec = gated_spec(
        c,
        eps=1e-6,
        context=131072,
        theta=1e6,
        windows=sliding_windows(c, lambda layer: (layer + 1) % period != 0),
        window_theta=c.positive("rope_local_base_freq", 1e4),
        scale_windows=False,
    )
    return replace(_as_gemma(c, spec), qk_norm="per_head")


def _as_gemma(c: Config, spec: Spec) -> Spec:
    """What Gemma 2 and Gemma 3 change in a Llama."""
    scale = c.positive("query_pre_attn_scalar") ** -0.5
    score_cap = c.limit("attn_logit_softcapping")
    layers = (mixer for mixer in spec.mixers if isinstance(mixer, AttentionSettings))
    return replace(
        spec,
        mixers=tuple(replace(layer, scale=scale, cap=score_cap) for layer in layers),
        activation=_activation(c, "hidden_activation", "gelu_pytorch_tanh"),
        wiring="sandwich",
        gains_less_one=True,
        embed_scale=spec.width**0.5,
        logit_cap=c.limit("final_logit_softcapping"),
    )


def gpt_neox(c: Config) -> Spec:
    width, heads = c.count("hidden_size"), c.count("num_attention_heads")
    head_dim, context = divide(width, heads, "the width"), c.count("max_position_embeddings", 2048)
    _require_as_read(c, "head_dim", head_dim, "hidden_size and num_attention_heads")
    defaults = {
        "rope_theta": c.positive("rotary_emb_base", 1e4),
        "partial_rotary_factor": c.number("rotary_pct", 0.25),
    }
    settings = _one_rope_table(c, defaults)
    for key in defaults:
        _require_as_read(c, key, settings[key], "rope_parameters")
    rotated = int(head_dim * min(Config(settings).positive("partial_rotary_factor"), 1))
    attention = AttentionSettings(head_dim**-0.5, make_rope(settings, rotated, context))
    return Spec(
        family="gpt_neox",
        vocab=c.count("vocab_size"),
        context=context,
        width=width,
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        neurons=c.count("intermediate_size"),
        mixers=(attention,) * c.count("num_hidden_layers"),
        activation=_activation(c, "hidden_act", "gelu"),
        gated=False,
        norm="layer",
        norm_eps=c.number("layer_norm_eps", 1e-5),
        wiring="parallel" if c.flag("use_parallel_residual", True) else "sequential",
        biases=(ATTENTION if c.flag("attention_bias", True) else frozenset()) | {"up", "down"},
        tied=c.flag("tie_word_embeddings", False),
    )


def gpt2(c: Config) -> Spec:
    spec = _gpt(c, context=1024, tied=True)
    scale = spec.head_dim**-0.5 if c.flag("scale_attn_weights", True) else 1.0
    by_layer = c.flag("scale_attn_by_inverse_layer_idx", False)
    attention = tuple(
        AttentionSettings(scale / (i + 1) if by_layer else scale) for i in range(spec.layers)
    )
    return replace(spec, mixers=attention, biases=spec.biases | ATTENTION, learned_positions=True)


def gptj(c: Config) -> Spec:
    spec = _gpt(c, context=2048, tied=False)
    if (rotated := c.count("rotary_dim", 64)) > spec.head_dim:
        raise c.wrong("rotary_dim", f"at most the head size, {spec.head_dim}")
    rope = replace(make_rope({"rope_theta": 1e4}, rotated, spec.context), interleaved=True)
    return replace(
        spec,
        mixers=(AttentionSettings(spec.head_dim**-0.5, rope),) * spec.layers,
        wiring="parallel_one_norm",
        biases=spec.biases | {"unembed"},
    )


def _gpt(c: Config, *, context: int, tied: bool) -> Spec:
    """What GPT-2 and GPT-J share."""
    overrides = {key: c.count(alias) for alias, key in GPT_ALIASES.items() if alias in c.values}
    c = Config(c.values | overrides)
    width, heads = c.count("n_embd"), c.count("n_head")
    return Spec(
        family=c.text("model_type"),
        vocab=c.count("vocab_size"),
        context=c.count("n_positions", context),
        width=width,
        heads=heads,
        kv_heads=heads,
        head_dim=divide(width, heads, "the width"),
        neurons=c.count("n_inner", 4 * width),
        mixers=(AttentionSettings(1.0),) * c.count("n_layer"),
        activation=_activation(c, "activation_function", "gelu_new"),
        gated=False,
        norm="layer",
        norm_eps=c.number("layer_norm_epsilon", 1e-5),
        biases=frozenset({"up", "down"}),
        tied=c.flag("tie_word_embeddings", tied),
    )


def gated_spec(
    c: Config,
    *,
    eps: float,
    context: int,
    theta: float = 1e4,
    head_dim: int | None = None,
    windows: list[int | None] | None = None,
    window_theta: float | None = None,
    scale_windows: bool = True,
    rotated_share: float | None = None,
) -> Spec:
    """What Llama and its relatives share. The arguments are a family's defaults.

    Without a `rotated_share`, the family rotates all of each head and ignores any other share.
    """
    width, heads = c.count("hidden_size"), c.count("num_attention_heads")
    kv_heads = c.count("num_key_value_heads", heads)
    divide(heads, kv_heads, "the query heads")
    head_dim = c.count("head_dim", head_dim or width // heads)
    context = c.count("max_position_embeddings", context)
    if windows is None:
        windows = [None] * c.count("num_hidden_layers")
        if c.flag("use_sliding_window", True) and c.count("sliding_window", context) < context:
            raise c.wrong("sliding_window", "null in a family without sliding attention")

    is_by_kind = c.table("rope_parameters").keys() & LAYER_KINDS

    def attention(window: int | None) -> AttentionSettings:
        sliding = window is not None
        base = window_theta if sliding and window_theta else c.positive("rope_theta", theta)
        if scale_windows and (c.table("rope_scaling") or not is_by_kind):
            share = 1 if rotated_share is None else c.positive(ROTATED, rotated_share)
            settings = _one_rope_table(c, {"rope_theta": base, ROTATED: share})
        else:
            settings = _rope_table_by_kind(c, base, sliding=sliding)
        for part in (c, Config(settings)):
            share = part.number(ROTATED, 1)
            if share > 1 or (rotated_share is None and share < 1):
                raise part.wrong(ROTATED, "at most 1" if rotated_share else "1 in this family")
        rotated = int(head_dim * Config(settings).number(ROTATED, 1))
        return AttentionSettings(head_dim**-0.5, make_rope(settings, rotated, context), window)

    return Spec(
        family=c.text("model_type"),
        vocab=c.count("vocab_size"),
        context=context,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        neurons=c.count("intermediate_size"),
        mixers=tuple(map(attention, windows)),
        activation=_activation(c, "hidden_act", "silu"),
        norm_eps=c.number("rms_norm_eps", eps),
        biases=ATTENTION if c.flag("attention_bias", False) else frozenset(),
        tied=c.flag("tie_word_embeddings", False),
    )


def _one_rope_table(c: Config, defaults: dict[str, Any]) -> dict[str, Any]:
    """The rope_parameters of a family whose layers all share them, from either spelling."""
    newer, older = (Config(c.table(key)).values for key in ("rope_parameters", "rope_scaling"))
    settings = defaults | (older or newer)
    if settings.keys() & LAYER_KINDS:
        raise c.wrong("rope_parameters", "one table for all layers in this family")
    for key in sorted(newer.keys() - older.keys() - {"rope_type", "type"}):
        if newer[key] != settings.get(key):
            raise InputError(
                f"{c.label} has {key} = {newer[key]!r} in rope_parameters, which transformers "
                "drops because there is a rope_scaling too. Merge both into rope_parameters."
            )
    if (key := "original_max_position_embeddings") in c.values:
        settings[key] = c.count(key)
    return settings


def _rope_table_by_kind(c: Config, theta: float, *, sliding: bool) -> dict[str, Any]:
    """The rope_parameters of the full or the sliding layers, where only the first are scaled."""
    newer, older = Config(c.table("rope_parameters")), Config(c.table("rope_scaling")).values
    if by_kind := bool(newer.values.keys() & LAYER_KINDS):
        newer = Config(newer.table(LAYER_KINDS[sliding]))
    settings = {"rope_theta": theta, **newer.values}
    if sliding:
        # OLMo 3 was trained with only its full layers scaled, however the config is spelt.
        return settings if by_kind else settings | {"rope_type": "default"}
    if older and newer.values and "rope_type" not in older:
        raise c.wrong("rope_scaling", "merged into rope_parameters, since the config has both")
    return settings | older


def _require_as_read(c: Config, key: str, value: float, place: str) -> None:
    """Refuse a key that transformers passes over, unless it has the value that is used anyway."""
    if c.values.get(key, value) != value:
        raise InputError(
            f"{c.label} has {key} = {c.values[key]!r}, but in this family transformers uses "
            f"{value} instead. Remove the key, and give what you mean in {place}."
        )


def _qwen_windows(c: Config) -> list[int | None]:
    # Qwen's configs name a window even when it is not in use.
    if c.flag("use_sliding_window", False):
        first = c.count("max_window_layers", 28, least=0)
        return sliding_windows(c, lambda layer: layer >= first)
    windows = sliding_windows(c, lambda layer: False)
    if any(windows):
        raise c.wrong("use_sliding_window", "true, since layer_types has sliding layers")
    return windows


def sliding_windows(c: Config, slides_by_default: Callable[[int], bool]) -> list[int | None]:
    window = None if "sliding_window" in c.nulls else c.count("sliding_window", 4096)
    types = layer_types(c, LAYER_KINDS, slides_by_default)
    return [window if kind == "sliding_attention" else None for kind in types]


def layer_types(c: Config, kinds: tuple[str, str], is_second: Callable[[int], bool]) -> list[str]:
    """List which of two `kinds` each layer is. `is_second` decides where the config does not."""
    layers = c.count("num_hidden_layers")
    types = c.values.get("layer_types", [kinds[is_second(layer)] for layer in range(layers)])
    if not isinstance(types, list) or len(types) != layers:
        raise c.wrong("layer_types", f"a list of {layers}, each {' or '.join(kinds)}")
    for layer, kind in enumerate(types):
        if kind not in kinds:
            raise InputError(
                f"Layer {layer} has the type {kind!r} in layer_types, which is not supported. Use "
                f"a model whose layers are {' or '.join(kinds)}."
            )
    return types


def _activation(c: Config, key: str, default: str) -> Any:
    if (name := c.text(key, default)) not in ACTIVATIONS:
        raise c.wrong(key, f"one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def divide(total: int, heads: int, what: str) -> int:
    if total % heads:
        raise InputError(f"In the model's config, {heads} heads do not divide {what}, {total}.")
    return total // heads
