"""A circuit of edges, as a value that can be compared, saved and loaded."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxinterp.circuits import wiring
from jaxinterp.circuits.wiring import Edge
from jaxinterp.errors import InputError
from jaxinterp.files import versioned
from jaxinterp.interventions.sites import is_whole

FORMAT, VERSION = "jaxinterp.edge-circuit", 1


@dataclass(frozen=True, init=False, repr=False)
class EdgeCircuit:
    """A set of edges to keep, while every other edge is patched from a source prompt.

    An edge joins a sender, which writes to the residual stream, to a later receiver, which reads
    the stream. An edge spans all positions.

    - A sender is `embed`, a head such as `head9.6` (head 6 of layer 9), or an MLP such as `mlp3`.
    - A receiver is a head's query, key or value, such as `q9.6`, `k9.6` or `v9.6`, an MLP, or
      `logits`.

    `ji.circuits.EdgeCircuit.top` makes a circuit from scores, and `ji.circuits.faithfulness`
    measures it.

    Args:
        edges: The edges, each as `(sender, receiver)` or `(sender, receiver, score)`.

    Attributes:
        edges: A tuple of `(sender, receiver)`, in the order of the model's layers. `len(circuit)`
            counts them.
        scores: The score of each edge, or None where it has none. Scores serve only to draw the
            circuit, so two circuits with the same edges are equal.

    Example:
        >>> edges = [("mlp1", "logits"), ("head0.1", "mlp1"), ("embed", "v0.1")]
        >>> ji.circuits.EdgeCircuit(edges).edges
        (('embed', 'v0.1'), ('head0.1', 'mlp1'), ('mlp1', 'logits'))

    Notes:
        - With grouped queries, `k9.1` and `v9.1` count key/value heads. Each feeds every head that
          shares it.
        - With gated attention, `q9.6` also feeds its head's gate.
        - In a delta layer, `head` and `v` count value heads, and `v9.6` also feeds its head's
          decay, write strength and gate. `q` and `k` count key heads, and feed every head that
          shares them. Each receiver reads the stream before the convolution.
        - In a layer with experts, `mlp3` is the whole layer: the router, the experts and any
          shared expert. A circuit's run routes anew, whereas an edge's score holds the choice of
          experts fixed.
        - In a parallel block, the MLP does not read the heads of its own layer.
        - Gemma and OLMo have a norm after attention. There each receiver norms its own mixture of
          a layer's heads, and an edge's score uses that norm's derivative under its `rule`.
    """

    edges: tuple[Edge, ...]
    scores: tuple[float | None, ...] = field(compare=False)  # one per edge

    def __init__(self, edges: Iterable[Any]) -> None:
        if isinstance(edges, str | Mapping) or not isinstance(edges, Iterable):
            raise InputError(f"edges is {edges!r:.80}. Give a list of (sender, receiver) pairs.")
        scores = dict(map(_entry, edges))
        ordered = tuple(sorted(scores, key=_nodes))
        object.__setattr__(self, "edges", ordered)
        object.__setattr__(self, "scores", tuple(scores[edge] for edge in ordered))

    @classmethod
    def top(cls, scores: xr.DataArray, n: int, *, prune: bool = True) -> EdgeCircuit:
        """Make the circuit of the `n` edges with the largest absolute scores.

        Args:
            scores: The result of `ji.circuits.attribute_edges`. An edge whose score is NaN is
                never taken, so `scores.where(scores < 0)` keeps to the negative scores.
            n: How many edges to take.
            prune: Whether to then drop the edges that lie on no path from the embedding to the
                logits. Pruning does not change what the circuit computes.

        Returns:
            A `ji.circuits.EdgeCircuit` of at most `n` edges, with their scores.

        Example:
            >>> model = ji.load("embedded")
            >>> prompts, answers = ["12+34=", "50+27="], ["46", "77"]
            >>> source, source_answers = ["41+34=", "13+27="], ["75", "40"]
            >>> metric = ji.metrics.logit_diff(answers, source_answers)
            >>> scores = ji.circuits.attribute_edges(
            ...     model, prompts, source=source, metric=metric, steps=5
            ... )
            >>> len(ji.circuits.EdgeCircuit.top(scores, 2, prune=False))
            2
            >>> len(ji.circuits.EdgeCircuit.top(scores, 2))  # they do not join the two ends
            0

        Notes:
            - Pruning must know which heads share an input. It reads that from the coordinate
              `heads_per_key` of `scores`, or from `heads_fed` on a model with delta layers.
        """
        if not isinstance(scores, xr.DataArray) or set(scores.dims) != {"sender", "receiver"}:
            raise InputError("scores must have the axes sender and receiver: use attribute_edges.")
        values = scores.transpose("sender", "receiver").values
        count = int((~np.isnan(values)).sum())
        if not is_whole(n, 0) or n > count:
            raise InputError(f"n is {n!r}, and {count:,} edges have a score. Give 0 to {count}.")
        largest = np.argsort(-np.abs(values), axis=None, kind="stable")[:n]  # NaN sorts last
        senders, receivers = (scores[axis].values.tolist() for axis in ("sender", "receiver"))
        found = {
            (senders[row], receivers[column]): values[row, column]
            for row, column in zip(*np.unravel_index(largest, values.shape), strict=True)
        }
        kept = wiring.connected(found, _heads_fed(scores)) if prune else found
        return cls([(*edge, found[edge]) for edge in kept])

    def save(self, path: str | Path) -> None:
        """Write the circuit to a JSON file.

        Args:
            path: The file to write. An earlier edge circuit there is replaced.

        Raises:
            InputError: If another kind of file is already at `path`.

        Example:
            >>> import json, pathlib
            >>> ji.circuits.EdgeCircuit([("mlp3", "logits", -2.5)]).save("edges.json")
            >>> json.loads(pathlib.Path("edges.json").read_text())["edges"]
            [['mlp3', 'logits', -2.5]]

        Notes:
            The file is a JSON object with these keys.

            - `format` is `"jaxinterp.edge-circuit"`.
            - `version` is 1.
            - `edges` lists `[sender, receiver, score]`. A score may be null.
        """
        rows = [[*edge, score] for edge, score in zip(self.edges, self.scores, strict=True)]
        lines = ",".join(f"\n    {json.dumps(row)}" for row in rows)
        head = f'"format": "{FORMAT}",\n  "version": {VERSION}'
        text = f'{{\n  {head},\n  "edges": [{lines}\n  ]\n}}\n'
        versioned.save(path, text, "EdgeCircuit", VERSION, FORMAT)

    @classmethod
    def load(cls, path: str | Path) -> EdgeCircuit:
        """Read a circuit from a JSON file.

        Args:
            path: A file that `ji.circuits.EdgeCircuit.save` wrote.

        Returns:
            The `ji.circuits.EdgeCircuit`, with its scores.

        Raises:
            InputError: If the file cannot be read, or has another format or version.

        Example:
            >>> ji.circuits.EdgeCircuit([("embed", "mlp0"), ("mlp0", "logits")]).save("edges.json")
            >>> ji.circuits.EdgeCircuit.load("edges.json")
            EdgeCircuit([('embed', 'mlp0'), ('mlp0', 'logits')])
        """
        return versioned.load(
            path, lambda saved: cls(saved["edges"]), "EdgeCircuit", FORMAT, VERSION, noun="circuit"
        )

    def __len__(self) -> int:
        return len(self.edges)

    def __repr__(self) -> str:
        rest = f", ... {len(self) - 8} more" if len(self) > 8 else ""
        return f"EdgeCircuit([{', '.join(map(repr, self.edges[:8]))}{rest}])"


def _heads_fed(scores: xr.DataArray) -> dict[str, int]:
    """Read `wiring.heads_fed` back from the scores' `wiring.sharing_coordinate`."""
    receivers = scores["receiver"].values.tolist()
    if "heads_fed" in scores.coords:
        return dict(zip(receivers, map(int, scores["heads_fed"].values), strict=True))
    if "heads_per_key" not in scores.coords:
        raise InputError(
            "Pruning needs the coordinate 'heads_per_key' or 'heads_fed' that attribute_edges "
            "gives. Keep it, or pass prune=False."
        )
    group = int(scores["heads_per_key"])
    return {name: group if str(name).startswith(("k", "v")) else 1 for name in receivers}


def _nodes(edge: Edge) -> tuple[wiring.Node, wiring.Node]:
    return wiring.parse(edge[0], "sender"), wiring.parse(edge[1], "receiver")


def _entry(given: Any) -> tuple[Edge, float | None]:
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise InputError(
            f"A circuit cannot hold the edge {given!r:.80}. Give (sender, receiver) or "
            "(sender, receiver, score)."
        )
    sender, receiver = _nodes((given[0], given[1]))
    if sender[:2] >= receiver[:2]:
        raise InputError(
            f"{given[1]!r} does not come after {given[0]!r}, so it cannot read it. Give the "
            "sender first."
        )
    edge, score = (str(given[0]), str(given[1])), given[2] if len(given) == 3 else None
    if score is None:
        return edge, None
    score = score.item() if isinstance(score, np.generic) else score
    if not isinstance(score, int | float) or not abs(score) <= sys.float_info.max:
        raise InputError(f"The edge {edge} has the score {score!r:.80}. Give a finite number.")
    return edge, float(score)
