"""`ji.circuits.graph`: check the arguments, and take the steps that `__init__.py` lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import softmax

from jaxinterp.engine import costs, devices
from jaxinterp.engine.jobs import open_job
from jaxinterp.errors import InputError
from jaxinterp.graphs import influence, vectors
from jaxinterp.graphs.batches import too_little_memory
from jaxinterp.graphs.checking import precise
from jaxinterp.graphs.edges import compute_edges, list_sources, node_rows
from jaxinterp.graphs.freezing import freeze, frozen_bytes
from jaxinterp.graphs.result import Graph, Origin
from jaxinterp.graphs.search import choose_units
from jaxinterp.interventions.prompts import Prompts, PromptsLike, as_prompts
from jaxinterp.interventions.sites import is_whole
from jaxinterp.lens.vocabulary import answer_ids
from jaxinterp.model.api import Model, codec
from jaxinterp.nn.outline import outline
from jaxinterp.nn.sharding import on_mesh
from jaxinterp.resolve.labelled import token_labels

LOGITS_PROBABILITY, MOST_LOGITS = 0.95, 10
SEARCH_SHARE = 0.5  # of the progress bar


def graph(
    model: Model,
    prompt: PromptsLike,
    answers: str | int | Sequence[str | int] | None = None,
    max_nodes: int = 4096,
    *,
    mesh: Mapping[str, int] | None = None,
    memory: int | str | None = None,
    progress: bool | None = None,
    bos: bool | None = None,
) -> Graph:
    """Draw the attribution graph of one prompt: which tokens and neurons feed the next token.

    A layer that has a transcoder attached gives its features as nodes. Any other gives its neurons.

    Args:
        model: A model from `ji.load`, of any family.
        prompt: One prompt, in any form that `ji.Model.run` takes.
        answers: The next tokens to explain, each as text or as a token id. By default they are the
            likeliest tokens up to a probability of 0.95, and at most 10.
        max_nodes: The most neurons and features to include. Tokens, errors and logits are extra.
        mesh: Lays the model over these devices for this call.
        memory: The most that activations may take on each device: bytes, or text such as "4GB".
            The result lies on the host and does not count.
        progress: Whether to show a bar. By default it shows in terminals and notebooks.
        bos: Whether to start the prompt with the BOS token. By default the tokenizer decides.

    Returns:
        A `ji.circuits.Graph`.

    Example:
        >>> model = ji.load("embedded")
        >>> graph = ji.circuits.graph(model, "12+34=", max_nodes=100)
        >>> graph.answers
        ['46']
        >>> int((graph.nodes.kind == "neuron").sum())
        100

    Notes:
        - The graph is of a frozen model, in which all that is not linear is held at its value on
          this prompt: attention patterns, a delta layer's weights, gates, the divisors of norms and
          the routing. An activation function, a clip and a cap on the logits become the line from
          the origin to their value. A gated neuron gives half to each of its factors. These are the
          relevance rules of `ji.attribute`.
        - An edge is the source's value times the derivative of the target by the source, along the
          stream and the mixers, and through no other MLP. It does pass through a transcoder's skip
          connection. A neuron's target is `mlp_post`, a feature's is its pre-activation, and a
          logit is centred over the vocabulary.
        - An error node holds what its layer's MLP writes at its position beyond the nodes there:
          neurons or features left out, a transcoder's reconstruction error, and a shared expert.
        - The neurons or features with the most influence become nodes. To save time, the search for
          them follows only paths through each layer's most influential. It shares `max_nodes / 4`
          of those, and at least 128, equally among the layers.
        - A transcoder must read the MLP's input or the stream before it, and write the MLP's
          output. Attached autoencoders play no part.
        - A model in bfloat16 is run as `dtype="mixed"` runs it, with activations in float32.
    """
    coder, prompts = codec(model), as_prompts(prompt, bos)
    outline(model.spec).require_parts("ji.circuits.graph", heads=True, neurons=True)
    if len(prompts) != 1:
        raise InputError(f"A graph explains one prompt, not {len(prompts)}. Draw one for each.")
    if not is_whole(max_nodes, 1):
        raise InputError(f"max_nodes={max_nodes!r:.80} must be a whole number, 1 or more.")
    ids = coder.batch(prompts).ids(0)
    tokens = None if answers is None else _answer_tokens(model, prompts, answers)
    network = on_mesh(precise(model).network, mesh)
    _require_room(model, len(ids), max_nodes)

    with open_job(network, "graph", memory, progress) as job:
        job.budget -= frozen_bytes(network, len(ids))
        if job.budget < 0:
            raise too_little_memory(-job.budget)
        frozen = freeze(network, ids)
        if devices.current().is_cpu:
            # The units' values, influence and flags lie on the host, which here is the device.
            job.budget -= 3 * sum(layer.units.values.nbytes for layer in frozen.layers)
        every = softmax(frozen.logits.astype(float))
        tokens = _likeliest(every) if tokens is None else tokens
        logits = vectors.logit_targets(frozen, tokens)
        chosen = choose_units(frozen, logits, every[tokens], int(max_nodes), job, SEARCH_SHARE)
        sources = list_sources(frozen, ids, chosen)
        targets = [vectors.unit_targets(frozen, layer, flags) for layer, flags in enumerate(chosen)]
        edges, biases = compute_edges(frozen, sources, [*targets, logits], job, 1 - SEARCH_SHARE)

    answered = node_rows("logit", len(chosen), logits.positions, frozen.logits[tokens], tokens)
    nodes = pd.concat([sources.nodes, answered], ignore_index=True)
    is_target = ~nodes.kind.isin(["token", "error"]).to_numpy()
    weights = np.zeros((len(nodes), len(nodes)), edges.dtype)
    weights[is_target, : len(sources.nodes)] = edges
    nodes["bias"] = nodes.value
    nodes.loc[is_target, "bias"] = biases.astype(float)
    inputs, start = influence.total_inputs(weights), np.pad(every[tokens], (len(sources.nodes), 0))
    nodes["influence"] = influence.handed_down(nodes, weights, start, inputs)

    units = nodes[nodes.kind.isin(["neuron", "feature"])][["layer", "position", "expert", "index"]]
    if "router_weights" not in outline(model.spec).sites:
        nodes = nodes.drop(columns="expert")
    text = str(ids) if model.tokenizer is None else model.tokenizer.decode(ids)
    origin = Origin(model.name, text, ids, units.values.tolist())
    texts, answer_texts = (token_labels(coder, np.array(each)).tolist() for each in (ids, tokens))
    return Graph(nodes, weights, texts, answer_texts, every[tokens], inputs, origin, model)


def _answer_tokens(
    model: Model, prompts: Prompts, answers: str | int | Sequence[str | int]
) -> Int[np.ndarray, " logit"]:
    given = answers if isinstance(answers, list | tuple | np.ndarray) else [answers]
    plain = [answer.item() if isinstance(answer, np.generic) else answer for answer in given]
    tokens = [answer_ids(model, prompts, [answer]).item() for answer in plain]
    if not tokens or len(set(tokens)) < len(tokens):
        raise InputError(f"answers={answers!r:.80} must name at least one token, and each once.")
    return np.array(tokens)


def _likeliest(probabilities: Float[np.ndarray, " vocab"]) -> Int[np.ndarray, " logit"]:
    tokens = np.argsort(-probabilities, kind="stable")[:MOST_LOGITS]
    return tokens[influence.fewest_holding(probabilities[tokens], LOGITS_PROBABILITY)]


def _require_room(model: Model, positions: int, max_nodes: int) -> None:
    declared = outline(model.spec)
    per_token = max(declared.entries(site, 0) for site in ("mlp_post", *declared.dictionary_sites))
    places = positions * (model.spec.layers + 1)
    nodes = min(max_nodes, places * per_token) + places
    advice = "Lower max_nodes, or use a shorter prompt."
    costs.require_room(4 * nodes**2, f"The edges of {nodes:,} nodes", advice, on_device=False)
