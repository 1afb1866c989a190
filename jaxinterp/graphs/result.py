"""The attribution graph that users hold."""

from __future__ import annotations

from dataclasses import dataclass, replace
from os import PathLike

import numpy as np
import pandas as pd

from jaxinterp.errors import InputError
from jaxinterp.graphs import checking, influence, neuronpedia
from jaxinterp.graphs.checking import Origin
from jaxinterp.model.api import Model


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """An attribution graph, which `ji.circuits.graph` makes.

    Attributes:
        nodes: A DataFrame with a row for each node, from the first layer to the last. `kind` is
            "token", "neuron", "feature", "error" or "logit". `layer` is -1 for a token, and one
            past the last for a logit. `position` counts from 0. `index` is the neuron, the feature
            or the token id, and -1 for an error. A mixture has one more column, `expert`. `value`
            is the activation or the centred logit, and `bias` is the part of it that comes from
            the model's biases. `influence` is how much of the logits' input passes through it.
        weights: The edges, as an array [target, source] in the order of the nodes. Until a graph is
            pruned, each node's row and its bias sum to its value.
        tokens: The text of each token of the prompt.
        answers: The text of each logit node.
        probabilities: The model's probability for each of the answers.
        scores: A dict. "replacement" is the share of the influence that starts at tokens and not at
            errors. "completeness" is the share of the nodes' input, weighted by influence, that is
            not from errors. What pruning removed counts as error in both.

    Example:
        >>> model = ji.load("embedded")
        >>> graph = ji.circuits.graph(model, "12+34=", max_nodes=100)
        >>> np.allclose(graph.weights.sum(1) + graph.nodes.bias, graph.nodes.value, atol=1e-4)
        True

    Notes:
        - Influence is `p (A + A^2 + ...)`, where `A` is `abs(weights)` with each row scaled to sum
          to 1, and `p` holds the logits' probabilities. A logit's own is 0.
        - A token or an error has no input. Its value is the length of its vector, and its bias is
          the same. Completeness is averaged over these nodes too, each with a score of 1, as
          in circuit-tracer. A token's vector includes
          a learned position embedding.
        - A row misses its node's value only by rounding: about a millionth of the sum of its edges'
          absolute values. That can pass 0.001 in a model with very large activations.
        - A graph keeps its model alive, so that `ji.plot.graph` can check it.
    """

    nodes: pd.DataFrame
    weights: np.ndarray
    tokens: list[str]
    answers: list[str]
    probabilities: np.ndarray
    _inputs: np.ndarray  # the sum of each node's absolute edges, before any pruning
    _origin: Origin
    _model: Model | None = None  # None once it has been saved and loaded

    @property
    def scores(self) -> dict[str, float]:
        """Give the replacement and completeness scores."""
        kinds, start = self.nodes.kind.to_numpy(), self._start
        received = influence.handed_down(self.nodes, self.weights, start, self._inputs)
        removed = influence.shares(
            self._inputs - influence.total_inputs(self.weights), self._inputs
        )
        from_errors = received[kinds == "error"].sum() + (start + received) @ removed
        from_tokens = received[kinds == "token"].sum()
        return {
            "replacement": float(from_tokens / (from_tokens + from_errors)),
            "completeness": float(1 - from_errors / (start + received).sum()),
        }

    def prune(self, nodes: float = 0.8, edges: float = 0.98) -> Graph:
        """Keep the fewest nodes, and then the fewest edges, that hold most of the influence.

        Tokens and logits always stay. The nodes keep their values, biases and influence. Pruning
        a pruned graph takes the shares of what is left.

        Args:
            nodes: The share of all nodes' influence to keep, from 0 to 1.
            edges: The share to keep of the influence that flows along the edges between those.

        Returns:
            A new, smaller graph.

        Example:
            >>> model = ji.load("embedded")
            >>> graph = ji.circuits.graph(model, "12+34=", max_nodes=100)
            >>> small = graph.prune(nodes=0.8)
            >>> bool(small.nodes.influence.sum() >= 0.8 * graph.nodes.influence.sum())
            True
        """
        for name, share in {"nodes": nodes, "edges": edges}.items():
            is_number = isinstance(share, int | float | np.number) and not isinstance(share, bool)
            if not is_number or not 0 <= share <= 1:
                raise InputError(f"{name}={share!r:.80} must be a share of the influence, 0 to 1.")
        amounts = self.nodes.influence.to_numpy()
        stays = self.nodes.kind.isin(["token", "logit"]).to_numpy()
        wanted = np.inf if nodes == 1 else nodes * amounts.sum() - amounts[stays].sum()
        small = self._take(stays | influence.fewest_holding(amounts * ~stays, wanted))
        flows = small._flows()
        is_kept = influence.fewest_holding(flows, np.inf if edges == 1 else edges * flows.sum())
        return replace(small, weights=np.where(is_kept, small.weights, 0))

    def check(self, model: Model, answer: str | int | None = None) -> pd.DataFrame:
        """Zero each node in the real model, and compare the logit's change with the graph's.

        Args:
            model: The model that the graph was drawn on, with the same transcoders attached.
            answer: The logit to follow, as one of the graph's `answers` or its token id. By default
                it is the first.

        Returns:
            The rows of `nodes`, with two more columns. `predicted` is the change of the centred
            logit along this graph's paths, when each edge scales with its source. `exact` is the
            change in the real model, in which attention, norms and all other neurons respond. Both
            are NaN in the rows of the logits.

        Example:
            >>> model = ji.load("embedded")
            >>> checked = ji.circuits.graph(model, "12+34=", max_nodes=100).prune().check(model)
            >>> worst = checked.loc[checked.exact.idxmin()]
            >>> worst.kind, int(worst.position)
            ('token', 3)

        Notes:
            - Zeroing a token zeroes `resid_pre` of layer 0 there. Zeroing an error takes its vector
              from `mlp_out`, and zeroing a cross-layer feature takes its vectors from every layer.
            - A model is refused if its activations or logits differ from those in the graph.
            - `exact` comes from `ji.sweep`, so in a 16-bit model it has the rounding error of
              `dtype="mixed"`, which is under 1% of a typical effect.
        """
        first = len(self.nodes) - len(self.answers)
        ids = self.nodes["index"][first:].tolist()
        known: list[str | int] = list(self.answers if isinstance(answer, str) else ids)
        if answer is not None and answer not in known:
            raise InputError(f"The graph has no answer {answer!r:.80}. Give one of {known}.")
        logit = first if answer is None else first + known.index(answer)
        replay = checking.Replay(model, self._origin, self.nodes)
        exact = replay.effects(self.nodes["index"].iloc[logit])
        return self.nodes.assign(predicted=self._predicted(logit), exact=exact)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the graph as JSON in Neuronpedia's format. Prune it first, or the file is large.

        Args:
            path: The file to write. It replaces only a file that this method wrote.

        Example:
            >>> model = ji.load("embedded")
            >>> ji.circuits.graph(model, "12+34=", max_nodes=100).prune().save("graph.json")
        """
        neuronpedia.save(self, path)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Graph:
        """Read a graph that `save` wrote.

        Args:
            path: The JSON file.

        Returns:
            The graph, with the same nodes and weights. `ji.plot.graph` needs `model=` to check it.

        Example:
            >>> model = ji.load("embedded")
            >>> ji.circuits.graph(model, "12+34=", max_nodes=100).prune().save("graph.json")
            >>> ji.circuits.Graph.load("graph.json").answers
            ['46']
        """
        return cls(*neuronpedia.load(path))

    def _take(self, is_kept: np.ndarray) -> Graph:
        """Keep the flagged nodes, among which are all logits."""
        nodes, weights = self.nodes[is_kept], self.weights[np.ix_(is_kept, is_kept)]
        nodes = nodes.reset_index(drop=True)
        return replace(self, nodes=nodes, weights=weights, _inputs=self._inputs[is_kept])

    def _predicted(self, logit: int) -> np.ndarray:
        """Give a logit's change when each node is zeroed, if edges scale with their source."""
        start = np.arange(len(self.nodes)) == logit
        # The logit may itself be 0, and nothing is divided by it.
        values = np.where(start, 1, self.nodes.value)
        effects = -influence.handed_down(self.nodes, self.weights, start * 1.0, values, np.asarray)
        return np.where(self.nodes.kind == "logit", np.nan, effects)

    def _flows(self) -> np.ndarray:
        """Give the influence that flows along each edge."""
        passing = self._start + self.nodes.influence.to_numpy()
        return influence.shares(passing, self._inputs)[:, None] * np.abs(self.weights)

    @property
    def _start(self) -> np.ndarray:
        return np.pad(self.probabilities, (len(self.nodes) - len(self.answers), 0))

    def __repr__(self) -> str:
        size = f"{len(self.nodes):,} nodes and {np.count_nonzero(self.weights):,} edges"
        return f"<Graph of {self._origin.text!r:.80} for {self.answers}: {size}>"
