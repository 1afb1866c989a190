"""The model that a dictionary was trained on, and how it differs from the one that we run.

TransformerLens can centre the stream, fold each norm into the matrices that read it, and fold the
values' bias into the output's. None of that changes the predictions, but it changes what a
dictionary reads. We run the weights as published, so the difference goes into the dictionary.
"""

import os
import re
from dataclasses import dataclass, field, replace

import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.nn.dictionary import MLP_NORMALIZED
from jaxinterp.nn.network import Network
from jaxinterp.nn.sharding import to_host
from jaxinterp.nn.spec import Coding, Spec, gain_name

# The points whose mean is 0 once the weights that write to the stream are centred.
CENTRED_POINTS = ("embed", "resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
# A word in a model's name, and what its family's name then begins with.
_FAMILY_WORDS = {
    word: word for word in ("gpt2", "gptj", "llama", "mistral", "mixtral", "qwen", "olmo", "gemma")
}
_FAMILY_WORDS |= {"pythia": "gpt_neox", "neox": "gpt_neox", "smollm": "llama"}
_SIZE = re.compile(r"(?<![^\W_])\d+[mb](?![^\W_])", re.IGNORECASE)  # as in "pythia-160m"


@dataclass(frozen=True)
class Training:
    """What a dictionary's files say of its model. Only the compared fields count in a hash."""

    folded_norms: bool = False
    folded_value_biases: bool = False
    input_scale: float = 1.0  # multiplied the dictionary's input
    model: str = field(default="", compare=False)
    centred: bool | None = field(default=False, compare=False)  # None if the files do not say
    is_folding_known: bool = field(default=True, compare=False)
    # TransformerLens 2 has `hook_normalized` after a LayerNorm's gain, and version 3 before it.
    is_norm_hook_known: bool = field(default=True, compare=False)


def require_same_model(trained_on: str, name: str, spec: Spec) -> None:
    """Refuse a dictionary whose files name another model than `name`, which is `Model.name`."""
    name = re.sub(r"(@[^/]*)?( \(\w+\))*$", "", name)  # a revision, and notes such as "(edited)"
    if not trained_on or not name or _short(trained_on) == _short(name):
        return
    if os.path.isdir(trained_on) and os.path.isdir(name):
        is_other = not os.path.samefile(trained_on, name)
    elif os.path.isdir(os.path.expanduser(name)) and not _SIZE.search(os.path.basename(name)):
        # A folder such as "runs/final" could hold any model of its family.
        families = tuple(
            _FAMILY_WORDS[word] for word in _FAMILY_WORDS if word in _short(trained_on)
        )
        is_other = bool(families) and not spec.family.startswith(families)
    else:
        is_other = True
    if is_other:
        raise InputError(
            f"The dictionary was trained on {trained_on!r}, but this model is {name!r}. Attach it "
            "to that model, or insist with ji.features.load(..., any_model=True)."
        )


def _short(name: str) -> str:
    """One spelling for "gpt2-small" and "openai-community/gpt2"."""
    last = name.rstrip("/").rpartition("/")[2].lower()
    return re.sub(r"^meta-|(?<=gemma-)v|-(small|hf|pt|v0\.1)$|[-_]", "", last)


def settled(coding: Coding, training: Training, spec: Spec) -> Coding:
    """With the centring that this model had. Refuses what the files leave open, if it matters."""
    has_layer_norm = spec.norm == "layer"
    # TransformerLens centres no model with RMSNorm, whatever it is asked.
    can_be_centred = has_layer_norm and coding.reads in CENTRED_POINTS
    if training.centred is None and can_be_centred:
        raise InputError(
            "The dictionary's config does not say whether the stream was centred, which changes "
            f"its features on {spec.family}. Give ji.features.load centre=True if it was trained "
            "on TransformerLens's default model, and centre=False if on the published weights."
        )
    reads_norm_hook = has_layer_norm and coding.reads == MLP_NORMALIZED
    can_be_folded = {coding.reads, coding.writes} & _foldable_points(spec) or reads_norm_hook
    if can_be_folded and not training.is_folding_known:
        raise InputError(
            "The dictionary's config does not say whether norms and value biases were folded, "
            f"which changes its features on {spec.family}. Give ji.features.load folded=True if it "
            "was trained on TransformerLens's default model, and folded=False if not."
        )
    if reads_norm_hook and not training.folded_norms and not training.is_norm_hook_known:
        raise InputError(
            "The dictionary reads ln2.hook_normalized, which comes after a LayerNorm's gain in "
            "TransformerLens 2 and before it since. Give ji.features.load site='mlp_in' for the "
            "first, or site='mlp_normalized'."
        )
    return replace(coding, centre=can_be_centred) if training.centred else coding


def _foldable_points(spec: Spec) -> set[str]:
    normed = set() if spec.wiring == "post_norm" else {"attn_in", "mlp_in"}
    return normed | ({"z"} if "v" in spec.biases or spec.norm == "layer" else set())


def unfolded(
    weights: dict[str, np.ndarray], coding: Coding, training: Training, network: Network
) -> dict[str, np.ndarray]:
    """Weights that give, on this network, the features that `weights` gave in training."""
    in_gain, in_shift = _gain_and_shift(coding.reads, coding.layer, training, network)
    out_gain, out_shift = _gain_and_shift(coding.writes, coding.layer, training, network)
    in_gain = in_gain / training.input_scale
    if not coding.transcodes:
        out_gain = in_gain
    if np.all(in_gain == 1) and np.all(out_gain == 1) and not (in_shift.any() or out_shift.any()):
        return weights
    if coding.normalize != "none" and (np.any(in_gain != 1) or in_shift.any()):
        raise InputError(
            f"The dictionary normalizes each token of a {coding.reads!r} that was folded or scaled "
            "in training, which is not supported. Use a dictionary without that normalization."
        )
    if not np.all(in_gain):
        raise InputError(f"The norm before {coding.reads!r} has a gain of 0. It cannot be undone.")
    changed = {
        "encoder": weights["encoder"] / in_gain[:, None],
        "decoder": weights["decoder"] * out_gain,
        "decoder_bias": weights["decoder_bias"] * out_gain + out_shift,
    }
    if coding.transcodes or not coding.subtracts_bias:  # or else that takes the shift away too
        changed["encoder_bias"] = weights["encoder_bias"] - (in_shift * changed["encoder"].T).sum(1)
    if coding.has_skip:
        changed["skip"] = weights["skip"] / in_gain[:, None] * out_gain
        changed["decoder_bias"] -= (in_shift * changed["skip"].T).sum(1)
    return weights | changed


def _gain_and_shift(
    point: str, layer: int, training: Training, network: Network
) -> tuple[np.ndarray, np.ndarray]:
    """Our value at `point` is the value in training times the gain, plus the shift."""
    spec, block = network.spec, network.blocks[layer]
    gain, shift = np.ones(1, np.float32), np.zeros(1, np.float32)

    def weight(name: str) -> np.ndarray:
        return to_host(network.mesh, block[name]).astype(np.float32) if name in block else shift

    if point not in _foldable_points(spec):
        return gain, shift
    if point == "z" and training.folded_value_biases:
        # Each row of the pattern sums to 1, so `z` lost exactly the values' bias.
        bias = weight("v_bias") + np.zeros(spec.kv_heads * spec.head_dim, np.float32)
        if training.folded_norms and spec.norm == "layer":
            bias += weight("attn_norm_bias") @ weight("v")
        return gain, bias.reshape(spec.kv_heads, -1).repeat(spec.heads // spec.kv_heads, 0).ravel()
    if point != "z" and training.folded_norms:
        is_first = point == "attn_in" or spec.wiring == "parallel_one_norm"
        norm = "attn_norm" if is_first else "mlp_norm"
        return weight(gain_name(spec, norm)) + spec.gains_less_one, weight(f"{norm}_bias")
    return gain, shift
