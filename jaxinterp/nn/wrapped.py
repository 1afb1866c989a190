"""A user's own Flax module, described so that the engine can run it whole.

Nothing is known of its wiring. It is one function from token ids to logits, which calls its sites
on the way. Its logits stand where a loaded model has the final norm's output, so that every metric
reads them as usual, through an unembedding that only picks columns.
"""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import Var
from jaxtyping import Array, Float, Int

from jaxinterp.errors import InputError
from jaxinterp.nn.ends import Rows, Tokens, UneditedLogits, Unembedding, VocabRange
from jaxinterp.nn.products import wide
from jaxinterp.nn.rank_one import RankOne
from jaxinterp.nn.site import AxisSizes, Site, Visitor, sites_in, visiting_sites
from jaxinterp.nn.spec import Weights

OUTPUT = "wrapped.output"  # the site at which the engine reads the logits


class DeclaredSite(NamedTuple):
    name: str
    layer: int | None
    sizes: AxisSizes

    @classmethod
    def of(cls, site: Site) -> "DeclaredSite":
        return cls(site.name, site.layer, site.sizes)

    def __str__(self) -> str:
        return f"The site {self.name!r}" + ("" if self.layer is None else f" of layer {self.layer}")


@dataclass(frozen=True)
class UserModule:
    """All of a module but its weights, which a `Network` holds."""

    graph: nnx.GraphDef
    sites: tuple[DeclaredSite, ...]
    structure: jax.tree_util.PyTreeDef  # of the weights
    shapes: tuple[jax.ShapeDtypeStruct, ...]
    # Random keys are no weights. Every pass starts from the same ones.
    random_state: nnx.State = field(compare=False)
    is_causal: bool = True  # whether a token's logits depend on no later token
    # A hash of the module's code and of what that reads, so that compiled code is never stale.
    code: str = ""

    @classmethod
    def of(cls, module: nnx.Module) -> tuple["UserModule", Weights]:
        graph, whole = nnx.split(module)
        random_state, state = nnx.split_state(whole, nnx.RngState, ...)[:2]
        leaves, structure = jax.tree.flatten(state)
        sites = tuple(map(DeclaredSite.of, sites_in(module)))
        weights = {f"/{number:06}": jnp.asarray(leaf) for number, leaf in enumerate(leaves)}
        shapes = tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in weights.values())
        return cls(graph, sites, structure, shapes, random_state), weights

    @property
    def dtype(self) -> jnp.dtype:
        """The type of the logits."""
        return self.trace(1).out_avals[0].dtype

    def require_causal(self, what: str) -> None:
        if not self.is_causal:
            raise InputError(
                f"This module lets a token read later ones, so {what} would see the tokens that it "
                "is to predict. Use answers of one token, and record the prompts by themselves."
            )

    def with_weights(self, weights: Weights) -> nnx.Module:
        state = self.structure.unflatten(weights[name] for name in sorted(weights))
        return nnx.merge(self.graph, self.random_state, state, copy=True)

    def logits(
        self, weights: Weights, tokens: Int[Array, "prompt position"], visit: Visitor
    ) -> Float[Array, "prompt position vocab"]:
        """Run the module, and check that it reaches each site once, with the declared shape."""
        visits, trace = Counter[DeclaredSite](), jax.extend.core.get_opaque_trace_state()

        def checked(site: Site, value: Array) -> Array:
            declared = DeclaredSite.of(site)
            visits[declared] += 1
            shape = getattr(value, "shape", f"of a {type(value).__name__}")
            _check_visit(declared, visits[declared], shape, tokens.shape)
            if declared not in self.sites:
                raise InputError(f"{declared} is made while the module runs. Make it in __init__.")
            if jax.extend.core.get_opaque_trace_state() != trace:
                raise InputError(
                    f"{declared} is called inside a JAX transform, such as scan, jit or remat, "
                    "from which its value cannot be read. Call it outside, on all positions."
                )
            return visit(site, value)

        with visiting_sites(checked):
            logits = self.with_weights(weights)(tokens)  # type: ignore[operator]
        if missed := [site for site in self.sites if site not in visits]:
            raise InputError(
                f"{missed[0]} is never reached. Pass a value through it, or remove it."
            )
        if getattr(logits, "shape", ())[:-1] != tokens.shape:
            raise InputError(
                f"For token ids of shape {tokens.shape}, the module gives {logits!r:.80}. Return "
                "one array of logits [prompt, position, vocab]."
            )
        return logits

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def trace(self, length: int) -> jax.extend.core.ClosedJaxpr:
        """Trace the module on two prompts of some length, without running it."""
        weights = {f"/{number:06}": shape for number, shape in enumerate(self.shapes)}
        run = functools.partial(self.logits, visit=lambda site, value: value)
        return jax.make_jaxpr(run)(weights, jax.ShapeDtypeStruct((2, length), jnp.int32))

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def token_bytes(self, length: int) -> int:
        """Estimate what one token takes, from the most that the traced program holds at once."""
        live: set[Var] = set()
        program, most = self.trace(length).jaxpr, 0
        for step in reversed(program.eqns):
            live |= {*step.outvars, *(each for each in step.invars if isinstance(each, Var))}
            held = (each.aval for each in live.difference(program.invars))
            most = max(most, sum(each.size * each.dtype.itemsize for each in held))  # type: ignore[attr-defined]
            live -= set(step.outvars)
        return most // (2 * length) + 1


def _check_visit(site: DeclaredSite, count: int, shape: object, tokens: tuple[int, ...]) -> None:
    if count > 1:
        raise InputError(
            f"{site} is reached twice in one pass. Give each use a site with a layer= of its own. "
            "In a loop over positions, stack the values and pass them through the site once."
        )
    wanted = (*tokens, *(size or tokens[1] for _, size in site.sizes))
    if shape != wanted:
        axes = ", ".join(["prompt", "position", *dict(site.sizes)])
        raise InputError(
            f"{site} is given the shape {shape} for token ids of shape {tokens}, but declares "
            f"[{axes}], which is {wanted}. Give it one array, and declare each axis after prompt "
            "and position, in order."
        )


class PickedLogits(Unembedding):
    """The unembedding of a wrapped module, whose output is the logits already."""

    def __init__(self, vocab: int, weights: Weights) -> None:
        self.cap, self.size = None, vocab

    def _linear(
        self, x: Array | RankOne, tokens: Tokens, less: Rows | None, unedited: UneditedLogits | None
    ) -> Array:
        assert not isinstance(x, RankOne)
        x = x.astype(wide(x.dtype))
        if isinstance(tokens, VocabRange):
            return jax.lax.dynamic_slice_in_dim(x, tokens.first, tokens.size, -1)
        if tokens is None or tokens.ndim == 1:
            return x if tokens is None else x[..., tokens]
        return jnp.take_along_axis(x, tokens[:, None], -1)

    def difference(self, x: Array, pairs: Int[Array, "prompt scored 2"]) -> Array:
        return -jnp.diff(self(x, pairs))

    def typical_row(self) -> None:
        return None

    @property
    def vocab(self) -> int:
        return self.size
