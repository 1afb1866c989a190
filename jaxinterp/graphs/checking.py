"""Go back from a graph to its model: zero each node there, and find the tokens that it promotes."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxinterp import metrics
from jaxinterp.errors import InputError
from jaxinterp.graphs.edges import NO_INDEX, list_sources
from jaxinterp.graphs.freezing import freeze
from jaxinterp.interventions.arrays import NamedArray, named
from jaxinterp.interventions.edits import Edit, add, zero
from jaxinterp.interventions.prompts import Prompts
from jaxinterp.interventions.selections import Selection, at
from jaxinterp.lens.logits import vocabulary_logits
from jaxinterp.model.api import Model, codec
from jaxinterp.nn.outline import outline
from jaxinterp.sweeps.api import sweep
from jaxinterp.sweeps.measure import measure

IDENTITY = ["kind", "layer", "position", "expert", "index"]  # the columns that say what a node is
SAME_MODEL = 1e-3  # a model's values differ from its graph's by less than this share of their size


class Origin(NamedTuple):
    """What a graph was drawn from. Its errors depend on all its units, pruned ones included."""

    model: str
    text: str
    ids: list[int]
    units: list[list[int]]  # each as its layer, position, expert and index


def precise(model: Model) -> Model:
    """Give a 16-bit model activations in float32, since its edges could be several times off."""
    codec(model)  # refuses what is no model
    is_narrow = model.network.dtype.itemsize == 2
    return model._with_network(replace(model.network, mixed=True)) if is_narrow else model


class Replay:
    """A graph's nodes, found again in a model."""

    def __init__(self, model: Model, origin: Origin, nodes: pd.DataFrame) -> None:
        self.model = precise(model)
        self.prompts = Prompts([origin.ids], attention_mask=[[1] * len(origin.ids)])
        outline(model.spec).require_parts("Checking a graph", heads=True, neurons=True)
        self.frozen = freeze(self.model.network, codec(model).batch(self.prompts).ids(0))
        self.sources = list_sources(self.frozen, origin.ids, list(self._chosen(origin)))
        # The logits are the last rows. The others get their numbers among all the graph's sources.
        self.count, is_logit = len(nodes), nodes.kind == "logit"
        logits, nodes = nodes[is_logit], nodes[~is_logit]
        nodes = nodes if "expert" in nodes else nodes.assign(expert=NO_INDEX)
        numbered = self.sources.nodes.reset_index(names="number")
        self.nodes = nodes.merge(numbered, "left", IDENTITY, suffixes=("", "_now"))
        units = self.nodes[self.nodes.kind.isin(["neuron", "feature"])]
        logits_now = self.frozen.logits.take(logits["index"], mode="clip")
        differences = [(each.value - each.value_now, each.value) for each in (self.nodes, units)]
        differences.append((logits.value - logits_now, self.frozen.logits.max()))
        if not all(np.linalg.norm(a) <= SAME_MODEL * np.linalg.norm(b) for a, b in differences):
            raise InputError(
                "This model's activations or logits are not those in the graph, which was drawn "
                f"on {origin.model!r}. Give that model, with the same transcoders attached."
            )

    def effects(self, token: int) -> Float[np.ndarray, " node"]:
        """Measure the change of a token's centred logit when each node is zeroed."""
        effects, nodes = np.full(self.count, np.nan), self.nodes
        metric = metrics.next_token(functools.partial(_centred_logit, int(token)))
        units = [layer.units for layer in self.frozen.layers]
        is_crossing = nodes.layer.isin([n for n, each in enumerate(units) if len(each.writes) > 1])
        is_crossing &= nodes.kind == "feature"
        selections = pd.Series([self._selection(node) for node in nodes.to_dict("records")])

        # Nodes at one site are the cells of one sweep.
        for site, cells in selections[~is_crossing].groupby(lambda row: selections[row].sites[0]):
            edit = self._less_errors() if site == "mlp_out" else zero(at(site))
            over = {"node": cells.to_dict()}
            swept = sweep(self.model, self.prompts, edit, over=over, metric=metric)
            effects[cells.index] = (swept - swept.baseline).squeeze("prompt")
        if is_crossing.any():
            edits = [[], *([self._less_written(row)] for row in nodes.index[is_crossing])]
            values = [measure(self.model, self.prompts, e, metric=metric).item() for e in edits]
            effects[nodes.index[is_crossing]] = np.subtract(values[1:], values[0])
        return effects

    def promoted(self, count: int) -> list[list[str]]:
        """Give the tokens whose logits each node raises most by itself."""
        numbers = self.nodes.number.to_numpy()
        written = np.sum([self.sources.vectors(n, numbers) for n in self.sources.written], 0)
        norm = self.model.network.final.unpack().norm
        directions = self.frozen.to_host(norm.direction(written))
        top = min(count, self.model.spec.vocab)
        best = vocabulary_logits(
            self.model, directions, ["node"], None, top, centred=True, is_stream=False
        )
        return best.coords.get("token", best.vocab).values.astype(str).tolist()

    def _chosen(self, origin: Origin) -> Iterator[np.ndarray]:
        listed = np.array(origin.units, int).reshape(-1, 4)
        for layer, frozen in enumerate(self.frozen.layers):
            *experts, indices = map(np.asarray, frozen.units.indices)
            flags = np.zeros(indices.shape, bool)
            for _, position, expert, index in listed[listed[:, 0] == layer]:
                is_expert = experts[0][position] == expert if experts else True
                flags[position] |= (indices[position] == index) & is_expert
            yield flags

    def _selection(self, node: dict[str, Any]) -> Selection:
        kind, layer, position = node["kind"], node["layer"], node["position"]
        if kind in ("token", "error"):
            site = "resid_pre" if kind == "token" else "mlp_out"
            return at(site, layer=max(layer, 0), position=position)
        unit = {kind: node["index"]} | (
            {} if node["expert"] == NO_INDEX else {"expert": node["expert"]}
        )
        return at(self.frozen.layers[layer].units.site, layer=layer, position=position, **unit)

    def _less_errors(self) -> Edit:
        # A layer's errors are the last nodes that write in it.
        tables = [self.sources.written[layer][1] for layer in range(len(self.frozen.layers))]
        errors = [table[-self.frozen.positions :] for table in tables]
        return add(at("mlp_out"), named(-np.stack(errors), "layer", "position", "embed"))

    def _less_written(self, row: int) -> Edit:
        """Take a cross-layer feature's vectors from the output of every MLP."""
        number, layers = self.nodes.number[[row]].to_numpy(), range(len(self.frozen.layers))
        vectors = np.concatenate([self.sources.vectors(layer, number) for layer in layers])
        where = at("mlp_out", position=int(self.nodes.position[row]))
        return add(where, named(-vectors, "layer", "embed"))


def _centred_logit(token: int, logits: NamedArray) -> NamedArray:
    values = logits.unwrap("prompt", "vocab")
    return named(values[:, token] - values.mean(1), "prompt")
