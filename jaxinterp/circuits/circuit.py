"""A circuit of heads, MLPs, neurons and features, as a value to compare, save and load."""

from __future__ import annotations

import json
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.files import versioned
from jaxinterp.interventions.selections import Selection, at
from jaxinterp.interventions.sites import FEATURES

FORMAT, VERSION = "jaxinterp.circuit", 1
# Only a circuit with features is saved as this, so that no earlier release reads it without them.
WITH_FEATURES = "jaxinterp.circuit-with-features"
_SAVED = ("heads", "mlps", "neurons")  # in both formats

Position = int | str | None  # None is every position
Place = tuple[int, Position]  # a layer, and a position in it
DictionaryPlace = tuple[str, int, Position]  # the same, after a dictionary's site


@dataclass(frozen=True, init=False, repr=False)
class Circuit:
    """A set of heads, MLPs, neurons and features to keep while the others are ablated.

    A circuit ablates only the kinds of part that you name. If you give `heads` alone, the other
    heads are ablated and all MLPs run as usual. An empty list keeps none of that kind. Measure a
    circuit with `ji.circuits.faithfulness`.

    Args:
        heads: The heads to keep, each as `(layer, head)` or `(layer, head, position)`.
        mlps: The MLPs to keep, each as `layer` or `(layer, position)`.
        neurons: A dict from `layer` or `(layer, position)` to the only neurons that are kept
            there, whatever `mlps` says. Everywhere else, `mlps` decides.
        features: The same kind of dict for the features of an attached dictionary, whose error is
            always kept. A key may begin with the name that the dictionary was attached under, as
            in `("transcoder", 3)`.

    Attributes:
        heads: A sorted tuple of `(layer, head, position)`, or None if `heads` was left out. The
            position None means every position.
        mlps: A sorted tuple of `(layer, position)`, or None if `mlps` was left out.
        neurons: A sorted tuple of `((layer, position), neurons)`.
        features: A sorted tuple of `((site, layer, position), features)`.

    Example:
        >>> model = ji.load("embedded")
        >>> prompts, answers = ["12+34=", "50+27="], ["46", "77"]
        >>> circuit = ji.circuits.Circuit(heads=[(0, 0), (0, 1), (0, 3)])  # lacks head 2 of layer 0
        >>> others_off = ji.zero(circuit.complement)
        >>> metric = ji.metrics.accuracy(answers)
        >>> ji.measure(model, prompts, others_off, metric=metric).values.tolist()
        [0.0, 0.0]

    Notes:
        - A position is an index, or a name that the prompts define.
        - Heads are ablated at the site `z`. MLPs and neurons are ablated at `mlp_post`.
        - In a delta layer, `head` counts value heads.
        - In a layer with experts, ablating `mlp_post` would leave the routing and any shared
          expert running, so `complement` does not ablate such a layer whole. For that reason
          `ji.circuits.faithfulness` refuses `mlps` on a model with experts, and `neurons` in a
          layer with experts. Use a `ji.circuits.EdgeCircuit`, in which the layer is one node, or
          edit `mlp_out` or `expert_out` yourself.
    """

    heads: tuple[tuple[int, int, Position], ...] | None
    mlps: tuple[Place, ...] | None
    neurons: tuple[tuple[Place, tuple[int, ...]], ...]
    features: tuple[tuple[DictionaryPlace, tuple[int, ...]], ...] = ()

    def __init__(
        self,
        *,
        heads: Iterable[Any] | None = None,
        mlps: Iterable[Any] | None = None,
        neurons: Mapping[Any, Iterable[int]] | Iterable[Any] = (),
        features: Mapping[Any, Iterable[int]] | Iterable[Any] = (),
    ) -> None:
        thinned = _kept(neurons, "neuron", lambda key: _entry(key, "layer"))
        coded = _kept(features, "feature", _dictionary_place)
        if heads is None and mlps is None and not thinned and not coded:
            raise InputError(
                "A circuit needs heads=, mlps= or neurons=, or features=. Use [] to keep none."
            )
        object.__setattr__(self, "features", coded)
        object.__setattr__(self, "heads", _entries(heads, "heads", "layer", "head"))
        object.__setattr__(self, "mlps", _entries(mlps, "mlps", "layer"))
        object.__setattr__(self, "neurons", thinned)

    @property
    def scope(self) -> Selection:
        """The `ji.Selection` of everything that is kept or ablated: `selection | complement`."""
        parts = [at("z")] if self.heads is not None else []
        if self.mlps is not None:
            parts.append(at("mlp_post"))
        elif self.neurons:
            parts.append(self._thinned())
        for (site, layer, position), _ in self.features:
            parts.append(at(site, layer=layer, position=position))
        return _union(parts)

    @property
    def selection(self) -> Selection:
        """The `ji.Selection` of what the circuit keeps."""
        parts = []
        if self.heads is not None:
            by_place = defaultdict(list)
            for layer, head, position in self.heads:
                by_place[layer, position].append(head)
            parts.append(_indexed("z", "head", by_place.items()))
        if self.mlps is not None:
            whole = _places(self.mlps)
            parts.append(whole & ~self._thinned() if self.neurons else whole)
        if self.neurons:
            parts.append(_indexed("mlp_post", "neuron", self.neurons))
        for (site, layer, position), kept in self.features:
            parts.append(_indexed(site, "feature", [((layer, position), kept)]))
        return _union(parts)

    @property
    def complement(self) -> Selection:
        """The `ji.Selection` of what is ablated. `ji.zero(circuit.complement)` runs the circuit."""
        return self.scope & ~self.selection

    def emptied(self) -> Circuit:
        """Make the circuit that has the same `scope` and keeps nothing.

        Returns:
            A `ji.circuits.Circuit`. It is the one whose faithfulness is 0 by definition.

        Example:
            >>> ji.circuits.Circuit(heads=[(0, 2)], neurons={3: [7, 19]}).emptied()
            Circuit(heads=[], neurons={3: []})
        """
        return Circuit(
            heads=None if self.heads is None else [],
            mlps=None if self.mlps is None else [],
            neurons={place: [] for place, _ in self.neurons if self.mlps is None},
            features={place: [] for place, _ in self.features},
        )

    def save(self, path: str | Path) -> None:
        """Write the circuit to a JSON file.

        Args:
            path: The file to write. An earlier circuit there is replaced.

        Raises:
            InputError: If another kind of file is already at `path`.

        Example:
            >>> import json, pathlib
            >>> ji.circuits.Circuit(heads=[(0, 2), (1, 3, -1)]).save("circuit.json")
            >>> json.loads(pathlib.Path("circuit.json").read_text())["heads"]
            [[0, 2, None], [1, 3, -1]]

        Notes:
            The file is a JSON object with these keys. A null position means every position.

            - `format` is `"jaxinterp.circuit"`, or `"jaxinterp.circuit-with-features"` if the
              circuit has features.
            - `version` is 1.
            - `heads` lists `[layer, head, position]`, or is null if `heads` was left out.
            - `mlps` lists `[layer, position]`, or is null if `mlps` was left out.
            - `neurons` lists `[[layer, position], [neuron, ...]]`.
            - `features`, in the second format only, lists
              `[[site, layer, position], [feature, ...]]`.
        """
        fields: dict[str, object] = {"format": FORMAT, "version": VERSION}
        fields |= {name: getattr(self, name) for name in _SAVED}
        if self.features:
            fields |= {"format": WITH_FEATURES, "features": self.features}
        lines = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in fields.items())
        versioned.save(path, f"{{\n{lines}\n}}\n", "Circuit", VERSION, FORMAT, WITH_FEATURES)

    @classmethod
    def load(cls, path: str | Path) -> Circuit:
        """Read a circuit from a JSON file.

        Args:
            path: A file that `ji.circuits.Circuit.save` wrote.

        Returns:
            The `ji.circuits.Circuit`.

        Raises:
            InputError: If the file cannot be read, or has another format or version.

        Example:
            >>> ji.circuits.Circuit(heads=[(0, 2)], mlps=[0, 3]).save("circuit.json")
            >>> ji.circuits.Circuit.load("circuit.json")
            Circuit(heads=[(0, 2)], mlps=[0, 3])
        """

        def build(fields: Any) -> Circuit:
            parts = {name: fields[name] for name in _SAVED}
            return cls(**parts, features=() if fields["format"] == FORMAT else fields["features"])

        return versioned.load(
            path, build, "Circuit", FORMAT, VERSION, WITH_FEATURES, noun="circuit"
        )

    def __repr__(self) -> str:
        def brief(entry: tuple[Any, ...]) -> Any:
            entry = entry[:-1] if entry[-1] is None else entry
            return entry[0] if len(entry) == 1 else entry

        def some(items: Sequence[Any], most: int) -> str:
            rest = f", ... {len(items) - most} more" if len(items) > most else ""
            return ", ".join(map(str, items[:most])) + rest

        parts = [
            f"{name}=[{some([brief(entry) for entry in entries], 32)}]"
            for name, entries in (("heads", self.heads), ("mlps", self.mlps))
            if entries is not None
        ]
        coded = [(p[1:] if p[0] == FEATURES else p, kept) for p, kept in self.features]
        for name, units in (("neurons", self.neurons), ("features", coded)):
            if units:
                places = [f"{brief(place)}: [{some(kept, 6)}]" for place, kept in units]
                parts.append(f"{name}={{{some(places, 32)}}}")
        return f"Circuit({', '.join(parts)})"

    def _thinned(self) -> Selection:
        return _places([place for place, _ in self.neurons])


def _places(places: Iterable[Place]) -> Selection:
    layers = defaultdict(list)
    for layer, position in places:
        layers[position].append(layer)
    parts = [at("mlp_post", layer=some, position=position) for position, some in layers.items()]
    return _union(parts) if parts else ~at("mlp_post")


def _indexed(site: str, axis: str, kept: Iterable[tuple[Place, Sequence[int]]]) -> Selection:
    parts = []
    for (layer, position), indices in kept:
        if indices:
            chosen: dict[str, Any] = {axis: list(indices)}
            parts.append(at(site, layer=layer, position=position, **chosen))
    return _union(parts) if parts else ~at(site)


def _union(parts: Sequence[Selection]) -> Selection:
    return reduce(operator.or_, parts)


def _kept(given: Any, axis: str, place_of: Callable[[Any], Any]) -> tuple[Any, ...]:
    """Each place with its neurons or features, all in order."""
    kept: dict[Any, set[int]] = defaultdict(set)
    for pair in given.items() if isinstance(given, Mapping) else _listed(given, f"{axis}s"):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"{axis}s holds {pair!r}. Give a dict such as {{layer: [7, 19]}}.")
        key, indices = pair
        kept[place_of(key)].update(_index(i, axis) for i in _listed(indices, f"{axis}s[{key!r}]"))
    return tuple((place, tuple(sorted(kept[place]))) for place in sorted(kept, key=_order))


def _dictionary_place(key: Any) -> DictionaryPlace:
    is_named = isinstance(key, tuple | list) and len(key) > 1 and isinstance(key[0], str)
    layer, position = _entry(key[1:] if is_named else key, "layer")
    return key[0] if is_named else FEATURES, layer, position


def _listed(values: Any, what: str) -> list[Any]:
    if hasattr(values, "__array__"):
        values = np.asarray(values).tolist()
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{what} is {values!r}, which is not a list. Give a list.")
    return list(values)


def _entries(values: Iterable[Any] | None, what: str, *axes: str) -> tuple[Any, ...] | None:
    if values is None:
        return None
    return tuple(sorted({_entry(value, *axes) for value in _listed(values, what)}, key=_order))


def _entry(value: Any, *axes: str) -> tuple[Any, ...]:
    """One index per axis, then a position."""
    items = list(value) if isinstance(value, tuple | list | np.ndarray) else [value]
    if len(items) == len(axes):
        items.append(None)
    if len(items) != len(axes) + 1:
        names = ", ".join(axes)
        raise InputError(f"A circuit cannot hold {value!r}. Give ({names}) or ({names}, position).")
    position = items.pop()
    if position is not None and not isinstance(position, str):
        position = _index(position, "position")
    return (*map(_index, items, axes), position)


def _index(value: Any, axis: str) -> int:
    try:
        index = operator.index(value)
    except TypeError:
        index = None
    if index is None or isinstance(value, bool) or (index < 0 and axis != "position"):
        raise InputError(f"A circuit cannot hold the {axis} {value!r}. Give an integer from 0 up.")
    return index


def _order(entry: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*entry[:-1], type(entry[-1]).__name__, entry[-1])
