"""The slow path that the engine is tested against: NumPy, float64, one prompt at a time.

It shares no code with the package, and reads only a model's spec and weights.
"""

import functools
import math

import numpy as np
from scipy.special import erf, expit

ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def softmax(x):
    return np.exp(log_softmax(x))


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


class Plain:
    def __init__(self, model):
        network = model.network
        self.spec = network.spec
        self.remembered = functools.lru_cache(64)(lambda tokens: self.cache(list(tokens)))
        self.outer, *self.blocks = (
            {name: np.asarray(value, np.float64) for name, value in weights.items()}
            for weights in (network.outer, *network.blocks)
        )

    def logits(self, tokens, hook=lambda site, layer, value: value):
        """`hook` sees each site as [position, ...], with layer None outside the blocks."""
        x = hook("embed", None, self.outer["embed"][tokens] * self.spec.embed_scale)
        if self.spec.learned_positions:
            x = x + self.outer["positions"][: len(tokens)]
        for layer in range(self.spec.layers):
            x = self.block(layer, x, lambda site, value, layer=layer: hook(site, layer, value))
        return self.unembed(hook("final_norm", None, self.norm(self.outer, "final_norm", x)))

    def unembed(self, x):
        table = self.outer["embed" if self.spec.tied else "unembed"]
        return capped(x @ table.T + self.outer.get("unembed_bias", 0), self.spec.logit_cap)

    def cache(self, tokens):
        found = {}
        self.logits(tokens, lambda site, layer, value: found.setdefault((site, layer), value))
        return found

    def visible(self, layer, count):
        """[query, 1, key]: where attention may look."""
        distance = np.arange(count)[:, None, None] - np.arange(count)
        return (distance >= 0) & (distance < (self.spec.mixers[layer].window or count))

    def norm(self, w, name, x):
        if self.spec.norm == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + self.spec.norm_eps)
        gain = 1 + w[name + "_less_one"] if self.spec.gains_less_one else w[name]
        return x * gain + w.get(name + "_bias", 0)

    def written(self, w, sublayer, out):
        """What "attn" or "mlp" adds to the stream."""
        suffix = {"post_norm": "_norm", "sandwich": "_out_norm"}.get(self.spec.wiring)
        return out if suffix is None else self.norm(w, sublayer + suffix, out)

    def block(self, layer, x, hook):
        spec, w, post_norm = self.spec, self.blocks[layer], self.spec.wiring == "post_norm"
        hook = self.with_dictionaries(layer, hook)
        x = hook("resid_pre", x)
        read = hook("attn_in", x if post_norm else self.norm(w, "attn_norm", x))
        is_delta = hasattr(spec.mixers[layer], "taps")
        out = (self.delta if is_delta else self.attention)(layer, read, hook)
        out = hook("attn_out", self.written(w, "attn", out))
        middle = x if spec.parallel else hook("resid_mid", x + out)
        name = "attn_norm" if spec.wiring == "parallel_one_norm" else "mlp_norm"
        read = hook("mlp_in", middle if post_norm else self.norm(w, name, middle))
        down = (self.experts if "router" in w else self.mlp)(layer, read, hook)
        down = hook("mlp_out", self.written(w, "mlp", down))
        return hook("resid_post", middle + down + (out if spec.parallel else 0))

    def mlp(self, layer, x, hook):
        spec, w = self.spec, self.blocks[layer]
        pre = hook("mlp_pre", linear(w, "gate" if spec.gated else "up", x))
        post = ACTIVATIONS[spec.activation](pre) * (linear(w, "up", x) if spec.gated else 1)
        return linear(w, "down", hook("mlp_post", post))

    def experts(self, layer, x, hook):
        """Every expert runs on every token, and those that were not chosen are then zeroed."""
        w, how, act = self.blocks[layer], self.spec.mlps[layer], ACTIVATIONS[self.spec.activation]
        logits = hook("router_logits", x @ w["router"])
        chosen = np.argsort(np.argsort(-logits, kind="stable")) < how.chosen
        weights = softmax(np.where(chosen | (not how.renormalizes), logits, -np.inf)) * chosen
        weights = hook("router_weights", weights)
        used = (chosen | (weights != 0))[..., None]
        pre = hook("mlp_pre", np.einsum("se,xen->sxn", x, w["gate"]) * used)
        post = hook("mlp_post", act(pre) * np.einsum("se,xen->sxn", x, w["up"]) * used)
        each = weights[..., None] * np.einsum("sxn,xne->sxe", post, w["down"])
        out = hook("expert_out", each).sum(1)
        if not how.shared_neurons:
            return out
        shared = (act(x @ w["shared_gate"]) * (x @ w["shared_up"])) @ w["shared_down"]
        return out + hook("shared_out", expit(x @ w["shared_router"]) * shared)

    def delta(self, layer, x, hook):
        """The recurrence itself, one token at a time."""
        w, how, n, silu = self.blocks[layer], self.spec.mixers[layer], len(x), ACTIVATIONS["silu"]
        channels = np.pad(np.hstack([x @ w[name] for name in "qkv"]), ((how.taps - 1, 0), (0, 0)))
        channels = silu(sum(channels[i : i + n] * w["convolution"][i] for i in range(how.taps)))
        q, k, v = np.split(channels, np.array([1, 2]) * how.key_heads * how.key_dim, 1)

        def normed(name, y):
            y = y.reshape(n, how.key_heads, -1)
            y = hook(name, y / np.sqrt((y**2).sum(-1, keepdims=True) + 1e-6))
            return np.repeat(y, how.heads // how.key_heads, 1)

        q, k, v = normed("q", q), normed("k", k), hook("v", v.reshape(n, how.heads, -1))
        rate = np.exp(w["log_decay_rate"]) * np.logaddexp(0, linear(w, "decay", x))
        decay = hook("decay", np.exp(-rate))
        strength = hook("write_strength", expit(x @ w["write_strength"]))
        state, z = np.zeros((how.heads, how.key_dim, how.head_dim)), np.zeros(v.shape)
        for t in range(n):
            state = decay[t, :, None, None] * state
            written = strength[t, :, None] * (v[t] - np.einsum("hk,hkd->hd", k[t], state))
            state = state + k[t, :, :, None] * written[:, None]
            z[t] = np.einsum("hk,hkd->hd", q[t], state) / how.key_dim**0.5
        z = z / np.sqrt((z**2).mean(-1, keepdims=True) + self.spec.norm_eps) * w["z_norm"]
        return summed_heads(w, z * silu(x @ w["z_gate"]).reshape(z.shape), hook)

    def with_dictionaries(self, layer, hook):
        """`hook`, with each dictionary's change in features added to the site that it writes."""
        own, waiting = [each for each in self.spec.dictionaries if each.layer == layer], {}

        def change(coding, x):
            features, scale = encoded(coding, self.blocks[layer], x.reshape(len(x), -1))
            edited = hook(coding.name, features)
            return scale * (edited - features) @ self.blocks[layer][f"{coding.name}/decoder"]

        def hooked(site, x):
            x = hook(site, x + sum(y.reshape(x.shape) for y in waiting.get(site, ())))
            for coding in own:
                if coding.reads == coding.writes == site:
                    x = x + change(coding, x).reshape(x.shape)
            for coding in own:
                if coding.reads == site != coding.writes:
                    waiting.setdefault(coding.writes, []).append(change(coding, x))
            return x

        return hooked

    def attention(self, layer, x, hook):
        spec, w, how, n = self.spec, self.blocks[layer], self.spec.mixers[layer], len(x)

        def heads(name):
            y = linear(w, name, x).reshape(n, -1, spec.head_dim)
            if name != "v" and spec.qk_norm != "none":
                y = hook(name + "_unnormed", y)
                normed = y.reshape(n, -1) if spec.qk_norm == "all_heads" else y
                y = self.norm(w, name + "_norm", normed).reshape(y.shape)
            y = hook(name, y if how.clip is None else y.clip(-how.clip, how.clip))
            return np.repeat(y, spec.heads // y.shape[1], 1)

        q, k, v = rotate(how.rope, heads("q")), rotate(how.rope, heads("k")), heads("v")
        seen = self.visible(layer, n)
        scores = hook("scores", capped(np.einsum("qhd,khd->qhk", q, k) * how.scale, how.cap) * seen)
        pattern = hook("pattern", softmax(np.where(seen, scores, -np.inf))) * seen
        z = np.einsum("qhk,khd->qhd", pattern, v)
        return summed_heads(
            w, z * expit(x @ w["z_gate"]).reshape(z.shape) if how.gated else z, hook
        )


def summed_heads(w, z, hook):
    each = np.einsum("qhd,hde->qhe", hook("z", z), w["o"].reshape(*z.shape[1:], -1))
    return hook("head_out", each).sum(1) + w.get("o_bias", 0)


def encoded(coding, block, x):
    """A dictionary's features, and each token's factor on its decoder."""
    w, scale = {name.removeprefix(f"{coding.name}/"): block[name] for name in block}, 1
    if coding.centre or coding.normalize == "layer_norm":
        x = x - x.mean(-1, keepdims=True)
    if coding.normalize == "rms":
        scale = np.sqrt((x**2).mean(-1, keepdims=True))
        scale = np.where(scale == 0, 1, scale)
        x = x / scale
    if coding.normalize == "layer_norm":
        scale = x.std(-1, ddof=1, keepdims=True)
        x = x / (scale + 1e-5)
    if coding.subtracts_bias:
        x = x - w["decoder_bias"]
    features = np.maximum(x @ w["encoder"] + w["encoder_bias"], 0)
    features = features * (features > w.get("threshold", 0))
    if coding.k is not None:
        features = features * (features >= np.sort(features)[:, [-coding.k]])
    return features, scale if coding.reads == coding.writes else 1


def capped(x, cap):
    return x if cap is None else cap * np.tanh(x / cap)


def linear(w, name, x):
    return x @ w[name] + w.get(name + "_bias", 0)


def rotate(rope, x):
    if rope is None:
        return x
    half = len(rope.frequencies)
    real = np.arange(half) * (2 if rope.interleaved else 1)
    imaginary = real + (1 if rope.interleaved else half)
    turn = rope.gain * np.exp(1j * np.arange(len(x))[:, None, None] * np.array(rope.frequencies))
    turned, x = (x[..., real] + 1j * x[..., imaginary]) * turn, x.copy()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x
