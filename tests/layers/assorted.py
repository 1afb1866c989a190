"""A model whose layers differ: attention with a dense MLP, two experts, and a short convolution.

The new sublayers are defined here, outside the package, by what `nn/sublayer.py` asks of them.
`AssortedPlain` is the same model as a plain NumPy loop.
"""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import tiny
from flax import nnx
from plain import ACTIVATIONS, Plain, softmax

import jaxinterp as ji
from jaxinterp.nn.block import block_shapes
from jaxinterp.nn.linear import Linear
from jaxinterp.nn.mlp import DenseSettings
from jaxinterp.nn.sublayer import FeedForward, Mixer

EXPERTS, NEURONS = 2, 10  # the dense layers have 48 neurons
HEADS, HEAD_DIM, TAPS = 6, 3, 3  # attention has 4 heads of 8


@dataclass(frozen=True)
class ExpertSettings:
    def shapes(self, spec):
        up, down = (spec.width, EXPERTS * NEURONS), (EXPERTS, NEURONS, spec.width)
        return {"router": (spec.width, EXPERTS), "experts_up": up, "experts_down": down}

    def build(self, spec, weights):
        return Experts(spec, weights)


class Experts(FeedForward):
    SENDERS, RECEIVERS = ("expert_out",), ("mlp_post",)

    def __init__(self, spec, weights):
        self.router = Linear(weights, "router", reads="mlp_in")
        self.shares = ji.Site.own_token("shares", expert=EXPERTS)
        self.up = Linear(weights, "experts_up", reads="mlp_in")
        self.post = ji.Site.own_token("mlp_post", expert=EXPERTS, neuron=NEURONS)
        self.down = nnx.Param(weights["experts_down"])
        self.out = ji.Site.own_token("expert_out", expert=EXPERTS, embed=spec.width)

    def __call__(self, x, tap):
        shares = self.shares(jax.nn.softmax(self.router(x, tap)), tap)
        post = self.post(jax.nn.silu(self.up(x, tap)).reshape(*x.shape[:2], EXPERTS, -1), tap)
        each = jnp.einsum("bsxn,xne->bsxe", post, self.down[...], precision="highest")
        return self.out(shares[..., None] * each, tap).sum(2)


@dataclass(frozen=True)
class ConvolutionSettings:
    def shapes(self, spec):
        inner = HEADS * HEAD_DIM
        return {"conv_in": (spec.width, inner), "taps": (TAPS, inner), "o": (inner, spec.width)}

    def build(self, spec, weights):
        return Convolution(weights)


class Convolution(Mixer):
    SENDERS, RECEIVERS = ("z",), ("signal",)
    past_entries = HEADS * HEAD_DIM

    def __init__(self, weights):
        self.project = Linear(weights, "conv_in", reads="attn_in")
        self.signal = ji.Site.before_mixer("signal", channel=HEADS * HEAD_DIM)
        self.taps = nnx.Param(weights["taps"])
        self.z = ji.Site.own_token("z", head=HEADS, head_dim=HEAD_DIM)
        self.o = Linear(weights, "o", reads="z")

    def past_of(self, x, context):
        return self.signal(self.project(x, context.tap), context.tap)[:, None]

    def __call__(self, x, own_past, context):
        slots, keys = context.view
        signal = own_past if context.past is None else jnp.concatenate([context.past, own_past], 2)
        back = slots.position[:, :, None] - keys.position[:, None]
        picks = slots.sees(keys, None)[..., None] & (back[..., None] == jnp.arange(TAPS))
        z = jnp.einsum("bskt,bkc,tc->bsc", picks, signal[:, 0], self.taps[...], precision="highest")
        z = self.z(z.reshape(*x.shape[:2], HEADS, HEAD_DIM), context.tap)
        return self.o(z.reshape(*x.shape[:2], -1), context.tap)


@functools.cache
def model():
    """Layer 0 is Llama's. Layer 1 has the convolution, and layer 2 the experts."""
    network, rng = tiny.load("llama").network, np.random.default_rng(0)
    first, _, last = network.spec.mixers
    mixers = first, ConvolutionSettings(), last
    mlps = DenseSettings(), DenseSettings(), ExpertSettings()
    spec = replace(network.spec, family="assorted", mixers=mixers, mlps=mlps)

    def weight(old, shape):
        is_kept = old is not None and old.shape == shape
        return old if is_kept else jnp.asarray(rng.normal(0, 0.3, shape), jnp.float32)

    blocks = tuple(
        {name: weight(old.get(name), shape) for name, shape in block_shapes(spec, layer).items()}
        for layer, old in enumerate(network.blocks)
    )
    return ji.Model(replace(network, spec=spec, blocks=blocks))


class AssortedPlain(Plain):
    def block(self, layer, x, hook):
        if layer < 2:
            return super().block(layer, x, hook)
        w, x = self.blocks[layer], hook("resid_pre", x)
        read = hook("attn_in", self.norm(w, "attn_norm", x))
        x = hook("resid_mid", x + hook("attn_out", self.attention(layer, read, hook)))
        read = hook("mlp_in", self.norm(w, "mlp_norm", x))
        shares = hook("shares", softmax(read @ w["router"]))
        post = ACTIVATIONS["silu"](read @ w["experts_up"]).reshape(len(x), EXPERTS, NEURONS)
        each = np.einsum("sxn,xne->sxe", hook("mlp_post", post), w["experts_down"])
        out = hook("expert_out", shares[..., None] * each).sum(1)
        return hook("resid_post", x + hook("mlp_out", out))

    def attention(self, layer, x, hook):
        if layer != 1:
            return super().attention(layer, x, hook)
        w = self.blocks[layer]
        signal = np.pad(hook("signal", x @ w["conv_in"]), ((TAPS, 0), (0, 0)))
        z = sum(signal[TAPS - back :][: len(x)] * w["taps"][back] for back in range(TAPS))
        return hook("z", z.reshape(len(x), HEADS, HEAD_DIM)).reshape(len(x), -1) @ w["o"]
