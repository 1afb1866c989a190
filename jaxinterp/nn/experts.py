"""Compute a mixture of experts: route each token to a few small MLPs, and sum their outputs.

Only the chosen experts run, so the values here are [prompt, slot, choice, ...]. The sites have an
`expert` axis instead, with 0 for an expert that was not chosen. Such an array is made only in a
layer where that site is tapped.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxinterp.nn.context import Stream
from jaxinterp.nn.grouped import Groups
from jaxinterp.nn.linear import Linear
from jaxinterp.nn.mlp import gated
from jaxinterp.nn.products import wide
from jaxinterp.nn.site import Site, Tap
from jaxinterp.nn.spec import Shapes, Spec, Weights
from jaxinterp.nn.sublayer import FeedForward

ByChoice = Float[Array, "prompt slot choice *size"]
ByExpert = Float[Array, "prompt slot expert *size"]


@dataclass(frozen=True)
class ExpertSettings:
    experts: int
    chosen: int  # for each token
    neurons: int  # of each expert
    renormalizes: bool  # whether the chosen experts' weights are scaled to sum to 1
    shared_neurons: int = 0  # of one more expert, which every token runs

    def shapes(self, spec: Spec) -> Shapes:
        up = (self.experts, spec.width, self.neurons)
        shapes: Shapes = {"router": (spec.width, self.experts), "gate": up, "up": up}
        shapes["down"] = (self.experts, self.neurons, spec.width)
        if self.shared_neurons:
            shapes |= {
                f"shared_{name}": (spec.width, self.shared_neurons) for name in ("gate", "up")
            }
            shapes["shared_down"] = (self.shared_neurons, spec.width)
            shapes["shared_router"] = (spec.width, 1)
        return shapes

    def build(self, spec: Spec, weights: Weights) -> "Experts":
        return Experts(spec, self, weights)


class Routing(NamedTuple):
    """The experts that each token runs."""

    experts: Int[Array, "prompt slot choice"]
    weights: Float[Array, "prompt slot choice"]
    is_used: Bool[Array, "prompt slot choice"]  # false for one that is run only for a gradient
    all_experts: int

    def by_expert(self, values: ByChoice) -> ByExpert:
        """Spread the values over all experts, by a gather, which fuses with what reads it."""
        is_choice = self.experts[..., None] == jnp.arange(self.all_experts)
        prompts, slots, _ = self._index
        is_chosen = jnp.expand_dims(is_choice.any(2), tuple(range(3, values.ndim)))
        return jnp.where(is_chosen, values[prompts, slots, is_choice.argmax(2)], False)

    def through(self, site: Site, values: ByChoice, tap: Tap) -> ByChoice:
        """Pass the neurons through a site. An edit of an expert that is not used does nothing."""
        if not tap.wants(site.name):
            return values
        is_used = self.is_used[..., None]
        edited = site(self.by_expert(jnp.where(is_used, values, 0)), tap)
        return jnp.where(is_used, edited[self._index], values)

    @property
    def _index(self) -> tuple[Array, ...]:
        prompts, slots, _ = jnp.indices(self.experts.shape, sparse=True)
        return prompts, slots, self.experts


class SharedExpert(nnx.Module):
    """An MLP that every token runs, with a sigmoid gate on its output."""

    def __init__(self, width: int, weights: Weights) -> None:
        self.gate, self.up, self.down, self.router = (
            Linear(weights, f"shared_{name}") for name in ("gate", "up", "down", "router")
        )
        self.shared_out = Site.own_token("shared_out", embed=width)

    def __call__(self, x: Stream, tap: Tap, activation: str, by_relevance: bool) -> Stream:
        post = gated(activation, self.gate(x, tap), self.up(x, tap), by_relevance)
        return self.shared_out(jax.nn.sigmoid(self.router(x, tap)) * self.down(post, tap), tap)


class Experts(FeedForward):
    SENDERS = ("mlp_post", "expert_out", "shared_out")
    RECEIVERS = ("router_logits", "expert_out", "shared_out")
    IS_CONTINUOUS = False

    def __init__(self, spec: Spec, settings: ExpertSettings, weights: Weights) -> None:
        experts, neurons = settings.experts, settings.neurons
        self.settings = nnx.static(settings)
        self.router = Linear(weights, "router")
        self.router_logits = Site.own_token("router_logits", expert=experts)
        self.router_weights = Site.sparse("router_weights", expert=experts)
        self.gate, self.up = nnx.Param(weights["gate"]), nnx.Param(weights["up"])
        self.mlp_pre = Site.sparse("mlp_pre", expert=experts, neuron=neurons)
        self.activation = spec.activation
        self.mlp_post = Site.sparse("mlp_post", expert=experts, neuron=neurons)
        self.down = nnx.Param(weights["down"])
        self.expert_out = Site.sparse("expert_out", expert=experts, embed=spec.width)
        self.shared = SharedExpert(spec.width, weights) if settings.shared_neurons else None
        self.by_relevance = False  # a backward pass then follows the relevance rules

    def __call__(self, x: Stream, tap: Tap) -> Stream:
        routing = self._route(x, tap)
        groups = Groups.of(routing.experts.ravel(), self.settings.experts)

        def times(inputs: Array, matrices: nnx.Param) -> ByChoice:
            products = groups.times(inputs.reshape(-1, inputs.shape[-1]), matrices[...])
            return products.reshape(*routing.experts.shape, -1)

        pre = routing.through(self.mlp_pre, times(x, self.gate), tap)
        post = gated(self.activation, pre, times(x, self.up), self.by_relevance)
        outputs = times(routing.through(self.mlp_post, post, tap), self.down)
        outputs = (routing.weights[..., None] * outputs).astype(x.dtype)
        if tap.wants(self.expert_out.name):
            outputs = self.expert_out(routing.by_expert(outputs), tap)
        if self.shared is None:
            return outputs.sum(2)
        return outputs.sum(2) + self.shared(x, tap, self.activation, self.by_relevance)

    def _route(self, x: Stream, tap: Tap) -> Routing:
        """Choose each token's experts, at float32's accuracy or better in every dtype."""
        logits = self.router_logits(self.router(x.astype(wide(x.dtype)), tap), tap)
        best, experts = jax.lax.top_k(logits, self.settings.chosen)
        total = jax.nn.logsumexp(best if self.settings.renormalizes else logits, -1, keepdims=True)
        is_used = jnp.ones(experts.shape, bool)
        routing = Routing(experts, jnp.exp(best - total), is_used, self.settings.experts)
        if not tap.wants(self.router_weights.name):
            return routing
        weights = self.router_weights(routing.by_expert(routing.weights), tap)
        if not tap.edits(self.router_weights.name):
            return routing
        # An edit may give weight to any expert, so in this layer all of them run.
        every = jnp.broadcast_to(jnp.arange(routing.all_experts), weights.shape)
        is_used = routing.by_expert(is_used) | (weights != 0)
        return Routing(every, weights, is_used, routing.all_experts)

    @property
    def summary(self) -> str:
        shared = "" if self.shared is None else ", and a shared one"
        return f"{self.settings.chosen} of {self.settings.experts} experts{shared}"

    def resume_points(self, site: str) -> tuple[str, ...]:
        """To keep a site's value for all experts would cost more than to run the chosen again."""
        return ()

    def held_points(self, sender: str) -> tuple[str, ...]:
        experts = ("router_logits", "mlp_post") if sender == "mlp_post" else ("expert_out",)
        return experts if self.shared is None else (*experts, "shared_out")

    def flops(self, known: Collection[str]) -> int:
        return super().flops(known) + self.settings.chosen * self._expert_flops

    @property
    def unused_flops(self) -> int:
        return (self.settings.experts - self.settings.chosen) * self._expert_flops

    def temporaries(self, tapped: Collection[str]) -> int:
        experts, width, neurons = self.up.shape
        running = experts if "router_weights" in tapped else self.settings.chosen
        sizes = {"mlp_pre": neurons, "mlp_post": neurons, "expert_out": width}
        by_expert = 2 * experts * sum(size for site, size in sizes.items() if site in tapped)
        return 4 * running * (width + neurons) + by_expert + 3 * self.settings.shared_neurons

    @property
    def _expert_flops(self) -> int:
        _, width, neurons = self.up.shape
        return 6 * width * neurons
