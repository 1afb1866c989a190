"""Selections: which entries of which sites to read, edit or sweep."""

from collections.abc import Callable, Iterable, Sequence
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

_BEFORE_NORM = {"q": "q_unnormed", "k": "k_unnormed"}


class Selection:
    """Made by `at`. Combine with `a | b`, `a & b` and `~a`, the rest of a's sites in all layers."""

    @property
    def sites(self) -> tuple[str, ...]:
        """The sites that it ranges over, in order of computation."""
        raise NotImplementedError

    def __or__(self, other: "Selection") -> "Selection":
        return Union(_parts(Union, self) + _parts(Union, other))

    def __and__(self, other: "Selection") -> "Selection":
        return Intersection(_parts(Intersection, self) + _parts(Intersection, other))

    def __invert__(self) -> "Selection":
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
    position: Index | Position | Sequence[Position] = None,
    head: Index = None,
    neuron: Index = None,
    feature: Index = None,
    key_position: Index | Position | Sequence[Position] = None,
    mask: NamedArray | None = None,
    heads: Pairs = None,
    neurons: Pairs = None,
    **other_axes: Index,
) -> Selection:
    """Select part of a site: `at("z", layer=9, head=[6, 9], position=-1)`.

    Each axis takes an int, a list or a range, and means all when left out. Negative indices count
    from the end. A position may also be the name of one of the prompts' positions or spans, a
    NamedArray with a `prompt` axis, "generated" for the tokens that follow the prompt, or "prompt"
    for all the others. `key_position` names the tokens that "scores" and "pattern" attend to.
    `feature` is the axis of a dictionary, whose site `Model.attach` names. Any other axis that a
    site declares is given by its name in the same way, as in `embed=range(8)`.

    `heads=[(9, 6), (10, 0)]` selects (layer, head) pairs, in place of `layer` and `head`, and
    `neurons` selects (layer, neuron) pairs. Either is the union of one `at` for each layer.

    `mask` is a boolean NamedArray over any of the site's axes, at their full size. Along `position`
    it counts each prompt's own tokens from the start. One that has a `prompt` axis, or was computed
    from a recording, is laid out as recordings are: padded on the left.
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


def named_arrays(selection: Selection) -> list[NamedArray]:
    """List a selection's masks, and the positions that it gives for each prompt."""
    if isinstance(selection, Complement):
        return named_arrays(selection.part)
    if isinstance(selection, Union | Intersection):
        return [array for part in selection.parts for array in named_arrays(part)]
    assert isinstance(selection, At)
    positions = [item for axis in sites.TOKEN_AXES for item in selection.indices.get(axis, ())]
    return [item for item in (*positions, selection.mask) if is_named(item)]


def with_hooks_before_norm(selection: Selection) -> Selection:
    """What a selection means in a model with a q/k norm, which `hook_q` and `hook_k` precede."""

    def before_norm(part: At) -> Selection:
        return replace(part, site=_BEFORE_NORM[part.site]) if part.by_hook_name else part

    return _rewritten(selection, before_norm)


def with_prompt_spelled_out(selection: Selection) -> Selection:
    """A selection in which `position="prompt"` has become "all but the generated tokens"."""

    def spelled_out(part: At) -> Selection:
        positions = part.indices.get("position", ())
        if not any(isinstance(each, str) and each == WHOLE_PROMPT for each in positions):
            return part
        if len(positions) > 1:
            raise InputError(f"{part!r} lists {WHOLE_PROMPT!r}, which is every position of it.")
        indices = {axis: given for axis, given in part.indices.items() if axis != "position"}
        single = tuple(axis for axis in part.single if axis != "position")
        generated = At(part.site, {"position": (GENERATED,)}, ("position",), None)
        return At(part.site, indices, single, part.mask) & ~generated

    return _rewritten(selection, spelled_out)


def _rewritten(selection: Selection, rewrite: Callable[[At], Selection]) -> Selection:
    if isinstance(selection, Complement):
        return Complement(_rewritten(selection.part, rewrite))
    if isinstance(selection, Union | Intersection):
        return replace(selection, parts=tuple(_rewritten(p, rewrite) for p in selection.parts))
    assert isinstance(selection, At)
    return rewrite(selection)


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
