"""How a model describes itself in a terminal and in a notebook."""

import html
from typing import TYPE_CHECKING

import jax

from jaxinterp.errors import size_text

if TYPE_CHECKING:
    from jaxinterp.model import Model

_WIRING = {
    "sequential": "attention, then MLP",
    "parallel": "attention and MLP in parallel (no resid_mid)",
    "parallel_one_norm": "attention and MLP in parallel (no resid_mid)",
    "post_norm": "attention, then MLP, each normed after",
}


def model_text(model: "Model") -> str:
    rows = "".join(f"\n  {name:<11}{value}" for name, value in _facts(model))
    return f"Model {model.name}".rstrip() + rows


def model_html(model: "Model") -> str:
    cell = 'style="text-align: left"'
    rows = "".join(
        f"<tr><th {cell}>{name}</th><td {cell}>{html.escape(value)}</td></tr>"
        for name, value in _facts(model)
    )
    return f"<table><caption {cell}><b>Model</b> {html.escape(model.name)}</caption>{rows}</table>"


def _facts(model: "Model") -> list[tuple[str, str]]:
    # Shapes only: the weights may be on other hosts, or be tracers.
    spec, network = model.spec, model.network
    count = sum(leaf.size for leaf in jax.tree.leaves(network))
    shared = f", sharing {spec.kv_heads} for keys and values" * (spec.kv_heads != spec.heads)
    mlp = f"{'gated ' * spec.gated}{spec.activation}"
    facts = [
        ("family", f"{spec.family}: {_WIRING[spec.wiring]}"),
        ("weights", f"{count:,} in {network.dtype}, {size_text(count * network.dtype.itemsize)}"),
        ("layer", str(spec.layers)),
        ("embed", str(spec.width)),
        ("head", f"{spec.heads} of head_dim {spec.head_dim}{shared}"),
        ("neuron", f"{spec.neurons} ({mlp})"),
        ("position", f"up to {spec.context}"),
        ("vocab", str(spec.vocab) + " (no tokenizer: give token ids)" * (model.tokenizer is None)),
    ]
    if network.mesh is not None:
        facts.append(("mesh", ", ".join(f"{k}={v}" for k, v in network.mesh.shape.items())))
    return facts
