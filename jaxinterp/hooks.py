"""`run_with_cache` and `run_with_hooks`, with TransformerLens's names and shapes.

These run without jit, so that a hook is plain Python on NumPy arrays. Edits are the fast way.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinterp import sites
from jaxinterp.engine import costs
from jaxinterp.engine.forward import run_eagerly
from jaxinterp.engine.regions import axis_sizes, stages
from jaxinterp.errors import InputError, suggest
from jaxinterp.models.block import wide
from jaxinterp.models.spec import Spec
from jaxinterp.prompts import Batch
from jaxinterp.tokens import Codec

if TYPE_CHECKING:
    from jaxinterp.model import Model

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
    "normalized": "final_norm",
}


@dataclass(frozen=True)
class HookPoint:
    """A hook's second argument."""

    name: str

    def layer(self) -> int:
        layer = sites.parse_site(self.name)[1]
        if layer is None:
            raise InputError(f"{self.name!r} lies outside the layers. Check hook.name first.")
        return layer


class _NotCached(InputError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class Cache(dict[str, np.ndarray]):
    """Activations by hook name. `cache["z", 5]` is short for `cache["blocks.5.attn.hook_z"]`."""

    layers = 0

    def __missing__(self, key: Any) -> np.ndarray:
        short, layer = (*key, None)[:2] if isinstance(key, tuple) else (key, None)
        site = _SHORT.get(short, short)
        if isinstance(layer, int) and layer < 0:
            layer += self.layers
        name = sites.hook_name(site, layer) if site in sites.SITES else key
        if name not in self:
            raise _NotCached(f"The cache holds no {key!r}. {suggest(name, self)}")
        return self[name]

    def __repr__(self) -> str:
        return "Cache" + "".join(f"\n  {name} {value.shape}" for name, value in self.items())


def run_with_cache(
    model: "Model", prompts: Any, names_filter: Names | None = None
) -> tuple[np.ndarray, Cache]:
    """Logits [prompt, position, vocab], and the activations that `names_filter` picks.

    That is a name, a list of names or a test of names. The default leaves out `hook_result` only.
    """
    spec = model.spec
    batch = Codec(spec, model.tokenizer).batch(prompts)
    points = _points(spec, _all_but_results if names_filter is None else names_filter)
    cache = Cache()
    cache.layers = spec.layers

    def keep(value: np.ndarray, hook: HookPoint) -> None:
        cache[hook.name] = value.copy()  # the run goes on with `value`, and may share its memory

    held = sum(
        math.prod(axis_sizes(spec, batch, site)[axis] for axis in sites.features(site))
        for site, _ in points
    )
    return _run(model, batch, {point: [keep] for point in points}, held), cache


def run_with_hooks(
    model: "Model", prompts: Any, fwd_hooks: Iterable[tuple[Names, Callable[..., Any]]] = ()
) -> np.ndarray:
    """Logits [prompt, position, vocab], with each `(names, fn)` called as `fn(value, hook)`.

    `fn` may change `value` in place, return a new array of its shape, or do neither.
    """
    hooks: Hooks = {}
    for pair in fwd_hooks:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not callable(pair[1]):
            raise InputError(
                f"fwd_hooks holds {pair!r:.80}. Give a list of (name, function) pairs."
            )
        for point in _points(model.spec, pair[0]):
            hooks.setdefault(point, []).append(pair[1])
    return _run(model, Codec(model.spec, model.tokenizer).batch(prompts), hooks, 0)


def _run(model: "Model", batch: Batch, hooks: Hooks, held: int) -> np.ndarray:
    """`held` is how many numbers the hooks keep for each token."""
    size = 4 * batch.tokens.size * (held + model.spec.vocab)
    advice = "Give fewer prompts or a names_filter, or use model.record."
    costs.require_room(size, "The logits and activations", advice, on_device=False)
    logits = run_eagerly(model.network, batch, lambda stage: _Tap(model.spec, batch, hooks, stage))
    return np.where(batch.valid[:, :, None], logits, 0)


def _all_but_results(name: str) -> bool:
    return not name.endswith("hook_result")


def _points(spec: Spec, names: Names) -> list[Point]:
    known = {
        sites.hook_name(site, stage): (site, stage)
        for site in sites.SITES
        for stage in stages(spec, site)
        if not (site == "resid_mid" and spec.parallel)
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
class _Tap:
    spec: Spec
    batch: Batch
    hooks: Hooks
    stage: int

    def wants(self, site: str) -> bool:
        return (site, self.stage) in self.hooks

    def __call__(self, site: str, value: jax.Array) -> jax.Array:
        if not self.wants(site):
            return value
        shown = np.array(value, wide(value.dtype))
        shown[~self.batch.valid] = 0
        if sites.has_keys(site):
            shown = shown.swapaxes(1, 2)  # head before query
        if site == "scores":
            shown = np.where(self._visible()[:, None], shown, -np.inf)
        hook = HookPoint(sites.hook_name(site, self.stage))
        for fn in self.hooks[site, self.stage]:
            result = fn(shown, hook=hook) if _takes_keyword(fn) else fn(shown, hook)
            if result is None:
                continue
            if getattr(result, "shape", None) != shown.shape:
                found = getattr(result, "shape", type(result).__name__)
                raise InputError(
                    f"A hook on {hook.name!r} returned {found}. Return an array of shape "
                    f"{shown.shape}, or None."
                )
            shown = np.array(result, shown.dtype)
        return jnp.asarray(shown.swapaxes(1, 2) if sites.has_keys(site) else shown, value.dtype)

    def _visible(self) -> np.ndarray:
        columns = np.arange(self.batch.width)
        distance = columns[:, None] - columns
        window = self.spec.attention[self.stage].window
        near = distance < (self.batch.width if window is None else window)
        return (distance >= 0) & near & self.batch.valid[:, None]


def _takes_keyword(fn: Callable[..., Any]) -> bool:
    # TransformerLens passes `hook=` by name, which `partial(fn, head=3)` relies on.
    try:
        inspect.signature(fn).bind(None, hook=None)
    except (TypeError, ValueError):
        return False
    return True
