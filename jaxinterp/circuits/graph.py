"""A model as a graph: senders write to the residual stream, and later receivers read from it.

Senders are `embed`, then each layer's `head<layer>.<head>` and `mlp<layer>`. Receivers are each
layer's `q<layer>.<head>`, `k<layer>.<head>`, `v<layer>.<head>` and `mlp<layer>`, then `logits`.
As at the sites `k` and `v`, the head of a key or value is a key/value head.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.nn.spec import Spec

Edge = tuple[str, str]

_NUMBER = "(0|[1-9][0-9]{0,8})"
_FORMS = {
    "sender": (
        re.compile(rf"embed|head{_NUMBER}\.{_NUMBER}|mlp{_NUMBER}"),
        "'embed', 'head9.6' or 'mlp3'",
    ),
    "receiver": (
        re.compile(rf"logits|[qkv]{_NUMBER}\.{_NUMBER}|mlp{_NUMBER}"),
        "'q9.6', 'k9.6', 'v9.6', 'mlp3' or 'logits'",
    ),
}


class Node(NamedTuple):
    """A sender or a receiver. Nodes sort in an order that they can be computed in."""

    layer: float  # -1 for the embedding, and infinite for the logits
    is_mlp: bool
    head: int
    kind: str


def parse(name: Any, role: str) -> Node:
    pattern, examples = _FORMS[role]
    match = pattern.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise InputError(f"{name!r:.80} is not a {role}. Give a name such as {examples}.")
    kind = name.rstrip("0123456789.")
    if kind in ("embed", "logits"):
        return Node(-1 if kind == "embed" else np.inf, False, 0, kind)
    return Node(int(match[1] or match[3]), kind == "mlp", int(match[2] or 0), kind)


def senders(spec: Spec) -> list[str]:
    names = ["embed"]
    for layer in range(spec.layers):
        names += [*(f"head{layer}.{head}" for head in range(spec.heads)), f"mlp{layer}"]
    return names


def receivers(spec: Spec) -> list[str]:
    names = []
    for layer in range(spec.layers):
        for kind, count in (("q", spec.heads), ("k", spec.kv_heads), ("v", spec.kv_heads)):
            names += [f"{kind}{layer}.{head}" for head in range(count)]
        names.append(f"mlp{layer}")
    return [*names, "logits"]


def exists(spec: Spec) -> np.ndarray:
    """[sender, receiver]: whether the receiver reads the sender."""
    mlp_is_later = not spec.parallel

    def times(names: list[str], role: str) -> np.ndarray:
        nodes = [parse(name, role) for name in names]
        return np.array([2 * node.layer + (node.is_mlp and mlp_is_later) for node in nodes])

    return times(senders(spec), "sender")[:, None] < times(receivers(spec), "receiver")


def as_mask(spec: Spec, edges: Iterable[Edge]) -> np.ndarray:
    """[sender, receiver]: the given edges, each of which the model must have."""
    rows = {name: i for i, name in enumerate(senders(spec))}
    columns = {name: i for i, name in enumerate(receivers(spec))}
    real = exists(spec)
    mask = np.zeros_like(real)
    for sender, receiver in edges:
        for name, known in ((sender, rows), (receiver, columns)):
            if name not in known:
                raise InputError(
                    f"The circuit holds {name!r}, but this model has {spec.layers} layers of "
                    f"{spec.heads} heads and {spec.kv_heads} key/value heads. Use the model that "
                    "the circuit was found on."
                )
        if not real[rows[sender], columns[receiver]]:
            raise InputError(
                f"{spec.family} runs attention and the MLP in parallel, so {receiver!r} does not "
                f"read {sender!r}. Leave that edge out."
            )
        mask[rows[sender], columns[receiver]] = True
    return mask


def feeds(receiver: str, group: int) -> list[str]:
    """The nodes that compute from a receiver, when `group` heads share each key and value."""
    node = parse(receiver, "receiver")
    if node.kind in ("mlp", "logits"):
        return [receiver]
    count = 1 if node.kind == "q" else group
    return [f"head{node.layer}.{node.head * count + i}" for i in range(count)]


def connected(edges: Iterable[Edge], group: int) -> list[Edge]:
    """The edges that lie on a path from the embedding to the logits."""
    ordered = sorted(edges, key=lambda edge: parse(edge[0], "sender"))
    reached, forward = {"embed"}, []
    for sender, receiver in ordered:
        if sender in reached:
            reached.update(feeds(receiver, group))
            forward.append((sender, receiver))
    useful, kept = {"logits"}, []
    for sender, receiver in reversed(forward):
        if useful.intersection(feeds(receiver, group)):
            useful.add(sender)
            kept.append((sender, receiver))
    return kept[::-1]
