"""Save and load a graph as JSON in Neuronpedia's schema.

That schema allows more keys than it requires. Ours lie under "jaxinterp", in the metadata and in
each node, and loading reads only those and the links.
"""

import json
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxinterp.engine import costs
from jaxinterp.errors import InputError
from jaxinterp.files import versioned
from jaxinterp.graphs.checking import Origin

FORMAT, VERSION = "jaxinterp.graph", 1
BYTES_FOR_A_LINK = 400  # while it is a dict
_TYPES = {"token": "embedding", "error": "mlp reconstruction error", "logit": "logit"}
_UNIT_TYPE = "cross layer transcoder"  # the one type that the viewer draws as a feature


def save(graph: Any, path: str | PathLike[str]) -> None:
    targets, sources = np.nonzero(graph.weights)
    what, advice = f"Saving {len(targets):,} edges", "Prune the graph first."
    costs.require_room(BYTES_FOR_A_LINK * len(targets), what, advice, on_device=False)
    records = graph.nodes.assign(inputs=graph._inputs).to_dict("records")
    # The viewer prunes by the share of all influence that a node and the stronger ones hold.
    ranked = graph.nodes.influence.sort_values(ascending=False, kind="stable")
    held = (ranked.cumsum() / ranked.sum()).sort_index()
    nodes = [_node(record, share) for record, share in zip(records, held, strict=True)]
    logits = nodes[-len(graph.answers) :]
    for node, text, probability in zip(logits, graph.answers, graph.probabilities, strict=True):
        node |= {"clerp": f'Output "{text}" (p={probability:.3f})', "token_prob": probability}
        node |= {"is_target_logit": node is logits[0], "influence": None}
    ids = [node["node_id"] for node in nodes]
    ours = {"answers": graph.answers, "probabilities": graph.probabilities.tolist()}
    metadata = {
        "slug": re.sub(r"[^a-z0-9]+", "-", Path(path).stem.lower()),
        "scan": Path(graph._origin.model).name,
        "prompt_tokens": graph.tokens,
        "prompt": graph._origin.text,
        "jaxinterp": ours | {"origin": graph._origin, "dtype": graph.weights.dtype.name},
    }
    weights = graph.weights[targets, sources].tolist()
    links = [
        {"source": ids[source], "target": ids[target], "weight": weight}
        for target, source, weight in zip(targets, sources, weights, strict=True)
    ]
    content = {"metadata": metadata, "qParams": {}, "nodes": nodes, "links": links}
    text = json.dumps({"format": FORMAT, "version": VERSION, **content})
    versioned.save(Path(path), text, "Graph", VERSION, FORMAT)


def _node(record: Mapping[str, Any], share: float) -> dict[str, Any]:
    kind, layer, position, index = (record[key] for key in ("kind", "layer", "position", "index"))
    expert = f"{record['expert']}." if record.get("expert", -1) >= 0 else ""
    row = {"token": "E", "logit": str(layer + 1)}.get(kind, str(layer))
    # Neuronpedia finds a feature by one number, the Cantor pairing of its layer and index.
    feature = (layer + index) * (layer + index + 1) // 2 + index if kind == "feature" else index
    return {
        "node_id": f"{row}_{expert}{index}_{position}",
        "jsNodeId": f"{row}_{expert}{index}-{position}",
        "feature": feature,
        "layer": row,
        "ctx_idx": position,
        "feature_type": _TYPES.get(kind, _UNIT_TYPE),
        "clerp": f"neuron {expert}{index}" if kind == "neuron" else "",
        "influence": share,
        "activation": record["value"],
        "jaxinterp": record,
    }


def load(path: str | PathLike[str]) -> tuple[Any, ...]:
    """Read the fields of a `Graph`, in their order."""
    return versioned.load(Path(path), _fields, "Graph", FORMAT, VERSION, noun="graph")


def _fields(content: Mapping[str, Any]) -> tuple[Any, ...]:
    try:
        ours = content["metadata"]["jaxinterp"]
        nodes = pd.DataFrame([node["jaxinterp"] for node in content["nodes"]])
        numbers = {node["node_id"]: number for number, node in enumerate(content["nodes"])}
        weights = np.zeros((len(nodes), len(nodes)), ours["dtype"])
        for link in content["links"]:
            weights[numbers[link["target"]], numbers[link["source"]]] = link["weight"]
        inputs = nodes.pop("inputs").to_numpy(float)
        texts = content["metadata"]["prompt_tokens"], ours["answers"]
        probabilities = np.array(ours["probabilities"], float)
        return nodes, weights, *texts, probabilities, inputs, Origin(*ours["origin"])
    except (TypeError, ValueError) as error:
        raise InputError(f"its content is damaged ({error}). Save the graph again.") from None
