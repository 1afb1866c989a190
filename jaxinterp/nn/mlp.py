"""The MLP of a block, gated or plain."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import jax
from jaxtyping import Array, Float, Int

from jaxinterp.nn.context import AnyArray, Stream
from jaxinterp.nn.linear import Linear
from jaxinterp.nn.relevance import Activation, half_to_each, through_origin
from jaxinterp.nn.site import Site, Tap
from jaxinterp.nn.spec import Shapes, Spec, Weights, with_biases
from jaxinterp.nn.sublayer import FeedForward

Neurons = Float[Array, "*batch neuron"]

ACTIVATIONS: dict[str, Activation] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


def activated(activation: str, pre: Neurons, by_relevance: bool) -> Neurons:
    function = ACTIVATIONS[activation]
    return through_origin(function, pre) if by_relevance else function(pre)


def gated(activation: str, pre: Neurons, up: Neurons, by_relevance: bool) -> Neurons:
    post = activated(activation, pre, by_relevance) * up
    return half_to_each(post) if by_relevance else post


@dataclass(frozen=True)
class DenseSettings:
    """An MLP that every token runs whole. The spec has its size and its activation function."""

    def shapes(self, spec: Spec) -> Shapes:
        matrices: Shapes = {"up": (spec.width, spec.neurons), "down": (spec.neurons, spec.width)}
        return with_biases(spec, matrices | ({"gate": matrices["up"]} if spec.gated else {}))

    def build(self, spec: Spec, weights: Weights) -> "MLP":
        return MLP(spec, weights)


class MLP(FeedForward):
    SENDERS = RECEIVERS = ("mlp_post",)

    def __init__(self, spec: Spec, weights: Weights) -> None:
        self.gate = Linear(weights, "gate", reads="mlp_in") if spec.gated else None
        self.up = Linear(weights, "up", reads="mlp_in")
        self.mlp_pre = Site.own_token("mlp_pre", neuron=spec.neurons)
        self.activation = spec.activation
        self.mlp_post = Site.own_token("mlp_post", neuron=spec.neurons)
        self.down = Linear(weights, "down", reads="mlp_post")
        self.by_relevance = False  # a backward pass then follows the relevance rules

    def __call__(self, x: Stream, tap: Tap) -> Stream:
        if self.gate is None:
            post = activated(self.activation, self.mlp_pre(self.up(x, tap), tap), self.by_relevance)
        else:
            pre = self.mlp_pre(self.gate(x, tap), tap)
            post = gated(self.activation, pre, self.up(x, tap), self.by_relevance)
        # Unless they are edited, the neurons vanish only where the input does, and it is narrower.
        is_edited = tap.wants(self.mlp_pre.name) or tap.wants(self.mlp_post.name)
        vanishes = None if is_edited else self.up.vanishes(x, tap)
        return self.down(self.mlp_post(post, tap), tap, vanishes)

    @property
    def summary(self) -> str:
        return self.activation if self.gate is None else f"gated {self.activation}"

    def resume_points(self, site: str) -> tuple[str, ...]:
        return (site,)

    def flops(self, known: Collection[str]) -> int:
        if "mlp_post" in known:
            return 0 if self.down.point in known else self.down.flops
        return super().flops(known) - (self.up.flops if "mlp_pre" in known else 0)

    def temporaries(self, tapped: Collection[str]) -> int:
        return 3 * self.up.kernel.shape[1]

    def vectors(self, neurons: Int[AnyArray, " *chosen"]) -> Float[Array, "*chosen embed"]:
        """What each neuron writes, per unit of `mlp_post`."""
        return self.down.kernel[...][neurons]
