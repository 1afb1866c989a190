"""`run_with_cache` and `run_with_hooks`, with TransformerLens's names and shapes.

These run without jit, so that a hook is plain Python on NumPy arrays. Edits are the fast way.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinterp.engine import costs
from jaxinterp.engine.slots import Slots
from jaxinterp.errors import InputError, suggest
from jaxinterp.interventions import sites
from jaxinterp.interventions.prompts import Batch
from jaxinterp.nn.attention import Attention
from jaxinterp.nn.context import Context, Visibility
from jaxinterp.nn.ends import NORMALIZED
from jaxinterp.nn.network import Network
from jaxinterp.nn.outline import outline
from jaxinterp.nn.products import wide
from jaxinterp.nn.sharding import to_host
from jaxinterp.nn.site import Tap
from jaxinterp.nn.spec import Spec
from jaxinterp.nn.transformer import forward, output_of

Names = str | Sequence[str] | Callable[[str], bool]
Point = tuple[str, int]  # a site and a stage
Hooks = dict[Point, list[Callable[..., Any]]]

# TransformerLens's short names, where they are not ours.
_SHORT = {
    "attn_scores": "scores",
    "attn": "pattern",
    "result": "head_out",
    "pre": "mlp_pre",
    "post": "mlp_post",
}
# The site `final_norm` includes the gain and bias. TransformerLens also has a hook before them.
_HOOKS = sites.HOOKS | {NORMALIZED: "ln_final.hook_normalized"}
# In a model that norms queries and keys, TransformerLens's `hook_q` comes before that norm.
_HOOKS |= {f"{site}_normed": f"{_HOOKS[site]}_normed" for site in ("q", "k")}
_LEFT_OUT_BY_DEFAULT = ("hook_result", "hook_in", "hook_expert_out")


@dataclass(frozen=True)
class HookPoint:
    """A hook's second argument."""

    name: str

    def layer(self) -> int:
        if not self.name.startswith("blocks."):
            raise InputError(f"{self.name!r} lies outside the layers. Check hook.name first.")
        return int(self.name.split(".")[1])


class _NotCached(InputError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Cache(dict[str, np.ndarray]):
    """Activations by hook name. `cache["z", 5]` is short for `cache["blocks.5.attn.hook_z"]`."""

    layers = 0

    def __missing__(self, key: Any) -> np.ndarray:
        short, layer = (*key, None)[:2] if isinstance(key, tuple) else (key, None)
        site = _SHORT.get(str(short), str(short))
        if isinstance(layer, int) and layer < 0:
            layer += self.layers
        name = _HOOKS[site].format(layer) if site in _HOOKS else key
        if name not in self:
            raise _NotCached(f"The cache holds no {key!r}. {suggest(name, self)}")
        return self[name]

    def __repr__(self) -> str:
        return "Cache" + "".join(f"\n  {name} {value.shape}" for name, value in self.items())


def run_with_cache(
    network: Network, batch: Batch, names_filter: Names | None = None
) -> tuple[np.ndarray, Cache]:
    """Logits [prompt, position, vocab], and the activations that `names_filter` picks.

    That is a name, a list of names or a test of names. The default leaves out `hook_result`,
    `hook_in` and `hook_expert_out`.
    """
    spec = network.spec
    points = _points(spec, _by_default if names_filter is None else names_filter)
    cache = Cache()
    cache.layers = spec.layers

    def keep(value: np.ndarray, hook: HookPoint) -> None:
        cache[hook.name] = value.copy()  # the run goes on with `value`, and may share its memory

    held = sum(outline(spec).entries(site, batch.width) for site, _ in points if site != NORMALIZED)
    hooks: Hooks = {point: [keep] for point in points}
    return _run(network, batch, hooks, held, may_edit=False), cache


def run_with_hooks(
    network: Network, batch: Batch, fwd_hooks: Iterable[tuple[Names, Callable[..., Any]]] = ()
) -> np.ndarray:
    """Logits [prompt, position, vocab], with each `(names, fn)` called as `fn(value, hook)`.

    `fn` may change `value` in place, return a new array of its shape, or do neither.
    """
    outline(network.spec).require_parts("run_with_hooks")
    hooks: Hooks = {}
    for pair in fwd_hooks:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not callable(pair[1]):
            raise InputError(
                f"fwd_hooks holds {pair!r:.80}. Give a list of (name, function) pairs."
            )
        for point in _points(network.spec, pair[0]):
            hooks.setdefault(point, []).append(pair[1])
    return _run(network, batch, hooks, 0, may_edit=True)


def refuse(arguments: Mapping[str, Any]) -> None:
    """Name the call to use in place of an argument that only TransformerLens takes."""
    for name in arguments:
        if name == "bwd_hooks":
            raise InputError(
                "There are no backward hooks. Use ji.attribute for change x gradient, or jax.grad "
                "of model.run with an edit such as ji.add(where, zeros) for a site's gradient."
            )
        raise TypeError(f"run_with_hooks() got an unexpected keyword argument {name!r}")


def _run(network: Network, batch: Batch, hooks: Hooks, held: int, *, may_edit: bool) -> np.ndarray:
    """`held` is how many numbers the hooks keep for each token."""
    size = 4 * batch.tokens.size * (held + network.spec.vocab)
    advice = "Give fewer prompts or a names_filter, or use model.record."
    costs.require_room(size, "The logits and activations", advice, on_device=False)
    # On several hosts, only NumPy arrays can be mixed with the weights outside jit.
    view = jax.device_get(Slots.of([0], batch.columns, range(0)).view(batch))
    transformer = network.unpack()

    def context_of(stage: int) -> Context:
        return Context(view, _Hooking(network, view, hooks, stage, may_edit))

    hidden = output_of(forward(transformer.stages, jnp.asarray(batch.tokens), context_of))
    logits = to_host(network.mesh, transformer.unembedding(hidden))
    return np.where(batch.valid[:, :, None], logits, 0)


def _hook_name(spec: Spec, site: str, stage: int) -> str:
    return _HOOKS[f"{site}_normed" if _is_normed(spec, site, stage) else site].format(stage)


def _is_normed(spec: Spec, site: str, stage: int) -> bool:
    unnormed = outline(spec).sites.get(f"{site}_unnormed")
    return unnormed is not None and stage in unnormed.stages


def _by_default(name: str) -> bool:
    return not name.endswith(_LEFT_OUT_BY_DEFAULT)


def _points(spec: Spec, names: Names) -> list[Point]:
    outline(spec).require_parts("run_with_cache")
    stages = {name: site.stages for name, site in outline(spec).sites.items()}
    stages[NORMALIZED] = [spec.layers]
    known = {
        _hook_name(spec, site, stage): (site, stage)
        for site in (*sites.SITES, NORMALIZED)
        for stage in stages.get(site, ())
    }
    if callable(names):
        chosen = list(filter(names, known))
    else:
        chosen = list(names) if isinstance(names, list | tuple | set) else [str(names)]
    for name in chosen:
        if name not in known:
            raise InputError(
                f"This {spec.family} model of {spec.layers} layers has no hook {name!r}. "
                + suggest(name, known)
            )
    if not chosen:
        raise InputError(f"{names!r} matches no hook. Names look like 'blocks.0.attn.hook_z'.")
    return [known[name] for name in dict.fromkeys(chosen)]


@dataclass(frozen=True)
class _Hooking(Tap):
    network: Network
    view: Visibility
    hooks: Hooks
    stage: int
    may_edit: bool  # if so, a hook on the router's weights makes every expert run

    def wants(self, point: str) -> bool:
        return (point, self.stage) in self.hooks

    def edits(self, point: str) -> bool:
        return self.may_edit and self.wants(point)

    def __call__(self, site: str, value: Any) -> Any:
        if not self.wants(site):
            return value
        spec, has_keys = self.network.spec, site in ("scores", "pattern")
        shown = np.array(to_host(self.network.mesh, value), wide(value.dtype))
        padding = np.asarray(self.view.slots.position) < 0
        shown[padding] = 0
        # TransformerLens shows normed queries and keys in the layout in which the model norms them.
        is_normed = _is_normed(spec, site, self.stage)
        mixer = outline(spec).blocks[self.stage].mixer if is_normed else None
        is_flat = isinstance(mixer, Attention) and mixer.q.norm_spans_heads
        is_head_first = has_keys or (is_normed and not is_flat)
        if is_head_first:
            shown = shown.swapaxes(1, 2)
        elif is_flat:
            shown = shown.reshape(*shown.shape[:2], -1)
        if site == "scores":
            window = getattr(spec.mixers[self.stage], "window", None)
            seen = self.view.slots.sees(self.view.keys, window)
            seen = np.asarray(seen) & ~padding[:, None]
            shown = np.where(seen[:, None], shown, np.finfo(shown.dtype).min)
        hook = HookPoint(_hook_name(spec, site, self.stage))
        for fn in self.hooks[site, self.stage]:
            result = fn(shown, hook=hook) if _takes_keyword(fn) else fn(shown, hook)
            if result is None:
                continue
            if getattr(result, "shape", None) != shown.shape:
                returned = getattr(result, "shape", type(result).__name__)
                raise InputError(
                    f"A hook on {hook.name!r} returned {returned}. Return an array of shape "
                    f"{shown.shape}, or None."
                )
            shown = np.array(result, shown.dtype)
        restored = shown.swapaxes(1, 2) if is_head_first else shown.reshape(value.shape)
        return jnp.asarray(restored, value.dtype)


def _takes_keyword(fn: Callable[..., Any]) -> bool:
    # TransformerLens passes `hook=` by name, which `partial(fn, head=3)` relies on.
    try:
        inspect.signature(fn).bind(None, hook=None)
    except (TypeError, ValueError):
        return False
    return True
