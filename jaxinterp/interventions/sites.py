"""Catch a mistyped site or axis before any model runs, by the names of the built-in ones.

Which sites a model has, and their axes, is for its modules to declare (`nn/site.py`).
"""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxinterp.errors import InputError, suggest

# Each built-in site's hook name, as in TransformerLens where it has one, in order of computation.
HOOKS = {
    "embed": "hook_embed",
    "resid_pre": "blocks.{}.hook_resid_pre",
    "attn_in": "blocks.{}.attn.hook_in",
    "q_unnormed": "blocks.{}.attn.hook_q",
    "q": "blocks.{}.attn.hook_q",
    "k_unnormed": "blocks.{}.attn.hook_k",
    "k": "blocks.{}.attn.hook_k",
    "v": "blocks.{}.attn.hook_v",
    "decay": "blocks.{}.attn.hook_decay",
    "write_strength": "blocks.{}.attn.hook_write_strength",
    "scores": "blocks.{}.attn.hook_attn_scores",
    "pattern": "blocks.{}.attn.hook_pattern",
    "z": "blocks.{}.attn.hook_z",
    "head_out": "blocks.{}.attn.hook_result",
    "attn_out": "blocks.{}.hook_attn_out",
    "resid_mid": "blocks.{}.hook_resid_mid",
    "mlp_in": "blocks.{}.mlp.hook_in",
    "router_logits": "blocks.{}.mlp.hook_router_logits",
    "router_weights": "blocks.{}.mlp.hook_router_weights",
    "mlp_pre": "blocks.{}.mlp.hook_pre",
    "mlp_post": "blocks.{}.mlp.hook_post",
    "expert_out": "blocks.{}.mlp.hook_expert_out",
    "shared_out": "blocks.{}.mlp.hook_shared_out",
    "mlp_out": "blocks.{}.hook_mlp_out",
    "resid_post": "blocks.{}.hook_resid_post",
    "final_norm": "ln_final.hook_out",
}
SITES = tuple(HOOKS)
FEATURES = "features"  # a dictionary's site, unless it is attached under another name
TOKEN_AXES = ("position", "key_position")
AXES = ("layer", *TOKEN_AXES, "head", "neuron", "feature", "expert", "embed", "head_dim")
# Why a model may lack a site. Each follows the name of its family.
WHY_ABSENT = {
    "resid_mid": "runs attention and the MLP in parallel, so it has no 'resid_mid'. "
    "Use 'resid_pre' or 'resid_post'.",
    "q_unnormed": "does not norm its queries, so it has no 'q_unnormed'. Use 'q'.",
    "k_unnormed": "does not norm its keys, so it has no 'k_unnormed'. Use 'k'.",
    **{
        site: f"has no delta layers, so it has no {site!r}." for site in ("decay", "write_strength")
    },
    **{
        site: f"has no experts, so it has no {site!r}. Use 'mlp_post' or 'mlp_out'."
        for site in ("router_logits", "router_weights", "expert_out")
    },
    "shared_out": "has no shared expert, so it has no 'shared_out'.",
}


def parse_site(name: str) -> tuple[str, int | None]:
    """Give the site that a name stands for, and the layer too if a TransformerLens name has one."""
    if not isinstance(name, str):
        raise InputError(f"A site is a name such as 'z', not {name!r}.")
    if not _is_hook_name(name):
        if meant := _near_miss(name, (*SITES, FEATURES)):
            raise InputError(f"There is no site {name!r}. Did you mean {meant!r}?")
        return name, None
    match = re.match(r"blocks\.(\d{1,9})\.", name)
    layer = int(match[1]) if match else None
    spellings = {hook_name(site, layer or 0): site for site in SITES}
    if name not in spellings:
        raise InputError(f"There is no site {name!r}. {suggest(name, spellings)}")
    return spellings[name], layer


def check_axis(axis: str) -> None:
    if meant := _near_miss(axis, (*AXES, "mask")):
        raise InputError(f"There is no axis {axis!r}. Did you mean {meant!r}?")


def check_declared(name: object, layer: object, sizes: Mapping[str, object]) -> None:
    """Refuse a site that `ji.at` could not select."""
    if not isinstance(name, str) or not re.fullmatch(r"[^\W_][\w.-]{0,79}", name):
        raise InputError(
            f"A site or dictionary cannot be named {name!r:.80}. Use letters, digits and '_'."
        )
    if _is_hook_name(name) or _near_miss(name, (*SITES, FEATURES)):
        raise InputError(f"{name!r} is too like a name of the built-in sites. Choose another.")
    if layer is not None and not is_whole(layer, 0):
        raise InputError(f"The site {name!r} has layer={layer!r:.80}. Give a number from 0 up.")
    for axis, size in sizes.items():
        if axis in ("prompt", "position", "mask", "site") or _near_miss(axis, AXES):
            raise InputError(f"The site {name!r} cannot declare an axis {axis!r}. Rename it.")
        is_keys = axis == "key_position"
        if (size is not None or axis != list(sizes)[-1]) if is_keys else not is_whole(size, 1):
            raise InputError(
                f"The site {name!r} has {axis}={size!r:.80}. Give each axis its size, and "
                "key_position=None last if there are keys."
            )


def in_order(names: Collection[str]) -> tuple[str, ...]:
    """Sort the built-in sites in order of computation, and any others after them by name."""
    return (*(site for site in SITES if site in names), *sorted(set(names) - set(SITES)))


def hook_name(site: str, layer: int | None) -> str:
    """The TransformerLens spelling of a built-in site."""
    return HOOKS[site].format(layer)


def _is_hook_name(name: str) -> bool:
    return name.startswith(("blocks.", "hook_", "ln_final.")) or ".hook_" in name


def is_whole(value: Any, least: int) -> bool:
    """Whether a value is a Python or NumPy integer, and `least` or more. A bool is none."""
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return is_integer and bool(value >= least)


def _near_miss(name: str, known: Collection[str]) -> str | None:
    """The known name that another is a slip of the finger away from. Numbering one is no slip."""
    if name in known or name.rstrip("0123456789_") in known:
        return None
    similar = [other for other in known if abs(len(other) - len(name)) <= 1]
    return next(iter(difflib.get_close_matches(name.lower(), similar, n=1, cutoff=0.85)), None)
