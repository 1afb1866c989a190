"""Selections: which entries of which sites to read, edit or sweep."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.interventions import sites
from jaxinterp.interventions.arrays import NamedArray, is_named, sizes
from jaxinterp.interventions.prompts import GENERATED, WHOLE_PROMPT

Index = int | Sequence[int] | np.ndarray | jax.Array | None
Pairs = Iterable[Sequence[int]] | np.ndarray | jax.Array | None
Position = int | str | NamedArray
Positions = Index | Position | Sequence[Position]

_BEFORE_NORM = {"q": "q_unnormed", "k": "k_unnormed"}


class Selection:
    """A set of activations to record, edit or sweep.

    Make one with `ji.at`, and combine selections with these operators:

    - `a | b` selects what is in either.
    - `a & b` selects what is in both.
    - `~a` selects the rest of the sites of `a`, in all layers.

    Example:
        >>> model = ji.load("embedded")
        >>> prompts = ["12+34=", "50+27="]
        >>> head = ji.at("z", layer=0, head=2)
        >>> other_heads = ji.at("z", layer=0) & ~head
        >>> model.record(prompts, other_heads, labelled=True).coords["head"].values.tolist()
        [0, 1, 3]
        >>> (ji.at("mlp_out") | head).sites
        ('z', 'mlp_out')
    """

    @property
    def sites(self) -> tuple[str, ...]:
        """The names of the selected sites, in the order in which the model computes them."""
        raise NotImplementedError

    def __or__(self, other: Selection) -> Selection:
        return Union(_parts(Union, self) + _parts(Union, other))

    def __and__(self, other: Selection) -> Selection:
        return Intersection(_parts(Intersection, self) + _parts(Intersection, other))

    def __invert__(self) -> Selection:
        return Complement(self)


@dataclass(frozen=True, eq=False)
class At(Selection):
    site: str
    indices: dict[str, Any]  # axis: a tuple of indices, or a traced array of them
    single: tuple[str, ...]  # the axes given as one index, which a recording drops
    mask: NamedArray | None
    # Whether `site` was given by its TransformerLens name. It is no field, and is set on an
    # instance only when true, since stores know a selection by its fields.
    by_hook_name = False

    @property
    def sites(self) -> tuple[str, ...]:
        return (self.site,)

    def __repr__(self) -> str:
        words = [repr(self.site)]
        for axis, given in self.indices.items():
            shown = ["<per prompt>" if is_named(item) else repr(item) for item in given[:8]]
            text = ", ".join(shown + ["..."] * (len(given) > 8))
            words.append(f"{axis}={text}" if axis in self.single else f"{axis}=[{text}]")
        if self.mask is not None:
            words.append(f"mask=<{', '.join(sizes(self.mask))}>")
        return f"at({', '.join(words)})"


@dataclass(frozen=True, eq=False)
class Union(Selection):
    parts: tuple[Selection, ...]

    @property
    def sites(self) -> tuple[str, ...]:
        return sites.in_order({site for part in self.parts for site in part.sites})

    def __repr__(self) -> str:
        return f"({' | '.join(map(repr, self.parts))})"


@dataclass(frozen=True, eq=False)
class Intersection(Selection):
    parts: tuple[Selection, ...]

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(s for s in self.parts[0].sites if all(s in p.sites for p in self.parts))

    def __repr__(self) -> str:
        return f"({' & '.join(map(repr, self.parts))})"


@dataclass(frozen=True, eq=False)
class Complement(Selection):
    part: Selection

    @property
    def sites(self) -> tuple[str, ...]:
        return self.part.sites

    def __repr__(self) -> str:
        return f"~{self.part!r}"


def at(
    site: str,
    *,
    layer: Index = None,
    position: Positions = None,
    head: Index = None,
    neuron: Index = None,
    feature: Index = None,
    key_position: Positions = None,
    mask: NamedArray | None = None,
    heads: Pairs = None,
    neurons: Pairs = None,
    **other_axes: Index,
) -> Selection:
    """Select activations of a model, to record, edit or sweep them.

    A site is a named place in the model, such as "resid_pre" or "z". The keywords narrow the site
    along its axes. Each takes an int, a list or a range, and an axis that you leave out is selected
    whole. A negative index counts from the end.

    Args:
        site: The name of the site. The guide to running, recording and editing lists them. A
            TransformerLens hook name, such as "blocks.5.attn.hook_z", selects that hook's values.
        layer: The layers.
        position: The tokens. Index 0 is a prompt's first token, which may be BOS, and padding never
            counts. It may also be a name from `ji.Prompts`, or a NamedArray with one index for each
            `prompt`. "generated" selects the tokens that follow the prompt, and "prompt" selects
            the prompt's own tokens.
        head: The attention heads. At the sites `k` and `v`, these are the key/value heads.
        neuron: The neurons of the MLP.
        feature: The features of a dictionary that `ji.Model.attach` added.
        key_position: The tokens that are attended to, at the sites `scores` and `pattern`. It takes
            every form that `position` takes.
        mask: A boolean NamedArray over any of the site's axes, at their full size. Only the entries
            that are true are selected.
        heads: (layer, head) pairs, such as `[(9, 6), (10, 0)]`, in place of `layer` and `head`.
        neurons: (layer, neuron) pairs, in place of `layer` and `neuron`.
        **other_axes: Any other axis of the site, such as `expert=5` or `embed=range(8)`.

    Returns:
        A `ji.Selection`. Its indices are checked when a model uses it.

    Raises:
        InputError: A site or axis is misspelt, an index is not an int, or a list is empty.

    Example:
        A recording drops each axis that was selected by a single int.

        >>> model = ji.load("embedded")
        >>> prompts = ["12+34=", "50+27="]
        >>> model.record(prompts, ji.at("z", layer=0, head=2), labelled=True).dims
        ('prompt', 'position', 'head_dim')
        >>> model.record(prompts, ji.at("z", layer=0, head=[2]), labelled=True).dims
        ('prompt', 'position', 'head', 'head_dim')

    Notes:
        - If your prompts define a position named "generated" or "prompt", your definition is used.
        - Along `position`, a mask counts each prompt's own tokens from the start. A mask that has a
          `prompt` axis, or that was computed from a recording, is padded on the left as recordings
          are. A hand-made mask is refused if it selects a token that a prompt lacks.
        - `heads` and `neurons` make one selection for each layer and join them, so each pair is
          checked against the size of its own layer. A recording or a sweep has the layers and heads
          that occur in the pairs, in rising order. A combination that is not one of the pairs is
          NaN, or 0 in a recording without labels.

        These details say exactly what some sites hold.

        - `embed` comes before any position embedding is added.
        - `q` and `k` come after any query/key norm, and before the rotary embedding. Qwen3, Gemma 3
          and OLMo have such a norm, and its inputs are the sites `q_unnormed` and `k_unnormed`.
        - At `scores` and `pattern`, `position` is the query. `scores` is already scaled, and a key
          that the query may not see is recorded as -1e30. No edit lets a query see a later token or
          padding.
        - `head_out` leaves out the bias of the output projection.
        - In a gated MLP, `mlp_pre` is the gate.
        - Pythia and GPT-J run attention and the MLP in parallel, so they have no `resid_mid`.
        - Gemma, OLMo 2 and OLMo 3 have a norm after attention and another after the MLP. `attn_out`
          and `mlp_out` come after those norms, and `head_out` comes before.
        - Gemma multiplies the embedding by the square root of the width. The site `embed` comes
          after that, while the weight "W_E" is as stored.
        - Gemma 2 caps each attention score `s` to `cap * tanh(s / cap)`. `scores` holds the capped
          scores, which the softmax reads, and an edit there is not capped again.

        In some models the layers differ from one another.

        - Without `layer`, the selection takes the layers that have the site. Naming a layer that
          lacks the site is refused.
        - An index that a layer lacks, such as head 20 in a layer of 16 heads, is NaN in a sweep or
          a labelled recording, and 0 in a recording without labels.
        - If dense layers lie between layers of experts, a recording of `mlp_post` has a dense
          layer's neurons at expert 0. The keyword `expert` selects nothing in a dense layer.
    """
    name = site
    site, named_layer = sites.parse_site(name)
    if named_layer is not None:
        if layer is not None:
            raise InputError(f"{name!r} names its layer already. Leave out layer={layer!r}.")
        layer = named_layer
    indices, single = {}, []
    given: dict[str, Any] = {"layer": layer, "position": position, "head": head, "neuron": neuron}
    given |= {"feature": feature, "key_position": key_position, **other_axes}
    if heads is not None and neurons is not None:
        raise InputError("No site has both heads and neurons. Join two selections with |.")
    if heads is not None:
        return _at_pairs(name, "head", heads, given | {"mask": mask})
    if neurons is not None:
        return _at_pairs(name, "neuron", neurons, given | {"mask": mask})
    for axis, value in given.items():
        if axis in other_axes:
            sites.check_axis(axis)
        if value is None:
            continue
        indices[axis], is_single = _indices(axis, value)
        if is_single:
            single.append(axis)
    if mask is not None and (not is_named(mask) or mask.dtype != bool):
        raise InputError('mask= takes a boolean NamedArray, such as named(flags, "neuron").')
    selection = At(site, indices, tuple(single), mask)
    if site in _BEFORE_NORM and name != site:
        object.__setattr__(selection, "by_hook_name", True)
    return selection


def _at_pairs(site: str, axis: str, pairs: Any, others: dict[str, Any]) -> Selection:
    """Select (layer, unit) pairs layer by layer, so each is checked against its layer's size."""
    if others["layer"] is not None or others[axis] is not None:
        raise InputError(
            f"{axis}s= names the layers and the {axis}s. Leave out layer= and {axis}=, and give "
            "the site by a name that has no layer in it."
        )
    if isinstance(pairs, jax.core.Tracer):
        raise InputError(f"This {axis}s= is traced and cannot be checked. Use mask= instead.")
    by_layer: dict[int, set[int]] = {}
    for pair in pairs if np.iterable(pairs) else [pairs]:
        pair = pair.tolist() if isinstance(pair, np.ndarray | jax.Array) else pair
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(
                f"{axis}s= takes (layer, {axis}) pairs, such as [(9, 6), (10, 0)], but has "
                f"{pair!r:.80}. For the same {axis}s in every layer, use {axis}=."
            )
        by_layer.setdefault(_index("layer", pair[0]), set()).add(_index(axis, pair[1]))
    if not by_layer:
        raise InputError(f"{axis}s= selects nothing. Give at least one (layer, {axis}) pair.")
    parts = []
    for layer in sorted(by_layer):
        indices: dict[str, Any] = {"layer": [layer], axis: sorted(by_layer[layer])}
        parts.append(at(site, **others | indices))
    return parts[0] if len(parts) == 1 else Union(tuple(parts))


def leaves_of(node: Selection, negated: bool = False) -> Iterator[tuple[At, bool]]:
    """Yield each `at` of a selection, and whether it lies under an odd number of complements."""
    if isinstance(node, At):
        yield node, negated
    elif isinstance(node, Complement):
        yield from leaves_of(node.part, not negated)
    elif isinstance(node, Union | Intersection):
        for part in node.parts:
            yield from leaves_of(part, negated)


def named_arrays(selection: Selection) -> list[NamedArray]:
    """List a selection's masks, and the positions that it gives for each prompt."""
    given: list[Any] = []
    for part, _ in leaves_of(selection):
        given += [item for axis in sites.TOKEN_AXES for item in part.indices.get(axis, ())]
        given.append(part.mask)
    return list(filter(is_named, given))


def rewritten(selection: Selection, rewrite: Callable[[At], Selection]) -> Selection:
    """Replace each `at` of a selection by what `rewrite` makes of it."""
    if isinstance(selection, Complement):
        return Complement(rewritten(selection.part, rewrite))
    if isinstance(selection, Union | Intersection):
        return replace(selection, parts=tuple(rewritten(p, rewrite) for p in selection.parts))
    assert isinstance(selection, At)
    return rewrite(selection)


def before_norm(part: At) -> Selection:
    """What an `at` means in a model with a q/k norm, which `hook_q` and `hook_k` precede."""
    return replace(part, site=_BEFORE_NORM[part.site]) if part.by_hook_name else part


def prompt_spelled_out(part: At) -> Selection:
    """Turn `position="prompt"` into "all but the generated tokens"."""
    positions = part.indices.get("position", ())
    if not any(isinstance(each, str) and each == WHOLE_PROMPT for each in positions):
        return part
    if len(positions) > 1:
        raise InputError(f"{part!r} lists {WHOLE_PROMPT!r}, which is every position of it.")
    indices = {axis: given for axis, given in part.indices.items() if axis != "position"}
    single = tuple(axis for axis in part.single if axis != "position")
    generated = At(part.site, {"position": (GENERATED,)}, ("position",), None)
    return At(part.site, indices, single, part.mask) & ~generated


def as_selection(where: object) -> Selection:
    """A selection, with a bare site name standing for all of that site."""
    if isinstance(where, str):
        return at(where)
    if not isinstance(where, Selection):
        raise InputError(f"Expected a selection, such as at('z', layer=0), but got {where!r}.")
    return where


def _parts(kind: type[Union] | type[Intersection], value: object) -> tuple[Selection, ...]:
    # Flat, so that a union of thousands of selections does not nest thousands deep.
    return value.parts if isinstance(value, kind) else (as_selection(value),)


def _indices(axis: str, value: Any) -> tuple[Any, bool]:
    if isinstance(value, jax.core.Tracer):
        if axis in sites.TOKEN_AXES or not np.issubdtype(value.dtype, np.integer):
            raise InputError(f"This {axis}= is traced and cannot be checked. Use mask= instead.")
        return value.reshape(-1), value.ndim == 0
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    single = not isinstance(value, list | tuple | range)
    if not single and len(value) > 2**24:
        raise InputError(f"{axis}= has {len(value):,} indices, more than any model has.")
    items = tuple(_index(axis, item) for item in ([value] if single else value))
    if not items:
        raise InputError(f"{axis}={value!r} selects nothing. Leave {axis}= out to select all.")
    return items, single


def _index(axis: str, item: Any) -> Any:
    if axis in sites.TOKEN_AXES and isinstance(item, str):
        return item
    if axis in sites.TOKEN_AXES and is_named(item):
        if set(sizes(item)) != {"prompt"} or not np.issubdtype(item.dtype, np.integer):
            raise InputError("A NamedArray of positions holds integers on a `prompt` axis alone.")
        return item
    if getattr(item, "shape", None) == ():
        item = item.item()
    if isinstance(item, bool) or not isinstance(item, int):
        raise InputError(f"{axis}= takes an int, a list of ints or a range, but got {item!r}.")
    return item
