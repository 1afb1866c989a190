"""Define `Dictionary`, which users hold, and attach one to a network as a new site."""

from __future__ import annotations

import math
import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxinterp.errors import InputError, suggest
from jaxinterp.interventions import sites
from jaxinterp.nn.dictionary import ATTN_UNNORMED, MLP_NORMALIZED, MLP_UNNORMED, POINTS
from jaxinterp.nn.dictionary_saving import save_dictionary
from jaxinterp.nn.network import Network
from jaxinterp.nn.norm import NoNorm
from jaxinterp.nn.outline import outline
from jaxinterp.nn.provenance import Training, require_same_model, settled, unfolded
from jaxinterp.nn.sharding import weight_sharding
from jaxinterp.nn.spec import Coding, Spec

# The site that has the size of each point that is none, and is that point where there is no norm.
NEAREST_SITE = {ATTN_UNNORMED: "attn_out", MLP_UNNORMED: "mlp_out", MLP_NORMALIZED: "mlp_in"}
_NORMALIZATIONS = ("none", "rms", "layer_norm")


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Dictionary:
    """A sparse autoencoder or a transcoder, which `ji.Model.attach` adds to a model as a site.

    The features of an activation `x` are `relu(x @ encoder + encoder_bias)`, and the reconstruction
    is `features @ decoder + decoder_bias`. Call this class to make a dictionary from arrays, or
    `ji.features.load` to read one from files.

    Args:
        encoder: The encoder matrix, of shape [embed, feature].
        decoder: The decoder matrix, of shape [feature, embed]. A cross-layer transcoder's is
            [feature, layer, embed], for its own layer and each later one.
        site: The site that the dictionary reads, such as "resid_post". The notes list all of them.
        layer: The layer of that site. It may be left out if `site` is a TransformerLens name that
            includes the layer.
        encoder_bias: One number for each feature. The default is 0.
        decoder_bias: The vector that is added to the reconstruction. The default is 0.
        writes: For a transcoder, the later site of the same layer that it predicts.
        k: Keep only the `k` largest features of each token (TopK).
        grouped: Divide the features into `k` equal consecutive groups, and keep the largest feature
            of each group.
        threshold: Set a feature to 0 unless it is above this value (JumpReLU). Give one number, or
            one for each feature.
        skip: The matrix of a skip connection, which adds `x @ skip` to the reconstruction.
        subtract_bias: Subtract `decoder_bias` from the input before encoding it.
        normalize: How to normalize each token's input, before `decoder_bias` is subtracted. "rms"
            divides it by its root mean square, and "layer_norm" standardizes it. An autoencoder
            undoes the normalization on its output.
        centre: Subtract each token's mean from the input, before all other steps.
        training: What `ji.features.load` read about the model that the dictionary was trained on.
            Leave it out when you give arrays.

    Attributes:
        site: The name of the site that the dictionary reads.
        layer: The layer of that site.

    Example:
        >>> model = ji.load("embedded")
        >>> decoder = np.concatenate([np.eye(96), -np.eye(96)])  # each axis, with both signs
        >>> sae = ji.features.Dictionary(decoder.T, decoder, site="resid_post", layer=2)
        >>> sae
        Dictionary(192 features at resid_post of layer 2)
        >>> last = ji.at("features", layer=2, position=-1)
        >>> features = model.attach(sae).record(["12+34=", "50+27="], last, labelled=True)
        >>> (features > 0).sum("feature").values.tolist()  # one sign of each axis is active
        [96, 96]

    Notes:
        Where a dictionary can be attached:

        - It may read `resid_pre`, `attn_in`, `z`, `attn_out`, `resid_mid`, `mlp_in`, `mlp_pre`,
          `mlp_post`, `mlp_out` or `resid_post`. At `z` it reads all heads as one vector.
        - Four more places exist for dictionaries only. `attn_unnormed` and `mlp_unnormed` are a
          sublayer's output before the norm that Gemma and OLMo put after it. `mlp_normalized` is
          the MLP's input before the gain of its norm (`ln2.hook_normalized`), which a transcoder
          may read. `embed` is `resid_pre` of layer 0, in a model that adds no position embedding.
        - A delta layer takes a dictionary as any other layer does, and `z` there is all value
          heads.
        - In a layer with experts, `mlp_pre` and `mlp_post` are refused, because each expert has
          separate neurons. Use `mlp_in`, `mlp_out`, or a transcoder between the two.
        - `ji.Model.attach` refuses a dictionary whose width is not the site's, or whose layer the
          model lacks.

        What an edit of features does:

        - The reconstruction never replaces the activation, so the reconstruction error is kept. The
          edit adds the change in the features, times the decoder, to the site that the dictionary
          writes.
        - Where dictionaries and other edits meet at one site, they act in a fixed order, however
          you order the edits. First transcoders add their change. Then the edits of the site itself
          apply. Then autoencoders read the site and add their change, in the order in which they
          were attached. Last, the site is recorded and transcoders read it.
        - The features of a cross-layer transcoder can be recorded, and drawn and ablated by
          `ji.circuits.graph`. Edits and gradients there, and `ji.features.quality`, are refused.
        - Features cannot be senders or receivers in path patching, or nodes in edge attribution.
        - Rounding can switch a feature that is at the edge of its threshold or of the top k. This
          can happen between batch shapes, and is most likely in `bfloat16`.

        Several dictionaries on one model:

        - Dictionaries of the same site and size may share a name, with one in each layer. The
          `layer` axis of that site then holds those layers.
        - Any other dictionary needs a separate name. After
          `model.attach(transcoder, name="transcoder")`, `ji.at` accepts the site "transcoder".
          `ji.features.quality` and `ji.lens.features` take that name as `site=`, and
          `ji.circuits.Circuit` takes it in a key such as `("transcoder", 2)`.
        - `ji.Model.with_weight` and `ji.Model.randomized` keep a model's dictionaries, and
          `ji.Model.save` leaves them out.
        - A store records the weights and settings of the dictionaries, so it refuses to resume with
          another dictionary.

        What a dictionary costs:

        - It computes nothing unless its site is recorded or edited.
        - It is held in float32 whatever the model's `dtype`, and every device of a mesh holds a
          whole copy.
        - Each cell of a sweep over `feature` adds one row of the decoder. The cell is computed only
          for the chunks of prompts in which the edit changes that feature, and every other entry is
          exactly the baseline. So zeroing costs as many cells as there are active features.
          `make bench ARGS="--only features"` times such a sweep beside a sweep of neurons.
        - A dry run cannot know which features are active, so it counts all of them.
    """

    coding: Coding
    weights: dict[str, np.ndarray]  # as in `Coding.shapes`, and on the host until it is attached
    training: Training = field(default_factory=Training)

    def __init__(
        self,
        encoder: Float[ArrayLike, "embed feature"],
        decoder: Float[ArrayLike, "feature embed"],
        *,
        site: str,
        layer: int | None = None,
        encoder_bias: Float[ArrayLike, " feature"] | None = None,
        decoder_bias: Float[ArrayLike, " embed"] | None = None,
        writes: str | None = None,
        k: int | None = None,
        grouped: bool = False,
        threshold: Float[ArrayLike, " feature"] | float | None = None,
        skip: Float[ArrayLike, "embed embed"] | None = None,
        subtract_bias: bool = False,
        normalize: Literal["none", "rms", "layer_norm"] = "none",
        centre: bool = False,
        training: Training | None = None,
    ) -> None:
        reads, writes, layer = _place(site, writes, layer)
        given = {"encoder": encoder, "encoder_bias": encoder_bias, "threshold": threshold}
        given |= {"decoder": decoder, "decoder_bias": decoder_bias, "skip": skip}
        arrays = {name: _array(name, value) for name, value in given.items() if value is not None}
        decoders = arrays.get("decoder", np.zeros(()))
        later_layers = decoders.shape[1] - 1 if decoders.ndim == 3 and decoders.size else None
        if later_layers is not None:
            arrays |= {"decoder": decoders[:, 0], "later_decoder": decoders[:, 1:]}
        shapes = [np.shape(arrays.get(name, ())) for name in ("encoder", "decoder")]
        if any(len(shape) != 2 or 0 in shape for shape in shapes) or shapes[0][1] != shapes[1][0]:
            raise InputError(
                f"The encoder has the shape {shapes[0]} and the decoder {shapes[1]}. Give them as "
                "[embed, feature] and [feature, embed]."
            )
        coding = Coding(
            sites.FEATURES,
            layer,
            reads,
            writes,
            inputs=shapes[0][0],
            size=shapes[0][1],
            outputs=shapes[1][1],
            k=_count(k, shapes[0][1], grouped),
            grouped=bool(grouped),
            has_threshold=threshold is not None,
            has_skip=skip is not None,
            subtracts_bias=bool(subtract_bias),
            normalize=normalize,
            centre=bool(centre),
            later_layers=later_layers or 0,
        )
        _check_options(coding)
        weights = {}
        for name, shape in coding.shapes.items():
            array = arrays.get(name, np.zeros((), np.float32))
            if array.shape not in (shape, ()) or (name == "skip" and not array.shape):
                raise InputError(f"The {name} has the shape {array.shape}, but needs {shape}.")
            weights[name] = np.array(np.broadcast_to(array, shape), order="C")
        object.__setattr__(self, "coding", coding)
        object.__setattr__(self, "weights", weights)
        object.__setattr__(self, "training", training or Training())

    @property
    def site(self) -> str:
        """The name of the site that the dictionary reads."""
        return self.coding.reads

    @property
    def layer(self) -> int:
        """The layer of the site that the dictionary reads."""
        return self.coding.layer

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the dictionary to a folder in the format of SAELens 6.

        Args:
            folder: A folder that is new, is empty, or holds an unchanged earlier save and nothing
                else.

        Raises:
            InputError: If the folder holds other files, or the format cannot express a setting of
                the dictionary.

        Example:
            >>> model = ji.load("embedded")
            >>> decoder = np.concatenate([np.eye(96), -np.eye(96)])  # each axis, with both signs
            >>> sae = ji.features.Dictionary(decoder.T, decoder, site="resid_post", layer=2)
            >>> sae.save("my-sae")
            >>> ji.features.load("my-sae")
            Dictionary(192 features at resid_post of layer 2)

        Notes:
            - The folder is written whole or not at all. An earlier save is recognized by the hashes
              in its file `jaxinterp-dictionary.json`.
            - The tests compare the saved weights and config with those that SAELens 6.57 saved.
              SAELens itself has not been run on such a folder.
            - `input_scale`, and a transcoder's `subtract_bias`, are folded into the saved weights.
              The features of the loaded copy then agree up to rounding.
            - `centre=True` is saved as `center_writing_weights`, and as a key that only jaxinterp
              reads. SAELens never centres a model with RMSNorm, so on such a model it computes
              other features.
            - If the original files did not say how TransformerLens had processed the model, the
              saved config has `sae_lens_training_version = "0.0.0"`, which leaves that question
              open.
            - These settings cannot be saved, and are refused by name: `grouped`; `k` together with
              `threshold`; `skip` on an autoencoder; `normalize` together with `input_scale`; the
              places `attn_unnormed` and `mlp_unnormed`; and `centre` anywhere but in the residual
              stream and the outputs that are added to it.
        """
        save_dictionary(folder, self.coding, self.weights, self.training)

    def __repr__(self) -> str:
        return f"Dictionary({summary(self.coding)} of layer {self.layer})"


def summary(coding: Coding) -> str:
    kept = "" if coding.k is None else f", top {coding.k},"
    place = f"from {coding.reads} to" if coding.transcodes else "at"
    return f"{coding.size:,} features{kept} {place} {coding.writes}"


def check_name(name: str, taken: Collection[str] = ()) -> None:
    """Refuse a name that a dictionary cannot have."""
    sites.check_declared(name, None, {})
    if name in sites.SITES or name in taken:
        raise InputError(f"{name!r} is a name of the model's own sites. Choose another.")


def attached(network: Network, dictionary: Dictionary, name: str, model_name: str = "") -> Network:
    """The network with the dictionary's features as the site `name`."""
    if not isinstance(dictionary, Dictionary):
        raise InputError(
            f"Expected a dictionary from ji.features.load or ji.features.Dictionary, but got "
            f"{dictionary!r:.80}."
        )
    spec = network.spec
    outline(spec).require_parts("model.attach")
    check_name(name, outline(spec).sites.keys() - outline(spec).dictionary_sites)
    coding = _fitted(replace(dictionary.coding, name=name), spec)
    require_same_model(dictionary.training.model, model_name, spec)
    coding, weights = settled(coding, dictionary.training, spec), dictionary.weights
    if not _is_abstract(network):
        weights = unfolded(weights, coding, dictionary.training, network)
    _check_beside(coding, spec.dictionaries)
    blocks = list(network.blocks)
    blocks[coding.layer] = blocks[coding.layer] | {
        coding.key(part): _placed(network, weight) for part, weight in weights.items()
    }
    spec = replace(spec, dictionaries=(*spec.dictionaries, coding))
    return replace(network, blocks=tuple(blocks), spec=spec)


def with_dictionaries_of(network: Network, other: Network) -> Network:
    """A network that has none, with those of another of its shape."""
    blocks = (theirs | ours for ours, theirs in zip(network.blocks, other.blocks, strict=True))
    return replace(network, blocks=tuple(blocks), spec=other.spec)


def _is_abstract(network: Network) -> bool:
    return isinstance(network.outer["embed"], jax.ShapeDtypeStruct)


def _placed(network: Network, weight: np.ndarray) -> Any:
    """Put a whole copy of a weight on each device, or give its shape to a network being planned."""
    if _is_abstract(network):
        return jax.ShapeDtypeStruct(weight.shape, weight.dtype)
    return jax.device_put(weight, weight_sharding(network.mesh, network.spec, "dictionary"))


def _fitted(coding: Coding, spec: Spec) -> Coding:
    """Rename a dictionary's points to those of this model, and refuse one that does not fit it."""
    if coding.layer >= spec.layers:
        raise InputError(
            f"The dictionary is for layer {coding.layer}, but this model has the layers 0 to "
            f"{spec.layers - 1}. Attach it to the model that it was trained on."
        )
    if coding.reads == "embed" and spec.learned_positions:
        raise InputError(
            f"The dictionary reads the token embedding, to which {spec.family} adds positions "
            "before its first layer. A dictionary can only be attached within a layer."
        )
    declared = outline(spec)
    block, same = declared.blocks[coding.layer], {"embed": "resid_pre"}
    norms = {
        ATTN_UNNORMED: block.after_mixer,
        MLP_UNNORMED: block.after_mlp,
        MLP_NORMALIZED: block.before_mlp,
    }
    same |= {point: NEAREST_SITE[point] for point in norms if isinstance(norms[point], NoNorm)}
    reads, writes = (same.get(point, point) for point in (coding.reads, coding.writes))
    for verb, point, width in (("reads", reads, coding.inputs), ("writes", writes, coding.outputs)):
        site = NEAREST_SITE.get(point, point)
        layout = declared.site(site)
        if coding.layer not in layout.stages:
            raise InputError(
                f"Layer {coding.layer} has no {site!r}. The layers {layout.stages} do."
            )
        if "expert" in layout.sizes_at(coding.layer):
            raise InputError(
                f"Layer {coding.layer} has experts, so its {site!r} is no single vector that a "
                "dictionary could rebuild. Use a dictionary of 'mlp_in' or 'mlp_out'."
            )
        size = math.prod(each or 0 for each in layout.sizes_at(coding.layer).values())
        if width != size:
            raise InputError(
                f"The dictionary {verb} vectors of width {width}, but this model's {point!r} has "
                f"width {size}. Attach it to the model that it was trained on."
            )
    later = spec.layers - coding.layer - 1
    if coding.later_layers and (coding.later_layers, writes) != (later, "mlp_out"):
        raise InputError(
            f"A cross-layer transcoder of layer {coding.layer} writes 'mlp_out' there and in this "
            f"model's {later} later layers. This one writes {writes!r} in {coding.later_layers}."
        )
    return replace(coding, reads=reads, writes=writes)


def _check_beside(coding: Coding, others: tuple[Coding, ...]) -> None:
    """The dictionaries of one name are one site, with a `layer` axis."""
    for other in others:
        if other.name != coding.name:
            continue
        if other.layer == coding.layer:
            raise InputError(
                f"Layer {coding.layer} has a dictionary named {coding.name!r} already. Give this "
                "one another name=."
            )
        if (other.reads, other.writes, other.size) != (coding.reads, coding.writes, coding.size):
            raise InputError(
                f"{coding.name!r} has {summary(other)}, and this dictionary {summary(coding)}. "
                "Layers share a name only if their sites and sizes agree. Give another name=."
            )


def _place(site: str, writes: str | None, layer: int | None) -> tuple[str, str, int]:
    """What it reads, what it writes, and its layer, which a TransformerLens name may hold."""
    points, layers = [], [] if layer is None else [layer]
    for name in (site, site if writes is None else writes):
        point, named_layer = (name, None) if name in POINTS else sites.parse_site(name)
        if point not in POINTS and point != "embed":
            raise InputError(f"A dictionary cannot be at {name!r}. {suggest(name, POINTS)}")
        points.append(point)
        layers += [0] if point == "embed" else [] if named_layer is None else [named_layer]
    if not all(sites.is_whole(each, 0) for each in layers) or len(set(layers)) != 1:
        raise InputError(
            f"A dictionary is in one layer, and site={site!r} with layer={layer!r:.80} does not "
            "say which. Give its number, from 0 up."
        )
    reads, writes = points
    order = ("embed", *POINTS)
    if order.index(writes) < order.index(reads) or writes == MLP_NORMALIZED:
        raise InputError(
            f"A dictionary that reads {reads!r} cannot write {writes!r}. Give a later site as "
            "writes=, such as 'mlp_out'."
        )
    return reads, writes, int(layers[0])


def _array(name: str, value: Any) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(value).astype(np.float32, casting="same_kind", copy=False)
    except (TypeError, ValueError):
        raise InputError(
            f"The {name} must be a plain array of real numbers, not {value!r:.80}."
        ) from None
    if not np.isfinite(array).all():
        raise InputError(f"The {name} holds NaN or infinity. Give finite values.")
    return array


def _count(k: Any, size: int, grouped: bool) -> int | None:
    if k is None and not grouped:
        return None
    if not sites.is_whole(k, 1) or k > size:
        raise InputError(f"k={k!r:.80} must be a number of features, from 1 to {size}.")
    if grouped and size % k:
        raise InputError(f"{size} features make no {k} equal groups. Give a k that divides them.")
    return int(k)


def _check_options(coding: Coding) -> None:
    if not isinstance(coding.normalize, str) or coding.normalize not in _NORMALIZATIONS:
        hint = suggest(coding.normalize, _NORMALIZATIONS)
        raise InputError(f"normalize={coding.normalize!r:.80} is not known. {hint}")
    if coding.inputs != coding.outputs and (coding.subtracts_bias or not coding.transcodes):
        raise InputError(
            f"The encoder reads {coding.inputs} numbers and the decoder writes {coding.outputs}. "
            "Only a transcoder's may differ: give writes=, and leave out subtract_bias."
        )
