"""The slow path that the engine is tested against: NumPy, float64, one prompt at a time.

It shares no code with the package, and reads only a model's spec and weights.
"""

import functools
import math

import numpy as np
from scipy.special import erf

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
        out = self.attention(layer, read, hook)
        out = hook("attn_out", self.written(w, "attn", out))
        middle = x if spec.parallel else hook("resid_mid", x + out)
        name = "attn_norm" if spec.wiring == "parallel_one_norm" else "mlp_norm"
        read = hook("mlp_in", middle if post_norm else self.norm(w, name, middle))
        pre = hook("mlp_pre", linear(w, "gate" if spec.gated else "up", read))
        post = ACTIVATIONS[spec.activation](pre) * (linear(w, "up", read) if spec.gated else 1)
        down = linear(w, "down", hook("mlp_post", post))
        down = hook("mlp_out", self.written(w, "mlp", down))
        return hook("resid_post", middle + down + (out if spec.parallel else 0))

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
            y = hook(name, y)
            return np.repeat(y, spec.heads // y.shape[1], 1)

        q, k, v = rotate(how.rope, heads("q")), rotate(how.rope, heads("k")), heads("v")
        seen = self.visible(layer, n)
        scores = hook("scores", capped(np.einsum("qhd,khd->qhk", q, k) * how.scale, how.cap) * seen)
        pattern = hook("pattern", softmax(np.where(seen, scores, -np.inf))) * seen
        z = hook("z", np.einsum("qhk,khd->qhd", pattern, v))
        each = np.einsum("qhd,hde->qhe", z, w["o"].reshape(spec.heads, spec.head_dim, -1))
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
