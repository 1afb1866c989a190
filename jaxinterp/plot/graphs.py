"""The view of an attribution graph: tokens from left to right, and layers from the bottom up."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pandas as pd

from jaxinterp.errors import InputError
from jaxinterp.graphs.checking import Replay
from jaxinterp.graphs.result import Graph
from jaxinterp.interventions.sites import is_whole
from jaxinterp.model.api import Model
from jaxinterp.plot.tokens import visible
from jaxinterp.plot.view import View

PITCH = 15  # pixels from one node to the next
GAP = 12  # and between two tokens or two layers
LEFT, TOP, BOTTOM = 52, 10, 84  # room for the labels
WIDTH = 800  # which the drawing keeps to, by breaking long lines of nodes, if it has few tokens
EDGES_OF_A_NODE, PROMOTED_TOKENS = 10, 8


def graph(
    graph: Graph, *, model: Model | None = None, max_nodes: int = 300, title: str | None = None
) -> View:
    """Show an attribution graph, with each node checked against the real model.

    Select a node to see its strongest edges, the tokens that it promotes, and the predicted and
    exact change of the first answer's logit when it is zeroed.

    Args:
        graph: A graph from `ji.circuits.graph`, pruned or not.
        model: The model that the graph was drawn on. Only a loaded graph needs it, and without it
            shows no exact effects and no promoted tokens.
        max_nodes: The most nodes to show, beside the logits. They are the most influential.
        title: A heading.

    Returns:
        HTML that a notebook shows. Its `save(path)` writes one page, which works offline.

    Example:
        >>> model = ji.load("embedded")
        >>> small = ji.circuits.graph(model, "12+34=", max_nodes=100).prune()
        >>> ji.plot.graph(small).save("graph.html")
    """
    if not isinstance(graph, Graph):
        raise InputError(f"Expected a graph from ji.circuits.graph, but got {graph!r:.80}.")
    if not is_whole(max_nodes, 1):
        raise InputError(f"max_nodes={max_nodes!r:.80} must be a whole number, 1 or more.")
    first_logit = len(graph.nodes) - len(graph.answers)
    is_shown = np.arange(len(graph.nodes)) >= first_logit
    is_shown[graph.nodes.influence[:first_logit].nlargest(max_nodes).index] = True
    shown = graph._take(is_shown)
    nodes = shown.nodes.assign(predicted=graph._predicted(first_logit)[is_shown], exact=np.nan)
    promoted: list[list[str]] = [[]] * (len(nodes) - len(graph.answers))
    if (model := graph._model if model is None else model) is not None:
        replay = Replay(model, graph._origin, shown.nodes)
        nodes["exact"] = replay.effects(graph.nodes["index"][first_logit])
        promoted = replay.promoted(PROMOTED_TOKENS)

    columns, rows = _lay_out(nodes)
    nodes["name"] = _names(shown)
    nodes["promotes"] = [[*map(visible, each)] for each in promoted] + [[]] * len(graph.answers)
    drawing = {"nodes": json.loads(nodes.to_json(orient="records")), "edges": _edges(shown)}
    return View(
        "graph.html",
        title,
        drawing=json.dumps(drawing),
        columns=columns.assign(token=[graph.tokens[p] for p in columns.index]).itertuples(),
        rows=rows.assign(label=nodes.groupby("layer").apply(_row_label)).itertuples(),
        width=columns.end.max() + 30,
        height=rows.end.max(),
        bottom=BOTTOM,
        scores=graph.scores,
        answer=graph.answers[0],
        counts=(len(nodes), len(graph.nodes)),
    )


def _lay_out(nodes: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give the nodes an `x` and a `y`. Returns where each token's column and layer's row lie."""
    by_influence = nodes.sort_values("influence", ascending=False, kind="stable")
    rank = by_influence.groupby(["layer", "position"]).cumcount().sort_index()
    longest = rank.groupby(nodes.position).max() + 1
    fitting = (n for n in range(20, 4, -1) if (longest.clip(upper=n) * PITCH + GAP).sum() <= WIDTH)
    # Each logit has a line to itself, with its text beside it.
    line, place = divmod(rank, np.where(nodes.kind == "logit", 1, next(fitting, 4)))

    def bands(counts: pd.Series, start: int) -> pd.DataFrame:
        sizes = counts * PITCH + GAP
        ends = start + sizes.cumsum()
        return pd.DataFrame({"start": ends - sizes, "end": ends})

    columns = bands(place.groupby(nodes.position).max() + 1, LEFT)
    rows = bands((line.groupby(nodes.layer).max() + 1)[::-1], TOP)
    nodes["x"] = nodes.position.map(columns.start) + (place + 0.5) * PITCH + GAP / 2
    nodes["y"] = nodes.layer.map(rows.start) + (line + 0.5) * PITCH + GAP / 2
    return columns, rows


def _row_label(nodes: pd.DataFrame) -> str:
    return {"token": "tokens", "logit": "logits"}.get(nodes.kind.iloc[0], f"layer {nodes.name}")


def _names(graph: Graph) -> list[str]:
    names = []
    for node in graph.nodes[: -len(graph.answers)].to_dict("records"):
        where = f'"{graph.tokens[node["position"]]}" [{node["position"]}]'
        expert = f" of expert {node['expert']}" if node.get("expert", -1) >= 0 else ""
        what = "error" if node["kind"] == "error" else f"{node['kind']} {node['index']}{expert}"
        is_token = node["kind"] == "token"
        names.append(f"token {where}" if is_token else f"layer {node['layer']} {what} at {where}")
    answers = zip(graph.answers, graph.probabilities, strict=True)
    return [*map(visible, [*names, *(f'"{text}" {p:.0%}' for text, p in answers)])]


def _edges(graph: Graph) -> list[list[Any]]:
    """List each node's strongest edges in and out as [target, source, weight], by influence."""
    flows, sizes = graph._flows(), np.abs(graph.weights)
    is_listed = np.zeros(sizes.shape, bool)
    for axis in (0, 1):
        strongest = np.argsort(-sizes, axis).take(range(min(EDGES_OF_A_NODE, len(sizes))), axis)
        np.put_along_axis(is_listed, strongest, True, axis)
    pairs = sorted(np.argwhere(is_listed & (sizes > 0)).tolist(), key=lambda pair: -flows[*pair])
    return [[*pair, float(f"{graph.weights[*pair]:.4g}")] for pair in pairs]
