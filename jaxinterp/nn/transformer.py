"""The whole model, from tokens to logits, and the one loop over its stages."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxinterp.nn.block import Block, block_settings
from jaxinterp.nn.context import Context, Visibility
from jaxinterp.nn.ends import Embedding, FinalNorm, Unembedding
from jaxinterp.nn.linear import parameter
from jaxinterp.nn.site import Tap
from jaxinterp.nn.spec import Spec, Weights

Stage = Callable[[Array, Context], Array]


def forward(
    stages: Mapping[int, Stage], x: Array, context_of: Callable[[int], Context]
) -> Iterator[tuple[int, Array, Context]]:
    """Run some stages in turn. Yields each one's number, output and context.

    Every forward pass is this loop. The engine gives it compiled stages, and a context for each
    that says what to edit and record.
    """
    for number, stage in stages.items():
        context = context_of(number)
        x = stage(x, context)
        yield number, x, context


def output_of(steps: Iterator[tuple[int, Array, Context]]) -> Array:
    """The last stage's output, with no earlier one kept."""
    return deque(steps, maxlen=1)[0][1]


class Transformer(nnx.Module):
    def __init__(self, spec: Spec, mixed: bool, outer: Weights, blocks: Sequence[Weights]) -> None:
        self.embedding = Embedding(spec, mixed, outer)
        self.blocks = nnx.List(
            [Block(*block_settings(spec, i), weights) for i, weights in enumerate(blocks)]
        )
        self.final = FinalNorm(spec, outer)
        # A tied model holds its one table in the embedding alone, so that it stays tied.
        self.output_table = parameter(outer, "unembed")
        self.output_bias = parameter(outer, "unembed_bias")
        self.logit_cap = spec.logit_cap

    def __call__(
        self, tokens: Int[Array, "prompt position"], *, last_only: bool = False
    ) -> Float[Array, "prompt position vocab"]:
        view = Visibility.causal(*tokens.shape)

        def context_of(stage: int) -> Context:
            narrows = last_only and stage == len(self.blocks) - 1
            return Context(view, Tap(), keep=jnp.array([tokens.shape[1] - 1]) if narrows else None)

        return self.unembedding(output_of(forward(self.stages, tokens, context_of)))

    @property
    def stages(self) -> dict[int, Stage]:
        """The embedding is stage -1, each block has its layer's number, and the norm is last."""
        return dict(enumerate([self.embedding, *self.blocks, self.final], start=-1))

    @property
    def unembedding(self) -> Unembedding:
        table = self.embedding.table if self.output_table is None else self.output_table
        bias = {} if self.output_bias is None else {"unembed_bias": self.output_bias.get_value()}
        return Unembedding(self.logit_cap, {"unembed": table.get_value(), **bias})
