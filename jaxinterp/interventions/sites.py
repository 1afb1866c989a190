"""The named points of a forward pass, and their axes."""

import re
from collections.abc import Collection
from typing import Literal, get_args

from jaxinterp.errors import InputError, suggest

# site: (its axes after prompt and position, its TransformerLens name), in order of computation
_SITES = {
    "embed": (("embed",), "hook_embed"),
    "resid_pre": (("embed",), "hook_resid_pre"),
    "attn_in": (("embed",), "attn.hook_in"),
    "q_unnormed": (("head", "head_dim"), "attn.hook_q"),
    "q": (("head", "head_dim"), "attn.hook_q"),
    "k_unnormed": (("head", "head_dim"), "attn.hook_k"),
    "k": (("head", "head_dim"), "attn.hook_k"),
    "v": (("head", "head_dim"), "attn.hook_v"),
    "scores": (("head", "key_position"), "attn.hook_attn_scores"),
    "pattern": (("head", "key_position"), "attn.hook_pattern"),
    "z": (("head", "head_dim"), "attn.hook_z"),
    "head_out": (("head", "embed"), "attn.hook_result"),
    "attn_out": (("embed",), "hook_attn_out"),
    "resid_mid": (("embed",), "hook_resid_mid"),
    "mlp_in": (("embed",), "mlp.hook_in"),
    "mlp_pre": (("neuron",), "mlp.hook_pre"),
    "mlp_post": (("neuron",), "mlp.hook_post"),
    "mlp_out": (("embed",), "hook_mlp_out"),
    "resid_post": (("embed",), "hook_resid_post"),
    "final_norm": (("embed",), "ln_final.hook_out"),
}
SITES = tuple(_SITES)
OUTSIDE_LAYERS = ("embed", "final_norm")
TokenAxis = Literal["position", "key_position"]
UnitAxis = Literal["head", "neuron", "feature"]  # those that a selection can index within a token
SweptAxis = Literal["layer", TokenAxis, UnitAxis]
TOKEN_AXES: tuple[str, ...] = get_args(TokenAxis)
UNIT_AXES: tuple[str, ...] = get_args(UnitAxis)
FEATURES = "features"  # a dictionary's site, unless it is attached under another name
# The names that dictionaries have been given. It only lets `at` refuse a misspelt site at once,
# before there is a model. Which sites a model has is for its modules to say.
_dictionary_names = {FEATURES}
# Why a model may lack a site. Each follows the name of its family.
WHY_ABSENT = {
    "resid_mid": "runs attention and the MLP in parallel, so it has no 'resid_mid'. "
    "Use 'resid_pre' or 'resid_post'.",
    "q_unnormed": "does not norm its queries, so it has no 'q_unnormed'. Use 'q'.",
    "k_unnormed": "does not norm its keys, so it has no 'k_unnormed'. Use 'k'.",
}


def features(site: str) -> tuple[str, ...]:
    """A site's axes within a token. Any that is not in the table is a dictionary's."""
    return _SITES[site][0] if site in _SITES else ("feature",)


def declare_dictionary(name: object) -> None:
    """Let `at` take a name that is not the model's own."""
    if not isinstance(name, str) or not re.fullmatch(r"[^\W_][\w.-]{0,79}", name):
        raise InputError(
            f"A dictionary cannot be named {name!r:.80}. Use letters, digits and '_', as in "
            "'transcoder'."
        )
    if name in _SITES or name.startswith(("blocks.", "hook_", "ln_final.")):
        raise InputError(f"{name!r} is a name of the model's own sites. Choose another.")
    _dictionary_names.add(name)


def in_order(names: Collection[str]) -> tuple[str, ...]:
    """The model's own sites in order of computation, and then the dictionaries'."""
    return (*(site for site in SITES if site in names), *sorted(set(names) - set(SITES)))


def axes(site: str) -> tuple[str, ...]:
    layer = () if site in OUTSIDE_LAYERS else ("layer",)
    return (*layer, "prompt", "position", *features(site))


def has_keys(site: str) -> bool:
    return "key_position" in features(site)


def require_axis(site: str, axis: str) -> None:
    if axis not in axes(site):
        raise InputError(
            f"The site {site!r} has no {axis!r} axis. Its axes are {', '.join(axes(site))}."
        )


def hook_name(site: str, layer: int | None) -> str:
    """The TransformerLens spelling of a site."""
    name = _SITES[site][1]
    return name if site in OUTSIDE_LAYERS else f"blocks.{layer}.{name}"


def parse_site(name: str) -> tuple[str, int | None]:
    """A site, and the layer too if the name is a TransformerLens one that holds it."""
    if not isinstance(name, str):
        raise InputError(f"A site is a name such as 'z', not {name!r}.")
    if name in _SITES or name in _dictionary_names:
        return name, None
    match = re.match(r"blocks\.(\d{1,9})\.", name)
    layer = int(match[1]) if match else None
    spellings = {hook_name(site, 0 if layer is None else layer): site for site in SITES}
    if name in spellings:
        return spellings[name], layer
    known = spellings if "hook" in name or match else (*SITES, *sorted(_dictionary_names))
    raise InputError(f"There is no site {name!r}. {suggest(name, known)}")
